"""The floor: the same steps on one core, with nothing else on the clock, divided by the cores."""

import sys
import time

import torch

from benchmarks.speed.work import accuracy, open_work


def main(folder: str) -> None:
    """Do the folder's work, and report it by a clock that runs only during the steps."""
    torch.set_num_threads(1)
    work = open_work(folder)
    torch.manual_seed(work["seed"])
    model = work.model()
    sites = work.sites()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    clock = time.time()
    ends = []
    for chosen in work.participants:
        rows = sum(len(sites[site][1]) for site in chosen)
        mean = dict.fromkeys(weights, 0)
        for site in chosen:
            model.load_state_dict(weights)
            started = time.perf_counter()
            work.train(model, *sites[site])
            clock += (time.perf_counter() - started) / work["workers"]
            share = len(sites[site][1]) / rows
            mean = {name: mean[name] + share * t for name, t in model.state_dict().items()}
        weights = mean
        ends.append(clock)
    model.load_state_dict(weights)
    work.report(ends, accuracy(model, *work.rows("test")))


if __name__ == "__main__":
    main(sys.argv[1])
