"""Write the folders that stand for a release in test_releases.py, from made-up rows.

    PYTHONPATH=CHECKOUT:CHECKOUT/tests python tests/releases/write.py tests/releases/COMMIT

An unfinished run has ``expected.safetensors``, the model that the release itself ends it with.
"""

import shutil
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import conftest
import numpy as np
import pandas as pd

import fedsift
from fedsift.deploy.setup.creation import create
from fedsift.reviewing.review import Review

ROOT = "@ROOT@"  # stands for the fixtures' folder, in every path that a file holds
SMALL = "engine=local rounds=4 model.hidden=8 data.label=label audit.judge=model"
FINISHED = {
    "sift": "strategy.name=sift audit.judge=kernel audit.all-rows=true",
    "fedcova": "model.dim=4",
    "ridge": "trainer.name=dpcls noise.kind=candidates noise.rate=0.3",
    "solo": "strategy.name=solo",
}
UNFINISHED = FINISHED | {
    **{n: f"strategy.name={n}" for n in ("fedsgd", "fedavgm", "fedadam", "fednoro", "rofl")},
    "fedcova": "model.dim=4 strategy.guard=false strategy.threshold=0",
    "fedcorr": "strategy.name=fedcorr rounds=9",
    "fedned": "strategy.name=fedned strategy.uncertainty=1",
    "dpcls": f"{FINISHED['ridge']} strategy.name=fedavg trainer.exact=false sites.dropout=0.2",
    "stopping": "data.path={rows}/graph.npz data.label= data.labels-per-class=3 sites.count=2 "
    "trainer.name=pta sites.crossing=honour patience=1 rounds=30",
    "plugin": "strategy.name=remembering",
    "frozen": "strategy.name=fedadam model.name=remembering:partly_frozen",
    **{
        f"private-{name}": f"strategy.name={name} model.dim=4 privacy.epsilon=1000 "
        "privacy.public={rows}/north.csv"
        for name in ("fedavg", "fedcova")
    },
}
PLUGIN = """
from torch import nn

from fedsift.plugin import Aggregator


def partly_frozen(shape, outputs):
    frozen = nn.Linear(shape[0], 8).requires_grad_(False)
    return nn.Sequential(frozen, nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, outputs))


class Remembering(Aggregator):
    memory = ("moments", "round", "seen")
    moments, round, seen = {}, 0, frozenset()

    def combined(self, round, changes, rows):
        assert (self.round, len(self.seen)) == (round - 1, round - 1)
        first = next(iter(changes.values()))
        self.moments = {name: t + self.moments.get(name, 0) / 2 for name, t in first.items()}
        self.round, self.seen = round, {*self.seen, round}
        return {n: first[n] if "running" in n else t for n, t in self.moments.items()}
"""


class Killed(BaseException):
    pass


def write_rows(folder):
    rng, truth = np.random.default_rng(0), np.arange(40) % 3
    for name, wrong in {"north": 0, "south": 0.1, "west": 0.6}.items():
        table = pd.DataFrame((4 * np.eye(3)[truth] + rng.normal(size=(40, 3))).round(2))
        labels = np.where(rng.random(40) < wrong, rng.integers(3, size=40), truth)
        table = table.add_prefix("x").assign(label=np.array(list("abc"))[labels])
        table.to_csv(folder / f"{name}.csv", index=False)
    truth, pairs = np.arange(90) % 3, rng.integers(90, size=(500, 2))
    edges = pairs[(truth[pairs[:, 0]] == truth[pairs[:, 1]]) | (rng.random(500) < 0.1)]
    features = np.eye(3, dtype="f4")[truth] + rng.normal(size=(90, 3)).astype("f4")
    np.savez_compressed(folder / "graph.npz", edges=edges, features=features, labels=truth)
    (folder / "remembering.py").write_text(PLUGIN.lstrip())
    (info := folder / "remembering-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: remembering\nVersion: 1\n")
    points = "[fedsift.strategies]\nremembering = remembering:Remembering\n"
    (info / "entry_points.txt").write_text(points)


def killed_at(name, count, run):
    """End a run just before it writes a file of this name for the ``count``-th time."""
    replace, written = Path.replace, []

    def dying(draft, path):
        if name in path.name:
            written.append(path)
        if len(written) == count:
            raise Killed
        return replace(draft, path)

    with patch.object(Path, "replace", dying), suppress(Killed):
        run()


def killed_in_round_three(run):
    """The sites have then done a round that the server's checkpoint knows nothing of."""
    killed_at("checkpoint", 3, run)


def review(folder):
    """Answer twelve rows of each site's queue as the page does, and learn after the tenth."""
    opened = Review(folder)
    for count, special in ((10, {0: -3, 1: -2}), (2, {})):  # drop and unsure
        rows = opened.rows
        for index, site in enumerate(opened.sites):
            waiting = rows.queue[opened.answers[rows.queue] == -1]
            queue = waiting[rows.site[waiting] == index][:count]
            truth = site.stored.site.rows[rows.place[queue]] % 3
            opened.decide(queue, [special.get(n, label) for n, label in enumerate(truth)])
        if special:
            opened.learn()
    opened.close()


