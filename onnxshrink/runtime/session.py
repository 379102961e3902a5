"""Running a model in onnxruntime."""

import os
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnxshrink.graph.protos import deserialize
from onnxshrink.graph.randomness import seeded
from onnxshrink.io.models import is_big, tensor_bytes, without_weights
from onnxshrink.layers.cost import INTEGER_KERNELS
from onnxshrink.runtime.big import on_disk
from onnxshrink.utils.arrays import Array, Feed
from onnxshrink.utils.errors import ModelError, UsageError
from onnxshrink.utils.files import no_scratch_space

VERSION: str = ort.__version__
#: The environment variable that lists libraries of custom operators.
CUSTOM_OPS = "ONNXSHRINK_CUSTOM_OPS"


class RunError(RuntimeError):
    """onnxruntime refused a model or a feed. Its own errors share no base class."""


class Session:
    """A loaded model.

    ``threads=0`` uses all cores, or ``OMP_NUM_THREADS`` as NumPy and torch do. With ``simulate``,
    QDQ pairs are not fused but computed as written, which a model that is not yet lowered
    needs. With ``as_written`` nothing at all is optimised, which loads fastest. ``dump`` receives
    the graph that really runs, and the folder ``trace`` the profiler's events. Random
    operators draw the same numbers in each session.
    """

    def __init__(
        self,
        model: ir.Model,
        threads: int = 0,
        *,
        simulate: bool = False,
        as_written: bool = False,
        dump: Path | None = None,
        trace: Path | None = None,
    ) -> None:
        options = ort.SessionOptions()
        most = os.environ.get("OMP_NUM_THREADS", "")
        options.intra_op_num_threads = threads or (int(most) if most.isdecimal() else 0)
        options.log_severity_level = 4
        if not threads:  # Idle workers would spin while NumPy needs the cores.
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if simulate:
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if as_written:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if as_written or (dump and not trace):  # Packing weights only pays where speed counts.
            options.add_session_config_entry("session.disable_prepacking", "1")
        if trace is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(trace / "trace")
        if dump is not None:
            options.optimized_model_filepath = str(dump)
            for key, value in (("file_name", "weights"), ("min_size_in_bytes", "1024")):
                key = f"session.optimized_model_external_initializers_{key}"
                options.add_session_config_entry(key, value)
        _register_libraries(options)
        model = seeded(model)
        with ExitStack() as stack:
            source: bytes | Path
            if is_big(model):
                # An arena would keep, rounded up, what a run needs to turn or decode a weight.
                options.enable_cpu_mem_arena = not as_written
                source = stack.enter_context(on_disk(model, None if as_written else evaluate))
            else:
                # Handing weights over is several times quicker than serialising them.
                proto, arrays = without_weights(model)
                source = proto.SerializeToString()
                self._weights = list(map(ort.OrtValue.ortvalue_from_numpy, arrays.values()))
                if arrays:
                    options.add_external_initializers(list(arrays), self._weights)
            try:
                self.native = ort.InferenceSession(
                    source, options, providers=["CPUExecutionProvider"], enable_fallback=False
                )
            except Exception as error:
                raise _explained(error, dump) from error
        self._outputs = [output.name for output in self.native.get_outputs()]

    def run(self, feed: Feed) -> dict[str, Any]:
        """The outputs by name."""
        try:
            return dict(zip(self._outputs, self.native.run(self._outputs, feed), strict=True))
        except Exception as error:
            raise RunError(str(error)) from error


def as_array(output: Any) -> Array:
    """An output as one array. A sequence is flattened; ZipMap's has a column per sorted key."""
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if not output:
        return np.zeros(0)
    items = [as_array(item) for item in output]
    if isinstance(output[0], dict) and len({item.shape for item in items}) == 1:
        return np.stack(items)
    return np.concatenate([item.ravel() for item in items])


def load_given(model: ir.Model, label: str = "the model", *, as_written: bool = True) -> Session:
    """A session of a model that the user has brought, and whose faults are theirs."""
    try:
        return Session(model, as_written=as_written)
    except RunError as error:
        remedy = "" if CUSTOM_OPS in str(error) else " Export it again."
        raise ModelError(f"onnxruntime cannot load {label}: {error}{remedy}") from error


def evaluate(model: ir.Model) -> dict[str, Any] | None:
    """The outputs of a model without inputs, or None if onnxruntime cannot give them."""
    try:
        return Session(model, as_written=True).run({})
    except RunError:
        return None


def _register_libraries(options: ort.SessionOptions) -> None:
    for library in filter(None, os.environ.get(CUSTOM_OPS, "").split(os.pathsep)):
        try:
            options.register_custom_ops_library(os.path.abspath(library))
        except Exception as error:
            raise UsageError(
                f"Cannot load {library}, which {CUSTOM_OPS} names: {error}. Give the path of a "
                "library of custom operators for onnxruntime."
            ) from error


def _explained(error: Exception, dump: Path | None) -> Exception:
    """The error to raise for a failed load, whose cause only onnxruntime's message tells."""
    message = str(error)
    if isinstance(error, MemoryError) or "bad_alloc" in message:
        return MemoryError(message)
    if "is not a registered function/op" in message:
        message += f". For a custom operator, set {CUSTOM_OPS} to the path of its library."
    unwritten = re.search("Failed writing|serialization failed|Failed to write", message)
    if dump is not None and unwritten:
        return no_scratch_space("onnxruntime could not finish a file")
    return RunError(message)


@dataclass(frozen=True)
class Loaded:
    """What onnxruntime has made of a model by its own rewrites and constant folding."""

    kernels: Counter[str]  #: The operators that really run.
    weight_bytes: int  #: The tensors that stay in memory. Decoded weights count as decoded.

    @classmethod
    def of(cls, optimized: ir.Model) -> Loaded:
        operators = Counter(node.op_type for node in optimized.graph.all_nodes())
        return cls(operators, tensor_bytes(optimized))

    @property
    def integer_kernels(self) -> int:
        """How many products and convolutions run on integer kernels."""
        return sum(self.kernels[op_type] for op_type in INTEGER_KERNELS)


def read_dump(path: Path) -> ir.Model:
    """The graph that a session has dumped. Its large tensors have shapes, but no content."""
    return deserialize(onnx.load(path, load_external_data=False))


def loaded(model: ir.Model) -> Loaded:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimized.onnx")
        Session(model, dump=path)
        return Loaded.of(read_dump(path))
