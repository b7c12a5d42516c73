"""Attacks on a run's transcripts, by the server or by a site. Tests use them too.

Each takes only what its observer has. The true rows serve to count the hits.
"""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors import safe_open
from scipy.optimize import linprog

from fedsift.auditing.stages.features import Expansion, FeaturePlan
from fedsift.auditing.tasks.site_regression import Setup
from fedsift.core.codec import parse, unpack
from fedsift.core.exact_sum import ExactSum
from fedsift.methods.triangles import unpack_triangles
from fedsift.privacy import hiding
from fedsift.privacy.masks import MaskSpec, unmask
from fedsift.strategies.private_sift import Scale

TOLERANCE = 0.05  # a row is rebuilt if a guess is within so many deviations of it in every column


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
    """Return the symmetric matrix that has this packed lower triangle."""
    return unpack_triangles(torch.tensor(lower)).numpy()


def read(path: Path) -> tuple[dict, dict]:
    """Return the message and the tensors of one file of a transcript."""
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["message"]), tensors


class Transcripts:
    """The transcripts of a simulated run in which every site has answered.

    Attributes:
        sites: Each site's folder, by its name.
    """

    def __init__(self, out: str | Path) -> None:
        self.sites = {path.name: path for path in sorted(Path(out, "sites").iterdir())}

    def _file(self, site: str, task: str, direction: str, step: int = -1) -> Path:
        """Return a site's file of the task's call number ``step``, "sent" or "received"."""
        return sorted(self.sites[site].glob(f"{direction}/*-{task}.safetensors"))[step]

    @property
    def _first_site(self) -> str:
        return next(iter(self.sites))

    def has_run(self, task: str) -> bool:
        """Return whether the run has called this task."""
        return any(self.sites[self._first_site].glob(f"sent/*-{task}.*"))

    def request(self, task: str, kind: type) -> object:
        """Return the task's last request, parsed as this class."""
        message, tensors = read(self._file(self._first_site, task, "received"))
        return parse(kind, unpack(message["fields"], tensors))

    def part(self, task: str, site: str) -> dict[str, np.ndarray]:
        """Return a site's last answer. It means something only if it has no masks."""
        _, tensors = read(self._file(site, task, "sent"))
        return {name: tensor.double().numpy() for name, tensor in tensors.items()}

    def total(self, task: str, step: int = -1) -> dict[str, np.ndarray]:
        """Add up the answers, by default the last, and take the masks off as the server does."""
        total = ExactSum()
        shares = {}
        revealed = {}
        for site in self.sites:
            path = self._file(site, task, "sent", step)
            message, tensors = read(path)
            total.add(tensors)
            shares[site] = message["secrets"]
            next_number = int(path.stem[:6]) + 1
            unmasking = path.with_stem(f"{next_number:06}-unmask")
            if unmasking.exists():
                revealed[site] = read(unmasking)[0]["secrets"]
        request, _ = read(self._file(self._first_site, task, "received", step))
        if request["masks"]:
            unmask(total.partial, MaskSpec.model_validate_json(request["masks"]), shares, revealed)
        return {name: tensor.numpy() for name, tensor in total.total().items()}

    @property
    def setup(self) -> Setup:
        """What the server sent the sites for the judge's regression."""
        return self.request("judge_gram", Setup)

    @property
    def features(self) -> FeaturePlan:
        """The judge's features."""
        return self.setup.features

    def received_layers(self, name: str) -> list[np.ndarray]:
        """Return one layer's weights in each model that the first site was sent to train."""
        folder = self.sites[self._first_site] / "received"
        messages = (read(path)[1] for path in sorted(folder.glob("*-train*.safetensors")))
        return [tensors[f"model.weights.{name}"].double().numpy() for tensors in messages]


# Rebuilding rows. ``lower`` is always the packed lower triangle of a Gram matrix Σ φφᵀ.


def hits(points: np.ndarray, rows: np.ndarray, scale: np.ndarray) -> int:
    """Count the n × d rows that one of the m × d points matches, to `TOLERANCE` times ``scale``."""
    targets = torch.tensor(rows / scale).float()
    guesses = torch.tensor(np.atleast_2d(points) / scale).float()
    return int((torch.cdist(targets, guesses, torch.inf).amin(1) < TOLERANCE).sum())


def _descend(
    gram: np.ndarray,
    expansion: Expansion,
    loss: Callable[[torch.Tensor], torch.Tensor],
    count: int,
    steps: int,
) -> np.ndarray:
    """Draw points with the rows' covariance, and move them to lower the loss of their features."""
    frequencies = torch.tensor(expansion._frequencies)
    phases = torch.tensor(expansion._phases)
    amplitudes = torch.tensor(expansion._amplitudes)
    columns = expansion.columns

    linear = slice(1, 1 + len(columns))
    variances, axes = np.linalg.eigh(gram[linear, linear] * expansion.length**2 / gram[0, 0])
    start = np.zeros((count, len(frequencies)), np.float32)
    draws = np.random.default_rng(0).standard_normal((count, len(columns)))
    start[:, columns] = draws * np.sqrt(variances.clip(min=0)) @ axes.T

    points = torch.tensor(start, requires_grad=True)
    optimizer = torch.optim.Adam([points], 0.2 * expansion.length / len(frequencies) ** 0.5)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        # This is `Expansion.__call__`, in PyTorch for its gradient.
        waves = (points @ frequencies + phases).cos() * amplitudes
        blocks = [torch.ones(count, 1), points[:, columns] / expansion.length, waves]
        optimizer.zero_grad()
        loss(torch.hstack(blocks)).backward()
        optimizer.step()
        schedule.step()
    return points.detach().numpy() + expansion._mean


