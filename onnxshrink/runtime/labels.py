"""Taking subfolders as labels, if the original model's answers confirm them.

Under a wrong mapping of subfolders to classes both models score about nothing, so no loss would
show. A mapping is therefore used only if the original's answers follow it, overall and subfolder
by subfolder. Without labels, the gate estimates the loss from the two models' scores.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxshrink.data.images.classes import NO_FOLDER, Classes
from onnxshrink.data.labels import IGNORED, are_probabilities, as_logits
from onnxshrink.data.samples import OnDemand, Samples
from onnxshrink.runtime.session import RunError, Session
from onnxshrink.utils.arrays import Array

_SAMPLED = 96  # The original is run on about this many images.
_ABOVE_CHANCE = 0.5  # Accuracy must be this share of the way from chance to 100%.
_MOST_DISPUTED = 0.1  # The share of subfolders in which most images may get one other answer.


def with_labels(samples: Samples, session: Session) -> Samples:
    """The samples with their subfolders as labels, or without; and a note that says which."""
    classes, records = samples.classes, samples.records
    if classes is None:
        return samples
    samples = replace(samples, classes=None)
    sampled = np.unique(_spread(classes) // classes.folders.shape[1])
    folders = classes.folders[sampled].ravel()
    inside = folders != NO_FOLDER
    try:
        outputs = list(_answers(samples.pick(sampled), session, classes.folders.shape[1]))
    except RunError:  # The first real run names that fault.
        return samples
    if not outputs and classes.stated is None:
        return samples
    confirmed = [
        (accuracy, how, mapping)
        for answers, count in outputs
        for how, mapping in classes.mappings(count)
        if (accuracy := _accuracy(answers[inside], mapping[folders[inside]], count))
    ]
    if not confirmed:
        return replace(samples, notes=(*samples.notes, _doubt(classes)))
    _, how, mapping = max(confirmed, key=lambda each: each[0])
    labels = np.where(classes.folders == NO_FOLDER, IGNORED, mapping[classes.folders])
    return replace(
        samples,
        records=OnDemand(lambda index: records[index]._replace(labels=labels[index])),
        notes=(*samples.notes, f"The subfolders serve as labels, numbered by {how}."),
    )


def _spread(classes: Classes) -> Array:
    """Some images: from many subfolders, and from each at least two where it has them."""
    rng, folders = np.random.default_rng(0), classes.folders.ravel()
    each, picked = max(_SAMPLED // len(classes.names), 2), list[int]()
    for folder in rng.permutation(len(classes.names)):
        picked += rng.permutation(np.flatnonzero(folders == folder))[:each].tolist()
        if len(picked) >= _SAMPLED:
            break
    return np.array(picked)


def _answers(samples: Samples, session: Session, batch: int) -> Iterator[tuple[Array, int]]:
    """For each output that may hold class scores: its answers, and its number of classes."""
    rows: defaultdict[str, list[Array]] = defaultdict(list)
    for feed, _, _ in samples:
        for name, output in session.run(feed).items():
            floats = isinstance(output, np.ndarray) and output.dtype.kind == "f"
            if floats and output.ndim in (1, 2) and len(output) == batch:
                rows[name].append(output)
    for parts in rows.values():
        if len(parts) == len(samples) and len({part.shape for part in parts}) == 1:
            scores = np.concatenate(parts).reshape(len(parts) * batch, -1)
            logits = as_logits(scores, are_probabilities(scores))
            yield logits.argmax(axis=1), logits.shape[1]


def _accuracy(answers: Array, labels: Array, count: int) -> float:
    """The share of right answers, or zero if the answers speak against these labels."""
    disputed = []
    for label in np.unique(labels):
        votes = np.bincount(answers[labels == label])
        disputed.append(votes.argmax() != label and votes.max() > max(votes.sum() / 2, 1))
    accuracy = float(np.mean(answers == labels))
    least = 1 / count + _ABOVE_CHANCE * (1 - 1 / count)
    return accuracy if accuracy >= least and np.mean(disputed) <= _MOST_DISPUTED else 0.0


def _doubt(classes: Classes) -> str:
    remedy = "If they are its classes, check the preprocessing and name their order with --classes."
    if classes.stated is not None:
        remedy = "Check the class list and the preprocessing."
    return f"The subfolders are no labels: the original's answers do not follow them. {remedy}"
