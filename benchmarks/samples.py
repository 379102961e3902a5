"""Cut a workload's samples to the amount and form that a measurement needs."""

import numpy as np

from models.workload import Arrays


def take(inputs: Arrays, count: int) -> Arrays:
    """The first `count` samples. Too few are repeated, and images mirrored on alternate laps."""
    taken = {}
    for name, array in inputs.items():
        laps, rows = np.divmod(np.arange(count), len(array))
        taken[name] = array[rows]
        if array.ndim == 4:
            mirrored = laps % 2 == 1
            taken[name][mirrored] = taken[name][mirrored, ..., ::-1]
    return taken


def single_feeds(inputs: Arrays) -> list[Arrays]:
    """One feed of batch size 1 per sample."""
    return [
        {name: row[None] for name, row in zip(inputs, rows, strict=True)}
        for rows in zip(*inputs.values(), strict=True)
    ]
