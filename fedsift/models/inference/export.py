"""Export a stored model as ONNX: one graph that encodes the raw inputs and then runs the network.

PyTorch exports the network. `onnx_encoding` builds the part before it.
"""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn
from typing_extensions import override

from fedsift.core.errors import InputError, first_line, some
from fedsift.data.columns.encoders import TensorEncoder
from fedsift.models.inference.onnx_encoding import NAME_PREFIX, GraphBuilder, add_encoding
from fedsift.models.networks.network import Model
from fedsift.models.spec import ModelSpec

OPSET = 20  # the first with regular expressions
PRODUCER = "fedsift"


def to_onnx(spec: ModelSpec, model: Model) -> tuple[bytes, list[str]]:
    """Convert a model, with its encoding of the inputs, to ONNX.

    The graph's outputs are ``probabilities``, n × C, and ``predicted``, the n names of the
    likeliest classes.

    Returns:
        The file's content, and the notes that its user must know. The file holds those too.

    Raises:
        InputError: If ONNX cannot express the network, or the encoding of some column.
    """
    graph = GraphBuilder()
    features = add_encoding(graph, spec)

    network = onnx.compose.add_prefix(_export_network(spec, model), f"{NAME_PREFIX}network/")
    had_bfloat16 = _widen_bfloat16(network.graph)
    graph.connect(features, network.graph.input[0].name)
    graph.nodes += network.graph.node
    outputs = _add_outputs(graph, network.graph.output[0].name, spec.classes)

    notes = _describe_interface(graph, outputs, spec.classes) + _limitations(spec, had_bfloat16)
    exported = helper.make_model(
        helper.make_graph(graph.nodes, PRODUCER, graph.inputs, outputs, network.graph.initializer),
        producer_name=PRODUCER,
        doc_string="\n".join(notes),
        ir_version=network.ir_version,
        opset_imports=network.opset_import,
    )
    helper.set_model_props(exported, {"classes": json.dumps(spec.classes)})
    onnx.checker.check_model(exported)
    return exported.SerializeToString(), notes


def is_our_export(path: Path) -> bool:
    """Say whether a file is an ONNX model that `to_onnx` made."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except (OSError, DecodeError):
        return False
    return bool(model.producer_name == PRODUCER)


class _Probabilities(nn.Module):
    """A model followed by its calibrated softmax. A deployed site's copy adds its own offsets."""

    def __init__(self, model: Model, spec: ModelSpec) -> None:
        super().__init__()
        self.model = model
        self.temperature = spec.temperature
        self.offsets = spec.site_offsets.get(spec.site) if spec.site else None

    @override
    def forward(self, features: Tensor) -> Tensor:
        logits = self.model(features) / self.temperature
        if self.offsets:
            logits = logits + torch.tensor(self.offsets)
        return torch.softmax(logits, 1)


def _export_network(spec: ModelSpec, model: Model) -> onnx.ModelProto:
    """Return the part from features to probabilities, for any number of rows."""
    module = _Probabilities(model, spec).cpu().eval()
    if isinstance(spec.encoder, TensorEncoder):
        example = torch.from_numpy(spec.encoder.allocate(2))
    else:
        example = torch.zeros(2, *spec.architecture.shape)

    options: Any = {
        "dynamic_shapes": ({0: torch.export.Dim.DYNAMIC},),
        "opset_version": OPSET,
        "verbose": False,
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        try:
            program = torch.onnx.export(module, (example,), dynamo=True, **options)
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise InputError(f"ONNX cannot cover this network: {cause}") from error

    network: onnx.ModelProto = program.model_proto
    for node in network.graph.node:
        del node.metadata_props[:]  # They name this machine's source files.
    return network


def _widen_bfloat16(graph: onnx.GraphProto) -> bool:
    """Change every bfloat16 tensor and cast to float32, in place. Say whether there was any.

    ONNX Runtime has few operators for bfloat16 on a CPU.
    """
    changed = False
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):  # a constant tensor
                tensors.append(attribute.t)
            if attribute.name == "to" and attribute.i == TensorProto.BFLOAT16:  # a cast
                attribute.i = TensorProto.FLOAT
                changed = True
    for tensor in tensors:
        if tensor.data_type == TensorProto.BFLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
            changed = True
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return changed


def _add_outputs(
    graph: GraphBuilder, probabilities: str, classes: list[str]
) -> list[onnx.ValueInfoProto]:
    """Add the two outputs, from the name of the network's. Return their declarations."""
    likeliest = graph.add("ArgMax", probabilities, axis=1, keepdims=0)
    class_names = graph.add("Gather", np.array(classes, object), likeliest)

    probabilities_output = _output_name(graph, "probabilities")
    predicted_output = _output_name(graph, "predicted")
    graph.connect(probabilities, probabilities_output)
    graph.connect(class_names, predicted_output)
    shape: list[str | int] = ["rows", len(classes)]
    return [
        helper.make_tensor_value_info(probabilities_output, TensorProto.FLOAT, shape),
        helper.make_tensor_value_info(predicted_output, TensorProto.STRING, ["rows"]),
    ]


def _output_name(graph: GraphBuilder, name: str) -> str:
    """Add an underscore to an output's name if one of the user's columns has that name."""
    return f"{name}_" if graph.has_input(name) else name


def _describe_interface(
    graph: GraphBuilder, outputs: list[onnx.ValueInfoProto], classes: list[str]
) -> list[str]:
    notes = []
    for description, names in graph.inputs_by_description.items():
        notes.append(f"Input {some(map(repr, names))}: {description}.")
    probabilities, predicted = outputs
    order = f"in the order of the metadata 'classes' ({some(classes)})"
    notes.append(f"Outputs: {probabilities.name!r}, {order}; and {predicted.name!r}.")
    return notes


def _limitations(spec: ModelSpec, had_bfloat16: bool) -> list[str]:
    """Say where the exported model may predict otherwise than fedsift does."""
    notes = []
    if had_bfloat16:
        notes.append("bfloat16 became float32, so probabilities may differ in the second decimal.")
    if spec.graph:
        notes.append("Edges are not covered. Without them, the model is less accurate.")
    if spec.site_offsets and spec.site is None:
        notes.append(
            "The sites' offsets are left out, so every row is predicted as if its site were not "
            "given. model.json has them under site_offsets, to add to the log probabilities."
        )
    return notes
