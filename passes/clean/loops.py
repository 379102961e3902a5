"""Hoisting the weights that a Loop or Scan carries along unchanged, as TensorFlow's loops do.

The body then reads them from outside, which shows its products to be layers, and lets
onnxruntime pack them once.
"""

import onnx_ir as ir

from onnxshrink.graph.edit import is_constant, is_op, required
from onnxshrink.graph.operators import made_by
from onnxshrink.io.opset import opset


def hoist_invariants(model: ir.Model) -> None:
    """Outer loops come first, so that a weight reaches the innermost."""
    for node in list(model.graph.all_nodes()):
        if is_op(node, "Loop"):
            _hoist(node, len(node.inputs) - 2, 2, 1)
        elif is_op(node, "Scan") and opset(model) > 8:
            _hoist(node, len(node.inputs) - node.attributes.get_int("num_scan_inputs", 0), 0, 0)


def _hoist(loop: ir.Node, states: int, first_input: int, first_output: int) -> None:
    """Hoist a loop's constant states. The states start at these inputs and outputs of the body."""
    body = loop.attributes["body"].as_graph()
    for state in reversed(range(states)):
        place = first_input + state
        outer, inner, final = loop.inputs[place], body.inputs[place], loop.outputs[state]
        returned = [index for index, value in enumerate(body.outputs) if _source(value) is inner]
        if outer is None or not is_constant(outer) or returned != [first_output + state]:
            continue
        if final.is_graph_output() or len(loop.outputs) == 1:
            continue
        body.outputs.pop(first_output + state)
        body.inputs.pop(place)
        inner.replace_all_uses_with(outer)
        final.replace_all_uses_with(outer)
        loop = _without(loop, place, state)


def _source(value: ir.Value) -> ir.Value:
    return _source(required(node, 0)) if (node := made_by(value, "Identity")) else value


def _without(loop: ir.Node, place: int, state: int) -> ir.Node:
    """Replace the node with one that lacks an input and an output."""
    inputs, kept = list(loop.inputs), list(loop.outputs)
    del inputs[place], kept[state]
    attributes = list(loop.attributes.values())
    new = ir.Node("", loop.op_type, inputs, attributes, num_outputs=len(kept), name=loop.name)
    assert loop.graph is not None
    ir.convenience.replace_nodes_and_values(loop.graph, loop, [loop], [new], kept, new.outputs)
    return new
