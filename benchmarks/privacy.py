"""What site-level differential privacy costs in accuracy, as a Markdown table."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from harness import print_row, run_here, spread

FEDERATIONS = {
    "Fashion-MNIST, 300 sites": "data.name=fashion-mnist data.limit=15000 sites.count=300",
    "digits, 10 sites": "sites.count=10",
}
LEVELS = {"without": "", "ε = 8": "8", "ε = 2": "2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        rows = {
            f"{title}, `{strategy}`": [
                [
                    pool.submit(
                        run_here,
                        *f"{data} sites.partition=dirichlet noise.kind=none".split(),
                        *(f"strategy.name={strategy}", f"privacy.epsilon={level}", f"seed={seed}"),
                    )
                    for seed in seeds
                ]
                for level in LEVELS.values()
            ]
            for title, data in FEDERATIONS.items()
            for strategy in ("fedavg", "fedcova")
        }
        print_row("", *LEVELS, header=True)
        for title, cells in rows.items():
            print_row(title, *(spread([run.result()["accuracy"] for run in c]) for c in cells))


if __name__ == "__main__":
    main()
