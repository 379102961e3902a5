"""``inq``: incremental network quantization to powers of two (Zhou et al. 2017)."""

import itertools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from pydantic import Field, field_validator

from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.core.settings import Duration, Settings
from onnxshrink.graph.edit import Editor, is_op, other_input, sole_reader
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, find_layers, layers_by_name
from onnxshrink.lowering import packing
from onnxshrink.solve.rounding import covariance_with_prior
from onnxshrink.train.config import are_few
from onnxshrink.utils import numerals
from onnxshrink.utils.torchrun import rank

from .. import gridding
from ..finetune import Finetune, can_train
from .export import check_export, export
from .steps import Progress, Range

PRESETS = {
    "resnet": "0.5/0.75/0.875/1",
    "vgg": "0.5/0.75/0.875/1",
    "alexnet": "0.3/0.6/0.8/1",
    "googlenet": "0.2/0.4/0.6/0.8/1",
}
_EFFORT = 0.5  # All steps together train this share of a finetune: least squares does the rest.
_BY_BITS = {
    5: PRESETS["resnet"],
    4: "0.3/0.5/0.8/0.9/0.95/1",
    3: "0.2/0.4/0.6/0.7/0.8/0.9/0.95/1",
    2: "0.2/0.4/0.6/0.7/0.8/0.85/0.9/0.95/0.975/1",
}


