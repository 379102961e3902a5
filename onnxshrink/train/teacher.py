"""The teacher of distillation: the model whose values the student learns to give."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.runtime.session import Session
from onnxshrink.train.module import GraphModule
from onnxshrink.train.tensors import to_tensor
from onnxshrink.utils.arrays import Feed
from onnxshrink.utils.errors import ModelError


def as_tensors(feed: Feed, device: torch.device) -> dict[str, Tensor]:
    return {name: to_tensor(array).to(device) for name, array in feed.items()}


class Teacher:
    """Computes those of a model's outputs, and of its ``inner`` values, that are float tensors.

    It runs in onnxruntime, which knows every operator and is faster on a CPU. Beside a student
    on a GPU it runs there too, if torch can.
    """

    def __init__(self, model: ir.Model, inner: Sequence[str], device: torch.device) -> None:
        model, self._device = model.clone(), device
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        model.graph.outputs.extend(values[n] for n in inner if not values[n].is_graph_output())
        self._runner = _runner(model, device)

    @torch.no_grad()
    def __call__(self, feed: Feed) -> dict[str, Tensor]:
        if isinstance(self._runner, GraphModule):
            found = self._runner.run(as_tensors(feed, self._device)).items()
            return {n: x.float() for n, x in found if torch.is_tensor(x) and x.is_floating_point()}
        return {
            name: torch.from_numpy(array).to(self._device, torch.float32)
            for name, array in self._runner.run(feed).items()
            if isinstance(array, np.ndarray) and array.dtype.kind == "f"
        }


def _runner(model: ir.Model, device: torch.device) -> GraphModule | Session:
    if device.type != "cpu":
        with suppress(ModelError):
            return GraphModule(model).to(device)
    # Use one thread if torch does. Else 0 takes all cores, and keeps idle threads from spinning.
    return Session(model, threads=int(torch.get_num_threads() == 1))
