"""Fixtures for all tests: short runs, made-up data, and Flower's apps in this process."""

import io
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from hypothesis import settings
from PIL import Image

import fedsift
from fedsift import apps
from fedsift.config.sources import gather
from fedsift.deploy.run import host
from fedsift.messages import Call, Reply
from fedsift.runtime.grid import WorkerGrid
from tests.pretend_cuda import pretend_cuda

pytest.register_assert_rewrite("tests.browsing", "tests.data")  # helpers that hold assertions
settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def pytest_make_parametrize_id(val, argname):
    """Bytes may hold a time, as gzip's do, and parallel workers must agree on each test's name."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def pretend():
    with pretend_cuda() as device:
        yield device


@pytest.fixture
def run(tmp_path_factory):
    """`fedsift.run` into a fresh folder, in this process unless a setting says otherwise."""

    def run(*sources, **settings):
        out = tmp_path_factory.mktemp("run")
        return fedsift.run("engine=local", *sources, out=out, **settings)

    return run


@pytest.fixture
def audit(tmp_path_factory):
    """A short `fedsift.audit` into a fresh folder, in this process."""

    def audit(*tables, **settings):
        out = tmp_path_factory.mktemp("audit")
        return fedsift.audit("engine=local", "rounds=3", *tables, out=out, **settings)

    return audit


@pytest.fixture
def audits():
    """Read all of a run's audit files as one table of text, with a `site` column."""

    def audits(result):
        paths = {s["name"]: Path(result["out"], s["folder"], "audit.csv") for s in result["sites"]}
        tables = [
            pd.read_csv(path, dtype=str, keep_default_na=False).assign(site=name)
            for name, path in paths.items()
        ]
        return pd.concat(tables).astype({"row": int, "confidence": float, "suspicion": float})

    return audits


@pytest.fixture
def site_files():
    def site_files(result):
        """The sites' files, without the run folder's path, which the pages' commands hold."""
        out = str(result["out"]).encode()
        paths = Path(result["out"], "sites").glob("*/*")
        return {
            (path.parent.name, path.name): path.read_bytes().replace(out, b"RUN") for path in paths
        }

    return site_files


@pytest.fixture
def by_row():
    return lambda result: fedsift.load(result["out"]).audits().set_index("row").sort_index()


@pytest.fixture
def metrics():
    def metrics(result):
        text = Path(result["out"], "metrics.jsonl").read_text()
        return [json.loads(line) for line in text.splitlines()]

    return metrics


@pytest.fixture
def no_figures(monkeypatch):
    """Have sweeps draw no figures, which are slow. reports/test_pages.py looks at them."""
    monkeypatch.setattr("fedsift.sweeps.output.figures.choice.all_charts", lambda results: [])


@pytest.fixture
def no_downloads(monkeypatch):
    """Fail the test if it would fetch MNIST, or a set in its format."""
    monkeypatch.setattr("torchvision.datasets.MNIST.download", lambda _: pytest.fail("downloads"))


@pytest.fixture
def blobs():
    """Make a table of well-separated classes: columns x0 to x5, and `label`."""

    def blobs(labels, seed=0):
        rng = np.random.default_rng(seed)
        numbers = pd.factorize(pd.Series(labels))[0]
        points = 5 * np.eye(6)[numbers] + rng.normal(size=(len(labels), 6))
        return pd.DataFrame(points.round(3), columns=[f"x{n}" for n in range(6)]).assign(
            label=labels
        )

    return blobs


@pytest.fixture
def flipped(blobs):
    """Three sites. The last labels every `cat` as `dog` in its first 60 rows."""
    table = blobs(["cat", "dog", "eel"] * 120).assign(site=np.repeat(["a", "b", "c"], 120))
    wrong = (table["label"] == "cat") & (table.index >= 240) & (table.index < 300)
    return table.assign(label=table["label"].mask(wrong, "dog")), wrong.to_numpy()


@pytest.fixture
def habitual(blobs):
    """Three sites with one habit: an `a` with a large x3 is called `b`. A judge learns that."""
    table = blobs(list("abc") * 300).assign(site=np.repeat(list("pqr"), 300))
    wrong = (table["label"] == "a") & (np.arange(900) % 9 < 6)
    table["x3"] += 6 * wrong
    return table.assign(truth=table["label"], label=table["label"].mask(wrong, "b"))


@pytest.fixture
def saved(tmp_path):
    """Save a table as CSV, and return the settings that train on it."""

    def saved(table, name="rows.csv"):
        table.to_csv(tmp_path / name, index=False)
        return {"data.path": tmp_path / name, "data.label": "label"}

    return saved


@pytest.fixture
def planted():
    """Make the arrays of a graph: three classes, edges mostly within them, and weak features."""

    def planted(nodes=300):
        rng = np.random.default_rng(0)
        labels = np.arange(nodes) % 3
        pairs = rng.integers(nodes, size=(7 * nodes, 2))
        alike = labels[pairs[:, 0]] == labels[pairs[:, 1]]
        chances = 0.02 + 0.05 * (np.arange(90) % 3 == labels[:, None])
        return {
            "edges": pairs[alike | (rng.random(len(pairs)) < 0.05)],
            "features": (rng.random(chances.shape) < chances).astype(np.float32),
            "labels": labels,
        }

    return planted


