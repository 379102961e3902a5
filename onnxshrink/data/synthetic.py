"""Made-up inputs, to check and time a model when there is no data. None is calibrated on."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.signature import Input, inputs_of
from onnxshrink.data.spool import Spool
from onnxshrink.utils.arrays import Array, Feed, Shapes
from onnxshrink.utils.errors import UsageError

_SEQUENCE, _IMAGE_SIDE, _IMAGE_CHANNELS = 64, 224, 3
#: The most elements of one made-up input. Up to 128 such inputs are kept.
MOST_MADE_UP = 2**28
_PASS_INDICES = (
    *("Cast", "Reshape", "Squeeze", "Unsqueeze", "Identity", "Flatten", "Transpose", "Slice"),
    *("Concat", "Expand", "Where", "Clip", "Min", "Max", "Gather"),
)


def check_shapes(inputs: list[Input], shapes: Shapes) -> None:
    specs = {spec.name: spec for spec in inputs}
    for name, shape in shapes.items():
        if name not in specs:
            raise UsageError(
                f"The input shape names {name!r}, but the inputs are {', '.join(map(repr, specs))}."
            )
        _check_size(name, shape)
        if not specs[name].fits(shape):
            raise UsageError(
                f"The shape {list(shape)} does not fit {name!r}, which is {specs[name].describe()}."
            )


def _check_size(name: str, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_MADE_UP:
        raise UsageError(
            f"The shape {list(shape)} of {name!r} has over {MOST_MADE_UP:,} elements, the limit "
            "for a made-up input. Give a smaller one with --input-shape, or samples with --data."
        )


class Style(NamedTuple):
    """What the made-up values look like. Not every model works on every style."""

    positive: bool  #: Floats between 0 and 1, not normal ones.
    mask: int  #: The value of masks.


STYLES = tuple(Style(positive, mask) for positive in (False, True) for mask in (1, 0))


def synthetic_samples(
    model: ir.Model, shapes: Shapes, count: int, seed: int, style: Style, like: Feed | None = None
) -> Samples:
    """Seeded noise and valid indices. Sizes that ``shapes`` leaves open are those of ``like``."""
    inputs = inputs_of(model)
    sizes = {
        dim: size
        for known in ({name: array.shape for name, array in (like or {}).items()}, shapes)
        for spec in inputs
        for dim, size in zip(spec.dims or (), known.get(spec.name, ()), strict=False)
        if isinstance(dim, str) and dim != "?"
    }
    rng = np.random.default_rng(seed)
    values = {value.name: value for value in model.graph.inputs}
    plans = [
        (spec, shapes.get(spec.name) or _guess_shape(spec, sizes), _table_rows(values[spec.name]))
        for spec in inputs
    ]
    for spec, shape, _ in plans:
        _check_size(spec.name, shape)
    records = Spool(
        Batch({spec.name: _fill(spec, shape, rows, style, rng) for spec, shape, rows in plans})
        for _ in range(count)
    )
    return Samples(records, range(count), synthetic=True)


def _guess_shape(spec: Input, sizes: dict[str, int]) -> tuple[int, ...]:
    def guess(axis: int, dim: str) -> int:
        if axis == 0:
            return 1
        if "past" in dim and "+" not in dim:
            return 0
        if len(spec.dims or ()) == 4:
            return _IMAGE_CHANNELS if axis == 1 and "height" not in dim else _IMAGE_SIDE
        return _SEQUENCE

    return tuple(
        dim if isinstance(dim, int) else sizes.get(dim, guess(axis, dim))
        for axis, dim in enumerate(spec.dims or ())
    )


def _table_rows(value: ir.Value, depth: int = 6) -> int | None:
    """The length of the shortest table in which ``value`` looks up."""
    lengths = []
    for node, index in value.uses():
        table = node.inputs[0]
        if node.op_type == "Gather" and index == 1 and table is not None and table.shape:
            lengths.append(table.shape[node.attributes.get_int("axis", 0)])
        elif node.op_type in _PASS_INDICES and depth:
            lengths.append(_table_rows(node.outputs[0], depth - 1) or ir.SymbolicDim(None))
    return min((length for length in lengths if isinstance(length, int)), default=None)


def _fill(
    spec: Input, shape: tuple[int, ...], rows: int | None, style: Style, rng: np.random.Generator
) -> Array:
    values: Array
    if "mask" in spec.name.lower() or spec.dtype.kind == "b":
        values = np.full(shape, style.mask)
    elif spec.dtype.kind == "O":
        values = np.full(shape, "")
    elif spec.dtype.kind not in "iu":
        values = rng.random(shape) if style.positive else rng.standard_normal(shape)
    elif rows is not None or spec.dtype == np.uint8:
        values = rng.integers(rows or 256, size=shape)
    else:
        values = np.ones(shape)
    return np.asarray(values).astype(spec.dtype)
