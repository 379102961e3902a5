"""Error-feedback rounding onto any grid (the method of GPTQ, Frantar et al. 2022).

Rows of the weight are rounded one at a time, and the rows still free absorb each error as far as
their inputs can predict the rounded row's input. With ``H = R Rᵀ`` and ``R`` upper triangular,
the output error is ``|Rᵀ (W - Q)|²``, whose term ``k`` holds rows ``0..k`` only. So row ``k`` is
best rounded from ``W[k] + sum(R[j, k] / R[k, k] * (W - Q)[j] for j < k)``.
"""

from __future__ import annotations

import numpy as np
from scipy import linalg

from onnxshrink.arrays import Array
from onnxshrink.solve.grids import Snap

_BLOCK = 64


def round_with_feedback(weight: Array, covariance: Array, snap: Snap) -> Array:
    """``weight`` on the grid, with the least output error for inputs of this damped covariance."""
    inputs = weight.shape[1]
    # Inputs that vary most go first, while many rows are still free to make up for them.
    order = np.argsort(-np.einsum("gii->i", covariance), kind="stable")
    feedback = np.stack([_feedback(group, order) for group in covariance])
    error = weight[:, order].astype(np.float32)
    rounded = np.empty_like(error)
    for start in range(0, inputs, _BLOCK):
        stop = min(start + _BLOCK, inputs)
        wanted = error[:, start:stop] + feedback[:, start:stop, :start] @ error[:, :start]
        for k in range(start, stop):
            recent = feedback[:, k : k + 1, start:k] @ error[:, start:k]
            row = snap(int(order[k]), wanted[:, k - start] + recent[:, 0])
            rounded[:, order[k]] = row
            error[:, k] -= row
    return rounded


def _feedback(covariance: Array, order: Array) -> Array:
    """``R[j, k] / R[k, k]`` at ``[k, j]``: Cholesky's factor, taken from the far end."""
    backward = order[::-1]
    permuted = covariance.take(backward, axis=0).take(backward, axis=1)
    lower = linalg.cholesky(permuted.T, lower=True, overwrite_a=True, check_finite=False)
    lower /= lower.diagonal().copy()
    return np.ascontiguousarray(lower.T[::-1, ::-1])
