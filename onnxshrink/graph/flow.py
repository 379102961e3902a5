"""What depends on what: on the data, on a weight, or on shapes alone."""

import graphlib
from collections.abc import Callable, Iterable, Iterator

import onnx
import onnx_ir as ir

from onnxshrink.graph.segment import reads, subgraphs

SHAPE_READERS = {"Shape", "Size", "SequenceLength"}
# Narrower integers may be quantized values, which do carry gradients.
_DISCRETE = {ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.STRING}
_DISCRETE_NAMES = {f"tensor({dtype.name.lower()})" for dtype in _DISCRETE}


def ordered(graph: ir.Graph) -> list[ir.Node]:
    """A graph's own nodes in running order. onnxruntime accepts files that list them otherwise."""
    place = {node: index for index, node in enumerate(graph)}
    needs = {
        n: [p for v in reads(n) if (p := v.producer()) is not None and p in place] for n in place
    }
    if all(place[earlier] < place[node] for node in place for earlier in needs[node]):
        return list(place)
    return list(graphlib.TopologicalSorter(needs).static_order())


def nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The nodes in running order. An If comes after its branches; loop bodies are not entered."""
    for node in ordered(graph):
        for branch in _branches(node):
            yield from nodes(branch)
        yield node


def dependents(
    graph: ir.Graph,
    sources: Iterable[ir.Value],
    passes: Callable[[ir.Node, ir.Value], bool] = lambda node, _: node.op_type not in SHAPE_READERS,
) -> set[ir.Value]:
    """`sources`, and the values that depend on their numbers and not only on their shapes."""
    found = set(sources)
    for node in nodes(graph):
        if not found.isdisjoint(operands(node)):
            found.update(value for value in node.outputs if passes(node, value))
    return found


def bottlenecks(
    graph: ir.Graph, signal: set[ir.Value]
) -> Iterator[tuple[ir.Node, ir.Value | None]]:
    """Each node, with its result if that is the only value of ``signal`` still needed after it."""
    order = [node for node in ordered(graph) if node.op_type not in SHAPE_READERS]
    last = {value: place for place, node in enumerate(order) for value in reads(node)}
    last |= dict.fromkeys(graph.outputs, len(order))
    live = signal.intersection(graph.inputs)
    for place, node in enumerate(order):
        live = {v for v in (*live, *node.outputs) if v in signal and last.get(v, 0) > place}
        yield node, next((v for v in node.outputs if live == {v}), None)


def gradient_path(graph: ir.Graph, weights: Iterable[ir.Value]) -> set[ir.Node]:
    """The nodes that a gradient crosses on its way from the graph's outputs to `weights`."""
    carrying = dependents(graph, weights, _is_continuous)
    wanted, path = carrying.intersection(graph.outputs), set()
    for node in reversed(list(nodes(graph))):
        if not wanted.isdisjoint(node.outputs):
            path.add(node)
            wanted |= carrying.intersection(operands(node))
    return path


def _branches(node: ir.Node) -> list[ir.Graph]:
    return subgraphs(node) if node.op_type == "If" else []


def operands(node: ir.Node) -> list[ir.Value]:
    """The values that a node reads, and those that the branches of an If return."""
    return [*reads(node), *(value for branch in _branches(node) for value in branch.outputs)]


def _is_continuous(node: ir.Node, output: ir.Value) -> bool:
    """False for indices, counts and truth values, by the stated type or else by the schema."""
    if output.dtype is not None:
        return output.dtype not in _DISCRETE
    if node.op_type == "Cast":
        return node.attributes.get_int("to") not in _DISCRETE
    if not onnx.defs.has(node.op_type, node.domain):
        return True
    formal = onnx.defs.get_schema(node.op_type, domain=node.domain).outputs
    return not set(formal[min(output.index() or 0, len(formal) - 1)].types) <= _DISCRETE_NAMES
