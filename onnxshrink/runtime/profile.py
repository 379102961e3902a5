"""Where the time of a run goes, from onnxruntime's profiler."""

import json
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxshrink.graph.edit import name_of
from onnxshrink.runtime.session import Loaded, Session, read_dump
from onnxshrink.utils.arrays import Feed

_LEAST_RUNS, _MOST_RUNS = 3, 50
_MOST_EVENTS = 20_000  # Each event of the profiler takes about a kilobyte of JSON.
_SUFFIX = "_kernel_time"
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch", "Sampling")

type _Key = tuple[str, str, str]  #: A node's name, operator and index in its graph.


@dataclass(frozen=True)
class NodeTime:
    """A node as onnxruntime runs it: after fusion, and often under a name of its own making."""

    name: str
    operator: str
    seconds: float  #: The time per run of the model. An If or a Loop leaves out the nodes in it.
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    nodes: list[NodeTime]  #: In the order in which they first finish.
    loaded: Loaded


def profile(model: ir.Model, feed: Feed, threads: int, seconds: float = 0.3) -> Profile:
    """Run the model for about ``seconds``, and give each executed node its least time.

    The profiler counts whole microseconds and adds a few to each node, so the sum is above the
    model's latency.
    """
    runs = min(_MOST_RUNS, _MOST_EVENTS // (sum(1 for _ in model.graph.all_nodes()) or 1))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        dump = Path(folder, "optimized.onnx")
        session = Session(model, threads, dump=dump, trace=Path(folder))
        session.run(feed)  # The first run allocates, and is left out.
        done, end = 0, time.perf_counter() + seconds
        while done < _LEAST_RUNS or (done < runs and time.perf_counter() < end):
            session.run(feed)
            done += 1
        # The profiler writes the characters of names as they are, also tabs and line ends.
        trace = Path(session.native.end_profiling()).read_text(encoding="utf-8")
        events = json.loads(trace, strict=False)
        optimized = read_dump(dump)
    outputs = {node.name: tuple(map(name_of, node.outputs)) for node in optimized.graph.all_nodes()}
    first, *rest = _runs(events)
    least = {key: 1e-6 * min(run[key] for run in rest or [first]) for key in first}
    nodes = [NodeTime(*key[:2], least[key], outputs.get(key[0], ())) for key in first]
    return Profile(nodes, Loaded.of(optimized))


def _runs(events: list[dict[str, Any]]) -> Iterator[Counter[_Key]]:
    """Each run's microseconds by node. Events come as they end, so inner ones before outer."""
    spent: Counter[_Key] = Counter()
    finished: list[dict[str, Any]] = []
    for event in events:
        if event["cat"] == "Session" and event["name"] == "model_run":
            yield spent
            spent, finished = Counter(), []
        elif event["cat"] == "Node" and event["name"].endswith(_SUFFIX):
            operator, own = event["args"]["op_name"], event["dur"]
            while operator in _CONTROL_FLOW and finished and finished[-1]["ts"] >= event["ts"]:
                own -= finished.pop()["dur"]
            finished.append(event)
            key = event["name"].removesuffix(_SUFFIX), operator, event["args"]["node_index"]
            spent[key] += max(own, 0)
    if spent:  # The profiler stops at a million events, even within a run.
        yield spent
