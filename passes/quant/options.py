"""The options of ``quant``, which each of its steps reads."""

from typing import Literal, Self

from pydantic import Field, model_validator

from onnxshrink.contract import Pass, Stage
from onnxshrink.lowering.block_kernels import BLOCKS
from onnxshrink.solve.ranges import RangeMethod


class QuantOptions(Pass):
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
