"""Choosing which weights become circulant, and at what block."""

from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from onnxshrink.graph.edit import content
from onnxshrink.graph.segment import ancestors
from onnxshrink.layers.layer import find_layers
from onnxshrink.solve.circulant import BlockCirculant

from ..gridding import TOO_SMALL
from .weight import CirculantWeight

DEFAULT_BLOCK = 16
_OVERHEAD_BYTES = 3000  # The nodes that replace a layer add about this much to the file.
_SMALL_HEAD = 0.1  # A last layer is small below this share of all weights that could be circulant.


@dataclass(frozen=True)
class Blocking:
    """What one weight becomes."""

    target: CirculantWeight
    block: int
    exact: BlockCirculant | None  #: The structure that the weight already has at this block.


def choose_blocks(
    model: ir.Model,
    targets: list[CirculantWeight],
    block: int | Literal["full"] | None,
    stated: bool,
    untrained: bool,
) -> tuple[list[Blocking], dict[str, str]]:
    """The plans, and for each layer without one the reason.

    If any option is ``stated``, it is enough that fewer numbers are stored. ``untrained`` says that
    the result must meet the budget as this pass leaves it.
    """

    def gains(target: CirculantWeight, size: int) -> bool:
        saved = (target.layer.layout.size - size) * content(target.layer.weight).itemsize
        return bool(saved > (0 if stated else _OVERHEAD_BYTES))

    exact = [target.exact() for target in targets]
    only_exact = block is None and untrained
    only_exact &= any(e and gains(t, e.size) for t, e in zip(targets, exact, strict=True))
    feeding = set(ancestors(layer.input for layer in find_layers(model)))
    total = sum(target.layer.layout.size for target in targets)
    plans = []
    left: dict[str, str] = {}
    for target, found in zip(targets, exact, strict=True):
        _, inputs, outputs = target.shape
        side = max(inputs, outputs) if block == "full" else block or DEFAULT_BLOCK
        side = min(side, max(inputs, outputs))
        if found and (block is None or found.vectors.size <= target.size(side)):
            plan, size = Blocking(target, found.block, found), found.size
        else:
            plan, size = Blocking(target, side, None), target.size(side)
        # The rows of one block are shifts of each other, which class scores cannot be.
        head = outputs < side and not any(layer.node in feeding for layer in target.readers)
        if not gains(target, size):
            reason = TOO_SMALL
        elif plan.exact is None and only_exact:
            reason = "not circulant, and no training follows"
        elif plan.exact is None and head and target.layer.layout.size < _SMALL_HEAD * total:
            reason = "a small last layer, with fewer outputs than a block"
        else:
            plans.append(plan)
            continue
        left |= dict.fromkeys((layer.name for layer in target.readers), reason)
    return plans, left
