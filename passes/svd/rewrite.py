"""Putting two factors in the place of a weight.

The second factor stays in the original node, which keeps its name and bias. The first gets a new
node ahead of it, named ``NAME/reduce``.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, content, name_of
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.utils.arrays import Array


def split(
    editor: Editor, readers: list[Layer], first: Array, second: Array, bias: Array | None
) -> None:
    """``first @ second`` stands for the matrix of ``readers[0]``; for a table, for its rows."""
    lead = readers[0]
    stored = content(lead.weight).dtype
    if bias is not None:
        lead.set_bias(editor, bias)
    if lead.kind is Kind.CONV:
        first, second = _kernels(lead, first, second)
    factors = [
        editor.constant(lead.weight.graph, array.astype(stored), name_of(lead.weight) + suffix)
        for array, suffix in ((first, "_a"), (second, "_b"))
    ]
    for layer in readers:
        a, b = factors
        if _input_axis(layer) != _input_axis(lead):  # It reads the transpose: (A B)ᵀ = Bᵀ Aᵀ.
            b, a = (editor.op(layer.node, "Transpose", f, perm=(1, 0)) for f in factors)
        if layer.dtype.numpy() != stored:
            a, b = (editor.op(layer.node, "Cast", f, to=layer.dtype) for f in (a, b))
        name = editor.fresh(f"{layer.name}/reduce")
        if layer.kind is Kind.EMBEDDING:
            _split_table(editor, layer, name, a, b)
        elif layer.kind is Kind.CONV:
            _split_conv(
                editor, layer, name, a, b, spatial=second.shape[2:] != (1,) * (second.ndim - 2)
            )
        else:
            _split_dense(editor, layer, name, a, b)


def _input_axis(layer: Layer) -> int:
    """The axis of the stored weight that the layer's input runs over."""
    return layer.layout.axes[0 if layer.kind is Kind.EMBEDDING else -1]


def _kernels(layer: Layer, first: Array, second: Array) -> tuple[Array, Array]:
    outputs, *kernel, inputs = (layer.layout.shape[axis] for axis in layer.layout.axes)
    rank = first.shape[1]
    tail = [1] * len(kernel)
    if len(second) > rank:
        kernel[-1], tail[-1] = 1, kernel[-1]
    return (
        np.moveaxis(first.T.reshape(rank, *kernel, inputs), -1, 1),
        np.moveaxis(second.T.reshape(outputs, *tail, rank), -1, 1),
    )


def _split_dense(editor: Editor, layer: Layer, name: str, a: ir.Value, b: ir.Value) -> None:
    node = layer.node
    node.replace_input_with(0, editor.op(node, "MatMul", layer.input, a, name=name))
    node.replace_input_with(1, b)
    node.attributes.pop("transB", None)


def _split_table(editor: Editor, layer: Layer, name: str, a: ir.Value, b: ir.Value) -> None:
    rows = editor.op(layer.node, "Gather", a, layer.input, name=name)
    editor.replace(layer.output, editor.op(layer.node, "MatMul", rows, b, name=layer.name))
    editor.remove(layer.node)


def _split_conv(
    editor: Editor, layer: Layer, name: str, a: ir.Value, b: ir.Value, spatial: bool
) -> None:
    """Each factor takes the stride, dilation and padding of the axes that its kernel spans."""
    node = layer.node
    head: dict[str, Any] = {}
    node.attributes.pop("kernel_shape", None)
    for key, neutral in (("strides", 1), ("dilations", 1), ("pads", 0)):
        if (attribute := node.attributes.pop(key, None)) is None:
            continue
        values = np.array(attribute.as_ints())
        in_tail = spatial & (np.arange(len(values)) % 2 == 1)
        head[key] = np.where(in_tail, neutral, values).tolist()
        if spatial:
            node.attributes[key] = ir.AttrInt64s(key, np.where(in_tail, values, neutral).tolist())
    if (padding := node.attributes.get_string("auto_pad")) is not None:
        head["auto_pad"] = padding
        if not spatial:
            del node.attributes["auto_pad"]
    node.replace_input_with(0, editor.op(node, "Conv", layer.input, a, name=name, **head))
    node.replace_input_with(1, b)
