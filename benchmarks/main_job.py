"""Accuracy, audit quality, time and memory of the main job, as Markdown tables."""

import argparse
from pathlib import Path

from harness import ASYMMETRIC, FASHION, SYMMETRIC, cifar10n, measure, print_row, spread

INSTANCE = ["noise.kind=instance", "noise.sites=1.0", "noise.rate=0.45"]
ABLATIONS = [
    *("corrector=false", "tolerance=0", "anchor=0", "means=true", "alpha=1"),
    *("classifier=gaussian", "guard=false", "temperature=10"),
]


def cases(suite: str, data: Path) -> dict[str, list[str]]:
    def compared(
        title: str, *settings: str, names: tuple[str, ...] = ("fedcova", "fedavg")
    ) -> dict[str, list[str]]:
        return {f"{title}`{name}`": [*settings, f"strategy.name={name}"] for name in names}

    return {
        "demo": compared("", names=("fedcova", "fedavg", "sift", "solo"))
        | {"`fedcova` on Ray": ["engine=ray"]}
        | compared("clean labels, ", "noise.kind=none"),
        "instance": compared("", *INSTANCE, names=("fedcova", "sift")),
        "ablations": {f"`{change}`": [f"strategy.{change}"] for change in ABLATIONS},
        "fashion": compared("symmetric, ", *FASHION, *SYMMETRIC, "engine=ray")
        | compared("asymmetric, ", *FASHION, *ASYMMETRIC, "engine=ray"),
        "fashion-clean": compared("clean labels, ", *FASHION, "noise.kind=none", "engine=ray"),
        "cifar10n": compared("", *cifar10n(data), "engine=ray"),
    }[suite]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    suites = ["demo", "instance", "ablations", "fashion", "fashion-clean", "cifar10n"]
    parser.add_argument("suite", choices=suites)
    parser.add_argument("--data", type=Path, default=Path(), help="the folder that has cifar10n/")
    parser.add_argument("--seeds", type=int, default=3, help="run seeds 0 to this, exclusive")
    arguments = parser.parse_args()

    titles = "accuracy", "wrong before", "wrong after", "audit AUROC", "seconds", "GB a worker"
    print_row("", *titles, header=True)
    for title, settings in cases(arguments.suite, arguments.data).items():
        runs = [measure(*settings, f"seed={seed}") for seed in range(arguments.seeds)]
        if any(run["audit_files"] != len(run["sites"]) for run in runs):
            raise SystemExit(f"{title}: a site wrote no audit.")
        print_row(
            title,
            spread([run["accuracy"] for run in runs]),
            spread([run["labels"]["wrong_before"] for run in runs]),
            spread([run["labels"]["wrong_after"] for run in runs]),
            spread([run["audit"]["auroc"] for run in runs]),
            spread([run["wall"] for run in runs], 0),
            spread([run["worker_gb"] for run in runs], 2),
        )


if __name__ == "__main__":
    main()
