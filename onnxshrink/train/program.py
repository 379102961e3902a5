"""A graph bound to torch functions, and the interpreter that runs any part of it.

A program holds no tensors. Whoever runs it says where the constants are.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor

from onnxshrink.graph.flow import SHAPE_READERS, dependents, gradient_path, nodes, operands, ordered
from onnxshrink.graph.gelu import match_gelu
from onnxshrink.graph.segment import reads
from onnxshrink.train.constants import constants, stored
from onnxshrink.train.ops import Call, UnsupportedError, bind
from onnxshrink.train.ops.elementwise import gelu
from onnxshrink.train.ops.fallback import Fallback, can_fall_back
from onnxshrink.train.weights import find_scales, find_weights
from onnxshrink.utils.errors import DataError, ModelError, UsageError

CPU = torch.device("cpu")
# These inputs arrive as tensors, but their operators only read them as numbers.
_READ_AS_NUMBERS = {"If": (0,), "Range": (0, 1, 2), "SplitToSequence": (1,)}

Values = dict[ir.Value, Any]
Reader = Callable[[ir.Value], Tensor]


@dataclass(frozen=True)
class _Step:
    node: ir.Node
    inputs: Sequence[ir.Value | None]
    call: Call | None  # An If has no call: the interpreter runs its branch.

    @property
    def numbers(self) -> set[int]:
        """The positions of the inputs that are read as Python numbers, on whatever device."""
        return {
            *_READ_AS_NUMBERS.get(self.node.op_type, ()),
            *(self.call.plain if self.call else ()),
        }


# A plan lists the steps in order, each with the values that no later step needs.
_Plan = list[tuple[_Step, list[ir.Value]]]


class Program:
    """Everything about a model that does not change while it trains.

    Attributes:
        model: The model that the program was made from.
        graph: Its main graph, or a copy with the model's functions inlined.
        origins: For each constant of `graph` that can be written back, the model's own value.
        weights: The constants to train.
        scales: The constants that serve as quantization scales.
        on_host: The values that belong to shape arithmetic, and so stay on the CPU.
        keys: For each constant that torch needs, a unique name that torch accepts.
    """

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        flat = model.clone() if model.functions else model
        self.origins = dict(zip(constants(flat.graph), constants(model.graph), strict=True))
        if model.functions:
            InlinePass()(flat)
        self.graph = flat.graph
        self.inputs = [value for value in self.graph.inputs if not value.is_initializer()]
        self._constants = set(constants(self.graph))
        entered = {value for node in nodes(self.graph) for value in operands(node)}
        self.weights = find_weights(self.graph) & entered & self.origins.keys()
        self.scales = find_scales(self.graph)
        self._steps = self._bind(flat)
        # Written out, GELU is five passes over a transformer's widest tensor, and keeps three
        # copies of it for the backward pass. So it runs as one function.
        self._gelus = {
            node: found
            for node in self._steps
            if (found := match_gelu(node)) and all(self._holds(*pair) for pair in found.numbers)
        }
        self.on_host = self._find_shape_arithmetic()
        self.keys = self._name_constants()
        self._names = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)
        self._plans: dict[tuple[frozenset[ir.Value], tuple[ir.Value, ...]], _Plan] = {}

    def __deepcopy__(self, memo: dict[int, object]) -> Program:
        return self

    def _holds(self, value: ir.Value, number: float) -> bool:
        """Whether a value is this scalar, and neither training nor the caller can change it."""
        tensor = None if value in self.weights or value.is_graph_input() else stored(value)
        if tensor is None or tensor.shape.rank():
            return False
        return math.isclose(tensor.numpy().item(), number, rel_tol=1e-6)

    def _name_constants(self) -> dict[ir.Value, str]:
        needed = {*self.graph.outputs, *self.weights}
        for step in self._steps.values():
            needed.update(value for value in step.inputs if value is not None)
            needed.update(operands(step.node) if step.call is None else ())
        kept = [value for value in constants(self.graph) if value in needed]
        return {value: f"{i}:{value.name}".replace(".", "/") for i, value in enumerate(kept)}

    def value(self, name: str) -> ir.Value:
        if name not in self._names:
            inputs = ", ".join(str(value.name) for value in self.inputs)
            raise UsageError(f"The main graph has no value '{name}'. Its inputs are: {inputs}.")
        return self._names[name]

    def run(
        self,
        graph: ir.Graph,
        values: Values,
        wanted: Sequence[ir.Value],
        read: Reader,
        device: torch.device,
    ) -> list[Any]:
        """Compute `wanted` from `values`, which is used up. `read` gives the constants."""
        key = frozenset(values), tuple(wanted)
        if key not in self._plans:
            self._plans[key] = self._plan(graph, *key)

        def fetch(value: ir.Value) -> Any:
            if value not in values:
                values[value] = read(value)
            return values[value]

        for step, dead in self._plans[key]:
            inputs = [None if value is None else fetch(value) for value in step.inputs]
            results = self._execute(step, inputs, read, device)
            # A value that was given wins over the same output of a node that had to run anyway.
            values |= {
                v: x for v, x in zip(step.node.outputs, results, strict=False) if v not in values
            }
            del inputs, results
            for value in dead:
                values.pop(value, None)
        return [fetch(value) for value in wanted]

    def _execute(
        self, step: _Step, inputs: list[Any], read: Reader, device: torch.device
    ) -> Sequence[Any]:
        node = step.node
        if step.call is None:
            branch = node.attributes["then_branch" if inputs[0] else "else_branch"].as_graph()
            outer = {v: x for v, x in zip(step.inputs, inputs, strict=True) if v is not None}
            return self.run(branch, outer, branch.outputs, read, device)
        target = device if self.on_host.isdisjoint(node.outputs) else CPU
        if device != CPU and node.op_type not in SHAPE_READERS:
            stay = step.numbers
            inputs = [x if i in stay else moved(x, target) for i, x in enumerate(inputs)]
        try:
            result = step.call(inputs, target)
        except Exception as error:
            error.add_note(f"In the {node.op_type} node that makes '{node.outputs[0].name}'.")
            raise
        return result if isinstance(result, tuple) else (result,)

    def _bind(self, model: ir.Model) -> dict[ir.Node, _Step]:
        crossed = gradient_path(self.graph, self.weights)
        steps, unsupported = {}, set()
        fixed = self._constants.difference(self.graph.inputs)  # A default may be overridden.
        for node in nodes(self.graph):
            if not self._constants.isdisjoint(node.outputs):
                continue
            if (node.domain, node.op_type) == ("", "If"):
                captured = [value for value in reads(node)[1:] if value not in fixed]
                steps[node] = _Step(node, [node.inputs[0], *captured], None)
                continue
            try:
                steps[node] = _Step(node, node.inputs, bind(node, model.opset_imports))
            except UnsupportedError as error:
                if node in crossed or not can_fall_back(node):
                    unsupported.add(str(error))
                fed = [
                    value
                    for value in reads(node)
                    if value in self.weights or value.is_graph_input() or stored(value) is None
                ]
                steps[node] = _Step(node, fed, Call(Fallback(node, fed, model), takes_device=True))
        if unsupported:
            raise ModelError(
                f"These operators have no torch form: {'; '.join(sorted(unsupported))}. "
                "onnxruntime stands in only for those that it knows and that no gradient crosses. "
                "Export the model without them, or leave training out."
            )
        return steps

    def _find_shape_arithmetic(self) -> set[ir.Value]:
        varying = dependents(self.graph, [*self.inputs, *self.weights])
        found: set[ir.Value] = set()
        for node, step in reversed(self._steps.items()):
            if node.op_type in SHAPE_READERS:
                continue
            numbers, whole = step.numbers, not found.isdisjoint(node.outputs)
            for position, value in enumerate(step.inputs):
                if value is not None and value not in varying and (whole or position in numbers):
                    found.add(value)
        return found

    def _plan(
        self, graph: ir.Graph, given: Collection[ir.Value], wanted: Collection[ir.Value]
    ) -> _Plan:
        """The steps that compute `wanted` from `given`, found from the last to the first."""
        live, named, plan = set(wanted), {*given, *wanted}, []
        for node in reversed(ordered(graph)):
            if node not in self._steps or all(v in given or v not in live for v in node.outputs):
                continue
            step = self._steps[node]
            if (found := self._gelus.get(node)) and named.isdisjoint(found.intermediates):
                step = _Step(node, [found.x], Call(gelu))
            dead = [v for v in (*step.inputs, *node.outputs) if v is not None and v not in live]
            live.update(dead)
            plan.append((step, dead))
        if missing := [str(v.name) for v in self.inputs if v in live and v not in given]:
            raise DataError(f"These inputs are needed and were not given: {', '.join(missing)}.")
        return plan[::-1]


def moved(value: Any, device: torch.device) -> Any:
    """A tensor, a sequence of tensors or an absent input, on `device`."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return None if value is None else value.to(device)
