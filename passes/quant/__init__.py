"""``quant``: integers of 2 to 16 bits, ``r = S(q - Z)``."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxshrink.contract import Outcome, Pass
from onnxshrink.core.context import Context
from onnxshrink.utils.errors import UsageError

from ..gridding import NOT_PACKED
from .modes import Mode
from .options import QuantOptions
from .search import Quantizer, parsed

__all__ = ["Mode", "Quant", "Quantizer", "parsed"]


class Quant(QuantOptions):
    """Store weights as integers, and run layers on integer kernels.

    By default each layer gets what is fastest within the quality budget: static or dynamic
    activations, or its float kernel with int8 storage. Without data, matrix products are dynamic
    and convolutions are weight-only. With --goal size, each weight also gets as few bits as the
    budget allows.
    """

    def adapts(self) -> bool:
        return super().adapts() and self.mode == "auto"

    def stand_ins(self) -> Sequence[Pass]:
        quick = self.model_copy(update={"rounding": "nearest"})
        if self.adapts():
            return quick, *(
                quick.model_copy(update={"mode": x}) for x in ("weight-only", "float16")
            )
        return () if self.mode == "static" else (quick,)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        job, wanted = context.job, parsed(self.plan)
        if self.mode == "static" and job.calibration is None:
            raise UsageError("quant:mode=static needs samples. Give --data, or use mode=dynamic.")
        # Made-up inputs cannot vouch for fewer bits.
        free = self.bits is None and self.mode != "float16" and self.plan is None
        mixed = free and job.settings.goal == "size" and bool(context.budget)
        mixed = mixed and context.for_search().job.calibration is not None
        narrow = mixed or any(t.bits < 8 for t in wanted.values()) or (self.bits or 8) < 8
        quantizer = Quantizer(self, model, context, narrow)
        if self.plan is not None:
            self.check_plan({candidate.lead.name for candidate in quantizer.analysis.candidates})
            return quantizer.following(wanted)
        if mixed:
            wide = quantizer.fastest(context.share(quantizer.KERNEL_SHARE))
            outcome = quantizer.narrowest(wide, context)
            if outcome is not wide:
                outcome.fallbacks = [*outcome.fallbacks, lambda: wide]
        else:
            outcome = quantizer.fastest(context)
        if narrow and not quantizer.analysis.packs:
            outcome.notes.append(NOT_PACKED)
        return outcome
