"""Grids in torch: forward they round, backward they pass the gradient straight through.

This is the only training code that knows what kinds of grid there are.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from onnxshrink.graph.fake import WeightGrid
from onnxshrink.solve.grids import PAIR_LIMIT
from onnxshrink.train.module import Scale
from onnxshrink.train.tensors import to_array, to_tensor

_BIAS_LIMIT = 2**30  # Half of int32. The rest is for the sum of products.


def straight_through(rounded: Tensor, exact: Tensor) -> Tensor:
    """Exactly the values of ``rounded``, with the gradient of ``exact``."""
    return rounded.detach() + (exact - exact.detach())


class Rounding(nn.Module):
    """Puts a weight on an integer grid whose scales are trained.

    Codes are always found with the scales that training began with. Otherwise each change of a
    scale would round all of its weights again, and undo their error feedback.
    """

    def __init__(self, gridded: WeightGrid) -> None:
        super().__init__()
        self._gridded, grid = gridded, gridded.grid
        self.scale = Scale(to_tensor(grid.scale).reshape(-1, 1))
        zero = to_tensor(grid.zero).reshape(-1, 1).float()
        self.low, self.high = nn.Buffer(grid.low - zero), nn.Buffer(grid.high - zero)

    def forward(self, weight: Tensor) -> Tensor:
        layout = self._gridded.layout
        moved = weight.permute(layout.axes)
        exact = moved.reshape(layout.channels, -1) / self.scale.initial
        codes = exact.detach().round().clamp_(self.low, self.high)
        if self._gridded.grid.paired:
            _hold_pair_rule(codes)
        values: Tensor = straight_through(codes, exact) * self.scale()
        return values.reshape(moved.shape).permute(np.argsort(layout.axes).tolist())

    def round_bias(self, bias: Tensor, input_scale: Tensor) -> Tensor:
        """The bias as the int32 that an integer kernel adds to its sums."""
        step = (input_scale * self.scale().reshape(-1)).detach()
        return straight_through((bias / step).round().clamp(-_BIAS_LIMIT, _BIAS_LIMIT) * step, bias)

    def trained(self) -> WeightGrid:
        """The grid on which the results of ``forward`` now lie."""
        grid = self._gridded.grid
        scale = to_array(self.scale()).reshape(grid.scale.shape)
        return replace(self._gridded, grid=replace(grid, scale=scale))


def _hold_pair_rule(codes: Tensor) -> None:
    """Both codes of a pair that could saturate give way by half."""
    end = codes.shape[1] // 2 * 2
    first, second = codes[:, 0:end:2], codes[:, 1:end:2]
    excess = torch.nn.functional.softshrink(first + second, PAIR_LIMIT)
    half = (excess / 2).floor_()
    first -= half
    second -= excess - half
