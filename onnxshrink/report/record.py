"""The report of a run. Its JSON form is these dataclasses, field for field."""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onnxshrink.errors import UsageError
from onnxshrink.files import staged

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Figures:
    bytes: int
    multiplies: int
    latency_ms: float


@dataclass(frozen=True)
class Quality:
    metric: str
    unit: str
    reason: str  #: Why this metric.
    drop: float
    uncertainty: float  #: One standard error of ``drop``.
    limit: float | None
    passed: bool
    estimated: bool  #: Whether ``drop`` is inferred, for want of labels.
    synthetic: bool  #: Whether the inputs were made up.
    samples: int
    before: float | None
    after: float | None
    agreement: float | None  #: Per cent of top-1 answers that stay the same.


@dataclass(frozen=True)
class Point:
    """A model that a search has built and measured."""

    label: str
    bytes: int
    latency_ms: float
    drop: float  #: On the samples that steer, with the search's margin.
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
    sensitivity: dict[str, float] = field(default_factory=dict)
    curve: list[tuple[int, float]] = field(default_factory=list)  #: Steps, and held-out loss.
    frontier: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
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

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data. A drop that is not finite, that of a broken model, becomes None."""
        data = {"format_version": FORMAT_VERSION, **asdict(self)}
        if not math.isfinite(self.quality.drop):
            data["quality"]["drop"] = None
        return data

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write ``FILE.json`` or ``FILE.html`` atomically."""
        from onnxshrink.report.page import render_page

        path = Path(path)
        check_report_path(path)
        as_json = path.suffix.lower() == ".json"
        text = json.dumps(self.to_dict(), indent=2) + "\n" if as_json else render_page(self)
        with staged(path) as scratch:
            scratch.write_text(text, encoding="utf-8")


def check_report_path(path: Path) -> None:
    if path.suffix.lower() not in (".json", ".html"):
        raise UsageError(f"Cannot tell the format of the report {path}. End it in .json or .html.")
