"""Splitting the matrices of an LSTM, GRU or RNN.

The input matrix gives up its first factor to a MatMul ahead of the node, which serves both
directions. The recurrence happens inside the operator, so its matrix is only stored as factors,
a pair for each direction, and multiplied out at load.
"""

import numpy as np

from onnxshrink.graph.edit import Editor
from onnxshrink.layers import recurrent
from onnxshrink.layers.layer import Layer
from onnxshrink.layers.recurrent import Gates
from onnxshrink.solve.factor import energies, factor
from onnxshrink.solve.moments import Moments
from onnxshrink.utils.arrays import Array


def shape(layer: Gates) -> tuple[int, int, int]:
    """How many matrices are factored, and the inputs and outputs of each."""
    if layer.on_state:
        return layer.directions, layer.width, layer.layout.channels
    return 1, layer.width, layer.directions * layer.layout.channels


def _problems(
    layer: Gates, weight: Array, moments: Moments | None
) -> list[tuple[Array, Array | None]]:
    """Each matrix, with the covariance of what it multiplies. With data, steep gates count more."""
    if moments is not None:
        weight = weight * layer.slopes.repeat(layer.units)
    matrices = list(weight) if layer.on_state else [np.hstack(list(weight))]
    covariances = [None] * len(matrices) if moments is None else list(moments.damped())
    return list(zip(matrices, covariances, strict=False))


def spectrum(layer: Gates, moments: Moments | None) -> Array:
    problems = _problems(layer, layer.matrix(), moments)
    total: Array = np.sum([energies(*problem) for problem in problems], axis=0)
    return total


def split(editor: Editor, readers: list[Layer], rank: int, moments: Moments | None) -> None:
    lead = recurrent.gates_of(readers[0])
    weight = lead.matrix() if moments is None else moments.refit()
    pairs = [factor(matrix, rank, cov) for matrix, cov in _problems(lead, weight, moments)]
    first = np.stack([a for a, _ in pairs])
    second = np.concatenate([b.T for _, b in pairs]).reshape(lead.directions, -1, rank)
    if moments is not None:
        second /= lead.slopes.repeat(lead.units)[:, None]
        lead.set_bias(editor, moments.bias(first @ second.swapaxes(1, 2)))
    a = recurrent.store(editor, lead, first.swapaxes(1, 2) if lead.on_state else first[0], "_a")
    b = recurrent.store(editor, lead, second, "_b")
    for layer in readers:
        if lead.on_state:
            recurrent.set_weight(editor, layer, recurrent.multiply_at_load(editor, layer, b, a))
        else:
            recurrent.project_input(editor, layer, a)
            recurrent.set_weight(editor, layer, b)
