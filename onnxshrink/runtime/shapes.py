"""The shapes that a model's tensors really take, which shape inference often cannot tell."""

import re

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, is_op, name_of
from onnxshrink.runtime.session import Session
from onnxshrink.utils.arrays import Feed, Shapes

_TENSOR_OR_NOT = ("If", "Loop", "Identity", "OptionalGetElement")


def observe_shapes(model: ir.Model, feed: Feed) -> Shapes:
    """Run the model once, and return the shape of every tensor in its main graph."""
    probe = model.clone()
    graph, editor = probe.graph, Editor(probe)
    shapes: Shapes = {}
    for name, value in graph.initializers.items():
        if value.const_value is not None:
            shapes[name] = tuple(value.const_value.shape.numpy())
    shapes |= {name: array.shape for name, array in feed.items()}
    asked = {}
    for node in list(graph):
        for value in node.outputs:
            if value.name and _is_tensor(node, value):
                twin = _decoded(value)
                asked[name_of(value)] = editor.op_after(twin.producer(), "Shape", twin)
    graph.outputs.extend(asked.values())
    answers = Session(probe, as_written=True).run(feed)
    return shapes | {name: tuple(answers[name_of(v)].tolist()) for name, v in asked.items()}


def _decoded(value: ir.Value) -> ir.Value:
    """The value or, for codes, their dequantized form: Shape takes no type of under a byte."""
    readers = (node for node, slot in value.uses() if slot == 0 and node.graph is value.graph)
    return next((node.outputs[0] for node in readers if is_op(node, "DequantizeLinear")), value)


def _is_tensor(node: ir.Node, value: ir.Value) -> bool:
    """Whether ``value`` is surely no sequence, map or optional, which have no shape."""
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    return any(
        not is_op(each, *_TENSOR_OR_NOT) and not re.search("Sequence|Optional|ZipMap", each.op_type)
        for each in (node, *value.consumers())
    )
