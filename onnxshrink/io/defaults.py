"""Initializers that are also inputs: defaults that callers may override, or just weights.

Before IR version 4, every initializer had to be listed as an input, and none can be overridden.
From then on a listed one is a default, but some exporters still list all of their weights.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager

import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, is_constant, is_op, name_of, operand
from onnxshrink.graph.expressions import SMALL
from onnxshrink.layers.layer import weight_slots

#: From this IR version on, an initializer need not be an input.
OVERRIDABLE_IR = 4


def listed(model: ir.Model) -> list[ir.Value]:
    """The inputs that have an initializer."""
    return [value for value in model.graph.inputs if value.is_initializer()]


def listed_weights(model: ir.Model, fed: Container[str] = ()) -> list[ir.Value]:
    """The listed initializers that are no defaults. The data feeds those named in ``fed``.

    An exporter has listed its weights if a layer's weight is among the unfed ones, and they are
    most of the larger initializers, both in number and in bytes.
    """
    if model.ir_version < OVERRIDABLE_IR:
        return listed(model)
    unfed = [value for value in listed(model) if name_of(value) not in fed]
    sizes = {
        value: value.const_value.nbytes
        for name, value in model.graph.initializers.items()
        if name not in fed and value.const_value is not None and value.const_value.nbytes > SMALL
    }
    large = [value for value in unfed if value in sizes]
    in_bytes = 2 * sum(sizes[value] for value in large) > sum(sizes.values())

    most = in_bytes and 2 * len(large) > len(sizes)
    return unfed if most and _holds_a_weight(model, unfed) else []


def _holds_a_weight(model: ir.Model, candidates: list[ir.Value]) -> bool:
    """Whether any of these, as it is or through nodes that see no data, is a layer's weight."""
    fixed, derived = set(candidates), set(candidates)
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        if all(value in fixed or is_constant(value) for value in inputs) and not is_op(node, "If"):
            fixed.update(node.outputs)
            if derived.intersection(inputs):
                derived.update(node.outputs)
        elif node.domain == CONTRIB or node.op_identifier() in model.functions:
            if derived.intersection(inputs):  # Any input of these may be a weight.
                return True
        elif any(operand(node, slot) in derived for slot in weight_slots(node)):
            return True
    return False


@contextmanager
def defaults_hidden(model: ir.Model) -> Iterator[None]:
    """Let defaults look like plain inputs to libraries, which would take them for constants."""
    graph, defaults = model.graph, {value: value.const_value for value in listed(model)}
    for value in defaults:
        graph.initializers.pop(name_of(value))
        value.const_value = None
    try:
        yield
    finally:
        for value, tensor in defaults.items():
            value.const_value = tensor
            graph.register_initializer(value)
