"""Named entities, by CoNLL's F1: an entity counts if its kind and both of its ends are right."""

import numpy as np
import onnxruntime as ort

from benchmarks.tasks.base import Column, Task
from models.workload import UNTAGGED

#: The sentence, the first and the last word, and the kind.
Entity = tuple[int, int, int, str]


class Entities(Task):
    """The predictions are shaped like the true tags. A word has its first sub-word's class."""

    score_column = Column("F1")
    closeness_column = Column("F1 against the original")

    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        tags = np.full_like(self.truth["tags"], UNTAGGED)
        for row, truth, feed in zip(tags, self.truth["tags"], self.feeds(), strict=True):
            firsts = np.flatnonzero(truth != UNTAGGED)
            row[firsts] = session.run(None, feed)[0][0, firsts].argmax(axis=1)
        return tags

    def score(self, predictions: np.ndarray) -> float:
        return self.closeness(predictions, self.truth["tags"])

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        found, wanted = self._entities(predictions), self._entities(original)
        return 100 * 2 * len(found & wanted) / (len(found) + len(wanted))

    def _entities(self, tags: np.ndarray) -> set[Entity]:
        """As in CoNLL's scorer, an `I-` tag that continues no entity of its kind begins one."""
        names = {index: name for name, index in self.workload.classes().items()}
        entities: list[Entity] = []
        for sentence, row in enumerate(tags):
            previous = ""
            for word, tag in enumerate(row[row != UNTAGGED]):
                prefix, _, kind = names[tag].partition("-")
                if kind:
                    continues = prefix == "I" and kind == previous
                    first = entities.pop()[1] if continues else word
                    entities.append((sentence, first, word, kind))
                previous = kind
        return set(entities)
