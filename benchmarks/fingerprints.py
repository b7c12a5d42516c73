"""Record what every strategy and trainer gives on small runs, or compare with such a record.

A change that should alter no result is checked with it. Bits repeat only on one kind of processor
with one build of PyTorch, so record and compare on the same machine:

    PYTHONPATH=OLD_CHECKOUT python benchmarks/fingerprints.py record before.json
    python -m benchmarks fingerprints compare before.json

The first line runs this file as a script, so that the other checkout's fedsift is imported.
"""

import argparse
import hashlib
import json
import re
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.io import savemat

import fedsift
from fedsift.privacy import gaussian

STRATEGIES = "fedcova sift fedavg fedsgd solo fedcorr fednoro rofl fedned fedprox fedavgm fedadam"
STRATEGIES += " median trimmed-mean krum clean pooled fedcova-plus fedgr"
DIGITS = "rounds=6 sites.count=5 data.limit=400 model.hidden=32"
SETS = "noise.kind=candidates noise.rate=0.2 trainer.name=dpcls"
GRAPH = "data.path=graph.npz data.labels-per-class=5 sites.count=3 rounds=8"
TABLE = "data.path=site-*.csv data.label=label rounds=4 model.hidden=16"
FAULTS = "sites.dropout=0.3 sites.fraction=0.8 rounds=9"
MIXED = "sites.trainers=site-0:dpcls,site-1:labelprop,site-2:pta,site-3:clex"


def cases() -> list[str]:
    """Return the settings of each run, between spaces. They are also its key in a record."""
    runs = []
    for strategy in STRATEGIES.split():
        runs += [f"{DIGITS} strategy.name={strategy} {faults}" for faults in ("", FAULTS)]
    runs += [f"{DIGITS} trainer.name={n}" for n in ("gce", "sce", "mixup", "coteaching", "clex")]
    for strategy in ("fedcova", "fedavg", "fedsgd", "solo", "median", "sift"):
        named = f"strategy.name={strategy}"
        runs += [
            f"{DIGITS} {named} {SETS} trainer.exact=false",
            f"{DIGITS} {named} noise.kind=missing trainer.name=labelprop",
            f"{DIGITS} {named} noise.kind=candidates noise.rate=0.1 rounds=3 {MIXED}",
            f"{GRAPH} {named} trainer.name=pta patience=2",
            f"{TABLE} {named} audit.all-rows=true data.true-label=truth",
        ]
    for strategy in ("fedcova strategy.guard=false", "fedavg", "fedsgd"):
        honoured = f"{GRAPH} strategy.name={strategy} sites.crossing=honour"
        runs += [f"{honoured} trainer.name={name}" for name in ("pta", "labelprop")]
    for strategy in ("fedavg", "fedcova"):
        private = f"strategy.name={strategy} privacy.epsilon=50"
        runs += [f"{DIGITS} {private} {FAULTS}", f"{TABLE} {private} privacy.public=site-a.csv"]
    runs += [f"{GRAPH} trainer.name={name}" for name in ("mlp", "sgc", "appnp", "dagnn")]
    ridge = ("", FAULTS, "trainer.kernel=linear", "sites.count=1", "strategy.name=fedavg")
    runs += [f"{DIGITS} {SETS} {more}" for more in ridge]
    fedcova = ("means=true", "guard=false", "sample=1 model.dim=10", "classifier=gaussian")
    runs += [f"{DIGITS} data.limit=1200 sites.count=2 strategy.{more}" for more in fedcova]
    return [
        *runs,
        f"{DIGITS} strategy.name=fedned strategy.uncertainty=1",
        f"{DIGITS} strategy.name=krum strategy.selected=2",
        f"{DIGITS} strategy.name=fedavgm sites.count=40 data.limit=900",
        f"{DIGITS} strategy.name=fedavg model.name=resnet18 rounds=1 data.limit=40",
        f"{DIGITS} strategy.name=sift trainer.name=gce noise.kind=instance",
        f"{DIGITS} trainer.name=clex strategy.name=fedcova rounds=2",
        f"{TABLE} data.path=site-a.csv data.site=ward data.test=site-b.csv noise.kind=asymmetric",
        f"{TABLE} data.path=site-a.csv data.validation-fraction=0.2 data.limit=50",
        f"{TABLE} strategy.name=sift audit.all-rows=true data.decisions=decisions.csv",
        "data.path=sets.mat trainer.name=dpcls rounds=4 sites.count=3 model.hidden=32",
        "data.path=nodes.csv data.label=label data.edges=edges.csv rounds=5 noise.edges=0.1",
        "data.path=images audit.all-rows=true rounds=2 strategy.name=sift",
        "data.path=images rounds=4 strategy.name=fedcova-plus model.name=resnet6 sites.count=3",
        f"{TABLE} strategy.name=sift audit.all-rows=true privacy.level=masked",
        "data.path=site-*.csv data.label=label strategy.name=sift privacy.level=masked "
        "privacy.epsilon=4 privacy.unit=row privacy.public=site-a.csv",
    ]


