"""Reading constants from a graph and changing it safely."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.meta import copy_meta
from onnxshrink.graph.paging import page_out
from onnxshrink.utils.arrays import Array

CONTRIB = "com.microsoft"


def name_of(item: ir.Value | ir.Node) -> str:
    """The name of a value or node. After ``clean`` each has one."""
    return item.name or ""


def describe(node: ir.Node) -> str:
    return f"{node.op_type} {name_of(node)!r}"


def ints(*numbers: int) -> Array:
    """A shape, axes or bounds, as operators take them."""
    return np.array(numbers, np.int64)


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    """Whether ``node`` is one of these standard operators."""
    return node is not None and node.domain == "" and node.op_type in op_types


def in_main_graph(node: ir.Node, model: ir.Model) -> bool:
    """False inside an If, Loop or Scan, where no tensor can be observed or calibrated."""
    return node.graph is model.graph


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An optional input of a node."""
    return node.inputs[index] if index < len(node.inputs) else None


def required(node: ir.Node, index: int) -> ir.Value:
    """An input that the operator's schema demands."""
    value = node.inputs[index]
    assert value is not None
    return value


def is_constant(value: ir.Value | None) -> bool:
    """Whether ``value`` is an initializer that the caller cannot override."""
    return value is not None and value.is_initializer() and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    """The content of a constant, or None for any other value. Do not write to it."""
    if value is None or value.const_value is None or not is_constant(value):
        return None
    return value.const_value.numpy()


def content(value: ir.Value) -> Array:
    """The content of a value that is known to be an initializer."""
    assert value.const_value is not None
    return value.const_value.numpy()


def sole_reader(value: ir.Value) -> ir.Node | None:
    """The one node, in the same graph, that reads ``value``, unless anything else needs it."""
    uses = value.uses()
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = next(iter(uses)).node
    return node if node.graph is value.graph else None


def producer_before(value: ir.Value, *skipped: str) -> ir.Node | None:
    """The node that makes ``value``, looking back through the first input of these operators."""
    while (node := value.producer()) is not None and is_op(node, *skipped):
        value = required(node, 0)
    return node


def other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    """The operand of a binary node that is not ``value``."""
    return required(node, 1 if node.inputs[0] is value else 0)


def assign(value: ir.Value, array: Array) -> None:
    """Give an initializer new content, for all of its readers."""
    value.const_value = ir.tensor(np.asarray(array, order="C"), name=value.name)
    value.shape, value.type = ir.Shape(array.shape), ir.TensorType(value.const_value.dtype)
    page_out(value)


def remove_unused(model: ir.Model) -> None:
    """Drop dead nodes, and the initializers that nothing reads, in every graph."""
    common.RemoveUnusedNodesPass()(model)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


class Editor:
    """Adds nodes and constants to a model under names that are not yet taken.

    New nodes go in where the caller says, so a sorted graph stays sorted.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self._taken: set[str | None] = set()
        self._counts: dict[str, int] = {}
        for graph in model.graphs():
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update((node.name,), (value.name for value in node.outputs))

    def fresh(self, hint: str) -> str:
        """``hint``, numbered if that name is taken."""
        name = hint
        while name in self._taken:
            self._counts[hint] = self._counts.get(hint, 0) + 1
            name = f"{hint}_{self._counts[hint]}"
        self._taken.add(name)
        return name

    def constant(self, graph: ir.Graph | None, array: Array, hint: str) -> ir.Value:
        """A new initializer of ``graph``."""
        assert graph is not None
        value = ir.Value(name=self.fresh(hint))
        assign(value, array)
        graph.register_initializer(value)
        page_out(value)
        return value

    def node(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | Array | None],
        *,
        name: str = "",
        domain: str = "",
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Insert a node ahead of ``before``. Arrays among the inputs become initializers."""
        values = [
            self.constant(before.graph, item, "c") if isinstance(item, np.ndarray) else item
            for item in inputs
        ]
        name = name or self.fresh(op_type)
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.fresh("t")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        before.prepend(node)
        return node

    def op(
        self, before: ir.Node, op_type: str, *inputs: ir.Value | Array | None, **attributes: Any
    ) -> ir.Value:
        """As :meth:`node`, for the usual operator with one output, which is returned."""
        return self.node(before, op_type, inputs, **attributes).outputs[0]

    def copy(self, before: ir.Node, node: ir.Node, inputs: Sequence[ir.Value | None]) -> ir.Node:
        """Insert a twin of ``node`` that reads other inputs."""
        name, count = self.fresh(name_of(node)), len(node.outputs)
        twin = self.node(before, node.op_type, inputs, name=name, domain=node.domain, outputs=count)
        twin.attributes.update(node.attributes)
        copy_meta(node, twin)
        return twin

    def op_after(
        self,
        after: ir.Node | None,
        op_type: str,
        *inputs: ir.Value | Array | None,
        **attributes: Any,
    ) -> ir.Value:
        """As :meth:`op`, placed right behind ``after`` or, for None, first in the main graph."""
        node = self.node(after or self.model.graph[0], op_type, inputs, **attributes)
        if after is not None and after.graph is not None:
            after.graph.remove(node)
            after.append(node)
        return node.outputs[0]

    def replace(self, old: ir.Value, new: ir.Value, keep: Iterable[ir.Node | None] = ()) -> None:
        """Let ``new`` take over the readers, name and shape of ``old``, which is no input.

        The nodes in ``keep``, and the producer of ``new``, go on reading ``old``.
        """
        kept = {new.producer(), *keep}
        for node, index in list(old.uses()):
            if node not in kept:
                node.replace_input_with(index, new)
        if old.is_graph_output() and old.graph is not None:
            for index, output in enumerate(old.graph.outputs):
                if output is old:
                    old.graph.outputs[index] = new
        if old.is_initializer() and old.graph is not None:
            old.graph.initializers.pop(name_of(old))
        old.name, new.name = new.name, old.name
        new.type, new.shape = old.type, None if old.shape is None else old.shape.copy()

    def set_constant(self, node: ir.Node, index: int, array: Array) -> None:
        """Give one input of one node new content. A constant that others read is left to them."""
        value = operand(node, index)
        if value is not None and is_constant(value):
            if len(value.uses()) == 1 and not value.is_graph_output():
                assign(value, array)
                return
        elif index >= len(node.inputs):
            node.resize_inputs(index + 1)
        hint = "c" if value is None else name_of(value)
        node.replace_input_with(index, self.constant(node.graph, array, hint))

    def remove(self, *nodes: ir.Node | None) -> None:
        """Take nodes that nothing else reads out of the graph, readers first."""
        for node in nodes:
            if node is not None and node.graph is not None:
                node.graph.remove(node, safe=True)
