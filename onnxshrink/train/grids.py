"""Fake quantization of weights for QAT: round forward, and pass the gradient straight through.

This is the only training code that knows what kinds of grid there are.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from onnxshrink.layers.fake_quant import WeightGrid
from onnxshrink.solve.grids import PAIR_LIMIT, bias_codes, pairs
from onnxshrink.train.module import Scale
from onnxshrink.train.tensors import to_array, to_tensor
from onnxshrink.utils.arrays import Array

_BIAS_BITS = 31  # A bias may take half of int32's range. The rest is for the sum of products.
#: The latent weight behind a sign gets a gradient only within this many scales of zero.
SIGN_REACH = 2.0


def straight_through(rounded: Tensor, exact: Tensor) -> Tensor:
    """Exactly the values of ``rounded``, with the gradient of ``exact``."""
    return rounded.detach() + (exact - exact.detach())


class _OnGrid(torch.autograd.Function):
    """``codes * scale``, as if the codes were ``weight / first``. Written out, this takes half
    as many sweeps over the weight, which is most of a step for a wide layer.
    """

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        scale: Tensor,
        first: Tensor,
        codes: Tensor,
        passing: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(scale / first, codes, passing)
        return codes * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        growth, codes, passing = ctx.saved_tensors
        of_weight, of_scale = gradient * growth, None
        if ctx.needs_input_grad[1]:
            of_scale = (gradient * codes).sum_to_size(growth.shape)
        return of_weight if passing is None else of_weight.mul_(passing), of_scale, None, None, None


class Frozen(nn.Module):
    """Holds some entries of a weight at their first values, whatever moves the parameter."""

    def __init__(self, weight: Tensor, frozen: Array) -> None:
        super().__init__()
        self.values, self.mask = nn.Buffer(weight.detach().clone()), nn.Buffer(to_tensor(frozen))

    def forward(self, weight: Tensor) -> Tensor:
        return torch.where(self.mask, self.values, weight)


class Rounding(nn.Module):
    """Puts a weight on a grid whose scales are trained.

    Codes are always found with the scales that training began with. Otherwise each change of a
    scale would round all of its weights again, and undo their error feedback.
    """

    def __init__(self, gridded: WeightGrid) -> None:
        super().__init__()
        self._gridded, grid = gridded, gridded.grid

        def by_channel(array: Array) -> Tensor:
            return to_tensor(array).float().transpose(1, 2).flatten(0, 1)

        scale, zero = by_channel(grid.scale), by_channel(grid.zero)[..., None]
        self.first = nn.Buffer(scale[..., None].clone(), persistent=False)
        self._learnt = None if grid.pinned else Scale(scale)
        self.low, self.high = nn.Buffer(grid.low - zero), nn.Buffer(grid.high - zero)
        self.sizes = nn.Buffer(torch.tensor(grid.magnitudes, dtype=torch.float32), persistent=False)

    def scale(self) -> Tensor:
        if self._learnt is None:
            return self.first
        scale: Tensor = self._learnt()[..., None]
        narrow = self._gridded.grid.narrow  # A narrow grid's scales are stored as bfloat16.
        return straight_through(scale.bfloat16().float(), scale) if narrow else scale

    def forward(self, weight: Tensor) -> Tensor:
        layout, grid = self._gridded.layout, self._gridded.grid
        moved = weight.permute(layout.axes)
        rows = moved.reshape(layout.channels, -1)
        if extra := -layout.fan_in % (grid.block or 1):
            rows = functional.pad(rows, (0, extra))
        blocks = rows.reshape(layout.channels, self.first.shape[1], -1)
        codes, passing = self._codes(blocks.detach() / self.first)
        values = _OnGrid.apply(blocks, self.scale(), self.first, codes, passing).flatten(1)
        rounded: Tensor = (values[:, :-extra] if extra else values).reshape(moved.shape)
        return rounded.permute(np.argsort(layout.axes).tolist())

    def _codes(self, steps: Tensor) -> tuple[Tensor, Tensor | None]:
        """The nearest codes and, unless all do, where gradients pass. Overwrites ``steps``."""
        grid = self._gridded.grid
        if grid.magnitudes == (1,):
            return torch.ones(()).to(steps).copysign(steps), steps.abs_().lt_(SIGN_REACH)
        if grid.magnitudes:
            borders = (self.sizes[1:] + self.sizes[:-1]) / 2
            places = torch.bucketize(steps.abs().contiguous(), borders, right=True)
            return self.sizes[places].copysign_(steps), None
        codes = steps.round_().clamp_(self.low, self.high)
        if grid.paired:
            _hold_pair_rule(codes[:, 0])
        return codes, None

    def round_bias(self, bias: Tensor, input_scale: Tensor) -> Tensor:
        """The bias as the int32 that an integer kernel adds to its sums."""
        step = (input_scale * self.scale().reshape(-1)).detach()
        return straight_through(bias_codes(bias, step, _BIAS_BITS) * step, bias)

    def trained(self) -> WeightGrid:
        """The grid on which the results of ``forward`` now lie."""
        grid = self._gridded.grid
        groups, blocks, _ = grid.scale.shape
        scale = to_array(self.scale().reshape(groups, -1, blocks).transpose(1, 2))
        return replace(self._gridded, grid=replace(grid, scale=scale))


def _hold_pair_rule(codes: Tensor) -> None:
    """Both codes of a pair that could saturate give way by half."""
    first, second = pairs(codes)
    excess = torch.nn.functional.softshrink(first + second, PAIR_LIMIT)
    half = (excess / 2).floor_()
    first -= half
    second -= excess - half
