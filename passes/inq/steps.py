"""One weight on its way to powers of two: what is frozen, and the step that freezes more."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from onnxshrink.solve.grids import QuantParams
from onnxshrink.solve.levels import power_grid
from onnxshrink.solve.rounding import refit_free, round_with_feedback
from onnxshrink.utils.arrays import Array

type Range = Literal["auto", "layer", "channel"]

#: One range serves a whole layer unless that raises the channels' relative errors by this factor.
_LAYER_TOLERANCE = 1.1
#: A layer is frozen in as many rounds as products with its covariance fit in these multiplies.
_ROUNDS_WORK, _MOST_ROUNDS = 8e9, 24
_NEAR = 0.3  # A weight this far from a level, for its size, is a quarter as urgent as one on it.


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
        """Snap and freeze large free weights, or random ones, until ``share`` is frozen.

        ``fit`` is the matrix whose outputs are wanted, and the covariance of the inputs. With it,
        the weights that stay free make up for the others, in as many rounds as the layer affords.
        """
        done, rounds = float(self.frozen.mean()), 1
        if fit is not None:
            afforded = min(_ROUNDS_WORK / (matrix.size * matrix.shape[1]), _MOST_ROUNDS)
            rounds = max(round((share - done) * afforded), 1)
        for part in np.linspace(done, share, rounds + 1)[1:]:
            rank = self._urgency(matrix, fit) if rng is None else rng.random(matrix.shape)
            free = self._left_free(rank, part)
            if fit is None:
                matrix = np.where(free | self.frozen, matrix, self.grid.nearest(matrix))
            else:
                matrix = self._with_feedback(matrix, free, *fit)
            self.frozen = ~free
        return matrix

    def _urgency(self, matrix: Array, fit: tuple[Array, Array] | None) -> Array:
        """How early each weight should be frozen.

        The gaps between levels grow with the weight, so large weights on large inputs go while many
        others can make up for them. One that is far from a level waits, since refits will move it.
        """
        size: Array = np.abs(matrix / self.grid.scale)
        if fit is not None:
            size += 1
            distance = np.abs(self.grid.nearest(matrix) - matrix) / self.grid.scale / size
            size *= np.sqrt(np.einsum("gii->gi", fit[1]))[..., None] / (distance + _NEAR) ** 2
        return size

    def _left_free(self, rank: Array, share: float) -> Array:
        """Each channel's free weights of lowest rank, as many as ``share`` leaves."""
        rank[self.frozen] = np.inf
        free = np.zeros(rank.shape, bool)
        if count := round((1 - share) * rank.shape[1]):
            np.put_along_axis(free, np.argpartition(rank, count - 1, axis=1)[:, :count], True, 1)
        return free & ~self.frozen

    def _with_feedback(self, matrix: Array, free: Array, target: Array, covariance: Array) -> Array:
        nearest = self.grid.snapper()

        def snap(k: int, row: Array) -> Array:
            moved = np.where(free[:, k], row, nearest(k, row))
            return np.where(self.frozen[:, k], matrix[:, k], moved)

        rounded = round_with_feedback(matrix, covariance, snap)
        return refit_free(rounded, target, covariance, free) if free.any() else rounded
