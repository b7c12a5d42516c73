"""A stored model as ONNX: a graph that encodes the inputs, and then the network."""

import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from fedsift.core.errors import InputError, first_line, some
from fedsift.data.columns import encoders
from fedsift.data.columns.encoders import ImageEncoder, MatrixEncoder, TableEncoder, TensorEncoder
from fedsift.data.columns.vectors import parts
from fedsift.models.inference.category_patterns import category_pattern
from fedsift.models.inference.onnx_types import widen_bfloat16
from fedsift.models.networks.network import Model
from fedsift.models.spec import ModelSpec

OPSET = 20  # the first with regular expressions
PRODUCER = "fedsift"

_OWN = "fedsift/"  # starts every name that is not the user's
_NOTES = {
    "number": "float64 [n], with NaN for missing. Units, commas and other text are not read",
    "date": "float64 [n], as days since 1970-01-01 in UTC, with NaN for missing. Text is not read",
    "category": "string [n], empty for missing. Case, spacing and letter width do not count",
    "vector": "float64 [n, length]",
}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.kinds: dict[str, list[str]] = {}  # by what to say of them, the inputs

    def input(self, name: str, note: str, kind: int, *shape: int) -> str:
        if not any(name in names for names in self.kinds.values()):
            self.inputs.append(helper.make_tensor_value_info(name, kind, ["rows", *shape]))
            self.kinds.setdefault(note, []).append(name)
        return name

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. An input that is no name is a constant."""
        names = [
            each if isinstance(each, str) else self("Constant", value=_tensor(each))
            for each in inputs
        ]
        output = f"{_OWN}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output


def _tensor(value: Any) -> onnx.TensorProto:
    return numpy_helper.from_array(np.asarray(value))


class _Probabilities(nn.Module):
    def __init__(self, model: Model, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature

    def forward(self, features: Tensor) -> Tensor:
        return torch.softmax(self.model(features) / self.temperature, 1)


def to_onnx(spec: ModelSpec, model: Model) -> tuple[bytes, list[str]]:
    """Return the file's content, and what its user must know."""
    graph = _Graph()
    features = _encoded(graph, spec)
    exported = onnx.compose.add_prefix(_network(spec, model), f"{_OWN}network/")
    has_bfloat16 = widen_bfloat16(exported.graph)
    body, count = exported.graph, len(spec.classes)
    graph.nodes.append(helper.make_node("Identity", [features], [body.input[0].name]))
    graph.nodes += body.node
    taken = {given.name for given in graph.inputs}  # a column may be called as an output is
    chances, predicted = (name + "_" * (name in taken) for name in ("probabilities", "predicted"))
    likeliest = graph("ArgMax", body.output[0].name, axis=1, keepdims=0)
    named = graph("Gather", np.array(spec.classes, object), likeliest)
    graph.nodes.append(helper.make_node("Identity", [body.output[0].name], [chances]))
    graph.nodes.append(helper.make_node("Identity", [named], [predicted]))
    outputs = [
        helper.make_tensor_value_info(chances, TensorProto.FLOAT, ["rows", count]),
        helper.make_tensor_value_info(predicted, TensorProto.STRING, ["rows"]),
    ]
    whole = helper.make_graph(graph.nodes, PRODUCER, graph.inputs, outputs, body.initializer)
    notes = [f"Input {some(map(repr, names))}: {note}." for note, names in graph.kinds.items()]
    order = f"in the order of the metadata 'classes' ({some(spec.classes)})"
    notes.append(f"Outputs: {chances!r}, {order}; and {predicted!r}.")
    if has_bfloat16:
        notes.append("bfloat16 became float32, so probabilities may differ in the second decimal.")
    if spec.graph:
        notes.append("Edges are not covered. Without them, the model is less accurate.")
    if spec.site_offsets:
        notes.append(
            "The sites' offsets are left out, so every row is predicted as if its site were not "
            "given. model.json has them under site_offsets, to add to the log probabilities."
        )
    versions = {"ir_version": exported.ir_version, "opset_imports": exported.opset_import}
    result = helper.make_model(
        whole, producer_name=PRODUCER, doc_string="\n".join(notes), **versions
    )
    helper.set_model_props(result, {"classes": json.dumps(spec.classes)})
    onnx.checker.check_model(result)
    return result.SerializeToString(), notes


