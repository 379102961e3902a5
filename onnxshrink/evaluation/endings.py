"""How a graph ends at each output, and the scores behind an output that is a decision.

A count of changed decisions says little on few samples, and nothing of how near the others came to
changing. So the float tensor from which a decision is taken is made an output too, and judged.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from onnxshrink.graph.edit import Editor, is_op, name_of, remove_unused, required
from onnxshrink.graph.segment import ancestors, reads, subgraphs

SOFTMAX, SIGMOID, ARGMAX, THRESHOLD, NMS = "Softmax", "Sigmoid", "ArgMax", "threshold", "NMS"
TOP_ROWS = "top rows"  # The rows that TopK has picked from a tensor other than its scores.
_COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_DECIDERS = ("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Round", *_COMPARISONS)
_SAME_KIND = ("Identity", "Cast", "Squeeze", "Unsqueeze", "Flatten", "Reshape", "ReduceMean")
#: Parts of the names of operators that hold or may hold weights.
_LAYERS = ("MatMul", "Gemm", "Conv", "Einsum", "LSTM", "GRU", "RNN", "If", "Loop", "Scan")
_ENDS = (*_LAYERS, "Shape", "Size")


class Ending(NamedTuple):
    kind: str = ""
    axis: int = -1  #: The axis of the classes.

    @property
    def picks_rows(self) -> bool:
        """Whether the least change of some scores swaps whole rows of the output."""
        return self.kind in (NMS, TOP_ROWS)


def ending_of(output: ir.Value) -> Ending:
    node = output.producer()
    while node is not None and (is_op(node, *_SAME_KIND) or node.op_type == "ZipMap"):
        node = (output := required(node, 0)).producer()
    if node is None:
        return Ending()
    if is_op(node, "Softmax", "LogSoftmax"):
        return Ending(SOFTMAX, node.attributes.get_int("axis", -1))
    if is_op(node, "If"):
        place = list(node.outputs).index(output)
        endings = {ending_of(branch.outputs[place]) for branch in subgraphs(node)}
        return endings.pop() if len(endings) == 1 else Ending()
    if is_op(node, "Sigmoid"):
        return Ending(SIGMOID)
    if any(is_op(each, "NonMaxSuppression") for each in _nodes_behind(output)):
        return Ending(NMS)
    return Ending("" if _top_rows(output) is None else TOP_ROWS)


def _top_rows(output: ir.Value) -> tuple[ir.Node, ir.Node] | None:
    """The first Gather of computed rows by the indices of a TopK, and that TopK."""

    def top_k(value: ir.Value) -> ir.Node | None:
        return next((node for node in _nodes_behind(value) if is_op(node, "TopK")), None)

    for node in _nodes_behind(output):
        if is_op(node, "Gather", "GatherElements", "GatherND") and (
            top := top_k(required(node, 1))
        ):
            rows = required(node, 0)
            if top_k(rows) is None and _follows_layers([rows]):
                return node, top
    return None


def _follows_layers(values: Iterable[ir.Value]) -> bool:
    return any(part in node.op_type for node in ancestors(values) for part in _LAYERS)


def _nodes_behind(output: ir.Value) -> Iterator[ir.Node]:
    """The nodes from a value back to the last layers, depth first and operand by operand."""
    stack, seen = [output], set[ir.Node]()
    while stack:
        node = stack.pop().producer()
        if node is not None and node not in seen and not any(x in node.op_type for x in _ENDS):
            seen.add(node)
            yield node
            stack += [value for value in reversed(node.inputs) if value is not None]


def _decider(output: ir.Value) -> ir.Node | None:
    """The node that turns scores into this output."""
    nodes = list(_nodes_behind(output))
    for kinds in (("NonMaxSuppression",), _DECIDERS):
        if found := next((node for node in nodes if is_op(node, *kinds)), None):
            return found
    return next((node for node in reversed(nodes) if is_op(node, "Cast")), None)


def scores_name(output: str, part: str = "scores") -> str:
    return f"{output} (its {part})"


def with_scores(model: ir.Model, decisions: Iterable[str]) -> tuple[ir.Model, dict[str, Ending]]:
    """A model that also gives the scores behind these outputs, and what reads each of those.

    They are found by the graph's structure, since passes rename and replace tensors.
    """
    if not (names := set(decisions)):
        return model, {}
    model = model.clone()
    editor, found = Editor(model), {}

    def expose(before: ir.Node, name: str, ending: Ending, op_type: str, *inputs: ir.Value) -> None:
        value = editor.op(before, op_type, *inputs)
        value.name, found[name] = name, ending
        model.graph.outputs.append(value)

    for output in [value for value in model.graph.outputs if name_of(value) in names]:
        if (node := _decider(output)) is None:
            continue
        if not _follows_layers(reads(node)):
            continue
        name, first = name_of(output), required(node, 0)
        if is_op(node, "NonMaxSuppression"):
            expose(node, scores_name(name, "candidates"), Ending(), "Identity", first)
            expose(node, scores_name(name), Ending(), "Identity", required(node, 1))
        elif picked := _top_rows(output):
            for reader, part in zip(picked, ("candidates", "scores"), strict=True):
                expose(reader, scores_name(name, part), Ending(), "Identity", required(reader, 0))
        elif is_op(node, *_COMPARISONS):
            sides = (first, required(node, 1))[:: 1 if "Greater" in node.op_type else -1]
            expose(node, scores_name(name), Ending(THRESHOLD), "Sub", *sides)
        elif is_op(node, "ArgMax", "ArgMin", "TopK"):
            axis = node.attributes.get_int("axis", -1 if is_op(node, "TopK") else 0)
            least = is_op(node, "ArgMin") or not node.attributes.get_int("largest", 1)
            op_type = "Neg" if least else "Identity"
            expose(node, scores_name(name), Ending(ARGMAX, axis), op_type, first)
        else:
            expose(node, scores_name(name), Ending(), "Identity", first)
    return model, found


def without_scores(wider: ir.Model, model: ir.Model) -> ir.Model:
    """Takes from ``wider`` the outputs that :func:`with_scores` has added to those of ``model``."""
    if len(wider.graph.outputs) > len(model.graph.outputs):
        while len(wider.graph.outputs) > len(model.graph.outputs):
            wider.graph.outputs.pop()
        remove_unused(wider)
    return wider
