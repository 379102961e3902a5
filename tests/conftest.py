import pytest


@pytest.fixture(autouse=True)
def made_up_timing(monkeypatch):
    """Never let a busy machine change a result: a model takes time in step with its weights."""
    from onnxshrink import verdict
    from onnxshrink.graph.io import tensor_bytes
    from onnxshrink.passes.auto import prices
    from onnxshrink.passes.circulant import race
    from onnxshrink.runtime import timing
    from onnxshrink.runtime.attribution import layer_times

    def latencies(models, *_):
        return [1e-5 + 1e-9 * tensor_bytes(model) for model in models]

    def times(model, work, *args):
        found = layer_times(model, work, *args)
        found.layers.update((node, 1e-9 * work[node]) for node in found.layers)
        found.others.clear()
        return found

    monkeypatch.setattr(verdict, "latencies", latencies)
    monkeypatch.setattr(verdict, "_SLOWER_BY", 1e9)
    monkeypatch.setattr(timing, "latencies", latencies)
    monkeypatch.setattr(race, "latencies", latencies)
    monkeypatch.setattr(prices, "layer_times", times)
