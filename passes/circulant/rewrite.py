"""Putting circulant vectors in the place of a weight.

Only the vectors are stored, as ``(k, p, groups · q)``. A node named ``NAME/circulant`` reads them,
and is the layer that later passes see. All that follows from them is computed at load.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, content, name_of, operand
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.solve.circulant import BlockCirculant

from . import fourier, waves
from .emit import Emitter
from .weight import CirculantWeight, Form

_FLOAT = ir.DataType.FLOAT
_END = np.iinfo(np.int64).max


class Rewriter:
    """Rewrites the weights of one model, which share their cosines."""

    def __init__(self, model: ir.Model) -> None:
        self.editor = Editor(model)
        self._cosines: dict[int, tuple[ir.Value, ir.Value]] = {}

    def rewrite(
        self, target: CirculantWeight, found: BlockCirculant, forms: Mapping[str, Form]
    ) -> None:
        """Replace the weight by vectors, with each reader in its form. Dead nodes are left."""
        editor, weight = self.editor, target.layer.weight
        assert weight.graph is not None
        stored = ir.DataType.from_numpy(content(weight).dtype)
        _, p, _, block = found.vectors.shape
        array = found.vectors.transpose(3, 1, 0, 2).reshape(block, p, -1).astype(stored.numpy())
        vectors = editor.constant(weight.graph, array, f"{name_of(weight)}_c")
        at_load = Emitter(editor, weight.graph[0])
        vectors = at_load.cast(vectors, stored, _FLOAT)
        gains = None
        if found.gains is not None:
            gains = editor.constant(weight.graph, found.gains.ravel(), f"{name_of(weight)}_gain")
        needed = Form.DENSE in (forms[layer.name] for layer in target.readers)
        name = f"{target.layer.name}/{'circulant' if needed else 'expand'}"
        whole = _expand(at_load, target, found, vectors, gains, editor.fresh(name))
        whole = at_load.cast(whole, _FLOAT, stored)
        editor.replace(weight, whole)
        for layer in target.readers:
            if forms[layer.name] is not Form.DENSE:
                self._transform(layer, forms[layer.name], found, vectors, gains)
        editor.model.graph.sort()

    def _transform(
        self,
        layer: Layer,
        form: Form,
        found: BlockCirculant,
        vectors: ir.Value,
        gains: ir.Value | None,
    ) -> None:
        """Compute the layer in the frequency domain, in float32."""
        node, emit = layer.node, Emitter(self.editor, layer.node)
        _, p, q, block = found.vectors.shape
        shape = block, p, q
        split = waves.best_split(p, q, block)
        length = fourier.length(block) if form is Form.DFT else split.length
        source = _channels_last(emit, layer)
        flat = node.op_type == "Gemm" or (source.shape is not None and len(source.shape) == 2)
        x = emit.cast(source, layer.dtype, _FLOAT)
        if found.inputs != p * block:
            x = x if flat else emit.reshape(x, -1, found.inputs)
            x = emit.resize(x, 1, 2, found.inputs, p * block)
        if length != block:
            x = emit.resize(emit.reshape(x, -1, block), 1, 2, block, length)
        reader = self.editor.fresh(f"{layer.name}/circulant")
        if form is Form.DFT:
            spectrum = fourier.spectra(emit, vectors, shape, reader)
            y = fourier.convolve(emit, x, shape, spectrum, layer.name)
        else:
            tables = self._tables(split.size)
            spectrum = waves.spectra(emit, vectors, shape, tables[0], reader)
            y = waves.convolve(emit, x, shape, tables, spectrum, layer.name)
        if length != block:
            y = emit.resize(emit.reshape(y, -1, length), 1, 2, length, block)
        y = emit.resize(emit.reshape(y, -1, q * block), 1, 2, q * block, found.outputs)
        y = emit.cast(y if gains is None else emit("Mul", y, gains), _FLOAT, layer.dtype)
        if (bias := operand(node, 2)) is not None:
            y = emit("Add", y, bias)
        if not flat:
            leading = emit("Slice", emit("Shape", source), emit.ints(0), emit.ints(-1))
            sizes = emit("Concat", leading, emit.ints(found.outputs), axis=0)
            y = emit("Reshape", y, sizes, allowzero=1)
        if layer.kind is Kind.CONV:
            last = len(layer.layout.shape) - 1
            y = emit("Transpose", y, perm=(0, last, *range(1, last)))
        self.editor.replace(node.outputs[0], y)
        self.editor.remove(node)

    def _tables(self, size: int) -> tuple[ir.Value, ir.Value]:
        if size not in self._cosines:
            at_load = Emitter(self.editor, self.editor.model.graph[0])
            self._cosines[size] = waves.cosines(at_load, size)
        return self._cosines[size]


def _expand(
    emit: Emitter,
    target: CirculantWeight,
    found: BlockCirculant,
    vectors: ir.Value,
    gains: ir.Value | None,
    name: str,
) -> ir.Value:
    """Emit the nodes that expand the vectors to the full weight, in its stored layout."""
    (groups, p, q, _), (rows, columns) = found.vectors.shape, found.corner
    blocks = emit("Gather", vectors, emit.differences(rows, columns), name=name)
    whole = emit.reshape(emit("Transpose", blocks, perm=(3, 1, 2, 0)), groups, q * columns, -1)
    whole = emit.resize(whole, 1, 3, q * columns, found.outputs)
    whole = emit.resize(whole, 2, 3, p * rows, found.inputs)
    if gains is not None:
        whole = emit("Mul", whole, emit.reshape(gains, groups, -1, 1))
    whole = emit.reshape(whole, *(target.layer.layout.shape[axis] for axis in target.axes))
    order = np.argsort(target.axes).tolist()
    return whole if order == sorted(order) else emit("Transpose", whole, perm=order)


def _channels_last(emit: Emitter, layer: Layer) -> ir.Value:
    """The positions at which the layer applies its matrix."""
    x = layer.input
    if layer.kind is not Kind.CONV:
        return x
    axes = range(2, len(layer.layout.shape))
    if max(strides := layer.node.attributes.get_ints("strides", [1])) > 1:
        bounds = (emit.ints(*[bound] * len(axes)) for bound in (0, _END))
        x = emit("Slice", x, *bounds, emit.ints(*axes), emit.ints(*strides))
    return emit("Transpose", x, perm=(0, *axes, 1))
