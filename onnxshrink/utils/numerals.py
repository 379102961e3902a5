"""Numbers as people type them. One that could mean two things is a ``ValueError``.

Each message names the cause and the remedy, and callers put the option's name before it.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

TOO_LARGE = "It is too large. Give a smaller number"
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{MULTIPLICATION SIGN}": "x"})
_DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_MOST_DIGITS = 40  # A seed of 128 bits has 39.
_SMALLEST = 1e-100  # Dividing by less could overflow.
_MOST_SHOWN = 60
_WHOLE = "Write a whole number, such as 8"


def plain(text: str) -> str:
    """Text that holds one number, in lower case, with ASCII digits and without separators."""
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.translate(_SIGNS)).strip().lower()
    if "," in text:
        raise ValueError("A comma may mark decimals or thousands. Write 1.5 or 1500")
    if re.search(r"\d_(?!\d{3}(?!\d))", text):
        raise ValueError("An underscore may only mark thousands. Write 1.5 or 1500")
    text = re.sub(r"(?<=\d)_", "", text)
    if re.search(rf"(?<![\d.])\d{{{_MOST_DIGITS + 1}}}", text):
        raise ValueError(TOO_LARGE)
    return text


def with_unit(text: str, units: Mapping[str, float], remedy: str) -> float:
    """The number times its unit. ``units`` are in lower case, and the empty one is the default."""
    match = re.fullmatch(rf"({_DECIMAL})\s*(\D*)", plain(text))
    if match is None or match[2] not in units:
        raise ValueError(remedy)
    if math.isinf(value := float(match[1]) * units[match[2]]):
        raise ValueError(TOO_LARGE)
    if 0 < abs(value) < _SMALLEST:
        raise ValueError("It is too close to zero. Give a larger number")
    return value


def decimal(text: str) -> float:
    return with_unit(text, {"": 1}, "Write a number such as 0.5, without a unit or a per cent sign")


def integer(text: str) -> int:
    if re.fullmatch(r"[-+]?\d+", text := plain(text)):
        return int(text)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise ValueError("A point may mark decimals or thousands. Write 1 or 1000")
    if not (value := with_unit(text, {"": 1}, _WHOLE)).is_integer():
        raise ValueError(_WHOLE)
    return int(value)


def items(text: str, separators: str = "") -> list[str]:
    """The items of a list, which commas, semicolons, spaces or ``separators`` divide."""
    text = text.translate(_SIGNS).lower().strip(" [](),")
    if re.search(r"(?<![.\d])\d{1,3},0\d+(?![.\d])", text):
        raise ValueError("A comma divides values here. Write each without one, as in 1024 or 0.05")
    return re.split(rf"\s*[,;{separators}]\s*|\s+", text)


def from_text(read: Callable[[str], Any]) -> Callable[[Any], Any]:
    """A validator that reads text, and lets any other value through."""
    return lambda value: read(value) if isinstance(value, str) else value


def shown(value: Any, write: Callable[[Any], str] = repr) -> str:
    """A value as a message quotes it, cut to a readable length."""
    try:
        text = write(value)
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return "<a huge number>"
    return text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]}..."
