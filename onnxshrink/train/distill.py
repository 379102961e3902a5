"""Distilling the original into a working model. For a quantized model, this is QAT."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir
import torch

from onnxshrink.contract import Outcome
from onnxshrink.core.context import Context
from onnxshrink.core.job import Job
from onnxshrink.data.samples import Samples
from onnxshrink.evaluation.endings import with_scores, without_scores
from onnxshrink.evaluation.evidence import Assessment, Score
from onnxshrink.evaluation.metrics.decisions import ClassScores
from onnxshrink.train import distributed
from onnxshrink.train.augment import augmentable
from onnxshrink.train.batches import BatchSampler, DistillationBatches
from onnxshrink.train.checkpoint import Checkpoint
from onnxshrink.train.config import TrainingConfig
from onnxshrink.train.features import choose_features, shared_bottlenecks
from onnxshrink.train.objective import Objective
from onnxshrink.train.plan import Plan, make_plan, peak_rates, seconds_allowed
from onnxshrink.train.student import Student
from onnxshrink.train.teacher import Teacher
from onnxshrink.train.trainer import BACK_OFF, MOST_BACK_OFFS, History, Trainer
from onnxshrink.utils.torchrun import rank_count

_HELD_OUT_WORK, _HELD_OUT_LEAST = 1e11, 32
_EXAMPLES = 4  # This many validation batches set the scales of the losses.
#: The share of the batches that is augmented, without hard labels and with them.
_AUGMENTED, _AUGMENTED_WITH_LABELS = 0.75, 0.5
_EXACT = 1e-5  # A relative error that is only the noise of float32.


def distill(model: ir.Model, context: Context, config: TrainingConfig, effort: float) -> Outcome:
    """Train ``model`` on the job's samples. If that does not help, it comes back as it was."""
    job, excluded = context.job, context.layers(model)[1]
    device = distributed.find_device(job.settings.device)
    distributed.join(device)
    student = Student(with_scores(model, job.task.decisions)[0], excluded).to(device)
    # Training keeps to its time by its own schedule, and what it has won must not be cut off.
    job = job.tracked(job.progress)
    context = replace(context, job=job)

    def unchanged(why: str, notes: list[str]) -> Outcome:
        return Outcome(model, {}, {layer.name: why for layer in student.layers} | excluded, notes)

    assert job.calibration is not None
    # A run that resumes from a checkpoint of version 1 also calibrates on the validation samples.
    held = set(job.validation.samples.indices)
    samples = replace(
        job.calibration, indices=[index for index in job.calibration.indices if index not in held]
    )
    plan = make_plan(config, job, samples, student, effort)
    if not plan.steps:
        return unchanged("no steps asked for", [])
    if context.out_of_time():
        return unchanged("no time left", ["The time limit left no time to train. Raise it."])
    if not student.graph.can_learn():
        return unchanged("no gradient", ["No float output depends on a weight that may train."])
    if plan.few:
        student.keep_tables_of(job.original)
    with distributed.training_arithmetic(device):
        history = _train(student, samples, plan, config, job, device)
    if history is None:
        return unchanged("nothing to recover", [])
    notes = list(_remarks(history, plan))
    if history.best_step:
        trained = without_scores(student.write_back(), model)
        if distributed.from_lead(lambda: _no_worse(context.score(trained), context.score(model))):
            changed = {layer.name: "trained" for layer in student.layers if student.trains(layer)}
            frozen = {x.name: "a fixed table" for x in student.layers if x.name not in changed}
            outcome = Outcome(trained, changed, frozen | excluded, notes, history.curve)
            return replace(outcome, epochs=plan.epochs)
    notes.append("Training did not help on the held-out samples, so the weights are as they were.")
    return replace(unchanged("training did not help", notes), curve=history.curve)


def _no_worse(new: Assessment, old: Assessment) -> bool:
    """Whether ``new`` is no worse over all metrics, and passes the checks if ``old`` does.

    An estimate from a few changed answers may not overrule the loss by its noise alone.
    """

    def with_noise(score: Score) -> float:
        estimated = score.evidence is not None and score.evidence.estimated
        return score.scale.share(score.drop + (score.uncertainty if estimated else 0.0))

    spoilt = old.passes(bounded=False) and not new.passes(bounded=False)
    total = sum(score.share(bounded=False) for score in new.scores if not score.is_guard)
    return total <= sum(with_noise(x) for x in old.scores if not x.is_guard) and not spoilt


