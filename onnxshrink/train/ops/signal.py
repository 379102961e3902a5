"""Fourier transforms. ONNX holds a complex number as a last axis of two."""

import torch
from torch import Tensor

from onnxshrink.train.ops.table import op
from onnxshrink.train.tensors import full_precision


@op("DFT", since=20)
def dft(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    axis = (-2 if axis is None else axis) % x.ndim
    parts = full_precision(x).unbind(-1)
    signal = parts[0] if len(parts) == 1 else torch.complex(*parts)
    if onesided and inverse:
        real: Tensor = torch.fft.irfft(signal, length, axis)
        return real[..., None].to(x.dtype)
    transform = torch.fft.rfft if onesided else torch.fft.ifft if inverse else torch.fft.fft
    return torch.view_as_real(transform(signal, length, axis).resolve_conj()).to(x.dtype)


@op("DFT", since=17)
def dft_with_axis_attribute(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@op("STFT")
def stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = x if x.ndim == 3 else x[..., None]
    frames = x.unfold(1, length or (x.shape[1] if window is None else len(window)), step)
    return dft((frames if window is None else frames * window).mT, onesided=onesided)
