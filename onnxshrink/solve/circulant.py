"""Block-circulant matrices: the nearest one to a weight, and finding one that is already there.

A ``(groups, inputs, outputs)`` matrix is cut into ``p x q`` square blocks of side ``k``, of which
the last may reach past its edges. Each block is one vector and its rotations::

    W[g, i k + a, j k + b] = vectors[g, i, j, (b - a) mod k]
"""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxshrink.solve.moments import solve_positive
from onnxshrink.utils.arrays import Array

_ALL_BLOCKS_UP_TO = 64
_RIDGE = 1e-6  # This keeps the system solvable where a vector's entries meet only padding.


@dataclass(frozen=True)
class BlockCirculant:
    vectors: Array  #: ``(groups, p, q, k)``
    inputs: int
    outputs: int
    #: ``(groups, 1, outputs)``: a factor for each column, as a folded batch norm leaves.
    gains: Array | None = None

    @property
    def block(self) -> int:
        return int(self.vectors.shape[-1])

    @property
    def corner(self) -> tuple[int, int]:
        """The part of a block that is ever used: less than all, if the matrix is narrower."""
        return min(self.block, self.inputs), min(self.block, self.outputs)

    @property
    def size(self) -> int:
        """The numbers to store."""
        return self.vectors.size + (0 if self.gains is None else self.gains.size)

    def matrix(self) -> Array:
        (groups, p, q, k), (rows, columns) = self.vectors.shape, self.corner
        rotations = sliding_window_view(np.tile(self.vectors, 2), k, axis=-1)[..., :0:-1, :]
        blocks = rotations[..., :rows, :columns]
        whole = blocks.swapaxes(2, 3).reshape(groups, p * rows, q * columns)
        cut: Array = whole[:, : self.inputs, : self.outputs]
        return cut if self.gains is None else cut * self.gains


def _cut(array: Array, axis: int, block: int) -> Array:
    """An axis as two: blocks, and places within one. The last block is filled up with zeros."""
    pads = [(0, -side % block if at == axis else 0) for at, side in enumerate(array.shape)]
    return np.pad(array, pads).reshape(*array.shape[:axis], -1, block, *array.shape[axis + 1 :])