def _train(
    student: Student,
    samples: Samples,
    plan: Plan,
    config: TrainingConfig,
    job: Job,
    device: torch.device,
) -> History | None:
    """Train the student. None if it already matches the teacher, and has no labels to learn."""
    size, held = plan.batch // plan.parts, replace(job.validation.samples, tokens=samples.tokens)
    held = job.afford(held, _HELD_OUT_WORK, _HELD_OUT_LEAST).batched(size)
    features = []
    if plan.features and (runs := shared_bottlenecks(student, job.original)):
        probe = Teacher(job.original, [name for run in runs for name in run], device)
        batch = DistillationBatches(held, probe, device).plain(held.batch_count // 2)
        features = distributed.from_lead(lambda: choose_features(student, runs, batch))
    teacher = Teacher(with_scores(job.original, job.task.decisions)[0], features, device)
    held_out = DistillationBatches(held, teacher, device)
    places = range(0, len(held_out), -(-len(held_out) // _EXAMPLES))
    examples = [held_out.plain(place) for place in places]
    objective = Objective(student, job.task.metrics, plan, features, examples)
    del examples
    taught = any(isinstance(x, ClassScores) and x.teaches_labels for x in job.task.metrics)
    labelled = taught and samples.first.labels is not None and config.alpha
    error = distributed.from_lead(lambda: objective.error)
    if error < _EXACT and not labelled:
        return None
    share = _AUGMENTED_WITH_LABELS if labelled else _AUGMENTED
    if not (config.augment and augmentable(samples.first.feed)) or (labelled and config.alpha == 1):
        share = 0.0
    batches = DistillationBatches(samples.sorted_by_length().batched(size), teacher, device)
    path = config.checkpoint
    checkpoint = Checkpoint(path, _digest(student, batches, config, job)) if path else None
    sampler = BatchSampler(batches, share, job.settings.seed)
    rates = peak_rates(config, student, error)
    trainer = Trainer(objective, plan, sampler, held_out, rates, config.weight_decay)
    return trainer.run(seconds_allowed(config, job), checkpoint, job.track)


def _digest(
    student: Student, batches: DistillationBatches, config: TrainingConfig, job: Job
) -> str:
    """A hash that identifies a run. It leaves out the time, and takes the teacher's outputs."""
    options = config.model_dump_json(exclude={"time", "checkpoint"})
    digest = hashlib.sha256(f"{options} {job.settings.seed} {job.task.scale.name}".encode())
    digest.update(f"{rank_count()} {job.settings.device}".encode())
    for tensor in (*student.state_dict().values(), *batches.plain(0).targets.values()):
        digest.update(tensor.float().numpy(force=True).tobytes())
    for feed, labels, _ in batches.samples:
        for array in (*feed.values(), *([] if labels is None else [labels])):
            digest.update(array.tobytes())
    return digest.hexdigest()


def _remarks(history: History, plan: Plan) -> Iterator[str]:
    yield (
        f"Training took {history.step} steps of {plan.batch * rank_count()} samples; the held-out "
        f"loss went from {history.first_loss:.3g} to {history.best_loss:.3g}."
    )
    if history.back_offs > MOST_BACK_OFFS:
        yield "The loss kept diverging, so training stopped at its best state. Give a lower lr."
    elif history.back_offs:
        yield (
            "The loss diverged, so training went back to its best state and cut the learning "
            f"rate to {BACK_OFF**history.back_offs:.2g} of what it was."
        )
    if history.adopted:
        yield (
            "Training went on from a checkpoint of an earlier release. Its steps and its weights "
            "fit this run, but its samples, other options and seed cannot be checked."
        )
    if history.hurried:
        yield (
            f"The time limit cut training short of its {plan.steps} steps, so another run may "
            "differ. Raise --time-limit, and the option time if it is given."
        )
