"""The settings of a run that belong to no single pass."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from onnxshrink.contract import option_name
from onnxshrink.errors import UsageError


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(s|m|min|h|)\s*", value.lower())
    if match is None:
        raise ValueError("Write a time as 90s, 15m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def _bytes(value: Any) -> Any:
    try:
        return (
            int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value
        )
    except ValidationError:
        raise ValueError("Write a size as 800KB, 10MB or 1.5GiB") from None


def _factor(value: Any) -> Any:
    return value.strip().lower().removesuffix("x") if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


#: Seconds, or text such as ``15m``.
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


class Settings(BaseModel):
    """The keyword arguments of :func:`onnxshrink.optimize`, checked.

    Those that some command has no use for have a default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_drop: NonNegativeFloat | Literal["off"] | None
    goal: Literal["speed", "size"] = "speed"
    time_limit: Duration = 3600.0
    input_shapes: dict[str, tuple[NonNegativeInt, ...]] = {}
    exclude: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    portable: bool = False
    threads: PositiveInt
    seed: NonNegativeInt
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    target_size: Annotated[PositiveInt | None, BeforeValidator(_bytes)] = None
    target_speedup: Annotated[PositiveFloat | None, BeforeValidator(_factor)] = None

    @property
    def targeted(self) -> bool:
        return self.target_size is not None or self.target_speedup is not None

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            faults = error.errors()
            name = faults[0]["loc"][0]
            why = ", or: ".join(
                f["msg"].removeprefix("Value error, ") for f in faults if f["loc"][0] == name
            )
            raise UsageError(
                f"{faults[0]['input']!r} is not valid as {option_name(str(name))}. {why}."
            ) from None
