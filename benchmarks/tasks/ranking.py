"""Reranking, by the mean reciprocal rank of each question's first right answer."""

import numpy as np
import onnxruntime as ort

from benchmarks.tasks.base import Column, Task


class Ranking(Task):
    """The predictions are one score per pair of question and answer."""

    score_column = Column("MRR")
    closeness_column = Column("Same first answer", "{:.2%}")

    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        return np.array([session.run(None, feed)[0].item() for feed in self.feeds()])

    def score(self, predictions: np.ndarray) -> float:
        """A wrong answer wins a tie, since the data tends to list the right answers first."""
        ranks = []
        for rows in self._questions():
            scores, right = predictions[rows], self.truth["right"][rows]
            beaten = scores[~right] < scores[right].max()
            ranks.append(1 + np.sum(~beaten))
        return 100 * float(np.mean(1 / np.array(ranks)))

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        same = [predictions[rows].argmax() == original[rows].argmax() for rows in self._questions()]
        return float(np.mean(same))

    def _questions(self) -> list[np.ndarray]:
        """A mask of the pairs of each question that has a right answer."""
        numbers = self.truth["question"]
        return [numbers == number for number in np.unique(numbers[self.truth["right"]])]
