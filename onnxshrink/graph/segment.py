"""Cutting a runnable part out of a model."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxshrink.graph.edit import name_of


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The values of its own graph that a node needs, those that its subgraphs capture included."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph().all_nodes():
                yield from (v for v in inner.inputs if v is not None and v.graph is node.graph)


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
            stack += [node, *reversed(list(reads(node)))]
    return order


def segment(model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]) -> ir.Model:
    """A model of ``nodes`` alone. What they read from other nodes becomes its inputs."""
    inside = set(nodes)
    outer = dict.fromkeys(v for node in nodes for v in reads(node) if v.producer() not in inside)
    view = ir.GraphView(
        [value for value in outer if not value.is_initializer()],
        outputs,
        nodes=nodes,
        initializers=[value for value in outer if value.is_initializer()],
        opset_imports=model.opset_imports,
        name="segment",
    )
    return ir.Model(view.clone(), ir_version=model.ir_version)
