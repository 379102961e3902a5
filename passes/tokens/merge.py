"""One step of token merging (ToMe), written as standard operators.

Tokens are dealt alternately into sources and targets. Each source finds the target that is most
like it, and those with the best matches are averaged into theirs.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, ints


@dataclass(frozen=True)
class Merged:
    count: int
    #: How many original tokens each token stands for, as ``[batch, count, 1]``. None means one.
    sizes: ir.Value | None = None


def most_merged(count: int, leading: int) -> int:
    return (count - leading) // 2


def merge(
    editor: Editor,
    before: ir.Node,
    x: ir.Value,
    seen: ir.Value,
    state: Merged,
    leading: int,
    count: int,
) -> tuple[ir.Value, Merged]:
    """Bring ``x`` down to ``count`` tokens by their similarity in ``seen``, sparing ``leading``."""
    op, gone = partial(editor.op, before), state.count - count
    n_sources = most_merged(state.count, leading)
    n_targets = state.count - leading - n_sources

    def part(value: ir.Value, start: int, end: int = state.count, step: int = 1) -> ir.Value:
        return op("Slice", value, ints(start), ints(end), ints(1), ints(step))

    def rows(value: ir.Value, places: ir.Value) -> ir.Value:
        return op("GatherND", value, places, batch_dims=1)

    def turned(value: ir.Value) -> ir.Value:
        return op("Transpose", value, perm=(0, 2, 1))

    unit = op("LpNormalization", seen, axis=2, p=2)
    sources, targets = (part(unit, start, step=2) for start in (leading + 1, leading))
    similarity = op("MatMul", sources, turned(targets))
    partners = op("ArgMax", similarity, axis=2)
    best = op("GatherElements", similarity, partners, axis=2)
    order = editor.node(before, "TopK", [best, ints(n_sources)], axis=1, outputs=2).outputs[1]
    places = op("Add", op("Mul", order, ints(2)), ints(leading + 1))
    leaving, staying = part(places, 0, gone), part(places, gone)

    sizes = state.sizes
    if sizes is None:
        shape = op("Shape", op("Slice", x, ints(0), ints(1), ints(2)))
        sizes = op("Expand", np.ones(1, np.float32), shape)
    chosen = turned(rows(partners, part(order, 0, gone)))
    joins = op("Cast", op("Equal", chosen, np.arange(n_targets)[:, None]), to=ir.DataType.FLOAT)
    added, own = rows(sizes, leaving), part(sizes, leading, step=2)
    total = op("Add", own, op("MatMul", joins, added))
    # Dividing the small factors spares a pass over the tokens.
    shares = op("Div", op("Mul", joins, turned(added)), total)
    means = op(
        "Add",
        op("Mul", part(x, leading, step=2), op("Div", own, total)),
        op("MatMul", shares, rows(x, leaving)),
    )

    def joined(value: ir.Value, middle: ir.Value) -> ir.Value:
        front = [part(value, 0, leading)] if leading else []
        back = [rows(value, staying)] if gone < n_sources else []
        return op("Concat", *front, middle, *back, axis=1)

    return joined(x, means), Merged(count, joined(sizes, total))
