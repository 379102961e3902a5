"""Where the axes of a node's inputs go in its output.

An axis *passes* a node if the node works on each position along it separately, and on all alike.
Positions can then be dropped, merged or reordered ahead of the node just as well as behind it.
Pruning, token merging, equalization and the narrowing of positions all rest on this.
"""

from collections.abc import Callable, Container, Sized

import onnx_ir as ir

from onnxshrink.graph import operators as ops
from onnxshrink.graph.dims import Dim, Dims, product

#: A route maps each axis of one input that passes to the output's axis.
type Route = dict[int, int]


def axis_routes(node: ir.Node, shape: Callable[[ir.Value], Sized]) -> dict[int, Route] | None:
    """The route of each input that holds data, by its slot. Of a shape, only the rank matters.

    The answer is None for an unknown operator, for axes that are computed, and for operators that
    spell out sizes, as Reshape and Expand do.
    """
    ranks = {slot: len(shape(v)) for slot, v in enumerate(node.inputs) if v is not None}
    if 0 not in ranks or not node.outputs[0].name:
        return None
    before, after, attribute = ranks[0], len(shape(node.outputs[0])), node.attributes.get_int

    def aligned(slot: int, mixed: Container[int] = ()) -> Route:
        """The route of an input that is broadcast, without the output's ``mixed`` axes."""
        pairs = enumerate(range(after - ranks[slot], after))
        return {axis: target for axis, target in pairs if target not in mixed}

    match name := ops.qualified(node):
        case _ if name in ops.ELEMENTWISE or name in ops.FUSED_GELUS or name == "Dropout":
            return {slot: aligned(slot) for slot in ranks}
        case _ if name in ops.NORMS:
            normalised = range(after)[attribute("axis", -1) :]
            return {slot: aligned(slot, normalised) for slot in ranks}
        case _ if name in ops.SOFTMAXES and ops.opset_of(node) < 13:
            return {0: aligned(0, range(after)[attribute("axis", 1) :])}
        case _ if name in ops.SOFTMAXES:
            return {0: aligned(0, [attribute("axis", -1) % after])}
        case _ if name in ops.POOLS:
            return {0: aligned(0, range(2, after))}
        case _ if name in ops.AXIS_WISE and (sources := ops.source_axes(node, before)) is not None:
            return {0: {axis: target for target, axis in enumerate(sources) if axis is not None}}
        case "Concat":
            return {slot: aligned(slot, [attribute("axis", 0) % after]) for slot in ranks}
        case "Split":
            return {0: aligned(0, [attribute("axis", 0) % after])}
        case "Slice" if (sliced := ops.selected(node, before)) is not None:
            return {0: aligned(0, sliced)}
        case "Gather":
            along = attribute("axis", 0) % before
            behind = {axis: axis + after - before for axis in range(along + 1, before)}
            return {0: {axis: axis for axis in range(along)} | behind}
        case "MatMul" if min(ranks.values()) > 1:
            return {0: aligned(0, [after - 1]), 1: aligned(1, [after - 2])}
        case "Gemm":
            routes = {0: {attribute("transA", 0): 0}, 1: {1 - attribute("transB", 0): 1}}
            return routes | {2: aligned(2)} if 2 in ranks else routes
    return None


def reshaped_from(old: Dims, new: Dims, axis: int) -> int | None:
    """The input's axis that a reshape keeps whole as ``axis`` of its output, if there is one.

    Such an axis keeps its size and the volumes before and after it. The whole volume stays the
    same, so any two of these prove the third.
    """

    def around(shape: Dims, axis: int) -> tuple[Dim, Dim, Dim]:
        return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])

    for source in range(len(old)):
        if sum(a == b for a, b in zip(around(old, source), around(new, axis), strict=True)) >= 2:
            return source
    return None
