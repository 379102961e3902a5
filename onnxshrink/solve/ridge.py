"""Ridge regression with leave-one-out predictions, and a distance from the same features."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from onnxshrink.utils.arrays import Array

_PENALTIES = np.geomspace(1e-4, 10, 11)  # For each row, on features of unit variance.
_LEAST_SPREAD = 0.05  # A feature counts as having at least this share of the mean spread.
_DIRECTIONS, _ROWS_PER_DIRECTION = 32, 16


class Fit(NamedTuple):
    weight: Array
    bias: Array
    held_out: Array  #: Each row's prediction by the fit to all other rows.


class Distance(NamedTuple):
    """The squared Mahalanobis distance under a covariance of low rank plus a constant.

    With ``q = (x - mean) * gain`` it is ``|q|² - |q @ directions|²``.
    """

    mean: Array
    gain: Array
    directions: Array

    def of(self, rows: Array) -> Array:
        scaled = (rows - self.mean) * self.gain
        found: Array = np.square(scaled).sum(1) - np.square(scaled @ self.directions).sum(1)
        return found


class Features:
    """The principal components of some rows of features, each scaled to unit variance."""

    def __init__(self, rows: Array) -> None:
        self._mean, spread = rows.mean(axis=0), rows.std(axis=0)
        self._spread = np.maximum(spread, _LEAST_SPREAD * spread.mean() + 1e-20)
        x = (rows - self._mean) / self._spread
        wide = x.shape[1] > len(x)
        energies, vectors = linalg.eigh(x @ x.T if wide else x.T @ x, driver="evd")
        order = np.flatnonzero(energies > 1e-6 * energies[-1])[::-1]
        self._energies, vectors = energies[order], vectors[:, order]
        self._axes = x.T @ vectors / np.sqrt(self._energies) if wide else vectors
        self._components = x @ self._axes

    def regress(self, targets: Array) -> Fit:
        """The ridge regression whose penalty gives the least leave-one-out error."""
        z, count, mean = self._components, len(targets), targets.mean(axis=0)
        squares, moments = np.square(z), z.T @ (targets - mean)

        def solve(penalty: float) -> tuple[Array, Array]:
            inverse = (1 / (self._energies + penalty * count)).astype(z.dtype)
            coefficients, leverage = inverse[:, None] * moments, squares @ inverse + 1 / count
            residuals = targets - mean - z @ coefficients
            return coefficients, residuals / (1 - leverage).clip(1e-6)[:, None]

        coefficients, residuals = min(map(solve, _PENALTIES), key=lambda x: np.square(x[1]).sum())
        weight = self._axes @ coefficients / self._spread[:, None]
        return Fit(weight, mean - self._mean @ weight, targets - residuals)

    def distance(self) -> Distance:
        count, width = len(self._components), len(self._mean)
        rank = min(_DIRECTIONS, count // _ROWS_PER_DIRECTION, len(self._energies), width - 1)
        variances = self._energies / count
        rest = max(variances[rank:].sum() / (width - rank), 1e-4)
        directions = self._axes[:, :rank] * np.sqrt((1 - rest / variances[:rank]).clip(0))
        return Distance(self._mean, 1 / (self._spread * rest**0.5), directions)
