"""Splitting attention heads without moving data.

Queries, keys and values are each transposed from ``[batch, tokens, heads, width]``. If their common
input is turned to ``[tokens, batch, channels]`` first, which is a plain copy at batch 1,
onnxruntime's matrix product reads all three in place.
"""

from collections import defaultdict

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, constant, in_main_graph, required, sole_reader
from onnxshrink.graph.operators import made_by, permutation, read_by
from onnxshrink.layers.layer import Kind, Layer

_FUSED_PERMS: dict[tuple[int, ...], tuple[int, ...]] = {
    (0, 2, 1, 3): (1, 2, 0, 3),
    (0, 2, 3, 1): (1, 2, 3, 0),
}


def put_tokens_first(editor: Editor, layers: list[Layer]) -> None:
    projections: defaultdict[ir.Value, dict[Layer, ir.Node]] = defaultdict(dict)
    for layer in layers:
        fits = layer.kind is Kind.DENSE and len(layer.output.shape or ()) == 3
        if fits and (transpose := head_split(layer.output)) is not None:
            projections[layer.input][layer] = transpose
    for x, found in projections.items():
        readers = [layer.node for layer in found]
        if len(found) < 2 or not all(in_main_graph(node, editor.model) for node in readers):
            continue
        if restore := made_by(x, "DequantizeLinear"):
            # Integer kernels take the codes directly, so the Transpose goes ahead of quantizing.
            quantize = made_by(restore.inputs[0], "QuantizeLinear", "DynamicQuantizeLinear")
            if quantize is None or not _serves_only(quantize, restore, readers):
                continue
            x, readers = required(quantize, 0), [quantize]
        turned = editor.op(readers[0], "Transpose", x, perm=(1, 0, 2))
        for node in readers:
            node.replace_input_with(0, turned)
        for layer, transpose in found.items():
            read_tokens_first(transpose)
            for value in (layer.input, layer.node.outputs[0], layer.output):
                value.shape = None


def read_tokens_first(transpose: ir.Node) -> None:
    """Adapt the Transpose of :func:`head_split` to ``[tokens, batch, heads, width]``."""
    transpose.attributes["perm"] = ir.AttrInt64s("perm", _FUSED_PERMS[permutation(transpose, 4)])
    required(transpose, 0).shape = None


def _serves_only(quantize: ir.Node, restore: ir.Node, readers: list[ir.Node]) -> bool:
    """Whether the two nodes are a per-tensor QDQ pair whose result only these readers see."""
    scale = constant(restore.inputs[1])
    return (
        (quantize.op_type != "QuantizeLinear" or (scale is not None and scale.ndim == 0))
        and sole_reader(quantize.outputs[0]) is restore
        and set(restore.outputs[0].consumers()) == set(readers)
        and not restore.outputs[0].is_graph_output()
    )


def head_split(value: ir.Value) -> ir.Node | None:
    """The Transpose that brings the heads of a value of rank 3 to the front, for a product."""
    if (reshape := read_by(value, "Reshape")) is None:
        return None
    target, transpose = constant(reshape.inputs[1]), read_by(reshape.outputs[0], "Transpose")
    if target is None or len(target) != 4 or target[:2].any() or transpose is None:
        return None
    heads = transpose.outputs[0]
    if (scaling := read_by(heads, "Mul", "Div")) and constant(scaling.inputs[1]) is not None:
        heads = scaling.outputs[0]  # Exporters may scale the query or key instead of the scores.
    fuses = permutation(transpose, 4) in _FUSED_PERMS and read_by(heads, "MatMul")
    return transpose if fuses else None
