"""`fedsift audit` on 10,000 CIFAR-10N images, with each frozen encoder and with none."""

import argparse
import os
import tempfile
from pathlib import Path

from harness import print_row, spread, timed
from huggingface_hub.constants import HF_HUB_CACHE

import fedsift

CASES = {
    "`resnet18`": ["model.backbone=resnet18"],
    "`dinov2-small`": ["model.backbone=dinov2-small"],
    "none": ["rounds=1"],  # the judge does not depend on the model, which would take minutes
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that has cifar10n/")
    parser.add_argument("--seeds", type=int, default=3, help="run seeds 0 to this, exclusive")
    arguments = parser.parse_args()
    words = [f"{arguments.data}/cifar10n/train-0.parquet", "--label", "worse_label"]
    words += ["data.true-label=clean_label"]

    titles = "accuracy", "wrong before", "wrong after", "audit AUROC", "estimated noise"
    print_row("", *titles, "seconds, first", "seconds, cached", header=True)
    os.environ["HF_HUB_CACHE"] = HF_HUB_CACHE  # the models stay where they are; features start anew
    for title, settings in CASES.items():
        figures, seconds = [], []
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            for seed in range(arguments.seeds):
                out = f"{folder}/{seed}"
                seconds.append(timed("audit", *words, *settings, f"seed={seed}", "--out", out)[0])
                run = fedsift.load(out)
                result, labels = run.result, run.result["labels"]
                accuracy = None if title == "none" else result["accuracy"]
                figures.append([accuracy, labels["wrong_before"], labels["wrong_after"]])
                figures[-1] += [result["audit"]["auroc"], run.audits()["suspicion"].mean()]
        times = [spread(part, 0) if title != "none" else "–" for part in (seconds[:1], seconds[1:])]
        print_row(title, *map(spread, zip(*figures, strict=True)), *times)


if __name__ == "__main__":
    main()
