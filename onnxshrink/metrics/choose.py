"""From what the user asked for, and what the model looks like, to a metric."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Samples
from onnxshrink.errors import UsageError
from onnxshrink.graph.edit import is_op, name_of, required
from onnxshrink.metrics.base import Metric
from onnxshrink.metrics.cosine import Cosine
from onnxshrink.metrics.custom import Custom, ScoreFunction
from onnxshrink.metrics.error import Error
from onnxshrink.metrics.perplexity import Perplexity
from onnxshrink.metrics.top1 import Top1

NAMES = ("auto", "top1", "cosine", "error", "perplexity")


def choose_metric(
    request: str | ScoreFunction, model: ir.Model, samples: Samples, outputs: dict[str, Any]
) -> tuple[Metric, str]:
    """The metric, and why. ``outputs`` are the model's for the first sample."""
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
    floats = [
        value
        for value in model.graph.outputs
        if isinstance(found := outputs[name_of(value)], np.ndarray) and found.dtype.kind == "f"
    ]
    hints = {name_of(value): hint for value in floats if (hint := _hint(value))}
    scores = next(iter(hints), name_of(floats[0]) if floats else None)
    if request == "auto":
        return _automatic(scores, hints, floats, samples, outputs)
    if scores is None:
        raise UsageError(f"The metric {request} needs a float output. Use the metric error.")
    return Top1(scores) if request == "top1" else Perplexity(scores), f"as asked, on {scores}"


def _automatic(
    scores: str | None,
    hints: dict[str, str],
    floats: list[ir.Value],
    samples: Samples,
    outputs: dict[str, Any],
) -> tuple[Metric, str]:
    shape: tuple[int, ...] = () if scores is None else outputs[scores].shape
    labels = samples.first.labels
    if scores is not None and len(shape) in (2, 3):
        if labels is not None and labels.dtype.kind in "iub":
            return Top1(scores), f"the data has labels, taken for the output {scores}"
        # Other outputs would go unjudged, unless they are the same scores before a Softmax.
        if scores in hints and shape[-1] > 1:
            if len(hints) == len(floats) and all(outputs[n].shape == shape for n in hints):
                return Top1(scores), hints[scores]
            return Error(), "the model has outputs besides its class scores"
    return Error(), "nothing marks the model as a classifier"


def _hint(output: ir.Value) -> str | None:
    node = output.producer()
    while node is not None and is_op(node, "Identity"):
        node = required(node, 0).producer()
    if node is not None and is_op(node, "Softmax", "LogSoftmax"):
        axis = node.attributes.get_int("axis", -1)
        if axis == -1 or (output.shape is not None and axis == len(output.shape) - 1):
            return "the model ends in a Softmax"
    return "an output is named logits" if name_of(output).lower() == "logits" else None
