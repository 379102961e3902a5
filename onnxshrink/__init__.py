"""Make a trained ONNX model smaller and faster, and measure what that cost."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxshrink.errors import (
    BudgetError,
    DataError,
    InputError,
    ModelError,
    OnnxShrinkError,
    UsageError,
)

if TYPE_CHECKING:
    from onnxshrink.api import optimize
    from onnxshrink.report.record import Report
    from onnxshrink.result import Result

__all__ = [
    "BudgetError",
    "DataError",
    "InputError",
    "ModelError",
    "OnnxShrinkError",
    "Report",
    "Result",
    "UsageError",
    "optimize",
]

# onnxruntime reports usage to its maker unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that ``--help`` does not wait for the numerical libraries.
_LAZY = {"optimize": "api", "Report": "report.record", "Result": "result"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name[:1].isupper():  # A pass, such as ``Svd``.
        return getattr(import_module(f"{__name__}.passes"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
