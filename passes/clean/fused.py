"""Writing out the operators that onnxruntime and its transformer optimizer have fused.

Their weights then are ordinary layers, and onnxruntime fuses the plain forms again when it loads
the model. This covers FusedConv, FusedGemm and FusedMatMul; the GELUs; the layer norms that add a
skip, that are simplified, or that stand in an opset without them; and EmbedLayerNormalization.
A norm whose mean or deviation is read stays as it is.
"""

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, operand, required

from .expand import Expander, Outputs, Rule

#: From these opsets on, the operators have the form that is written here.
_ERF, _RANGE, _CLIP_INPUTS, _LAYER_NORM = 9, 11, 11, 17
_PARAMETERS = {"Clip": ("min", "max")}  # Any other activation takes alpha, then beta.
_EPSILON = 1e-12  # The com.microsoft norms default to this.


def _plus(e: Expander, x: ir.Value, addend: ir.Value | None) -> ir.Value:
    return x if addend is None else e.op("Add", x, addend)


def _activated(e: Expander, node: ir.Node, x: ir.Value, parameters: dict[str, Any]) -> Outputs:
    if not (activation := node.attributes.get_string("activation", "")):
        return [x]
    if activation == "Clip" and e.opset >= _CLIP_INPUTS:
        return [e.op("Clip", x, *parameters.values())]
    return [e.op(activation, x, **parameters)] if onnx.defs.has(activation, e.opset) else None


def _unactivated(e: Expander, node: ir.Node, op_type: str) -> ir.Value:
    kept = {name: a for name, a in node.attributes.items() if not name.startswith("activation")}
    return e.op(op_type, *node.inputs[:3], name=node.name, **kept)


def _conv(e: Expander, node: ir.Node) -> Outputs:
    names = _PARAMETERS.get(node.attributes.get_string("activation", ""), ("alpha", "beta"))
    parameters = dict(zip(names, node.attributes.get_floats("activation_params", ()), strict=False))
    total = _plus(e, _unactivated(e, node, "Conv"), operand(node, 3))
    return _activated(e, node, total, parameters)


def _gemm(e: Expander, node: ir.Node) -> Outputs:
    prefix = "activation_"
    parameters = {
        name.removeprefix(prefix): attribute.value
        for name, attribute in node.attributes.items()
        if name.startswith(prefix)
    }
    return _activated(e, node, _unactivated(e, node, "Gemm"), parameters)


def _matmul(e: Expander, node: ir.Node) -> Outputs:
    operands = []
    for slot, side in enumerate("AB"):
        x = required(node, slot)
        swapped, rotated = (node.attributes.get_int(n + side, 0) for n in ("trans", "transBatch"))
        if (shape := e.shape(x) if swapped or rotated else ()) is None:
            return None
        perm = list(range(len(shape)))
        if rotated:  # The rows are on the first axis.
            perm = [*perm[1:-1], *perm[:1], *perm[-1:]]
        if swapped:
            perm[-2:] = perm[-2:][::-1]
        operands.append(e.transposed(x, perm))
    product = e.op("MatMul", *operands, name=node.name)
    alpha = node.attributes.get_float("alpha", 1)
    return [product if alpha == 1 else e.op("Mul", product, alpha)]


def _gelu(e: Expander, node: ir.Node) -> Outputs:
    if e.opset < _ERF:
        return None
    x = _plus(e, required(node, 0), operand(node, 1))
    gate = e.op("Add", e.op("Erf", e.op("Div", x, math.sqrt(2))), 1.0)
    return [e.op("Mul", e.op("Mul", x, gate), 0.5)]


