"""Calls and replies as Flower's records: a key for each field, and one array of named tensors.

A SuperLink makes HTTP calls for every record and every array. With an array for each field and a
`MetricRecord` beside the `ConfigRecord`, a deployed round took a quarter longer.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsift.core.codec import pack, unpack
from fedsift.core.task import Values
from fedsift.core.tensors import Tensors

ROLL_CALL = "roll_call"  # asks a node which sites it hosts
_MOST_LETTERS = 600
_MOST_METRICS = 1000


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
    least: int = 1  # the sites whose answers a sum needs
    masks: str = ""  # of a masked sum, its `MaskSpec` as JSON
    run: str = ""  # all that a node needs to set itself up, as JSON
    fields: Values = field(default_factory=dict)  # of the request, from `pack_request`
    arrays: ArrayRecord | None = None

    def to_record(self) -> RecordDict:
        header = {name: value for name, value in vars(self).items() if name != "arrays"}
        return _records(header, self.arrays)

    @classmethod
    def from_record(cls, content: RecordDict) -> "Call":
        return cls(**_header(content), arrays=content.array_records.get("arrays"))

    def request(self) -> Any:
        """Return the request's fields, for `codec.parse`."""
        return unpack(self.fields, self.tensors()) if self.fields else None

    def tensors(self) -> Tensors:
        return _tensors(self.arrays)

    def digest(self) -> str:
        """Hash what is asked, which is the same for every site."""
        asked = json.dumps([self.task, self.round, self.run, self.fields], sort_keys=True)
        digest = hashlib.sha256(asked.encode())
        digest.update(self.arrays["all"].data if self.arrays else b"")
        return digest.hexdigest()


def pack_request(request: Any) -> tuple[Values, ArrayRecord | None, int]:
    """Return a request's fields and arrays for a `Call`, and the bytes of those arrays."""
    tensors: Tensors = {}
    fields = pack(request, tensors) or {}
    return fields, _arrays(tensors), sum(tensor.nbytes for tensor in tensors.values())


@dataclass(frozen=True)
class Reply:
    """The results of one node's sites."""

    tensors: Tensors = field(default_factory=dict)  # of its one site, or an `ExactSum.partial`
    values: dict[str, Values] = field(default_factory=dict)  # by site, for those that answered
    failures: dict[str, str] = field(default_factory=dict)  # by site, the reason
    saved: list[str] = field(default_factory=list)  # the sites that stored a new state
    disk_failed: bool = False  # if so, that is the one failure, and no site has answered
    secrets: dict[str, str] = field(default_factory=dict)  # by site: see `privacy.masks`
    logged: dict[str, dict[str, float]] = field(default_factory=dict)  # by site: see `Site.log`
    earlier_sites: list[str] = field(default_factory=list)  # see `SiteMasks.serve`
    traceback: str = ""  # in a simulation, of a failure in the user's own code

    def to_record(self) -> RecordDict:
        """Each field of the values is a list over the sites."""
        rows = list(self.values.values())
        columns = {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
        header = {"sites": [*self.values], "failures": self.failures, "saved": self.saved}
        own = {"disk_failed": self.disk_failed, "secrets": self.secrets, "fields": columns}
        optional = "logged", "earlier_sites", "traceback"
        rare = {name: getattr(self, name) for name in optional if getattr(self, name)}
        return _records({**header, **own, **rare}, _arrays(self.tensors))

    @classmethod
    def from_record(cls, content: RecordDict) -> "Reply":
        columns = (header := _header(content))["fields"]
        sites = enumerate(map(str, header["sites"]))
        values = {site: {name: c[place] for name, c in columns.items()} for place, site in sites}
        failures = {site: one_line(str(reason)) for site, reason in header["failures"].items()}
        saved = [site for site in header["saved"] if site in values]
        tensors = _tensors(content.array_records.get("arrays"))
        secrets = {site: str(secret) for site, secret in header["secrets"].items()}
        logged = {
            site: {one_line(name): float(own[name]) for name in islice(own, _MOST_METRICS)}
            for site, own in header.get("logged", {}).items()
            if site in values
        }
        return cls(
            tensors,
            values,
            failures,
            saved,
            disk_failed=bool(header["disk_failed"]),
            secrets=secrets,
            logged=logged,
            earlier_sites=[str(site) for site in header.get("earlier_sites", ())],
            traceback=str(header.get("traceback", "")),
        )


def one_line(text: str) -> str:
    """Make a peer's words fit for a note or a terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_MOST_LETTERS]


def _records(header: Values, arrays: ArrayRecord | None) -> RecordDict:
    """Each of the ``fields`` gets a key of its own. Any value but a scalar is JSON, in bytes."""
    flat = {f"fields.{name}": value for name, value in header.pop("fields").items()} | header
    config = ConfigRecord()
    for key, value in flat.items():
        config[key] = value if isinstance(value, int | float | str) else json.dumps(value).encode()
    return RecordDict({"config": config, **({"arrays": arrays} if arrays else {})})


def _header(content: RecordDict) -> Values:
    header: Values = {"fields": {}}
    for key, value in content.config_records["config"].items():
        own = header["fields"] if key.startswith("fields.") else header
        own[key.removeprefix("fields.")] = json.loads(value) if isinstance(value, bytes) else value
    return header


def _arrays(tensors: Tensors) -> ArrayRecord | None:
    if not tensors:
        return None
    file = safetensors.numpy.save({name: t.contiguous().numpy() for name, t in tensors.items()})
    return ArrayRecord({"all": Array("uint8", (len(file),), "safetensors", file)})


def _tensors(arrays: ArrayRecord | None) -> Tensors:
    found = safetensors.numpy.load(arrays["all"].data) if arrays else {}
    return {name: torch.from_numpy(array) for name, array in found.items()}
