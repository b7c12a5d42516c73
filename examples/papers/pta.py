"""PTA: "On the Equivalence of Decoupled Graph Convolution Network and Label Propagation".

By Dong, Chen, Feng, He, Bi, Ding and Cui, WWW 2021. This makes its comparison of PTS, PTD, PTA and
APPNP on the citation graphs Cora-ML and Citeseer, its ablations of APPNP, its experiments with
label noise and edge noise, and its test curves and times. It then splits the graphs among five
sites. docs/papers/pta.md has the results.
"""

from typing import Any

from paper import DataFile, Paper, Sweep, main

REPOSITORY = (
    "https://raw.githubusercontent.com/DongHande/PT_propagation_then_training/"
    "3f346ff161d2a0b807e3c0269ad26a7266305cc3"
)
GRAPHS = {
    "Cora-ML": DataFile(
        "cora_ml.npz",
        f"{REPOSITORY}/data/cora_ml.npz",
        "e3439bfd32c4a962d5c56a4f313793baee39181c208c90a3915b61183d3e1cda",
    ),
    "Citeseer": DataFile(
        "citeseer.npz",
        f"{REPOSITORY}/data/citeseer.npz",
        "9c72e32115590d1e6b2701f7af490519c8b2948ade22ec513e262aac3e47f722",
    ),
}
CREDIT = (
    "Cora-ML is by McCallum et al. and by Bojchevski and Günnemann, and Citeseer by Giles et al."
)

# The trainers' defaults are the published settings, with early stopping.
METHODS: dict[str, dict[str, Any]] = {
    "mlp": {"trainer.name": "mlp"},
    "sgc": {"trainer.name": "sgc"},
    "dagnn": {"trainer.name": "dagnn"},
    "appnp": {"trainer.name": "appnp"},
    "appnp-unweighted": {"trainer.name": "appnp", "trainer.weighted": False},
    "appnp-fast": {"trainer.name": "appnp", "trainer.fast": True},
    "pts": {"trainer.name": "pta", "trainer.form": "static"},
    "ptd": {"trainer.name": "pta", "trainer.form": "dynamic"},
    "pta": {"trainer.name": "pta"},
    "pta-crossing": {"trainer.name": "pta", "sites.crossing": "honour"},
}
NAMES = {
    "mlp": "MLP",
    "sgc": "SGC",
    "dagnn": "DAGNN",
    "appnp": "APPNP",
    "appnp-unweighted": "APPNP without weights",
    "appnp-fast": "APPNP without propagation at inference",
    "pts": "PTS",
    "ptd": "PTD",
    "pta": "PTA",
    "pta-crossing": "PTA with the edges between sites",
    "rounds": "Epochs",
    "noise.rate": "Wrong labels",
    "noise.edges": "Rewired edges",
    "stopping_accuracy": "Stopping accuracy",
}
PUBLISHED = {
    "source": "the notebook reproduce_results.ipynb of APPNP's authors, with a 95% interval",
    "rows": {"APPNP": ["85.05 ± 0.23", ""]},
}


def sweeps(paper: Paper) -> dict[str, Sweep]:
    """Return the sweeps on whole graphs, and the one across sites."""
    graphs = {name: {"data.path": paper.file(file)} for name, file in GRAPHS.items()}
    # APPNP takes over a thousand epochs, so the small size has one graph for the later sweeps.
    some_graphs = paper.by_size(small={"Cora-ML": graphs["Cora-ML"]}, full=graphs)
    shared = {
        "seeds": paper.by_size(small=2, full=100),
        "baseline": "appnp",
        "names": NAMES,
        "base": {"sites.count": 1},
        "cases": some_graphs,
    }
    return {
        "pooled": shared | pooled(paper) | {"cases": graphs},
        "label-noise": shared | label_noise(paper),
        "edge-noise": shared | edge_noise(paper),
        "curves": shared | curves(paper),
        "federated": shared | federated(paper),
    }


def variants(*names: str) -> dict[str, dict[str, Any]]:
    """Return the settings of these `METHODS`, by name."""
    return {name: METHODS[name] for name in names}


def pooled(paper: Paper) -> Sweep:
    """Compare the methods on whole graphs, by accuracy and by time, and take APPNP apart."""
    other_baselines = paper.by_size(small=[], full=["mlp", "sgc", "dagnn"])
    compared = [*other_baselines, "appnp", "pts", "ptd", "pta"]
    ablations = ["appnp-unweighted", "appnp-fast"]
    return {
        "variants": variants(*compared, *ablations),
        "tables": {
            "pooled": {"methods": compared, "caption": CREDIT, "published": PUBLISHED},
            "ablations": {"methods": ["appnp", *ablations], "caption": "What APPNP's parts add."},
            "time": {"methods": compared, "metrics": ["rounds", "seconds.total"]},
        },
        "figures": {
            "time": {
                "methods": compared,
                "metrics": "stopping_accuracy",
                "x": "seconds",
                "log": "x",
            },
        },
    }


def label_noise(paper: Paper) -> Sweep:
    """Make a share of the training labels wrong. As in the paper, the stopping nodes' are right."""
    noise = {"kind": "flip", "sites": 1.0, "spread": "fixed", "stopping-nodes": False}
    rates = paper.by_size(small=[0.2, 0.4], full=[0.0, 0.1, 0.2, 0.3, 0.4, 0.5])
    return against(paper, "noise.rate", rates) | {"base": {"sites.count": 1, "noise": noise}}


def edge_noise(paper: Paper) -> Sweep:
    """Rewire a share of the edges to join different classes."""
    shares = paper.by_size(small=[0.2, 0.4], full=[0.0, 0.1, 0.2, 0.3, 0.4, 0.5])
    return against(paper, "noise.edges", shares)


def curves(paper: Paper) -> Sweep:
    """Test after more and more epochs, without early stopping."""
    epochs = paper.by_size(small=[25, 50, 100, 200, 400], full=[*range(25, 501, 25), 750, 1000])
    return against(paper, "rounds", epochs) | {
        "base": {"sites.count": 1, "patience": 0},
        "seeds": paper.by_size(small=2, full=10),
    }


def against(paper: Paper, key: str, values: list[Any]) -> Sweep:
    """Return the parts of a sweep that shows the test accuracy against one key."""
    other_forms = paper.by_size(small=[], full=["pts", "ptd"])
    name = "by-" + key.replace(".", "-")
    return {
        "variants": variants("appnp", *other_forms, "pta"),
        "grid": {key: values},
        "tables": {name: {}},
        "figures": {name: {"x": key}},
    }


def federated(paper: Paper) -> Sweep:
    """Split a graph among five sites. Only PTA can use the edges between them."""
    return {
        "base": {"sites.count": 5},
        "seeds": paper.by_size(small=1, full=100),
        "variants": variants("appnp", "pta", "pta-crossing"),
        "tables": {"federated": {"metrics": ["accuracy", "rounds", "bytes.total"]}},
        "figures": {"traffic": {"metrics": "stopping_accuracy", "x": "bytes", "log": "x"}},
    }


if __name__ == "__main__":
    main(sweeps)
