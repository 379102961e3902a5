"""Object detection, by COCO's mean average precision over overlaps from 0.5 to 0.95."""

import io
from contextlib import redirect_stdout

import numpy as np
import onnxruntime as ort
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.special import softmax

from benchmarks.tasks.base import Column, Task
from models.workload import Arrays, load_feeds

#: Above this probability, the original's detections stand in for the truth in `closeness`.
CONFIDENT = 0.7


class Detection(Task):
    """The predictions have a row per detection: image, category, box and probability.

    A box is its centre, width and height in shares of the image's sides. Overlaps are the same
    in that unit as in pixels.
    """

    score_column = Column("mAP")
    closeness_column = Column("mAP against the original")
    timed_samples = 8

    def feeds(self) -> list[Arrays]:
        return load_feeds(self.workload.test_feeds)

    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        rows = []
        for image, feed in enumerate(self.feeds()):
            (logits,), (boxes,) = session.run(None, feed)
            chances = softmax(logits, axis=1)[:, :-1]  # The last class stands for no object.
            images = np.full(len(boxes), image)
            rows.append(np.column_stack([images, chances.argmax(1), boxes, chances.max(1)]))
        return np.concatenate(rows)

    def score(self, predictions: np.ndarray) -> float:
        image, category, box = (self.truth[name] for name in ("image", "category", "box"))
        return _precision(predictions, np.column_stack([image, category, box, np.ones(len(box))]))

    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        return _precision(predictions, original[original[:, -1] > CONFIDENT])


def _precision(found: np.ndarray, wanted: np.ndarray) -> float:
    images = np.unique(found[:, 0])
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        evaluation = COCOeval(_as_coco(wanted, images), _as_coco(found, images), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * float(evaluation.stats[0])


def _as_coco(rows: np.ndarray, images: np.ndarray) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": int(image)} for image in images],
        "categories": [{"id": int(category)} for category in np.unique(rows[:, 1])],
        "annotations": [
            {
                "id": number,
                "image_id": int(image),
                "category_id": int(category),
                "bbox": [x - width / 2, y - height / 2, width, height],
                "area": width * height,
                "score": score,
                "iscrowd": 0,
            }
            # pycocotools takes the id 0 for no match.
            for number, (image, category, x, y, width, height, score) in enumerate(rows, start=1)
        ],
    }
    coco.createIndex()
    return coco
