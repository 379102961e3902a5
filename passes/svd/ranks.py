"""Choosing ranks. A plan gives each weight a rank, or the reason why it gets none."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.raw_features import UNKNOWN_SCALE, raw_readers
from onnxshrink.contract import Choices
from onnxshrink.core.context import Context
from onnxshrink.layers import cost
from onnxshrink.layers.layer import Kind
from onnxshrink.search.tradeoff import Move, Plan, TradeoffCurve
from onnxshrink.utils.arrays import Array, Shapes
from onnxshrink.utils.errors import UsageError

from .weight import FactorizableWeight

_NOT_CHEAPER = "no cheaper when split"
_TOO_SENSITIVE = "too sensitive to split"
_NOT_LOW_RANK = "not close to low rank, and no data to fit on"
_UNREACHED = "in a branch that the samples are not seen to take"
#: A split must save this share of a layer's cost to be offered to the budget.
_WORTHWHILE = 0.1
#: Synthetic inputs cannot vouch for a split, so without data only this share of a weight's
#: squared singular values may go, unless an amount is stated.
_BLIND_LOSS = 0.02**2
_HIDDEN_ELEMENT = 2 * cost.CONVERSION  # Writing and reading the tensor between the factors.


def if_cheaper(target: FactorizableWeight, rank: int) -> int | str:
    return rank if target.size(rank) < target.layer.layout.size else _NOT_CHEAPER


def _spectra(
    model: ir.Model, targets: dict[str, FactorizableWeight], context: Context
) -> dict[str, Array]:
    job, calibrator = context.job, context.calibrator(model, None, 0.5) if targets else None
    return {
        name: targets[name].spectrum(targets[name].observe(model, calibrator))
        for name in job.track(list(targets), "Measuring spectra")
    }


def by_energy(
    model: ir.Model, targets: dict[str, FactorizableWeight], energy: float, context: Context
) -> Plan[int | str]:
    plan: Plan[int | str] = {}
    for name, spectrum in _spectra(model, targets, context).items():
        least = int(np.searchsorted(spectrum.cumsum(), energy - 1e-9)) + 1
        aligned = if_cheaper(targets[name], least + -least % cost.ALIGNMENT)
        plan[name] = aligned if isinstance(aligned, int) else if_cheaper(targets[name], least)
    return plan


def _aligned(target: FactorizableWeight) -> range:
    return range(cost.ALIGNMENT, target.full_rank, cost.ALIGNMENT)


def cheaper(target: FactorizableWeight) -> list[int]:
    """The ranks that run at full speed and leave fewer weights, from the least."""
    return [rank for rank in _aligned(target) if if_cheaper(target, rank) == rank]


def planned(targets: dict[str, FactorizableWeight], plan: Choices) -> Plan[int | str]:
    """A recipe's ranks, checked, for all targets."""
    for name, rank in plan.items():
        most = (targets[name].layer.layout.size - 1) // targets[name].size(1)
        if rank not in range(1, most + 1):
            raise UsageError(
                f"The recipe gives {name!r} the rank {rank!r}. Give a number from 1 to {most}, "
                "above which a split is no cheaper, or delete the line."
            )
    return {**dict.fromkeys(targets, "not in the plan"), **plan}


def _choices(
    spectrum: Array, sensitivity: float, ranks: Iterable[int], price: Callable[[int | None], float]
) -> list[Move[int | str]]:
    lost = spectrum[::-1].cumsum()[::-1]
    splits = [Move[int | str](r, price(r), sensitivity * float(lost[r])) for r in ranks]
    return [Move(_TOO_SENSITIVE if splits else _NOT_CHEAPER, price(None), 0.0), *splits]


def _size(target: FactorizableWeight, rank: int | None) -> float:
    return target.layer.layout.size if rank is None else target.size(rank)


def _time(target: FactorizableWeight, rank: int | None, shapes: Shapes) -> float:
    total = 0.0
    for layer in target.readers:
        positions = cost.float_uses(layer, shapes)
        if rank is None or target.stored_only:
            total += cost.float_time(layer, shapes)
        elif layer.kind is Kind.EMBEDDING:
            total += 2 * cost.NODE + positions * rank * layer.layout.fan_in
        else:
            # The first half of a spatial split is not yet strided along the columns.
            stride = layer.node.attributes.get_ints("strides", [1])[-1] if target.width > 1 else 1
            each = stride * (target.sides[0] + _HIDDEN_ELEMENT) + target.sides[1]
            total += 2 * cost.NODE + positions * rank * each
    return total


def _sensitivities(
    model: ir.Model, targets: Iterable[FactorizableWeight], context: Context
) -> dict[str, float]:
    readers = [target.readers for target in targets]
    names = {layer.name for layers in readers for layer in layers}
    found = context.sensitivities(model, [x for x in context.layers(model)[0] if x.name in names])
    return {layers[0].name: sum(found[layer.name] for layer in layers) for layers in readers}


def by_ratio(
    model: ir.Model, targets: dict[str, FactorizableWeight], ratio: float, context: Context
) -> tuple[Plan[int | str], list[str]]:
    """The ranks of least error that keep this share of the weights, and any notes."""
    spectra = _spectra(model, targets, context)
    blind = context.job.calibration is None
    weights = (
        dict.fromkeys(targets, 1.0) if blind else _sensitivities(model, targets.values(), context)
    )
    # Ranks below the alignment are slow for their size, so they are a last resort.
    for small in ((), (1, 2, 4, 8)):
        curve = TradeoffCurve(
            {
                name: _choices(
                    spectra[name],
                    weights[name],
                    [r for r in (*small, *_aligned(target)) if if_cheaper(target, r) == r],
                    partial(_size, target),
                )
                for name, target in targets.items()
            }
        )
        if (point := curve.point_within_cost(ratio * curve.costs[0])) is not None:
            return curve.plan(point), []
    least = curve.costs[-1] / curve.costs[0]
    return curve.plan(curve.top), [f"svd cannot keep less than {least:.3f} of the weights."]


def within_budget(
    model: ir.Model, targets: dict[str, FactorizableWeight], context: Context
) -> dict[str, list[Move[int | str]]]:
    """For each weight, the splits that serve the run's goal."""
    for_size = context.job.settings.goal == "size"
    times = partial(_time, shapes=context.shapes(model))
    price = _size if for_size else times
    ranks = {
        name: [
            rank
            for rank in cheaper(target)
            if price(target, rank) <= (1 - _WORTHWHILE) * price(target, None)
            and not context.keep_kernels
        ]
        for name, target in targets.items()
    }
    reasons, unreached = dict.fromkeys(targets, _NOT_CHEAPER), context.job.unreached(model)
    for name, target in targets.items():
        if any(layer.name in unreached for layer in target.readers):
            ranks[name], reasons[name] = [], _UNREACHED
    spectra = _spectra(model, {name: t for name, t in targets.items() if ranks[name]}, context)
    if context.job.calibration is None:
        raw = raw_readers(model)
        for name, spectrum in spectra.items():
            ranks[name] = [rank for rank in ranks[name] if spectrum[rank:].sum() <= _BLIND_LOSS]
            reasons[name] = _NOT_LOW_RANK
            if any(layer.node in raw for layer in targets[name].readers):
                ranks[name], reasons[name] = [], UNKNOWN_SCALE
    weights = _sensitivities(model, (t for name, t in targets.items() if ranks[name]), context)
    return {
        name: _choices(spectra[name], weights[name], ranks[name], partial(price, target))
        if ranks[name]
        else [Move(reasons[name], 0.0, 0.0)]
        for name, target in targets.items()
    }
