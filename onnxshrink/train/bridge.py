"""From an ONNX model to a torch module and back, for those who write their own training loop."""

import copy
import os
from collections.abc import Iterable

import onnx

from onnxshrink.graph.meta import MetaKey
from onnxshrink.io.models import load_model, to_proto
from onnxshrink.train.module import GraphModule
from onnxshrink.utils.errors import UsageError

#: The serialised :func:`_outline` of the model that `to_torch` was given.
_OUTLINE = MetaKey[bytes | None]("onnxshrink.outline", None)


def to_torch(model: str | os.PathLike[str] | onnx.ModelProto) -> GraphModule:
    """Make a torch module that computes what the model does, with its weights as parameters.

    The file or message that is passed in never changes.

    Raises:
        ModelError: The model cannot be read, or some of its operators have no torch form.
    """
    module = GraphModule(load_model(model))
    _OUTLINE.set(module.model, _outline(model))
    return module


def from_torch(module: GraphModule) -> onnx.ModelProto:
    """Give back the model that `to_torch` was given, with the module's present weights.

    Raises:
        UsageError: The module did not come from `to_torch`.
        ModelError: A weight is infinite or NaN.
    """
    if not isinstance(module, GraphModule):
        raise UsageError(
            f"from_torch takes the module that to_torch made, not a {type(module).__name__}. "
            "Unwrap it if it is wrapped; export other modules with torch.onnx.export."
        )
    module.write_back()
    trained = to_proto(module.model)
    if (outline := _OUTLINE.get(module.model)) is None:
        return trained
    result: onnx.ModelProto = onnx.ModelProto.FromString(outline)
    _fill_graph(result.graph, trained.graph)
    for function, source in zip(result.functions, trained.functions, strict=True):
        _fill_nodes(function.node, source.node)
    return result


def _outline(model: str | os.PathLike[str] | onnx.ModelProto) -> bytes:
    """The model as its author wrote it, less its initializers.

    Serialising from onnx-ir adds type annotations and drops empty fields. Filling this outline
    with the trained tensors changes nothing else.
    """
    if isinstance(model, onnx.ModelProto):
        outline = copy.deepcopy(model)
    else:
        outline = onnx.load(model, "protobuf", load_external_data=False)
    outline.graph.ClearField("initializer")
    return bytes(outline.SerializeToString())


def _fill_graph(graph: onnx.GraphProto, source: onnx.GraphProto) -> None:
    graph.ClearField("initializer")
    for tensor in source.initializer:
        graph.initializer.add().CopyFrom(tensor)
    _fill_nodes(graph.node, source.node)


def _fill_nodes(nodes: Iterable[onnx.NodeProto], sources: Iterable[onnx.NodeProto]) -> None:
    """Loading sorts the nodes, so they are paired by what they compute."""
    twins = {tuple(filter(None, source.output)): source for source in sources}
    for node in nodes:
        source = twins[tuple(filter(None, node.output))]
        for attribute, new in zip(node.attribute, source.attribute, strict=True):
            if attribute.HasField("g"):
                _fill_graph(attribute.g, new.g)
            elif attribute.HasField("t") or node.op_type == "Constant":
                attribute.CopyFrom(new)