def is_our_export(path: Path) -> bool:
    """Say whether a file is an ONNX model that `to_onnx` made."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return False
    return bool(model.producer_name == PRODUCER)


def _network(spec: ModelSpec, model: Model) -> onnx.ModelProto:
    module, rows = _Probabilities(model, spec.temperature).cpu().eval(), torch.export.Dim.DYNAMIC
    example = torch.zeros(2, *spec.architecture.shape)
    if isinstance(spec.encoder, TensorEncoder):
        example = torch.from_numpy(spec.encoder.allocate(2))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        options: Any = {"dynamic_shapes": ({0: rows},), "opset_version": OPSET, "verbose": False}
        try:
            program = torch.onnx.export(module, (example,), dynamo=True, **options)
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"ONNX cannot cover this network: {cause}") from error
    proto: onnx.ModelProto = program.model_proto
    for node in proto.graph.node:  # which name this machine's source files
        del node.metadata_props[:]
    return proto


def _encoded(graph: _Graph, spec: ModelSpec) -> str:
    """Add what `encoders` does, and return the features' name."""
    encoder = spec.encoder
    if isinstance(encoder, TensorEncoder):
        dtype = encoder.allocate(0).dtype
        note = f"{dtype} [n, {', '.join(map(str, encoder.shape))}], as in training"
        return graph.input("rows", note, helper.np_dtype_to_tensor_dtype(dtype), *encoder.shape)
    if isinstance(encoder, ImageEncoder) and encoder.size:
        blocks = [_embedded(graph, spec, encoder.column, encoder.size, encoder.size**0.5)]
    elif isinstance(encoder, ImageEncoder) and encoder.floats:
        note = "float32 [n, {}, {}, {}], on the scale of training".format(*encoder.shape)
        return graph.input(encoder.column, note, TensorProto.FLOAT, *encoder.shape)
    elif isinstance(encoder, ImageEncoder):
        note = "uint8 [n, {}, {}, {}]. Images are not decoded, turned or resized".format(
            *encoder.shape
        )
        note += (
            ", and {:g} to {:g} must become 0 to 256".format(*encoder.depth)
            if encoder.depth
            else ""
        )
        pixels = graph.input(encoder.column, note, TensorProto.UINT8, *encoder.shape)
        return graph("Div", graph("Cast", pixels, to=TensorProto.FLOAT), np.float32(255))
    elif isinstance(encoder, MatrixEncoder):
        rows = graph.input("rows", _NOTES["vector"], TensorProto.DOUBLE, encoder.width)
        columns = [
            (column, graph("Gather", rows, [n], axis=1)) for n, column in enumerate(encoder.columns)
        ]
        blocks = [block for pair in columns for block in _scores(graph, *pair)] or [rows]
    else:
        blocks = list(_table(graph, spec, encoder))
    floats = [graph("Cast", block, to=TensorProto.FLOAT) for block in blocks]
    return graph("Concat", *floats, axis=1)


def _table(graph: _Graph, spec: ModelSpec, encoder: TableEncoder) -> Iterator[str]:
    if words := [repr(column.name) for column in encoder.columns if "words" in column.kind]:
        raise InputError(
            f"ONNX cannot cover the free text in {some(words)}, whose words are hashed. Train with "
            "data.drop to leave it out, or with model.backbone=minilm to take its vectors."
        )
    if not encoder.columns:
        raise InputError("ONNX cannot cover a model of a graph whose nodes have no features.")
    vectors = encoder.vectors.items()
    places = {part: (name, n) for name, size in vectors for n, part in enumerate(parts(name, size))}
    for column in encoder.columns:
        if isinstance(column, encoders.EmbeddedColumn):
            yield _embedded(graph, spec, column.name, column.size, encoders.TEXT_LENGTH)
        elif column.name in places and isinstance(column, encoders.NumberColumn):
            name, place = places[column.name]
            vector = graph.input(name, _NOTES["vector"], TensorProto.DOUBLE, encoder.vectors[name])
            yield from _scores(graph, column, graph("Gather", vector, [place], axis=1))
        else:
            kind = TensorProto.STRING if column.kind == "category" else TensorProto.DOUBLE
            cells = graph("Unsqueeze", graph.input(column.name, _NOTES[column.kind], kind), [1])
            yield from (_categories if column.kind == "category" else _scores)(graph, column, cells)


def _embedded(graph: _Graph, spec: ModelSpec, name: str, size: int, length: float) -> str:
    assert spec.backbone
    note = (
        f"float32 [n, {size}]. The encoder {spec.backbone.name} is not covered: give its vectors, "
        "at unit length"
    )
    return graph("Mul", graph.input(name, note, TensorProto.FLOAT, size), np.float32(length))


def _scores(graph: _Graph, column: Any, values: str) -> Iterator[str]:
    """Take n × 1 numbers. Runtimes have few functions in double precision."""
    missing, raw = graph("Or", graph("IsNaN", values), graph("IsInf", values)), values
    if getattr(column, "logarithmic", False):
        root = graph("Sqrt", graph("Add", graph("Mul", raw, raw), 1.0))
        values = graph(
            "Mul", graph("Sign", raw), graph("Log", graph("Add", graph("Abs", raw), root))
        )
    scores = graph("Div", graph("Sub", values, float(column.mean)), float(column.scale))
    yield graph(
        "Where", missing, 0.0, graph("Clip", scores, -1.0 * encoders.CLIP, 1.0 * encoders.CLIP)
    )
    if column.marks_missing:
        yield missing
    if periods := getattr(column, "periods", None):
        turns = graph("Div", graph("Mod", raw, periods, fmod=1), periods)
        angles = graph("Cast", graph("Mul", turns, 2 * np.pi), to=TensorProto.FLOAT)
        for wave in ("Cos", "Sin"):
            yield graph("Where", missing, np.float32(0), graph(wave, angles))


def _categories(graph: _Graph, column: Any, cells: str) -> Iterator[str]:
    for value in column.values:
        spellings = [value, *(word for word, meaning in column.merged.items() if meaning == value)]
        pattern = "|".join(map(category_pattern, spellings))
        yield graph("RegexFullMatch", cells, pattern=pattern)
