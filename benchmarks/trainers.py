"""Each trainer pooled, across sites and alone, beside its baselines, as Markdown tables."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from harness import print_row, run_here, spread
from mixed import write_mixed

POOLED, FIVE = "sites.count=1", "sites.count=5"
EVERY_SITE = "noise.sites=1 noise.spread=fixed"
# Cross-entropy with all of CLEX's defaults but its loss.
LIKE_CLEX = "trainer.name=ce model.name=cnn model.pooled=true rounds=24 trainer.epochs=1 "
LIKE_CLEX += "trainer.optimizer=adam trainer.learning-rate=0.004 trainer.augment=none "
LIKE_CLEX += "trainer.batch-size=32"


def dpcls(data: Path) -> tuple[dict, dict]:
    sites = f"{FIVE} sites.partition=dirichlet sites.alpha=0.5"
    files = {"Lost": "lost", "MSRCv2": "msrcv2"}
    return {
        title: [f"data.path={data}/partial-labels/{name}.mat", "trainer.name=dpcls"]
        for title, name in files.items()
    }, {
        "pooled": POOLED,
        "pooled, α = 0": f"{POOLED} trainer.alpha=0",
        "pooled, linear": f"{POOLED} trainer.kernel=linear",
        "five sites": sites,
        **{
            f"five sites, `{s}`": f"{sites} strategy.name={s}"
            for s in ("fedavg", "fedcova", "solo")
        },
    }


def propagation(data: Path) -> tuple[dict, dict]:
    missing = f"noise.kind=missing noise.rate=0.95 {EVERY_SITE}".split()
    return {"non-IID": missing, "IID": [*missing, "sites.partition=iid"]}, {
        "`labelprop`": "trainer.name=labelprop",
        "`labelprop`, `fedavg`": "trainer.name=labelprop strategy.name=fedavg",
        "`labelprop`, `solo`": "trainer.name=labelprop strategy.name=solo",
        "`labelprop`, pooled": f"trainer.name=labelprop {POOLED}",
        "labelled rows, `cova`": "trainer.name=cova",
        "the same, nothing withheld": "trainer.name=cova privacy.least-rows=1",
        "labelled rows, `ce`": "trainer.name=ce trainer.epochs=5",
    }


def graphs(data: Path) -> dict:
    files = {"Cora-ML": "cora_ml", "Citeseer": "citeseer"}
    return {title: [f"data.path={data}/graphs/{name}.npz"] for title, name in files.items()}


def pta(data: Path) -> tuple[dict, dict]:
    changes = ["fast=true", "form=static", "form=dynamic"]
    return graphs(data), {
        "`pta`": f"{POOLED} trainer.name=pta",
        "`appnp`": f"{POOLED} trainer.name=appnp",
        **{f"`pta`, `{c}`": f"{POOLED} trainer.name=pta trainer.{c}" for c in changes},
        **{f"`{name}`": f"{POOLED} trainer.name={name}" for name in ("dagnn", "sgc", "mlp")},
        "`labelprop`": f"{POOLED} trainer.name=labelprop strategy.name=fedavg rounds=1",
    }


def pta_sites(data: Path) -> tuple[dict, dict]:
    honoured = f"{FIVE} trainer.name=pta sites.crossing=honour"
    return graphs(data), {
        "honoured": honoured,
        "dropped": f"{FIVE} trainer.name=pta",
        "honoured, `fedavg`": f"{honoured} strategy.name=fedavg",
        "`solo`": f"{FIVE} trainer.name=pta strategy.name=solo",
    }


def pta_noise(data: Path) -> tuple[dict, dict]:
    # A redrawn label may survive, so about 0.35 × 6/7 of them end up wrong.
    noises = {
        "wrong labels": f"noise.kind=symmetric noise.rate=0.35 {EVERY_SITE}",
        "rewired edges": "noise.edges=0.3",
    }
    return graphs(data), {
        f"{title}, `{name}`": f"{POOLED} trainer.name={name} {noise}"
        for title, noise in noises.items()
        for name in ("pta", "appnp")
    }


def clex(data: Path) -> tuple[dict, dict]:
    # A redrawn label survives one time in ten, so 30% end up wrong.
    fashion = f"data.name=fashion-mnist data.limit=4000 noise.rate=0.3333 {EVERY_SITE}"
    return {"Fashion-MNIST": [*fashion.split(), "sites.partition=iid"]}, {
        "pooled, `clex`": f"{POOLED} trainer.name=clex",
        "pooled, `ce`": f"{POOLED} {LIKE_CLEX}",
        "five sites, `clex`": f"{FIVE} trainer.name=clex",
        "five sites, `ce`": f"{FIVE} {LIKE_CLEX}",
        "five sites, `clex`, `solo`": f"{FIVE} trainer.name=clex strategy.name=solo",
        "pooled, `ce` with its own defaults": f"{POOLED} trainer.name=ce model.name=cnn",
    }


def faces(data: Path) -> tuple[dict, dict]:
    files = [f"data.path={data}/faces/train-*.parquet", f"data.test={data}/faces/test.parquet"]
    labels = ["data.label=fer_label", "data.true-label=ferplus_label", "data.limit=4000"]
    return {"faces": files + labels}, {
        "pooled, `clex`": f"{POOLED} trainer.name=clex rounds=12",
        "pooled, `ce`": f"{POOLED} {LIKE_CLEX} rounds=12",
    }


def mixed(data: Path) -> tuple[dict, dict]:
    common = "data.test={}/test.csv data.label=label data.true-label=true data.site=site"
    return {"digits": []}, {
        f"{title}, `{strategy}`": f"data.path={{}}/{file}.csv {common} strategy.name={strategy}"
        for strategy in ("fedcova", "fedavg")
        for title, file in {"all nine sites": "all", "the noisy three": "noisy"}.items()
    }


SUITES = {
    suite.__name__.replace("_", "-"): (suite, seeds)
    for seeds, suites in {
        10: [dpcls],
        5: [propagation, pta, pta_sites, pta_noise, mixed],
        3: [clex, faces],
    }.items()
    for suite in suites
}


def one(suite: str, column: list[str], row: str, seed: int) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        if suite == "mixed":
            write_mixed(Path(folder), seed)
        split = [f"data.split={seed}"] if suite == "dpcls" else []
        words = [word.format(folder) for word in row.split()]
        return run_here(*column, *words, *split, f"seed={seed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--data", type=Path, default=Path(), help="the folder of the data sets")
    parser.add_argument("--processes", type=int, help="runs at a time; one for each core")
    arguments = parser.parse_args()

    with ProcessPoolExecutor(arguments.processes, get_context("spawn")) as pool:
        for name in arguments.suites:
            suite, seeds = SUITES[name]
            columns, rows = suite(arguments.data)
            started = {
                title: [
                    [pool.submit(one, name, column, row, seed) for seed in range(seeds)]
                    for column in columns.values()
                ]
                for title, row in rows.items()
            }
            print_row("", *(cell for title in columns for cell in (title, "seconds")), header=True)
            for title, futures in started.items():
                cells = []
                for runs in ([future.result() for future in column] for column in futures):
                    cells.append(spread([run["accuracy"] for run in runs]))
                    cells.append(spread([run["seconds"]["rounds"] for run in runs], 1))
                print_row(title, *cells)
            print()


if __name__ == "__main__":
    main()
