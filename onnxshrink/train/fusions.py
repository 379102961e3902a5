"""Recognise GELU where an exporter wrote it out.

Taken apart it is five passes over a transformer's widest tensor, and keeps three for the backward
pass. Recognising changes no graph: it only offers a shorter way to one value.
"""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass

import onnx_ir as ir

from onnxshrink.train.constants import stored
from onnxshrink.train.ops.elementwise import gelu
from onnxshrink.train.ops.table import Function

# A value's name, a number, or an operator with the patterns of its inputs.
Pattern = str | float | tuple["str | Pattern", ...]

_GATES: list[Pattern] = [
    ("Add", ("Erf", scaled), 1.0)
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))
]
_GELUS: list[Pattern] = [
    form
    for gate in _GATES
    for form in (
        ("Mul", "x", ("Mul", gate, 0.5)),
        ("Mul", ("Mul", "x", gate), 0.5),
        ("Mul", ("Mul", "x", 0.5), gate),
    )
]


@dataclass(frozen=True)
class Fusion:
    """`function(source)` gives a node's output without computing the `skipped` values."""

    function: Function
    source: ir.Value
    skipped: frozenset[ir.Value]


def recognise(node: ir.Node, weights: Container[ir.Value]) -> Fusion | None:
    """The fusion that ends in `node`, if there is one."""
    for pattern in _GELUS if node.op_type == "Mul" else ():
        found = _match(pattern, node.outputs[0], weights) or []
        sources = {value for part, value in found if part == "x"}
        if len(sources) == 1:
            skipped = frozenset(value for _, value in found) - sources - {node.outputs[0]}
            return Fusion(gelu, sources.pop(), skipped)
    return None


def _match(
    pattern: Pattern, value: ir.Value | None, weights: Container[ir.Value]
) -> list[tuple[Pattern, ir.Value]] | None:
    """Each part of the pattern with the value that it stands for, or None."""
    if value is None:
        return None
    if isinstance(pattern, str):
        return [(pattern, value)]
    if isinstance(pattern, float):
        tensor = None if value in weights or value.is_graph_input() else stored(value)
        if tensor is None or tensor.shape.rank():
            return None
        close = math.isclose(tensor.numpy().item(), pattern, rel_tol=1e-6)
        return [(pattern, value)] if close else None
    node = value.producer()
    if node is None or (node.domain, node.op_type) != ("", pattern[0]):
        return None
    for inputs in (node.inputs, node.inputs[::-1])[: 2 if pattern[0] in ("Add", "Mul") else 1]:
        parts = [_match(p, v, weights) for p, v in zip(pattern[1:], inputs, strict=True)]
        if all(parts):
            return [(pattern, value), *(pair for part in parts for pair in part or ())]
    return None
