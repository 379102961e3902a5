"""All tensors that a model stores: initializers and attributes, in subgraphs and functions too."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import onnx_ir as ir


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the bodies of functions, and the subgraphs of both."""
    yield from model.graphs()
    for function in model.functions.values():
        yield from (function.graph, *function.subgraphs())


def _attributes(graph: ir.Graph) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for node in graph:
        for attribute in list(node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield node, attribute


def tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in all_graphs(model):
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        yield from (attribute.as_tensor() for _, attribute in _attributes(graph))


def replace_tensors(
    model: ir.Model, change: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.const_value)
        for node, attribute in _attributes(graph):
            if (tensor := change(attribute.as_tensor())) is not attribute.as_tensor():
                node.attributes[attribute.name] = ir.AttrTensor(attribute.name, tensor)


@contextmanager
def tensors_restored(model: ir.Model) -> Iterator[None]:
    """Put the model's tensors back after the block. A clone would gain names, and so grow."""
    kept = iter(list(tensors(model)))
    try:
        yield
    finally:
        replace_tensors(model, lambda _: next(kept))


def is_large(tensor: ir.TensorProtocol, size: int) -> bool:
    """Whether the tensor has at least ``size`` bytes, and can be stored as raw data."""
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= size


def elsewhere(tensor: ir.TensorProtocol, location: str, offset: int = 0) -> ir.ExternalTensor:
    """A reference to the tensor's content in an external data file."""
    shape, name = ir.Shape(tensor.shape.numpy()), tensor.name or ""
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name)
