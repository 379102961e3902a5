"""Carrying out a plan on a copy of the model: cut, drop branches, then refit what is left."""

from collections import Counter

import onnx_ir as ir

from onnxshrink.calibration.layerwise import can_fit
from onnxshrink.contract import Choices, Outcome
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, name_of, remove_unused
from onnxshrink.layers.layer import Layer, find_layers
from onnxshrink.layers.recurrent import affine
from onnxshrink.search.tradeoff import Plan
from onnxshrink.utils.arrays import Array

from .analysis import PruningAnalysis
from .scores import EFFORT, Ranking, Rankings

_KEPT_WHOLE = "no width worth removing at this amount"


def rebuild(
    original: PruningAnalysis, rankings: Rankings, context: Context, refit: bool, plan: Plan[int]
) -> Outcome:
    analysis = PruningAnalysis.of(original.model.clone(), context, original.shapes)
    ends = {name: end for name, end in analysis.branch_ends().items() if not plan[name]}
    offsets = {name: _offset(end, rankings[name]) for name, end in ends.items()}
    doomed = {
        group.name: rankings[group.name].order[: group.size - plan[group.name]]
        for group in analysis.groups
        if 0 < plan[group.name] < group.size
    }
    outputs = {name: end.output for name, end in ends.items()}
    masks = analysis.channels.remove(doomed)
    editor = Editor(analysis.model)
    for name, end in ends.items():
        offset = offsets[name][masks.get(end.name, slice(None))]
        _drop_branch(
            editor, end, outputs[name], offset, len(analysis.shapes[name_of(outputs[name])])
        )
    remove_unused(analysis.model)
    changed = _changes(analysis, plan)
    if refit and changed:
        refitted = _refit(analysis, original.model, masks, changed, context)
        changed = dict.fromkeys(refitted, "refitted") | changed
    reasons = original.reasons(_KEPT_WHOLE)
    untouched = {name: why for name, why in reasons.items() if name not in changed}
    cut: Choices = {g.name: plan[g.name] for g in original.groups if plan[g.name] < g.size}
    return Outcome(analysis.model, changed, untouched, plan=cut)


def _offset(end: Layer, ranking: Ranking) -> Array:
    """The constant that best stands in for a branch."""
    return end.bias().ravel() if ranking.mean is None else ranking.mean


def _drop_branch(editor: Editor, end: Layer, output: ir.Value, offset: Array, rank: int) -> None:
    spatial = (1,) * (rank - 2) if end.channel_axis == 1 else ()
    offset = offset.reshape(-1, *spatial).astype(end.dtype.numpy())
    output.replace_all_uses_with(editor.constant(end.node.graph, offset, f"{end.name}/mean"))


def _changes(analysis: PruningAnalysis, plan: Plan[int]) -> dict[str, str]:
    lost: dict[str, Counter[str]] = {"inputs": Counter(), "outputs": Counter()}
    widths = {}
    for group in analysis.groups:
        for side, taps in (("inputs", group.readers), ("outputs", group.writers)):
            for tap in taps:
                lost[side][tap.layer.name] += (group.size - plan[group.name]) * tap.places.shape[1]
                widths[side, tap.layer.name] = tap.layer.layout.shape[tap.axis]
    changes = {}
    for layer in analysis.layers:
        parts = [
            f"{widths[side, layer.name] - count} of {widths[side, layer.name]} {side}"
            for side, counts in lost.items()
            if (count := counts[layer.name])
        ]
        if layer.node.graph is None:
            changes[layer.name] = "removed with its residual branch"
        elif parts:
            changes[layer.name] = ", ".join(parts)
    return changes


def _refit(
    analysis: PruningAnalysis,
    reference: ir.Model,
    masks: dict[str, Array],
    cut: dict[str, str],
    context: Context,
) -> list[str]:
    """Fit each layer behind the first cut to its outputs in ``reference``. Returns their names."""
    job, model = context.job, analysis.model
    if (calibrator := context.calibrator(model, reference, EFFORT)) is None:
        return []
    first = next(place for place, layer in enumerate(analysis.layers) if layer.name in cut)
    names = {layer.name for layer in analysis.layers[first + 1 :]}
    layers = [x for x in map(affine, find_layers(model)) if x.name in names and can_fit(x, model)]
    editor, refitted = Editor(model), []
    for layer in job.track(layers, "Refitting layers"):
        if (moments := calibrator.moments(layer, masks.get(layer.name))) is None:
            continue
        biased = layer.has_bias or layer.name in cut
        weight = (moments if biased else moments.through_origin()).refit()
        layer.set_matrix(weight)
        if biased:
            layer.set_bias(editor, moments.bias(weight))
        refitted.append(layer.name)
    return refitted
