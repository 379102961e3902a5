"""The options of training. This file needs no torch, so that help works without it."""

from collections.abc import Sized
from pathlib import Path

from pydantic import BaseModel, Field

from onnxshrink.core.settings import Duration

_PARAMETERS_PER_SAMPLE = 200


def are_few(samples: Sized | None, parameters: int) -> bool:
    """Whether the samples are too few to train this many parameters on the outputs alone."""
    return parameters > _PARAMETERS_PER_SAMPLE * len(samples or ())


class TrainingConfig(BaseModel):
    """The options of training. One that is None is worked out from the model and the samples."""

    epochs: float | None = Field(
        None, ge=0, description="Passes over the samples. By default, a few minutes' worth."
    )
    lr: float | None = Field(
        None, gt=0, description="AdamW's peak rate. By default each tensor's follows its size."
    )
    batch: int | None = Field(
        None, gt=0, description="Samples per step and process. By default 8 to 128."
    )
    weight_decay: float = Field(0.0, ge=0, description="AdamW's decay, on matrices and kernels.")
    time: Duration | None = Field(None, description="Be done within this time, such as 90s.")
    temperature: float | None = Field(
        None, gt=0, description="Softens the class scores. By default 2, or 8 with few samples."
    )
    alpha: float = Field(
        0.1, ge=0, le=1, description="The share of the hard labels in the loss, if there are any."
    )
    features: float | None = Field(
        None, ge=0, description="The weight of inner features. By default 10 with few samples."
    )
    blocks: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share trained block by block. By default 0.15 with few samples.",
    )
    augment: bool = Field(True, description="Mix float inputs, and crop and mirror images.")
    checkpoint: Path | None = Field(
        None, description="Save the state in this file, and resume from it."
    )
