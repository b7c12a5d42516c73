"""Calls and replies as Flower's records, with a key for each field of a request or result."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedsift.core.codec import pack, unpack
from fedsift.core.task import Values
from fedsift.core.tensors import Tensors

ROLL_CALL = "roll_call"  # asks a node which sites it hosts
_MOST_LETTERS = 600


@dataclass(frozen=True)
class Call:
    """A request on its way to one node."""

    task: str
    round: int = 0
    # The sites to serve. For each, the version of its state to go on from, and that of the last
    # checkpoint. Any new state takes the number of this exchange.
    sites: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exchange: int = 0
    largest: float = 0.0  # the bound on every number in a site's arrays
    cohorts: Sequence[Sequence[str]] = ()  # those of the sites that are served together
    run: str = ""  # all that a node needs to set itself up, as JSON
    records: RecordDict = field(default_factory=RecordDict)  # from `request_records`

    def to_record(self) -> RecordDict:
        header = {name: value for name, value in vars(self).items() if name != "records"}
        return RecordDict({**self.records, "header": _config(header)})

    @classmethod
    def from_record(cls, content: RecordDict) -> "Call":
        return cls(**_values(content["header"]), records=content)

    def request(self) -> Any:
        """Return the request's fields, for `codec.parse`."""
        if "config" not in self.records:
            return None
        return unpack(_values(self.records["config"]), _tensors(self.records))


def request_records(request: Any) -> tuple[RecordDict, int]:
    """Return a request's records, and the bytes of its arrays."""
    tensors: Tensors = {}
    records = {"config": _config(pack(request, tensors))} if request else {}
    return RecordDict({**records, **_arrays(tensors)}), sum(t.nbytes for t in tensors.values())


@dataclass(frozen=True)
class Reply:
    """The results of one node's sites."""

    tensors: Tensors = field(default_factory=dict)  # of its one site, or an `ExactSum.partial`
    values: dict[str, Values] = field(default_factory=dict)  # by site, for those that answered
    failures: dict[str, str] = field(default_factory=dict)  # by site, the reason
    saved: list[str] = field(default_factory=list)  # the sites that stored a new state
    disk_failed: bool = False  # if so, that is the one failure, and no site has answered

    def to_record(self) -> RecordDict:
        """Each field of the values is a list over the sites; one of numbers is a metric."""
        rows = list(self.values.values())
        columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
        numbers = {n: c for n, c in columns.items() if set(map(type, c)) in ({int}, {float})}
        header: Values = {"sites": [*self.values], "failures": self.failures, "saved": self.saved}
        others = {name: column for name, column in columns.items() if name not in numbers}
        header |= {"disk_failed": self.disk_failed, "values": others}
        metrics = {"metrics": MetricRecord(dict(numbers))} if numbers else {}
        return RecordDict({"header": _config(header), **metrics, **_arrays(self.tensors)})

    @classmethod
    def from_record(cls, content: RecordDict) -> "Reply":
        header = _values(content["header"])
        columns = {**header["values"], **content.get("metrics", {})}
        sites = enumerate(map(str, header["sites"]))
        values = {site: {name: c[place] for name, c in columns.items()} for place, site in sites}
        failures = {site: one_line(str(reason)) for site, reason in header["failures"].items()}
        saved = [site for site in header["saved"] if site in values]
        return cls(_tensors(content), values, failures, saved, bool(header["disk_failed"]))


def one_line(text: str) -> str:
    """Make a peer's words fit for a note or a terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_MOST_LETTERS]


def _config(values: Values) -> ConfigRecord:
    """Any value but a scalar goes as JSON, in bytes."""
    scalar = int | float | str
    items = ((n, v if isinstance(v, scalar) else json.dumps(v).encode()) for n, v in values.items())
    return ConfigRecord(dict(items))


def _values(record: Mapping[str, Any]) -> Values:
    return {name: json.loads(v) if isinstance(v, bytes) else v for name, v in record.items()}


def _arrays(tensors: Tensors) -> dict[str, ArrayRecord]:
    """A field's tensors share one array, as a SuperLink makes several HTTP calls for each."""
    by_field: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        by_field.setdefault(name.partition(".")[0], {})[name] = tensor.contiguous().numpy()
    files = {name: safetensors.numpy.save(group) for name, group in by_field.items()}
    arrays = {name: Array("uint8", (len(f),), "safetensors", f) for name, f in files.items()}
    return {"arrays": ArrayRecord(arrays)} if arrays else {}


def _tensors(content: RecordDict) -> Tensors:
    files = (array.data for array in content.array_records.get("arrays", {}).values())
    return {n: torch.from_numpy(a) for f in files for n, a in safetensors.numpy.load(f).items()}
