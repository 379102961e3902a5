"""Handing a big model to onnxruntime, so that loading it takes room for one copy.

From a file, onnxruntime maps each weight and lets it go once it is packed. From memory it would
copy them all first. And when it folds constants it keeps every intermediate tensor to the end,
which for decoded weights is two more copies. So those are computed here, one at a time.
"""

import ctypes
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.graph import paging
from onnxshrink.graph.edit import content, is_constant, is_op, name_of, remove_unused, required
from onnxshrink.graph.expressions import computing, constant_expressions
from onnxshrink.graph.protos import serialize
from onnxshrink.graph.tensors import replace_tensors
from onnxshrink.io.external import Writer
from onnxshrink.layers import slices
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.files import no_scratch_space

type Evaluate = Callable[[ir.Model], dict[str, Any] | None]

_MOST_FOLDED = 1 << 30  # onnxruntime computes a larger tensor in every run.


@contextmanager
def on_disk(model: ir.Model, evaluate: Evaluate | None) -> Iterator[Path]:
    """A scratch file of the model. With ``evaluate``, weights are decoded as a load would."""
    model = model.clone()
    if model.graph.inputs:  # Writing reads each weight, beside what the last session has left.
        _return_free_memory()
    with ExitStack() as stack:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="onnxshrink-", ignore_cleanup_errors=True)
            path = Path(stack.enter_context(scratch), "model.onnx")
            with path.with_name("data").open("wb") as stream:
                writer = Writer(stream, "data")
                _transpose_weights(model, writer)
                if evaluate is not None:
                    _fold(model, evaluate, writer)
                replace_tensors(model, writer.add)
            _put_largest_first(model.graph)
            path.write_bytes(serialize(model).SerializeToString())
        except OSError as error:
            raise no_scratch_space(error.strerror) from error
        _return_free_memory()
        yield path


def _transpose_weights(model: ir.Model, writer: Writer) -> None:
    """Transpose large weights now. A run would hold a tied table twice, once transposed."""
    turning = [n for n in model.graph if is_op(n, "Transpose") and _entries(n) > slices.ENTRIES]
    for node in turning:
        weight, order = content(required(node, 0)), node.attributes.get_ints("perm", (1, 0))
        plain = weight.ndim == 2 and weight.dtype.kind == "f" and tuple(order) == (1, 0)
        if plain and not node.outputs[0].is_graph_output():
            _store(model, node.outputs[0], weight.T, writer)
            model.graph.remove(node, safe=True)
    if turning:
        remove_unused(model)


def _put_largest_first(graph: ir.Graph) -> None:
    """Have the largest weight packed first: onnxruntime holds each twice while packing it."""
    largest = max((n for n in graph if is_op(n, "MatMul", "Gemm")), key=_entries, default=None)
    if largest is not None and largest is not graph[0]:
        graph.remove(largest)
        graph[0].prepend(largest)


def _entries(node: ir.Node) -> int:
    """The number of entries in the largest constant that the node reads."""
    tensors = (value.const_value for value in node.inputs if value and is_constant(value))
    return max((tensor.size for tensor in tensors if tensor), default=0)


def _store(model: ir.Model, value: ir.Value, array: Array, writer: Writer) -> None:
    """Give the readers of a computed value its content, from the data file."""
    stored = ir.Value(name=name_of(value), const_value=writer.add(ir.tensor(array)))
    value.replace_all_uses_with(stored)
    model.graph.register_initializer(stored)


def _fold(model: ir.Model, evaluate: Evaluate, writer: Writer) -> None:
    for nodes, results in constant_expressions(model):
        stored = (v.const_value for node in nodes for v in node.inputs if v and v.const_value)
        large = any(tensor.nbytes >= paging.LARGE for tensor in stored)
        if not large or any(value.is_graph_output() for value in results):
            continue
        arrays: dict[str, Any] = {name_of(v): _decoded(model, v, evaluate) for v in results}
        if any(array is None for array in arrays.values()):
            arrays = evaluate(computing(model, results)) or {}
        if arrays and all(_foldable(array) for array in arrays.values()):
            for value in results:
                _store(model, value, arrays.pop(name_of(value)), writer)
            model.graph.remove(nodes, safe=True)
    remove_unused(model)


def _decoded(model: ir.Model, value: ir.Value, evaluate: Evaluate) -> Array | None:
    """Evaluate a chain of Cast, Sub, Mul and Transpose on codes; None for any other value.

    This works in place, where onnxruntime would hold the float weight twice.
    """

    def array(source: ir.Value) -> Any:
        if source.producer() is None:
            return content(source)
        return (evaluate(computing(model, [source])) or {}).get(name_of(source))

    if (node := value.producer()) is None:
        return None
    if is_op(node, "Cast") and node.attributes.get_int("to") == ir.DataType.FLOAT:
        codes = array(required(node, 0))
        return codes.astype(np.float32) if _foldable(codes) and codes.dtype.kind in "iu" else None
    if not is_op(node, "Sub", "Mul", "Transpose"):
        return None
    if (weight := _decoded(model, required(node, 0), evaluate)) is None:
        return None
    if is_op(node, "Transpose"):
        return weight.transpose(node.attributes.get_ints("perm"))
    other = array(required(node, 1))
    if not _foldable(other) or np.broadcast_shapes(weight.shape, other.shape) != weight.shape:
        return None
    (np.subtract if is_op(node, "Sub") else np.multiply)(weight, other, out=weight)
    return weight


def _foldable(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.nbytes <= _MOST_FOLDED


def _return_free_memory() -> None:
    """Hand freed memory back to the system. glibc would keep it while the next session loads."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
