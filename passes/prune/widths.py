"""The widths that ``prune`` offers to a search which weighs them against other moves."""

from __future__ import annotations

import onnx_ir as ir

from onnxshrink.calibration.layerwise import LayerwiseCalibrator
from onnxshrink.contract import Outcome
from onnxshrink.core.context import Context
from onnxshrink.layers import cost
from onnxshrink.search.tradeoff import Plan

from . import amounts
from .analysis import PruningAnalysis
from .probe import calibrate
from .rebuild import rebuild
from .scores import rank


class Widths:
    def __init__(self, model: ir.Model, context: Context, calibrator: LayerwiseCalibrator) -> None:
        self._context = context
        self.analysis = analysis = PruningAnalysis.of(model, context)
        self._rankings = calibrate(analysis, rank(analysis, "error", context, calibrator), context)
        #: By group and by the number of units that it keeps, the estimated error at the outputs.
        self.errors = {
            name: {count: self._rankings[name].error(count) for count in counts}
            for name, counts in amounts.options(analysis, cost.ALIGNMENT, branches=True).items()
        }

    def build(self, plan: Plan[int]) -> Outcome:
        return rebuild(self.analysis, self._rankings, self._context, True, plan)