def write_reviewed(root, files, run):
    """Write runs that hold decisions, or that began with some."""
    settings = *SMALL.split(), "audit.judge=kernel"
    fedsift.audit(*files.values(), *settings, out=root / "reviewed")
    review(root / "reviewed")
    audit = partial(fedsift.audit, *files.values(), *settings, out=root / "audited")
    killed_at("result.json", 1, audit)
    review(root / "audited")

    shutil.copy(root / "reviewed/sites/west/audit.csv", root / "rows/west.decisions")
    words = "strategy.name=sift audit.judge=kernel data.decisions={rows}/west.decisions"
    killed_in_round_three(partial(run, words, root / "decided"))


def write_masked(folder, files):
    """Write a finished deployment under masks, in which one site keeps a transcript."""
    deployed = conftest.FlowerApps(folder, files)
    words = "strategy.name=fedavg rounds=2 privacy.level=masked privacy.transcript=true"
    private = f"privacy.epsilon=2 privacy.public={files['north']} audit.all-rows=true"
    deployed.run(*f"{SMALL} {words} {private}".split())
    for site in ("south", "west"):
        for way in ("sent", "received"):
            shutil.rmtree(folder / site / "runs/main" / way)


def write_images(root):
    """Write a model with the release's own network for images, and what it predicts."""
    labels = np.arange(60) % 3
    pixels = (
        np.random.default_rng(0).integers(156, size=(60, 6, 6, 3))
        + 100 * np.eye(3)[labels, None, None]
    )
    np.savez_compressed(rows := root / "rows/images.npz", image=pixels.astype("u1"), label=labels)
    words = f"{SMALL} strategy.name=fedavg sites.count=2 data.path={rows}".split()
    fedsift.run(*words, out=(out := root / "images"))
    fedsift.load(out).predict(rows).to_csv(out / "expected.csv", index=False)
    shutil.rmtree(out / "sites")


def write(root, spare):
    (rows := root / "rows").mkdir()
    write_rows(rows)
    sys.path.append(str(rows))
    files = {path.stem: path for path in sorted(rows.glob("*.csv"))}

    def run(words, out):
        words = f"data.path={{rows}}/*.csv {SMALL} {words}".split()
        fedsift.run(*(word.format(rows=rows) for word in words), out=out)

    for name, words in FINISHED.items():
        run(words, out := root / "finished" / name)
        fedsift.load(out).predict(files["west"]).to_csv(out / "expected.csv", index=False)
    for name, words in UNFINISHED.items():
        killed_in_round_three(partial(run, words, out := root / "unfinished" / name))
        if "private" not in name:  # whose noise never repeats
            run(words, spare / name)
            shutil.copy(spare / name / "model.safetensors", out / "expected.safetensors")

    write_images(root)
    write_reviewed(root, files, run)
    write_masked(root / "masked", files)

    base = dict(word.split("=") for word in SMALL.split()) | {"data.path": f"{rows}/*.csv"}
    plan = {"base": base, "grid": {"strategy.name": ["fedavg", "median"]}, "seeds": 1}
    fedsift.sweep(plan, out=root / "sweep")
    shutil.rmtree(root / "sweep/figures")  # they are large, and follow from the rest

    words = [*map(str, files.values()), "rounds=4", "model.hidden=8"]
    create(words, "label", [], None, root / "deployment")
    for folder in [root / "deployment/image", *root.glob("deployment/**/keys")]:
        shutil.rmtree(folder)
    for folder in root.glob("deployment/sites/*/image"):
        shutil.rmtree(folder)

    words = f"{SMALL} {UNFINISHED['fedcova']}".split()
    killed_in_round_three(partial(conftest.FlowerApps(root / "deployed", files).run, *words))
    out = Path(conftest.FlowerApps(spare / "deployed", files).run(*words)["out"])
    shutil.copy(out / "model.safetensors", root / "deployed/expected.safetensors")


def main(target):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as spare:
        write(root := Path(scratch), Path(spare))
        for path in [*root.rglob("*.html"), *root.rglob("*.pyc")]:  # pages are never read back
            path.unlink()
        for path in filter(Path.is_file, root.rglob("*")):
            content = path.read_bytes()
            if scratch.encode() in content and path.suffix == ".safetensors":
                padded = ROOT.ljust(len(scratch), "/")  # as its header has a fixed length
                path.write_bytes(content.replace(scratch.encode(), padded.encode()))
            elif scratch.encode() in content:
                path.write_text(content.decode().replace(scratch, ROOT))
        shutil.copytree(root, target)


if __name__ == "__main__":
    main(sys.argv[1])
