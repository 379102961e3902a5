"""``clean``: make the graph canonical, so that no later pass meets an exporter's habits."""

from __future__ import annotations

import onnx_ir as ir

from onnxshrink.context import Context, remember_names
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.graph.edit import remove_unused

from .affine import fold_affine
from .dead_channels import drop_dead_channels
from .gemm import normalise_gemms
from .pooling import normalise_pools
from .positions import narrow_positions
from .reshapes import simplify_reshapes
from .structure import name_nodes, simplify


class Clean(Pass):
    """Tidy the graph without changing what it computes. It always runs first.

    Inlines functions, lifts and folds constants without growing the file, folds batch norm and
    constant scales into layers, normalises Gemm, sorts and names nodes, and drops dead code.
    Where only a few positions of a tensor are read, it computes only those. Channels that
    are provably constant or unread are dropped.
    """

    name = "clean"
    stage = Stage.LOSSLESS

    def run(self, model: ir.Model, context: Context) -> Outcome:
        simplify(model)
        name_nodes(model)
        remember_names(model)
        normalise_gemms(model)
        normalise_pools(model)
        changed = fold_affine(model)
        remove_unused(model)
        normalise_gemms(model)  # Folding has given some products a bias.
        narrow_positions(model)
        simplify_reshapes(model)
        changed |= drop_dead_channels(model, context)
        return Outcome(model, changed)
