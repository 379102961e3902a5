"""Some entries of the tensors inside a model, at places that depend on their shapes alone."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import draw_positions
from onnxshrink.data.samples import Samples
from onnxshrink.runtime.session import Session
from onnxshrink.utils.arrays import Array

_ENTRIES = 1 << 15  # The entries that are kept of each tensor, over all samples.

type Form = tuple[tuple[int, ...], ...]  #: A tensor's shape for each batch.


@dataclass(frozen=True)
class Excerpt:
    form: Form
    entries: Array
    coded: bool  #: Whether these are 8-bit codes, whose scale and zero point are not known.
    #: For axis 1 and for the last axis, the index of each entry along it.
    channels: tuple[Array, Array]


def excerpts(model: ir.Model, names: Collection[str], samples: Samples) -> dict[str, Excerpt]:
    """Run the model as it is written, for those of the named tensors that hold floats or codes."""
    probe = model.clone()
    inner = [v for node in probe.graph for v in node.outputs if not v.is_graph_output()]
    probe.graph.outputs.extend(value for value in inner if value.name in names)
    session, most = Session(probe, as_written=True), _ENTRIES // samples.batch_count
    shapes: defaultdict[str, list[tuple[int, ...]]] = defaultdict(list)
    parts: defaultdict[str, list[Array]] = defaultdict(list)
    places: list[dict[tuple[int, ...], Array]] = []
    for index, (feed, _, mask) in enumerate(samples):
        places.append(drawn := {})
        for name, tensor in session.run(feed).items():
            if isinstance(tensor, np.ndarray) and tensor.dtype.char in "efdbB":
                shapes[name].append(shape := tensor.shape)
                if shape not in drawn:
                    drawn[shape] = _places(shape, mask, most, index)
                parts[name].append(tensor.ravel()[drawn[shape]])
    forms = {name: tuple(each) for name, each in shapes.items() if len(each) == len(places)}
    channels = {form: _channels(form, places) for form in set(forms.values())}
    return {
        name: Excerpt(form, entries, entries.dtype.kind != "f", channels[form])
        for name, form in forms.items()
        if len(entries := np.concatenate(parts[name]))
    }


def _places(shape: tuple[int, ...], mask: Array | None, most: int, seed: int) -> Array:
    """Flat indices, none of them at a padded token."""
    if not shape or not math.prod(shape):
        return np.arange(math.prod(shape))
    rng = np.random.default_rng(seed)
    rows, _ = draw_positions(shape, -1, mask, most, rng)
    count = len(rows) * shape[-1]
    row, column = np.divmod(rng.choice(count, min(most, count), replace=False), shape[-1])
    found: Array = rows[row] * shape[-1] + column
    return found


def _channels(form: Form, places: list[dict[tuple[int, ...], Array]]) -> tuple[Array, Array]:
    second, last = [], []
    for shape, drawn in zip(form, places, strict=True):
        index = np.unravel_index(drawn[shape], [max(size, 1) for size in (*shape, 1)])
        second.append(index[min(1, len(shape))])
        last.append(index[len(shape) - 1])
    return np.concatenate(second), np.concatenate(last)
