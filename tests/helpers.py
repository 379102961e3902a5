"""Running and reading models with onnx and onnxruntime alone, independent of the product."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import onnxshrink

import onnxruntime as ort  # isort: skip  # After onnxshrink, which switches its telemetry off.

ROOT = Path(__file__).parent.parent
INTEGER_KERNELS = {
    "QLinearConv",
    "QGemm",
    "QLinearMatMul",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
}


def session(model, dump=None):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    if dump:
        options.optimized_model_filepath = str(dump)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options)


def run(model, feeds):
    """All outputs. A model with a batch fixed at one gets its samples one at a time."""
    loaded = session(model)
    if loaded.get_inputs()[0].shape[:1] != [1]:
        return loaded.run(None, feeds)
    count = len(next(iter(feeds.values())))
    each = [loaded.run(None, {k: v[i : i + 1] for k, v in feeds.items()}) for i in range(count)]
    return [np.concatenate(parts) for parts in zip(*each, strict=True)]


def error(original, result, feeds):
    """The worst output's RMS error, as a share of its standard deviation."""
    pairs = zip(run(original, feeds), run(result, feeds), strict=True)
    return max(
        np.sqrt(np.mean(np.square(a.astype(float) - b))) / (a.astype(float).std() or 1)
        for a, b in pairs
    )


def shrink(model, passes, data=None, **options):
    """``optimize`` with the gate off, for tests that judge the result themselves."""
    return onnxshrink.optimize(model, passes, data=data, **{"max_drop": "off", **options})


def op_types(model):
    return Counter(node.op_type for node in model.graph.node)


def kernels(model):
    """The operators that onnxruntime runs."""
    with tempfile.TemporaryDirectory() as folder:
        session(model, Path(folder, "run.onnx"))
        return op_types(onnx.load(Path(folder, "run.onnx")))


def integer_kernels(model):
    return sum(count for op_type, count in kernels(model).items() if op_type in INTEGER_KERNELS)


def tensors(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def matrices(model):
    """The initializers of more than one real dimension, in the order in which they are read."""
    stored = tensors(model)
    names = dict.fromkeys(name for node in model.graph.node for name in node.input)
    return [stored[n] for n in names if n in stored and np.squeeze(stored[n]).ndim > 1]


def interface(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    return inputs, list(model.graph.output), list(model.metadata_props), model.doc_string
