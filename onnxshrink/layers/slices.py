"""Processing a large weight of a big model in slices of output channels, to save memory.

The work on a weight takes several copies of it, for which memory has no room if that one weight
is much of the model, as an embedding table often is.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from onnxshrink.graph.edit import content
from onnxshrink.graph.paging import IN_BIG_MODEL
from onnxshrink.layers.layout import Layout
from onnxshrink.solve.grids import QuantParams
from onnxshrink.utils.arrays import Array

#: The number of weights in one slice.
ENTRIES = 1 << 22


def is_sliced(weight: ir.Value, layout: Layout) -> bool:
    return IN_BIG_MODEL.get(weight.graph) and layout.groups == 1 and layout.size > ENTRIES


def map_channels(
    weight: ir.Value,
    layout: Layout,
    change: Callable[[Array, slice], Array],
    dtype: DTypeLike,
    least: int = 1,
) -> Array:
    """A tensor like the weight, made of what ``change`` returns for each slice of its matrix.

    A slice has at least ``least`` channels. The weight's pages are let go after each.
    """
    width = max(ENTRIES // layout.fan_in, least) if is_sliced(weight, layout) else layout.channels
    result = np.empty(layout.shape, dtype)
    for start in range(0, layout.channels, width):
        channels = slice(start, start + width)
        index = (*[slice(None)] * layout.channel_axis, channels)
        part = replace(layout, shape=result[index].shape)
        matrix = part.to_matrix(content(weight)[index]).astype(np.float32, copy=False)
        result[index] = part.to_tensor(change(matrix, channels))
    return result


def grid_for(grid: QuantParams, channels: slice) -> QuantParams:
    """The part of a grid that a slice lies on."""
    if grid.scale.shape[2] == 1:
        return grid
    return replace(grid, scale=grid.scale[..., channels], zero=grid.zero[..., channels])


def joined(grids: Sequence[QuantParams]) -> QuantParams:
    """The grids of all slices as one. They must have the same codes."""
    scale = np.concatenate([grid.scale for grid in grids], axis=2)
    return replace(grids[0], scale=scale, zero=np.concatenate([g.zero for g in grids], axis=2))
