"""The messages between the server and a node, `Call` and `Reply`, and their form as Flower records.

Each travels as a `RecordDict` with up to two records:

- ``config`` has a key for each field of the message, and a key ``fields.NAME`` for each field of
  the task's request or result. A scalar is stored as it is, and any other value as JSON in bytes.
- ``arrays`` has a single array, ``all``, which is a safetensors file of all the tensors.

They are packed so because Flower makes each record and each array of a large message a piece of its
own, which takes a call each way. See `runtime.internals.parcels`.
"""

import hashlib
import json
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsift.core.codec import pack, unpack
from fedsift.core.errors import one_line
from fedsift.core.task import FieldValues
from fedsift.core.tensors import Tensors

ROLL_CALL = "roll_call"  # the task that asks a node which sites it hosts

_FIELD_PREFIX = "fields."
_OPTIONAL_REPLY_FIELDS = ("logged", "earlier_sites", "traceback")  # sent only if not empty
_MAX_METRICS_PER_SITE = 1000  # that are accepted from a peer


@dataclass(frozen=True)
class Call:
    """A request on its way to one node.

    Attributes:
        task: The name of the task to run.
        round: The number of the round.
        sites: The sites to serve. Each has two versions of its state: the one to go on from, and
            that of the last checkpoint.
        exchange: The number of this exchange, which is the version of any new state.
        largest: The bound on every number in a site's arrays.
        cohorts: The groups of sites that are served together.
        least: The minimum number of sites whose answers a sum needs.
        masks: For a masked sum, its `MaskSpec` as JSON.
        run: All that a node needs to set itself up, as JSON. To a deployed site that has answered
            a call with the same text, it is sent empty: see `deploy.run.protocol.with_description`.
        fields: The request without its tensors, from `pack_request`.
        arrays: The request's tensors, from `pack_request`.
    """

    task: str
    round: int = 0
    sites: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exchange: int = 0
    largest: float = 0.0
    cohorts: Sequence[Sequence[str]] = ()
    least: int = 1
    masks: str = ""
    run: str = ""
    fields: FieldValues = field(default_factory=dict)
    arrays: ArrayRecord | None = None

    def to_record(self) -> RecordDict:
        """Return the call as the content of a Flower message."""
        header = dict(vars(self))
        del header["fields"], header["arrays"]
        return _to_records(header, self.fields, self.arrays)

    @classmethod
    def from_record(cls, content: RecordDict) -> "Call":
        """Read a call from the content of a Flower message."""
        return cls(**_read_header(content), arrays=content.array_records.get("arrays"))

    def request(self) -> Any:
        """Return the request's fields with their tensors, for `codec.parse`, or else None."""
        if not self.fields:
            return None
        return unpack(self.fields, self.tensors())

    def tensors(self) -> Tensors:
        """Decode the request's tensors."""
        return _decode_tensors(self.arrays)

    def digest(self) -> str:
        """Return a hash of what is asked, which is the same at every site."""
        question = json.dumps([self.task, self.round, self.run, self.fields], sort_keys=True)
        digest = hashlib.sha256(question.encode())
        if self.arrays:
            digest.update(self.arrays["all"].data)
        return digest.hexdigest()


def pack_request(request: Any) -> tuple[FieldValues, ArrayRecord | None, int]:
    """Return a request as a `Call`'s ``fields`` and ``arrays``, and its tensors' size in bytes."""
    tensors: Tensors = {}
    fields = pack(request, tensors) or {}
    size = sum(tensor.nbytes for tensor in tensors.values())
    return fields, _encode_tensors(tensors), size


