"""Running a model a few nodes at a time over many samples, and caching the live activations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Samples
from onnxshrink.data.spool import Spool
from onnxshrink.graph.edit import content, is_op, name_of
from onnxshrink.graph.randomness import is_random, random_nodes
from onnxshrink.graph.segment import ancestors, reads, segment, subgraphs
from onnxshrink.runtime.session import Session
from onnxshrink.utils.arrays import Array


class ActivationCache:
    """The live tensors of a model that has run up to some point, for every batch.

    Each node runs once, so time is linear in depth. The part that has not run may be edited
    between calls.

    Positions that the model picks by the data, such as the tokens to merge, are taken from the
    ``leader``. Otherwise a slight change would reorder rows that are to be compared with its own.
    """

    def __init__(
        self, model: ir.Model, samples: Samples, leader: ActivationCache | None = None
    ) -> None:
        self._model, self._leader = model, leader
        self._picks = {name_of(v): v for node in model.graph if (v := _picked(node)) is not None}
        self._done: set[ir.Node] = set()
        fed = samples.first.feed
        self._live: dict[str, tuple[ir.Value, Spool[Any]]] = {
            name_of(value): (value, Spool())
            for value in model.graph.inputs
            if name_of(value) in fed
        }
        #: The padding mask of each batch.
        self.masks: list[Array | None] = []
        for feed, _, mask in samples:
            self.masks.append(mask)
            for name, (_, spool) in self._live.items():
                spool.append(feed[name])
        self._batches = self._runs = len(self.masks)

    def fetch(self, *wanted: ir.Value) -> list[Spool[Array]]:
        """Run up to these values of the main graph, and return each for every batch."""
        if self._leader is not None and self._picks:
            self._follow(self._leader, wanted)
        nodes = ancestors(wanted, self._live)
        for node in [node for node in nodes if is_random(node)]:
            # A random node runs alone, since each fork needs a new session to get the same draws.
            for values in ([v for v in node.inputs if v and v.producer()], node.outputs):
                if ahead := ancestors(values, self._live):
                    self._run(ahead, values)
            nodes = ancestors(wanted, self._live)
        if nodes:
            self._run(nodes, wanted)
        spools = [self._spool(value) for value in wanted]
        self._live = {name: kept for name, kept in self._live.items() if self._needed(kept[0])}
        return spools

    def fork(self, changes: dict[ir.Value, Callable[[Array], Array]]) -> None:
        """Append another run of the first batches, in which some live values are changed."""
        for value, spool in self._live.values():
            if value in changes:
                for index in range(self._batches):
                    spool.append(changes[value](spool[index]))
            else:
                spool.repeat(self._batches)
        self._runs += self._batches

    def _spool(self, value: ir.Value) -> Spool[Array]:
        if value.is_initializer() and name_of(value) not in self._live:  # An unfed default.
            return Spool([content(value)] * self._runs)
        return self._live[name_of(value)][1]

    def _follow(self, leader: ActivationCache, wanted: Sequence[ir.Value]) -> None:
        for pick in filter(None, map(_picked, ancestors(wanted, self._live))):
            if (twin := leader._picks.get(name_of(pick))) is not None:
                nodes = ancestors([pick], self._live)
                self._run(nodes, [pick, *(v for v in wanted if v.producer() in nodes)])
                self._live[name_of(pick)] = pick, leader.fetch(twin)[0]

    def _needed(self, value: ir.Value) -> bool:
        if name_of(value) in self._picks:  # A follower may ask for it later.
            return True
        return value.is_graph_output() or any(use.node not in self._done for use in value.uses())

    def _run(self, nodes: list[ir.Node], wanted: Iterable[ir.Value]) -> None:
        # What comes from constants alone is computed again when needed, not kept per batch.
        varying: dict[ir.Value, None] = {}
        for node in nodes:
            if any(value in varying or name_of(value) in self._live for value in reads(node)):
                varying.update(dict.fromkeys(node.outputs))
                self._done.add(node)
                for graph in subgraphs(node):
                    self._done.update(graph.all_nodes())
        outputs = [
            value
            for value in dict.fromkeys([*filter(self._needed, varying), *wanted])
            if name_of(value) not in self._live and not value.is_initializer()
        ]
        part = segment(self._model, nodes, outputs, self._live)
        sources = {name_of(value): self._live[name_of(value)][1] for value in part.graph.inputs}
        for value in part.graph.inputs:
            value.type = value.type or _type_of(sources[name_of(value)][0])
        session, draws = Session(part, simulate=True), random_nodes(part)
        results: dict[str, Spool[Any]] = {name_of(value): Spool() for value in outputs}
        for index in range(self._runs):
            if draws and index and not index % self._batches:
                session = Session(part, simulate=True)
            feed = {name: spool[index] for name, spool in sources.items()}
            for name, result in session.run(feed).items():
                results[name].append(result)
        self._live.update((name_of(value), (value, results[name_of(value)])) for value in outputs)


def _picked(node: ir.Node) -> ir.Value | None:
    """The positions that a node picks, if nothing else of it is read."""
    picks = is_op(node, "ArgMax", "ArgMin") or (is_op(node, "TopK") and not node.outputs[0].uses())
    return node.outputs[-1] if picks else None


def _type_of(item: Array | list[Array]) -> ir.TypeProtocol:
    if isinstance(item, np.ndarray):
        return ir.TensorType(ir.DataType.from_numpy(item.dtype))
    return ir.SequenceType(_type_of(item[0]))
