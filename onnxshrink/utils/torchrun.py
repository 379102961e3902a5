"""The place of this process among those that torchrun started. Alone, it is rank 0 of 1."""

import os
import sys
from collections.abc import Callable


def rank_count() -> int:
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()
    return int(os.environ["WORLD_SIZE"]) if launched else 1


def rank() -> int:
    return int(os.environ["RANK"]) if rank_count() > 1 else 0


def agreed[T](find: Callable[[], T]) -> T:
    """What ``find`` gives on rank 0, for all ranks that train together, so that they act alike."""
    distributed = sys.modules.get("onnxshrink.train.distributed")  # Only training loads it.
    return find() if distributed is None else distributed.from_lead(find)
