"""What a metric is."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from onnxshrink.evaluation.evidence import Evidence, Scale
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

AS_ASKED = "as asked"


@dataclass(frozen=True)
class Metric:
    """Judges one output of a model. A subclass needs its class attributes and :meth:`losses`."""

    name: ClassVar[str]
    unit: ClassVar[str]
    default_limit: ClassVar[float | None]
    #: The drop is the mean loss to the power of ``1 / power``: 2 gives a root mean square.
    power: ClassVar[float] = 1.0

    #: False for a metric that needs each batch as the model gives it, and not joined with others.
    joins: ClassVar[bool] = True

    output: str = ""
    reason: str = AS_ASKED

    def losses(self, expected: Array, actual: Array) -> Array:
        """What each sample loses, in the metric's unit. Samples run along axis 0."""
        raise NotImplementedError

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        """The metric for this output, if the evidence calls for it or, if ``asked``, allows it."""
        return cls(output.name) if asked and output.is_float else None

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of all outputs that the metric reads."""
        return (self.output,)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The inputs whose values :meth:`fitted` reads."""
        return ()

    @property
    def title(self) -> str:
        """The metric's name in a report."""
        return self.name

    @property
    def scale(self) -> Scale:
        return Scale(self.title, self.unit, self.default_limit or 1.0, self.power)

    @property
    def is_certain(self) -> bool:
        """Whether the output is surely of this kind. If not, ``error`` judges it as well."""
        return True

    def for_probes(self) -> Metric | None:
        """A smooth stand-in that tells small errors apart on a few samples. None for ``error``."""
        return None

    def classes_in(self, pair: Pair) -> Array | None:
        """For a model with classes, how many of the original's answers in a batch each has."""
        return None

    def class_name(self, index: int) -> str:
        return str(index)

    def fitted(self, reference: Iterable[Pair]) -> Self:
        """The metric, given a look at the original's outputs on all the samples to be judged."""
        return self

    def extract(self, pair: Pair) -> Any:
        """What :meth:`evidence` needs of one batch."""
        losses = np.asarray(self.losses(*pair.arrays(self.output)), np.float64)
        return pair.first + np.arange(len(losses)), losses

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        """The metric's own losses first, and then those of its guards."""
        samples, losses = joined(parts)
        yield Evidence(samples, losses)


def joined(parts: Sequence[Sequence[Array]]) -> list[Array]:
    """Each field of the batches, as one array."""
    return [np.concatenate(field) for field in zip(*parts, strict=True)]
