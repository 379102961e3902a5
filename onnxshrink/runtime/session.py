"""Running a model in onnxruntime."""

from __future__ import annotations

import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime as ort

from onnxshrink.arrays import Feed
from onnxshrink.graph.cost import INTEGER_KERNELS
from onnxshrink.graph.io import tensor_bytes, without_weights, write_model

VERSION: str = ort.__version__


class RunError(RuntimeError):
    """onnxruntime refused a model or a feed. Its own errors share no base class."""


class Session:
    """A loaded model.

    ``threads=0`` uses all cores. With ``simulate``, quantize and dequantize nodes are computed as
    written, which a model that is not yet lowered needs. With ``as_written`` nothing at all is
    optimised, which loads fastest. ``dump`` receives the graph that really runs, and the
    folder ``trace`` the profiler's events.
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
        options.intra_op_num_threads = threads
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
        with ExitStack() as stack:
            source: bytes | Path
            if (parts := without_weights(model)) is None:
                scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
                source = Path(stack.enter_context(scratch), "model.onnx")
                write_model(model, source)
            else:
                # Handing weights over is several times quicker than serialising them.
                source, arrays = parts[0].SerializeToString(), parts[1]
                self._weights = list(map(ort.OrtValue.ortvalue_from_numpy, arrays.values()))
                if arrays:
                    options.add_external_initializers(list(arrays), self._weights)
            try:
                self.native = ort.InferenceSession(
                    source, options, providers=["CPUExecutionProvider"], enable_fallback=False
                )
            except Exception as error:
                raise RunError(str(error)) from error
        self._outputs = [output.name for output in self.native.get_outputs()]

    def run(self, feed: Feed) -> dict[str, Any]:
        """The outputs by name."""
        try:
            return dict(zip(self._outputs, self.native.run(self._outputs, feed), strict=True))
        except Exception as error:
            raise RunError(str(error)) from error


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
    return ir.serde.deserialize_model(onnx.load(path, load_external_data=False))


def loaded(model: ir.Model) -> Loaded:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimized.onnx")
        Session(model, dump=path)
        return Loaded.of(read_dump(path))


def kernels(model: ir.Model) -> Counter[str]:
    return loaded(model).kernels


def integer_kernels(model: ir.Model) -> int:
    return loaded(model).integer_kernels
