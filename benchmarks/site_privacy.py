"""Measure the accuracy that differential privacy for whole sites costs, on Fashion-MNIST."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.harness import Table, argument_parser, percent, run_here

FEDERATION = {
    "data.name": "fashion-mnist",
    "data.limit": 15_000,
    "sites.count": 300,
    "sites.partition": "dirichlet",
    "noise.kind": "none",
    "precision": "full",
}
STRATEGIES = {
    "fedavg": {"strategy.name": "fedavg"},
    "fedcova": {"strategy.name": "fedcova", "strategy.sample": 0},
}
LEVELS = {"without": {}, "ε = 8": {"privacy.epsilon": 8}, "ε = 2": {"privacy.epsilon": 2}}


def main() -> None:
    """Measure the table `site-privacy`."""
    seeds = range(argument_parser(__doc__, seeds=3).parse_args().seeds)
    table = Table("site-privacy", ["accuracy, %", *LEVELS])
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for name, strategy in STRATEGIES.items():
            futures = [
                [pool.submit(run_here, FEDERATION, strategy, level, {"seed": s}) for s in seeds]
                for level in LEVELS.values()
            ]
            cells = [percent(run.result()["accuracy"] for run in runs) for runs in futures]
            table.add(f"`{name}`", *cells)
