"""Splitting attention heads without moving data.

Queries, keys and values are each transposed from ``[batch, tokens, heads, width]``. If their common
input is turned to ``[tokens, batch, channels]`` first, which is a plain copy at batch 1,
onnxruntime's matrix product reads all three in place.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, constant, is_op, required, sole_reader
from onnxshrink.layers.layer import Kind, Layer

_FUSED_PERMS: dict[tuple[int, ...], tuple[int, ...]] = {
    (0, 2, 1, 3): (1, 2, 0, 3),
    (0, 2, 3, 1): (1, 2, 3, 0),
}


def put_tokens_first(editor: Editor, layers: list[Layer]) -> None:
    projections: defaultdict[ir.Value, dict[Layer, ir.Node]] = defaultdict(dict)
    for layer in layers:
        if layer.kind is Kind.DENSE and (transpose := _head_split(layer)) is not None:
            projections[layer.input][layer] = transpose
    for x, found in projections.items():
        readers = [layer.node for layer in found]
        restore = x.producer()
        if len(found) < 2 or any(node.graph is not editor.model.graph for node in readers):
            continue
        if restore is not None and is_op(restore, "DequantizeLinear"):
            # Integer kernels take the codes directly, so the turn goes ahead of the quantizer.
            quantize = required(restore, 0).producer()
            if quantize is None or not _serves_only(quantize, restore, readers):
                continue
            x, readers = required(quantize, 0), [quantize]
        turned = editor.op(readers[0], "Transpose", x, perm=(1, 0, 2))
        for node in readers:
            node.replace_input_with(0, turned)
        for layer, transpose in found.items():
            perm = _FUSED_PERMS[tuple(transpose.attributes.get_ints("perm", ()))]
            transpose.attributes["perm"] = ir.AttrInt64s("perm", perm)
            for value in (layer.input, layer.node.outputs[0], layer.output, transpose.inputs[0]):
                assert value is not None
                value.shape = None


def _serves_only(quantize: ir.Node, restore: ir.Node, readers: list[ir.Node]) -> bool:
    """Whether this is a per-tensor pair of nodes whose result only these readers see."""
    scale = constant(restore.inputs[1])
    return (
        is_op(quantize, "QuantizeLinear", "DynamicQuantizeLinear")
        and (quantize.op_type != "QuantizeLinear" or (scale is not None and scale.ndim == 0))
        and sole_reader(quantize.outputs[0]) is restore
        and set(restore.outputs[0].consumers()) == set(readers)
        and not restore.outputs[0].is_graph_output()
    )


def _head_split(layer: Layer) -> ir.Node | None:
    """The Transpose that brings the heads of a layer's output to the front, for a product."""
    shape, reshape = layer.output.shape, sole_reader(layer.output)
    if shape is None or len(shape) != 3 or reshape is None or not is_op(reshape, "Reshape"):
        return None
    target, transpose = constant(reshape.inputs[1]), sole_reader(reshape.outputs[0])
    if target is None or len(target) != 4 or target[:2].any() or transpose is None:
        return None
    reader = sole_reader(transpose.outputs[0])
    if reader is not None and is_op(reader, "Mul", "Div"):  # The scale of the scores.
        reader = sole_reader(reader.outputs[0]) if constant(reader.inputs[1]) is not None else None
    fits = tuple(transpose.attributes.get_ints("perm", ())) in _FUSED_PERMS
    return transpose if fits and is_op(transpose, "Transpose") and is_op(reader, "MatMul") else None
