"""Task types as validation and as the wire format, and values through the codec."""

import json
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
import torch
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from hypothesis import given
from hypothesis import strategies as st

from fedsift.core.codec import pack, parse, unpack
from fedsift.core.federation import add_up
from fedsift.core.result_fields import Like, RowCount, Shape
from fedsift.core.task import InvalidResult, task
from fedsift.messages import Call, Reply, pack_request

KEYS = st.text(max_size=3) | st.sampled_from(["$tensor", "$set", "a.b", "a"]) | st.integers()
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    PLAIN | st.sets(KEYS, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@pytest.mark.slow
@given(VALUES)
def test_any_plain_value_comes_back_with_its_kinds(value):
    assert unpack(json.loads(json.dumps(pack(value, {}))), {}) == value


def test_arrays_are_named_by_their_fields_even_where_keys_hold_dots():
    tensors, first, second = {}, torch.ones(2), np.zeros(3)
    back = unpack(pack({"a": {"b": first}, "a.b": second}, tensors), tensors)
    assert list(tensors) == ["a.b", "a.b~"]
    assert back["a"]["b"].equal(first)
    assert (type(back["a.b"]), back["a.b"].tolist()) == (np.ndarray, [0, 0, 0])


@dataclass(frozen=True)
class Request:
    weights: dict[str, torch.Tensor]
    width: int
    sites: list[str]


@dataclass(frozen=True)
class Result:
    change: Annotated[dict[str, torch.Tensor], Like("weights")]
    table: Annotated[torch.Tensor, Shape("classes", "width", 2)]
    rows: RowCount
    drift: float


@task
def example(context: int, request: Request) -> Result:
    change = {name: context * tensor for name, tensor in request.weights.items()}
    return Result(change, torch.ones(3, request.width, 2), context, 0.25)


REQUEST = Request({"z": torch.ones(2), "a.b": torch.ones(())}, 4, ["x"])


def wire(records):
    return recorddict_from_proto(recorddict_to_proto(records))


def test_the_types_give_the_shapes_and_the_records():
    assert example.shapes(REQUEST, 3) == {"change.z": [2], "change.a.b": [], "table": [3, 4, 2]}
    fields, arrays, size = pack_request(REQUEST)
    sent = wire(Call("example", fields=fields, arrays=arrays).to_record())
    assert (size, sent["config"]["fields.width"]) == (12, 4)
    request = parse(Request, Call.from_record(sent).request())
    assert (list(request.weights), request.sites) == (["z", "a.b"], ["x"])

    tensors, values = example.split(example.run(2, request))
    back = wire(Reply(tensors, {"x": values}).to_record())
    # Each further record or array would cost a deployment HTTP calls, in every exchange.
    assert (len(sent), len(back), len(sent["arrays"]), len(back["arrays"])) == (2, 2, 1, 1)
    reply = Reply.from_record(back)
    assert reply.values == {"x": {"rows": 2, "drift": 0.25}}
    assert example.join(reply.tensors, reply.values["x"]).change["z"].tolist() == [2, 2]


def test_results_add_up_field_by_field():
    summed = add_up(example, {"p": example.run(1, REQUEST), "q": example.run(2, REQUEST)})
    assert (summed.total.rows, summed.total.drift) == (3, 0.5)
    assert summed.total.change["z"].tolist() == [3, 3]
    assert summed.sites["q"] == {"rows": 2, "drift": 0.25}


@pytest.mark.parametrize("drift", [float("nan"), "secret", None])
def test_a_plain_float_must_be_a_finite_number_and_the_message_does_not_quote_it(drift):
    with pytest.raises(InvalidResult, match=r"^drift is not a possible value$"):
        example.checked_values({"rows": 1, "drift": drift}, rows=1, classes=3)
