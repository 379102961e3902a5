"""Backward elimination: the order in which groups of a layer's inputs are best dropped.

With ``P = H⁻¹``, dropping the inputs ``S`` and refitting the rest by least squares adds the
squared output error ``tr(W_Sᵀ P_SS⁻¹ W_S)``. It leaves the same problem on the other inputs, with
``P ← P - P_·S P_SS⁻¹ P_S·`` and ``W ← W - P_·S P_SS⁻¹ W_S``.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from onnxshrink.utils.arrays import Array

#: Each round drops this share of the units, one by one, from a shortlist twice as long.
_ROUND_SHARE, _ROUND_MOST = 1 / 12, 48


def invert(covariance: Array) -> Array:
    """The inverse of a positive definite matrix."""
    factor, _ = linalg.cho_factor(covariance, lower=False, check_finite=False)
    potri: Any = lapack.spotri if factor.dtype == np.float32 else lapack.dpotri
    upper = np.triu(potri(factor)[0])
    inverse: Array = upper + np.triu(upper, 1).T
    return inverse


@dataclass(frozen=True)
class Reader:
    """One layer's ``P`` and ``W`` over some units, each of ``width`` adjacent inputs.

    Inputs that are left out still make up for what is dropped, through ``P``.
    """

    inverse: Array
    weight: Array
    width: int = 1

    def over(self, inputs: Array) -> Reader:
        """The problem in which each row of ``inputs`` makes a unit."""
        flat = inputs.ravel()
        return Reader(self.inverse[flat].take(flat, 1), self.weight[flat], inputs.shape[1])

    def _inputs(self, units: Array) -> Array:
        inputs: Array = units[:, None] * self.width + np.arange(self.width)
        return inputs

    def take(self, units: Array) -> Reader:
        return self.over(self._inputs(units))

    def costs(self) -> Array:
        """The error that dropping each unit alone would add."""
        if self.width == 1:
            each = np.einsum("io,io->i", self.weight, self.weight) / self.inverse.diagonal()
        else:
            split = (len(self.weight) // self.width, self.width)
            blocks = np.einsum("uaub->uab", self.inverse.reshape(*split, *split))
            weights = self.weight.reshape(*split, -1)
            each = np.einsum("uaa->u", np.linalg.solve(blocks, weights @ weights.swapaxes(1, 2)))
        costs: Array = each.clip(0)  # Rounding can take a unit that is all but free below zero.
        return costs

    def without(self, dropped: Array, kept: Array) -> Reader:
        gone, rest = self._inputs(dropped).ravel(), self.take(kept)
        rows = self.inverse[gone]
        across = rows[:, self._inputs(kept).ravel()]
        shift = (np.linalg.inv(rows[:, gone]) @ across).T
        rest.inverse[...] -= np.dot(shift, across)
        rest.weight[...] -= np.dot(shift, self.weight[gone])
        return rest


def select(readers: Sequence[Reader], own: Array) -> tuple[Array, Array]:
    """The units from the first to drop to the last, and the error that each adds in its turn.

    Errors are summed over the readers. ``own`` is a further cost of each unit, for readers that
    cannot be refitted.
    """
    if not readers:
        order = np.argsort(own, kind="stable")
        return order, own[order]
    left, turns = np.arange(len(own)), []
    while len(left):
        count = int(np.clip(len(left) * _ROUND_SHARE, 1, _ROUND_MOST))
        shortlist = np.argsort(_costs(readers, own[left]), kind="stable")[: 2 * count]
        found = _one_by_one([r.take(shortlist) for r in readers], own[left[shortlist]], count)
        dropped = shortlist[[place for place, _ in found]]
        turns += [(left[shortlist[place]], error) for place, error in found]
        kept = np.setdiff1d(np.arange(len(left)), dropped)
        readers, left = [reader.without(dropped, kept) for reader in readers], left[kept]
    units, errors = zip(*turns, strict=True)
    return np.array(units), np.array(errors)


def _costs(readers: Sequence[Reader], own: Array) -> Array:
    return sum((reader.costs() for reader in readers), own)


def _one_by_one(readers: Sequence[Reader], own: Array, count: int) -> list[tuple[int, float]]:
    """Drop ``count`` units singly: of two that repeat each other, only the first is cheap."""
    left, found = np.arange(len(own)), []
    for turn in range(1, count + 1):
        costs = _costs(readers, own[left])
        best = int(costs.argmin())
        found.append((int(left[best]), float(costs[best])))
        if turn < count:
            kept = np.delete(np.arange(len(left)), best)
            readers, left = [r.without(np.array([best]), kept) for r in readers], left[kept]
    return found
