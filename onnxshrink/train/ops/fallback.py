"""Run a single node that has no torch form in onnxruntime. No gradient crosses it."""

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.graph.edit import CONTRIB
from onnxshrink.graph.segment import reads, segment
from onnxshrink.runtime.session import RunError, Session
from onnxshrink.train.constants import known_type, stored
from onnxshrink.train.tensors import TORCH_TYPES, to_array, to_tensor
from onnxshrink.utils.errors import ModelError


def can_fall_back(node: ir.Node) -> bool:
    """Whether onnxruntime may know the operator, and torch can hold what it takes and gives."""
    passed = [value for value in (*reads(node), *node.outputs) if stored(value) is None]
    return (node.domain == CONTRIB or onnx.defs.has(node.op_type, node.domain)) and all(
        value.type is None or (isinstance(value.type, ir.TensorType) and value.dtype in TORCH_TYPES)
        for value in passed
    )


class Fallback:
    """A node as a function of `inputs`. The other values that it reads are built in."""

    def __init__(self, node: ir.Node, inputs: list[ir.Value], model: ir.Model) -> None:
        self._node, self._inputs, self._model = node, inputs, model
        self._outputs = [value for value in node.outputs if value.name]
        # Inner values often have no stated type, so a session waits for the first real inputs.
        self._sessions: dict[tuple[ir.DataType, ...], Session] = {}

    def __call__(self, *tensors: Tensor, device: torch.device) -> tuple[Tensor | None, ...]:
        feed = {
            str(value.name): to_array(tensor, known_type(value))
            for value, tensor in zip(self._inputs, tensors, strict=True)
        }
        types = tuple(ir.DataType.from_numpy(array.dtype) for array in feed.values())
        try:
            if types not in self._sessions:
                self._sessions[types] = Session(self._alone(types), torch.get_num_threads())
            results = self._sessions[types].run(feed)
        except RunError as error:
            raise ModelError(
                f"{self._node.op_type} has no torch form, and onnxruntime cannot run it: {error}"
            ) from error
        return tuple(
            to_tensor(results[value.name]).to(device) if value.name else None
            for value in self._node.outputs
        )

    def _alone(self, types: tuple[ir.DataType, ...]) -> ir.Model:
        typed = {value.name or "": dtype for value, dtype in zip(self._inputs, types, strict=True)}
        constants = (value.producer() for value in reads(self._node) if value not in self._inputs)
        part = segment(self._model, [*filter(None, constants), self._node], self._outputs, typed)
        for value in part.graph.inputs:
            value.type = ir.TensorType(typed[value.name or ""])
        for value in (*part.graph.inputs, *part.graph.outputs):
            value.shape = None
        part.ir_version = max(part.ir_version, 4)
        return part
