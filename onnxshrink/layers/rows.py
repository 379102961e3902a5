"""A layer's input and output tensors as the rows of ``Y = X @ W + b``."""

import numpy as np
import onnx_ir as ir

from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.utils.arrays import Array


def channel_rows(tensor: Array, axis: int, positions: Array) -> Array:
    """The channel vectors at some positions, which count over all other axes in C order."""
    if axis == -1:
        return tensor.reshape(-1, tensor.shape[-1])[positions]
    flat = tensor.reshape(*tensor.shape[:2], -1)
    sample, place = np.divmod(positions, flat.shape[2])
    return np.asarray(flat[sample, :, place])


def layer_rows(layer: Layer, x: Array, y: Array, positions: Array) -> tuple[Array, Array]:
    """``X`` and ``Y`` at some output positions, each float32 ``(groups, rows, columns)``."""
    groups, count = layer.layout.groups, len(positions)
    if layer.kind is Kind.CONV:
        taps = _patches(layer.node, np.array(layer.layout.kernel), x, y.shape, positions)
    else:
        taps = channel_rows(x, -1, positions)[:, None]
    inputs = taps.reshape(count, taps.shape[1], groups, -1).transpose(2, 0, 1, 3)
    outputs = channel_rows(y, layer.channel_axis, positions).reshape(count, groups, -1)
    return (
        inputs.reshape(groups, count, -1).astype(np.float32, copy=False),
        outputs.transpose(1, 0, 2).astype(np.float32, copy=False),
    )


def _patches(
    node: ir.Node, kernel: Array, x: Array, out_shape: tuple[int, ...], positions: Array
) -> Array:
    """What a Conv sees at each position: ``(positions, taps, channels)``."""
    rank, attributes = len(kernel), node.attributes
    strides = np.array(attributes.get_ints("strides", [1] * rank))
    dilations = np.array(attributes.get_ints("dilations", [1] * rank))
    size = np.array(x.shape[2:])
    reach = (np.array(out_shape[2:]) - 1) * strides + (kernel - 1) * dilations + 1
    missing = np.maximum(reach - size, 0)
    ahead = {"SAME_UPPER": missing // 2, "SAME_LOWER": missing - missing // 2}.get(
        attributes.get_string("auto_pad", "NOTSET"),
        np.array(attributes.get_ints("pads", [0] * rank)[:rank]),
    )
    sample, *place = np.unravel_index(positions, (out_shape[0], *out_shape[2:]))
    offsets = np.indices(tuple(kernel)).reshape(rank, 1, -1) * dilations[:, None, None]
    where = (np.array(place) * strides[:, None] - ahead[:, None])[:, :, None] + offsets
    inside = ((where >= 0) & (where < size[:, None, None])).all(axis=0)
    patches: Array = np.moveaxis(x, 1, -1)[(sample[:, None], *np.where(inside, where, 0))]
    patches[~inside] = 0
    return patches
