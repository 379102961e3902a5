"""Handing a big model to onnxruntime, so that loading it takes room for one copy.

From a file, onnxruntime maps each weight and lets it go once it is packed. From memory it would
copy them all first. And when it folds constants it keeps every intermediate tensor to the end,
which for decoded weights is two more copies. So those are computed here, one at a time.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxshrink.files import no_scratch_space
from onnxshrink.graph import paging
from onnxshrink.graph.edit import name_of, remove_unused
from onnxshrink.graph.expressions import computing, constant_expressions
from onnxshrink.graph.external import Writer
from onnxshrink.graph.protos import serialize
from onnxshrink.graph.tensors import replace_tensors

Evaluate: TypeAlias = Callable[[ir.Model], dict[str, Any] | None]

_MOST_FOLDED = 1 << 30  # onnxruntime computes a larger tensor in every run.


@contextmanager
def on_disk(model: ir.Model, evaluate: Evaluate | None) -> Iterator[Path]:
    """A scratch file of the model. With ``evaluate``, weights are decoded as a load would."""
    model = model.clone()
    with ExitStack() as stack:
        try:
            scratch = tempfile.TemporaryDirectory(prefix="onnxshrink-", ignore_cleanup_errors=True)
            path = Path(stack.enter_context(scratch), "model.onnx")
            with path.with_name("data").open("wb") as stream:
                writer = Writer(stream, "data")
                if evaluate is not None:
                    _fold(model, evaluate, writer)
                replace_tensors(model, writer.add)
            path.write_bytes(serialize(model).SerializeToString())
        except OSError as error:
            raise no_scratch_space(error.strerror) from error
        _return_free_memory()
        yield path


def _fold(model: ir.Model, evaluate: Evaluate, writer: Writer) -> None:
    for nodes, results in constant_expressions(model):
        stored = (v.const_value for node in nodes for v in node.inputs if v and v.const_value)
        large = any(tensor.nbytes >= paging.LARGE for tensor in stored)
        if not large or any(value.is_graph_output() for value in results):
            continue
        arrays = evaluate(computing(model, results))
        if arrays and all(_foldable(array) for array in arrays.values()):
            for value in results:
                name = name_of(value)
                folded = ir.Value(name=name, const_value=writer.add(ir.tensor(arrays.pop(name))))
                value.replace_all_uses_with(folded)
                model.graph.register_initializer(folded)
            model.graph.remove(nodes, safe=True)
    remove_unused(model)


def _foldable(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.nbytes <= _MOST_FOLDED


def _return_free_memory() -> None:
    """glibc keeps what the last session has freed, beside the pages that the next one maps."""
    gc.collect()
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
