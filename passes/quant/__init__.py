"""``quant``: 8-bit integers, ``r = S(q - Z)``."""

from __future__ import annotations

from typing import Literal, Self

import onnx_ir as ir
from pydantic import Field, model_validator

from onnxshrink.context import Context
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.errors import UsageError
from onnxshrink.solve.ranges import RangeMethod

from .quantizer import Quantizer


class Quant(Pass):
    """Store weights as 8-bit integers, and run layers on integer kernels.

    By default each layer gets what is fastest within the quality budget: static or dynamic
    activations, or its float kernel with int8 storage. Without data, matrix products are dynamic
    and convolutions are weight-only.
    """

    name = "quant"
    stage = Stage.GRID

    mode: Literal["auto", "static", "dynamic", "weight-only"] = Field(
        "auto", description="How activations are treated. A stated mode is never backed off."
    )
    weights: Literal["symmetric", "asymmetric"] = Field(
        "symmetric", description="The grid of the weights."
    )
    activations: Literal["asymmetric", "symmetric"] = Field(
        "asymmetric", description="The grid of static activations."
    )
    granularity: Literal["channel", "tensor"] = Field(
        "channel", description="One weight scale per output channel, or per tensor."
    )
    range: RangeMethod = Field("mse", description="How static activation ranges are chosen.")
    rounding: Literal["feedback", "nearest"] = Field(
        "feedback", description="Feed errors back and correct the bias, or just round."
    )
    equalize: bool = Field(True, description="With data, even out the ranges of channels.")

    @model_validator(mode="after")
    def _dynamic_is_asymmetric(self) -> Self:
        if self.mode == "dynamic" and self.activations == "symmetric":
            raise ValueError("dynamic activations are always asymmetric. Use mode=static.")
        return self

    def run(self, model: ir.Model, context: Context) -> Outcome:
        if self.mode == "static" and context.job.fit is None:
            raise UsageError("quant:mode=static needs samples. Give --data, or use mode=dynamic.")
        quantizer = Quantizer(self, model, context)
        boldest = quantizer.build(quantizer.boldest())
        if context.budget is None or self.mode != "auto":
            return boldest
        if (used := context.used(model, boldest.model)) <= 1:
            return boldest
        ladder = quantizer.ladder()
        return context.search(
            model, ladder, quantizer.build, 0.7 * ladder.damages[-1] / min(used, 1e3)
        )
