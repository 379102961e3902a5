"""The order in which each group's units go, and the damage that this does."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.context import Context
from onnxshrink.graph.channels.groups import Group, Tap
from onnxshrink.graph.layers import Layer
from onnxshrink.runtime.walk import Walk, can_fit
from onnxshrink.solve.moments import Moments
from onnxshrink.solve.select import Reader, invert, select

from .site import Site

Score: TypeAlias = Literal["auto", "error", "l1", "l1-in", "l1-out"]

#: Choosing among thousands of inputs takes more rows than fitting them does.
EFFORT = 2.0


@dataclass(frozen=True)
class Ranking:
    order: Array  #: The units, from the first to go to the last.
    errors: Array  #: The damage at the model's outputs that each adds in its turn.
    mean: Array | None = None  #: Of the output of the group's last reader, if data has shown it.

    def damage(self, kept: int) -> float:
        return float(self.errors[: len(self.order) - kept].sum())


def rank(site: Site, score: Score, context: Context, weigh: bool) -> dict[str, Ranking]:
    """Unless ``weigh``, damage is not comparable between groups."""
    names = {tap.layer.name for group in site.groups for tap in group.readers}
    readers = [layer for layer in site.layers if layer.name in names]
    weights = context.sensitivities(site.model, readers) if weigh else dict.fromkeys(names, 1.0)
    if score == "error":
        return _by_error(site, readers, weights, context)
    return {group.name: _by_magnitude(group, score, weights) for group in site.groups}


def _by_magnitude(group: Group, score: Score, weights: dict[str, float]) -> Ranking:
    taps = {"l1-in": group.writers, "l1-out": group.readers}.get(
        score, group.writers + group.readers
    )
    sums = np.nan_to_num(sum(np.abs(tap.weights()).sum(axis=1) for tap in taps)).astype(float)
    order = np.argsort(sums, kind="stable")
    total = sum(weights[tap.layer.name] * tap.share for tap in group.readers)
    return Ranking(order, total * _shares(sums[order] ** 2))


def _shares(energies: Array) -> Array:
    shares: Array = energies / max(float(energies.sum()), 1e-30)
    return shares


def _by_error(
    site: Site, layers: list[Layer], weights: dict[str, float], context: Context
) -> dict[str, Ranking]:
    """One walk. A group is ranked once its last reader has been seen, and is then forgotten."""
    job, samples = context.job, context.fit_samples(EFFORT)
    assert samples is not None
    walk = Walk(site.model, None, samples, job.settings.seed)
    taps: defaultdict[str, list[tuple[Group, Tap]]] = defaultdict(list)
    for group in site.groups:
        for tap in group.readers:
            taps[tap.layer.name].append((group, tap))
    problems: dict[str, list[Reader]] = {group.name: [] for group in site.groups}
    own = {group.name: np.zeros(group.size) for group in site.groups}
    rankings = {}
    for layer in job.track(layers, "Ranking channels"):
        moments = walk.moments(layer) if can_fit(layer, site.model) else None
        whole = [] if moments is None else _problems(moments, weights[layer.name])
        for group, tap in taps[layer.name]:
            if whole:
                problems[group.name] += [problem.over(_inputs(tap)) for problem in whole]
            else:
                energies = np.nan_to_num(np.square(tap.weights()).sum(axis=1)).astype(float)
                own[group.name] += weights[layer.name] * tap.share * _shares(energies)
            if tap is group.readers[-1]:
                order, errors = select(problems.pop(group.name), own[group.name])
                mean = None if moments is None else moments.mean_y.ravel()
                rankings[group.name] = Ranking(order, errors, mean)
    return rankings


def _problems(moments: Moments, sensitivity: float) -> list[Reader]:
    """A problem for each group of a layer, in units of damage at the model's outputs."""
    weight, damped = moments.weight, moments.damped()
    variance = float(np.vdot(damped @ weight, weight) + moments.mean_y.size * moments.mean_y.var())
    problems = []
    for covariance, matrix in zip(damped, weight, strict=True):
        size = float(covariance.diagonal().mean())  # Keeps the inverse well inside float32.
        scale = (sensitivity * size / max(variance, 1e-30)) ** 0.5
        problems.append(Reader(invert(covariance / size), matrix * scale))
    return problems


def _inputs(tap: Tap) -> Array:
    """The rows of the layer's matrix that each unit feeds: one for each tap of a kernel."""
    layout = tap.layer.layout
    offsets = np.arange(0, layout.fan_in, layout.shape[tap.axis])
    return (tap.places[:, :, None] + offsets).reshape(len(tap.places), -1)
