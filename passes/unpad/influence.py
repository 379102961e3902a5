"""Proving that what stands at padded positions reaches no real token and no pooled output.

A packed tensor holds other numbers at padded positions than the original's did. Those entries are
*tainted*, and so is all that is computed from them. Only the mask stops this: by a factor of zero,
a Where, or a very low score ahead of a Softmax. The trace uses the graph and the mask, and holds
for any weights and tokens.
"""

from collections.abc import Iterable
from functools import reduce

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.axes import Route
from onnxshrink.graph.edit import is_op, name_of, required
from onnxshrink.graph.flow import SHAPE_READERS
from onnxshrink.graph.operators import RESHAPES, permutation, selected
from onnxshrink.layers.fake_quant import QDQ_OPS
from onnxshrink.utils.arrays import Array

from .probes import Probe
from .region import Region, results, routes_of

#: The flags of an entry: it may have changed; it is exactly zero; a Softmax gives it no weight.
_TAINTED, _ZERO, _LOW = np.uint8(1), np.uint8(2), np.uint8(4)
_CLEAN = np.uint8(0)
_LOWEST_SCORE = -1e4  # BERT's masks add this, and most others add less.


class Influence:
    """The flags of the tensors on one probe. An axis of size 1 stands for all entries."""

    def __init__(self, model: ir.Model, region: Region, probe: Probe) -> None:
        self._probe = probe
        self._flags: dict[ir.Value | None, Array] = {}
        skipped = ~probe.computed()
        for node in model.graph:
            reached = any(x in self._flags for x in node.inputs) and not is_op(node, *SHAPE_READERS)
            for value in results(node):
                flags = self._through(node, value) if reached else np.zeros(self._unit(value), bool)
                if name_of(node) in region:
                    flags = flags & _TAINTED | skipped.reshape(
                        skipped.shape + self._unit(value)[2:]
                    )
                if flags.any():
                    self._flags[value] = _compact(flags)

    def _reaches(self, value: ir.Value | None) -> bool:
        """Whether any entry of a value may have changed."""
        return value in self._flags and bool((self._flags[value] & _TAINTED).any())

    def spares(self, output: ir.Value) -> bool:
        """Whether an output is intact in each row that has a real token."""
        if not self._reaches(output):
            return True
        real, flags = self._probe.real, self._whole(output)
        return flags.shape[:1] == real.shape[:1] and not (flags[real.any(axis=1)] & _TAINTED).any()

    def spares_real_tokens(self, output: ir.Value) -> bool:
        """Whether an output has a value per token, and is intact at the real ones."""
        if not self._probe.runs_over_tokens(output):
            return False
        flags = self._whole(output)
        # Zeros must not take the place of scores that the model has lowered on purpose.
        return not (flags[self._probe.real] & _TAINTED).any() and not (flags & _LOW).any()

    def _whole(self, value: ir.Value) -> Array:
        return np.broadcast_to(self._of(value), self._probe.shapes.get(name_of(value), ()))

    def _unit(self, value: ir.Value) -> tuple[int, ...]:
        return (1,) * len(self._probe.shapes.get(name_of(value), ()))

    def _of(self, value: ir.Value) -> Array:
        if value in self._flags:
            return self._flags[value]
        if (content := self._probe.content(value)) is None:
            return np.zeros(self._unit(value), np.uint8)
        return _compact((content == 0) * _ZERO | (content.astype(float) <= _LOWEST_SCORE) * _LOW)

    def _through(self, node: ir.Node, result: ir.Value) -> Array:
        probe, x = self._probe, node.inputs[0]
        routes, unit = routes_of(node, probe), self._unit(result)
        if is_op(node, *RESHAPES, "Expand") and not any(map(self._reaches, node.inputs[1:])):
            assert x is not None
            if is_op(node, "Expand"):
                return self._of(x).reshape(unit[len(probe.shape(x)) :] + self._of(x).shape)
            return np.broadcast_to(self._of(x), probe.shape(x)).reshape(probe.shape(result))
        if routes is None:
            return np.full(unit, _TAINTED if any(map(self._reaches, node.inputs)) else _CLEAN)
        if (flags := self._masking(node, routes)) is not None:
            return flags.reshape(unit[flags.ndim :] + flags.shape)
        tainted = (slot for slot, value in enumerate(node.inputs) if value in self._flags)
        return _union(_moved(self._read(node, x), routes.get(x, {}), len(unit)) for x in tainted)

    def _read(self, node: ir.Node, slot: int) -> Array:
        """The taint in the part of an operand that a node reads."""
        taint: Array = self._of(required(node, slot)) & _TAINTED
        if slot == 0 and is_op(node, "Gather", "Slice"):
            for axis, bounds in (selected(node, taint.ndim) or {}).items():
                part = np.arange(taint.shape[axis])[slice(*bounds or (None,))]
                taint = taint.take(part, axis) if len(part) else taint
        return taint

    def _masking(self, node: ir.Node, routes: dict[int, Route]) -> Array | None:
        """The flags behind a node that applies the mask or carries its effect on, or else None."""
        if node.domain or (is_op(node, "MatMul") and not self._reaches(node.inputs[1])):
            return None
        operands = (self._of(required(node, slot)) for slot in routes)
        match node.op_type:
            case "Cast" | "Identity" | "Dropout":
                return next(operands)
            case name if name in QDQ_OPS:
                return next(operands) & ~_LOW
            case "Transpose":
                return (x := next(operands)).transpose(permutation(node, x.ndim))
            case "Add" | "Sum":
                return _union(operands) & ~_ZERO
            case "Max":
                both = list(operands)
                return _union(both) & _TAINTED | reduce(np.bitwise_and, both) & _LOW
            case "Mul":
                either = _union(operands)
                return np.where(either & _ZERO, _ZERO, either & _TAINTED)
            case "Where":
                test, a, b = operands
                if (chosen := self._probe.content(required(node, 0))) is not None:
                    return np.where(chosen, a, b)
                return np.asarray((test | a | b) & _TAINTED | a & b)
            case "Softmax":
                x = next(operands)
                axes = tuple(axis for axis in range(x.ndim) if axis not in routes[0])
                ignored = ((x & _LOW) > 0) & ~(x & _LOW).all(axes, keepdims=True)
                taint = np.where(ignored, _CLEAN, x & _TAINTED).max(axes, keepdims=True)
                return np.where(ignored, _ZERO, taint)
            case "MatMul":
                (a, b), depth = operands, self._probe.shape(required(node, 0))[-1]
                counts = np.broadcast_to((a & _ZERO) == 0, (*a.shape[:-1], depth))
                taint = np.broadcast_to(b & _TAINTED, (*b.shape[:-2], depth, b.shape[-1]))
                met = counts.astype(np.float32) @ taint.astype(np.float32) > 0
                return np.asarray((a & _TAINTED).max(-1, keepdims=True) | met)
        return None


def _compact(flags: Array) -> Array:
    """The flags with one entry along each axis on which they do not vary."""
    for axis in range(flags.ndim):
        if flags.shape[axis] and (flags == (first := flags.take([0], axis))).all():
            flags = first
    return np.array(flags)


def _union(flags: Iterable[Array]) -> Array:
    return np.asarray(reduce(np.bitwise_or, flags))


def _moved(taint: Array, route: Route, rank: int) -> Array:
    """An operand's taint in the result. It spreads along each axis that does not pass."""
    kept = sorted(route, key=route.__getitem__)
    mixed = [axis for axis in range(taint.ndim) if axis not in route]
    sizes = {route[axis]: taint.shape[axis] for axis in kept}
    spread = taint.max(tuple(mixed), keepdims=True, initial=0).transpose(kept + mixed)
    return np.reshape(spread, [sizes.get(axis, 1) for axis in range(rank)])
