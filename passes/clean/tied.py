"""Storing tied weights once.

Exporters write a language model's head as a transposed copy of its embedding table. Layers whose
matrices are equal, as they are or transposed, read one of them: the table, if there is one.
onnxruntime transposes it once, at load.
"""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, content, name_of, remove_unused
from onnxshrink.graph.expressions import SMALL
from onnxshrink.layers.layer import ORIGINAL_NAMES, Kind, find_layers


def tie_weights(model: ir.Model) -> dict[str, str]:
    """Returns a line for each layer that now reads another's weight."""
    layers = sorted(find_layers(model), key=lambda layer: layer.kind is not Kind.EMBEDDING)
    kept: defaultdict[Hashable, list[ir.Value]] = defaultdict(list)
    editor, twins = Editor(model), {}
    for weight in dict.fromkeys(layer.weight for layer in layers):
        array = content(weight)
        if array.ndim != 2 or array.nbytes <= SMALL or weight.is_graph_output():
            continue
        # A matrix and its transpose have the same diagonal, and other matrices hardly ever do.
        alike = kept[weight.graph, array.dtype, array.size, array.diagonal().tobytes()]
        if twin := next((each for each in alike if _tie(editor, weight, each)), None):
            twins[weight] = twin
        else:
            alike.append(weight)
    remove_unused(model)
    return {x.name: f"shares {name_of(twins[x.weight])}" for x in layers if x.weight in twins}


def _tie(editor: Editor, weight: ir.Value, twin: ir.Value) -> bool:
    """Give the weight's readers the twin, if that holds the same numbers."""
    if np.array_equal(content(weight), content(twin)):
        source = twin
    elif np.array_equal(content(weight), content(twin).T):
        assert twin.graph is not None
        source = editor.op(twin.graph[0], "Transpose", twin, perm=(1, 0))
        source.type, source.shape = weight.type, weight.shape
    else:
        return False
    weight.replace_all_uses_with(source)
    ORIGINAL_NAMES.set(twin, ORIGINAL_NAMES.get(twin) + ORIGINAL_NAMES.get(weight))
    return True
