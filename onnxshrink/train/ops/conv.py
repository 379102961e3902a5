"""Convolution and pooling, in one to three dimensions."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from onnxshrink.train.ops.layout import pad
from onnxshrink.train.ops.table import Ints, op

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_MAX_POOL: list[Callable[..., Tensor]] = [F.max_pool1d, F.max_pool2d, F.max_pool3d]
_AVERAGE_POOL: list[Callable[..., Tensor]] = [F.avg_pool1d, F.avg_pool2d, F.avg_pool3d]


class _Window:
    """A sliding window with every default filled in. `pads` is all starts, then all ends."""

    def __init__(
        self, x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: AutoPad
    ) -> None:
        self.rank = len(kernel)
        self.sizes = x.shape[2:]
        self.kernel = list(kernel)
        self.strides = list(strides or [1] * self.rank)
        self.dilations = list(dilations or [1] * self.rank)
        self.spans = [(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)]
        self.pads = list(pads or [0] * 2 * self.rank)
        if auto_pad.startswith("SAME"):
            totals = [
                max(span - 1 - (size - 1) % stride, 0)
                for size, span, stride in zip(self.sizes, self.spans, self.strides, strict=True)
            ]
            self.pads = _halves(totals, auto_pad == "SAME_UPPER")

    @property
    def before(self) -> list[int]:
        return self.pads[: self.rank]

    @property
    def symmetric(self) -> bool:
        return self.before == self.pads[self.rank :]

    @property
    def torch_can_pool(self) -> bool:
        return self.symmetric and all(
            2 * p <= k for p, k in zip(self.before, self.kernel, strict=True)
        )

    def overhang(self, ceil_mode: int) -> list[int]:
        """The further padding that lets a last, partial window count."""
        extra = [0] * 2 * self.rank
        for i, stride in enumerate(self.strides if ceil_mode else []):
            room = self.sizes[i] + self.pads[i] + self.pads[self.rank + i] - self.spans[i]
            if room + -room % stride < self.sizes[i] + self.pads[i]:
                extra[self.rank + i] = -room % stride
        return extra

    def convolve(self, x: Tensor, w: Tensor, bias: Tensor | None, group: int) -> Tensor:
        padding, none = self.before, [0] * self.rank
        if not self.symmetric:
            x, padding = _pad(x, self.pads), none
        return torch.convolution(
            x, w, bias, self.strides, padding, self.dilations, False, none, group
        )


def _halves(totals: Ints, more_at_end: bool) -> list[int]:
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return less + more if more_at_end else more + less


def _pad(x: Tensor, pads: Ints, value: float = 0) -> Tensor:
    return pad(x, pads, value, range(2, x.ndim)) if any(pads) else x


@op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    return _Window(x, w.shape[2:], strides, dilations, pads, auto_pad).convolve(x, w, bias, group)


@op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _Window(x, w.shape[2:], strides, dilations, pads, "NOTSET")
    rank, strides, crop = window.rank, window.strides, window.pads
    none = [0] * rank
    extra = output_padding or none
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * s for n, s in zip(window.sizes, strides, strict=True)]
        totals = [
            strides[i] * (window.sizes[i] - 1) + extra[i] + window.spans[i] - wanted[i]
            for i in range(rank)
        ]
        crop = _halves([max(n, 0) for n in totals], auto_pad == "SAME_UPPER")
        if output_shape:
            extra = [e - min(n, 0) for e, n in zip(extra, totals, strict=True)]
    y = torch.convolution(x, w, None, strides, none, window.dilations, True, none, group)
    y = _pad(y, [e - c for e, c in zip([*none, *extra], crop, strict=True)])
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Tensor:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    pool = _MAX_POOL[window.rank - 1]
    y, padding = x if x.is_floating_point() else x.float(), window.before
    if not window.torch_can_pool:
        y = _pad(_pad(y, window.pads, -torch.inf), window.overhang(ceil_mode), -torch.inf)
        padding, ceil_mode = [0] * window.rank, 0
    y = pool(y, window.kernel, window.strides, padding, window.dilations, bool(ceil_mode))
    return y.to(x.dtype)


@op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    if window.torch_can_pool and window.spans == window.kernel and not ceil_mode:
        pool = _AVERAGE_POOL[window.rank - 1]
        return pool(x, window.kernel, window.strides, window.before, False, bool(count_include_pad))

    def total(y: Tensor, fill: float) -> Tensor:
        y = _pad(_pad(y, window.pads, fill), window.overhang(ceil_mode))
        ones = y.new_ones(y.shape[1], 1, *kernel_shape)
        return conv(y, ones, dilations=dilations, group=y.shape[1], strides=strides)

    return total(x, 0) / total(x.new_ones(1, 1, *window.sizes), count_include_pad)


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(list(range(2, x.ndim)), True)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.ndim)), True)
