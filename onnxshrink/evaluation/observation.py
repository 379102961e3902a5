"""What the original shows of itself: its graph's endings, its outputs' values, and its config."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.samples import Batch
from onnxshrink.evaluation.endings import Ending
from onnxshrink.evaluation.pairs import Pair, numbered, row_count, samples_first
from onnxshrink.graph.edit import is_op
from onnxshrink.runtime.session import as_array
from onnxshrink.utils.arrays import Array

_POOLING = "1_Pooling/config.json"  # Of sentence-transformers.


@dataclass(frozen=True, eq=False)
class Output:
    name: str
    ending: Ending
    #: For each batch, with samples along axis 0.
    values: list[Array]

    @property
    def is_float(self) -> bool:
        return self.values[0].dtype.kind == "f"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values[0].shape

    def is_fixed(self, axis: int) -> bool:
        return len({value.shape[axis] for value in self.values}) == 1

    def is_named(self, pattern: str) -> bool:
        return re.search(pattern, self.name.lower()) is not None

    @cached_property
    def flat(self) -> Array:
        """All finite entries."""
        entries = np.concatenate([value.ravel() for value in self.values])
        return entries[np.isfinite(entries)] if self.is_float else entries


@dataclass(frozen=True)
class Observation:
    """The original on a few samples from all over the data."""

    model: ir.Model
    batches: list[Batch]
    runs: list[dict[str, Any]]  #: The outputs for each batch.
    endings: Mapping[str, Ending]  #: By output.
    config: Mapping[str, Any]  #: The Hugging Face ``config.json`` beside the model, if any.
    has_cache: bool = False  #: Whether the model takes a KV cache.

    @cached_property
    def outputs(self) -> dict[str, Output]:
        rows = [row_count(batch.feed) for batch in self.batches]
        return {
            name: Output(
                name,
                ending,
                [samples_first(as_array(x[name]), n) for x, n in zip(self.runs, rows, strict=True)],
            )
            for name, ending in self.endings.items()
        }

    def pairs(self) -> Iterator[Pair]:
        """Pairs in which the original stands for both models."""
        return numbered(zip(self.batches, self.runs, self.runs, strict=True))

    @property
    def labelled(self) -> bool:
        return self.batches[0].labels is not None

    def states(self, head: str) -> bool:
        """Whether the config's architecture ends in this pattern, as in ``ForCTC``."""
        names = self.config.get("architectures")
        return isinstance(names, list) and any(re.search(f"({head})$", str(x)) for x in names)

    def class_names(self, count: int) -> tuple[str, ...]:
        """The config's class names, if it has as many as an output has classes."""
        names = self.config.get("id2label")
        if not isinstance(names, dict) or set(names) != set(map(str, range(len(names)))):
            return ()
        fits = len(names) == count
        return tuple(str(names[str(index)]) for index in range(count)) if fits else ()

    def runs_over_tokens(self, output: Output) -> bool:
        """Whether axis 1 of the output is as long as an input of token ids."""
        return len(output.shape) > 1 and all(
            any(a.dtype.kind in "iu" and a.shape == value.shape[:2] for a in batch.feed.values())
            for batch, value in zip(self.batches, output.values, strict=True)
        )

    def has_table_of(self, rows: int) -> bool:
        """Whether the model looks its inputs up in a table of this many rows."""
        tables = (node.inputs[0] for node in self.model.graph.all_nodes() if is_op(node, "Gather"))
        stored = (table.const_value for table in tables if table is not None)
        return any(x is not None and len(x.shape) == 2 and x.shape[0] == rows for x in stored)


def read_config(source: object) -> dict[str, Any]:
    """The ``config.json`` beside a model file or above its ``onnx`` folder, and its pooling.

    It is only evidence, which the outputs must bear out. One that cannot be read is left out.
    """
    if not hasattr(source, "__fspath__") and not isinstance(source, str):
        return {}
    folder = Path(str(source)).absolute().parent
    if folder.name == "onnx" and not (folder / "config.json").exists():
        folder = folder.parent
    config: dict[str, Any] = {}
    for name in ("config.json", _POOLING):
        with suppress(OSError, ValueError, TypeError, RecursionError):
            config |= {**json.loads((folder / name).read_bytes())}
    return config
