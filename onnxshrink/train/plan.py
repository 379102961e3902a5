"""How long and how fast to train, where the ``TrainingConfig`` leaves that open.

Work is counted in multiplies, not seconds, so that the same seed gives the same file.
"""

import math
import time
from dataclasses import dataclass

from torch import nn

from onnxshrink.core.job import Job
from onnxshrink.data.samples import Samples
from onnxshrink.train.augment import augmentable
from onnxshrink.train.config import TrainingConfig, are_few
from onnxshrink.train.module import Scale
from onnxshrink.train.student import Student
from onnxshrink.utils.torchrun import rank_count

_WORK = {"cpu": 3e12, "cuda": 3e14}  # The original's multiplies over all of training.
_MOST_EPOCHS, _MOST_STEPS = 150, 10_000
_MOST_EPOCHS_ON_FEW = 4  # Past this, few samples that cannot be augmented are learnt by heart.
_BATCH_WORK, _BATCH_LEAST, _BATCH_MOST, _LEAST_BATCHES = 8e9, 8, 128, 16
_HEAVY_WORK = 1e9
_FEATURES, _BLOCKS = 10.0, 0.15
#: Sharp scores of few samples would teach their classes at the cost of all others.
_TEMPERATURE, _TEMPERATURE_FOR_FEW = 2.0, 8.0
#: A tensor's relative step is this rate over the number of layers to this power.
_RATE, _DEPTH_POWER = 0.56, 2
_LEAST_STEP, _MOST_STEP = 0.0003, 0.03
_LARGE_ERROR = 0.3  # A student that is closer to the teacher takes smaller steps.
#: The relative step of a model with layer norms is at least this times its squared error.
_NORMED_RATE, _MOST_NORMED_STEP = 0.06, 0.008
_SMALLEST_BIAS = 0.02
#: Training takes this share of the time that is left, and at least these seconds.
_TIME_SHARE, _LEAST_SECONDS = 0.8, 1e-3


@dataclass(frozen=True)
class Plan:
    epochs: float
    steps: int
    batch: int  #: Samples per step and process.
    parts: int  #: Batches per step and process: several where samples cannot be stacked.
    features: float
    blocks: float
    temperature: float
    alpha: float
    few: bool  #: Whether the samples are few for a model of this size.
    heavy: bool  #: Whether a step is mostly large products.


def make_plan(
    config: TrainingConfig, job: Job, samples: Samples, student: Student, effort: float
) -> Plan:
    work, count = job.work * samples.fill(), len(samples)
    usual = min(int(_BATCH_WORK / work), count // _LEAST_BATCHES, _BATCH_MOST)
    usual = max(usual, _BATCH_LEAST) if samples.stackable else _BATCH_LEAST
    batch = min(config.batch or usual, count)
    per_epoch = math.ceil(count / batch) / rank_count()
    few = are_few(samples, sum(p.numel() for p in student.parameters()))
    epochs = config.epochs
    if epochs is None:
        affordable = affordable_epochs(job, samples, few, config.augment)
        epochs = max(effort * min(affordable, _MOST_STEPS / per_epoch), 1)
    features, blocks = _FEATURES if few or config.blocks else 0.0, _BLOCKS if few else 0.0
    return Plan(
        epochs=epochs,
        steps=math.ceil(epochs * per_epoch),
        batch=batch,
        parts=1 if samples.stackable else batch,
        features=features if config.features is None else config.features,
        blocks=blocks if config.blocks is None else config.blocks,
        temperature=config.temperature or (_TEMPERATURE_FOR_FEW if few else _TEMPERATURE),
        alpha=config.alpha,
        few=few,
        heavy=work * batch > _HEAVY_WORK,
    )


def affordable_epochs(job: Job, samples: Samples, few: bool, augment: bool) -> float:
    """The epochs that the usual work pays for, unless the samples would be learnt by heart."""
    work = job.work * samples.fill() * len(samples)
    affordable = _WORK[job.settings.device.partition(":")[0]] * rank_count() / work
    varied = not few or (augment and augmentable(samples.first.feed))
    return min(affordable, _MOST_EPOCHS if varied else _MOST_EPOCHS_ON_FEW)


def seconds_allowed(config: TrainingConfig, job: Job) -> float:
    left = _TIME_SHARE * (job.deadline - time.monotonic())
    return min(max(left, _LEAST_SECONDS), config.time or math.inf)


def peak_rates(config: TrainingConfig, student: Student, error: float) -> dict[nn.Parameter, float]:
    """Each parameter's learning rate.

    Folded batch norms and low-rank factors leave tensors of very different sizes, so by default
    each moves by a share of its own size. The layers' changes add up, so deep models move slower,
    unless layer norms keep their signal in bounds.
    """
    if config.lr is not None:
        return dict.fromkeys(student.parameters(), config.lr)
    depth = sum(parameter.squeeze().ndim > 1 for parameter in student.parameters())
    share = min(max(_RATE / max(depth, 1) ** _DEPTH_POWER, _LEAST_STEP), _MOST_STEP)
    share *= min(error / _LARGE_ERROR, 1.0)
    if student.normalised:
        share = max(share, min(_NORMED_RATE * error**2, _MOST_NORMED_STEP))
    logarithms = {module.parameter for module in student.modules() if isinstance(module, Scale)}

    def size(parameter: nn.Parameter) -> float:
        if parameter in logarithms:
            return 1.0
        rms = float(parameter.detach().square().mean().sqrt())
        return rms if rms and parameter.squeeze().ndim > 1 else max(rms, _SMALLEST_BIAS)

    return {parameter: share * size(parameter) for parameter in student.parameters()}
