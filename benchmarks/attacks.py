"""Attacks on a run's transcripts, by the server or by a site. Tests use them too.

Each takes only what its observer has. The true rows serve to count the hits.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors import safe_open
from scipy.optimize import linprog

from fedsift.auditing.stages.features import Expansion
from fedsift.auditing.tasks.site_regression import Setup
from fedsift.core.codec import parse, unpack
from fedsift.core.exact_sum import ExactSum
from fedsift.methods.triangles import unpack_triangles
from fedsift.privacy import hiding
from fedsift.privacy.masks import MaskSpec, unmask
from fedsift.strategies.private_sift import Scale

TOLERANCE = 0.05  # in deviations, in every column


@contextlib.contextmanager
def leaky(width: int | None = None) -> Iterator[None]:
    """Take the jitter away, and with ``width`` also the bound on the judge's features."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(hiding, "jitter", return_value=0))
        stack.enter_context(mock.patch.object(hiding, "gradient_jitter", return_value=0))
        stack.enter_context(mock.patch.object(hiding, "class_sum_jitter", lambda w: 0 * w[:, 0]))
        stack.enter_context(mock.patch.object(hiding, "blurred", lambda change, purpose: change))
        if width:
            stack.enter_context(mock.patch.object(hiding, "gram_width", return_value=width))
        yield


def symmetric(lower: np.ndarray) -> np.ndarray:
    return unpack_triangles(torch.tensor(lower)).numpy()


def read(path: Path) -> tuple[dict, dict]:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["message"]), tensors


class Transcripts:
    """Those of a simulated run in which every site has answered."""

    def __init__(self, out: str | Path) -> None:
        self.sites = {path.name: path for path in sorted(Path(out, "sites").iterdir())}

    def _files(self, task: str, way: str, site: str | None = None, step: int = -1) -> list[Path]:
        folders = [self.sites[site]] if site else self.sites.values()
        return [sorted(folder.glob(f"{way}/*-{task}.safetensors"))[step] for folder in folders]

    def request(self, task: str, kind: type) -> object:
        message, tensors = read(self._files(task, "received")[0])
        return parse(kind, unpack(message["fields"], tensors))

    def part(self, task: str, site: str) -> dict[str, np.ndarray]:
        """Return a site's last answer. It means something only if it has no masks."""
        tensors = read(self._files(task, "sent", site)[0])[1]
        return {name: tensor.double().numpy() for name, tensor in tensors.items()}

    def total(self, task: str, step: int = -1) -> dict[str, np.ndarray]:
        """Add up the answers, by default the last, and take the masks off as the server does."""
        total, shares, revealed = ExactSum(), {}, {}
        for site, path in zip(self.sites, self._files(task, "sent", step=step), strict=True):
            message, tensors = read(path)
            total.add(tensors)
            shares[site] = message["secrets"]
            if (then := path.with_stem(f"{int(path.stem[:6]) + 1:06}-unmask")).exists():
                revealed[site] = read(then)[0]["secrets"]
        if masks := read(self._files(task, "received", step=step)[0])[0]["masks"]:
            unmask(total.partial, MaskSpec.model_validate_json(masks), shares, revealed)
        return {name: tensor.numpy() for name, tensor in total.total().items()}

    @property
    def setup(self) -> Setup:
        return self.request("judge_gram", Setup)

    @property
    def features(self):
        return self.setup.features

    def received_layers(self, name: str) -> list[np.ndarray]:
        """Return one layer's weights in each model that the first site was sent to train."""
        folder = next(iter(self.sites.values())) / "received"
        messages = (read(path)[1] for path in sorted(folder.glob("*-train*.safetensors")))
        return [tensors[f"model.weights.{name}"].double().numpy() for tensors in messages]


def hits(points: np.ndarray, rows: np.ndarray, scale: np.ndarray) -> int:
    """Count the rows that some point matches."""
    ours, theirs = (torch.tensor(each / scale).float() for each in (rows, np.atleast_2d(points)))
    return int((torch.cdist(ours, theirs, torch.inf).amin(1) < TOLERANCE).sum())


