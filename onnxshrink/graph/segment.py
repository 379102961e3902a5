"""Cutting a runnable part out of a model."""

from collections.abc import Container, Iterable, Sequence

import onnx_ir as ir

from onnxshrink.graph.edit import name_of


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    """The branches or the body of a control-flow node."""
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, then the values that its subgraphs take from outside themselves."""
    found = [value for value in node.inputs if value is not None]
    for graph in subgraphs(node):
        own = {*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)}
        used = [*(value for inner in graph for value in reads(inner)), *graph.outputs]
        found += [value for value in used if value not in own]
    return list(dict.fromkeys(found))


def ancestors(wanted: Iterable[ir.Value], known: Container[str] = ()) -> list[ir.Node]:
    """The nodes that compute ``wanted`` from the ``known`` names, in an order that runs."""
    order: list[ir.Node] = []
    seen: set[ir.Node] = set()
    stack: list[ir.Value | ir.Node] = [*reversed(list(wanted))]
    while stack:
        item = stack.pop()
        if isinstance(item, ir.Node):
            order.append(item)
        elif (node := item.producer()) and node not in seen and name_of(item) not in known:
            seen.add(node)
            stack += [node, *reversed(reads(node))]
    return order


def segment(
    model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], fed: Container[str] = ()
) -> ir.Model:
    """A model of ``nodes`` alone. What they read from other nodes becomes its inputs.

    An input with a default stays an input if its name is among the ``fed``, and else is constant.
    """
    inside = set(nodes)
    outer = dict.fromkeys(v for node in nodes for v in reads(node) if v.producer() not in inside)
    stored = dict.fromkeys(v for v in outer if v.is_initializer() and name_of(v) not in fed)
    view = ir.GraphView(
        [value for value in outer if value not in stored],
        outputs,
        nodes=nodes,
        initializers=list(stored),
        opset_imports=model.opset_imports,
        name="segment",
    )
    functions = list(model.functions.values())
    return ir.Model(view.clone(), ir_version=model.ir_version, functions=functions)
