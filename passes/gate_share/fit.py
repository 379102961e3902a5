"""The shared matrices and coefficients that are nearest to a layer's gates.

With the inputs' covariance ``H``, the error of ``W_g ≈ Σ_k a_gk S_k`` is a sum of squares in the
inner product ``<A, B> = tr(Aᵀ H B)``. So the best coefficients are the leading eigenvectors of
the gates' small Gram matrix ``<W_g, W_h>``, and ``S_k = Σ_g a_gk W_g``. With coefficients per unit,
each unit has such a problem of its own.

Each gate is first scaled by how much its errors count. Were all alike, an LSTM's three sigmoid
gates would outvote the candidate, through which alone the input reaches the state.
"""

from dataclasses import dataclass

import numpy as np

from onnxshrink.utils.arrays import Array


@dataclass(frozen=True)
class Sharing:
    coefficients: Array  #: ``(directions, units or 1, gates, matrices)``
    shared: Array  #: ``(directions, units, matrices, inputs)``
    error: float  #: Relative RMS error of the fit.

    def matrix(self) -> Array:
        """The full weight, as ``(directions, inputs, gates x units)``."""
        product: Array = (self.coefficients @ self.shared).transpose(0, 3, 2, 1)
        return product.reshape(*product.shape[:2], -1)


def nearest(
    weight: Array, slopes: Array, matrices: int, per_unit: bool, covariance: Array | None
) -> Sharing:
    """The best sharing of a ``(directions, inputs, gates x units)`` weight. None means H = I."""
    gates, slopes = len(slopes), slopes[:, None]

    def by_unit(matrix: Array) -> Array:
        split = matrix.reshape(*matrix.shape[:2], gates, -1).astype(np.float64)
        scaled: Array = split.transpose(0, 3, 2, 1) * slopes
        return scaled

    rows = by_unit(weight)
    gram = (rows if covariance is None else by_unit(covariance @ weight)) @ rows.swapaxes(2, 3)
    values, vectors = np.linalg.eigh(gram if per_unit else gram.sum(axis=1, keepdims=True))
    leading = vectors[..., : -matrices - 1 : -1]
    error = np.sqrt(values[..., :-matrices].clip(0).sum() / max(values.sum(), 1e-300))
    # Coefficients near 1 leave the shared matrix as large as the weights were.
    size = np.sqrt(np.mean(np.square(leading / slopes)))
    coefficients, shared = leading / slopes / size, leading.swapaxes(2, 3) @ rows * size
    return Sharing(coefficients.astype(np.float32), shared.astype(np.float32), float(error))
