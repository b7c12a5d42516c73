"""The encoding of raw inputs as ONNX nodes, which give the features that the network takes.

This repeats `fedsift.data.columns.encoders`, and a change there needs the same change here.

In an ONNX graph, values are known by their names. So the strings that these functions take and
return are the names of values. A "block" is such a value, n × k, that holds k of the features.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedsift.core.errors import InputError, some
from fedsift.data.columns import encoders
from fedsift.data.columns.encoders import ImageEncoder, MatrixEncoder, TableEncoder, TensorEncoder
from fedsift.data.columns.vectors import part_names
from fedsift.models.inference.category_patterns import category_pattern
from fedsift.models.spec import ModelSpec

NAME_PREFIX = "fedsift/"  # It starts every name in the graph that is not the user's.

_DESCRIPTIONS = {
    "number": "float64 [n], with NaN for missing. Units, commas and other text are not read",
    "date": "float64 [n], as days since 1970-01-01 in UTC, with NaN for missing. Text is not read",
    "category": "string [n], empty for missing. Case, spacing and letter width do not count",
    "vector": "float64 [n, length]",
}


class GraphBuilder:
    """The nodes and inputs of an ONNX graph, as it is being built.

    Attributes:
        nodes: In the order in which they run.
        inputs: What the graph's user must supply.
        inputs_by_description: The inputs' names, grouped by what the user is told of them.
    """

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.inputs_by_description: dict[str, list[str]] = {}

    def has_input(self, name: str) -> bool:
        """Say whether an input of this name has been declared."""
        return any(name in names for names in self.inputs_by_description.values())

    def input(self, name: str, description: str, dtype: int, *row_shape: int) -> str:
        """Declare an input for any number of rows, unless it is declared. Return its name."""
        if not self.has_input(name):
            self.inputs.append(helper.make_tensor_value_info(name, dtype, ["rows", *row_shape]))
            self.inputs_by_description.setdefault(description, []).append(name)
        return name

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. An operand that is no name is a constant."""
        operand_names = []
        for operand in operands:
            if isinstance(operand, str):
                operand_names.append(operand)
            else:
                constant = numpy_helper.from_array(np.asarray(operand))
                operand_names.append(self.add("Constant", value=constant))
        output = f"{NAME_PREFIX}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, operand_names, [output], **attributes))
        return output

    def connect(self, source: str, target: str) -> None:
        """Make a value available under a second name."""
        self.nodes.append(helper.make_node("Identity", [source], [target]))


def add_encoding(graph: GraphBuilder, spec: ModelSpec) -> str:
    """Add a model's inputs and their encoding to a graph. Return the name of the features."""
    encoder = spec.encoder
    if isinstance(encoder, TensorEncoder):
        return _add_tensors(graph, encoder)
    if isinstance(encoder, ImageEncoder):
        if not encoder.size:
            return _add_pixels(graph, encoder)
        blocks = [_add_embeddings(graph, spec, encoder.column, encoder.size, encoder.size**0.5)]
    elif isinstance(encoder, MatrixEncoder):
        blocks = _add_matrix(graph, encoder)
    else:
        blocks = _add_table(graph, spec, encoder)
    float_blocks = [graph.add("Cast", block, to=TensorProto.FLOAT) for block in blocks]
    return graph.add("Concat", *float_blocks, axis=1)


def _add_tensors(graph: GraphBuilder, encoder: TensorEncoder) -> str:
    """Declare an input that the network takes as it is."""
    dtype = encoder.allocate(0).dtype
    description = f"{dtype} {_shape_text(encoder.shape)}, as in training"
    return graph.input("rows", description, helper.np_dtype_to_tensor_dtype(dtype), *encoder.shape)


def _add_pixels(graph: GraphBuilder, encoder: ImageEncoder) -> str:
    """Declare an input of images, and scale 8-bit pixels to the range from 0 to 1."""
    shape = _shape_text(encoder.shape)
    if encoder.floats:
        description = f"float32 {shape}, on the scale of training"
        return graph.input(encoder.column, description, TensorProto.FLOAT, *encoder.shape)

    description = f"uint8 {shape}. Images are not decoded, turned or resized"
    if encoder.depth:
        low, high = encoder.depth
        description += f", and {low:g} to {high:g} must become 0 to 256"
    pixels = graph.input(encoder.column, description, TensorProto.UINT8, *encoder.shape)
    floats = graph.add("Cast", pixels, to=TensorProto.FLOAT)
    return graph.add("Div", floats, np.float32(255))


def _add_embeddings(graph: GraphBuilder, spec: ModelSpec, name: str, size: int, norm: float) -> str:
    """Declare an input of a frozen encoder's unit vectors, and scale them to a norm."""
    assert spec.backbone
    description = (
        f"float32 [n, {size}]. The encoder {spec.backbone.name} is not covered: give its vectors, "
        "at unit length"
    )
    vectors = graph.input(name, description, TensorProto.FLOAT, size)
    return graph.add("Mul", vectors, np.float32(norm))


def _add_matrix(graph: GraphBuilder, encoder: MatrixEncoder) -> list[str]:
    """Declare one n × d input, and return its blocks. An encoder without columns does not scale."""
    rows = graph.input("rows", _DESCRIPTIONS["vector"], TensorProto.DOUBLE, encoder.width)
    if not encoder.columns:
        return [rows]
    slices = [graph.add("Gather", rows, [index], axis=1) for index in range(len(encoder.columns))]
    blocks = []
    for column, values in zip(encoder.columns, slices, strict=True):
        blocks += _add_numbers(graph, column, values)
    return blocks