class Inq(Pass):
    """Make every weight zero or a power of two, a share at a time.

    Each step snaps large free weights to their levels and freezes them. The others then make
    up for that: by least squares on the samples and, if torch is installed, by training. Without
    data it only snaps. The file holds packed codes, which onnxruntime decodes at load.
    """

    name = "inq"
    stage = Stage.GRID

    bits: int = Field(5, ge=2, le=5, description="For 2^(bits-1) + 1 levels.")
    schedule: str | None = Field(
        None,
        description="The shares that are frozen after each step, as in 0.5/0.75/1; or resnet, "
        "vgg, alexnet or googlenet. By default resnet's, and longer ones for fewer bits.",
    )
    range: Range = Field(
        "auto", description="Exponents per layer, or per channel. By default where that pays."
    )
    partition: Literal["magnitude", "random"] = Field(
        "magnitude", description="Which weights are frozen first."
    )
    train: bool | None = Field(
        None, description="Train between the steps. By default with torch and many samples."
    )
    epochs: float | None = Field(None, ge=0, description="Of training, after each step.")
    weight_decay: float = Field(0.01, ge=0, description="AdamW's decay of the free weights.")
    time: Duration | None = Field(None, description="For all training, such as 90s.")
    export: Path | None = Field(None, description="Write signs and exponents to this .npz file.")

    @field_validator("schedule", mode="before")
    @classmethod
    def _rising(cls, value: Any) -> Any:
        if value is not None:
            value = "/".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            _shares(value)
        return value

    def uses_validation(self) -> bool:
        return self.train is not False

    def check_setup(self, settings: Settings) -> None:
        if self.train:
            Finetune().check_setup(settings)
        if self.export is not None:
            check_export(self.export)

    def check_model(self, model: ir.Model, context: Context) -> None:
        if self.train:
            Finetune().check_model(model, context)

    def run(self, model: ir.Model, context: Context) -> Outcome:
        packs = gridding.require_opset(model, context, packing.OPSET)
        _shortcuts_first(model)
        weights, untouched = gridding.float_weights(model, context)
        outcome = Outcome(model, untouched=untouched, notes=[] if packs else [gridding.NOT_PACKED])
        names = [gridding.lead_of(readers).name for readers in weights]
        shares, states = _shares(self.schedule or _BY_BITS[self.bits]), dict[str, Progress]()
        trains = bool(names) and (can_train(model, context) if self.train is None else self.train)
        if trains:
            # On few samples least squares does better than training, which then comes last.
            size = sum(readers[0].layout.size for readers in weights)
            few = self.train is None and are_few(context.job.calibration, size)
            rounds = [shares] if few else [[share] for share in shares]
            self._with_training(outcome, names, rounds, states, context)
        elif names:
            self._advance(model, model.clone(), names, shares, states, context)
        layers = _named(outcome.model, names)
        for layer, readers in zip(layers, weights, strict=True):
            fake_quant.attach_grid(layer, grid := states[layer.name].grid)
            extent = "channel" if grid.scale.size > 1 else "layer"
            what = f"{len(grid.levels)} levels, with a range per {extent}"
            outcome.changed |= dict.fromkeys((reader.name for reader in readers), what)
        if context.job.calibration is None:
            outcome.notes.append("Without data, inq could only snap all weights at once.")
        if self.export is not None and rank() == 0:
            export((layer.weight for layer in layers), self.export)
        return outcome

    def _with_training(
        self,
        outcome: Outcome,
        names: list[str],
        rounds: list[list[float]],
        states: dict[str, Progress],
        context: Context,
    ) -> None:
        end = min(context.job.deadline, time.monotonic() + (self.time or np.inf))
        for done, shares in enumerate(rounds):
            # Training has moved the layers on purpose, so each is now fitted to itself.
            self._advance(outcome.model, outcome.model.clone(), names, shares, states, context)
            if (left := end - time.monotonic()) > 0:
                seconds = left / (len(rounds) - done + 1)
                step = Finetune(epochs=self.epochs, weight_decay=self.weight_decay, time=seconds)
                outcome.absorb(step.train(outcome.model, context, _EFFORT / len(rounds)))
        if left <= 0:
            outcome.notes.append("The time limit cut training short.")

    def _advance(
        self,
        model: ir.Model,
        reference: ir.Model,
        names: list[str],
        shares: Sequence[float],
        states: dict[str, Progress],
        context: Context,
    ) -> None:
        """Take each layer through these steps, with least squares in between."""
        job, calibrator, editor = context.job, context.calibrator(model, reference), Editor(model)
        rng = np.random.default_rng(job.settings.seed) if self.partition == "random" else None
        for layer in job.track(_named(model, names), "Snapping weights"):
            moments, matrix = gridding.observe(calibrator, layer, model), layer.matrix()
            fit = None if moments is None else (moments.refit(), covariance_with_prior(moments))
            if layer.name not in states:
                matrix = matrix if fit is None else fit[0]
                states[layer.name] = Progress.start(matrix, self.bits, self.range)
            for share in shares:
                matrix = states[layer.name].advance(matrix, share, rng, fit)
            gridding.set_weight(editor, layer, matrix, moments)
            fake_quant.FROZEN.set(layer.weight, layer.layout.to_tensor(states[layer.name].frozen))


def _shortcuts_first(model: ir.Model) -> None:
    """Where two layers are added, put the one with more inputs last, to make up for the other."""
    layers = {layer.output: layer for layer in find_layers(model)}
    for output, layer in layers.items():
        add = sole_reader(output)
        if add is None or not is_op(add, "Add"):
            continue
        other = layers.get(other_input(add, output))
        if other and layer.kind is not Kind.OTHER and other.layout.fan_in < layer.layout.fan_in:
            add.prepend([node for node in (layer.node, layer.bias_node) if node is not None])


def _named(model: ir.Model, names: list[str]) -> list[Layer]:
    layers = layers_by_name(model)
    return [layers[name] for name in names]


def _shares(schedule: str) -> list[float]:
    try:
        shares = list(map(numerals.decimal, PRESETS.get(schedule.lower(), schedule).split("/")))
    except ValueError:
        shares = []
    if shares[-1:] != [1] or not all(a < b for a, b in itertools.pairwise([0, *shares])):
        raise ValueError(
            f"Give rising shares that end in 1, such as 0.5/0.75/1, or one of {', '.join(PRESETS)}"
        )
    return shares
