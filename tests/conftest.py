import onnx_ir as ir
import pytest

INTEGER = "Quantize", "DynamicQuantize", "MatMulNBits"


def made_up_seconds(model):
    """Time follows the number of weights and the kernel. Bits and tables make no difference."""
    tables = {node.inputs[0] for node in model.graph if node.op_type == "Gather"}
    constants = (node.outputs[0] for node in model.graph if node.op_type == "Constant")
    values = (x for x in (*model.graph.initializers.values(), *constants) if x not in tables)
    stored = map(ir.convenience.get_const_tensor, values)
    weights = sum(x.size for x in stored if sum(side > 1 for side in x.shape) > 1)
    integers = any(x.op_type.startswith(INTEGER) for x in model.graph)
    return 1e-5 + weights * (1e-9 if integers else 4e-9)


@pytest.fixture(autouse=True)
def made_up_timing(monkeypatch):
    """Never let a busy machine change a result: see ``made_up_seconds``."""
    from onnxshrink.passes.circulant import autotune
    from onnxshrink.pipeline import verdict
    from onnxshrink.runtime import timing
    from onnxshrink.runtime.attribution import layer_times
    from onnxshrink.search import cost_table

    def latencies(models, *_):
        return [made_up_seconds(model) for model in models]

    def times(model, work, *args):
        found = layer_times(model, work, *args)
        found.layers.update((node, 1e-9 * work[node]) for node in found.layers)
        found.others.clear()
        return found

    monkeypatch.setattr(verdict, "_NOTICEABLE", 1e9)
    monkeypatch.setattr(timing, "latencies", latencies)
    monkeypatch.setattr(autotune, "latencies", latencies)
    monkeypatch.setattr(cost_table, "layer_times", times)
