"""What a model may declare. A small file past these limits could take all time or memory."""

import math
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir
from onnx import numpy_helper

from onnxshrink.graph.protos import bodies, branches, sparse_attributes
from onnxshrink.utils.errors import ModelError

#: The most levels of subgraphs and function calls inside each other.
MAX_DEPTH = 24
#: The most nodes, with each call of a function counted as its body.
MAX_NODES = 1_000_000
#: The most elements of a tensor that the file does not store in full.
MAX_ELEMENTS = 2**31
#: The most elements of all sparse tensors together, since they are made dense.
MAX_SPARSE_ELEMENTS = 2**28

_SHAPE_SLOTS = {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}
_MAX_RANK = 64


def check_limits(proto: onnx.ModelProto, label: str) -> None:
    _check_nesting(proto, label)
    sparse = 0
    for body in bodies(proto):
        stored = {
            node.output[0]: attribute.t
            for node in body.node
            for attribute in node.attribute
            if attribute.HasField("t") and node.output
        }
        scattered = [attribute.sparse_tensor for attribute in sparse_attributes(body)]
        if isinstance(body, onnx.GraphProto):
            stored |= {tensor.name: tensor for tensor in body.initializer}
            scattered += body.sparse_initializer
            for value in (*body.input, *body.output, *body.value_info):
                if value.name not in stored:
                    sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
                    _check_declared(value.name, sizes, label)
        for tensor in (*stored.values(), *(t for s in scattered for t in (s.values, s.indices))):
            check_stored(tensor, label)
        for node in body.node:
            slot = _SHAPE_SLOTS.get(node.op_type, len(node.input))
            for shape in (stored[name] for name in node.input[slot:][:1] if name in stored):
                plain = shape.data_type == onnx.TensorProto.INT64 and not shape.data_location
                if plain and math.prod(shape.dims) <= _MAX_RANK:
                    sizes = numpy_helper.to_array(shape).reshape(-1).tolist()
                    _check_declared(" ".join(node.output), sizes, label)
        sparse += sum(abs(math.prod(tensor.dims)) for tensor in scattered)
    if sparse > MAX_SPARSE_ELEMENTS:
        raise ModelError(
            f"The sparse tensors of {label} have {sparse:,} elements, and the limit is "
            f"{MAX_SPARSE_ELEMENTS:,}. Export it with dense tensors and external data."
        )


def _check_declared(name: str, sizes: Sequence[int], label: str) -> None:
    if math.prod(max(size, 1) for size in sizes) > MAX_ELEMENTS:
        raise ModelError(
            f"{label} declares {name!r} with the shape {list(sizes)}, and the limit is "
            f"{MAX_ELEMENTS:,} elements. Export it with smaller or dynamic dimensions."
        )


def check_stored(tensor: onnx.TensorProto, label: str, raw: bytes | None = None) -> None:
    """A tensor must hold what its shape declares. External data is checked as it is read.

    ``raw`` is its raw data, if that was read apart.
    """
    count = math.prod(tensor.dims)
    if min(tensor.dims, default=0) < 0 or tensor.data_type not in list(ir.DataType):
        whole = False
    elif tensor.data_type == onnx.TensorProto.UNDEFINED:
        whole = not tensor.ByteSize()  # The absent indices of an empty sparse tensor.
    elif tensor.data_type == onnx.TensorProto.STRING:
        whole = len(tensor.string_data) == count and not (tensor.data_location or raw)
    elif tensor.data_location == onnx.TensorProto.EXTERNAL:
        whole = True
    elif tensor.HasField("raw_data"):
        bits = count * ir.DataType(tensor.data_type).bitwidth
        whole = len(raw or tensor.raw_data) == -(-bits // 8)
    else:
        dtype = ir.DataType(tensor.data_type)
        entries = len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype)))
        wanted = -(-count // max(8 // dtype.bitwidth, 1))
        whole = entries == wanted * (2 if dtype.numpy().kind == "c" else 1)
    if not whole:
        raise ModelError(
            f"{label} declares the tensor {tensor.name!r} with the shape {list(tensor.dims)}, "
            "which is not what it stores. Export or download it again."
        )


def too_deep(label: str) -> ModelError:
    return ModelError(
        f"{label} nests subgraphs or function calls more than {MAX_DEPTH} levels deep, which is "
        "the limit. Export it with flatter control flow."
    )


def _check_nesting(proto: onnx.ModelProto, label: str) -> None:
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
    known: dict[tuple[tuple[str, str, str], int], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:  # This also stops a function that calls itself.
            raise too_deep(label)
        total = 0
        for node in nodes:
            total += 1 + sum(count(graph.node, depth + 1) for graph in branches(node))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in known:
                    known[key, depth] = count(functions[key].node, depth + 1)
                total += known[key, depth]
        return total

    if (total := count(proto.graph.node, 0)) > MAX_NODES:
        raise ModelError(
            f"{label} has {total:,} nodes once its functions are written out, and the limit is "
            f"{MAX_NODES:,}. Export it with loops in place of repeated steps."
        )
