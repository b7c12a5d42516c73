"""Peak memory and time of whole runs on large made-up data, each in one process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import print_row
from scipy.io import savemat

CLASSES = 10


def graph(folder: Path) -> list[str]:
    """A million nodes, 1% of them labelled, and five million edges, mostly within classes."""
    rng, nodes, edges = np.random.default_rng(0), 10**6, 5 * 10**6
    truth = np.arange(nodes) % CLASSES
    first, second = rng.integers(nodes, size=(2, edges))
    second = np.where(rng.random(edges) < 0.8, second - truth[second] + truth[first], second)
    labels = np.where(rng.random(nodes) < 0.01, truth, -1)
    np.savez(folder / "graph.npz", edges=np.c_[first, second], labels=labels)
    settings = (
        "trainer.name=labelprop strategy.name=fedavg model.name=linear sites.count=1 rounds=1"
    )
    return [f"data.path={folder}/graph.npz", *settings.split()]


def candidates(folder: Path) -> list[str]:
    """50,000 training rows of 50 features at five sites, with about three candidates each."""
    rng, rows = np.random.default_rng(0), 62_500
    truth = np.eye(CLASSES)[np.arange(rows) % CLASSES]
    features = truth @ rng.normal(0, 0.4, (CLASSES, 50)) + rng.normal(size=(rows, 50))
    sets = np.maximum(truth, rng.random(truth.shape) < 0.2)
    savemat(folder / "sets.mat", {"data": features, "partial_target": sets, "target": truth})
    settings = "trainer.name=dpcls sites.count=5 sites.partition=dirichlet"
    return [f"data.path={folder}/sets.mat", *settings.split()]


def main() -> None:
    cases = {"graph": graph, "candidates": candidates}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)

    print_row("", "rows", "accuracy", "seconds", "peak GB", header=True)
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "fedsift", "run", *cases[name](Path(folder))]
            command += ["engine=local", "--out", f"{folder}/run"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                raise SystemExit(f"Failed: {' '.join(command)}")
            result = json.loads(Path(folder, "run", "result.json").read_text())
        rows = sum(site["rows"] for site in result["sites"])
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        seconds = result["seconds"]["total"]
        print_row(
            name, f"{rows:,}", f"{result['accuracy']:.3f}", f"{seconds:.0f}", f"{peak / 1e9:.2f}"
        )


if __name__ == "__main__":
    main()
