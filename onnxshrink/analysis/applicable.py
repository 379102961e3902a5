"""Which passes can work on which layers, judged from the graph alone."""

import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.core.job import Job
from onnxshrink.layers.layer import ORIGINAL_NAMES, Layer, find_layers
from onnxshrink.pipeline import parsing
from onnxshrink.utils.errors import UsageError


def applicable(model: ir.Model, job: Job, notes: list[str]) -> dict[str, dict[str, str | None]]:
    """For each pass and each layer with float weights: why the pass cannot take it, or None."""
    context = Context(job, None)
    cleaned = parsing.build_pipeline("clean")[0].run(model.clone(), context).model
    layers = find_layers(cleaned)
    found = {}
    for name in parsing.pass_names():
        try:
            kind = parsing.pass_class(name)
        except UsageError as error:  # A broken plugin must not stop inspect.
            notes.append(str(error))
            continue
        if reasons := kind.applies(cleaned, context):
            found[name] = reasons
    known = {node.name for node in model.graph.all_nodes()}
    names = {layer.name: _name_in_file(layer, known) for layer in layers}
    return {
        name: {names[layer]: why for layer, why in reasons.items() if layer in names}
        for name, reasons in found.items()
    }


def _name_in_file(layer: Layer, known: set[str | None]) -> str:
    names = layer.node.name or "", *ORIGINAL_NAMES.get(layer.weight)
    return next((name for name in names if name in known), layer.name)
