"""The same grid of step and batch sizes for each strategy, scored on validation rows only."""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from harness import ASYMMETRIC, FASHION, SYMMETRIC, print_row, run_here, spread

DATA = {
    "digits": ["data.validation-fraction=0.2"],
    "fashion": [*FASHION, "data.validation-fraction=0.08"],
}
FIRST_SEED = 10  # seeds 0 to 2 are those of the reported figures


def accuracy(settings: list[str]) -> float:
    return run_here(*settings)["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=DATA)
    parser.add_argument("--strategies", nargs="+", default=["fedcova", "fedavg", "solo"])
    parser.add_argument("--rates", nargs="+", default=["0.03", "0.1", "0.3"])
    parser.add_argument("--batches", nargs="+", default=["64", "256"])
    parser.add_argument("--seeds", type=int, default=4)
    given = parser.parse_args()

    print_row("strategy", "rate", "batch", "symmetric", "asymmetric", header=True)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for cell in itertools.product(given.strategies, given.rates, given.batches):
            keys = "strategy.name", "trainer.learning-rate", "trainer.batch-size"
            chosen = [f"{key}={value}" for key, value in zip(keys, cell, strict=True)]
            seeds = [f"seed={FIRST_SEED + n}" for n in range(given.seeds)]
            columns = [
                pool.map(accuracy, [[*DATA[given.data], *noise, *chosen, seed] for seed in seeds])
                for noise in (SYMMETRIC, ASYMMETRIC)
            ]
            print_row(*cell, *(spread(list(column)) for column in columns))


if __name__ == "__main__":
    main()
