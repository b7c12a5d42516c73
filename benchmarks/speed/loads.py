"""The three loads as fedsift's settings, and their rows as files for its peers."""

import json
from pathlib import Path

import numpy as np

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
TITLES = {"mlp": "20 large sites", "small-sites": "1,000 small sites", "cnn": "10 sites, CNN"}


def loads(data: Path) -> dict[str, dict]:
    """Return each load's settings.

    Each batch size divides the sites' rows, so that every simulator takes the same steps.
    """
    fashion = PLAIN | {"data.name": "fashion-mnist", "model.name": "mlp", "rounds": 15}
    large_sites = {"sites.count": 20, "trainer.batch-size": 250, "trainer.learning-rate": 0.1}
    small_sites = {
        "sites.count": 1000,
        "sites.fraction": 0.1,
        "data.limit": 50_000,
        "trainer.batch-size": 10,
        "trainer.learning-rate": 0.03,
    }
    cifar = {
        "data.path": f"{data}/cifar10n/train-*.parquet",
        "data.test": f"{data}/cifar10n/test.parquet",
        "data.label": "clean_label",
        "model.name": "cnn",
        "rounds": 4,
        "sites.count": 10,
        "trainer.batch-size": 50,
        "trainer.learning-rate": 0.03,
    }
    return {
        "mlp": fashion | large_sites,
        "small-sites": fashion | small_sites,
        "cnn": PLAIN | cifar,
    }


def export(settings: dict, folder: Path) -> None:
    """Write what `work.open_work` reads: the rows, the first weights and each round's sites."""
    simulation = simulate(parse(settings))
    sites = list(simulation.sites.values())
    arrays = {
        "train-images": np.concatenate([site.features for site in sites]),
        "train-labels": np.concatenate([site.evidence.argmax(1) for site in sites]),
        "test-images": simulation.scorer.features,
        "test-labels": simulation.scorer.labels,
    }
    for name, array in arrays.items():
        np.save(folder / name, array)
    weights = starting_weights(simulation.spec.architecture, simulation.config)
    np.savez(folder / "weights", *weights.values())
    rounds = range(1, settings["rounds"] + 1)
    work = {
        "settings": settings,
        "starts": np.cumsum([0, *(len(site.rows) for site in sites)]).tolist(),
        "participants": [
            sample_sites(simulation.config, range(len(sites)), round) for round in rounds
        ],
    }
    (folder / "work.json").write_text(json.dumps(work))