def _fast_gelu(e: Expander, node: ir.Node) -> Outputs:
    x = _plus(e, required(node, 0), operand(node, 1))
    cubic = e.op("Add", x, e.op("Mul", e.op("Pow", x, 3.0), 0.044715))
    gate = e.op("Add", e.op("Tanh", e.op("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
    return [e.op("Mul", e.op("Mul", x, 0.5), gate)]


def _quick_gelu(e: Expander, node: ir.Node) -> Outputs:
    x, alpha = required(node, 0), node.attributes.get_float("alpha", 1.702)
    return [e.op("Mul", x, e.op("Sigmoid", x if alpha == 1 else e.op("Mul", x, alpha)))]


def _normalised(
    e: Expander, node: ir.Node, x: ir.Value, gain: ir.Value, shift: ir.Value | None
) -> ir.Value:
    """A layer norm over the last axis. A simplified one does not subtract the mean."""
    centres = "Simplified" not in node.op_type
    epsilon = node.attributes.get_float("epsilon", _EPSILON if node.domain else 1e-5)
    if centres and e.opset >= _LAYER_NORM:
        return e.op("LayerNormalization", x, gain, shift, epsilon=epsilon)
    narrow = gain.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)  # Squares would overflow.
    dtype = np.float64 if gain.dtype == ir.DataType.DOUBLE else np.float32
    if narrow:
        x = e.op("Cast", x, to=ir.DataType.FLOAT)
    if centres:
        x = e.op("Sub", x, e.along("ReduceMean", x, -1))
    variance = e.along("ReduceMean", e.op("Pow", x, np.array(2, dtype)), -1)
    x = e.op("Div", x, e.op("Sqrt", e.op("Add", variance, np.array(epsilon, dtype))))
    if narrow:
        x = e.op("Cast", x, to=gain.dtype)
    return _plus(e, e.op("Mul", x, gain), shift)


def _norm(e: Expander, node: ir.Node) -> Outputs:
    """onnxruntime puts these norms in the standard domain, where no other tool knows them."""
    standard = node.op_type == "LayerNormalization" and e.opset >= _LAYER_NORM
    gain = required(node, 1)
    if standard or gain.shape is None or len(gain.shape) != 1:
        return None
    x, axis = required(node, 0), node.attributes.get_int("axis", -1)
    if axis != -1 and axis != len(e.shape(x) or ()) - 1:
        return None
    return [_normalised(e, node, x, gain, operand(node, 2))]


def _skip_norm(e: Expander, node: ir.Node) -> Outputs:
    simplified = "Simplified" in node.op_type
    shift, bias = (None, operand(node, 3)) if simplified else (operand(node, 3), operand(node, 4))
    total = e.op("Add", _plus(e, required(node, 0), bias), required(node, 1))
    return [_normalised(e, node, total, required(node, 2), shift), None, None, total]


def _embedding(e: Expander, node: ir.Node) -> Outputs:
    """Sums the rows of three tables. The second output counts the tokens that the mask keeps."""
    if e.opset < _RANGE:
        return None
    ids, segments, mask = required(node, 0), operand(node, 1), operand(node, 7)
    positions = operand(node, 8) or e.range(e.size(ids, 1))
    total = e.op("Gather", required(node, 2), ids, name=node.name)
    total = e.op("Add", total, e.op("Gather", required(node, 3), positions))
    if segments is not None:
        total = e.op("Add", total, e.op("Gather", required(node, 4), segments))
    lengths = None
    if mask is not None:
        kept = e.op("Cast", e.op("Equal", mask, np.array(1, np.int32)), to=ir.DataType.INT32)
        lengths = e.along("ReduceSum", kept, 1, keepdims=0)
    return [_normalised(e, node, total, required(node, 5), required(node, 6)), lengths, total]


RULES: dict[tuple[str, str], Rule] = {
    (CONTRIB, "FusedConv"): _conv,
    (CONTRIB, "FusedGemm"): _gemm,
    (CONTRIB, "FusedMatMul"): _matmul,
    (CONTRIB, "Gelu"): _gelu,
    (CONTRIB, "BiasGelu"): _gelu,
    (CONTRIB, "FastGelu"): _fast_gelu,
    (CONTRIB, "QuickGelu"): _quick_gelu,
    ("", "LayerNormalization"): _norm,
    ("", "SimplifiedLayerNormalization"): _norm,
    (CONTRIB, "SkipLayerNormalization"): _skip_norm,
    (CONTRIB, "SkipSimplifiedLayerNormalization"): _skip_norm,
    (CONTRIB, "EmbedLayerNormalization"): _embedding,
}
