"""Why a result is rejected, and what to try."""

import shlex

from onnxshrink.contract import Pass, Stage
from onnxshrink.core.job import Job
from onnxshrink.core.settings import option_name
from onnxshrink.report import wording
from onnxshrink.report.document import Report

_TARGETS = ("target_size", "target_speedup")


def advice(job: Job, passes: list[Pass], report: Report) -> str:
    """Why a result was rejected, and what to try."""
    quality, missed = report.quality, missed_targets(report)
    faults = [] if quality.passed else [wording.missed_budget(quality)]
    if any(each.searches for each in passes):
        wanted = "that reaches the target within the budget" if missed else "within the budget"
        faults.insert(0, f"The search found no model {wanted}.")
        remedies = _search_remedies(job, report)
    else:
        remedies = _remedies(job, passes)
    if (trained := _with_training(passes)) is not None:
        faults.append(trained)
    lead = "Or try one of" if trained else "Try one of"
    return f"{' '.join([*faults, *missed])} {lead}: {'; '.join(remedies)}."


def missed_targets(report: Report) -> list[str]:
    size, speedup = map(report.settings.get, _TARGETS)
    reached = report.before.latency_ms / report.after.latency_ms
    missed = []
    if size is not None and report.after.bytes > size:
        sizes = wording.size(report.after.bytes), wording.size(size)
        missed.append("The result has {}, where {} is asked for.".format(*sizes))
    if speedup is not None and reached < speedup:
        missed.append(f"The result is {reached:.2f}x as fast, where {speedup:g}x is asked for.")
    return missed


def _more_samples(job: Job) -> str:
    return "give real samples with --data" if job.calibration is None else "give more samples"


def _search_remedies(job: Job, report: Report) -> list[str]:
    targets = [name for name in _TARGETS if report.settings.get(name) is not None]
    remedies = [f"ease or leave out --{option_name(name)}" for name in targets]
    remedies.append(_more_samples(job))
    if report.seconds >= job.settings.time_limit:
        remedies.append("search for longer with --time-limit")
    if not report.quality.passed:
        remedies.append("keep sensitive layers with --exclude")
    elif job.settings.exclude:
        remedies.append("keep fewer layers with --exclude")
    return [*remedies, "allow more with --max-drop"]


def _remedies(job: Job, passes: list[Pass]) -> list[str]:
    stated = [p.spec() for p in passes if p.stage is not Stage.RECOVERY and p.spec() != p.name]
    remedies = [f"ease or leave out the options in {','.join(stated)}"] if stated else []
    remedies.append(_more_samples(job))
    if any(each.stage is Stage.RECOVERY for each in passes):
        remedies.append("train for more epochs")
    distilled = passes[0].stage is Stage.RECOVERY
    remedies.append("use a larger student" if distilled else "keep sensitive layers with --exclude")
    return [*remedies, "allow more with --max-drop"]


def _with_training(passes: list[Pass]) -> str | None:
    """The pipeline to use, where a pass needs training that does not follow.

    Training goes right behind the last such pass: later ones then fit a model that works.
    """
    for place, each in reversed(list(enumerate(passes, 1))):
        if each.stage is Stage.RECOVERY:
            break
        if each.needs_training:
            specs = [step.spec(paths=True) for step in passes]
            specs.insert(place, "finetune")
            pipeline = shlex.quote(",".join(spec for spec in specs if spec != "clean"))
            return f"{each.name} needs training afterwards: use --passes {pipeline} with --data."
    return None
