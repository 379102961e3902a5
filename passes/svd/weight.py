"""One weight to be split: its matrix, its spectrum and its factors."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.calibration.layerwise import LayerwiseCalibrator, can_fit
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, content, in_main_graph
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, read_otherwise, sift
from onnxshrink.layers.recurrent import Gates, affine, is_recurrent, mixed_readers
from onnxshrink.solve.factor import energies, factor
from onnxshrink.solve.moments import Moments, solve_positive
from onnxshrink.utils.arrays import Array

from ..gridding import ON_A_GRID
from . import gates, rewrite

#: What data has shown: a layer's moments, a table's weight per row, or nothing.
type Evidence = Moments | Array | None


def _refusal(readers: list[Layer]) -> str | None:
    """Why the weight that these layers read cannot be split."""
    first = readers[0]
    if fake_quant.grid_of(first.weight):
        return ON_A_GRID
    if any(layer.kind is Kind.OTHER and not is_recurrent(layer) for layer in readers):
        return "of a kind that has no split"
    if any(layer.layout.groups > 1 for layer in readers):
        return "grouped or depthwise"
    if read_otherwise(readers):
        return "weight also read by something that is no layer"
    reshaped = any(layer.kind is Kind.CONV and layer.layout != first.layout for layer in readers)
    if reshaped or mixed_readers(readers):
        return "weight read in several layouts"
    return None if np.isfinite(content(first.weight)).all() else "weight not finite"


def find_targets(
    model: ir.Model, context: Context, spatial: bool = False
) -> tuple[dict[str, FactorizableWeight], dict[str, str]]:
    """The weights that may be split, by their first reader, and for each other layer why not."""
    layers, untouched = context.layers(model)
    chosen, refused = sift(layers, _refusal)
    return {
        readers[0].name: FactorizableWeight(readers, spatial) for readers in chosen
    }, untouched | refused


@dataclass(frozen=True)
class FactorizableWeight:
    """A weight and the layers that read it. They all get the same two factors."""

    readers: list[Layer]
    spatial: bool

    @property
    def layer(self) -> Layer:
        return affine(self.readers[0])

    @property
    def stored_only(self) -> bool:
        """Whether the factors are multiplied out at load, and so save bytes but no time."""
        return isinstance(layer := self.layer, Gates) and layer.on_state

    @property
    def width(self) -> int:
        """How many columns of the kernel go to the second factor: all of them, or one."""
        layout = self.layer.layout
        kernel = [layout.shape[axis] for axis in layout.axes[1:-1]]
        return kernel[1] if self.spatial and len(kernel) == 2 and kernel[0] > 1 else 1

    @property
    def sides(self) -> tuple[int, int]:
        """The shape of the matrix that is factored."""
        layout = self.layer.layout
        if isinstance(self.layer, Gates):
            return gates.shape(self.layer)[1:]
        if self.layer.kind is Kind.EMBEDDING:
            return layout.channels, layout.fan_in
        return layout.fan_in // self.width, layout.channels * self.width

    @property
    def full_rank(self) -> int:
        return min(self.sides)

    def size(self, rank: int) -> int:
        """The weights in the factors."""
        pairs = gates.shape(self.layer)[0] if isinstance(self.layer, Gates) else 1
        return pairs * rank * sum(self.sides)

    def observe(self, model: ir.Model, calibrator: LayerwiseCalibrator | None) -> Evidence:
        layer = self.layer
        if calibrator is not None and can_fit(layer, model):
            return calibrator.moments(layer)
        alone = len(self.readers) == 1 and in_main_graph(layer.node, model)
        if calibrator is not None and layer.kind is Kind.EMBEDDING and alone:
            counts = calibrator.counts(layer)
            # Half of the weight is spread evenly, for the rows that the samples never showed.
            shares: Array = (counts / max(counts.sum(), 1) + 1 / len(counts)) / 2
            return shares
        return None

    def spectrum(self, evidence: Evidence) -> Array:
        """The share of the output's variance in each direction, largest first."""
        if isinstance(self.layer, Gates):
            found = gates.spectrum(self.layer, evidence if isinstance(evidence, Moments) else None)
        else:
            found = energies(*self._problem(self.layer.matrix(), evidence))
        shares: Array = found / max(found.sum(), 1e-300)
        return shares

    def _problem(self, weight: Array, evidence: Evidence) -> tuple[Array, Array | None]:
        """The matrix to factor, and the covariance of what it multiplies."""
        matrix = weight[0].T if self.layer.kind is Kind.EMBEDDING else weight[0]
        covariance = evidence.damped()[0] if isinstance(evidence, Moments) else evidence
        if self.width > 1:
            split = (-1, self.width, self.layer.layout.shape[self.layer.layout.axes[-1]])
            matrix = matrix.reshape(*split, matrix.shape[1]).swapaxes(1, 2).reshape(self.sides)
            if covariance is not None:
                blocks = covariance.reshape(
                    len(covariance) // (split[1] * split[2]), *split[1:], *split
                )
                covariance = np.einsum("awcbwd->acbd", blocks).reshape(len(matrix), -1)
        return matrix, covariance

    def split(self, editor: Editor, rank: int, evidence: Evidence) -> None:
        moments = evidence if isinstance(evidence, Moments) else None
        if isinstance(self.layer, Gates):
            gates.split(editor, self.readers, rank, moments)
            return
        weight = self.layer.matrix() if moments is None else moments.refit()
        matrix, covariance = self._problem(weight, evidence)
        first, second = factor(matrix, rank, covariance)
        mixing = first
        if self.width > 1:
            mixing = self._spread(first)
            second = (
                second.reshape(rank, self.width, -1).swapaxes(0, 1).reshape(mixing.shape[1], -1)
            )
            if moments is not None:  # The columns of the kernel were taken as uncorrelated.
                weighted = mixing.T @ moments.damped()
                gram = (weighted @ mixing).astype(np.float64)
                gram += 1e-7 * gram.trace(axis1=1, axis2=2) * np.eye(len(second)) / len(second)
                second = solve_positive(gram, weighted @ weight)[0].astype(np.float32)
        bias = None if moments is None else moments.bias((mixing @ second)[None])
        rewrite.split(editor, self.readers, first, second, bias)

    def _spread(self, first: Array) -> Array:
        """The first factor of a spatial split, as it acts on whole patches."""
        channels = self.layer.layout.shape[self.layer.layout.axes[-1]]
        rows = first.reshape(-1, channels, first.shape[1])
        spread: Array = np.einsum("hcr,wv->hwcvr", rows, np.eye(self.width, dtype=first.dtype))
        return spread.reshape(self.layer.layout.fan_in, -1)
