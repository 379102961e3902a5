import pytest


@pytest.fixture(autouse=True)
def made_up_timing(monkeypatch):
    """Never let a busy machine change a result: a model takes time in step with its weights."""
    from onnxshrink.io.models import tensor_bytes
    from onnxshrink.passes.circulant import autotune
    from onnxshrink.pipeline import verdict
    from onnxshrink.runtime import timing
    from onnxshrink.runtime.attribution import layer_times
    from onnxshrink.search import cost_table

    def latencies(models, *_):
        return [1e-5 + 1e-9 * tensor_bytes(model) for model in models]

    def times(model, work, *args):
        found = layer_times(model, work, *args)
        found.layers.update((node, 1e-9 * work[node]) for node in found.layers)
        found.others.clear()
        return found

    monkeypatch.setattr(verdict, "_NOTICEABLE", 1e9)
    monkeypatch.setattr(timing, "latencies", latencies)
    monkeypatch.setattr(autotune, "latencies", latencies)
    monkeypatch.setattr(cost_table, "layer_times", times)
