import pytest


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    """Time each model for a moment only, and never let a busy machine change a result."""
    from onnxshrink import manager
    from onnxshrink.runtime.timing import latencies

    monkeypatch.setattr(manager, "latencies", lambda *args: latencies(*args[:3], 0.001))
    monkeypatch.setattr(manager, "_SLOWER_BY", 1e9)
