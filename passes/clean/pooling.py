"""Rewriting pools so that they can reach integer kernels.

A mean over all spatial axes becomes GlobalAveragePool, and dilations of one are dropped.
"""

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, is_op, required
from onnxshrink.graph.operators import argument


def normalise_pools(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if is_op(node, "AveragePool") and set(node.attributes.get_ints("dilations", ())) == {1}:
            del node.attributes["dilations"]
        if not is_op(node, "ReduceMean"):
            continue
        x, axes = required(node, 0), argument(node, "axes", 1) or ()
        if x.dtype != ir.DataType.FLOAT or x.shape is None or len(x.shape) != 4:
            continue
        if sorted(axis % 4 for axis in axes) == [2, 3]:
            mean = editor.op(node, "GlobalAveragePool", x)
            if not node.attributes.get_int("keepdims", 1):
                mean = editor.op(node, "Flatten", mean)
            editor.replace(node.outputs[0], mean)
            editor.remove(node)
