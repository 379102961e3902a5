"""Which passes can work on which layers, judged from the graph alone.

A pass tells by a class method ``applies(model, context)``, which gives for each layer of the
cleaned model the reason against it, or None. Without one, a grid takes any float weight.
"""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from onnxshrink import pipeline
from onnxshrink.context import Context
from onnxshrink.contract import Stage
from onnxshrink.graph.channels.groups import Channels
from onnxshrink.graph.layers import Kind, Layer, find_layers
from onnxshrink.job import Job


def applicable(model: ir.Model, job: Job, notes: list[str]) -> dict[str, dict[str, str | None]]:
    """For each pass and each layer with float weights: why the pass cannot take it, or None."""
    context = Context(job, None)
    cleaned = pipeline.build_pipeline("clean")[0].run(model.clone(), context).model
    layers = find_layers(cleaned)
    found = {
        "svd": {layer.name: _unfactorable(layer) for layer in layers},
        "prune": _unprunable(cleaned, layers, context),
    }
    for name in pipeline.pass_names():
        try:
            kind = pipeline.pass_class(name)
        except Exception as error:  # Any package may offer a pass, and this one was not asked for.
            notes.append(f"The pass {name} cannot be loaded: {error}.")
            continue
        if (hook := getattr(kind, "applies", None)) is not None:
            found[name] = hook(cleaned, context)
        elif kind.stage is Stage.GRID and name != "auto":
            found[name] = dict.fromkeys(layer.name for layer in layers)
    known = {node.name for node in model.graph.all_nodes()}
    names = {layer.name: _name_in_file(layer, known) for layer in layers}
    return {
        name: {names[layer]: why for layer, why in reasons.items() if layer in names}
        for name, reasons in found.items()
    }


def _name_in_file(layer: Layer, known: set[str | None]) -> str:
    names = layer.node.name or "", *layer.weight.meta.get("names", ())
    return next((name for name in names if name in known), layer.name)


def _unfactorable(layer: Layer) -> str | None:
    if layer.kind is Kind.OTHER:
        return "of a kind that has no split"
    if layer.layout.groups > 1:
        return "grouped or depthwise"
    rank_one = layer.layout.fan_in + layer.layout.channels
    return "no cheaper when split" if rank_one >= layer.layout.size else None


def _unprunable(model: ir.Model, layers: list[Layer], context: Context) -> dict[str, str | None]:
    """A layer can shrink if any group of channels that it writes or reads can."""
    blocks: defaultdict[str, list[str | None]] = defaultdict(list)
    for group in Channels(model, context.shapes(model), layers).groups if layers else ():
        for tap in (*group.writers, *group.readers):
            blocks[tap.layer.name].append(group.blocked)
    reasons = {layer.name: blocks[layer.name] or ["no channels to remove"] for layer in layers}
    return {name: None if None in each else each[-1] for name, each in reasons.items()}
