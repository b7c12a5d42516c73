"""The work that every simulator does, and the plain PyTorch that fedsift's peers do it with."""

import json
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

TEST_BATCH = 250


@dataclass(frozen=True)
class Work:
    """A folder with the rows, the sites and the first weights that fedsift itself would use.

    Attributes:
        folder: What `loads.export` has written.
        settings: fedsift's settings. Indexing the work gives one of them.
        starts: The index of each site's first row, and then the number of all rows.
        participants: The sites that train in each round.
    """

    folder: Path
    settings: dict
    starts: list[int]
    participants: list[list[int]]

    def __getitem__(self, key: str):
        return self.settings[key]

    def rows(self, part: str) -> tuple[Tensor, Tensor]:
        """Return the images and labels of "train" or "test". Processes share the files' pages."""
        files = (self.folder / f"{part}-{name}.npy" for name in ("images", "labels"))
        return tuple(torch.from_numpy(np.load(file, mmap_mode="c")) for file in files)

    def sites(self) -> list[tuple[Tensor, Tensor]]:
        """Return each site's images and labels."""
        images, labels = self.rows("train")
        cuts = self.starts[1:-1]
        return list(zip(images.tensor_split(cuts), labels.tensor_split(cuts), strict=True))

    def model(self) -> nn.Module:
        """Return the network, with fedsift's first weights."""
        model = Classifier(self["model.name"], self["precision"] == "mixed")
        with np.load(self.folder / "weights.npz") as stored:
            first = map(torch.from_numpy, stored.values())
            model.load_state_dict(dict(zip(model.state_dict(), first, strict=True)))
        return model

    def optimizer(self) -> partial:
        """Return a function that makes the optimiser from parameters and a learning rate."""
        momentum = self["trainer.momentum"]
        decay = self["trainer.weight-decay"]
        return partial(torch.optim.SGD, momentum=momentum, weight_decay=decay, fused=True)

    def train(self, model: nn.Module, images: Tensor, labels: Tensor) -> None:
        """Take one pass over a site's rows."""
        optimizer = self.optimizer()(model.parameters(), lr=self["trainer.learning-rate"])
        model.train()
        for chosen in torch.randperm(len(labels)).split(self["trainer.batch-size"]):
            optimizer.zero_grad()
            logits = model(images.index_select(0, chosen))
            nn.functional.cross_entropy(logits, labels.index_select(0, chosen)).backward()
            optimizer.step()

    def report(self, ends: list[float], accuracy: float) -> None:
        """Leave the times at which the rounds ended, and the final accuracy, for `peers`."""
        (self.folder / "report.json").write_text(json.dumps({"ends": ends, "accuracy": accuracy}))


@cache
def open_work(folder: str) -> Work:
    """Read the work in a folder, once in each process."""
    return Work(Path(folder), **json.loads(Path(folder, "work.json").read_text()))


class Classifier(nn.Module):
    """fedsift's mlp for Fashion-MNIST, or its cnn for CIFAR-10."""

    def __init__(self, name: str, mixed: bool) -> None:
        super().__init__()
        self.mixed = mixed
        self.layout = torch.channels_last if name == "cnn" else torch.contiguous_format
        layers = []
        width = 784
        if name == "cnn":
            for before, after in ((3, 16), (16, 32), (32, 64)):
                layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2)]
                layers += [nn.BatchNorm2d(after), nn.ReLU(inplace=True)]
            width = 1024
        layers += [nn.Flatten(), nn.Linear(width, 256, bias=False), nn.BatchNorm1d(256)]
        self.layers = nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Linear(256, 10))

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for images of bytes."""
        kind = torch.bfloat16 if self.mixed else torch.float32
        with torch.autocast("cpu", enabled=self.mixed):
            return self.layers(images.to(kind, memory_format=self.layout).div_(255)).float()


@torch.no_grad()
def accuracy(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Return the model's accuracy on these rows."""
    model.eval()
    predicted = torch.cat([model(batch).argmax(1) for batch in images.split(TEST_BATCH)])
    return float((predicted == labels).double().mean())
