"""The training loop: AdamW with a warm-up and a cosine decay, keeping the best held-out state."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import nn

from onnxshrink.train import distributed
from onnxshrink.train.batches import BatchSampler, DistillationBatches
from onnxshrink.train.checkpoint import TASK_VERSION, Checkpoint
from onnxshrink.train.objective import Objective
from onnxshrink.train.plan import Plan
from onnxshrink.utils.interrupts import deferred_interrupts
from onnxshrink.utils.progress import Track
from onnxshrink.utils.torchrun import rank, rank_count

_TICKS = 100  # Progress is counted in this many equal parts of a run.
#: The ticks after which the held-out loss is taken. It falls most at the end.
_CHECKS = (15, 40, 65, 85, 100)
_WARM_UP, _MOST_WARM_UP = 0.1, 30  # Warm-up takes this share of the steps, and at most this many.
#: The clock has no say in this first share of the time, so that a slow start changes nothing.
_GRACE = 0.3
_DIVERGED = 3.0  # A held-out loss of this many times the first one has diverged.
BACK_OFF, MOST_BACK_OFFS = 0.2, 4
_SAVE_SECONDS = 300
_ALIKE = 1.2  # Saved weights with over this many times the first loss are from another run.
_ROUGH = 0.03  # A student this far off does not notice the noise of bfloat16.


@dataclass
class History:
    """Where a run stands."""

    first_loss: float  #: This loss and the best one are on the validation samples.
    best_loss: float
    best_step: int = 0
    step: int = 0
    tick: int = 0
    clock: float = 0.0  #: The share of the time that is used.
    hurried: bool = False  #: Whether the clock has driven the schedule.
    adopted: bool = False  #: Whether it goes on from a checkpoint with another digest.
    back_offs: int = 0
    last_back_off: int = 0  #: The step at which the rate was last cut.
    curve: list[tuple[int, float]] = field(default_factory=list)  #: Steps, and held-out loss.


class Trainer:
    """Runs the steps. Under torchrun, every decision rests on numbers that all processes share."""

    def __init__(
        self,
        objective: Objective,
        plan: Plan,
        sampler: BatchSampler,
        held_out: DistillationBatches,
        rates: dict[nn.Parameter, float],
        weight_decay: float,
    ) -> None:
        self._objective, self._plan = objective, plan
        self._sampler, self._held_out = sampler, held_out
        self._parallel = distributed.parallel(objective)
        self._parameters, self._rates = list(rates), list(rates.values())
        groups = [
            {"params": [p], "weight_decay": weight_decay if p.ndim > 1 else 0.0} for p in rates
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)
        device = self._parameters[0].device
        self._device = device.type
        # Half precision would blur the very rounding that a quantized student must learn.
        self._half = None if objective.student.quantized else distributed.half_type(device)
        self._scaler = torch.GradScaler(self._device, enabled=self._half is torch.float16)
        self._rough = plan.heavy and objective.error > _ROUGH and not objective.student.quantized
        loss = self._held_out_loss()
        self._best, self._history = self._snapshot(), History(loss, loss, curve=[(0, loss)])

    def run(self, seconds: float, checkpoint: Checkpoint | None, track: Track) -> History:
        """Train, and leave the student in its best state."""
        if checkpoint is not None and (state := checkpoint.load(self._confirms)) is not None:
            first_loss = self._history.first_loss
            self._resume(state)
            if checkpoint.version < TASK_VERSION:  # Older losses may be on another scale.
                self._restore(self._best)
                self._history.first_loss = first_loss
                self._history.best_loss = self._held_out_loss()
                self._restore(state["parameters"])
            self._history.adopted |= checkpoint.adopted
        history, saved = self._history, time.monotonic()
        start = saved - history.clock * seconds
        with deferred_interrupts(enabled=checkpoint is not None) as interrupts:
            for tick in track(range(history.tick + 1, _TICKS + 1), "Training"):
                while self._progress() < tick / _TICKS and history.back_offs <= MOST_BACK_OFFS:
                    self._step()
                    clock = (time.monotonic() - start) / seconds
                    history.clock, stop = distributed.totals(clock / rank_count(), len(interrupts))
                    if checkpoint and (stop or time.monotonic() > saved + _SAVE_SECONDS):
                        checkpoint.save(self._state())
                        saved = time.monotonic()
                    if stop:
                        distributed.totals(0)  # Wait for rank 0, which torchrun would kill.
                        raise KeyboardInterrupt
                self._end_tick(tick, checkpoint)
        self._restore(self._best)
        return history

    def _progress(self) -> float:
        """The share that is done: by the steps or, if they would overrun, by the clock."""
        history = self._history
        by_steps = history.step / self._plan.steps
        by_clock = (history.clock - _GRACE) / (1 - _GRACE)
        history.hurried |= by_steps < min(by_clock, 1)
        return max(by_steps, by_clock)

    def _step(self) -> None:
        history, plan, progress = self._history, self._plan, self._progress()
        warm_up = min(_WARM_UP * plan.steps, _MOST_WARM_UP)
        factor = min((history.step - history.last_back_off + 1) / warm_up, 1)
        factor *= BACK_OFF**history.back_offs * (1 + math.cos(math.pi * progress)) / 2
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = factor * rate
        first = (history.step * rank_count() + rank()) * plan.parts
        for number in range(first, first + plan.parts):
            batch = self._sampler[number]
            with distributed.rough_products(self._rough):
                with torch.autocast(self._device, self._half, enabled=self._half is not None):
                    loss = self._parallel(batch, progress < plan.blocks) / plan.parts
                self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._optimizer)
        finite = bool(nn.utils.clip_grad_norm_(self._parameters, 1.0).isfinite())
        history.step += 1
        # The scaler overflows on purpose now and then, and skips that step itself.
        if finite or self._scaler.get_scale() > 1:
            self._scaler.step(self._optimizer)
        else:
            self._back_off()
        self._scaler.update()
        self._optimizer.zero_grad()

    def _end_tick(self, tick: int, checkpoint: Checkpoint | None) -> None:
        history = self._history
        history.tick = tick
        if tick in _CHECKS:
            if history.step not in (history.best_step, history.last_back_off):
                self._check()
            if checkpoint is not None:
                checkpoint.save(self._state())

    def _check(self) -> None:
        history, loss = self._history, self._held_out_loss()
        if math.isfinite(loss):
            history.curve.append((history.step, loss))
        if loss < history.best_loss:
            self._best, history.best_loss, history.best_step = self._snapshot(), loss, history.step
        elif not loss <= _DIVERGED * history.first_loss:
            self._back_off()

    def _back_off(self) -> None:
        self._restore(self._best)
        self._optimizer.state.clear()
        self._history.back_offs += 1
        self._history.last_back_off = self._history.step

    def _held_out_loss(self) -> float:
        own = range(rank(), len(self._held_out), rank_count())
        (total,) = distributed.totals(self._objective.output_loss(map(self._held_out.plain, own)))
        return total / len(self._held_out)

    def _snapshot(self) -> list[torch.Tensor]:
        return [parameter.detach().to("cpu", copy=True) for parameter in self._parameters]

    @torch.no_grad()
    def _restore(self, tensors: list[torch.Tensor]) -> None:
        for parameter, tensor in zip(self._parameters, tensors, strict=True):
            parameter.copy_(tensor.reshape_as(parameter))

    def _state(self) -> dict[str, Any]:
        return {
            "history": asdict(self._history),
            "parameters": [parameter.detach() for parameter in self._parameters],
            "best": self._best,
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def _confirms(self, state: dict[str, Any]) -> bool:
        """Whether a saved state is on this schedule, and its best weights suit this run."""
        history, steps = History(**state["history"]), self._plan.steps
        least, most = (math.ceil(steps * (history.tick + x) / _TICKS) for x in (0, 1))
        cut_short = history.hurried or history.back_offs > MOST_BACK_OFFS
        if not (0 if cut_short else least - 1) <= history.step <= min(most + 1, steps):
            return False
        # Some checkpoints of version 1 hold the scales of grids with another axis of size one.
        stored, own = ([t.squeeze().shape for t in x] for x in (state["best"], self._parameters))
        if stored != own:
            return False
        self._restore(state["best"])
        return self._held_out_loss() <= _ALIKE * self._history.first_loss

    def _resume(self, state: dict[str, Any]) -> None:
        self._history, self._best = History(**state["history"]), state["best"]
        self._restore(state["parameters"])
        self._optimizer.load_state_dict(state["optimizer"])
        for parameter, moments in self._optimizer.state.items():
            moments |= {k: moments[k].reshape_as(parameter) for k in ("exp_avg", "exp_avg_sq")}
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
