"""The order in which each group's units go, and the error that this leaves in its readers."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxshrink.calibration.layerwise import LayerwiseCalibrator, can_fit
from onnxshrink.channels.groups import Group, Tap
from onnxshrink.core.context import Context
from onnxshrink.layers.recurrent import affine
from onnxshrink.solve.moments import Moments
from onnxshrink.solve.select import Reader, invert, select
from onnxshrink.utils.arrays import Array

from .analysis import PruningAnalysis

type Score = Literal["auto", "error", "l1", "l1-in", "l1-out"]

#: Choosing among thousands of inputs takes more rows than a usual fit does.
EFFORT = 2.5


@dataclass(frozen=True)
class Fit:
    """What data has shown of one reader of a group, for each of its Conv groups or directions."""

    problems: list[Reader]  #: In units of the variance of the layer's output.
    scale: float  #: The factor by which the problems' weights exceed the layer's.
    mean_x: Array
    mean_y: Array


@dataclass(frozen=True)
class Ranking:
    order: Array  #: The units, from the first to go to the last.
    errors: Array  #: The relative squared error that each adds in its turn.
    fits: dict[Tap, Fit] = field(default_factory=dict)
    mean: Array | None = None  #: The mean output of the group's last reader.

    def error(self, kept: int) -> float:
        return float(self.errors[: len(self.order) - kept].sum())


type Rankings = dict[str, Ranking]  #: By the name of the group.


def rank(
    analysis: PruningAnalysis,
    score: Score,
    context: Context,
    calibrator: LayerwiseCalibrator | None = None,
) -> Iterator[tuple[Group, Ranking]]:
    """Each group with its ranking, as soon as that is known. ``calibrator`` may be shared."""
    if score == "error":
        return _by_error(analysis, context, calibrator)
    return ((group, _by_magnitude(group, score)) for group in analysis.groups)


def _by_magnitude(group: Group, score: Score) -> Ranking:
    sides = {"l1-in": group.writers, "l1-out": group.readers}
    taps = sides.get(score, group.writers + group.readers)
    sums = np.sum([np.abs(tap.weights()).sum(axis=1) for tap in taps], axis=0)
    order = np.argsort(sums, kind="stable")
    return Ranking(order, _shares(sums[order]))


def _shares(sizes: Array) -> Array:
    """Each unit's share of the summed squares."""
    energies = np.nan_to_num(sizes).astype(float) ** 2
    shares: Array = energies / max(float(energies.sum()), 1e-300)
    return shares


def _by_error(
    analysis: PruningAnalysis, context: Context, calibrator: LayerwiseCalibrator | None
) -> Iterator[tuple[Group, Ranking]]:
    """Rank all groups in one calibration run, each once its last reader has been seen."""
    job, calibrator = context.job, calibrator or context.calibrator(analysis.model, None, EFFORT)
    assert calibrator is not None
    taps: defaultdict[str, list[tuple[Group, Tap]]] = defaultdict(list)
    for group in analysis.groups:
        for tap in group.readers:
            taps[tap.layer.name].append((group, tap))
    fits: defaultdict[Group, dict[Tap, Fit]] = defaultdict(dict)
    layers = [affine(layer) for layer in analysis.layers if layer.name in taps]
    for layer in job.track(layers, "Ranking channels"):
        moments = calibrator.moments(layer) if can_fit(layer, analysis.model) else None
        whole = None if moments is None else _fit(moments)
        for group, tap in taps[layer.name]:
            if whole is not None:
                problems = [problem.over(tap.inputs()) for problem in whole.problems]
                fits[group][tap] = Fit(problems, whole.scale, whole.mean_x, whole.mean_y)
            if tap is group.readers[-1]:
                yield group, _select(group, fits.pop(group, {}))


def _fit(moments: Moments) -> Fit:
    weight, damped = moments.weight, moments.damped()
    size = float(np.einsum("gii->gi", damped).mean())  # Keeps the inverse well inside float32.
    scale = (size / max(float(np.vdot(damped @ weight, weight)), 1e-30)) ** 0.5
    problems = [Reader(invert(h / size), w * scale) for h, w in zip(damped, weight, strict=True)]
    return Fit(problems, scale, moments.mean_x, moments.mean_y)


def _select(group: Group, fits: dict[Tap, Fit]) -> Ranking:
    own = np.zeros(group.size)
    for tap in group.readers:
        if tap not in fits:  # As if its inputs were uncorrelated and alike.
            own += tap.share * _shares(np.linalg.norm(tap.weights(), axis=1))
    order, errors = select([problem for fit in fits.values() for problem in fit.problems], own)
    last = fits.get(group.readers[-1])
    return Ranking(order, errors, fits, None if last is None else last.mean_y.ravel())