@pytest.fixture
def graph(planted, tmp_path):
    """Save the planted graph, and return the settings that train on it."""
    np.savez(tmp_path / "graph.npz", **planted())
    return {"data.path": str(tmp_path / "graph.npz"), "data.labels-per-class": 5, "sites.count": 3}


@pytest.fixture
def ways(graph, blobs, saved):
    """Short runs that between them use every trainer and every kind of exchange."""
    sites = "site-0:dpcls,site-1:labelprop,site-2:pta,site-3:clex"
    candidates = {"noise.kind": "candidates", "noise.rate": 0.1, "data.limit": 400, "rounds": 3}
    table = {key: str(value) for key, value in saved(blobs(list("abcde") * 40)).items()}
    return {
        "mixed": candidates | {"sites.count": 5, "sites.trainers": sites, "model.name": "cnn"},
        "plus": {"strategy.name": "fedcova-plus", "strategy.correct-every": 2, "rounds": 3}
        | {"model.name": "resnet6", "sites.count": 3, "data.limit": 300},
        "ridge": candidates
        | table
        | {"audit.all-rows": True, "trainer.name": "dpcls", "model.hidden": 64},
        "graph": graph
        | {"trainer.name": "pta", "sites.crossing": "honour", "trainer.steps": 2, "rounds": 3}
        | {"strategy.name": "median"},  # which takes a message for each site
    }


class FlowerApps:
    """The apps as Flower loads them, in this process, with every message serialised.

    ``sites`` has the data of each deployed site. Without any, three nodes simulate.
    """

    def __init__(self, folder, sites=()):
        self.folder, self.out, self.heard = folder, folder / "server/main", []
        self.description = ""
        self.meddle = lambda call, node: None  # is called before each message is served
        self.nodes = [
            {"site": name, "data": str(data), "folder": str(folder / name)}
            for name, data in dict(sites).items()
        ]
        self.settings = {"out": str(self.out)}
        if sites:
            self.settings |= {"data.path": "sites:*", "sites.names": list(sites)}

    def restart_nodes(self):
        apps.simulated_node.cache_clear()
        host.host_for.cache_clear()

    def run(self, *sources):
        self.restart_nodes()
        nodes = self.nodes or [{}] * 3
        self.connected = list(range(len(nodes)))

        def send_to_slot(slot, message):
            assert slot in self.connected
            return self.send(nodes[slot % len(nodes)], message)

        # Each node has a spare slot, for `rejoin`.
        slots = [partial(send_to_slot, slot) for slot in range(2 * len(nodes))]
        grid = WorkerGrid(slots, lambda: self.connected)
        apps.server_app(grid, Context(1, 1, {}, RecordDict(), gather(self.settings, *sources)))
        return fedsift.load(self.out).result | {"out": str(self.out)}

    def rejoin(self, node):
        """Disconnect a deployed site, and connect it again under a new node id."""
        slot = self.nodes.index(node)
        self.connected.remove(slot)
        self.connected.append(slot + len(self.nodes))

    def send(self, node, message):
        def wire(message):
            return message_from_proto(message_to_proto(message))

        self.message, call = message, Call.from_record(message.content)
        self.description = call.run or self.description  # A deployed site gets each only once.
        call = replace(call, run=self.description)
        if error := self.meddle(call, node):
            error = error if isinstance(error, Error) else Error(0, error)
            return lambda: Message(error, reply_to=message)
        reply = wire(apps.client_app(wire(message), Context(1, 2, node, RecordDict(), {})))
        self.heard.append((call, Reply.from_record(reply.content)))
        return lambda: reply


@pytest.fixture
def flower_apps(tmp_path_factory):
    return lambda sites=(), folder=None: FlowerApps(
        folder or tmp_path_factory.mktemp("apps"), sites
    )


@pytest.fixture
def clinics(blobs, tmp_path):
    """Save three sites' tables, each in a way of its own. Return their paths by site."""
    table = blobs(list("abc") * 60).assign(ward=["east", "west"] * 90)
    table.loc[:29:7, "label"] = "b"
    paths = {name: tmp_path / f"{name}.csv" for name in ("north", "south", "west")}
    table[:70].to_csv(paths["north"], index=False)
    south = table[70:130].rename(columns=str.upper).iloc[:, ::-1]
    south.to_csv(paths["south"], index=False, sep=";", decimal=",")
    table[130:].drop(columns="x5").query("label != 'c'").to_csv(paths["west"], index=False)
    return paths


@pytest.fixture
def png():
    def png(pixels):
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "PNG")
        return buffer.getvalue()

    return png


@pytest.fixture
def stripes(tmp_path):
    """Save two class folders of images in mixed sizes and modes, and return their parent."""
    rng = np.random.default_rng(0)
    for number in range(60):
        folder = tmp_path / "stripes" / ["across", "down"][number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        side = rng.choice([20, 20, 24, 110])
        waves = 120 + 80 * np.sin(np.arange(side) * 20 / side + rng.uniform(0, 6))
        pixels = (waves if number % 2 else waves[:, None]) + rng.normal(0, 9, (side, side))
        image = Image.fromarray(pixels.astype(np.uint8)).convert(rng.choice(["L", "RGB", "RGBA"]))
        image.save(folder / f"{number}.png")
    return tmp_path / "stripes"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import (
        sync_playwright,  # so that tests/models/test_cuda.py runs without it
    )

    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (path := next(found, None)):
        pytest.skip("needs Chromium on the path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return SHARED_DATA
