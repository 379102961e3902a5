"""``quant``: integers of 2 to 16 bits, ``r = S(q - Z)``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Self

import onnx_ir as ir
from pydantic import Field, model_validator

from onnxshrink.context import Context
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.errors import UsageError
from onnxshrink.graph.block_kernels import BLOCKS
from onnxshrink.solve.ranges import RangeMethod

from ..gridding import NOT_PACKED
from .search import Quantizer, parsed


class Quant(Pass):
    """Store weights as integers, and run layers on integer kernels.

    By default each layer gets what is fastest within the quality budget: static or dynamic
    activations, or its float kernel with int8 storage. Without data, matrix products are dynamic
    and convolutions are weight-only. With --goal size, each weight also gets as few bits as the
    budget allows.
    """

    name = "quant"
    stage = Stage.GRID
    plans = True
    amounts = ("bits",)

    bits: int | None = Field(None, description="Give every weight this many: 2 to 8, or 16.")
    mode: Literal["auto", "static", "dynamic", "weight-only", "float16"] = Field(
        "auto", description="How activations are treated. A stated mode is never backed off."
    )
    weights: Literal["symmetric", "asymmetric"] = Field(
        "symmetric", description="The grid of the weights."
    )
    activations: Literal["asymmetric", "symmetric"] = Field(
        "asymmetric", description="The grid of static activations."
    )
    granularity: Literal["auto", "channel", "tensor", "block"] = Field(
        "auto",
        description="What shares a weight scale. By default an output channel or, for a decoder "
        "below 8 bits, a block of its inputs.",
    )
    block: int | None = Field(None, description="The inputs in a block: 16 to 256. By default 32.")
    scale: Literal["float", "pow2"] = Field(
        "float", description="Scales that are powers of two give fixed point."
    )
    range: RangeMethod = Field("mse", description="How static activation ranges are chosen.")
    rounding: Literal["feedback", "nearest"] = Field(
        "feedback", description="Feed errors back and correct the bias, or just round."
    )
    equalize: bool = Field(True, description="With data, even out the ranges of channels.")

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.bits not in (None, *range(2, 9), 16):
            raise ValueError("bits must be 2 to 8, or 16. For one bit, use the pass binarize.")
        if self.block not in (None, *BLOCKS):
            raise ValueError(f"block must be one of {', '.join(map(str, BLOCKS))}.")
        if self.block and self.granularity not in ("auto", "block"):
            raise ValueError("block needs granularity=block. Leave one of them out.")
        if self.mode == "dynamic" and (self.activations == "symmetric" or self.scale == "pow2"):
            raise ValueError("dynamic activations are asymmetric, at any scale. Use mode=static.")
        in_blocks = self.granularity == "block" or self.block
        if self.mode in ("static", "dynamic") and (in_blocks or self.bits == 16):
            raise ValueError(f"no {self.mode} kernel takes blocks or 16 bits. Leave mode out.")
        if self.mode == "float16" and (in_blocks or self.bits):
            raise ValueError("mode=float16 stores no integers. Leave bits and blocks out.")
        return self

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
        if self.mode == "static" and job.fit is None:
            raise UsageError("quant:mode=static needs samples. Give --data, or use mode=dynamic.")
        # Made-up inputs cannot vouch for fewer bits.
        free = self.bits is None and self.mode != "float16" and self.plan is None
        mixed = free and job.settings.goal == "size" and bool(context.budget)
        mixed = mixed and context.for_search().job.fit is not None
        narrow = mixed or any(t.bits < 8 for t in wanted.values()) or (self.bits or 8) < 8
        quantizer = Quantizer(self, model, context, narrow)
        if self.plan is not None:
            self.check_plan({candidate.lead.name for candidate in quantizer.survey.candidates})
            return quantizer.build(quantizer.survey.following(wanted))
        if mixed:
            wide = quantizer.fastest(context.share(quantizer.KERNEL_SHARE))
            outcome = quantizer.narrowest(wide, context)
            if outcome is not wide:
                outcome.fallbacks = [*outcome.fallbacks, lambda: wide]
        else:
            outcome = quantizer.fastest(context)
        if narrow and not quantizer.survey.packs:
            outcome.notes.append(NOT_PACKED)
        return outcome
