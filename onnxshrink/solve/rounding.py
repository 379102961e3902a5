"""GPTQ (Frantar et al. 2022): rounding with error feedback, onto any grid.

Rows of the weight are rounded one at a time, and the rows still free absorb each error as far as
their inputs can predict the rounded row's input. With ``H = R Rᵀ`` and ``R`` upper triangular,
the output error is ``|Rᵀ (W - Q)|²``, whose term ``k`` holds rows ``0..k`` only. So row ``k`` is
best rounded from ``W[k] + sum(R[j, k] / R[k, k] * (W - Q)[j] for j < k)``.
"""

import numpy as np
from scipy import linalg

from onnxshrink.solve.grids import Snap
from onnxshrink.solve.moments import Moments
from onnxshrink.utils.arrays import Array

_BLOCK = 64
_GRADIENT_STEPS = 12
#: The prior of a covariance counts as this many rows for each input.
_PRIOR_ROWS = 0.6
_MOST_LEARNT = 0.95  # The rest of the prior is always a ridge.


def covariance_with_prior(moments: Moments) -> Array:
    """The damped covariance to expect of new samples, even with fewer rows than inputs.

    Training draws weights toward the directions in which their inputs vary, so ``W Wᵀ`` tells of
    those that the samples lack. It spans only as many as there are outputs; a ridge has the others.
    """
    _, inputs, outputs = moments.weight.shape
    learnt = _MOST_LEARNT * min(outputs / inputs, 1)
    covariance = moments.damped(_PRIOR_ROWS * (1 - learnt))
    # Every output counts alike, whatever gain has been folded into it.
    directions = moments.weight / (np.linalg.norm(moments.weight, axis=1, keepdims=True) + 1e-30)
    variance = np.einsum("gii->g", moments.covariance).clip(0)[:, None, None]
    directions *= np.sqrt(variance * (_PRIOR_ROWS * learnt * inputs / moments.rows / outputs))
    covariance += directions @ directions.transpose(0, 2, 1)
    return covariance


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


def refit_free(weight: Array, target: Array, covariance: Array, free: Array) -> Array:
    """``weight`` with its ``free`` entries moved so that it best gives the outputs of ``target``.

    Each column is a least-squares problem over entries of its own. Conjugate gradients solves them
    all at once, where a factorisation would have to be repeated for each.
    """

    def dot(a: Array, b: Array) -> Array:
        sums: Array = np.einsum("gio,gio->go", a, b)[:, None]
        return sums

    # In these units the diagonal is 1 and the error at most 1, which preconditions the problem.
    size = np.sqrt(np.einsum("gii->gi", covariance))[..., None]
    system = covariance / size / size.transpose(0, 2, 1)
    wanted = (target - weight) * size
    unit = np.abs(wanted).max(axis=1, keepdims=True) + 1e-30
    residual = system @ (wanted / unit) * free
    step, direction, energy = np.zeros_like(residual), residual.copy(), dot(residual, residual)
    for _ in range(_GRADIENT_STEPS):
        image = system @ direction * free
        length = energy / (dot(direction, image) + 1e-30)
        step += length * direction
        residual -= length * image
        before, energy = energy, dot(residual, residual)
        direction = residual + energy / (before + 1e-30) * direction
    moved: Array = np.where(free, weight + step * unit / size, weight).astype(np.float32)
    return moved
