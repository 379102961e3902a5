"""The operator table. An operator is a function, and its signature says what it supports.

- Positional parameters are the node's inputs. One annotated `Tensor` gets a tensor on the device
  where the node runs. Any other gets plain numbers, and marks what feeds it as shape arithmetic.
- Attributes arrive by name, so one parameter serves both forms of an input that used to be an
  attribute. An attribute without a parameter, or outside its `Literal`, is unsupported.
- The keywords `node` and `device`, where declared, get the node and the device where it runs.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin, get_type_hints

import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.train.constants import known_type
from onnxshrink.train.tensors import TORCH_TYPES, to_tensor

Ints = Sequence[int]
Floats = Sequence[float]
Function = Callable[..., Any]

# torch converts these types, but has next to no arithmetic for them.
_STORAGE_ONLY = {ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64}
_CONVERTERS = {"Cast", "QuantizeLinear", "DequantizeLinear"}


class UnsupportedError(Exception):
    """A node has no torch form. The message names the operator and what rules it out."""


@dataclass(frozen=True)
class Operator:
    function: Function
    since: int
    outputs: int | None


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def op[F: Function](
    name: str, domain: str = "", since: int = 1, outputs: int | None = 1
) -> Callable[[F], F]:
    """Enter a function for opsets from `since`. It gives the first `outputs`; None is all."""

    def enter(function: F) -> F:
        OPERATORS.setdefault((domain, name), []).append(Operator(function, since, outputs))
        return function

    return enter


@dataclass(frozen=True)
class Call:
    """A function with its attributes bound, and how each input reaches it."""

    function: Function
    # The inputs passed as plain numbers, by position: True for a list, False for one number.
    plain: Mapping[int, bool] = field(default_factory=dict)
    takes_device: bool = False

    def __call__(self, inputs: list[Any], device: torch.device) -> Any:
        for position, is_list in self.plain.items():
            tensor = inputs[position]
            inputs[position] = tensor.reshape(-1).tolist() if is_list else tensor.item()
        if self.takes_device:
            return self.function(*inputs, device=device)
        return self.function(*inputs)


def bind(node: ir.Node, opsets: Mapping[str, int]) -> Call:
    """Find the function for a node and bind its attributes, or raise `UnsupportedError`."""
    name = f"{node.domain}.{node.op_type}".lstrip(".")
    opset = opsets.get(node.domain, 1)
    versions = [o for o in OPERATORS.get((node.domain, node.op_type), []) if o.since <= opset]
    if not versions:
        raise UnsupportedError(name)
    operator = max(versions, key=lambda o: o.since)
    signature, hints = _describe(operator.function)

    if operator.outputs and any(
        value.uses() or value.is_graph_output() for value in node.outputs[operator.outputs :]
    ):
        raise UnsupportedError(f"{name} with more than {operator.outputs} output(s)")
    for value in (*node.inputs, *node.outputs):
        dtype = None if value is None else known_type(value)
        if dtype is not None and not _computes(node.op_type, dtype):
            raise UnsupportedError(f"{name} on {dtype.name.lower()}")

    keywords: dict[str, Any] = {"node": node} if "node" in hints else {}
    for key, attribute in node.attributes.items():
        if key not in hints:
            raise UnsupportedError(f"{name} with attribute {key}")
        if not _admits(hints[key], attribute.value):
            raise UnsupportedError(f"{name} with {key}={attribute.value}")
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        keywords[key] = to_tensor(attribute.value.numpy()) if is_tensor else attribute.value

    try:
        passed = signature.bind_partial(*range(len(node.inputs)), **keywords).arguments
    except TypeError:
        raise UnsupportedError(f"{name} with {len(node.inputs)} inputs") from None
    plain = {
        position: _mentions(hints[key], Sequence)
        for key, position in passed.items()
        if key not in keywords
        and not _mentions(hints[key], Tensor)
        and node.inputs[position] is not None
    }
    return Call(functools.partial(operator.function, **keywords), plain, "device" in hints)


def _computes(op_type: str, dtype: ir.DataType) -> bool:
    if dtype not in TORCH_TYPES:
        return False
    if op_type == "CastLike" and dtype.bitwidth < 8:  # torch would see a whole byte.
        return False
    return dtype not in _STORAGE_ONLY or op_type in _CONVERTERS


@functools.cache
def _describe(function: Function) -> tuple[inspect.Signature, dict[str, Any]]:
    return inspect.signature(function), get_type_hints(function)


def _mentions(hint: Any, kind: type) -> bool:
    return kind in (hint, get_origin(hint)) or any(_mentions(h, kind) for h in get_args(hint))


def _admits(hint: Any, value: Any) -> bool:
    if get_origin(hint) is Literal:
        return value in get_args(hint)
    if get_origin(hint) is Sequence:
        return all(_admits(get_args(hint)[0], item) for item in value)
    return True
