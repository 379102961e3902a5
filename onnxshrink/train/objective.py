"""The whole loss of a lesson: the outputs and, if any were chosen, the inner features."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from onnxshrink.metrics.base import Metric
from onnxshrink.metrics.cosine import Cosine
from onnxshrink.metrics.perplexity import Perplexity
from onnxshrink.metrics.top1 import Top1
from onnxshrink.ranks import rank_count
from onnxshrink.train.lessons import Lesson
from onnxshrink.train.losses import Loss, SoftLabels, SquaredError, are_probabilities, cosine_error
from onnxshrink.train.plan import Plan
from onnxshrink.train.student import Student

_Terms = list[tuple[str, Loss]]


class Objective(nn.Module):
    """The losses follow the metric. The ``examples`` set the scale of each.

    Attributes:
        damage: About the relative error of the student's outputs before training.
    """

    def __init__(
        self,
        student: Student,
        metric: Metric,
        plan: Plan,
        features: Sequence[str],
        examples: Sequence[Lesson],
    ) -> None:
        super().__init__()
        self.student, self._cuts = student, list(features)
        self._names = [name for name in student.graph.output_names if name in examples[0].targets]
        with torch.no_grad():
            found = [self._values(lesson, self._cuts, blockwise=False) for lesson in examples]
        errors: _Terms = [(name, SquaredError.fit(name, examples, True)) for name in self._names]
        self._inner: _Terms = [(name, SquaredError.fit(name, examples, False)) for name in features]
        self._outer = list(errors)
        if isinstance(metric, Cosine):
            self._outer += [(name, cosine_error) for name in self._names]
        elif isinstance(metric, Top1 | Perplexity):
            name, sides = metric.output, (found, [lesson.targets for lesson in examples])
            new, old = (are_probabilities([each[name] for each in side]) for side in sides)
            alpha = plan.alpha if isinstance(metric, Top1) else 0.0
            self._outer = [term for term in errors if term[0] != name]
            self._outer.append((name, SoftLabels(plan.temperature, alpha, (new, old))))

        @torch.no_grad()
        def at_first(terms: _Terms) -> float:
            return float(sum(map(_total, itertools.repeat(terms), found, examples))) / len(found)

        self.damage: float = (at_first(errors) / max(len(errors), 1)) ** 0.5
        # So the weight says how the two parts compare when training starts.
        self._weight = plan.features * at_first(self._outer) / max(at_first(self._inner), 1e-12)

    def forward(self, lesson: Lesson, blockwise: bool) -> Tensor:
        """With ``blockwise`` no gradient crosses a feature, so each block learns on its own."""
        values = self._values(lesson, self._cuts, blockwise)
        loss = _total(self._outer, values, lesson)
        loss = loss + self._weight * _total(self._inner, values, lesson)
        if rank_count() > 1 or not loss.requires_grad:
            # A lesson may miss weights, as in an If. The processes wait for a gradient for each.
            loss = loss + 0 * sum(parameter.sum() for parameter in self.parameters())
        return loss

    @torch.no_grad()
    def output_loss(self, lessons: Iterable[Lesson]) -> float:
        """The loss of the outputs alone, summed over the lessons."""
        return sum(float(_total(self._outer, self._values(x, [], False), x)) for x in lessons)

    def _values(self, lesson: Lesson, inner: list[str], blockwise: bool) -> dict[str, Tensor]:
        graph, given = self.student.graph, dict(lesson.inputs)
        if not blockwise:
            return graph.run(given, inner + self._names)
        values: dict[str, Tensor] = {}
        for name in inner:
            values |= graph.run(given, [name])
            given[name] = values[name].detach()
        return values | graph.run(given, self._names)


def _total(terms: _Terms, values: dict[str, Tensor], lesson: Lesson) -> Tensor:
    """An output whose length depends on the data, such as kept boxes, counts where it agrees."""
    losses = (
        loss(values[name].float(), lesson.targets[name], lesson)
        for name, loss in terms
        if values[name].shape == lesson.targets[name].shape
    )
    return sum(losses, torch.zeros(()))
