"""Make a trained ONNX model smaller and faster, and measure what that cost."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxshrink.utils.errors import (
    DataError,
    InputError,
    ModelError,
    OnnxShrinkError,
    UsageError,
)
from onnxshrink.utils.extras import require_torch

if TYPE_CHECKING:
    from onnxshrink.analysis.comparison import compare
    from onnxshrink.analysis.inspection import inspect
    from onnxshrink.api import optimize
    from onnxshrink.data.images.folder import Images
    from onnxshrink.data.text import Text
    from onnxshrink.distillation import distill
    from onnxshrink.evaluation.metrics.base import Metric
    from onnxshrink.pipeline.result import BudgetError, Result
    from onnxshrink.report.document import Report
    from onnxshrink.train.bridge import from_torch as from_torch
    from onnxshrink.train.bridge import to_torch as to_torch

__all__ = [
    "BudgetError",
    "DataError",
    "Images",
    "InputError",
    "Metric",
    "ModelError",
    "OnnxShrinkError",
    "Report",
    "Result",
    "Text",
    "UsageError",
    "compare",
    "distill",
    "inspect",
    "optimize",
]

# onnxruntime reports usage to its maker unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that ``--help`` does not wait for the numerical libraries.
_LAZY = {
    "compare": "analysis.comparison",
    "distill": "distillation",
    "inspect": "analysis.inspection",
    "optimize": "api",
    "Images": "data.images.folder",
    "Text": "data.text",
    "Metric": "evaluation.metrics.base",
    "Report": "report.document",
    "Result": "pipeline.result",
    "BudgetError": "pipeline.result",
}
# Not in ``__all__``, since ``import *`` must work without torch.
_NEED_TORCH = ("from_torch", "to_torch")


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name in _NEED_TORCH:
        require_torch(name)
        return getattr(import_module(f"{__name__}.train.bridge"), name)
    if name[:1].isupper():  # A pass, such as ``Svd``.
        return getattr(import_module(f"{__name__}.passes"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
