"""Finding the branches that samples never take, in which no error can be measured."""

import onnx_ir as ir

from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import in_main_graph, is_constant, is_op, required
from onnxshrink.graph.segment import subgraphs
from onnxshrink.layers.layer import Layer, layers_in


def unreached_layers(model: ir.Model, samples: Samples, surely: bool = False) -> list[Layer]:
    """The layers that none of the samples is known to run.

    A condition inside a subgraph cannot be watched, so neither of its branches counts as taken
    or, with ``surely``, both do.
    """
    cache: ActivationCache | None = None
    untaken: list[ir.Graph] = []
    for node in model.graph.all_nodes():
        if not is_op(node, "If") or not layers_in(subgraphs(node)):
            continue
        taken = {True, False} if surely else set()
        if in_main_graph(node, model) and not is_constant(condition := required(node, 0)):
            cache = cache or ActivationCache(model, samples)
            taken = {bool(each) for each in cache.fetch(condition)[0]}
        branches = {True: "then_branch", False: "else_branch"}
        untaken += [node.attributes[branches[side]].as_graph() for side in branches.keys() - taken]
    return layers_in(untaken)
