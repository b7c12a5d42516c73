"""What the strategy and the helper add to Flower's messages, beside the network's arrays."""

from collections.abc import Sequence

from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel

from fedsift.config.strategies import FedCovaSettings
from fedsift.core.strategy import from_record, to_record
from fedsift.core.tensors import Tensors

TERMS, TENSORS = "fedcova", "fedcova-arrays"


class Terms(BaseModel):
    """What every message from the server says."""

    settings: FedCovaSettings
    classes: int
    least_rows: int
    network_key: str  # of the network's `ArrayRecord`
    weight_key: str  # of the count of rows
    adopting: Sequence[int] = ()  # the nodes that are to adopt their proposed labels first
    counts: list[int] | None = None  # the given labels by class, if labels are to be proposed
    external: bool = True  # whether by the covariances of all other nodes

    def records(self, tensors: Tensors) -> dict[str, ConfigRecord | ArrayRecord]:
        return {TERMS: ConfigRecord({"json": self.model_dump_json()}), TENSORS: to_record(tensors)}


def tensors_in(content: RecordDict) -> Tensors:
    return from_record(content.array_records.get(TENSORS) or ArrayRecord())
