"""`fedsift audit` on 10,000 CIFAR-10N images, with each frozen encoder and with none."""

import argparse
import tempfile
from pathlib import Path

from harness import print_row, spread
from human_noise import SEEDS, relabels_right

import fedsift
from fedsift.config.sources import gather

CASES = {
    "`dinov2-small` at 224 pixels": ["model.backbone=dinov2-small", "model.resolution=224"],
    "`dinov2-small`": ["model.backbone=dinov2-small"],
    "`resnet18`": ["model.backbone=resnet18"],
    "none": ["rounds=1", "strategy.name=fedavg"],  # the audit does not depend on the model
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--data", type=Path, required=True, help="the folder that has cifar10n/")
    arguments = parser.parse_args()
    words = [f"{arguments.data}/cifar10n/train-0.parquet", "data.true-label=clean_label"]
    words += ["engine=local", *arguments.overrides]

    titles = "accuracy", "wrong after", "relabels right", "audit AUROC", "mean suspicion"
    print_row("", *titles, header=True)
    for title, settings in CASES.items():
        figures = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as out:
                result = fedsift.audit(*words, *settings, label="worse_label", seed=seed, out=out)
                right = relabels_right(Path(out), gather(Path(out, "config.toml")))
                noise = fedsift.load(out).audits()["suspicion"].mean()
            accuracy = None if title == "none" else result["accuracy"]
            figures.append([accuracy, result["labels"]["wrong_after"], right])
            figures[-1] += [result["audit"]["auroc"], noise]
        print_row(title, *map(spread, zip(*figures, strict=True)))


if __name__ == "__main__":
    main()
