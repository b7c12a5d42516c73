"""Time the rounds of real runs on a GPU, beside the same steps in bare PyTorch.

The work is that of FedCova's paper: ResNet-18 at 20 uneven sites, with 50,000 made-up images of
32 × 32 in batches of 625. A round includes its messages, its checkpoint and the scoring of 10,000
test images. The floor has only the steps of cross-entropy, with PyTorch's default settings.

scripts/gpu runs this file as a script, so it imports nothing from the other benchmarks.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from scipy.io import savemat

import fedsift
from fedsift.models.device import choose_device, has_bfloat16
from fedsift.models.networks.architecture import Architecture
from fedsift.models.networks.network import Network

CLASSES = 10
BATCH_SIZE = 625
WARM_UP = 4  # rounds, in which cuDNN chooses its kernels
STRATEGIES = {
    "FedAvg": {"name": "fedavg"},
    "FedCova": {"name": "fedcova", "sample": 0, "corrector": False},
    "fedcova-plus": {"name": "fedcova-plus"},
}


def made_up_images(path: Path, count: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Save random images and labels as SVHN's are. Return them, as n × 3 × side × side and n."""
    rng = np.random.default_rng(count)
    images = rng.integers(256, size=(count, 3, side, side), dtype=np.uint8)
    labels = rng.integers(CLASSES, size=count)
    savemat(path, {"X": images.transpose(2, 3, 1, 0), "y": labels})
    return images, labels


def floor(images: np.ndarray, labels: np.ndarray, device: str, rounds: int) -> list[float]:
    """Return the seconds of each pass over the images."""
    network = Network(Architecture("resnet18", images.shape[1:], 512, 128, "linear", CLASSES))
    network.placed(device, "mixed" if has_bfloat16(device) else "full")
    optimizer = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
    rows = torch.from_numpy(images).to(device)
    targets = torch.from_numpy(labels).to(device)
    seconds = []
    for _ in range(1 + rounds):
        started = time.perf_counter()
        for chosen in torch.randperm(len(rows), device=device).split(BATCH_SIZE):
            loss = torch.nn.functional.cross_entropy(network(rows[chosen]), targets[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()  # waits for the GPU
        seconds.append(time.perf_counter() - started)
    return seconds[1:]


def real_run(settings: dict, rounds: int) -> list[float]:
    """Return the seconds from each round's end to the next one's."""
    ends = []
    with tempfile.TemporaryDirectory() as out:
        fedsift.run(
            settings,
            rounds=WARM_UP + rounds + 1,  # the last one is scored otherwise
            out=out,
            on_round=lambda _: ends.append(time.perf_counter()),
        )
    return np.diff(ends[WARM_UP - 1 : -1]).tolist()


def main() -> None:
    """Print the seconds a round of bare PyTorch, and of each strategy."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    for name, default in {"sites": 20, "rows": 50_000, "side": 32, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and choose_device("auto") != "cuda":
        raise SystemExit("PyTorch has no GPU here that it can use.")

    with tempfile.TemporaryDirectory() as folder:
        images, labels = made_up_images(
            Path(folder, "train_32x32.mat"), arguments.rows, arguments.side
        )
        made_up_images(Path(folder, "test_32x32.mat"), arguments.rows // 5, arguments.side)
        settings = {
            "data": {"name": "svhn", "path": folder},
            "sites.count": arguments.sites,
            "model.name": "resnet18",
            "trainer": {"batch-size": BATCH_SIZE, "learning-rate": 0.01, "augment": "crop-flip"},
            "device": arguments.device,
            "engine": "local",
        }
        bare = floor(images, labels, arguments.device, arguments.rounds)
        report("bare PyTorch", bare, bare)
        for name, strategy in STRATEGIES.items():
            report(name, real_run(settings | {"strategy": strategy}, arguments.rounds), bare)


def report(name: str, seconds: list[float], bare: list[float]) -> None:
    """Print the mean and the deviation of the seconds, and their ratio to the floor's."""
    mean = statistics.fmean(seconds)
    deviation = statistics.stdev(seconds) if len(seconds) > 1 else 0
    ratio = mean / statistics.fmean(bare)
    print(f"{name}: {mean:.3f} ± {deviation:.3f} s a round, {ratio:.2f} × the floor", flush=True)


if __name__ == "__main__":
    main()
