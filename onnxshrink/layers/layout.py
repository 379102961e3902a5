"""How a stored weight tensor maps to the matrix that solvers see."""

import math
from dataclasses import dataclass

import numpy as np

from onnxshrink.utils.arrays import Array


@dataclass(frozen=True)
class Layout:
    """A tensor of ``shape`` as a ``(groups, inputs, outputs)`` matrix.

    ``axes`` lists the tensor's axes: first the one of the output channels, then those that are
    summed over, in the order in which onnxruntime's integer kernels sum them.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    groups: int = 1

    @property
    def channel_axis(self) -> int:
        return self.axes[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def channels(self) -> int:
        """Output channels, over all groups."""
        return self.shape[self.channel_axis]

    @property
    def fan_in(self) -> int:
        """Terms in the sum that makes one output."""
        return self.size // self.channels

    @property
    def in_channels(self) -> int:
        """Input channels of one group."""
        return self.shape[self.axes[-1]]

    @property
    def kernel(self) -> tuple[int, ...]:
        """The spatial sizes of a Conv's weight; empty for a matrix."""
        return tuple(self.shape[axis] for axis in self.axes[1:-1])

    def to_matrix(self, tensor: Array) -> Array:
        grouped = tensor.transpose(self.axes).reshape(self.groups, -1, self.fan_in)
        return np.ascontiguousarray(grouped.transpose(0, 2, 1))

    def to_tensor(self, matrix: Array) -> Array:
        moved = matrix.transpose(0, 2, 1).reshape([self.shape[axis] for axis in self.axes])
        return np.ascontiguousarray(moved.transpose(np.argsort(self.axes).tolist()))

    def spread(self, per_channel: Array) -> Array:
        """One number per output channel, shaped to broadcast against the stored tensor."""
        return per_channel.reshape(
            [-1 if axis == self.channel_axis else 1 for axis in range(len(self.shape))]
        )
