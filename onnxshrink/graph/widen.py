"""Converting a float16 model to compute in float32, which integer kernels require.

A CPU has few float16 kernels, so onnxruntime converts around most operators anyway. Inputs and
outputs keep their type, and matrices stay stored as float16 behind a Cast that is folded at load.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, assign, content, is_constant, is_op, remove_unused
from onnxshrink.graph.expressions import SMALL

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_TYPED = ("to", "dtype")  # The attributes that name the type of a result.
_BOUND_TO_TYPE = ("BitCast", "QuantizeLinear", "DequantizeLinear", "Optional")


def widen(model: ir.Model) -> bool:
    """Convert the model in place. False, with no change, if a part of it may depend on float16."""
    graph, nodes = model.graph, list(model.graph.all_nodes())
    ends = [v for v in (*graph.inputs, *graph.outputs) if v.type and v.dtype == _HALF]
    if any(node.domain or is_op(node, *_BOUND_TO_TYPE) for node in nodes):
        return False
    if not all(isinstance(value.type, ir.TensorType) for value in ends):
        return False
    if any(v.producer() is None for each in model.graphs() for v in each.outputs):
        return False
    editor = Editor(model)
    for node in nodes:
        _retype(node)
    for each in model.graphs():
        inner = () if each is graph else each.inputs
        for value in (*inner, *(v for node in each for v in node.outputs)):
            if value.type and value.dtype == _HALF:
                plain = isinstance(value.type, ir.TensorType)
                value.type = ir.TensorType(_FLOAT) if plain else None  # Clones share the old type.
    for each in model.graphs():
        for value in [v for v in each.initializers.values() if is_constant(v)]:
            if (array := content(value)).dtype != np.float16:
                continue
            if array.squeeze().ndim > 1 and array.nbytes > SMALL:
                _read_as_float(editor, each, value)
            else:
                assign(value, array.astype(np.float32))
    for value in dict.fromkeys(ends):
        if value.producer() is None:
            _read_as_float(editor, graph, value)
        else:
            narrow = editor.op_after(value.producer(), "Cast", value, to=_HALF)
            editor.replace(value, narrow, keep=value.consumers())
            narrow.type = ir.TensorType(_HALF)
    for node in nodes:  # Casts into and out of float16 now do nothing, and are bypassed.
        source = node.inputs[0] if is_op(node, "Cast") else None
        idle = source is not None and source.dtype == node.outputs[0].dtype == _FLOAT
        if idle and source is not None and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(source)
    remove_unused(model)
    return True


def _retype(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in _TYPED and attribute.value == _HALF:
            node.attributes[name] = ir.AttrInt64(name, _FLOAT)
        elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _HALF:
            wide = ir.tensor(attribute.value.numpy().astype(np.float32))
            node.attributes[name] = ir.AttrTensor(name, wide)


def _read_as_float(editor: Editor, graph: ir.Graph, value: ir.Value) -> None:
    uses = list(value.uses())
    wide = editor.op(graph[0], "Cast", value, to=_FLOAT)
    wide.type, wide.shape = ir.TensorType(_FLOAT), value.shape and value.shape.copy()
    for node, index in uses:
        node.replace_input_with(index, wide)
