"""Take bfloat16 out of an ONNX graph, as ONNX Runtime has few operators for it on a CPU."""

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper


def widen_bfloat16(graph: onnx.GraphProto) -> bool:
    """Change every bfloat16 tensor and cast to float32, in place. Say whether there was any."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    tensors = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
    narrow = [tensor for tensor in tensors if tensor.data_type == TensorProto.BFLOAT16]
    for tensor in narrow:
        values = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    casts = [each for each in attributes if each.name == "to" and each.i == TensorProto.BFLOAT16]
    for cast in casts:
        cast.i = TensorProto.FLOAT
    for value in graph.value_info:
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return bool(narrow or casts)
