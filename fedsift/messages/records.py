"""Requests and replies, and their form as Flower records: safetensors and JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import safetensors.numpy
import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedsift.models.network import State

_MOST_LETTERS = 600

Shapes = dict[str, list[int]]
Figures = dict[str, Any]
"""Numbers, or lists of numbers, that describe one site as a whole."""


@dataclass(frozen=True)
class Request:
    """One task, the same for every site that is asked."""

    task: str  # a method of the strategy's `Role`
    round: int = 0
    arrays: State = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    expects: Shapes = field(default_factory=dict)  # the sums that each site is to return
    apart: bool = False  # whether the server needs each site's sums, beside their total
    tells: Sequence[str] = ()  # the figures that each site must return


@dataclass(frozen=True)
class Answer:
    """What one site returns. The server gets its figures, and usually only the total of sums."""

    sums: State = field(default_factory=dict)
    figures: Figures = field(default_factory=dict)


@dataclass(frozen=True)
class Order:
    """A request on its way to one node."""

    request: Request
    # The sites to serve. For each, the version of its state to go on from, and that of the last
    # checkpoint. Any new state takes the number of this exchange.
    sites: Mapping[str, Sequence[int]] = field(default_factory=dict)
    exchange: int = 0
    largest: float = 0.0  # the bound on every value in a site's sums
    brief: str = ""  # all that a node needs to set itself up, as JSON
    cohorts: Sequence[Sequence[str]] = ()  # those of the sites that train together

    def to_record(self) -> RecordDict:
        request = {name: value for name, value in vars(self.request).items() if name != "arrays"}
        return _pack(self.request.arrays, vars(self) | {"request": request})

    @classmethod
    def from_record(cls, record: RecordDict) -> Order:
        arrays, header = _unpack(record)
        return cls(Request(arrays=arrays, **header.pop("request")), **header)


@dataclass(frozen=True)
class Reply:
    """The answers of one node's sites, or of all sites once the server has collected them."""

    sums: State
    figures: dict[str, Figures]  # by site, for those that answered
    failures: dict[str, str]  # by site, the reason
    by_site: dict[str, State] = field(default_factory=dict)  # on the server, if asked for apart
    saved: list[str] = field(default_factory=list)  # the sites that stored a new state
    disk_failed: bool = False  # if so, that is the one failure, and no site has answered

    def to_record(self) -> RecordDict:
        names = ("figures", "failures", "saved", "disk_failed")
        return _pack(self.sums, {name: getattr(self, name) for name in names})

    @classmethod
    def from_record(cls, record: RecordDict) -> Reply:
        arrays, header = _unpack(record)
        figures = {site: dict(told) for site, told in header["figures"].items()}
        failures = {site: one_line(str(reason)) for site, reason in header["failures"].items()}
        saved = [site for site in header["saved"] if site in figures]
        return cls(arrays, figures, failures, saved=saved, disk_failed=bool(header["disk_failed"]))


def one_line(text: str) -> str:
    """Make a peer's words fit for a note or a terminal."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:_MOST_LETTERS]


def to_arrays(state: State) -> ArrayRecord:
    return ArrayRecord({name: Array(tensor.numpy()) for name, tensor in state.items()})


def to_state(arrays: ArrayRecord) -> State:
    return {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}


def _pack(state: State, header: dict[str, Any]) -> RecordDict:
    """All tensors go into one array, as a SuperLink makes several HTTP calls for each."""
    content = safetensors.numpy.save({n: t.contiguous().numpy() for n, t in state.items()})
    arrays = ArrayRecord({"all": Array("uint8", (len(content),), "safetensors", content)})
    text = json.dumps([list(state), header])
    return RecordDict({"arrays": arrays, "header": ConfigRecord({"json": text})})


def _unpack(record: RecordDict) -> tuple[State, dict[str, Any]]:
    names, header = json.loads(str(record.config_records["header"]["json"]))
    arrays = safetensors.numpy.load(record.array_records["arrays"]["all"].data)
    return {name: torch.from_numpy(arrays[name]) for name in names}, header


def shapes_of(state: State) -> Shapes:
    return {name: list(tensor.shape) for name, tensor in state.items()}
