"""The whole loss of a batch: the outputs and, if any were chosen, the inner features."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from onnxshrink.data.labels import are_probabilities
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.metrics.cosine import Cosine
from onnxshrink.evaluation.metrics.decisions import ClassScores
from onnxshrink.evaluation.metrics.error import Error
from onnxshrink.train.batches import DistillationBatch
from onnxshrink.train.losses import Loss, SoftLabels, SquaredError, classes_last, cosine_error
from onnxshrink.train.plan import Plan
from onnxshrink.train.student import Student
from onnxshrink.train.tensors import to_array
from onnxshrink.utils.torchrun import rank_count

_Terms = list[tuple[str, Loss]]


class Objective(nn.Module):
    """The losses follow the metrics. The ``examples`` set the scale of each.

    Attributes:
        error: About the relative error of the student's outputs before training.
    """

    def __init__(
        self,
        student: Student,
        metrics: Sequence[Metric],
        plan: Plan,
        features: Sequence[str],
        examples: Sequence[DistillationBatch],
    ) -> None:
        super().__init__()
        self.student, self._cuts = student, list(features)
        self._names = [name for name in student.graph.output_names if name in examples[0].targets]
        with torch.no_grad():
            found = [self._values(batch, self._cuts, blockwise=False) for batch in examples]
        own = {x.output: x for x in metrics if type(x) is Error}
        errors: _Terms = [
            (name, SquaredError.fit(own.get(name) or Error(name, pooled=True), examples))
            for name in self._names
        ]
        whole = (Error(name, pooled=True, columns=False) for name in features)
        self._inner: _Terms = [(x.output, SquaredError.fit(x, examples)) for x in whole]
        self._outer: _Terms = []
        for name, error in errors:
            readers = [metric for metric in metrics if name in metric.outputs]
            scores = next((x for x in readers if isinstance(x, ClassScores)), None)
            if scores is None or name in own:
                self._outer.append((name, error))
            if scores is not None:
                sides = found, [batch.targets for batch in examples]
                new, old = (_are_probabilities([x[name] for x in each], scores) for each in sides)
                alpha = plan.alpha if scores.teaches_labels else 0.0
                soft_labels = SoftLabels(plan.temperature, alpha, (new, old), scores.axis)
                self._outer.append((name, soft_labels))
            poolings = (x.pooling for x in readers if isinstance(x, Cosine))
            self._outer += [(name, partial(cosine_error, first=x == "first")) for x in poolings]

        @torch.no_grad()
        def at_first(terms: _Terms) -> float:
            return float(sum(map(_total, itertools.repeat(terms), found, examples))) / len(found)

        self.error: float = (at_first(errors) / max(len(errors), 1)) ** 0.5
        # When training starts, the features' loss is ``plan.features`` times the outputs'.
        self._weight = plan.features * at_first(self._outer) / max(at_first(self._inner), 1e-12)

    def forward(self, batch: DistillationBatch, blockwise: bool) -> Tensor:
        """The loss. With ``blockwise`` no gradient crosses a feature, so blocks learn alone."""
        values = self._values(batch, self._cuts, blockwise)
        loss = _total(self._outer, values, batch)
        loss = loss + self._weight * _total(self._inner, values, batch)
        if rank_count() > 1 or not loss.requires_grad:
            # A batch may skip weights, as in an If, but all processes wait for every gradient.
            loss = loss + 0 * sum(parameter.sum() for parameter in self.parameters())
        return loss

    @torch.no_grad()
    def output_loss(self, batches: Iterable[DistillationBatch]) -> float:
        """The loss of the outputs alone, summed over the batches."""
        return sum(float(_total(self._outer, self._values(x, [], False), x)) for x in batches)

    def _values(
        self, batch: DistillationBatch, inner: list[str], blockwise: bool
    ) -> dict[str, Tensor]:
        graph, given = self.student.graph, dict(batch.inputs)
        if not blockwise:
            return graph.run(given, inner + self._names)
        values: dict[str, Tensor] = {}
        for name in inner:
            values |= graph.run(given, [name])
            given[name] = values[name].detach()
        return values | graph.run(given, self._names)


def _are_probabilities(values: Sequence[Tensor], metric: ClassScores) -> bool:
    """Whether these scores are probabilities. The student's may be logits, unlike its teacher's."""
    return all(are_probabilities(to_array(classes_last(each, metric.axis))) for each in values)


def _total(terms: _Terms, values: dict[str, Tensor], batch: DistillationBatch) -> Tensor:
    """The sum of the losses, less those of values whose shape differs from the teacher's."""
    losses = (
        loss(values[name].float(), batch.targets[name], batch)
        for name, loss in terms
        if values[name].shape == batch.targets[name].shape
    )
    return sum(losses, torch.zeros(()))
