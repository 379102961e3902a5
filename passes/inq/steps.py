"""One weight on its way to powers of two: what is frozen, and the step that freezes more."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

import numpy as np

from onnxshrink.solve.grids import QuantParams
from onnxshrink.solve.levels import power_grid
from onnxshrink.solve.rounding import refit_free, round_with_feedback
from onnxshrink.utils.arrays import Array

Range: TypeAlias = Literal["auto", "layer", "channel"]

#: One range serves a whole layer unless that raises the channels' relative errors by this factor.
_LAYER_TOLERANCE = 1.1


@dataclass
class Progress:
    grid: QuantParams
    frozen: Array  #: In the shape of the matrix.

    @classmethod
    def start(cls, matrix: Array, bits: int, extent: Range) -> Self:
        def error(grid: QuantParams) -> float:
            lost, whole = (
                np.square(a).sum(axis=1) for a in (grid.nearest(matrix) - matrix, matrix)
            )
            return float(np.mean(lost / (whole + 1e-30)))

        layer, channel = (power_grid(matrix, bits, each) for each in (False, True))
        if extent == "auto":
            extent = "layer" if error(layer) <= _LAYER_TOLERANCE * error(channel) else "channel"
        return cls(layer if extent == "layer" else channel, np.zeros(matrix.shape, bool))

    def advance(
        self,
        matrix: Array,
        share: float,
        rng: np.random.Generator | None,
        fit: tuple[Array, Array] | None,
    ) -> Array:
        """Snap and freeze the largest free weights, or random ones, until ``share`` is frozen.

        ``fit`` is the matrix whose outputs are wanted, and the covariance of the inputs. With it,
        the weights that stay free make up for the others.
        """
        rank = np.abs(matrix / self.grid.scale) if rng is None else rng.random(matrix.shape)
        if fit is not None and rng is None:  # What is left for last must matter least.
            rank = rank * np.sqrt(np.einsum("gii->gi", fit[1]))[..., None]
        rank[self.frozen] = np.inf
        free = np.zeros(matrix.size, bool)
        if count := round((1 - share) * matrix.size):
            free[np.argpartition(rank, count - 1, axis=None)[:count]] = True
        free = free.reshape(matrix.shape) & ~self.frozen
        if fit is None:
            matrix = np.where(free | self.frozen, matrix, self.grid.nearest(matrix))
        else:
            matrix = self._with_feedback(matrix, free, *fit)
        self.frozen = ~free
        return matrix

    def _with_feedback(self, matrix: Array, free: Array, target: Array, covariance: Array) -> Array:
        nearest = self.grid.snapper()

        def snap(k: int, row: Array) -> Array:
            moved = np.where(free[:, k], row, nearest(k, row))
            return np.where(self.frozen[:, k], matrix[:, k], moved)

        rounded = round_with_feedback(matrix, covariance, snap)
        return refit_free(rounded, target, covariance, free) if free.any() else rounded
