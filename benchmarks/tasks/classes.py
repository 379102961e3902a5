"""Classification, by accuracy."""

import numpy as np
import onnxruntime as ort

from benchmarks.tasks.base import Column, Task
from models.workload import LABELS


class Classes(Task):
    score_column = Column("Accuracy", "{:.2f}%")
    closeness_column = Column("Agreement", "{:.2%}")

    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        return np.array([session.run(None, feed)[0][0].argmax() for feed in self.feeds()])

    def score(self, predictions: np.ndarray) -> float:
        with np.load(self.workload.test) as test:
            return 100 * float((predictions == test[LABELS]).mean())

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        return float((predictions == original).mean())
