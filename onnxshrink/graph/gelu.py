"""Recognising GELU where an exporter wrote it out: ``x * (1 + erf(x / sqrt(2))) * 0.5``."""

import math
from dataclasses import dataclass
from itertools import permutations

import onnx_ir as ir

from onnxshrink.graph.edit import is_op, other_input, required
from onnxshrink.graph.operators import made_by


@dataclass(frozen=True)
class Gelu:
    """Nodes that are wired as GELU is. They compute it if their operands hold ``numbers``."""

    x: ir.Value
    gate: ir.Value  #: ``1 + erf(x / sqrt(2))``.
    half: ir.Value
    inner: ir.Node  #: The first of the two Muls that join these three factors.
    intermediates: tuple[ir.Value, ...]  #: The results of all nodes but the last.
    numbers: tuple[tuple[ir.Value, float], ...]


def match_gelu(last: ir.Node) -> Gelu | None:
    """The GELU that ends in this node, with its three factors in any order."""
    for product in last.inputs if is_op(last, "Mul") else ():
        if product is None or (inner := made_by(product, "Mul")) is None:
            continue
        factors = required(inner, 0), required(inner, 1), other_input(last, product)
        for x, gate, half in permutations(factors):
            add = made_by(gate, "Add")
            erf = add and (made_by(add.inputs[0], "Erf") or made_by(add.inputs[1], "Erf"))
            scaling = erf and made_by(erf.inputs[0], "Div", "Mul")
            if not (add and erf and scaling):
                continue
            divides = is_op(scaling, "Div")
            if x is scaling.inputs[0] or (x is scaling.inputs[1] and not divides):
                root = other_input(scaling, x), math.sqrt(2 if divides else 0.5)
                numbers = root, (other_input(add, erf.outputs[0]), 1.0), (half, 0.5)
                intermediates = scaling.outputs[0], erf.outputs[0], gate, product
                return Gelu(x, gate, half, inner, intermediates, numbers)
    return None
