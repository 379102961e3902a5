"""Converting between protobuf and onnx-ir, including maps and sparse tensors, which it lacks.

A map's type travels as an opaque one, whose name holds it. A sparse tensor is made dense, as
onnxruntime makes it.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from onnxshrink.graph.meta import MetaKey

#: Whether the file of a main graph had sparse tensors. Only then may the result have some.
HAD_SPARSE = MetaKey("sparse", False)
_MAP = "onnxshrink.map"
_SPARSE_CONSTANT_OPSET, _SPARSE_OVERHEAD = 11, 100


def bodies(
    proto: onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto,
) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """Every graph and function in ``proto``, or that is ``proto``."""
    if isinstance(proto, onnx.ModelProto):
        yield from bodies(proto.graph)
        for function in proto.functions:
            yield from bodies(function)
        return
    yield proto
    for node in proto.node:
        for graph in branches(node):
            yield from bodies(graph)


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH]


def _leaf_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    for body in bodies(proto):
        ends = (*body.input, *body.output) if isinstance(body, onnx.GraphProto) else ()
        for value in (*ends, *body.value_info):
            leaf = value.type
            while (kind := leaf.WhichOneof("value")) in ("sequence_type", "optional_type"):
                leaf = getattr(leaf, kind).elem_type
            yield leaf


def deserialize(proto: onnx.ModelProto) -> ir.Model:
    """The model in ``proto``. This changes ``proto``, which the caller must not use again."""
    for leaf in _leaf_types(proto):
        if leaf.HasField("map_type"):
            name = leaf.SerializeToString().hex()
            leaf.opaque_type.domain, leaf.opaque_type.name = _MAP, name
    sparse = sum(map(_densify, bodies(proto)))
    model = ir.serde.deserialize_model(proto)
    HAD_SPARSE.set(model.graph, bool(sparse))
    return model


def serialize(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    keys = list(model.metadata_props)  # onnx-ir sorts them.
    proto.metadata_props.sort(key=lambda entry: keys.index(entry.key))
    for leaf in _leaf_types(proto):
        if leaf.opaque_type.domain == _MAP:
            leaf.ParseFromString(bytes.fromhex(leaf.opaque_type.name))
    return proto


def sparse_attributes(body: onnx.GraphProto | onnx.FunctionProto) -> list[onnx.AttributeProto]:
    constants = (node for node in body.node if node.op_type == "Constant")
    return [a for node in constants for a in node.attribute if a.HasField("sparse_tensor")]


def _densify(body: onnx.GraphProto | onnx.FunctionProto) -> int:
    """Make the sparse tensors of a graph or function dense, and return how many there were."""
    attributes = sparse_attributes(body)
    for attribute in attributes:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    if isinstance(body, onnx.FunctionProto):
        return len(attributes)
    count = len(attributes) + len(body.sparse_initializer)
    body.initializer.extend(map(_dense, body.sparse_initializer))
    del body.sparse_initializer[:]
    return count


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ValueError(f"the sparse tensor {sparse.values.name!r} has external data")
    values = numpy_helper.to_array(sparse.values)
    dense = np.full(tuple(sparse.dims), "" if values.dtype.kind == "O" else 0, values.dtype)
    if values.size:
        places = numpy_helper.to_array(sparse.indices).astype(np.int64)
        target = dense.reshape(-1) if places.ndim == 1 else dense
        target.flat[np.ravel_multi_index(tuple(np.atleast_2d(places.T)), target.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def sparsify(proto: onnx.ModelProto) -> None:
    """Store weights as sparse where that is smaller.

    They become Constant nodes, since ONNX's checker lets no operator read a sparse initializer.
    """
    if not any(not o.domain and o.version >= _SPARSE_CONSTANT_OPSET for o in proto.opset_import):
        return
    for graph in [body for body in bodies(proto) if isinstance(body, onnx.GraphProto)]:
        ends = {value.name for value in (*graph.input, *graph.output)}
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if tensor.name not in ends and (sparse := _sparse(tensor)) is not None:
                node = onnx.helper.make_node("Constant", [], [tensor.name], sparse_value=sparse)
                graph.node.insert(0, node)
                del graph.initializer[index]


def _sparse(tensor: onnx.TensorProto) -> onnx.SparseTensorProto | None:
    dense = numpy_helper.to_array(tensor).reshape(-1)
    if dense.dtype.kind not in "fiu" or dense.dtype.isbuiltin != 1:
        return None
    count = max(int(np.count_nonzero(dense)), 1)
    if count * (dense.itemsize + 8) + _SPARSE_OVERHEAD >= math.prod(tensor.dims) * dense.itemsize:
        return None
    places = np.flatnonzero(dense) if dense.any() else np.zeros(1, np.int64)
    values, indices = numpy_helper.from_array(dense[places]), numpy_helper.from_array(places)
    return onnx.helper.make_sparse_tensor(values, indices, tensor.dims)
