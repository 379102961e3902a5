"""The report of a run. Its JSON form is these dataclasses, field for field."""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from onnxshrink.errors import UsageError
from onnxshrink.files import staged

#: Rises when a field goes or changes its meaning. A new field has a default, so old files open.
FORMAT_VERSION = 1

# JSON has only null for what is not finite.
Drop = Annotated[float, BeforeValidator(lambda value: math.inf if value is None else value)]
Measure = Annotated[float, BeforeValidator(lambda value: math.nan if value is None else value)]


class Record:
    """A dataclass that has a JSON form."""

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data. A number that is not finite, as a broken model's drop, becomes None."""
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})  # type: ignore[call-overload]
        data: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)
        return data

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"


@dataclass(frozen=True)
class Figures:
    bytes: int  #: Of the file, with its external data.
    multiplies: int
    latency_ms: float
    memory_bytes: int | None = None  #: Of the weights, once onnxruntime has loaded the model.


@dataclass(frozen=True)
class Check:
    """One output, on one scale, under one condition."""

    output: str
    metric: str
    name: str  #: That of the metric, or of one of its guards, such as ``worst class``.
    part: str  #: The class or column that is worst off; or why ``drop`` is not finite.
    condition: str  #: How the inputs were derived from the samples; empty for the samples.
    unit: str
    drop: Drop
    bound: Drop
    limit: float | None
    passed: bool


@dataclass(frozen=True)
class ChangedSample:
    name: str  #: Its file within the data folder, or its number in the data.
    output: str
    before: str  #: The original's answer; empty where the output is values.
    after: str  #: The result's answer, or how far its values are off.
    text: str = ""
    picture: str = ""  #: A thumbnail, as a JPEG in base 64.


@dataclass(frozen=True)
class Quality:
    """Up to ``bound``, the fields are those of the check that fails, or of the worst output."""

    metric: str
    unit: str
    reason: str  #: Why this metric.
    drop: Drop
    uncertainty: Measure  #: One standard error of ``drop``.
    limit: float | None
    passed: bool
    estimated: bool  #: Whether ``drop`` is inferred, for want of labels.
    synthetic: bool  #: Whether the inputs were made up.
    samples: int
    before: float | None
    after: float | None
    agreement: float | None  #: Per cent of top-1 answers that stay the same.
    bound: float | None = None  #: The upper confidence bound on ``drop``.
    bounded: bool = False  #: Whether the verdict goes by the bounds, and not by the estimates.
    looks: int = 1  #: The results that the held-out samples have judged, this one included.
    #: By what factor the loss could grow within the same bounds, given endless samples.
    headroom: float | None = None
    checks: list[Check] = field(default_factory=list)
    changed: int = 0  #: The judged samples whose answers changed.
    changes: list[ChangedSample] = field(default_factory=list)  #: Those that changed most.


@dataclass(frozen=True)
class Point:
    """A model that a search has built and measured."""

    label: str
    bytes: int
    latency_ms: float
    drop: Drop  #: The upper bound on the samples that steer.
    chosen: bool = False


@dataclass(frozen=True)
class PassRecord:
    spec: str
    seconds: float
    weight_bytes: int  #: After this pass.
    multiplies: int
    changed: dict[str, str]  #: What was done, by layer.
    untouched: dict[str, str]  #: Why nothing was, by layer.
    notes: list[str]
    #: By layer: the damage at the outputs per unit of error at its own, where a pass probed that.
    sensitivity: dict[str, Measure] = field(default_factory=dict)
    curve: list[tuple[int, Measure]] = field(default_factory=list)  #: Steps, and held-out loss.
    frontier: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class Report(Record):
    before: Figures
    after: Figures
    quality: Quality
    compute_layers: int
    integer_layers: int  #: Read from the graph that onnxruntime really runs.
    input_shapes: dict[str, list[int]]  #: At which multiplies and latency were taken.
    passes: list[PassRecord]
    notes: list[str]
    settings: dict[str, Any]
    environment: dict[str, str]
    seconds: float

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a JSON report that this version or an earlier one has saved."""
        try:
            data = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is no JSON: {error}. Give a .json report.") from error
        version = data.get("format_version") if isinstance(data, dict) else None
        if not isinstance(version, int):
            raise UsageError(f"{path} has no format_version. Give a file that --report wrote.")
        if version > FORMAT_VERSION:
            raise UsageError(f"{path} has the newer format {version}. Upgrade onnxshrink.")
        try:
            return TypeAdapter(cls).validate_python(data)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UsageError(
                f"{path} is no whole report: {'.'.join(map(str, fault['loc']))}: {fault['msg']}. "
                "Give a file that --report wrote."
            ) from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``FILE.json`` or ``FILE.html`` atomically."""
        from onnxshrink.report.page import render_page

        path = Path(path)
        check_report_path(path)
        as_json = path.suffix.lower() == ".json"
        text = self.to_json() if as_json else render_page(self)
        with staged(path) as scratch:
            scratch.write_text(text, encoding="utf-8")


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise UsageError(f"Cannot tell the format of the report {path}. End it in .json or .html.")
