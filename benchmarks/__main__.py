"""List the benchmarks, or run one."""

import sys
from importlib import import_module

PROGRAM = "python -m benchmarks"

# Each command's module, which has a `main`, and what it does.
COMMANDS = {
    "claims": ("corpus", "The audit's bounds, relabels, ranking and model, against the truth"),
    "rules": ("ablations", "What each rule of the audit and its model is worth"),
    "human-noise": ("human_noise", "sift beside every method and cleanlab, on people's mistakes"),
    "encoders": ("encoders", "An audit of CIFAR-10N with each frozen encoder"),
    "from-scratch": ("from_scratch", "Networks trained from scratch on noisy images"),
    "flipped-tables": ("flipped_tables", "The audit's ranking on four tables, beside cleanlab's"),
    "table-model": ("table_model", "The model for tables, beside pooled gradient boosting"),
    "review": ("review", "What a simulated reviewer's decisions gain"),
    "simulated-noise": ("simulated_noise", "Every method on digits and Fashion-MNIST"),
    "trainers": ("trainers", "DPCLS and PTA: alone, federated, pooled"),
    "traffic": ("traffic", "The exchanges and megabytes of an audit"),
    "leaks": ("leaks", "What attacks learn from an audit's messages"),
    "row-privacy": ("row_privacy", "What differential privacy for rows costs"),
    "site-privacy": ("site_privacy", "What differential privacy for sites costs"),
    "peers": ("speed.peers", "The speed of FedAvg in fedsift, Flower and pfl-research"),
    "short-runs": ("speed.short_runs", "The seconds of the demo, and of a small audit"),
    "large-runs": ("speed.large_runs", "Time and memory with many rows, or many sites"),
    "decisions": ("speed.decisions", "The time of a decision at a small site and at a large one"),
    "small-cells": ("speed.small_cells", "How busy a sweep of small cells keeps the cores"),
    "lazy-images": ("lazy_images", "Time and memory with more images than memory holds"),
    "exchanges": ("speed.exchanges", "A deployment's exchange, beside stock Flower's"),
    "deployed-audits": ("speed.deployed_audits", "Whole deployed audits, beside simulations"),
    "slow-network": ("slow_network", "Deployed audits over a slow network that loses packets"),
    "gpu": ("speed.gpu", "Rounds on a GPU, beside bare PyTorch"),
    "containers": ("containers", "Build the Dockerfile, and run the compose files"),
    "installs": ("installs", "Resolve the dependencies for each system, or at their lowest"),
    "tune-baselines": ("baselines", "Choose each method's settings on validation rows"),
    "fingerprints": ("fingerprints", "Check that a change alters no result"),
    "update-docs": ("page", "Copy the recorded tables into docs/benchmarks.md"),
}


def usage() -> str:
    """Return the list of commands."""
    lines = [f"usage: {PROGRAM} NAME [--data DIR] ...", ""]
    lines += [f"  {name:<17}{summary}" for name, (_, summary) in COMMANDS.items()]
    lines += ["", "NAME --help gives the options. Tables are also recorded in benchmarks/results."]
    return "\n".join(lines)


def main() -> None:
    """Run the command that the first argument names, with the other arguments."""
    if len(sys.argv) == 1 or sys.argv[1] in ("-h", "--help"):
        print(usage())
        return
    name, *arguments = sys.argv[1:]
    if name not in COMMANDS:
        raise SystemExit(f"There is no benchmark {name!r}.\n\n{usage()}")
    module, _ = COMMANDS[name]
    sys.argv = [f"{PROGRAM} {name}", *arguments]
    import_module(f"benchmarks.{module}").main()


if __name__ == "__main__":
    main()
