"""Finding the layer at which two models part.

Tools rename tensors, fold batch norms, drop a Relu into a quantizer and reuse a name for something
else, so tensors are paired by their values. Each layer of the first model, with the pointwise nodes
that follow it, is set against the closest tensor of that shape anywhere in the second.
"""

import math

import onnx_ir as ir

from onnxshrink.analysis.counterparts import Match, Pool, error
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import in_main_graph, is_op, name_of
from onnxshrink.graph.flow import SHAPE_READERS
from onnxshrink.graph.segment import reads
from onnxshrink.layers import cost
from onnxshrink.layers.node_costs import NodeCosts
from onnxshrink.report.findings import Gap
from onnxshrink.runtime.excerpts import excerpts
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.arrays import Shapes

_GROWTH = 4  # By how much an error may grow in the layers that undo a rescaling.


def gaps(first: ir.Model, second: ir.Model, samples: Samples, tolerance: float) -> list[Gap]:
    """The layers of the first model's main graph in order, then its outputs."""
    costs, feed = NodeCosts(first), samples.first.feed
    shapes, other_shapes = observe_shapes(first, feed), observe_shapes(second, feed)
    spans = {
        node: _span(node, costs, shapes) for node in costs.layers if in_main_graph(node, first)
    }
    wanted = {name for span in spans.values() for name in span}
    sizes = {shapes[name] for name in wanted if name in shapes}
    offered = (name_of(value) for node in NodeCosts(second).nodes for value in node.outputs)
    ours = excerpts(first, wanted, samples)
    theirs = excerpts(second, {n for n in offered if other_shapes.get(n) in sizes}, samples)
    pools = {
        form: Pool({name: each for name, each in theirs.items() if each.form == form})
        for form in {each.form for each in theirs.values()}
    }

    found: list[Gap] = []
    ahead: dict[ir.Value, float] = {}  # The least error among the next layers that a value reaches.
    for value in reversed(first.graph.outputs):
        if (name := name_of(value)) not in ours:
            continue
        if name in theirs and theirs[name].form == ours[name].form:
            ahead[value] = off = error(ours[name], theirs[name])
            found.append(Gap(name, "output", name, off, False, off > tolerance))
        else:
            ahead[value] = math.inf
            found.append(Gap(name, "output", None, None, False, True))
    for node in reversed(first.graph):
        least = min((ahead[value] for value in node.outputs if value in ahead), default=None)
        if node in spans:
            own = ((name, ours[name]) for name in reversed(spans[node]) if name in ours)
            matches = (pools[x.form].closest(name, x) for name, x in own if x.form in pools)
            gap = _gap_of(node, next(filter(None, matches), None), least or 0.0, tolerance)
            least = least if gap.error is None else gap.error
            found.append(gap)
        if least is not None and not is_op(node, *SHAPE_READERS):
            ahead |= {value: min(ahead.get(value, least), least) for value in reads(node)}
    return found[::-1]


def _gap_of(node: ir.Node, match: Match | None, ahead: float, tolerance: float) -> Gap:
    """A layer's gap. One that is gone or rescaled does not diverge if a next one is right again."""
    if match is None:
        return Gap(name_of(node), node.op_type, None, None, False, ahead > tolerance)
    # Behind integer kernels the next error is rounding, and still nearer to the rescaled one.
    midway = math.sqrt(match.error * match.rescaled_error)
    undone = ahead <= max(tolerance, _GROWTH * match.rescaled_error, midway)
    rescaled = undone and match.error > max(tolerance, 2 * match.rescaled_error)
    off = match.rescaled_error if rescaled else match.error
    return Gap(name_of(node), node.op_type, match.counterpart, off, rescaled, off > tolerance)


def _span(layer: ir.Node, costs: NodeCosts, shapes: Shapes) -> list[str]:
    """A layer's output, and what bias, scales, activation and reshapes make of it."""
    values = [next((value for value in layer.outputs if value.name), layer.outputs[0])]
    while (node := _reader(value := values[-1])) is not None and node not in costs.layers:
        others = (v for v in reads(node) if v is not value and v not in costs.fixed)
        size = cost.elements(value, shapes)
        joins = any(cost.elements(v, shapes) >= size for v in others)
        if joins or cost.elements(node.outputs[0], shapes) != size:
            break
        values.append(node.outputs[0])
    return list(map(name_of, values))


def _reader(value: ir.Value) -> ir.Node | None:
    """The one node that reads the values of a tensor."""
    readers = [node for node in value.consumers() if not is_op(node, *SHAPE_READERS)]
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None
