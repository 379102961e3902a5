"""Preserving a model's declared inputs and outputs through the passes."""

import re

import onnx_ir as ir

from onnxshrink.graph.edit import is_op
from onnxshrink.graph.meta import MetaKey
from onnxshrink.graph.tensors import all_graphs

#: Names that exporters give to every free dimension, whether or not those are equal.
_PLACEHOLDERS = ("", "?", "None", "-1")
#: A value's shape as its file declares it, if :func:`free_dimensions` has changed that shape.
_DECLARED_SHAPE = MetaKey[ir.Shape | None]("declared", None)


def free_dimensions(model: ir.Model) -> None:
    """Make each dimension that is negative, or has a placeholder for a name, an unknown one.

    Shape inference would compute with -1 as a size, and take equal names for equal sizes.
    :func:`restore_interface` brings back what the inputs and outputs declared.
    """
    for graph in all_graphs(model):
        for value in (*graph.inputs, *(v for node in graph for v in node.outputs)):
            if value.shape is not None and any(map(_is_placeholder, value.shape)):
                _DECLARED_SHAPE.set(value, value.shape)
                value.shape = value.shape.copy()
                for axis, dim in enumerate(value.shape):
                    if _is_placeholder(dim):
                        value.shape[axis] = None


def _is_placeholder(dim: int | ir.SymbolicDim) -> bool:
    return dim < 0 if isinstance(dim, int) else dim.value in _PLACEHOLDERS


def restore_interface(model: ir.Model, original: ir.Model) -> None:
    """Give ``model`` the original's declared inputs and outputs, and no more annotations than it.

    Shape inference rewrites the names of dynamic dimensions, and its findings take space.
    """
    annotated = any(
        value.shape is not None and not value.is_graph_output()
        for node in original.graph
        for value in node.outputs
    )
    given = {node.name for node in original.graph.all_nodes()}
    for graph in model.graphs():
        for value in graph.initializers.values():
            if not (value.is_graph_input() or value.is_graph_output()):
                value.type = value.shape = None  # The tensor states both already.
        for node in graph:
            node.metadata_props.clear()  # These hold exporters' stack traces.
            if node.name not in given and re.fullmatch(r"[A-Za-z]+(_\d+)?", node.name or ""):
                node.name = ""  # A generated name only takes space. A clone would replace None.
            if is_op(node, "Constant") and (tensor := node.attributes.get_tensor("value")):
                tensor.name = None  # Loading has named the tensor after the node's output.
            for value in node.outputs:
                value.metadata_props.clear()
                if not annotated and not value.is_graph_output():
                    value.type = value.shape = None
    inputs = {value.name: value for value in original.graph.inputs}
    pairs = [(value, inputs[value.name]) for value in model.graph.inputs]
    for value, twin in [*pairs, *zip(model.graph.outputs, original.graph.outputs, strict=True)]:
        assert value.name == twin.name, f"{twin.name!r} has become {value.name!r}"
        value.type, value.doc_string = twin.type, twin.doc_string
        value.shape = _DECLARED_SHAPE.get(twin) or twin.shape
        value.metadata_props.update(twin.metadata_props)
