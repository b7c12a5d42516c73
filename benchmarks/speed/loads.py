"""The three loads as fedsift's settings, and their rows as files for its peers."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.csv import write_csv

from fedsift.config.parse import parse
from fedsift.models.networks.pretrained import starting_weights
from fedsift.sim.simulation import simulate
from fedsift.strategies.participants import sample_sites

PLAIN = {
    "strategy.name": "fedavg",
    "noise.kind": "none",
    "sites.partition": "iid",
    "sites.fraction": 1.0,
    "trainer.epochs": 1,
    "trainer.schedule": "constant",
    "trainer.augment": "none",
    "trainer.momentum": 0.9,
    "trainer.weight-decay": 5e-4,
    "audit.judge": "model",
    "device": "cpu",
}


def loads(data: Path) -> dict[str, dict]:
    """Each batch size divides the sites' rows, so that every simulator takes the same steps."""
    fashion = PLAIN | {"data.name": "fashion-mnist", "model.name": "mlp", "rounds": 15}
    return {
        "mlp": fashion
        | {"sites.count": 20, "trainer.batch-size": 250, "trainer.learning-rate": 0.1},
        "small-sites": fashion
        | {"sites.count": 1000, "sites.fraction": 0.1, "data.limit": 50_000}
        | {"trainer.batch-size": 10, "trainer.learning-rate": 0.03},
        "cnn": PLAIN
        | {"data.path": f"{data}/cifar10n/train-*.parquet", "data.label": "clean_label"}
        | {"data.test": f"{data}/cifar10n/test.parquet", "model.name": "cnn", "rounds": 4}
        | {"sites.count": 10, "trainer.batch-size": 50, "trainer.learning-rate": 0.03},
    }


def made_up_table(rows: int, folder: Path) -> Path:
    """Write a CSV file of 20 numbers and a ``label`` of four classes, of two clusters each."""
    rng, path = np.random.default_rng(0), folder / f"{rows}.csv"
    centres, clusters = rng.normal(0, 0.6, (8, 20)), rng.integers(8, size=rows)
    numbers = (centres[clusters] + rng.normal(size=(rows, 20))).round(4)
    columns = {f"x{place}": column for place, column in enumerate(numbers.T)}
    write_csv(pa.table(columns | {"label": clusters % 4}), path)
    return path


def export(settings: dict, folder: Path) -> str:
    """Write what `work.open_work` reads. Return the precision that fedsift chooses for it."""
    simulation = simulate(parse(settings))
    sites, scorer = list(simulation.sites.values()), simulation.scorer
    arrays = {
        "train-images": np.concatenate([site.features for site in sites]),
        "train-labels": np.concatenate([site.evidence.argmax(1) for site in sites]),
        "test-images": scorer.features,
        "test-labels": scorer.labels,
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    first = starting_weights(simulation.spec.architecture, simulation.config)
    np.savez(folder / "weights", *first.values())
    rounds = range(1, settings["rounds"] + 1)
    work = {
        "settings": settings | {"precision": simulation.config.precision},
        "starts": np.cumsum([0, *(len(site.rows) for site in sites)]).tolist(),
        "participants": [
            sample_sites(simulation.config, range(len(sites)), round) for round in rounds
        ],
    }
    (folder / "work.json").write_text(json.dumps(work))
    return simulation.config.precision


def rewrite(folder: Path, changes: dict) -> None:
    """Change settings that leave the rows, the sites and the first weights as they are."""
    work = json.loads((folder / "work.json").read_text())
    work["settings"] |= changes
    (folder / "work.json").write_text(json.dumps(work))
