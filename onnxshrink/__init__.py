"""Make a trained ONNX model smaller and faster, and measure what that cost."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxshrink.utils.errors import DataError, InputError, ModelError, OnnxShrinkError, UsageError
from onnxshrink.utils.extras import require_torch

if TYPE_CHECKING:
    from onnxshrink.analysis.comparison import compare as compare
    from onnxshrink.analysis.inspection import inspect as inspect
    from onnxshrink.api import optimize as optimize
    from onnxshrink.data.images.folder import Images as Images
    from onnxshrink.data.text import Text as Text
    from onnxshrink.distillation import distill as distill
    from onnxshrink.evaluation.metrics.base import Metric as Metric
    from onnxshrink.pipeline.result import BudgetError as BudgetError
    from onnxshrink.pipeline.result import Result as Result
    from onnxshrink.report.document import Report as Report
    from onnxshrink.train.bridge import from_torch as from_torch
    from onnxshrink.train.bridge import to_torch as to_torch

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
__all__ = ["DataError", "InputError", "ModelError", "OnnxShrinkError", "UsageError", *_LAZY]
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
