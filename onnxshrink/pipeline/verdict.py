"""Taking a pipeline's result to the test split, and going gentler for as long as it is refused.

The candidates come in an order that the test split has no say in: a pass's own fallbacks, the
searches redone with less of the budget, the same without thinning, stand-ins that fit nothing, and
last no search at all.
Each look takes its share of the risk, so that all of them together keep to it.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import onnx_ir as ir

from onnxshrink.contract import Pass, Stage
from onnxshrink.core.context import Context, matches
from onnxshrink.core.job import Job
from onnxshrink.evaluation.bounds import risk_of_look
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.layers.layer import find_layers
from onnxshrink.pipeline.manager import Run, apply, apply_stand_in
from onnxshrink.runtime import timing
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.interrupts import first_interrupt_ignored
from onnxshrink.utils.progress import OutOfTime, is_past
from onnxshrink.utils.torchrun import agreed

#: The share of the budget that searches aim at: the best of many looks better than it is.
_AIM = 0.9
_CUTS = (0.55, 0.3, 0.1)  # Each redo aims at this share of what the last result used.
_RESERVE = 0.1  # The least share of the aim that is kept for each later lossy pass.
_LEAST = 0.05  # The share of the aim that a pass gets however much the later ones need.
_THINNING_TIME = 2.5  # Thinning and quantizing take at least this many times as long as the latter.
_LAST_TIME = 0.1  # The share of the time limit that searches leave for the last resorts.
_NO_TIME_TO_THIN = "The time limit left no time to search for a thinner model. Raise --time-limit."
_REDO_TIME = 0.7  # A redo takes about this share of the time of the try before it.
#: A pipeline is redone on float kernels only if it is slower by this many seconds, and the redo is
#: taken only if it is faster by this ratio. So the same seed gives small models the same file.
_NOTICEABLE, _CLEARLY_FASTER = 20e-6, 1.1


@dataclass(frozen=True)
class Verdict:
    run: Run
    assessment: Assessment
    bounded: bool  #: Whether it goes by the upper bounds, as after a search, or by the estimates.
    looks: int  #: How often the test split has been used, this time included.
    latency: tuple[float, float] = (0.0, 0.0)  #: The original's and the result's, in seconds.
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.assessment.passes(self.bounded)


def run_pipeline(
    job: Job, passes: list[Pass], student: ir.Model | None, ending: ExitStack
) -> Verdict:
    """Run the passes on the original, or on a student that is to stand in for it.

    ``ending`` lasts until the caller has the result.
    """
    if any(step.resumes_an_earlier_release() for step in passes):
        job = replace(job, task=job.task.with_plain_probes())
    if (
        not job.gated
        and not job.search_seconds
        and not any(step.uses_validation() for step in passes)
    ):
        job = job.fitting_on_all()
    job, source = job.with_states(), student or job.original
    cleaned = apply(Run(source, source, 0), passes[0], Context(job, None))
    _check_exclusions(job, cleaned.model)
    for step in passes[1:]:
        step.check_model(cleaned.model, Context(job, None))
    maker = _Candidates(job, cleaned, passes, ending)
    verdict = maker.timed(maker.first_within_budget(maker.candidates(keep_kernels=False)))
    if _slower(verdict) and _may_keep_kernels(passes) and not is_past(job.deadline):
        plain = maker.timed(maker.first_within_budget(maker.candidates(keep_kernels=True)))
        if _CLEARLY_FASTER * _ratio(plain) < _ratio(verdict):
            note = (
                f"The first result was {_ratio(verdict):.2f}x as slow as the original here, so "
                "layers keep their float kernels unless an option says otherwise."
            )
            verdict = replace(plain, notes=(note, *plain.notes))
    notes = list(verdict.notes)
    if _slower(verdict) and not verdict.run.as_given:
        notes.append("The result is slower than the original on this machine.")
    if maker.adapts and not is_past(job.deadline) and (unseen := job.unseen()):
        notes.append(
            f"The samples hardly show {unseen}, so searches removed nothing by them and kept 8 "
            "bits. Add samples of those to go further, or state an amount."
        )
    return replace(verdict, notes=tuple(notes))


@dataclass(frozen=True)
class _Try:
    """One way to run the passes."""

    job: Job
    aim: float  #: The share of the budget that they may use together.
    keep_kernels: bool
    need: float = 0.0  #: The share that the last pass has been seen to need.
    skipped: Container[int] = ()  #: The places of the passes that are left out.


#: The run after all passes, and the run from which a redo with a smaller budget would start.
type _Made = tuple[Run, Run | None]


class _Candidates:
    """Makes the candidates of one pipeline, and counts the looks at the test split."""

    def __init__(self, job: Job, cleaned: Run, passes: list[Pass], ending: ExitStack) -> None:
        self._job, self._cleaned, self._passes, self._ending = job, cleaned, passes, ending
        self._looks = 0
        self._scores: WeakKeyDictionary[ir.Model, Assessment] = WeakKeyDictionary()
        self._found: WeakKeyDictionary[ir.Model, defaultdict[int, dict[str, Any]]]
        self._found = WeakKeyDictionary()
        recovery = [at for at, step in enumerate(passes) if step.stage is Stage.RECOVERY]
        #: The places of the passes that get a budget. Ahead of training, none does.
        self._budgeted = range(max(recovery, default=0) + 1, len(passes) if job.gated else 0)
        self._lossy = [
            at for at, x in enumerate(passes) if x.stage not in (Stage.LOSSLESS, Stage.RECOVERY)
        ]
        #: The places of the passes that let the budget decide how far they go.
        self.adapts = [at for at in self._budgeted if passes[at].adapts()]
        # A search that builds on a stated amount is judged as that amount is.
        leads = bool(self.adapts) and self.adapts[0] == self._lossy[0] and not recovery
        self._bounded = leads and not job.settings.targeted

    def first_within_budget(self, candidates: Iterator[tuple[Run, bool]]) -> Verdict:
        """The first candidate to pass, or else the last. Each says whether upper bounds count."""
        job, notes = self._job, list[str]()
        for run, bounded in candidates:
            risk, self._looks = risk_of_look(self._looks), self._looks + 1
            assessment = job.test.measure(run.lowered, "Judging the result", risk)
            verdict = Verdict(run, assessment, bounded, self._looks, notes=tuple(notes))
            if verdict.passed or not job.gated:
                break
            worst = assessment.worst(bounded)
            notes.append(
                f"A bolder result was refused on the held-out samples: {worst.describe(bounded)}."
            )
        return verdict

    def timed(self, verdict: Verdict) -> Verdict:
        job = self._job
        both = job.original, verdict.run.lowered
        timed = partial(timing.side_by_side, *both, job.timed(*both), job.settings.threads)
        return replace(verdict, latency=agreed(timed))

    def candidates(self, keep_kernels: bool) -> Iterator[tuple[Run, bool]]:
        """The candidates from boldest to gentlest. Each is made once the one before is refused."""
        job, passes = self._job, self._passes
        thinning = [at for at in self.adapts if passes[at].stage is Stage.STRUCTURE]
        # No use of the budget gains as much as integers do, so what they need is found first.
        final = max(at for at, step in enumerate(passes) if step.stage is not Stage.ADAPTIVE)
        last = passes[final].stage is Stage.GRID and final in self.adapts
        alone = self._bounded and thinning and last and not passes[-1].searches
        if self._bounded and not passes[-1].searches:
            job = replace(job, deadline=job.deadline - _LAST_TIME * job.settings.time_limit)
        whole, plain = _Try(job, _AIM, keep_kernels), None
        tries = self._ever_gentler(whole)
        if alone and job.calibration is not None:
            began, unthinned = time.monotonic(), replace(whole, skipped=thinning)
            fastest = replace(job, settings=job.settings.model_copy(update={"goal": "speed"}))
            plain = self._through(self._cleaned, replace(unthinned, job=fastest))
            late = is_past(job.deadline - _THINNING_TIME * (time.monotonic() - began))
            if late and job.settings.goal == "speed":
                plain = _with_note(plain, _NO_TIME_TO_THIN)
            tries = self._ever_gentler(unthinned, plain)
            if not late or job.settings.goal == "size":
                whole = replace(whole, need=min(self._used(plain[0]), _AIM))
                tries = itertools.chain(self._ever_gentler(whole, plain=plain), tries)
        offered = WeakSet[ir.Model]()  # A second look at one model would only spend the risk.
        for run in (run for run in tries if run.model not in offered):
            offered.add(run.model)
            # A try that ran out of time would pass, and so keep better results from their turn.
            empty = self._bounded and run.hurried and not run.records[-1].changed
            if not (empty and (plain or (self._looks and not is_past(self._job.deadline)))):
                yield run, self._bounded
        if self._bounded and not passes[-1].searches:
            yield from self._last_resorts()

    def _ever_gentler(
        self, attempt: _Try, first: _Made | None = None, plain: _Made | None = None
    ) -> Iterator[Run]:
        """The attempt's result, its fallbacks, and then the same with ever less of the budget.

        ``first`` is the first result, if that is at hand. ``plain`` is the unthinned one.
        """
        start = self._cleaned
        for cut in (*_CUTS[: -1 if plain else None], None):
            began = time.monotonic()
            run, restart = first or self._through(start, attempt, plain)
            if self._passes[-1].searches:  # The search is over, so one Ctrl-C must lose nothing.
                self._ending.enter_context(first_interrupt_ignored())
            first, seconds = None, time.monotonic() - began
            gentler: Run | None = run
            while gentler is not None:
                yield gentler
                run, gentler = gentler, gentler.gentler()
            if (
                restart is None
                or cut is None
                or is_past(attempt.job.deadline - _REDO_TIME * seconds)
            ):
                return
            if (used := self._used(run)) > 1:  # The searches found nothing within the budget.
                return
            spare = max(min(attempt.aim, used) - attempt.need, 0)
            start, attempt = restart, replace(attempt, aim=attempt.need + cut * spare)

    def _used(self, run: Run) -> float:
        """The share of the budget on the validation split, or infinity with no time to tell."""
        context = Context(self._job.until(self._job.deadline), None, scores=self._scores)
        try:
            return context.score(run.model).share(self._bounded)
        except OutOfTime:
            return math.inf

    def _through(self, run: Run, attempt: _Try, plain: _Made | None = None) -> _Made:
        restart = None
        for at in range(len(run.records), len(self._passes)):
            step, later = self._passes[at], sum(each > at for each in self._lossy)
            if at in attempt.skipped:
                run = apply_stand_in(run, step, 0, attempt.job)
                continue
            untouched = not any(record.changed for record in run.records[1:])
            same = plain and not plain[0].hurried and attempt.job.settings.goal == "speed"
            if plain and same and untouched and not later:
                return replace(plain[0], records=[*run.records, *plain[0].records[at:]]), None
            reserve = _RESERVE * attempt.aim
            kept = max(attempt.need, reserve) + reserve * (later - 1) if later else 0
            budget = max(attempt.aim - kept, _LEAST * attempt.aim) if at in self._budgeted else None
            found = self._found.setdefault(run.model, defaultdict(dict))[at]
            context = Context(
                attempt.job, budget, attempt.keep_kernels, found=found, scores=self._scores
            )
            last = all(each.stage is Stage.LOSSLESS for each in self._passes[at + 1 :])
            before, run = run, apply(run, step, context, last)
            restart = restart or (before if context.used_budget else None)
        return run, restart

    def _last_resorts(self) -> Iterator[tuple[Run, bool]]:
        """Stand-ins in place of the searches. The last has only stated amounts, and no bound."""
        levels = max(len(self._passes[at].stand_ins()) for at in self.adapts)
        for level in range(1, max(levels, 1) + 1):
            if level < levels and is_past(self._job.deadline):
                continue
            run = self._cleaned
            for at, step in enumerate(self._passes[1:], 1):
                if at in self.adapts:
                    run = apply_stand_in(run, step, level, self._job)
                else:
                    run = apply(run, step, Context(self._job, None))
            yield run, level < levels


def _with_note(made: _Made, note: str) -> _Made:
    """The same result, with this in place of the notes of the passes that were left out."""
    run, restart = made
    idle = (replace(x, notes=x.notes if x.changed else [note]) for x in run.records[1:-1])
    return replace(run, records=[run.records[0], *idle, run.records[-1]]), restart


def _may_keep_kernels(passes: list[Pass]) -> bool:
    """Without a grid there are no kernels to give up, and training again would gain nothing."""
    stages = {step.stage for step in passes}
    redoable = Stage.GRID in stages or stages == {Stage.LOSSLESS, Stage.STRUCTURE}
    # A plan has chosen already, and a pass that times its models has tried float kernels itself.
    return redoable and not any(step.plan or step.searches for step in passes)


def _ratio(verdict: Verdict) -> float:
    return verdict.latency[1] / verdict.latency[0]


def _slower(verdict: Verdict) -> bool:
    before, after = verdict.latency
    return timing.is_slower(before, after) and after > before + _NOTICEABLE


def _check_exclusions(job: Job, model: ir.Model) -> None:
    layers = find_layers(model)
    for pattern in job.settings.exclude:
        if not any(matches(pattern, layer) for layer in layers):
            examples = ", ".join(repr(layer.name) for layer in layers[:5])
            raise UsageError(
                f"The exclude pattern {pattern!r} matches no layer. Layers have names such as "
                f"{examples}; use * for any text."
            )
