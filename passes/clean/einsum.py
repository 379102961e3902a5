"""Writing an Einsum of two operands as a MatMul, as Keras's dense and attention layers need.

With a stored weight, ``...k,kn->...n`` becomes a dense layer. ``k`` and ``n`` may each be several
axes, and any axes may come in another order. Two computed operands become a batched MatMul if
Transposes alone bring them into its form. Diagonals, sums over an axis of one operand, and weights
with batch axes stay as they are.
"""

import math
from collections.abc import Sequence
from string import digits

import onnx_ir as ir

from onnxshrink.graph.edit import content, ints, is_constant, required

from .expand import Expander, Outputs, Rule

_ELLIPSIS = "..."


def _einsum(e: Expander, node: ir.Node) -> Outputs:
    if (labels := _labels(e, node)) is None:
        return None
    operands, result = [(required(node, slot), labels[slot]) for slot in (0, 1)], labels[2]
    if any(len(set(each)) < len(each) for each in labels):
        return None
    if not set(labels[0]).symmetric_difference(labels[1]).issubset(result):
        return None
    stored = [is_constant(value) for value, _ in operands]
    # The right operand is the weight or else, to save a Transpose, the one with the last axis.
    if stored[0] or (not stored[1] and result[-1:] not in labels[1]):
        operands.reverse()
    (x, left), (w, right) = operands
    summed = [label for label in left if label not in result]
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in left if label not in right]
    columns = [label for label in result if label not in left]
    if all(stored) or not (summed and rows and columns):
        return None
    if any(stored):
        product = None if batch else _dense(e, node, operands, rows, summed, columns)
    elif len(summed) == len(columns) == 1 and (len(rows) == 1 or not batch):
        x = _ordered(e, x, left, [*batch, *rows, *summed])
        w = _ordered(e, w, right, [*batch, *summed, *columns])
        product = e.op("MatMul", x, w, name=node.name)
    else:
        return None
    return None if product is None else [_ordered(e, product, [*batch, *rows, *columns], result)]


def _labels(e: Expander, node: ir.Node) -> list[str] | None:
    """A label for each axis of the two operands and of the result. Digits stand for an ellipsis."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    given, arrow, result = equation.partition("->")
    if len(terms := given.split(",")) != 2:
        return None
    if not arrow:
        once = sorted(label for label in given if label.isalpha() and given.count(label) == 1)
        result = "".join([_ELLIPSIS, *once])
    spans = ["", ""]
    for slot, term in enumerate(terms):
        if _ELLIPSIS in term:
            if (shape := e.shape(required(node, slot))) is None:
                return None
            # Counted from the last axis, since that is how the operands broadcast.
            spans[slot] = digits[: len(shape) - len(term.replace(_ELLIPSIS, ""))][::-1]
    pairs = zip([*terms, result], [*spans, max(spans, key=len)], strict=True)
    return [term.replace(_ELLIPSIS, span) for term, span in pairs]


def _ordered(e: Expander, x: ir.Value, labels: Sequence[str], wanted: Sequence[str]) -> ir.Value:
    return e.transposed(x, [labels.index(label) for label in wanted])


def _dense(
    e: Expander,
    node: ir.Node,
    operands: list[tuple[ir.Value, str]],
    rows: list[str],
    summed: list[str],
    columns: list[str],
) -> ir.Value | None:
    (x, left), (weight, right) = operands
    sizes = dict(zip(right, content(weight).shape, strict=True))
    inputs = math.prod(sizes[label] for label in summed)
    readings = {(reader.attributes.get_string("equation"), slot) for reader, slot in weight.uses()}
    if len(right) == 2:
        matrix = _ordered(e, weight, right, [*summed, *columns])
    elif len(readings) > 1:
        return None  # Its other readers would need a second copy.
    else:
        perm = [right.index(label) for label in (*summed, *columns)]
        matrix = e.part(weight, "matrix", lambda whole: whole.transpose(perm).reshape(inputs, -1))
    x, kept = _ordered(e, x, left, [*rows, *summed]), [0] * len(rows)
    if len(summed) > 1:
        x = e.op("Reshape", x, ints(*kept, inputs))
    product = e.op("MatMul", x, matrix, name=node.name)
    if len(columns) == 1:
        return product
    return e.op("Reshape", product, ints(*kept, *(sizes[label] for label in columns)))


RULES: dict[tuple[str, str], Rule] = {("", "Einsum"): _einsum}