def _diagonal_sums(matrix: Array, block: int) -> Array:
    """For each entry of each vector, the sum over the places where it stands."""
    groups, inputs, outputs = matrix.shape
    if outputs < min(inputs, block):  # The loop below is shorter for the transpose.
        turned = _diagonal_sums(matrix.swapaxes(1, 2), block)
        return turned.swapaxes(1, 2)[..., -np.arange(block) % block]
    sums = np.zeros((groups, -(-inputs // block), -(-outputs // block), block))
    for row in range(min(block, inputs)):
        rows = _cut(matrix[:, row::block], 2, block)
        sums[:, : rows.shape[1]] += np.roll(rows, -row, axis=-1)
    return sums


def nearest(matrix: Array, block: int) -> BlockCirculant:
    """The least squared error in the weights: the mean of each wrapped diagonal."""
    counts = _diagonal_sums(np.ones(matrix.shape, bool), block)
    vectors = _diagonal_sums(matrix, block) / np.maximum(counts, 1)
    return BlockCirculant(vectors.astype(np.float32), *matrix.shape[1:])


def nearest_in_output(matrix: Array, block: int, covariance: Array) -> BlockCirculant:
    """The least ``tr((W - C)ᵀ H (W - C))``, for inputs of covariance ``H``.

    Each column of blocks is a least-squares problem of its own. Its ``b``-th column sees the inputs
    rotated by ``b``, so the normal matrix is the sum of ``H`` over those rotations.
    """
    start = nearest(matrix, block)
    groups, p, q, k = start.vectors.shape
    # With its entries in the order of the inputs, a vector is the first column of its block.
    flip = -np.arange(k) % k
    pull = _diagonal_sums(covariance @ (matrix - start.matrix()), k)[..., flip]
    pull = pull.swapaxes(2, 3).reshape(groups, p * k, q).astype(np.float32)
    blocks = _cut(_cut(covariance, 2, k), 1, k)
    whole, rest = divmod(start.outputs, k)
    for columns, rotations in ((np.s_[:whole], k), (np.s_[whole:], rest)):
        if pull[..., columns].size:
            normal = _rotated_sum(blocks, rotations).reshape(groups, p * k, -1)
            diagonal = np.einsum("gii->gi", normal)
            diagonal += _RIDGE * diagonal.mean(axis=1, keepdims=True)
            pull[..., columns] = solve_positive(normal, pull[..., columns])
    step = pull.reshape(groups, p, k, q).swapaxes(2, 3)[..., flip]
    return BlockCirculant(start.vectors + step, start.inputs, start.outputs)


def _rotated_sum(blocks: Array, count: int) -> Array:
    """The sum of ``count`` successive rotations of every block along its diagonal, by doubling."""
    if count == 1:
        return blocks.copy()
    total = _rotated_sum(blocks, count // 2)
    total += np.roll(total, -(count // 2), axis=(2, 4))
    if count % 2:
        total += np.roll(blocks, 1 - count, axis=(2, 4))
    return total


def find_exact(matrix: Array, tolerance: float) -> BlockCirculant | None:
    """The structure with the largest block that gives ``matrix``, if that saves anything.

    Each entry must be met within ``tolerance`` times the largest of its column. The blocks tried
    are the small ones, the powers of two and those that divide a side.
    """
    _, inputs, outputs = matrix.shape
    if min(inputs, outputs) < 2:
        return None
    sizes = np.arange(max(inputs, outputs), 1, -1)
    divides = (inputs % sizes == 0) | (outputs % sizes == 0)
    usual = divides | (sizes <= _ALL_BLOCKS_UP_TO) | (sizes & (sizes - 1) == 0)
    for block in sizes[usual].tolist():
        if not _second_column_follows(matrix, block, tolerance):
            continue
        allowed = tolerance * np.abs(matrix).max(axis=1, keepdims=True)
        for fit in (nearest, _with_gains):
            found = fit(matrix, block)
            if found.size < matrix.size and (np.abs(found.matrix() - matrix) <= allowed).all():
                return found
    return None


def _second_column_follows(matrix: Array, block: int, tolerance: float) -> bool:
    """A quick test: whether the second column is a multiple of the first, rotated."""
    rows = np.arange(matrix.shape[1])
    below = rows - rows % block + (rows + 1) % block
    inside = below < len(rows)
    pair = np.stack([matrix[0, rows[inside], 0], matrix[0, below[inside], 1]]).astype(np.float64)
    spread = np.linalg.svd(pair, compute_uv=False)
    return bool(spread[1:].sum() <= 4 * tolerance * spread[0])


def _with_gains(matrix: Array, block: int) -> BlockCirculant:
    """Each column is compared with the strongest of its block, within the first row of blocks."""
    groups, inputs, outputs = matrix.shape
    norms = _cut(np.linalg.norm(matrix, axis=1), 1, block)
    strongest = (np.arange(block) == norms.argmax(axis=-1)[..., None]).reshape(groups, 1, -1)
    lone = _diagonal_sums(matrix * strongest[..., :outputs], block)
    rotated = BlockCirculant(lone, inputs, outputs).matrix()[:, :block]
    along = (rotated * matrix[:, :block]).sum(axis=1, keepdims=True)
    gains = _ratio(along, np.square(rotated).sum(axis=1, keepdims=True))
    weights = _diagonal_sums(np.broadcast_to(np.square(gains), matrix.shape), block)
    vectors = _ratio(_diagonal_sums(matrix * gains, block), weights)
    return BlockCirculant(vectors, inputs, outputs, gains)


def _ratio(above: Array, below: Array) -> Array:
    ratio: Array = (above / np.where(below > 0, below, 1)).astype(np.float32)
    return ratio
