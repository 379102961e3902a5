"""Early exits as the working model carries them.

Until it is lowered, a cascade computes every stage for every row, and picks each row's answer by
``Where(sure, early answer, later answer)``. It thus stays a flat graph, whose layers can be found,
counted and lowered like any others.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, remove_unused, required
from onnxshrink.graph.meta import MetaKey
from onnxshrink.utils.arrays import Array


class CrossValidated(NamedTuple):
    """A cascade's answers to its calibration samples, each by heads and thresholds made without it.

    They test the early answers as fairly as held-out samples do, and there are more of them.
    """

    whole: Array  #: The scores of the model without exits, with a row for each sample or token.
    scores: Array  #: Those of the cascade.
    samples: Array  #: The sample of each row.
    early: Array  #: Whether each row is answered early.
    labels: Array  #: The class of each row, where the samples have labels.
    exclusive: bool  #: Whether the classes exclude each other.
    spent: float  #: The share of the budget that the model without exits uses, on held-out samples.


CROSS_VALIDATED = MetaKey[CrossValidated | None]("cross-validated", None)
#: Marks a Where node as an exit. Its condition has one entry for each row of the batch.
IS_EXIT = MetaKey("exit", False)
#: The output of :func:`early_flags`.
EARLY = "answered early"


def exits(model: ir.Model) -> list[ir.Node]:
    """The exits, from the first that a row reaches to the last."""
    return [node for node in reversed(model.graph) if IS_EXIT.get(node)]


def early_flags(cascade: ir.Model) -> ir.Model:
    """A cascade without its last stage, which gives 1 for each row that is answered early."""
    model = cascade.clone()
    editor, found = Editor(model), exits(model)
    for node in found:
        flag = editor.op(node, "Cast", required(node, 0), to=ir.DataType.FLOAT)
        node.replace_input_with(1, flag)
        node.outputs[0].shape = None
    found[-1].replace_input_with(2, flag)
    IS_EXIT.set(found[-1], False)
    model.graph.outputs.clear()
    model.graph.outputs.append(found[0].outputs[0])
    found[0].outputs[0].name = EARLY
    remove_unused(model)
    return model
