"""Audit the first 10,000 of CIFAR-10N's worst answers with each frozen encoder."""

import tempfile

import fedsift
from benchmarks.harness import Table, argument_parser, percent, spread

ENCODERS = {
    "`dinov2-small`, `model.resolution=224`": "model.backbone=dinov2-small model.resolution=224",
    "`dinov2-small`": "model.backbone=dinov2-small",
    "`resnet18`": "model.backbone=resnet18",
}


def main() -> None:
    """Measure the table `encoders`."""
    parser = argument_parser(__doc__, data="cifar10n/", seeds=3)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for every run")
    arguments = parser.parse_args()
    images = arguments.data / "cifar10n/train-0.parquet"

    table = Table("encoders", ["`model.backbone`", "accuracy, %", "AUROC"])
    for title, encoder in ENCODERS.items():
        words = ["data.true-label=clean_label", "engine=local", *arguments.settings]
        words += encoder.split()
        accuracies = []
        aurocs = []
        for seed in range(arguments.seeds):
            with tempfile.TemporaryDirectory() as out:
                result = fedsift.audit(images, *words, label="worse_label", seed=seed, out=out)
            accuracies.append(result["accuracy"])
            aurocs.append(result["audit"]["auroc"])
        table.add(title, percent(accuracies), spread(aurocs))
