"""Voice activity, by the decisions that stay the original's on whole clips."""

import numpy as np
import onnxruntime as ort

from benchmarks.session import open_session
from benchmarks.tasks.base import Column, Task
from models.silero import hears_speech, listen
from models.workload import Arrays, load_feeds


class Speech(Task):
    """Each model runs on its own state. A point lost is one per cent of the decisions changed."""

    score_column = Column("Same decisions", "{:.2f}%")
    closeness_column = Column("In the worst clip", "{:.2%}")

    def feeds(self) -> list[Arrays]:
        """The windows of all clips, with the original's state."""
        session = open_session(self.workload.model, threads=1)
        return [feed for wave in self._waves() for feed, _ in listen(session, wave)]

    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        return np.concatenate([hears_speech(session, wave) for wave in self._waves()])

    def score(self, predictions: np.ndarray) -> float:
        return 100 * float((predictions == self.truth["speech"]).mean())

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        clips = self.truth["clip"]
        return float((np.bincount(clips, predictions == original) / np.bincount(clips)).min())

    def _waves(self) -> list[np.ndarray]:
        return [clip["wave"] for clip in load_feeds(self.workload.test_feeds)]
