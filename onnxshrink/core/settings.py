"""The settings of a run that belong to no single pass."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
)

from onnxshrink.utils import numerals
from onnxshrink.utils.errors import UsageError

_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_MOST_THREADS = 1024


def _seconds(text: str) -> float:
    return numerals.with_unit(text, _SECONDS, "Write a time as 90s, 15m or 1.5h")


def _bytes(text: str) -> int:
    remedy = "Write a size as 800KB, 10MB or 1.5GiB"
    if re.fullmatch(r"\d*\.\d+\s*b?", numerals.plain(text)):  # A fraction of a byte lacks its unit.
        raise ValueError(remedy)
    return round(numerals.with_unit(text, _BYTES, remedy))


def _factor(text: str) -> float:
    return numerals.with_unit(text, {"": 1, "x": 1}, "Write a speed-up as 2 or 1.5x")


def _drop(text: str) -> float | str:
    if text.strip().lower() == "off":
        return "off"
    remedy = "Write a number in the metric's unit, such as 0.5, without a per cent sign; or off"
    return numerals.with_unit(text, {"": 1}, remedy)


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[1-9]?[0-9])?", text):
        raise ValueError("Write cpu, cuda, or a GPU's number as in cuda:1")
    return text


def _reading(read: Callable[[str], Any]) -> BeforeValidator:
    return BeforeValidator(numerals.from_text(read))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


#: Seconds, or text such as ``15m``.
Duration = Annotated[float, Field(gt=0), _reading(_seconds)]
_Size = Annotated[int, Field(ge=0, lt=1 << 63), _reading(numerals.integer)]


def option_name(field_name: str) -> str:
    return field_name.replace("_", "-")


class Settings(BaseModel):
    """The keyword arguments of :func:`onnxshrink.optimize`, checked.

    Those that some command has no use for have a default.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_drop: Annotated[NonNegativeFloat | Literal["off"] | None, _reading(_drop)]
    goal: Literal["speed", "size"] = "speed"
    time_limit: Duration = 3600.0
    input_shapes: dict[str, tuple[_Size, ...]] = {}
    exclude: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    portable: bool = False
    threads: Annotated[int, Field(gt=0, le=_MOST_THREADS), _reading(numerals.integer)]
    seed: Annotated[int, Field(ge=0, lt=1 << 128), _reading(numerals.integer)]
    device: Annotated[str, _reading(_device)] = "cpu"
    target_size: Annotated[int | None, Field(gt=0, lt=1 << 63), _reading(_bytes)] = None
    target_speedup: Annotated[PositiveFloat | None, _reading(_factor)] = None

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
            value, option = numerals.shown(settings.get(str(name))), option_name(str(name))
            raise UsageError(f"{value} is not valid as {option}. {why}.") from None