def write_inputs(folder: Path) -> None:
    """Write the made-up tables, graphs, candidate sets and images that the cases name."""
    rng = np.random.default_rng(0)
    truth = np.arange(300) % 3
    points = 3 * np.eye(5)[truth] + rng.normal(size=(300, 5))
    labels = np.where(rng.random(300) < 0.2, rng.integers(3, size=300), truth)
    table = pd.DataFrame(points.round(3)).add_prefix("x")
    table = table.assign(ward=rng.choice(["east", "west"], 300), label=labels, truth=truth)
    for name, rows in zip("abc", np.split(np.arange(300), [130, 220]), strict=True):
        table.iloc[rows].to_csv(folder / f"site-{name}.csv", index=False)
    decision = f"row,file,given,suggested,decision\n0,site-a.csv,{labels[0]},0,2\n"
    (folder / "decisions.csv").write_text(decision)

    pairs = rng.integers(300, size=(2100, 2))
    edges = pairs[(truth[pairs[:, 0]] == truth[pairs[:, 1]]) | (rng.random(2100) < 0.05)]
    words = rng.random((300, 90)) < 0.02 + 0.05 * (np.arange(90) % 3 == truth[:, None])
    np.savez(folder / "graph.npz", edges=edges, features=words.astype("f4"), labels=truth)
    table.drop(columns="truth").to_csv(folder / "nodes.csv", index=False)
    np.savetxt(folder / "edges.csv", edges, "%d", ",")

    sets = np.eye(3)[truth] + (rng.random((300, 3)) < 0.2) > 0
    arrays = {"data": points, "partial_target": sets.T, "target": np.eye(3)[truth].T}
    savemat(folder / "sets.mat", {name: array.astype(float) for name, array in arrays.items()})

    for number in range(60):
        path = folder / "images" / "ab"[number % 2]
        path.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(120 + 80 * (number % 2), size=(12, 12), dtype=np.uint8)
        Image.fromarray(pixels).save(path / f"{number}.png")


def fingerprint(case: str, folder: Path) -> dict:
    """Return result.json without its seconds, the rounds' metrics, and a hash of the audits."""
    words = re.sub(r"=(?=\S+\.(csv|npz|mat)|images)", f"={folder}/", case).split()
    with tempfile.TemporaryDirectory() as out:
        try:
            result = fedsift.run("engine=local", *words, out=out)
        except (fedsift.InputError, fedsift.RunError) as error:
            return {"error": str(error)}
        audits = b"".join(map(Path.read_bytes, sorted(Path(out).glob("sites/*/*.csv"))))
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
        result["config"] = tomllib.loads(Path(out, "config.toml").read_text())
    result["audits"] = hashlib.sha256(audits.replace(bytes(folder), b"")).hexdigest()
    result["metrics"] = [json.loads(line) | {"seconds": 0} for line in lines]
    del result["seconds"], result["out"]
    return json.loads(json.dumps(result).replace(str(folder), ""))


def compare(before: dict[str, dict], after: dict[str, dict]) -> bool:
    """Print the keys that differ in each case of ``after``. Return whether all are the same."""
    same = 0
    for case, new in after.items():
        old = before[case]
        differing = [key for key in old | new if old.get(key) != new.get(key)]
        if differing:
            print(f"{case}: {', '.join(differing)}")
        else:
            same += 1
    print(f"{same} of {len(after)} runs are the same.")
    return same == len(after)


def main() -> None:
    """Record or compare. A comparison exits with status 1 if anything differs."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", default="", help="a pattern that the cases' settings must match")
    arguments = parser.parse_args()
    # Privacy noise follows no seed, so a fixed pattern stands in for it.
    gaussian.secret_noise = lambda like: torch.arange(like.numel()).reshape(like.shape).sin()

    chosen = [case for case in cases() if re.search(arguments.only, case)]
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(Path(scratch))
        fingerprints = {case: fingerprint(case, Path(scratch)) for case in chosen}
    if arguments.action == "record":
        arguments.file.write_text(json.dumps(fingerprints))
    elif not compare(json.loads(arguments.file.read_text()), fingerprints):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
