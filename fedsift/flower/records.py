"""What the strategy and the client add to Flower's messages, beside the network's arrays."""

from collections.abc import Sequence

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel

from fedsift.config.strategies import FedCovaSettings
from fedsift.core.strategy import from_record, to_record
from fedsift.core.tensors import Tensors

# The keys of FedCova's two records, in a message or in a node's state.
VALUES_KEY = "fedcova"
TENSORS_KEY = "fedcova-arrays"


class Instructions(BaseModel):
    """What every message from the server tells a node.

    Attributes:
        settings: FedCova's settings.
        classes: The number of classes.
        least_rows: A node sends no sums for a class of which it has fewer rows.
        network_key: The key of the network's `ArrayRecord`.
        weight_key: The key under which a reply gives the node's number of rows.
        adopting: The nodes that are to adopt their proposed labels first.
        counts: In a query for new labels, the given labels of all nodes by class. In a query for
            covariances, None.
        external: In a query for new labels, whether the node first takes its own part out of the
            covariances.
    """

    settings: FedCovaSettings
    classes: int
    least_rows: int
    network_key: str
    weight_key: str
    adopting: Sequence[int] = ()
    counts: list[int] | None = None
    external: bool = True

    def to_records(self, tensors: Tensors) -> dict[str, ConfigRecord | ArrayRecord]:
        """Return the two records of a message with these instructions and tensors."""
        values = ConfigRecord({"json": self.model_dump_json()})
        return {VALUES_KEY: values, TENSORS_KEY: to_record(tensors)}

    @classmethod
    def from_content(cls, content: RecordDict) -> "Instructions":
        """Read the instructions in a message."""
        return cls.model_validate_json(str(content[VALUES_KEY]["json"]))


def tensors_in(content: RecordDict) -> Tensors:
    """Return FedCova's tensors in a message or in a node's state, if there are any."""
    return from_record(content.array_records.get(TENSORS_KEY) or ArrayRecord())