@dataclass(frozen=True)
class Reply:
    """The results of one node's sites.

    Attributes:
        tensors: The arrays of the node's one site, or an `ExactSum.partial` over its sites.
        values: For each site that answered, the rest of its result.
        failures: For each site that did not, the reason.
        saved: The sites that stored a new state.
        disk_failed: Whether a write failed. If so, that is the one failure, and no site answered.
        secrets: For each site, what it adds to a masked sum's exchange. See `privacy.masks`.
        logged: For each site, the metrics that it passed to `Site.log`.
        earlier_sites: The sites over which the same sum was opened before. See `SiteMasks.serve`.
        traceback: In a simulation, that of a failure in the user's own code.
    """

    tensors: Tensors = field(default_factory=dict)
    values: dict[str, FieldValues] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    saved: list[str] = field(default_factory=list)
    disk_failed: bool = False
    secrets: dict[str, str] = field(default_factory=dict)
    logged: dict[str, dict[str, float]] = field(default_factory=dict)
    earlier_sites: list[str] = field(default_factory=list)
    traceback: str = ""

    def to_record(self) -> RecordDict:
        """Return the reply as the content of a Flower message.

        The values travel as columns: each field of the result is a list over the sites.
        """
        results = list(self.values.values())
        field_names = results[0] if results else ()
        columns = {name: [result[name] for result in results] for name in field_names}
        header = {
            "sites": list(self.values),
            "failures": self.failures,
            "saved": self.saved,
            "disk_failed": self.disk_failed,
            "secrets": self.secrets,
        }
        for name in _OPTIONAL_REPLY_FIELDS:
            if getattr(self, name):
                header[name] = getattr(self, name)
        return _to_records(header, columns, _encode_tensors(self.tensors))

    @classmethod
    def from_record(cls, content: RecordDict) -> "Reply":
        """Read a reply from the content of a Flower message.

        The sender is not trusted, so types are forced and texts are cleaned. A malformed reply
        may raise any exception. The values are checked later, against the task's result type.
        """
        header = _read_header(content)
        columns = header["fields"]
        values = {}
        for index, site in enumerate(header["sites"]):
            values[str(site)] = {name: column[index] for name, column in columns.items()}
        failures = {site: one_line(str(reason)) for site, reason in header["failures"].items()}
        return cls(
            values=values,
            failures=failures,
            saved=[site for site in header["saved"] if site in values],
            tensors=_decode_tensors(content.array_records.get("arrays")),
            secrets={site: str(secret) for site, secret in header["secrets"].items()},
            logged=_clean_metrics(header.get("logged", {}), values),
            disk_failed=bool(header["disk_failed"]),
            earlier_sites=[str(site) for site in header.get("earlier_sites", ())],
            traceback=str(header.get("traceback", "")),
        )


def _clean_metrics(logged: FieldValues, answered: Container[str]) -> dict[str, dict[str, float]]:
    """Keep a limited number of metrics, as floats, for each site that answered."""
    cleaned = {}
    for site, metrics in logged.items():
        if site in answered:
            names = islice(metrics, _MAX_METRICS_PER_SITE)
            cleaned[site] = {one_line(name): float(metrics[name]) for name in names}
    return cleaned


def _to_records(header: FieldValues, fields: FieldValues, arrays: ArrayRecord | None) -> RecordDict:
    prefixed_fields = {_FIELD_PREFIX + name: value for name, value in fields.items()}
    config = ConfigRecord()
    for key, value in (prefixed_fields | header).items():
        is_scalar = isinstance(value, int | float | str)
        config[key] = value if is_scalar else json.dumps(value).encode()
    if arrays:
        return RecordDict({"config": config, "arrays": arrays})
    return RecordDict({"config": config})


def _read_header(content: RecordDict) -> FieldValues:
    """Decode the ``config`` record, with the task's fields gathered under ``"fields"``."""
    header: FieldValues = {"fields": {}}
    for key, stored in content.config_records["config"].items():
        value = json.loads(stored) if isinstance(stored, bytes) else stored
        if key.startswith(_FIELD_PREFIX):
            header["fields"][key.removeprefix(_FIELD_PREFIX)] = value
        else:
            header[key] = value
    return header


def _encode_tensors(tensors: Tensors) -> ArrayRecord | None:
    if not tensors:
        return None
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}
    content = safetensors.numpy.save(arrays)
    return ArrayRecord({"all": Array("uint8", (len(content),), "safetensors", content)})


def _decode_tensors(record: ArrayRecord | None) -> Tensors:
    if not record:
        return {}
    arrays = safetensors.numpy.load(record["all"].data)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
