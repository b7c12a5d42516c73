"""Kill `fedsift run` at random moments, resume it, and compare its model with a straight run's."""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RUN = [sys.executable, "-m", "fedsift", "run", "sites.fraction=0.7", "--resume"]


def finished(out: Path, *settings: str) -> str:
    subprocess.run([*RUN, *settings, f"--out={out}"], check=True, stdout=subprocess.DEVNULL)
    return json.loads((out / "result.json").read_text())["model_sha256"]


def started(out: Path, engine: str) -> subprocess.Popen:
    """Start a run, and return once it has a folder. Until then, a kill could change nothing."""
    command = [*RUN, f"engine={engine}", f"--out={out}"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    while not out.exists() and process.poll() is None:
        time.sleep(0.01)
    return process


def straight(out: Path, engine: str) -> float:
    """Return the seconds in which a run has a folder, but no result."""
    process, began = started(out, engine), time.time()
    process.wait()
    return (out / "result.json").stat().st_mtime - began


def killed(out: Path, engine: str, span: float) -> tuple[int, str]:
    """Return the rounds that were done at the kill, and the resumed run's model."""
    rng = random.Random(out.name)
    while not out.exists() or (out / "result.json").exists():  # that kill came too late
        shutil.rmtree(out, ignore_errors=True)
        process = started(out, engine)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(rng.uniform(0, span))
        process.kill()
        process.wait()
    path = out / "metrics.jsonl"
    rounds = len(path.read_text().splitlines()) if path.exists() else 0
    return rounds, finished(out, "engine=local")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="shared among the engines")
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        root, engines = Path(scratch), ["local", "fork", "ray"]
        spans = dict(zip(engines, pool.map(lambda e: straight(root / e, e), engines), strict=True))
        trials = [engines[number % 3] for number in range(kills)]
        folders = [root / str(number) for number in range(kills)]
        outcomes = list(pool.map(killed, folders, trials, map(spans.get, trials)))
        wanted = finished(root / "local")
    print("Rounds done at the kill:", *(rounds for rounds, _ in outcomes))
    print("The straight run's model:", Counter(model == wanted for _, model in outcomes))


if __name__ == "__main__":
    main()
