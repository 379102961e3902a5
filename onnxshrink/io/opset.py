"""Raising a model's opset."""

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import constant, is_constant, is_op, name_of, operand
from onnxshrink.graph.meta import copy_meta
from onnxshrink.graph.protos import deserialize, serialize
from onnxshrink.io.defaults import defaults_hidden, listed
from onnxshrink.utils.arrays import Shapes

_SHAPE_SIZED = 64  # The converter reads constants up to this size: axes, scales, shapes.
_WITHOUT_QUANTIZE = 28  # onnxruntime loads this opset, but not its Quantize and DequantizeLinear.
_FIRST_RESIZE = 10


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", 0)


def has_opset(model: ir.Model, version: int) -> bool:
    return version <= opset(model) != _WITHOUT_QUANTIZE


def _annotated(model: ir.Model) -> Iterator[tuple[tuple[str, str], ir.Value | ir.Node]]:
    """Each initializer and node, with a key that a conversion keeps."""
    for graph in model.graphs():
        yield from ((("", name), value) for name, value in graph.initializers.items())
        yield from (((node.op_type, name_of(node)), node) for node in graph)


def raise_opset(model: ir.Model, version: int, shapes: Shapes) -> bool:
    """Convert the model in place to at least this opset. False if ONNX's converter cannot.

    The converter may change results, so passes go through ``require_opset``, which checks them.
    """
    if has_opset(model, version):
        return True
    if opset(model) == _WITHOUT_QUANTIZE:
        version = _WITHOUT_QUANTIZE - 1
    # The converter copies the whole model several times, so it gets the graph without weights.
    hollow = model.clone()
    for node in hollow.graph:
        # Where it does not know the rank, the converter wraps a Softmax in reshapes.
        if is_op(node, "Softmax", "LogSoftmax") and opset(model) < 13 <= version:
            rank = len(shapes.get(name_of(node.outputs[0]), ()))
            if node.attributes.get_int("axis", 1) == rank - 1:
                node.attributes["axis"] = ir.AttrInt64("axis", -1)
    weights = set()
    for name, value in hollow.graph.initializers.items():
        if is_constant(value) and (tensor := value.const_value) and tensor.size > _SHAPE_SIZED:
            weights.add(name)  # As a default, it is hidden from the converter.
            value.shape, value.type = ir.Shape(tensor.shape.numpy()), ir.TensorType(tensor.dtype)
            hollow.graph.inputs.append(value)
    try:
        with defaults_hidden(hollow):
            proto = onnx.version_converter.convert_version(serialize(hollow), version)
    except RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError:
        return False
    graph = deserialize(proto).graph
    stored = {name_of(value): value for value in listed(hollow)}
    for value in [value for value in graph.inputs if value.name in stored]:
        if value.name in weights:
            graph.inputs.remove(value)
        value.const_value = stored[name_of(value)].const_value
        graph.register_initializer(value)
    if opset(model) == _FIRST_RESIZE:
        _keep_rounding(graph)
    copy_meta(model.graph, graph)
    graph.metadata_props.update(model.graph.metadata_props)
    originals = dict(_annotated(model))
    model.graph = graph
    for key, item in _annotated(model):  # The conversion has lost their grids, kernels and names.
        copy_meta(originals.get(key, item), item)
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", version)])
    model.ir_version = max(model.ir_version, needed)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.NameFixPass()(model)
    return True


def _keep_rounding(graph: ir.Graph) -> None:
    """At opset 10, onnxruntime rounds a nearest neighbour's place up along an axis that shrinks.

    The converter asks for rounding down, which is right along an axis that grows.
    """
    for node in graph.all_nodes():
        scales = constant(operand(node, 2)) if is_op(node, "Resize") else None
        if scales is not None and "nearest_mode" in node.attributes and (scales <= 1).all():
            node.attributes["nearest_mode"] = ir.AttrString("nearest_mode", "ceil")
