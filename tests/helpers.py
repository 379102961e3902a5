"""Running and reading models with onnx and onnxruntime alone, independent of the product."""

import cProfile
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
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


def session(model):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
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


def saved_by_onnxruntime(model, level):
    """The model as onnxruntime writes it after its own fusions."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "saved.onnx"))
        ort.InferenceSession(model.SerializeToString(), options)
        return onnx.load(options.optimized_model_filepath)


def error(original, result, feeds):
    """The worst output's RMS error, as a share of its standard deviation."""
    pairs = zip(run(original, feeds), run(result, feeds), strict=True)
    return max(
        np.sqrt(np.mean(np.square(a.astype(float) - b))) / (a.astype(float).std() or 1)
        for a, b in pairs
    )


def column_error(original, result, feeds):
    """In per cent of each column's own spread: the worst of few columns, or the RMS of many."""
    (before,), (after,) = run(original, feeds), run(result, feeds)
    squares = 1e4 * np.square(before - after).mean(axis=0) / before.var(axis=0)
    return np.sqrt(squares.max() if len(squares) <= 32 else squares.mean())


def shrink(model, passes, data=None, **options):
    """``optimize`` with the gate off, for tests that judge the result themselves."""
    return onnxshrink.optimize(model, passes, data=data, **{"max_drop": "off", **options})


def calls(function, *args):
    """How many functions run within this one: a measure of work that no load can change."""
    profile = cProfile.Profile()
    profile.runcall(function, *args)
    return sum(entry.callcount for entry in profile.getstats())


def op_types(model):
    return Counter(node.op_type for node in model.graph.node)


def kernels(model):
    """The operators that onnxruntime runs."""
    return op_types(saved_by_onnxruntime(model, "ALL"))


def integer_kernels(model):
    nodes = ir.from_proto(saved_by_onnxruntime(model, "ALL")).graph.all_nodes()
    return sum(node.op_type in INTEGER_KERNELS for node in nodes)


def tensors(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def matrices(model):
    """The initializers of more than one real dimension, in the order in which they are read."""
    stored = tensors(model)
    names = dict.fromkeys(name for node in model.graph.node for name in node.input)
    return [stored[n] for n in names if n in stored and np.squeeze(stored[n]).ndim > 1]


def declared(model):
    """All that a model says about itself, inputs with defaults included."""
    graph = model.graph
    producer = model.producer_name, model.producer_version, model.domain, model.model_version
    texts = graph.name, graph.doc_string, list(graph.metadata_props)
    return list(graph.input), *interface(model), *producer, *texts


def interface(model):
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    return inputs, list(model.graph.output), list(model.metadata_props), model.doc_string
