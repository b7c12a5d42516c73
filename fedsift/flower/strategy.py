"""The server's side: Flower's FedAvg, with the covariances and the corrector around it."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import Tensor

from fedsift.config.parse import parse_section
from fedsift.config.strategies import FedCovaSettings
from fedsift.core.errors import InputError, RunError
from fedsift.core.tensors import Tensors
from fedsift.flower.records import TERMS, Terms, tensors_in
from fedsift.flower.unchanged import KeptByNodes
from fedsift.methods.fedcova.covariance import CovarianceClassifier, Moments
from fedsift.methods.triangles import pack_triangles
from fedsift.strategies.fedcova.corrector import Disagreement, accept, classifier_for, moved_anchors

log = logging.getLogger("flwr")

_KEYS = FedCovaSettings.model_fields.keys() - {"name", "sample"}


class FedCova(FedAvg):
    """FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062), for a network that gives d features.

    After each round of training, it queries the nodes for their class covariances under the new
    network. The ClientApp answers through `FedCovaClient`.

    It cannot run inside another strategy, such as one of Flower's wrappers for differential
    privacy: those would not protect the covariances, and they hide the number of rounds.

    Args:
        num_classes: The labels run from 0 to this less one.
        least_rows: A node sends no sums for a class of which it has fewer rows.
        options: The arguments of Flower's `FedAvg`, such as ``fraction_train``, and fedsift's
            keys for FedCova, such as ``tolerance``, ``corrector`` or ``correct_start``.

    Attributes:
        classifier: After a round, the module that takes features of unit length to class scores.
        history: By round, ``orthogonality``; after a correction also ``correcting_sites`` and
            ``relabelled``.
    """

    def __init__(self, num_classes: int, *, least_rows: int = 3, **options: Any) -> None:
        super().__init__(**{name: options[name] for name in options.keys() - _KEYS})
        if num_classes < 2:
            raise InputError(f"num_classes must be 2 or more, not {num_classes}.")
        self.settings = parse_section(
            FedCovaSettings, {n: options[n] for n in options.keys() & _KEYS}
        )
        keys = {"network_key": self.arrayrecord_key, "weight_key": self.weighted_by_key}
        self._terms = Terms(
            settings=self.settings, classes=num_classes, least_rows=least_rows, **keys
        )
        self.classifier: CovarianceClassifier | None = None
        self.history: dict[int, dict[str, Any]] = {}
        self._started = False

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *others: Any,
        **named: Any,
    ) -> Result:
        self._rounds, self._timeout, self._terms.adopting = num_rounds, timeout, ()
        self._moments: Moments | None = None
        self._anchors: Tensor | None = None
        self._trained: list[int] = []
        self._kept, self._sent = KeptByNodes(), initial_arrays
        self.classifier, self.history = None, {}
        self._started = True
        try:
            return super().start(grid, initial_arrays, num_rounds, timeout, *others, **named)
        finally:
            self._started = False

    def classify(self, outputs: Tensor) -> Tensor:
        """Return n × C class scores for the network's n × d outputs."""
        if self.classifier is None:
            raise RunError("There is no classifier before the first round has ended.")
        scores: Tensor = self.classifier(torch.nn.functional.normalize(outputs.cpu().float()))
        return scores

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self._started:
            raise InputError(
                "FedCova cannot run inside another strategy, such as a wrapper for differential "
                "privacy: the wrapper would not protect its class covariances, and does not tell "
                "it the number of rounds. Call FedCova's own start(). For differential privacy, "
                "use fedsift.run with strategy.name=fedcova and privacy.epsilon."
            )
        self._sent = arrays
        anchors = {} if self._anchors is None else {"anchors": pack_triangles(self._anchors)}
        return self._with(super().configure_train(server_round, arrays, config, grid), anchors)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        contents = {r.metadata.src_node_id: r.content for r in replies if not r.has_error()}
        self._trained, key = list(contents), self.arrayrecord_key
        changes = {node: content.array_records[key] for node, content in contents.items()}
        for node, changed in self._kept.completed(self._sent, changes).items():
            contents[node][key] = changed
        mean, metrics = super().aggregate_train(server_round, replies)
        return None if mean is None else ArrayRecord({**self._sent, **mean}), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Flower calls this once the round's network is known, so the classifier is made here."""
        due = server_round in self.settings.correction_rounds(self._rounds)
        everyone = due or server_round == self._rounds or not self._trained
        nodes = sorted(grid.get_node_ids()) if everyone else self._trained
        replies = self._query(grid, nodes, arrays, self._terms, {})
        sums = list(map(tensors_in, replies.values()))
        total = {name: sum(own[name] for own in sums[1:]) + sums[0][name] for name in sums[0]}
        moments = Moments.from_arrays(total)
        self._moments = moments = moments.filled_from(self._moments or moments)
        before = torch.zeros_like(moments.scatters) if self._anchors is None else self._anchors
        self._anchors = moved_anchors(self.settings, before, moments)
        self.classifier = classifier_for(self.settings, moments)
        figures = self.history[server_round] = {"orthogonality": self.classifier.orthogonality()}
        if due and len(replies) > 1:
            terms = self._terms.model_copy(
                update={"adopting": (), "counts": total["given"].tolist()}
            )
            ask = partial(self._ask, grid, arrays, terms, moments.to_arrays())
            changes = accept(self.settings, list(map(str, replies)), ask)
            self._terms.adopting = list(map(int, changes))
            figures |= {"correcting_sites": len(changes), "relabelled": sum(changes.values())}
        log.info("FedCova: %s", figures)
        messages = super().configure_evaluate(server_round, arrays, config, grid)
        return self._with(messages, moments.to_arrays())

    def _ask(
        self,
        grid: Grid,
        arrays: ArrayRecord,
        terms: Terms,
        moments: Tensors,
        nodes: list[str],
        external: bool,
    ) -> dict[str, Disagreement]:
        terms = terms.model_copy(update={"external": external})
        replies = self._query(grid, list(map(int, nodes)), arrays, terms, moments)
        values: dict[int, Any] = {n: own.metric_records[TERMS] for n, own in replies.items()}
        return {str(node): Disagreement(**own) for node, own in values.items()}

    def _query(
        self, grid: Grid, nodes: list[int], arrays: ArrayRecord, terms: Terms, tensors: Tensors
    ) -> dict[int, RecordDict]:
        content = RecordDict({self.arrayrecord_key: arrays})
        queries = [Message(content, node, MessageType.QUERY) for node in nodes]
        messages = self._with(queries, tensors, terms)
        answers, reason = {}, "None replied in time."
        for reply in grid.send_and_receive(messages, timeout=self._timeout):
            if reply.has_error():
                reason = str(reply.error.reason)
                log.warning("Node %d is left out: %s", reply.metadata.src_node_id, reason)
            else:
                answers[reply.metadata.src_node_id] = reply.content
        if not answers:
            raise RunError(
                "No node answered FedCova's query. The ClientApp needs an @app.query() that "
                f"returns FedCovaClient.answer(). {reason}"
            )
        return dict(sorted(answers.items()))

    def _with(
        self, messages: Iterable[Message], tensors: Tensors, terms: Terms | None = None
    ) -> list[Message]:
        """Add FedCova's records to each message, and take out the arrays that its node holds."""
        records, key = (terms or self._terms).records(tensors), self.arrayrecord_key
        messages = list(messages)
        for message in messages:  # they share one content, so each gets a new one
            node, content = message.metadata.dst_node_id, message.content
            lacking = self._kept.lacking(node, content.array_records[key])
            message.content = RecordDict({**content, **records, key: lacking})
        return messages
