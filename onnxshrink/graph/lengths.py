"""The nodes whose values set the sizes of later tensors, such as durations in text-to-speech."""

import onnx_ir as ir

from onnxshrink.graph.edit import is_op
from onnxshrink.graph.segment import reads

#: For each operator, the inputs whose values set the shape of its result.
_SIZING = {
    **dict.fromkeys(("Range", "ConstantOfShape", "NonZero", "Unique"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "Resize"), slice(1, None)),
    **dict.fromkeys(("Pad", "Compress", "TopK", "OneHot"), slice(1, 2)),
    "NonMaxSuppression": slice(None),
    "Loop": slice(2),
}


def deciding_lengths(model: ir.Model) -> set[ir.Node]:
    """The main graph's nodes whose values reach a size. Reading only their shape does not count."""
    deciding: set[ir.Node] = set()
    values: set[ir.Value | None] = set()
    for node in reversed(model.graph):
        if not values.isdisjoint(node.outputs) and not is_op(node, "Shape", "Size"):
            deciding.add(node)
            values.update(reads(node))
        elif is_op(node, *_SIZING):
            values.update(node.inputs[_SIZING[node.op_type]])
    return deciding
