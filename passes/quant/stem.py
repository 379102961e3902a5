"""Reshaping a Conv of few input channels, such as an image's three, for the fast integer kernel.

That kernel takes channels in fours. A large kernel of stride 2 gets them by SpaceToDepth, which
turns 7 x 7 x 3 into 4 x 4 x 12 at stride 1. Any other gets channels of zeros.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, assign, content, required
from onnxshrink.layers.layer import Kind, Layer, layers_of

_QUAD = 4
_LARGE_KERNEL = 5


def widen_stem(editor: Editor, layer: Layer) -> Layer:
    """The layer, rewritten without changing its output if its channels call for that."""
    plain = layer.kind is Kind.CONV and layer.layout.groups == 1 and not layer.shared
    if not plain or required(layer.node, 1) is not layer.weight:
        return layer
    if content(layer.weight).shape[1] >= _QUAD:
        return layer
    if not _fold_space(editor, layer):
        _pad_channels(editor, layer)
    return layers_of(layer.node)[0]


def _pad_channels(editor: Editor, layer: Layer) -> None:
    weight = content(layer.weight)
    pads = np.zeros((2, weight.ndim), np.int64)
    pads[1, 1] = _QUAD - weight.shape[1]
    layer.node.replace_input_with(0, editor.op(layer.node, "Pad", layer.input, pads.reshape(-1)))
    assign(layer.weight, np.pad(weight, pads.T))


def _fold_space(editor: Editor, layer: Layer) -> bool:
    node, weight, shape = layer.node, content(layer.weight), layer.input.shape
    attributes = node.attributes
    if (
        tuple(attributes.get_ints("strides", ())) != (2, 2)
        or set(attributes.get_ints("dilations", (1,))) != {1}
        or attributes.get_string("auto_pad", "NOTSET") != "NOTSET"
        or min(weight.shape[2:]) < _LARGE_KERNEL
        or shape is None
        or not all(isinstance(size, int) and size % 2 == 0 for size in shape[2:])
    ):
        return False
    size, kernel = np.array(shape[2:]), np.array(weight.shape[2:])
    ahead, behind = np.reshape(attributes.get_ints("pads", (0,) * 4), (2, 2))
    outputs = (size + ahead + behind - kernel) // 2 + 1
    # Taps of zeros make the kernel start on an even pixel and span whole blocks.
    lead = ahead % 2
    half = (kernel + lead + 1) // 2
    ahead = (ahead + lead) // 2
    behind = outputs - 1 + half - size // 2 - ahead
    if (behind < 0).any():
        return False
    weight = np.pad(weight, [(0, 0), (0, 0), *zip(lead, 2 * half - kernel - lead, strict=True)])
    blocks = weight.reshape(*weight.shape[:2], half[0], 2, half[1], 2).transpose(0, 3, 5, 1, 2, 4)
    assign(layer.weight, blocks.reshape(len(weight), -1, *half))
    node.replace_input_with(0, editor.op(node, "SpaceToDepth", layer.input, blocksize=2))
    for name in ("strides", "kernel_shape"):
        attributes.pop(name, None)
    attributes["pads"] = ir.AttrInt64s("pads", [*ahead.tolist(), *behind.tolist()])
    return True
