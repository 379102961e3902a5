"""What each workload's model is for, and so how it is scored."""

from benchmarks.tasks.base import Task
from benchmarks.tasks.classes import Classes
from benchmarks.tasks.detection import Detection
from benchmarks.tasks.embeddings import Retrieval, Similarity
from benchmarks.tasks.entities import Entities
from benchmarks.tasks.ranking import Ranking
from benchmarks.tasks.speech import Speech
from models.workload import Workload

#: A workload that is not listed is a classifier.
_TASKS: dict[str, type[Task]] = {
    "minilm": Similarity,
    "ner": Entities,
    "reranker": Ranking,
    "retrieval": Retrieval,
    "detr": Detection,
    "vad": Speech,
}


def task_of(workload: Workload) -> Task:
    return _TASKS.get(workload.name, Classes)(workload)
