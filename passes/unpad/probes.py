"""Small feeds with all kinds of padding, and what a model's tensors look like on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import Padding
from onnxshrink.data.signature import inputs_of
from onnxshrink.graph.edit import constant, name_of
from onnxshrink.graph.flow import dependents
from onnxshrink.runtime.session import RunError, Session
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.arrays import Array, Feed, Shapes

_KINDS = 6  # The number of paddings that `_rows` gives.
_BATCHES = (5, 3)
_SHORTEST, _LONGEST = 6, 13  # The bounds on the length of the longer probes.


@dataclass(frozen=True)
class Probe:
    feed: Feed
    real: Array  #: ``(batch, tokens)``: True at real tokens.
    shapes: Shapes
    #: The computed values that follow from the mask and from shapes alone, whatever the tokens are.
    known: dict[str, Array]

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        return self.shapes[name_of(value)]

    def content(self, value: ir.Value) -> Array | None:
        """The content of a value, unless that depends on the tokens."""
        return self.known.get(name_of(value), constant(value))

    def runs_over_tokens(self, value: ir.Value) -> bool:
        """Whether the value starts with the axes ``[batch, tokens]``."""
        return self.shapes.get(name_of(value), ())[:2] == self.real.shape

    def computed(self) -> Array:
        """The positions that are packed: the real tokens, and the first of each row."""
        found: Array = self.real | (np.arange(self.real.shape[1]) == 0)
        return found


def from_tokens(model: ir.Model, padding: Padding) -> set[ir.Value]:
    """The values that depend on the content of any input but the mask."""
    return dependents(model.graph, (x for x in model.graph.inputs if x.name != padding.name))


def make_probes(model: ir.Model, sample: Feed, padding: Padding) -> list[Probe]:
    """Probes of two batch sizes and lengths, as far as the model leaves those free."""
    signal = from_tokens(model, padding)
    met = (v for node in model.graph if signal.intersection(node.inputs) for v in node.inputs)
    wanted = [v for v in dict.fromkeys(met) if v is not None and v.producer() and v not in signal]
    varying = dependents(model.graph, model.graph.inputs, lambda *_: True)
    probe = model.clone()
    names = {name_of(value) for value in wanted if value in varying}
    probe.graph.outputs.extend(
        v
        for node in probe.graph
        for v in node.outputs
        if v.name in names and not v.is_graph_output()
    )
    session, probes = Session(probe, as_written=True), []
    for feed in _feeds(model, session, sample, padding):
        outputs = session.run(feed)
        known = {name: outputs[name] for name in names} | {padding.name: feed[padding.name]}
        probes.append(Probe(feed, padding.mask(feed), observe_shapes(model, feed), known))
    return probes


def _rows(length: int) -> list[Array]:
    """Padding on the right, on the left, in between, nowhere, everywhere, and at all but one."""
    at = np.arange(length)
    return [at < (length + 1) // 2, at >= length // 3, at % 3 != 1, at >= 0, at < 0, at < 1]


def _feeds(model: ir.Model, session: Session, sample: Feed, padding: Padding) -> Iterator[Feed]:
    declared = {spec.name: spec.dims or ("?", "?") for spec in inputs_of(model, defaults=True)}
    mask = sample[padding.name]
    free_batch, free_length = (isinstance(dim, str) for dim in declared[padding.name])
    batches = _BATCHES if free_batch else mask.shape[:1]
    longest = int(np.clip(mask.shape[1], _SHORTEST, _LONGEST))
    lengths = (longest, longest - 2) if free_length else mask.shape[1:]

    def resized(batch: int, length: int, tokens: set[str], first: int = 0) -> Feed:
        feed = dict(sample)
        for name, array in sample.items():
            if array.shape[:1] == mask.shape[:1] and isinstance(declared[name][0], str):
                feed[name] = array.take(np.arange(batch), 0, mode="wrap")
            if name in tokens:
                feed[name] = feed[name].take(np.arange(length), 1, mode="wrap")
        real = np.stack(list(islice(cycle(_rows(length)), first, first + batch)))
        return feed | {padding.name: (real == padding.real).astype(mask.dtype)}

    # An input of the mask's length may have it by chance, as a decoder's tokens may. So one whose
    # axis has another name follows the mask only if the model cannot run otherwise.
    tokens = {name for name, array in sample.items() if array.shape[:2] == mask.shape}
    for axis in sorted({str(declared[x][1]) for x in tokens} - {str(declared[padding.name][1])}):
        fewer = {name for name in tokens if str(declared[name][1]) != axis}
        other = lengths[-1] if lengths[0] == mask.shape[1] else lengths[0]
        try:
            session.run(resized(batches[0], other, fewer))
        except RunError:
            continue
        tokens = fewer if free_length else tokens
    rows = 0
    for count, (batch, length) in enumerate(zip(cycle(batches), cycle(lengths))):
        if rows >= _KINDS and count >= max(len(batches), len(lengths)):
            return
        yield resized(batch, length, tokens, rows)
        rows += batch
