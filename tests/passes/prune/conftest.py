import pytest


@pytest.fixture(autouse=True)
def untimed(monkeypatch: pytest.MonkeyPatch) -> None:
    """Timing the result would take most of each test, and tells nothing at these sizes."""
    monkeypatch.setattr("onnxshrink.verdict.latencies", lambda models, *_: [1.0] * len(models))