def span_search(lower: np.ndarray, expansion: Expansion, steps: int = 200) -> np.ndarray:
    """Return 1,000 points whose features lie as near as possible to the Gram matrix's span."""
    gram = symmetric(lower)
    row_count = round(gram[0, 0])  # the first feature is 1
    values, vectors = np.linalg.eigh(gram)
    rank = min(int((values > 1e-6 * values[-1]).sum()), row_count)
    span = torch.tensor(vectors[:, -rank:]).float()

    def share_outside(features: torch.Tensor) -> torch.Tensor:
        return (1 - (features @ span).square().sum(1) / features.square().sum(1)).sum()

    return _descend(gram, expansion, share_outside, 1000, steps)


def match_moments(lower: np.ndarray, expansion: Expansion, steps: int = 300) -> np.ndarray:
    """Return as many points as there are rows, with as nearly as possible the same Gram matrix."""
    gram = symmetric(lower)
    values, vectors = np.linalg.eigh(gram)
    whitener = vectors / np.sqrt(values.clip(min=0) + values[:-1].mean() / 3)
    target = torch.tensor(whitener.T @ gram @ whitener).float()
    whitener = torch.tensor(whitener).float()

    def mismatch(features: torch.Tensor) -> torch.Tensor:
        whitened = features @ whitener
        return (whitened.T @ whitened - target).square().sum()

    return _descend(gram, expansion, mismatch, round(gram[0, 0]), steps)


def _row_of(features: np.ndarray, expansion: Expansion) -> np.ndarray:
    """Return the row that has these features, up to a factor, from their constant and columns."""
    linear = features[1 : 1 + len(expansion.columns)]
    row = expansion._mean.astype(float)
    row[expansion.columns] += linear / features[0] * expansion.length
    return row


def from_difference(
    first: dict, second: dict, shares: np.ndarray, expansion: Expansion
) -> np.ndarray:
    """Rebuild the one row whose label differs in two sums. ``shares`` is the labels' change."""
    change = second["moments"] - first["moments"] + np.outer(symmetric(first["gram"])[0], shares)
    return _row_of(np.linalg.svd(change, full_matrices=False).U[:, 0], expansion)


def from_category(lower: np.ndarray, column: int, expansion: Expansion) -> np.ndarray:
    """Rebuild the one row of a sum that has the category of this column."""
    gram = symmetric(lower)
    feature = 1 + list(expansion.columns).index(column)
    return _row_of(gram[feature] * expansion.length + expansion._mean[column] * gram[0], expansion)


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
        solution = linprog(span.sum(0), -span, slack, span[[word]], [1], bounds=(None, None))
        if solution.success:
            guesses.add(tuple(np.flatnonzero(span @ solution.x > 0.2).tolist()))
    return guesses


# Telling whether a row took part


def membership_scores(
    run: Transcripts, rows: np.ndarray, labels: np.ndarray, site: str | None = None
) -> np.ndarray:
    """Score candidates in several ways, each of which should be higher for members.

    The ways are how well a regression on the sums knows a candidate's label, how low its leverage
    is, and, if there is an averaged regression, how well that knows the label.

    Args:
        run: The transcripts.
        rows: n × d, the candidates.
        labels: Their n labels.
        site: The site whose own sums are read, as under ``open``. By default, the total is.

    Returns:
        2 × n or 3 × n scores.
    """
    if run.has_run("private_gram"):
        scale = run.request("private_gram", Scale)
        sums = run.total("private_gram")
        gram = symmetric(sums["gram"])
        gram /= np.where(np.eye(len(gram)), 1, 2**0.5)  # off the diagonal, it is sent times √2
        shares = scale.shares
        features = scale.features(rows)
    else:
        sums = run.part("judge_gram", site) if site else run.total("judge_gram")
        gram = symmetric(sums["gram"])
        shares = run.setup.label_shares
        features = run.features.narrow(rows)

    values, vectors = np.linalg.eigh(gram)
    penalty = max(-2 * values[0], 0) + 1e-3 * np.median(np.abs(values)) + 1e-6 * values[-1]
    whitener = vectors / np.sqrt(values + penalty)
    whitened = features @ whitener
    targets = np.eye(len(shares))[labels] - shares
    outputs = whitened @ (whitener.T @ sums["moments"])
    scores = [(outputs * targets).sum(1), -np.square(whitened).sum(1)]
    if len(sums.get("weights", ())) > 1:
        scores.append((run.features.wide(rows) @ sums["weights"] * targets).sum(1))
    return np.array(scores)


def advantage(scores: np.ndarray, is_member: np.ndarray) -> float:
    """Return the true less the false positive rate, when the upper half are called members.

    Args:
        scores: n, or k × n for k ways to score. The best way on the even candidates is then
            measured on the odd ones, and the reverse.
        is_member: n, the truth.
    """

    def advantages(half: slice) -> np.ndarray:
        half_scores = np.atleast_2d(scores)[:, half]
        members = is_member[half]
        is_called = half_scores > np.median(half_scores, axis=1, keepdims=True)
        return is_called[:, members].mean(1) - is_called[:, ~members].mean(1)

    even = advantages(np.s_[::2])
    odd = advantages(np.s_[1::2])
    return float(even[odd.argmax()] + odd[even.argmax()]) / 2
