"""Reduced-rank regression: the two thin matrices whose product best stands in for a weight.

With ``H = L Lᵀ``, the output error of ``Ŵ`` is ``|Lᵀ (W - Ŵ)|²``. The best ``Ŵ`` of rank ``r``
is ``W V Vᵀ``, where ``V`` holds the first ``r`` right singular vectors of ``Lᵀ W``. With
``H = I`` that is the truncated SVD of ``W``.
"""

import numpy as np
from scipy import fft, linalg

from onnxshrink.utils.arrays import Array


def _whiten(weight: Array, covariance: Array | None) -> Array:
    if covariance is None:
        return weight
    if covariance.ndim == 1:
        scaled: Array = np.sqrt(covariance)[:, None] * weight
        return scaled
    whitened: Array = linalg.cholesky(covariance, check_finite=False) @ weight
    return whitened


def _gram(matrix: Array) -> Array:
    """The product of a matrix with itself, over its longer side."""
    tall = (matrix if len(matrix) >= matrix.shape[1] else matrix.T).astype(np.float64)
    gram: Array = tall.T @ tall
    return gram


def energies(weight: Array, covariance: Array | None = None) -> Array:
    """The squared output error that dropping each direction adds, largest first.

    ``covariance`` is a matrix, its diagonal, or None for the identity.
    """
    values: Array = np.linalg.eigvalsh(_gram(_whiten(weight, covariance)))[::-1].clip(0)
    return values


def factor(weight: Array, rank: int, covariance: Array | None = None) -> tuple[Array, Array]:
    """``(inputs, rank)`` and ``(rank, outputs)`` factors, balanced so that they quantize well.

    Each takes the square root of the singular values. A cosine transform between them then gives
    every hidden channel about the same range, so one activation scale serves them all.
    """
    whitened = _whiten(weight, covariance)
    values, vectors = np.linalg.eigh(_gram(whitened))
    values, vectors = values[::-1][:rank], vectors[:, ::-1][:, :rank]
    if len(vectors) != weight.shape[1]:
        vectors = np.linalg.qr(whitened.T @ vectors)[0]
    roots = np.maximum(values, values[0] * 1e-12 + 1e-60) ** 0.25
    first = fft.dct(weight @ (vectors / roots).astype(np.float32), axis=1, norm="ortho")
    second = fft.dct(vectors * roots, axis=1, norm="ortho").T
    # Equal magnitudes, so that neither factor leaves the range of float16.
    even = np.sqrt((np.abs(second).max() + 1e-30) / (np.abs(first).max() + 1e-30))
    return (first * even).astype(np.float32), (second / even).astype(np.float32)
