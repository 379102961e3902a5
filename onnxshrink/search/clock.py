"""Ending a search in time, wherever it is."""

from __future__ import annotations

import time

from onnxshrink.core.job import Job
from onnxshrink.utils.progress import until

_LEAST_RESERVE, _MOST_RESERVE = 0.03, 0.5  # Shares of the limit.
_TIMING = 1.5  # Seconds, for the last model of the search and for the report.
_CHECKS_TO_END = 4  # Judging, timing and saving take about this many checks of quality.


class Clock:
    """Keeps time in hand for what follows the search."""

    def __init__(self, job: Job) -> None:
        self._job, self._check_seconds = job, 0.0
        self.track = until(job.track, self._end)

    def saw_check(self, seconds: float) -> None:
        """Note how long it took to measure a model."""
        self._check_seconds = max(self._check_seconds, seconds)

    def _end(self) -> float:
        job, limit = self._job, self._job.settings.time_limit
        more = max(len(job.test.samples) / len(job.validation.samples), 1)
        reserve = max(_CHECKS_TO_END * more * self._check_seconds, _LEAST_RESERVE * limit) + _TIMING
        return job.deadline - min(reserve, _MOST_RESERVE * limit)

    def left(self) -> float:
        return self._end() - time.monotonic()