def _add_table(graph: GraphBuilder, spec: ModelSpec, encoder: TableEncoder) -> list[str]:
    """Declare an input for each of the table's columns, and return all their blocks."""
    _check_exportable(encoder)
    # A column of vectors is one input, but the encoder has a column for each of its components.
    components = {}
    for vector_name, size in encoder.vectors.items():
        for index, component_name in enumerate(part_names(vector_name, size)):
            components[component_name] = (vector_name, index)

    blocks = []
    for column in encoder.columns:
        if isinstance(column, encoders.EmbeddedColumn):
            norm = encoders.TEXT_LENGTH
            blocks.append(_add_embeddings(graph, spec, column.name, column.size, norm))
        elif column.name in components and isinstance(column, encoders.NumberColumn):
            vector_name, index = components[column.name]
            size = encoder.vectors[vector_name]
            vectors = graph.input(vector_name, _DESCRIPTIONS["vector"], TensorProto.DOUBLE, size)
            values = graph.add("Gather", vectors, [index], axis=1)
            blocks += _add_numbers(graph, column, values)
        elif isinstance(column, encoders.CategoryColumn):
            cells = _add_column_input(graph, column.name, column.kind, TensorProto.STRING)
            blocks += _add_categories(graph, column, cells)
        else:
            values = _add_column_input(graph, column.name, column.kind, TensorProto.DOUBLE)
            blocks += _add_numbers(graph, column, values)
    return blocks


def _check_exportable(encoder: TableEncoder) -> None:
    text_columns = [repr(column.name) for column in encoder.columns if "words" in column.kind]
    if text_columns:
        raise InputError(
            f"ONNX cannot cover the free text in {some(text_columns)}, whose words are hashed. "
            "Train with data.drop to leave it out, or with model.backbone=minilm to take its "
            "vectors."
        )
    if not encoder.columns:
        raise InputError("ONNX cannot cover a model of a graph whose nodes have no features.")


def _add_column_input(graph: GraphBuilder, name: str, kind: str, dtype: int) -> str:
    """Declare an input of n cells, and return it as n × 1."""
    cells = graph.input(name, _DESCRIPTIONS[kind], dtype)
    return graph.add("Unsqueeze", cells, [1])


def _add_numbers(graph: GraphBuilder, column: Any, values: str) -> list[str]:
    """Encode the n × 1 values of a `NumberColumn` or a `DateColumn`.

    Returns:
        The clipped standard scores, then any mark for missing values, then a date's cosines and
        sines. A missing value gives 0 in all but the mark.
    """
    is_nan = graph.add("IsNaN", values)
    is_infinite = graph.add("IsInf", values)
    is_missing = graph.add("Or", is_nan, is_infinite)

    is_logarithmic = isinstance(column, encoders.NumberColumn) and column.logarithmic
    transformed = _add_arcsinh(graph, values) if is_logarithmic else values
    centred = graph.add("Sub", transformed, float(column.mean))
    scores = graph.add("Div", centred, float(column.scale))
    clipped = graph.add("Clip", scores, -float(encoders.CLIP), float(encoders.CLIP))

    blocks = [graph.add("Where", is_missing, 0.0, clipped)]
    if column.marks_missing:
        blocks.append(is_missing)
    if isinstance(column, encoders.DateColumn) and column.periods:
        blocks += _add_cycles(graph, values, column.periods, is_missing)
    return blocks


def _add_arcsinh(graph: GraphBuilder, values: str) -> str:
    """Add sign(x) · log(|x| + √(x² + 1)). Runtimes have few functions in double precision."""
    squares = graph.add("Mul", values, values)
    roots = graph.add("Sqrt", graph.add("Add", squares, 1.0))
    signs = graph.add("Sign", values)
    magnitudes = graph.add("Abs", values)
    logarithms = graph.add("Log", graph.add("Add", magnitudes, roots))
    return graph.add("Mul", signs, logarithms)


def _add_cycles(graph: GraphBuilder, days: str, periods: list[float], is_missing: str) -> list[str]:
    """Return the cosines and the sines of each date's angle in each period.

    Those functions run in single precision, so the whole turns are taken off first.
    """
    remainders = graph.add("Mod", days, periods, fmod=1)
    turns = graph.add("Div", remainders, periods)
    angles = graph.add("Cast", graph.add("Mul", turns, 2 * np.pi), to=TensorProto.FLOAT)
    blocks = []
    for function in ("Cos", "Sin"):
        waves = graph.add(function, angles)
        blocks.append(graph.add("Where", is_missing, np.float32(0), waves))
    return blocks


def _add_categories(graph: GraphBuilder, column: encoders.CategoryColumn, cells: str) -> list[str]:
    """Return a block for each category, which is true where a cell spells it or a synonym."""
    blocks = []
    for value in column.values:
        synonyms = [word for word, meaning in column.merged.items() if meaning == value]
        pattern = "|".join(map(category_pattern, [value, *synonyms]))
        blocks.append(graph.add("RegexFullMatch", cells, pattern=pattern))
    return blocks


def _shape_text(row_shape: Sequence[int]) -> str:
    return f"[n, {', '.join(map(str, row_shape))}]"
