"""What ``optimize`` returns, or raises with a result that it rejects."""

import os
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from onnxshrink.io.models import save_model, to_proto
from onnxshrink.pipeline.recipes import Replay, save_recipe
from onnxshrink.report.document import Report
from onnxshrink.utils.errors import OnnxShrinkError


class Result:
    """The compressed model, and what was measured on it."""

    def __init__(self, model: ir.Model, report: Report, replay: Replay) -> None:
        self._model, self._replay = model, replay
        self.report = report

    @cached_property
    def model(self) -> onnx.ModelProto:
        return to_proto(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically. Past 2 GB its weights go to ``PATH.data``."""
        save_model(self._model, Path(path))

    def save_recipe(self, path: str | os.PathLike[str]) -> None:
        """Write what the passes chose as TOML, which ``optimize(recipe=path)`` replays."""
        save_recipe(self._replay, path)


class BudgetError(OnnxShrinkError):
    """The result lost more quality than allowed, or missed a target. The command exits with 3."""

    def __init__(self, message: str, result: Result) -> None:
        super().__init__(message)
        self.result = result
