"""The parts of a graph that no input affects."""

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from onnxshrink.graph.edit import is_constant, is_op, name_of
from onnxshrink.graph.segment import ancestors, segment, subgraphs

#: A constant of up to this many bytes is taken for a shape, axes or a scalar, and not a weight.
SMALL = 256
#: DequantizeLinear stays for onnxruntime to fuse. The other operators here are random.
NEVER_FOLDED = ("DequantizeLinear", "Bernoulli", "Multinomial", "Dropout")


class Expression(NamedTuple):
    """Nodes that feed each other, or read the same weight."""

    nodes: set[ir.Node]
    results: list[ir.Value]  #: The outputs of these nodes that the rest of the graph reads.


def constant_expressions(model: ir.Model) -> Iterator[Expression]:
    """The constant expressions of the main graph, as it is when the iteration starts."""
    groups: DisjointSet[ir.Node] = DisjointSet()
    first_reader: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        inputs = [value for value in node.inputs if value is not None]
        barred = is_op(node, *NEVER_FOLDED) or node.op_type.startswith("Random")
        if node.domain or subgraphs(node) or barred:
            continue
        if inputs and all(is_constant(v) or v.producer() in groups for v in inputs):
            groups.add(node)
            for value in inputs:
                if value.producer() or (value.const_value and value.const_value.nbytes > SMALL):
                    groups.merge(node, value.producer() or first_reader.setdefault(value, node))
    for nodes in groups.subsets():
        outputs = (value for node in nodes for value in node.outputs)
        needed = (v for v in outputs if v.is_graph_output() or not nodes.issuperset(v.consumers()))
        if results := sorted(needed, key=name_of):
            yield Expression(nodes, results)


def computing(model: ir.Model, results: list[ir.Value]) -> ir.Model:
    """A model without inputs that gives these results."""
    return segment(model, ancestors(results), results)
