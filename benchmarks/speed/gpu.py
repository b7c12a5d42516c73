"""FedCova rounds of ResNet-18 on made-up images, beside bare cross-entropy steps.

It needs only PyTorch, torchvision and NumPy, and this checkout. So it has fedsift's network, loss,
loop and sums, but no messages: the sites take turns in one process. It fails if FedCova does not
repeat bit for bit.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.append(str(Path(__file__).resolve().parents[2]))

from fedsift.core.exact_sum import ExactSum
from fedsift.core.seeds import generator
from fedsift.methods.averaging import apply_mean_change, weighted_change
from fedsift.methods.coding_rate import CodingRateLoss
from fedsift.methods.covariance import Moments, thinned
from fedsift.models.device import choose_device, exact_on, has_bfloat16
from fedsift.models.loop import batches, descend, start_training
from fedsift.models.network import Architecture, Network, infer, state_of
from fedsift.models.optimizers import Sgd

CLASSES, DIM, BATCH, RATE = 10, 128, 625, 0.01
Sites = list[tuple[Tensor, Tensor]]


@exact_on("cuda")  # as in a run; the floor has PyTorch's defaults
def fedcova(network: Network, sites: Sites, rounds: int) -> None:
    weights, anchors = state_of(network), torch.zeros(CLASSES, DIM, DIM)
    for round in range(rounds):
        loss_of = CodingRateLoss(0.01 * anchors.to(sites[0][0].device), 2 / DIM)
        changes, moments = ExactSum(), ExactSum()
        for number, (images, labels) in enumerate(sites):
            rng, targets = (
                generator(0, "train", str(number), round),
                torch.eye(CLASSES)[labels.cpu()],
            )
            network.load_state_dict(weights)
            sent = thinned(targets, max(16 * DIM // len(sites), 32), rng)
            features = infer(network, images[sent.any(1)])
            moments.add(Moments.of(features, sent[sent.any(1)]).to_arrays())
            start_training(network, len(labels))
            targets = targets.to(images.device)
            steps = batches(np.arange(len(labels)), BATCH, range(1), rng)
            losses = (loss_of(network(images[chosen]), targets[chosen]) for _, chosen in steps)
            descend(losses, Sgd(network, RATE))
            changes.add(weighted_change(weights, state_of(network), len(labels)))
        weights = apply_mean_change(weights, changes.total(), sum(len(y) for _, y in sites))
        anchors = anchors.lerp(Moments.from_arrays(moments.total()).covariances(), 0.3)


def floor(network: Network, sites: Sites, rounds: int) -> None:
    optimizer = Sgd(network.train(), RATE)
    for images, labels in sites * rounds:
        for chosen in torch.randperm(len(labels), device=labels.device).split(BATCH):
            torch.nn.functional.cross_entropy(network(images[chosen]), labels[chosen]).backward()
            optimizer.step()


def seconds(work: Callable, network: Network, sites: Sites, rounds: int) -> float:
    started = time.perf_counter()
    work(network, sites, rounds)
    next(network.parameters()).cpu()  # waits for the GPU
    return (time.perf_counter() - started) / rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for name, default in {"sites": 20, "rows": 2500, "side": 32, "rounds": 3, "repeats": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    device, shape = given.device, (3, given.side, given.side)
    if device == "cuda" and choose_device("auto") != "cuda":
        raise SystemExit("PyTorch has no GPU here that it can use.")
    precision = "mixed" if has_bfloat16(device) else "full"
    torch.manual_seed(0)
    images = torch.randint(256, (given.sites, given.rows, *shape), dtype=torch.uint8)
    labels = torch.randint(CLASSES, (given.sites, given.rows))
    sites = list(zip(images.to(device), labels.to(device), strict=True))

    ways = {"FedCova": (fedcova, "covariance"), "floor": (floor, "linear")}
    times, results = {name: [] for name in ways}, {name: set() for name in ways}
    for _ in range(1 + given.repeats):  # the first warms up
        for name, (work, head) in ways.items():
            network = Network(Architecture("resnet18", shape, 512, DIM, head, CLASSES))
            network.placed(device, precision)
            times[name].append(seconds(work, network, sites, given.rounds))
            results[name].add(hash(tuple(t.numpy().tobytes() for t in state_of(network).values())))
    for name, (_, *timed) in times.items():
        mean, deviation = statistics.fmean(timed), statistics.stdev(timed) if timed[1:] else 0
        print(f"{name}, {device}, {precision}: {mean:.3f} ± {deviation:.3f} s a round")
    if len(results["FedCova"]) > 1:
        raise SystemExit("FedCova gave other weights when it was repeated.")


if __name__ == "__main__":
    main()