def _descended(gram: np.ndarray, expansion: Expansion, loss, count: int, steps: int) -> np.ndarray:
    """Move points that start with the rows' covariance, to lower the loss of their features."""
    parts = expansion._frequencies, expansion._phases, expansion._heights
    frequencies, phases, heights = map(torch.tensor, parts)
    columns, linear = expansion.columns, slice(1, 1 + len(expansion.columns))
    spread, axes = np.linalg.eigh(gram[linear, linear] * expansion.length**2 / gram[0, 0])
    start = np.zeros((count, len(frequencies)), np.float32)
    draws = np.random.default_rng(0).standard_normal((count, len(columns)))
    start[:, columns] = draws * np.sqrt(spread.clip(min=0)) @ axes.T
    points = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.Adam([points], 0.2 * expansion.length / len(frequencies) ** 0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        waves = (points @ frequencies + phases).cos() * heights
        optimizer.zero_grad()
        loss(
            torch.hstack([torch.ones(count, 1), points[:, columns] / expansion.length, waves])
        ).backward()
        optimizer.step()
        schedule.step()
    return points.detach().numpy() + expansion._mean


def span_search(lower: np.ndarray, expansion: Expansion, steps: int = 200) -> np.ndarray:
    """Look for points whose features lie in the span of a Gram matrix."""
    values, vectors = np.linalg.eigh(gram := symmetric(lower))
    rank = min(int((values > 1e-6 * values[-1]).sum()), round(gram[0, 0]))
    span = torch.tensor(vectors[:, -rank:]).float()

    def outside(features: torch.Tensor) -> torch.Tensor:
        return (1 - (features @ span).square().sum(1) / features.square().sum(1)).sum()

    return _descended(gram, expansion, outside, 1000, steps)


def match_moments(lower: np.ndarray, expansion: Expansion, steps: int = 300) -> np.ndarray:
    """Look for as many points as there are rows, with the same Gram matrix."""
    values, vectors = np.linalg.eigh(gram := symmetric(lower))
    whitener = vectors / np.sqrt(values.clip(min=0) + values[:-1].mean() / 3)
    wanted, whitener = (torch.tensor(m).float() for m in (whitener.T @ gram @ whitener, whitener))

    def mismatch(features: torch.Tensor) -> torch.Tensor:
        return ((whitened := features @ whitener).T @ whitened - wanted).square().sum()

    return _descended(gram, expansion, mismatch, round(gram[0, 0]), steps)


def read_off(features: np.ndarray, expansion: Expansion) -> np.ndarray:
    """Return the row that has these features, up to a factor, from their constant and columns."""
    row = expansion._mean.astype(float)
    row[expansion.columns] += (
        features[1 : 1 + len(expansion.columns)] / features[0] * expansion.length
    )
    return row


def from_difference(first: dict, second: dict, shares: np.ndarray, expansion: Expansion):
    """Rebuild the one row whose label differs in two sums. ``shares`` is the labels' change."""
    change = second["moments"] - first["moments"] + np.outer(symmetric(first["gram"])[0], shares)
    return read_off(np.linalg.svd(change, full_matrices=False).U[:, 0], expansion)


def from_category(lower: np.ndarray, column: int, expansion: Expansion) -> np.ndarray:
    """Rebuild the one row of a sum that has a category."""
    gram, place = symmetric(lower), 1 + list(expansion.columns).index(column)
    return read_off(gram[place] * expansion.length + expansion._mean[column] * gram[0], expansion)


def sparse_rows_in_span(changes: np.ndarray, rows: int, tries: int) -> set[tuple[int, ...]]:
    """Guess at the words of texts, from gradients or changes of a layer, one in each row.

    Each change is a combination of the rows. A text is a vector in their span that has few entries
    and no negative one. For each of the ``tries`` faintest words, linear programming finds the
    smallest such vector that has the word.
    """
    span = np.linalg.svd(changes, full_matrices=False).Vh[:rows].T  # words × rows
    guesses = set()
    for word in np.square(changes).sum(0).argsort()[:tries]:
        slack = np.full(len(span), 0.01)
        found = linprog(span.sum(0), -span, slack, span[[word]], [1], bounds=(None, None))
        if found.success:
            guesses.add(tuple(np.flatnonzero(span @ found.x > 0.2).tolist()))
    return guesses


def membership_scores(
    run: Transcripts, rows: np.ndarray, labels: np.ndarray, site: str | None = None
) -> np.ndarray:
    """Score candidates by how well a regression on the sums knows their labels, for its leverage.

    With ``site``, the sums are that site's own, as under ``open``.
    """
    if any(next(iter(run.sites.values())).glob("sent/*-private_gram.*")):
        scale, sums = run.request("private_gram", Scale), run.total("private_gram")
        gram, shares, features = symmetric(sums["gram"]), scale.shares, scale.features(rows)
        gram /= np.where(np.eye(len(gram)), 1, 2**0.5)
    else:
        sums = run.part("judge_gram", site) if site else run.total("judge_gram")
        gram, shares = symmetric(sums["gram"]), run.setup.label_shares
        features = run.features.narrow(rows)
    values, vectors = np.linalg.eigh(gram)
    penalty = max(-2 * values[0], 0) + 1e-3 * np.median(np.abs(values)) + 1e-6 * values[-1]
    root = vectors / np.sqrt(values + penalty)
    targets, whitened = np.eye(len(shares))[labels] - shares, features @ root
    scores = [(whitened @ (root.T @ sums["moments"]) * targets).sum(1), -np.square(whitened).sum(1)]
    if len(sums.get("weights", ())) > 1:
        scores.append((run.features.wide(rows) @ sums["weights"] * targets).sum(1))
    return np.array(scores)


def advantage(scores: np.ndarray, inside: np.ndarray) -> float:
    """Return true less false positives, calling the upper half members.

    Of several scores, the best on every other candidate is measured on the rest, and in turn.
    """

    def gains(half: slice) -> np.ndarray:
        own, members = np.atleast_2d(scores)[:, half], inside[half]
        called = own > np.median(own, axis=1, keepdims=True)
        return called[:, members].mean(1) - called[:, ~members].mean(1)

    even, odd = gains(np.s_[::2]), gains(np.s_[1::2])
    return float(even[odd.argmax()] + odd[even.argmax()]) / 2
