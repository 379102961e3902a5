"""onnxruntime's integer LSTM, which it never forms at load and so must be written out.

The kernel holds both matrices as 8-bit codes, quantizes its input once and its state at each step,
and computes the gates in float.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, Editor, content, ints, is_op, name_of, operand, required

_OPTIONAL = range(3, 8)  # Bias, lengths, both states and peepholes keep their places.
_ATTRIBUTES = (
    *("activation_alpha", "activation_beta", "activations"),
    *("clip", "direction", "hidden_size", "input_forget"),
)


def refusal(node: ir.Node) -> str | None:
    """Why this node cannot become a DynamicQuantizeLSTM."""
    if not is_op(node, "LSTM"):
        return f"onnxruntime has no integer {node.op_type}"
    if node.attributes.get_int("layout", 0):
        return "the integer LSTM takes no batch-first input"
    types = {required(node, slot).dtype for slot in range(3)} - {None}
    if others := types - {ir.DataType.FLOAT}:
        return f"it computes in {others.pop().numpy()}"  # type: ignore[union-attr]
    return None if "hidden_size" in node.attributes else "it does not state its hidden size"


def emit(editor: Editor, node: ir.Node, weights: Sequence[Sequence[ir.Value]]) -> None:
    """Insert the kernel ahead of ``node``, and let it take over the outputs.

    ``weights`` holds the codes, scale and zero point of W, then those of R. Codes have the shape
    of the float weight. Scale and zero point are initializers: scalars, or one entry for each row
    of all gates. With a scale per row, all zero points must agree, and be 0 for int8 codes.
    """
    directions = 2 if node.attributes.get_string("direction") == "bidirectional" else 1
    matrices, grids = [], []
    for codes, scale, zero in weights:
        rows, points = max(content(scale).size, content(zero).size), content(zero)
        if rows > 1 and (points.any() if points.dtype == np.int8 else np.ptp(points)):
            raise ValueError(f"The integer LSTM takes no zero point per row: {name_of(zero)!r}.")
        shape = ints(directions, rows) if rows > 1 else ints(directions)
        # onnxruntime folds these at load, so the file holds each number once.
        matrices.append(editor.op(node, "Transpose", codes, perm=(0, 2, 1)))
        grids += [editor.op(node, "Expand", value, shape) for value in (scale, zero)]
    inputs = [required(node, 0), *matrices, *(operand(node, slot) for slot in _OPTIONAL), *grids]
    kernel = editor.node(
        node,
        "DynamicQuantizeLSTM",
        inputs,
        name=name_of(node),
        domain=CONTRIB,
        outputs=len(node.outputs),
        **{key: node.attributes[key] for key in _ATTRIBUTES if key in node.attributes},
    )
    for old, new in zip(node.outputs, kernel.outputs, strict=True):
        if old.uses() or old.is_graph_output():
            editor.replace(old, new)
        else:
            new.name = ""  # The kernel then skips it.
