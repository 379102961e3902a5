"""Features that need more than the basic installation."""

from __future__ import annotations

from importlib import import_module

from onnxshrink.errors import UsageError


def require_torch(feature: str) -> None:
    """Refuse a feature that trains, unless torch can be imported."""
    try:
        import_module("torch")
    except ImportError as error:
        raise UsageError(
            f"{feature} needs torch, which cannot be imported ({error}). Install the extra "
            '`train`: pip install ".[train]" in a clone of onnxshrink.'
        ) from error
