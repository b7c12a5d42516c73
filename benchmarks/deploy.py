"""Deployments with a real SuperLink and SuperNodes, beside their simulations."""

import argparse
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from deployed import FEDSIFT, Up, free_port, up
from harness import print_row, run_here, spread
from PIL import Image
from sklearn.datasets import load_digits

from fedsift.config.implied import with_audit_defaults
from fedsift.config.sources import gather

HEART = ["data.label=14", "strategy.name=fedcova"]
SERVICES = {
    "flower-superlink": "SuperLink",
    "flower_supernode": "SuperNodes",
    "deploy site": "ClientApps",
    "deploy gate": "gate",
    "flwr-serverapp": "ServerApp",
}


def init(folder: Path, files: list[Path], settings: list[str]) -> tuple[Path, dict]:
    """Return the deployment's folder, and the result of its simulation."""
    address = f"--address=127.0.0.1:{free_port()}"
    command = [*FEDSIFT, "deploy", "init", *map(str, files), *settings, address]
    subprocess.run([*command, f"--out={folder / 'out'}"], check=True, stdout=subprocess.DEVNULL)
    return folder / "out", run_here(with_audit_defaults(gather({"data.path": files}, *settings)))


def compared(title: str, running: Up, simulated: dict) -> None:
    result = running.result(900)
    audits = {path.parents[2].name for path in running.folder.rglob("audit.csv")}
    assert audits == {site["name"] for site in result["sites"]}
    same = result["model_sha256"] == simulated["model_sha256"]
    accuracies = (f"{each['accuracy']:.3f}" for each in (result, simulated))
    ordinary = [line["seconds"] for line in running.rounds() if "correcting_sites" not in line]
    counts = (str(result[key]) for key in ("rounds", "exchanges"))
    seconds = spread(ordinary[1:], 2), f"{time.time() - running.process.create_time():.0f}"
    print_row(title, *accuracies, "yes" if same else "no", *counts, *seconds)


def cpu_seconds(running: Up) -> Counter:
    used = Counter()
    for process in running.process.children(recursive=True):
        line = " ".join(process.cmdline())
        name = next((name for word, name in SERVICES.items() if word in line), "others")
        used[name] += sum(process.cpu_times()[:2])
    return used


def heart(folder: Path, data: Path) -> None:
    out, simulated = init(folder, sorted(data.glob("tables/heart/*.data")), HEART)
    with up(out) as running:
        running.until(lambda: len(running.rounds()) >= 2)
        before = cpu_seconds(running)
        running.until(lambda: len(running.rounds()) >= 16)  # corrections start after these
        used = cpu_seconds(running) - before
        compared("heart, `fedcova`", running, simulated)
    print("CPU seconds a round:", ", ".join(f"{n} {s / 14:.2f}" for n, s in used.most_common()))
    work = simulated["seconds"]["rounds"] / simulated["rounds"]
    print(f"A simulated round takes {work:.2f} s.")


def masks(folder: Path, data: Path) -> None:
    """Rounds of sift on the heart files, open and masked; then a site dies in a masked round."""
    files, settings = sorted(data.glob("tables/heart/*.data")), ["data.label=14", "rounds=12"]
    out, simulated = init(folder, files, [*settings, "privacy.level=open"])
    for title, words in {
        "open": [],
        "masked": ["privacy.level=masked"],
        "masked, all needed": ["privacy.level=masked", "sites.quorum=1"],
    }.items():
        with up(out, *words, run=re.sub(r"\W", "", title)) as running:
            compared(f"heart, {title}", running, simulated)
    with up(out, "privacy.level=masked", "sites.timeout=30", run="killed") as running:
        running.until(lambda: len(running.rounds()) >= 3, 400)
        time.sleep(0.5)
        running.service("site-1").kill()
        compared("heart, masked, a site killed", running, simulated)
    print("Sites in each round:", [line["sites"] for line in running.rounds()])


def faults(folder: Path, data: Path) -> None:
    files, settings = sorted(data.glob("tables/heart/*.data")), ["rounds=12", "audit.judge=model"]
    out, simulated = init(folder, files, [*HEART, *settings])
    for victim in ("site-1", "superlink"):
        with up(out, run=victim) as running:
            running.until(lambda running=running: len(running.rounds()) >= 3)
            time.sleep(0.5)
            running.service(victim).kill()
            killed, done = time.monotonic(), len(running.rounds()) + 1
            running.until(
                lambda running=running, done=done: any(
                    line["sites"] == len(files) for line in running.rounds()[done:]
                )
            )
            back = time.monotonic() - killed
            compared(f"heart, {re.sub('-1', '', victim)} killed", running, simulated)
        missed = sum("failed" in line for line in running.rounds())
        print(f"A round with every site ended {back:.0f} s later; {missed} lacked a site.")


def trainers(folder: Path, data: Path) -> None:
    """Digits at three sites, with the kind of label that each trainer is for."""
    pixels, digits = load_digits(return_X_y=True)
    table = pd.DataFrame(pixels).add_prefix("pixel ").assign(label=digits)
    tables = [folder / f"{site}.csv" for site in "abc"]
    for number, path in enumerate(tables):
        table[number::3].to_csv(path, index=False)
    for row, digit in enumerate(digits):
        (home := folder / "abc"[row % 3] / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(15 * pixels[row].reshape(8, 8))).save(home / f"{row}.png")
    for trainer, noise in {
        "dpcls": "noise.kind=candidates noise.rate=0.3",
        "labelprop": "noise.kind=missing noise.rate=0.9",
        "pta": "noise.kind=missing noise.rate=0.9",
        "clex": "noise.kind=symmetric noise.rate=0.3",
    }.items():
        files = [folder / site for site in "abc"] if trainer == "clex" else tables
        settings = f"data.label=label trainer.name={trainer} {noise} noise.sites=1 rounds=6"
        out, simulated = init(folder / trainer, files, [*settings.split(), "audit.judge=model"])
        with up(out) as running:
            compared(f"digits, `{trainer}`", running, simulated)


def main() -> None:
    suites = {suite.__name__: suite for suite in (heart, masks, faults, trainers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=suites)
    parser.add_argument("--data", type=Path, default=Path(), help="the folder of the data sets")
    arguments = parser.parse_args()
    header = "accuracy", "simulated", "same model", "rounds", "exchanges", "s a round", "s in all"
    print_row("", *header, header=True)
    for name in arguments.suites:
        with tempfile.TemporaryDirectory() as folder:
            suites[name](Path(folder), arguments.data.absolute())


if __name__ == "__main__":
    main()
