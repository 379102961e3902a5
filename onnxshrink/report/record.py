"""The report of a run. Its JSON form is these dataclasses, field for field."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from onnxshrink.contract import Point
from onnxshrink.utils.arrays import Drop, Measure

#: Rises when a field goes or changes its meaning. A new field has a default, so old files open.
FORMAT_VERSION = 1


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
    bytes: int  #: The size of the file, with its external data.
    multiplies: int
    latency_ms: float
    memory_bytes: int | None = None  #: The size of the weights, once onnxruntime has loaded them.
    #: Where time depends on the input: the 95th percentile over the timed samples, and the most.
    latency_p95_ms: float | None = None
    latency_worst_ms: float | None = None


@dataclass(frozen=True)
class Check:
    """One output, on one scale, under one condition."""

    output: str
    metric: str
    name: str  #: The name of the metric, or of one of its guards, such as ``worst class``.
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
    reason: str  #: Why this metric was chosen.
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
    looks: int = 1  #: How many results were measured on the test samples, this one included.
    #: By what factor the loss could grow within the same bounds, given endless samples.
    headroom: float | None = None
    checks: list[Check] = field(default_factory=list)
    changed: int = 0  #: The number of test samples whose answers changed.
    changes: list[ChangedSample] = field(default_factory=list)  #: The most changed samples.


@dataclass(frozen=True)
class PassRecord:
    spec: str
    seconds: float
    weight_bytes: int  #: The size of the weights after this pass.
    multiplies: int
    changed: dict[str, str]  #: What was done, by layer.
    untouched: dict[str, str]  #: Why nothing was, by layer.
    notes: list[str]
    #: For each probed layer, the estimated error at the outputs per unit of error at its own.
    sensitivity: dict[str, Measure] = field(default_factory=dict)
    curve: list[tuple[int, Measure]] = field(default_factory=list)  #: Steps, and held-out loss.
    frontier: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class RunRecord(Record):
    before: Figures
    after: Figures
    quality: Quality
    compute_layers: int
    integer_layers: int  #: Read from the graph that onnxruntime really runs.
    input_shapes: dict[str, list[int]]  #: The shapes for multiplies and latency.
    passes: list[PassRecord]
    notes: list[str]
    settings: dict[str, Any]
    environment: dict[str, str]
    seconds: float
    timed_samples: int = 1  #: Latency is the mean over this many; text has its own length.
    early_share: float | None = None  #: The share of the test samples that a cascade answers early.
