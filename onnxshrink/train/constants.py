"""The constants of a graph, whether initializers or Constant nodes: find, read and replace them."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.segment import subgraphs
from onnxshrink.utils.arrays import Array

_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def stored(value: ir.Value) -> ir.TensorProtocol | None:
    """The tensor that the model stores for `value`, if it is a constant.

    onnx-ir's `get_const_tensor` renames a Constant node's tensor, which would change the model.
    """
    node = value.producer()
    if node is None:
        return value.const_value
    if (node.domain, node.op_type) != ("", "Constant"):
        return None
    (attribute,) = node.attributes.values()
    if attribute.name in _LITERALS:
        return ir.Tensor(np.array(attribute.value, _LITERALS[attribute.name]))
    return attribute.as_tensor() if attribute.name == "value" else None


def tensor_of(constant: ir.Value) -> ir.TensorProtocol:
    """The tensor of a value that is known to be a constant."""
    tensor = stored(constant)
    assert tensor is not None
    return tensor


def store(value: ir.Value, array: Array) -> None:
    """Replace a constant's numbers, keeping where it is stored, its name and its metadata."""
    old, node = tensor_of(value), value.producer()
    new = ir.Tensor(
        array, name=old.name, doc_string=old.doc_string, metadata_props=dict(old.metadata_props)
    )
    if node is None:
        value.const_value = new
        return
    (was,) = node.attributes.values()
    content = new if was.name == "value" else array.tolist()
    node.attributes[was.name] = ir.Attr(was.name, was.type, content, doc_string=was.doc_string)


def constants(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every constant of a graph and of its subgraphs, in an order that a clone shares."""
    yield from graph.initializers.values()
    for node in graph:
        yield from (value for value in node.outputs if stored(value) is not None)
        for subgraph in subgraphs(node):
            yield from constants(subgraph)


def known_type(value: ir.Value) -> ir.DataType | None:
    """The element type of a value, where the model states it."""
    tensor = stored(value)
    return value.dtype if tensor is None else tensor.dtype
