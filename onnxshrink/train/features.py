"""Choosing the inner values for feature distillation. They also end the blocks trained alone."""

from collections.abc import Iterator

import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.data.padding import without_padding
from onnxshrink.graph.edit import name_of
from onnxshrink.graph.flow import bottlenecks, dependents
from onnxshrink.train.batches import DistillationBatch
from onnxshrink.train.student import Student

_MOST_BLOCKS = 24
_UNRELATED = 0.8  # A relative squared error from which on two values share only their name.
_RESCALED = 0.5  # If a gain per channel leaves less of the error, a pass has changed the units.


def shared_bottlenecks(student: Student, teacher: ir.Model) -> list[list[str]]:
    """The values through which all of the student's signal passes, and that the teacher names too.

    They come in runs, with no layer inside a run and at least one between two.
    """
    known = {name_of(value) for node in teacher.graph for value in node.outputs}
    runs = ([name_of(v) for v in run if name_of(v) in known] for run in _runs(student))
    return [run for run in runs if run]


def _runs(student: Student) -> Iterator[list[ir.Value]]:
    graph, layers = student.graph.model.graph, {layer.node for layer in student.layers}
    varying = dependents(graph, (value for value in graph.inputs if not value.is_initializer()))
    signal = dependents(graph, (v for node in layers for v in node.outputs if v in varying))
    run: list[ir.Value] = []
    for node, value in bottlenecks(graph, signal):
        if node in layers:  # The run after the last layer leads to the outputs, and is dropped.
            yield run
            run = []
        if value is not None and not value.is_graph_output():
            run.append(value)


@torch.no_grad()
def choose_features(student: Student, runs: list[list[str]], batch: DistillationBatch) -> list[str]:
    """From each run, the last value ahead of any pooling that still means what it did."""
    values = student.graph.run(batch.inputs, [name for run in runs for name in run])
    chosen = []
    for run in runs:
        alike = [name for name in run if _alike(values[name], batch.targets.get(name), batch)]
        if alike:
            chosen.append(max(reversed(alike), key=lambda name: values[name].numel()))
    return chosen[:: -(len(chosen) // _MOST_BLOCKS + 1)][::-1]


def _alike(actual: Tensor, expected: Tensor | None, batch: DistillationBatch) -> bool:
    if expected is None or expected.ndim < 2 or getattr(actual, "shape", None) != expected.shape:
        return False
    actual, expected = (without_padding(x, batch.mask) for x in (actual.float(), expected))
    error = (actual - expected).square().sum()
    if not error < _UNRELATED * (expected - expected.mean()).square().sum():
        return False
    for axis in {1, expected.ndim - 1}:
        new, old = (value.movedim(axis, 0).flatten(1) for value in (actual, expected))
        gains = (new * old).sum(1, keepdim=True) / old.square().sum(1, keepdim=True).clamp(1e-30)
        if old.shape[1] >= 8 and (new - gains * old).square().sum() < _RESCALED * error:
            return False
    return True
