"""F1 and changes, for answers that are sets of things found, such as labels and entities."""

from collections import defaultdict

import numpy as np

from onnxshrink.evaluation.evidence import Change, Evidence
from onnxshrink.utils.arrays import Array

type Item = tuple[int, str]  #: The number of a sample, and what was found in it.


def f1(first: set[Item], second: set[Item]) -> float:
    total = len(first) + len(second)
    return 200 * len(first & second) / total if total else 100.0


def f1_lost(truth: set[Item], old: set[Item], new: set[Item]) -> Evidence:
    """Per-sample losses whose mean is the exact difference in F1 of all samples together."""
    size = max((sample for sample, _ in truth | old | new), default=0) + 1

    def count(items: set[Item]) -> Array:
        return np.bincount([sample for sample, _ in items], minlength=size).astype(float)

    def influence(found: set[Item]) -> Array:
        both, either = count(truth & found), count(truth) + count(found)
        return np.asarray((200 * both - f1(truth, found) * either) / max(either.sum(), 1))

    before, after, weights = f1(truth, old), f1(truth, new), count(truth)
    losses = (before - after) * weights + (influence(old) - influence(new)) * weights.sum()
    return Evidence(np.arange(size), losses, weights, before=before, after=after)


def compare_sets(old: set[Item], new: set[Item]) -> tuple[float, list[Change]]:
    """The F1 of the result against the original, and what each changed sample lost and gained."""
    sides: defaultdict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for sample, what in sorted(old ^ new):
        sides[sample][(sample, what) in new].append(what)
    changes = [
        Change(sample, len(lost) + len(won), ", ".join(lost) or "-", ", ".join(won) or "-")
        for sample, (lost, won) in sides.items()
    ]
    return f1(old, new), changes
