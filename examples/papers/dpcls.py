"""DPCLS: "Partial Label Learning with Dissimilarity Propagation guided Candidate Label Shrinkage".

By Jia, Yang and Dong, NeurIPS 2023. This makes its comparison on the real candidate sets Lost and
MSRCv2, its ablation of the dissimilarity term, and figures of its convergence, pooled and at five
sites. docs/papers/dpcls.md has the results.
"""

from paper import DataFile, Paper, Sweep, main

REPOSITORY = (
    "https://raw.githubusercontent.com/Yangfc-ML/DPCLS/69680d5d71f0a866749c996f0ceafbffaaf79b60"
)
LOST = DataFile(
    "lost.mat",
    f"{REPOSITORY}/lost%20sample.mat",
    "1dd11a80f320f82b22a0723ef7e061cc32d8092cc2f5ad076c3886956b9bff0f",
)
MSRCV2 = DataFile(
    "msrcv2.mat",
    f"{REPOSITORY}/MSRCv2%20sample.mat",
    "05e813a1e0337adca1661a13745ebf684f54d8a639304ff3ec19ac2655734908",
)
CREDIT = (
    "Lost is by Cour, Sapp, Jordan and Taskar, and MSRCv2 by Liu and Dietterich, "
    "on images of Microsoft Research."
)
PRODEN_WEIGHT_DECAYS = {"Lost": 0.01, "MSRCv2": 0.001}  # its authors'; DPCLS has no such term

NAMES = {
    "fedavg-equal": "FedAvg, equal weights",
    "fedavg": "FedAvg, loss on the set",
    "proden": "PRODEN",
    "dpcls-plain": r"DPCLS, $\alpha = 0$",
    "dpcls": "DPCLS",
    "trainer.max-passes": "Passes",
    "residual": r"Residual $\|D - A\|_\infty$",
}


def sweeps(paper: Paper) -> dict[str, Sweep]:
    """Return the comparison of the methods, and the convergence of the solver."""
    paths = {"Lost": paper.file(LOST), "MSRCv2": paper.file(MSRCV2)}
    return {"accuracy": accuracy(paper, paths), "convergence": convergence(paper, paths)}


def accuracy(paper: Paper, paths: dict[str, str]) -> Sweep:
    """Compare the methods on the files' own ten splits, and draw the federated rounds."""
    # Across sites, half of DPCLS's default rounds and Fourier features take a quarter of the time.
    dpcls = {"trainer.name": "dpcls", "rounds": paper.by_size(small=50, full=100)}
    fourier_features = paper.by_size(small=2048, full=4096)

    # PRODEN's authors train a linear model on these sets, in batches of 100 for 500 epochs.
    linear_model = {
        "strategy.name": "fedavg",
        "model.name": "linear",
        "data.scale": "columns",
        "rounds": paper.by_size(small=20, full=100),
        "trainer.epochs": 5,
        "trainer.batch-size": 100,
        "trainer.learning-rate": 0.1,
    }
    proden = linear_model | {"trainer.name": "proden"}

    cases = {}
    for name, path in paths.items():
        data = {"data.path": path, "trainer.weight-decay": PRODEN_WEIGHT_DECAYS[name]}
        cases[f"{name}, pooled"] = data | {"sites.pooled": True}
        cases[f"{name}, federated"] = data | {"model.hidden": fourier_features}
    federated = {"case": [f"{name}, federated" for name in paths]}

    return {
        "base": {"sites": {"count": 5, "partition": "dirichlet", "alpha": 0.5}},
        "cases": cases,
        "variants": {
            "fedavg-equal": proden | {"trainer.progressive": False},
            "fedavg": linear_model | {"trainer.name": "ce"},
            "proden": proden,
            "dpcls-plain": dpcls | {"trainer.alpha": 0},
            "dpcls": dpcls,
        },
        "splits": 10,
        "baseline": "fedavg",
        "names": NAMES,
        "tables": {
            "accuracy": {"caption": f"Learning from real candidate sets. {CREDIT}"},
            "gain": {"statistic": "difference"},
            "disambiguation": {
                "metrics": "labels.wrong_in_training",
                "methods": ["proden", "dpcls-plain", "dpcls"],
                "caption": "A row's label is its likeliest candidate.",
            },
        },
        "figures": {
            "rounds": {
                "metrics": ["accuracy", "labels.wrong_in_training"],
                "methods": ["dpcls-plain", "dpcls"],
                "conditions": federated,
            },
            "residual": {
                "metrics": "residual",
                "methods": "dpcls",
                "conditions": federated,
                "log": "y",
            },
        },
    }


def convergence(paper: Paper, paths: dict[str, str]) -> Sweep:
    """Stop the paper's solver, on the pooled rows, after more and more passes."""
    passes = paper.by_size(small=[10, 20, 30, 50, 70, 90], full=list(range(10, 101, 5)))
    return {
        "base": {"sites.count": 1},
        "variants": {"dpcls": {"trainer.name": "dpcls"}},
        "cases": {name: {"data.path": path} for name, path in paths.items()},
        "grid": {"trainer.max-passes": passes},
        "splits": paper.by_size(small=1, full=10),
        "names": NAMES,
        "tables": {"passes": {"caption": "DPCLS, if its solver is stopped early."}},
        "figures": {
            "passes": {"x": "trainer.max-passes"},
            "solver-residual": {"x": "trainer.max-passes", "metrics": "residual", "log": "y"},
        },
    }


if __name__ == "__main__":
    main(sweeps)
