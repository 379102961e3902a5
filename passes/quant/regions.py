"""Choosing the activations that get a QDQ pair with a static range.

An integer Conv needs its output quantized as well as its input. Between two such layers, the
operators that have integer kernels join in, so that the data stays uint8 throughout a *region*.
Nothing after the last integer layer does, which keeps a detector's tail in float.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from onnxshrink.graph.edit import Editor, is_op, name_of, required, sole_reader
from onnxshrink.graph.operators import MOVERS
from onnxshrink.layers import cost, fake_quant
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.lowering.lower import is_dilated_average
from onnxshrink.solve.ranges import ActivationGrid
from onnxshrink.utils.arrays import Shapes

#: These operators have integer kernels whose output has a range of its own.
_COMPUTERS = ("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu")


def _is_mover(node: ir.Node) -> bool:
    """Whether a node passes codes on unchanged, so that its output keeps its input's range."""
    if is_op(node, "Resize"):
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return is_op(node, "Split") or (is_op(node, *MOVERS) and len(node.outputs) == 1)


def _operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that an integer kernel of this node takes as codes."""
    count = len(node.inputs) if is_op(node, *_COMPUTERS) else 1
    return [required(node, index) for index in range(count)]


def _results(node: ir.Node) -> list[ir.Value]:
    return list(node.outputs) if _is_mover(node) else [fake_quant.clamped(node.outputs[0])]


class Regions:
    """The quantized tensors of a main graph in which ``layers`` are static.

    ``usable`` says whether a tensor between layers may be quantized.
    """

    def __init__(
        self,
        model: ir.Model,
        layers: Iterable[Layer],
        shapes: Shapes,
        usable: Callable[[ir.Value], bool] = lambda value: True,
    ) -> None:
        self._shapes = shapes
        self._layers = {layer.node: layer for layer in layers}
        #: For each quantized tensor, the one whose range it takes.
        self.roots = {layer.input: layer.input for layer in self._layers.values()}
        self._nodes: dict[ir.Node, None] = {}  # These nodes run on integers.
        self._made: set[ir.Value] = set()  # These tensors leave an integer kernel as codes.
        wanted = self._wanted(model)
        for node in model.graph:
            if layer := self._layers.get(node):
                self._join(node, _results(node) if layer.kind is Kind.CONV else [])
            elif node in wanted and all(value in self.roots for value in _operands(node)):
                in_region = any(value in self._made for value in _operands(node))
                if in_region and (_is_mover(node) or usable(_results(node)[0])):
                    self._join(node, _results(node))

    def _wanted(self, model: ir.Model) -> set[ir.Node]:
        """The nodes that have integer kernels and lead, through such nodes, to a static layer."""
        values, nodes = set(self.roots), set()
        for node in reversed(model.graph):
            capable = _is_mover(node) or (is_op(node, *_COMPUTERS) and not is_dilated_average(node))
            if capable and not values.isdisjoint(_results(node)):
                nodes.add(node)
                values.update(_operands(node))
        return nodes

    def _join(self, node: ir.Node, results: list[ir.Value]) -> None:
        self._nodes[node] = None
        self._made.update(results)
        for value in results:
            self.roots[value] = self.roots[required(node, 0)] if _is_mover(node) else value

    def rectified_sums(self) -> Iterator[tuple[str, str]]:
        """The names of each operand of an Add that a Relu follows, and of the other operand.

        Where the first is below minus the other's maximum, the Relu gives zero, so its range can
        end there.
        """
        for node in self._nodes:
            bounds = fake_quant.clamp_bounds(sole_reader(node.outputs[0]))
            if is_op(node, "Add") and bounds is not None and bounds[0] == 0:
                for value, other in itertools.permutations(_operands(node)):
                    if sole_reader(value) and self.roots[value] is value:
                        yield name_of(value), name_of(other)

    def unprofitable(self) -> set[ir.Node]:
        """The nodes of regions that gain less than the conversions at their borders cost."""
        regions = DisjointSet(self._nodes)
        gains: defaultdict[ir.Node, float] = defaultdict(float)
        for value in self.roots:
            readers = [node for node in value.consumers() if node in self._nodes]
            leaves = len(readers) < len(value.consumers()) or value.is_graph_output()
            producer = value.producer()
            if producer is not None and value in self._made:
                readers.append(producer if producer in self._nodes else producer.predecessors()[0])
            for node in readers:
                regions.merge(readers[0], node)
            if leaves or value not in self._made:
                elements = cost.elements(value, self._shapes)
                gains[readers[0]] -= 2 * cost.NODE + cost.CONVERSION * elements
        for node, layer in self._layers.items():
            gains[node] += cost.float_time(layer, self._shapes)
            gains[node] -= cost.integer_time(layer, self._shapes)
        losing = (nodes for nodes in regions.subsets() if sum(gains[n] for n in nodes) <= 0)
        return {node for nodes in losing for node in nodes}

    def insert(self, editor: Editor, grid: Callable[[str], ActivationGrid]) -> None:
        """Put quantize and dequantize nodes on the tensors. ``grid`` takes a tensor's name."""
        graph = editor.model.graph
        parameters = {}
        for root in dict.fromkeys(self.roots.values()):
            found = grid(name_of(root))
            scale = editor.constant(graph, np.array(found.scale, np.float32), "scale")
            zero = editor.constant(graph, np.array(found.zero, np.uint8), "zero")
            parameters[root] = scale, zero
        for value, root in self.roots.items():
            codes, restored = fake_quant.quantize_static(editor, value, *parameters[root])
            if value in self._made:  # The producer fuses only if nothing reads its float result.
                editor.replace(value, restored, keep=[codes.producer()])
                continue
            for node, index in list(value.uses()):
                if node in self._nodes:
                    node.replace_input_with(index, restored)
