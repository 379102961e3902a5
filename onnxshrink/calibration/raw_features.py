"""Layers that read features of unknown scale and offset, which synthetic inputs cannot test.

A table's columns may be ratios, ages and incomes. A small weight then stands for a large input, and
an error that is small against the other weights ruins it. Only the weights can show that a storage
is safe for such a layer.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import is_constant, is_op
from onnxshrink.graph.segment import reads, subgraphs
from onnxshrink.layers.layer import Kind, Layer, layers_in, layers_of

UNKNOWN_SCALE = "reads features of unknown scale, which no sample shows"
#: Parts of the names of operators after which all features have a known scale.
_NORMALISING = ("Normalization", "Softmax", "Sigmoid", "Tanh")
_LINEAR = (
    *("Add", "Sub", "Cast", "Concat", "Identity", "Flatten", "Reshape", "Slice", "Split"),
    *("Squeeze", "Unsqueeze", "Transpose"),
)
_COLUMN_ERROR = 0.05  # The relative error that the weights of any one input may have.
#: A large bias cancels large offsets of the inputs, which multiply the weights' errors. This is the
#: error that they may cause, where outputs vary by about 1.
_OFFSET_ERROR = 0.02
_SAMPLED = 1 << 22  # At most about this many weights of a layer are checked.


def raw_readers(model: ir.Model) -> dict[ir.Node, bool]:
    """The layers that an input reaches without passing a normalisation or a hidden activation.

    For each, whether it is a projection that the next layer reads directly. One such as a PCA
    leaves the scale unknown, and its least outputs may count as much as its largest.
    """
    given = (x for x in model.graph.inputs if x.dtype is not None and not x.is_initializer())
    # Integers count too, where a Cast makes features of them and not indices.
    raw, readers = set(given), dict[ir.Node, bool]()
    projected: dict[ir.Value, set[ir.Node]] = {}
    for node in model.graph.all_nodes():
        sources = {each for x in node.inputs if x in projected for each in projected[x]}
        if not sources and raw.isdisjoint(reads(node)):
            continue
        if layers := layers_of(node):
            if not is_op(node, "Gather", "GatherND"):
                readers |= {x.node: False for x in layers if x.input in raw or x.input in projected}
                readers |= dict.fromkeys(sources, True)
            if node in readers and is_op(node, "MatMul", "Gemm", "Conv"):
                projected[node.outputs[0]] = {node}
        elif raw.isdisjoint(reads(node)):
            scales = is_op(node, "Mul", "Div") and any(map(is_constant, node.inputs))
            if scales or is_op(node, *_LINEAR):
                projected |= dict.fromkeys(node.outputs, sources)
        elif not (is_op(node, "Shape", "Size") or any(x in node.op_type for x in _NORMALISING)):
            bodies = subgraphs(node)
            raw.update(value for graph in bodies for value in graph.inputs)
            raw.update(() if layers_in(bodies) else node.outputs)
    return readers


def keeps_columns(layer: Layer, half: bool) -> bool:
    """Whether float16, or else int8 with a scale per output, is exact enough for every input."""
    matrix = layer.matrix()
    matrix = matrix[:, :, :: -(-matrix.size // _SAMPLED)].astype(np.float64)
    if half:
        stored = matrix.astype(np.float16).astype(np.float64)
    else:
        steps = np.abs(matrix).max(axis=1, keepdims=True).clip(1e-300) / 127
        stored = np.rint(matrix / steps) * steps
    # Each output counts alike, and all taps of a kernel read one column.
    sizes = np.square(matrix).mean(axis=1, keepdims=True).clip(1e-300)
    columns = layer.layout.in_channels if layer.kind is Kind.CONV else matrix.shape[1]
    errors, wholes = (
        (np.square(x) / sizes).reshape(len(x), -1, columns, x.shape[2]).sum(axis=(1, 3))
        for x in (stored - matrix, matrix)
    )
    overall = np.sqrt(errors.sum() / max(wholes.sum(), 1e-300))
    offset = overall * np.sqrt(np.square(layer.bias(), dtype=float).mean())
    return bool((errors <= _COLUMN_ERROR**2 * wholes).all() and offset <= _OFFSET_ERROR)
