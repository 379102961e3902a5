"""A much thinner copy of the model as a cheap stage, grafted beside the model itself."""

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.core.job import Job
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import Editor, content, name_of
from onnxshrink.graph.meta import copy_meta
from onnxshrink.graph.segment import ancestors
from onnxshrink.io.opset import opset
from onnxshrink.layers.layer import Kind, find_layers

from ..clean import Clean
from ..gridding import require_opset
from ..prune import Prune
from ..quant import Quant
from .trunk import Exit, Trunk, find_trunk

NAME = "a thin copy"
_MOST_SAMPLES = 1280
_SAME_TABLE = 0.05  # Two roundings of one table differ by less than this share of its size.
#: By original and by the share that is kept. A search may ask for the same copy again.
_COPIES = WeakKeyDictionary[ir.Model, dict[float, ir.Model]]()


def split(samples: Samples) -> tuple[Samples, Samples]:
    """The samples that the copy is fitted on, and the others, on which it can be trusted or not."""
    count = min(len(samples) // 2, _MOST_SAMPLES)
    return samples.head(count), samples.pick(range(count, len(samples)))


def with_thin_copy(trunk: Trunk, job: Job, keep: float) -> Trunk:
    """The trunk with one more exit, at the end of a copy that keeps this share of its channels."""
    context, known = Context(job, None), _COPIES.setdefault(job.original, {})
    if keep not in known:
        model = job.original
        for step in (Clean(), Prune(keep=keep), Quant(rounding="nearest")):
            model = step.run(model.clone(), Context(job, None)).model
        known[keep] = model
    model = known[keep].clone()
    require_opset(model, context, opset(trunk.model))
    thin = find_trunk(model, context)
    if isinstance(thin, str) or not thin.exits or opset(thin.model) != opset(trunk.model):
        return trunk
    # The last features hold little but the answer, so unlike inputs are told by earlier ones.
    last, tokens = thin.exits[-1], [x for x in thin.exits if len(thin.shapes[x.value]) > 2]
    whole = trunk.model.clone()
    names = _graft(whole, thin.model, last.value)
    watched = replace(tokens[-1], value=names[tokens[-1].value]) if tokens else None
    at = Exit(NAME, names[last.value], last.channels_first, watched=watched)
    return replace(trunk, model=whole, shapes=context.shapes(whole), exits=[*trunk.exits, at])


def _graft(model: ir.Model, other: ir.Model, wanted: str) -> dict[str, str]:
    """Add the nodes that compute a value of another model. Returns the new names of the values.

    Both read the same inputs, and the same embedding tables.
    """
    editor, graph = Editor(model), model.graph
    twins: dict[ir.Value | None, ir.Value] = dict(
        zip(other.graph.inputs, graph.inputs, strict=True)
    )
    for layer in find_layers(other):
        own = graph.initializers.get(name_of(layer.weight))
        if layer.kind is Kind.EMBEDDING and own is not None and own.shape == layer.weight.shape:
            difference = np.linalg.norm(content(own) - content(layer.weight))
            if difference <= _SAME_TABLE * np.linalg.norm(content(own)):
                twins[layer.weight] = own
    last = graph[-1]
    for node in ancestors(x for each in other.graph for x in each.outputs if x.name == wanted):
        for value in node.inputs:
            if value is not None and value not in twins:
                twins[value] = editor.constant(graph, content(value), name_of(value))
                copy_meta(value, twins[value])
        twin = editor.copy(last, node, [twins.get(value) for value in node.inputs])
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            twins[old], new.type, new.shape = new, old.type, old.shape
    return {name_of(old): name_of(new) for old, new in twins.items() if old is not None}
