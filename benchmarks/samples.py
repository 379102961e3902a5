"""Cut a workload's samples to the amount and form that a measurement needs."""

import numpy as np

from models.workload import Arrays


def take(inputs: Arrays, count: int, skipped: int = 0) -> Arrays:
    """The first `count` samples after the `skipped` ones.

    Too few are repeated, and images mirrored on alternate laps.
    """
    taken = {}
    for name, array in inputs.items():
        laps, rows = np.divmod(skipped + np.arange(count), len(array))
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


def without_padding(feed: Arrays) -> Arrays:
    """A feed of texts, cut to the length of the longest. Any other feed stays as it is."""
    if "attention_mask" not in feed:
        return feed
    length = feed["attention_mask"].sum(axis=1).max()
    return {name: array[:, :length] for name, array in feed.items()}


def spread_by_size(feeds: list[Arrays], count: int) -> list[Arrays]:
    """The middle feed of each of `count` equal groups, from the smallest feeds to the largest."""
    count = min(count, len(feeds))
    ordered = sorted(feeds, key=lambda feed: sum(array.size for array in feed.values()))
    return [ordered[int((group + 0.5) * len(ordered) / count)] for group in range(count)]
