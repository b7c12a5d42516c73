"""The server's side: Flower's FedAvg, with the covariances and the corrector around it.

Of the round in `strategies.fedcova.algorithm`, Flower's FedAvg has the nodes train and averages
their encoders. This class then queries the nodes for their covariances under the new encoder, as
in the paper, and hands the sum to `server_step`.
"""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import Tensor
from torch.nn.functional import normalize
from typing_extensions import override

from fedsift.config.parse import parse_section
from fedsift.config.strategies import PUBLISHED_FEDCOVA, FedCovaSettings
from fedsift.core.errors import InputError, RunError
from fedsift.core.tensors import Tensors
from fedsift.flower.records import VALUES_KEY, Instructions, tensors_in
from fedsift.flower.unchanged import NodeCopies
from fedsift.methods.fedcova.covariance import CovarianceClassifier, Moments
from fedsift.methods.triangles import pack_triangles
from fedsift.strategies.fedcova.algorithm import Covariances, classifier_for, server_step
from fedsift.strategies.fedcova.corrector import Disagreement

log = logging.getLogger("flwr")

_FEDCOVA_OPTIONS = FedCovaSettings.model_fields.keys() - {"name", "sample"}
_PUBLISHED_OPTIONS = {
    name: PUBLISHED_FEDCOVA[f"strategy.{name}"]
    for name in _FEDCOVA_OPTIONS
    if f"strategy.{name}" in PUBLISHED_FEDCOVA
}


