"""Taking a pipeline's result to the test split, and going gentler for as long as it is refused.

The candidates come in an order that the test split has no say in: a pass's own fallbacks, the
searches redone with less of the budget, stand-ins that fit nothing, and last no search at all.
Each look takes its share of the risk, so that all of them together keep to it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import onnx_ir as ir

from onnxshrink.context import Context, matches
from onnxshrink.contract import Pass, Stage
from onnxshrink.errors import UsageError
from onnxshrink.evaluation.bounds import risk_of_look
from onnxshrink.evaluation.evidence import Assessment
from onnxshrink.graph.layers import find_layers
from onnxshrink.interrupts import first_interrupt_ignored
from onnxshrink.job import Job
from onnxshrink.manager import Run, apply, apply_stand_in
from onnxshrink.progress import OutOfTime, is_past
from onnxshrink.ranks import agreed
from onnxshrink.runtime.timing import latencies

#: The share of the budget that searches aim at: the best of many looks better than it is.
_AIM = 0.9
_CUTS = (0.55, 0.3, 0.1)  # Each redo aims at this share of what the last result used.
_RESERVE = 0.1  # The least share of the aim that is kept for each later lossy pass.
_LEAST = 0.05  # The share of the aim that a pass gets however much the later ones need.
#: A result is slower than the original beyond doubt past this ratio and this many seconds.
_SLOWER, _SLOWER_BY = 1.1, 20e-6


@dataclass(frozen=True)
class Verdict:
    run: Run
    assessment: Assessment
    bounded: bool  #: Whether it goes by the upper bounds, as after a search, or by the estimates.
    looks: int  #: At the test split, this one included.
    latency: tuple[float, float] = (0.0, 0.0)  #: Seconds, of the original and of the result.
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
    if not job.gated and not job.search_seconds and not any(step.steers() for step in passes):
        job = job.fitting_on_all()
    job, source = job.with_states(), student or job.original
    cleaned = apply(Run(source, source, 0), passes[0], Context(job, None))
    _check_exclusions(job, cleaned.model)
    for step in passes[1:]:
        step.check_model(cleaned.model, Context(job, None))
    trial = _Trial(job, cleaned, passes, ending)
    candidates = trial.candidates(keep_kernels=False)
    verdict = trial.timed(trial.first_within_budget(candidates))
    if passes[-1].searches:
        while _slower(verdict) and verdict.passed and (rest := _nonempty(candidates)):
            verdict = trial.timed(trial.first_within_budget(rest))
    elif _slower(verdict) and _may_keep_kernels(passes) and not is_past(job.deadline):
        plain = trial.timed(trial.first_within_budget(trial.candidates(keep_kernels=True)))
        if _SLOWER * _ratio(plain) < _ratio(verdict):
            note = (
                f"The first result was {_ratio(verdict):.2f}x as slow as the original here, so "
                "layers keep their float kernels unless an option says otherwise."
            )
            verdict = replace(plain, notes=(note, *plain.notes))
    notes = list(verdict.notes)
    if _slower(verdict) and not verdict.run.as_given:
        notes.append("The result is slower than the original on this machine.")
    if trial.adapts and not is_past(job.deadline) and (unseen := job.unseen()):
        notes.append(
            f"The samples hardly show {unseen}, so searches removed nothing by them and kept 8 "
            "bits. Add samples of those to go further, or state an amount."
        )
    return replace(verdict, notes=tuple(notes))


class _Trial:
    """Makes the candidates of one pipeline, and counts the looks at the test split."""

    def __init__(self, job: Job, cleaned: Run, passes: list[Pass], ending: ExitStack) -> None:
        self._job, self._cleaned, self._passes, self._ending = job, cleaned, passes, ending
        self._looks = 0
        self._found: WeakKeyDictionary[ir.Model, defaultdict[int, dict[str, Any]]]
        self._found = WeakKeyDictionary()
        recovery = [at for at, step in enumerate(passes) if step.stage is Stage.RECOVERY]
        #: The places of the passes that get a budget. Ahead of training, none does.
        self._budgeted = range(max(recovery, default=0) + 1, len(passes) if job.gated else 0)
        self._lossy = [
            at for at, x in enumerate(passes) if x.stage in (Stage.STRUCTURE, Stage.GRID)
        ]
        #: Those that let the budget decide how far they go. A target is a stated amount.
        self.adapts = [at for at in self._budgeted if passes[at].adapts()]
        # A search that builds on a stated amount is judged as that amount is.
        leads = bool(self.adapts) and self.adapts[0] == self._lossy[0] and not recovery
        self._bounded = leads and not job.settings.targeted

    def first_within_budget(self, candidates: Iterator[tuple[Run, bool]]) -> Verdict:
        """Or else the last. Each candidate says whether it is held to the upper bounds."""
        job, notes = self._job, list[str]()
        for run, bounded in candidates:
            risk, self._looks = risk_of_look(self._looks), self._looks + 1
            assessment = job.judge.measure(run.lowered, "Judging the result", risk)
            verdict = Verdict(run, assessment, bounded, self._looks, notes=tuple(notes))
            if verdict.passed or not job.gated:
                break
            worst = assessment.worst(bounded)
            notes.append(
                f"A bolder result was refused on the held-out samples: {worst.describe(bounded)}."
            )
        return verdict

    def timed(self, verdict: Verdict) -> Verdict:
        """A result that seems slower than the original is timed again, for longer."""
        job, models = self._job, [self._job.original, verdict.run.lowered]
        for seconds in (0.4, 1.5):
            before, after = agreed(
                partial(latencies, models, job.feed, job.settings.threads, seconds)
            )
            if not _slower(verdict := replace(verdict, latency=(before, after))):
                break
        return verdict

    def candidates(self, keep_kernels: bool) -> Iterator[tuple[Run, bool]]:
        job, start, aim = self._job, self._cleaned, _AIM
        needs = self._needs()
        for cut in (*_CUTS, None):
            run, restart = self._through(start, aim, needs, keep_kernels)
            if self._passes[-1].searches:  # Once and for all: Ctrl-C only ends that.
                self._ending.enter_context(first_interrupt_ignored())
            gentler: Run | None = run
            while gentler is not None:
                yield gentler, self._bounded
                run, gentler = gentler, gentler.gentler()
            if restart is None or cut is None or is_past(job.deadline):
                break
            used = Context(job, None).score(run.model).share(self._bounded)
            if used > 1:  # The searches saw this coming, and could do no better.
                break
            # One redo leaves the later passes what they need, and takes the rest from the first.
            start, used, need = restart, min(aim, used), sum(needs.values()) / (1 - _LEAST)
            aim = max(cut * used, need) if need < 0.9 * used else cut * used
        if self._bounded and not self._passes[-1].searches:
            yield from self._last_resorts()

    def _needs(self) -> dict[int, float]:
        """The shares of the budget that later passes need, where an earlier one could take it."""
        job, needs = self._job, {}
        for at in self.adapts[1:] if job.fit is not None else ():
            with suppress(OutOfTime):
                context = Context(job.until(job.deadline - 0.8 * job.settings.time_limit), _AIM)
                needs[at] = self._passes[at].need(self._cleaned.model, context)
        return needs

    def _through(
        self, run: Run, aim: float, needs: dict[int, float], keep_kernels: bool
    ) -> tuple[Run, Run | None]:
        """The state after the remaining passes, and that before the first that used the budget."""
        restart = None
        for at in range(len(run.records), len(self._passes)):
            later = [each for each in self._lossy if each > at]
            kept = sum(max(needs.get(each, 0), _RESERVE * aim) for each in later)
            budget = max(aim - kept, _LEAST * aim) if at in self._budgeted else None
            found = self._found.setdefault(run.model, defaultdict(dict))[at]
            context = Context(self._job, budget, keep_kernels, found=found)
            last = not any(x.stage is not Stage.LOSSLESS for x in self._passes[at + 1 :])
            before, run = run, apply(run, self._passes[at], context, last)
            restart = restart or (before if context.steered else None)
        return run, restart

    def _last_resorts(self) -> Iterator[tuple[Run, bool]]:
        """With no search left in it, the last is judged as the stated amounts in it are."""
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


def _nonempty(candidates: Iterator[tuple[Run, bool]]) -> Iterator[tuple[Run, bool]] | None:
    first = next(candidates, None)
    return first and itertools.chain([first], candidates)


def _may_keep_kernels(passes: list[Pass]) -> bool:
    """Without a grid there are no kernels to give up, and training again would gain nothing."""
    stages = {step.stage for step in passes}
    redoable = Stage.GRID in stages or stages == {Stage.LOSSLESS, Stage.STRUCTURE}
    return redoable and not any(step.plan for step in passes)  # A plan has chosen already.


def _ratio(verdict: Verdict) -> float:
    return verdict.latency[1] / verdict.latency[0]


def _slower(verdict: Verdict) -> bool:
    before, after = verdict.latency
    return after > max(_SLOWER * before, before + _SLOWER_BY)


def _check_exclusions(job: Job, model: ir.Model) -> None:
    layers = find_layers(model)
    for pattern in job.settings.exclude:
        if not any(matches(pattern, layer) for layer in layers):
            examples = ", ".join(repr(layer.name) for layer in layers[:5])
            raise UsageError(
                f"The exclude pattern {pattern!r} matches no layer. Layers have names such as "
                f"{examples}; use * for any text."
            )
