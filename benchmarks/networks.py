"""Whole audits over a slow and lossy network, with the server and each site in a namespace."""

import argparse
import math
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from deployed import FEDSIFT, up
from harness import print_row
from slow_network import Host, network

import fedsift

DELAY, LOSS = 0.1, 0.01
_ACKNOWLEDGEMENT = 100  # a packet without data has fewer bytes
Trigger = Callable[[bool, int], float]


def in_an_upload(seconds: float) -> Trigger:
    """Cut at the fifth full packet in a row that the site sends."""
    full = 0

    def trigger(outgoing: bool, size: int) -> float:
        nonlocal full
        if outgoing:
            full = full + 1 if size > 1400 else 0
        return seconds * (full == 5)

    return trigger


def as_a_call_arrives(seconds: float) -> Trigger:
    """Cut at an answer that the gate has held back: that to a site which asks for work."""
    asked = math.inf

    def trigger(outgoing: bool, size: int) -> float:
        nonlocal asked
        if size > _ACKNOWLEDGEMENT and outgoing:
            asked = time.monotonic()
        held = time.monotonic() - asked > DELAY + 0.25
        return seconds * (size > _ACKNOWLEDGEMENT and held)

    return trigger


def audit(title: str, files: list[Path], label: str, cuts: list[Trigger], folder: Path) -> None:
    """Each cut hits another site, two rounds after the last one has healed."""
    simulated = fedsift.audit(*files, label=label, engine="local", out=folder / "simulated")
    with network(1 + len(files), DELAY, LOSS) as (server, *sites), ExitStack() as stack:
        names, out = [site["name"] for site in simulated["sites"]], folder / "deployed"
        init = "deploy", "init", f"--label={label}", f"--address={server.address}", f"--out={out}"
        remote = [f"--remote={name}" for name in names]
        subprocess.run([*FEDSIFT, *init, *remote], check=True, stdout=subprocess.DEVNULL)
        started = time.monotonic()
        running = stack.enter_context(up(out, enter=server.enter))
        for name, file, site in zip(names, files, sites, strict=True):
            shutil.copy(file, out / "sites" / name / "data")
            stack.enter_context(up(out / "sites" / name, enter=site.enter))
        for site, trigger in zip(sites, cuts, strict=False):
            done = len(running.rounds()) + 2
            running.until(lambda done=done: len(running.rounds()) >= done, 600)
            site.cut_when = trigger
            running.until(lambda site=site: site.cuts and time.monotonic() > site.cut_until, 600)
        result = running.result(3600)
        report(title, result, simulated, out, sites, time.monotonic() - started)


def report(
    title: str, result: dict, simulated: dict, out: Path, sites: list[Host], seconds: float
) -> None:
    verdicts = partial(pd.read_csv, usecols=["row", "suggested", "suspicion", "action", "ask"])
    audits = sum(
        verdicts(out / own["folder"] / "runs/main/audit.csv").equals(
            verdicts(Path(simulated["out"], own["folder"], "audit.csv"))
        )
        for own in simulated["sites"]
    )
    same = "yes" if result["model_sha256"] == simulated["model_sha256"] else "no"
    missed = [note for note in result["notes"] if "left out" in note]
    counts = len(sites), audits, len(missed), result["exchanges"], round(seconds)
    sizes = sum(result["bytes"].values()), sum(site.sent + site.received for site in sites)
    print_row(title, same, *map(str, counts), *(f"{size / 1e6:.1f}" for size in sizes))
    for note in missed:
        print(note)


def split(table: Path, count: int, folder: Path) -> list[Path]:
    rows = pd.read_csv(table, dtype=str)
    owners = np.random.default_rng(0).permutation(len(rows)) % count
    paths = [folder / f"site-{number:02}.csv" for number in range(count)]
    for number, path in enumerate(paths):
        rows[owners == number].to_csv(path, index=False)
    return paths


def main() -> None:
    cuts = {
        "heart": [],
        "cuts": [in_an_upload(30), as_a_call_arrives(30)],
        "outage": [in_an_upload(90)],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the data sets")
    parser.add_argument("cases", nargs="+", choices=[*cuts, "4", "20"], help="a number is of sites")
    given = parser.parse_args()
    header = "same model", "sites", "same audits", "left out", "exchanges", "s"
    print_row("", *header, "MB of arrays", "MB on the wire", header=True)
    for case in given.cases:
        with tempfile.TemporaryDirectory() as name:
            if case in cuts:
                files = sorted(given.data.absolute().glob("tables/heart/*.data"))
                audit(case, files, "14", cuts[case], Path(name))
            else:
                files = split(given.data / "tables/mammography.csv", int(case), Path(name))
                audit("mammography", files, "label", [], Path(name))


if __name__ == "__main__":
    main()
