"""The client's side: a helper around your own network, loader and training loop."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from flwr.app import Context, Message, MetricRecord, RecordDict
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot
from torch.utils.data import DataLoader, Dataset

from fedsift.core.errors import InputError
from fedsift.core.site import PROPOSED
from fedsift.core.strategy import to_record
from fedsift.flower.records import TENSORS, TERMS, Terms, tensors_in
from fedsift.flower.unchanged import changed_arrays, whole_arrays
from fedsift.methods.fedcova.coding_rate import CodingRateLoss
from fedsift.methods.fedcova.covariance import CovarianceClassifier, Moments
from fedsift.methods.triangles import unpack_triangles
from fedsift.privacy.withholding import without_rare
from fedsift.strategies.fedcova.corrector import classifier_for, propose, scores_for


class FedCovaClient:
    """Make one for each message. It loads the server's weights into the network.

    Args:
        network: Takes a batch to n × d features, with d about the number of classes or more.
        loader: Over all of this node's rows, which keep their order from message to message.
        keys: Where an item holds its input and its label, such as ``("img", "label")``.
    """

    def __init__(
        self,
        message: Message,
        context: Context,
        network: nn.Module,
        loader: DataLoader[Any],
        keys: tuple[Any, Any] = (0, 1),
    ) -> None:
        if TERMS not in message.content:
            raise InputError("This message does not come from fedsift.flower.FedCova.")
        if len(loader.sampler) != len(loader.dataset):  # type: ignore[arg-type]
            raise InputError("The loader must cover its whole data set. Give it a Subset.")
        self._message, self._context, self._network = message, context, network
        self._loader, self._keys, self._received = loader, keys, tensors_in(message.content)
        self._terms = terms = Terms.model_validate_json(str(message.content[TERMS]["json"]))
        self._state = tensors_in(context.state)
        self._start = whole_arrays(message.content.array_records[terms.network_key], context)
        network.load_state_dict(self._start.to_torch_state_dict())
        if message.metadata.dst_node_id in terms.adopting and PROPOSED in self._state:
            self._store(labels=self._state[PROPOSED])

    @property
    def labels(self) -> Tensor | None:
        """Every row's label after the corrections so far; None before the first."""
        return self._state.get("labels")

    @cached_property
    def loader(self) -> DataLoader[Any]:
        """Your loader, with the corrected labels."""
        if self.labels is None:
            return self._loader
        rows = _Relabelled(self._loader.dataset, self.labels, self._keys[1])
        return self._like_yours(rows, batch_sampler=self._loader.batch_sampler)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the covariance loss of a batch's m × d outputs and m labels."""
        terms, dim = self._terms, outputs.shape[1]
        if not hasattr(self, "_loss"):
            sent = self._received.get("anchors")
            anchors = (
                torch.zeros(terms.classes, dim, dim) if sent is None else unpack_triangles(sent)
            )
            anchors = terms.settings.anchor * anchors.to(outputs.device)
            self._loss = CodingRateLoss(anchors, terms.settings.ridge(dim))
        return self._loss(normalize(outputs.float()), self._memberships(labels).to(outputs.device))

    def reply(self, **metrics: float) -> Message:
        """Return the reply to a message for training or for evaluation, with these metrics."""
        rows = {self._terms.weight_key: len(self._loader.sampler)}  # type: ignore[arg-type]
        content = RecordDict({"metrics": MetricRecord({**rows, **metrics})})
        if self._message.metadata.message_type.startswith("train"):
            changed = changed_arrays(self._network, self._start, self._context)
            content[self._terms.network_key] = changed
        return Message(content, reply_to=self._message)

    def classify(self, outputs: Tensor) -> Tensor:
        """In evaluation: return n × C class scores for n × d outputs."""
        scores: Tensor = self._classifier(normalize(outputs.cpu().float()))
        return scores

    def answer(self) -> Message:
        """Reply to a query: with the class covariances, or with how far labels are disputed."""
        terms, (features, given) = self._terms, self._features()
        labels = given if self.labels is None else self.labels
        sent = without_rare(self._memberships(labels), terms.least_rows)
        own = Moments.of(features, sent, terms.settings.means)
        if terms.counts is None:
            sums = own.to_arrays() | {"given": given.bincount(minlength=terms.classes)}
            self._store(**own.to_arrays())  # a random transform would give other sums next time
            return Message(RecordDict({TENSORS: to_record(sums)}), reply_to=self._message)
        moments = Moments.from_arrays(self._received)
        moments = moments.without(Moments.from_arrays(self._state)) if terms.external else moments
        scores = scores_for(terms.settings, moments, features)
        proposed, figures = propose(terms.settings, scores, labels, given, terms.counts)
        self._store(**{PROPOSED: proposed})
        known = MetricRecord(
            {n: value for n, value in asdict(figures).items() if value is not None}
        )
        return Message(RecordDict({TERMS: known}), reply_to=self._message)

    @cached_property
    def _classifier(self) -> CovarianceClassifier:
        return classifier_for(self._terms.settings, Moments.from_arrays(self._received))

    @torch.no_grad()
    def _features(self) -> tuple[Tensor, Tensor]:
        """Return each row's features at unit length, and its given label."""
        device, features, labels = next(self._network.eval().parameters()).device, [], []
        for batch in self._like_yours(
            self._loader.dataset, batch_size=self._loader.batch_size or 64
        ):
            features.append(self._network(batch[self._keys[0]].to(device)).cpu())
            labels.append(batch[self._keys[1]])
        return normalize(torch.cat(features).float()), torch.cat(labels).long()

    def _memberships(self, labels: Tensor) -> Tensor:
        if not 0 <= int(labels.min()) <= int(labels.max()) < (classes := self._terms.classes):
            raise InputError(f"With num_classes={classes}, labels must be from 0 to {classes - 1}.")
        return one_hot(labels.long(), classes).float()

    def _like_yours(self, rows: Dataset[Any], **batching: Any) -> DataLoader[Any]:
        yours = self._loader
        return DataLoader(
            rows, collate_fn=yours.collate_fn, num_workers=yours.num_workers, **batching
        )

    def _store(self, **tensors: Tensor) -> None:
        self._state |= tensors
        self._context.state[TENSORS] = to_record(self._state)


@dataclass
class _Relabelled(Dataset[Any]):
    rows: Dataset[Any]
    labels: Tensor
    key: Any

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        item = self.rows[index]
        changed: Any = dict(item) if isinstance(item, Mapping) else list(item)
        changed[self.key] = int(self.labels[index])
        return changed
