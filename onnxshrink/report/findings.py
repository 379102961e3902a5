"""What ``inspect`` and ``compare`` find. Their JSON forms are these dataclasses."""

from dataclasses import dataclass

from onnxshrink.report.record import Figures, Quality, Record


@dataclass(frozen=True)
class LayerCost:
    """A product, a convolution, a recurrent layer or a table."""

    name: str
    operator: str
    kernel: str | None  #: What onnxruntime runs it as; None if it did not run.
    bytes: int  #: The size of the stored tensors that this layer is the first to read.
    multiplies: int
    time_ms: float  #: The time of the layer and of what is fused into it.
    passes: list[str]  #: The passes that can work on the layer.


@dataclass(frozen=True)
class OperatorCost:
    """All nodes of one operator that are no layers."""

    operator: str
    nodes: int  #: How many nodes of this operator ran.
    bytes: int
    time_ms: float


@dataclass(frozen=True)
class Reach:
    """The layers that a pass can work on, and their bytes and time."""

    name: str
    layers: int
    bytes: int
    time_ms: float
    refused: dict[str, str]  #: Why the pass cannot take each other layer with float weights.


@dataclass(frozen=True)
class Inspection(Record):
    total: Figures
    layers: list[LayerCost]
    others: list[OperatorCost]
    passes: list[Reach]
    input_shapes: dict[str, list[int]]
    threads: int
    notes: list[str]
    environment: dict[str, str]


@dataclass(frozen=True)
class Gap:
    """A layer or an output of the first model, against its counterpart in the second."""

    name: str
    operator: str  #: ``output`` for an output of the model.
    counterpart: str | None  #: The tensor of the second model that is closest, if any is close.
    error: float | None  #: RMS error, in per cent of the first model's spread there.
    rescaled: bool  #: Whether ``error`` is after a scale per channel, which the next layers undo.
    diverges: bool


@dataclass(frozen=True)
class Comparison(Record):
    before: Figures  #: The figures of the first model.
    after: Figures  #: The figures of the second model.
    quality: Quality
    first_divergence: str | None  #: The name of the first of ``layers`` that diverges.
    tolerance: float
    layers: list[Gap]
    input_shapes: dict[str, list[int]]
    threads: int
    seed: int
    notes: list[str]
    environment: dict[str, str]
