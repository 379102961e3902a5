"""The streamed statistics on which every solver works."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from onnxshrink.utils.arrays import Array

#: The pull toward the old weights, as a share of the mean variance of the inputs.
DAMPING = 0.01
_CHUNK_ROWS = 2048  # Small batches are joined to this many rows, which BLAS wants.
_HELD_BACK_ROWS = 4096
_HOLD_BACK_EVERY = 8


@dataclass(frozen=True)
class Moments:
    """What least squares needs to know of ``Y ≈ X @ W + b``, for each group of a layer.

    All are means over rows, and the products are centred. The cross moment is kept for the
    residual ``E = Y - X @ weight``, which is small and so loses no digits in float32:
    ``XᵀY = cross + covariance @ weight``.
    """

    weight: Array  #: ``(groups, inputs, outputs)``: the weights before fitting.
    rows: int
    mean_x: Array  #: ``(groups, 1, inputs)``
    mean_y: Array  #: ``(groups, 1, outputs)``
    covariance: Array  #: ``H = XᵀX``
    cross: Array  #: ``XᵀE``
    held_back: tuple[Array, Array] | None = None  #: Centred ``X`` and ``E`` of other samples.

    def damped(self, caution: float = 0.1) -> Array:
        """``H`` plus a ridge, which grows by ``caution`` with the inputs for each row."""
        inputs = self.covariance.shape[1]
        variance = np.einsum("gii->g", self.covariance) / inputs
        floor = 1e-6 * np.square(self.mean_x).mean(axis=(1, 2)) + 1e-30
        ridge = (DAMPING + caution * inputs / self.rows) * np.maximum(variance, floor)
        damped = self.covariance.copy()
        np.einsum("gii->gi", damped)[...] += ridge[:, None]
        return damped

    def refit(self) -> Array:
        """The weights that best give ``Y`` from ``X``, which corrects errors from earlier layers.

        Least squares on few samples also fits their noise, so the step from the old weights is
        cut to the length with the least error on the held-back rows.
        """
        if self.held_back is None or not self.cross.any():
            return self.weight
        step = solve_positive(self.damped(), self.cross)
        x, residual = self.held_back
        change = x @ step
        gain, size = np.vdot(change, residual), np.vdot(change, change)
        fitted: Array = self.weight + np.float32(np.clip(gain / (size + 1e-30), 0, 1)) * step
        return fitted

    def bias(self, weight: Array) -> Array:
        """The ``(groups, outputs)`` bias with which ``weight`` gives the right mean."""
        bias: Array = (self.mean_y - self.mean_x @ weight)[:, 0]
        return bias

    def through_origin(self) -> Moments:
        """The moments for a layer that has no bias to absorb the means."""
        across = self.mean_x.transpose(0, 2, 1)
        return replace(
            self,
            mean_x=np.zeros_like(self.mean_x),
            mean_y=np.zeros_like(self.mean_y),
            covariance=self.covariance + across @ self.mean_x,
            cross=self.cross + across @ self.bias(self.weight)[:, None],
        )


def solve_positive(matrices: Array, targets: Array) -> Array:
    """Solve a stack of positive definite systems."""
    return np.stack(
        [
            linalg.cho_solve(linalg.cho_factor(a.T, check_finite=False), b, check_finite=False)
            for a, b in zip(matrices, targets, strict=True)
        ]
    )


def gather_moments(weight: Array, batches: Iterable[tuple[Array, Array]]) -> Moments | None:
    """Stream ``(X, Y)`` batches, each ``(groups, rows, columns)``. None without finite moments."""
    sums = _Sums(weight)
    pending: list[tuple[Array, Array]] = []
    held: list[tuple[Array, Array]] = []
    for index, batch in enumerate(batches):
        hold = index % _HOLD_BACK_EVERY == 1 and _row_count(held) < _HELD_BACK_ROWS
        (held if hold else pending).append(batch)
        if _row_count(pending) >= _CHUNK_ROWS:
            sums.add(*_join(pending))
            pending.clear()
    if pending:
        sums.add(*_join(pending))
    return sums.finish(_join(held) if held else None)


def _row_count(batches: list[tuple[Array, Array]]) -> int:
    return sum(x.shape[1] for x, _ in batches)


def _join(batches: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    xs, ys = zip(*batches, strict=True)
    return np.concatenate(xs, axis=1), np.concatenate(ys, axis=1)


class _Sums:
    """Sums about the means of the first chunk, so that large means cancel no digits."""

    def __init__(self, weight: Array) -> None:
        groups, inputs, outputs = weight.shape
        self.weight, self.rows = weight, 0
        self.origin_x: Array
        self.origin_y: Array
        self.origin_x, self.x = np.zeros((2, groups, 1, inputs), np.float32)
        self.origin_y, self.e = np.zeros((2, groups, 1, outputs), np.float32)
        self.xx = np.zeros((groups, inputs, inputs), np.float32)
        self.xe = np.zeros_like(weight)

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, x: Array, y: Array) -> None:
        if not self.rows:
            self.origin_x, self.origin_y = x.mean(1, keepdims=True), y.mean(1, keepdims=True)
        x -= self.origin_x
        residual = y - self.origin_y - x @ self.weight
        self.rows += x.shape[1]
        self.x += x.sum(axis=1, keepdims=True)
        self.e += residual.sum(axis=1, keepdims=True)
        self.xx += x.transpose(0, 2, 1) @ x
        self.xe += x.transpose(0, 2, 1) @ residual

    def finish(self, held: tuple[Array, Array] | None) -> Moments | None:
        if not self.rows or not (np.isfinite(self.xx).all() and np.isfinite(self.xe).all()):
            return None
        x, e = self.x / self.rows, self.e / self.rows
        mean_x, mean_y = self.origin_x + x, self.origin_y + e + x @ self.weight
        self.xx /= self.rows
        self.xx -= x.transpose(0, 2, 1) * x
        cross = self.xe / self.rows - x.transpose(0, 2, 1) * e
        if held is not None:
            centred = held[0] - mean_x
            held = centred, held[1] - mean_y - centred @ self.weight
            held = held if np.isfinite(held[1]).all() else None
        return Moments(self.weight, self.rows, mean_x, mean_y, self.xx, cross, held)
