"""From what the user asked for, and what the model looks like, to a metric."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array, Feed
from onnxshrink.data.samples import Samples
from onnxshrink.errors import DataError, UsageError
from onnxshrink.graph.edit import is_op, name_of, required
from onnxshrink.metrics.base import Metric, Pair
from onnxshrink.metrics.cosine import Cosine
from onnxshrink.metrics.custom import Custom, ScoreFunction
from onnxshrink.metrics.error import Error
from onnxshrink.metrics.perplexity import Perplexity
from onnxshrink.metrics.top1 import ABOVE_CHANCE, Top1

NAMES = ("auto", "top1", "cosine", "error", "perplexity")
Run: TypeAlias = Callable[[Feed], dict[str, Any]]

_GLANCE = 64


def choose_metric(
    request: str | ScoreFunction, model: ir.Model, samples: Samples, run: Run
) -> tuple[Metric, str]:
    """The metric, and why. ``run`` runs the original."""
    if isinstance(request, str) and request not in NAMES and ".py:" not in request:
        raise UsageError(f"Unknown metric {request!r}. Use {', '.join(NAMES)} or FILE.py:FUNC.")
    if samples.synthetic:
        if request not in ("auto", "error"):
            raise UsageError("That metric needs real samples. Give data, or use the metric error.")
        return Error(), "no data: checked on synthetic inputs only"
    if not isinstance(request, str):
        return Custom(request), "as asked"
    if request not in NAMES:
        return Custom.from_file(request), "as asked"
    if request in ("cosine", "error"):
        return Cosine() if request == "cosine" else Error(), "as asked"
    outputs = run(samples.first.feed)
    floats = {n: a for n, a in outputs.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f"}
    hints = {
        name_of(value): hint
        for value in model.graph.outputs
        if name_of(value) in floats and (hint := _hint(value))
    }
    scores = next(iter(hints or floats), None)
    if request == "auto" and scores is None:
        return Error(), "the model has no float tensor as an output"
    if request == "auto" and scores is not None:
        if any(not isinstance(found, np.ndarray) for found in outputs.values()):
            return Error(), "the model has several outputs"
        return _automatic(scores, hints, floats, samples, run)
    if scores is None and request == "top1":
        scores = next((name for name, found in outputs.items() if _are_maps(found)), None)
    if scores is None:
        raise UsageError(f"The metric {request} needs a float output. Use the metric error.")
    return Top1(scores) if request == "top1" else Perplexity(scores), f"as asked, on {scores}"


def _are_maps(output: Any) -> bool:
    return isinstance(output, list) and bool(output) and isinstance(output[0], dict)


def _automatic(
    scores: str, hints: dict[str, str], floats: dict[str, Array], samples: Samples, run: Run
) -> tuple[Metric, str]:
    shape = floats[scores].shape
    # Other outputs would go unjudged, unless they are the same scores before a Softmax.
    if len(floats) > 1 and any(n not in hints or a.shape != shape for n, a in floats.items()):
        return Error(), "the model has several outputs"
    if len(shape) in (2, 3):
        if scores in hints and (shape[-1] > 1 or samples.first.labels is not None):
            return Top1(scores), hints[scores]
        if _predicts_labels(scores, samples, run):
            return Top1(scores), f"the output {scores} predicts the labels"
    return Error(), "nothing marks the model as a classifier"


def _predicts_labels(scores: str, samples: Samples, run: Run) -> bool:
    """Labels may be left over from another task, or be targets of a regression."""
    if samples.first.labels is None:
        return False
    spread = samples.pick(range(0, len(samples), -(-len(samples) // _GLANCE)))
    pairs = [Pair(batch, found := run(batch.feed), found) for batch in spread]
    try:
        accuracy = Top1(scores).judge(pairs).before or 0.0
    except DataError:
        return False
    chance = 100 / max(pairs[0].expected[scores].shape[-1], 2)
    return bool(accuracy > chance + ABOVE_CHANCE * (100 - chance))


def _divides_by_sum(node: ir.Node) -> bool:
    """A Softmax over the last axis that is written out, as JAX does it."""
    if not is_op(node, "Div") or not is_op((powers := required(node, 0)).producer(), "Exp"):
        return False
    total = required(node, 1).producer()
    while total is not None and is_op(total, "Reshape", "Expand", "Unsqueeze"):
        total = required(total, 0).producer()
    if total is None or not is_op(total, "ReduceSum") or total.inputs[0] is not powers:
        return False
    stored = required(total, 1) if len(total.inputs) > 1 else None
    tensor = None if stored is None else ir.convenience.get_const_tensor(stored)
    axes = total.attributes.get_ints("axes", ()) if tensor is None else tensor.numpy().flat
    return list(axes) in ([-1], [len(node.outputs[0].shape or ()) - 1])


def _hint(output: ir.Value) -> str | None:
    node = output.producer()
    while node is not None and is_op(node, "Identity"):
        node = required(node, 0).producer()
    if node is not None and is_op(node, "Softmax", "LogSoftmax"):
        axis = node.attributes.get_int("axis", -1)
        if axis == -1 or (output.shape is not None and axis == len(output.shape) - 1):
            return "the model ends in a Softmax"
    if node is not None and _divides_by_sum(node):
        return "the model ends in a Softmax"
    return "an output is named logits" if name_of(output).lower() == "logits" else None