class FedCova(FedAvg):
    """FedCova (Zhong, Yuan and Zhang, arXiv 2603.04062), for a network that gives d features.

    After each round of training, it queries the nodes for their class covariances under the new
    network. The ClientApp answers through `FedCovaClient`.

    It cannot run inside another strategy, such as one of Flower's wrappers for differential
    privacy: those would not protect the covariances, and they hide the number of rounds.

    Args:
        num_classes: The labels run from 0 to ``num_classes - 1``.
        least_rows: A node sends no sums for a class of which it has fewer rows.
        options: The arguments of Flower's `FedAvg`, such as ``fraction_train``, and fedsift's
            keys for FedCova, such as ``tolerance``, ``corrector`` or ``correct_start``.

    Attributes:
        classifier: After a round, the module that takes features of unit length to class scores.
        history: By round, ``orthogonality``; after a correction also ``correcting_sites`` and
            ``relabelled``.
    """

    def __init__(self, num_classes: int, *, least_rows: int = 3, **options: Any) -> None:
        for_fedavg = {name: options[name] for name in options.keys() - _FEDCOVA_OPTIONS}
        for_fedcova = {name: options[name] for name in options.keys() & _FEDCOVA_OPTIONS}
        if for_fedcova.get("published"):
            for_fedcova = _PUBLISHED_OPTIONS | for_fedcova
        super().__init__(**for_fedavg)
        if num_classes < 2:
            raise InputError(f"num_classes must be 2 or more, not {num_classes}.")
        self.settings = parse_section(FedCovaSettings, for_fedcova)
        self.classifier: CovarianceClassifier | None = None
        self.history: dict[int, dict[str, Any]] = {}
        self._instructions = Instructions(
            settings=self.settings,
            classes=num_classes,
            least_rows=least_rows,
            network_key=self.arrayrecord_key,
            weight_key=self.weighted_by_key,
        )
        self._is_running = False

    @override
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        """Run Flower's loop, from a fresh state."""
        self.classifier = None
        self.history = {}
        self._instructions.adopting = ()
        self._rounds = num_rounds
        self._timeout = timeout
        self._covariances: Covariances | None = None
        self._trained_nodes: list[int] = []
        self._sent_arrays = initial_arrays
        self._node_copies = NodeCopies()
        self._is_running = True
        try:
            return super().start(grid, initial_arrays, num_rounds, timeout, *args, **kwargs)
        finally:
            self._is_running = False

    def classify(self, outputs: Tensor) -> Tensor:
        """Return n × C class scores for the network's n × d outputs."""
        if self.classifier is None:
            raise RunError("There is no classifier before the first round has ended.")
        scores: Tensor = self.classifier(normalize(outputs.cpu().float()))
        return scores

    @override
    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send the anchors of the loss along with the network."""
        if not self._is_running:
            raise InputError(
                "FedCova cannot run inside another strategy, such as a wrapper for differential "
                "privacy: the wrapper would not protect its class covariances, and does not tell "
                "it the number of rounds. Call FedCova's own start(). For differential privacy, "
                "use fedsift.run with strategy.name=fedcova and privacy.epsilon."
            )
        self._sent_arrays = arrays
        tensors = {}
        if self._covariances is not None:
            tensors["anchors"] = pack_triangles(self._covariances.anchors)
        messages = super().configure_train(server_round, arrays, config, grid)
        return self._prepared(messages, self._instructions, tensors)

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Average the tensors that any node has changed, and keep the others as they were sent."""
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        contents = {
            reply.metadata.src_node_id: reply.content for reply in replies if not reply.has_error()
        }
        self._trained_nodes = list(contents)

        key = self.arrayrecord_key
        changes = {node: content.array_records[key] for node, content in contents.items()}
        completed = self._node_copies.complete_replies(self._sent_arrays, changes)
        for node, arrays in completed.items():
            contents[node][key] = arrays
        mean, metrics = super().aggregate_train(server_round, replies)
        if mean is None:
            return None, metrics
        return ArrayRecord({**self._sent_arrays, **mean}), metrics

    @override
    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Finish FedCova's round first. This is Flower's first call with the averaged network."""
        moments = self._finish_round(server_round, arrays, grid)
        messages = super().configure_evaluate(server_round, arrays, config, grid)
        return self._prepared(messages, self._instructions, moments.to_arrays())

    def _finish_round(self, number: int, arrays: ArrayRecord, grid: Grid) -> Moments:
        """Aggregate the covariances, correct labels if that is due, and return the new moments."""
        nodes = self._nodes_to_query(number, grid)
        replies = self._query(grid, nodes, arrays, self._instructions, {})
        total = _sum_of_tensors(replies.values())
        summed = Moments.from_arrays(total)
        previous = self._covariances or Covariances(summed, torch.zeros_like(summed.scatters))

        step = server_step(
            self.settings,
            previous,
            summed,
            number=number,
            rounds=self._rounds,
            sites=[str(node) for node in replies],
            ask_sites=partial(self._ask_for_proposals, grid, arrays, total["given"].tolist()),
        )
        self._covariances = step.covariances
        if step.corrections is not None:
            self._instructions.adopting = [int(node) for node in step.corrections]

        self.classifier = classifier_for(self.settings, step.covariances.moments)
        self.history[number] = {"orthogonality": self.classifier.orthogonality(), **step.metrics()}
        log.info("FedCova: %s", self.history[number])
        return step.covariances.moments

    def _nodes_to_query(self, number: int, grid: Grid) -> list[int]:
        """Return the nodes that have trained, or all for a correction and for the last round."""
        needs_all = (
            number in self.settings.correction_rounds(self._rounds) or number == self._rounds
        )
        if needs_all or not self._trained_nodes:
            return sorted(grid.get_node_ids())
        return self._trained_nodes

    def _ask_for_proposals(
        self,
        grid: Grid,
        arrays: ArrayRecord,
        label_counts: list[int],
        moments: Moments,
        sites: list[str],
        external: bool,
    ) -> dict[str, Disagreement]:
        """Have nodes propose labels. The corrector knows each node by its number, as text."""
        instructions = self._instructions.model_copy(
            update={"adopting": (), "counts": label_counts, "external": external}
        )
        nodes = [int(site) for site in sites]
        replies = self._query(grid, nodes, arrays, instructions, moments.to_arrays())
        answers = {}
        for node, content in replies.items():
            values: Any = content.metric_records[VALUES_KEY]
            answers[str(node)] = Disagreement(**values)
        return answers

    def _query(
        self,
        grid: Grid,
        nodes: list[int],
        arrays: ArrayRecord,
        instructions: Instructions,
        tensors: Tensors,
    ) -> dict[int, RecordDict]:
        """Send a query for `FedCovaClient.answer`, and return the replies in the nodes' order."""
        content = RecordDict({self.arrayrecord_key: arrays})
        queries = [Message(content, node, MessageType.QUERY) for node in nodes]
        messages = self._prepared(queries, instructions, tensors)
        answers = {}
        reason = "None replied in time."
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

    def _prepared(
        self, messages: Iterable[Message], instructions: Instructions, tensors: Tensors
    ) -> list[Message]:
        """Add FedCova's records to each message, and take out the arrays that its node holds."""
        records = instructions.to_records(tensors)
        key = self.arrayrecord_key
        messages = list(messages)
        for message in messages:  # they share one content, so each gets a new one
            node = message.metadata.dst_node_id
            arrays = self._node_copies.arrays_to_send(node, message.content.array_records[key])
            message.content = RecordDict({**message.content, **records, key: arrays})
        return messages


def _sum_of_tensors(contents: Iterable[RecordDict]) -> Tensors:
    first, *others = [tensors_in(content) for content in contents]
    return {name: sum(other[name] for other in others) + first[name] for name in first}
