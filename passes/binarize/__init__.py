"""``binarize``: weights, and if asked activations, of one bit."""

from typing import Literal, Self

import onnx_ir as ir
from pydantic import Field, model_validator

from onnxshrink.calibration.activation_stats import collect_stats
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, name_of, remove_unused
from onnxshrink.layers import fake_quant
from onnxshrink.layers.fake_quant import Kernel
from onnxshrink.layers.layer import Kind, Layer, find_layers
from onnxshrink.lowering import packing, xnor
from onnxshrink.lowering.lower import lower
from onnxshrink.runtime import timing
from onnxshrink.solve.levels import sign_grid
from onnxshrink.solve.ranges import ActivationStats, fit_range
from onnxshrink.solve.rounding import round_with_feedback
from onnxshrink.solve.scales import Format, fit_int_grid
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.torchrun import agreed

from .. import gridding
from . import activations

_SMALL_END = 0.02  # A first or last layer with less than this share of all weights keeps 8 bits.
_HEADROOM = 1.5  # A binary Conv's output range is widened by this, as training will move it.


class Binarize(Pass):
    """Make every weight -1 or 1 times a scale, eight to a byte. Follow it with finetune.

    With activations=true, layers read one bit per input too, and run on integer kernels. The
    model's own inputs are never binarized.
    """

    name = "binarize"
    stage = Stage.GRID
    needs_training = True

    scale: Literal["channel", "none"] = Field(
        "channel", description="A scale for each output channel, or plain signs."
    )
    activations: bool = Field(False, description="Binarize the layers' inputs too. Needs data.")
    kernel: Literal["auto", "integer", "xnor"] = Field(
        "auto", description="For binary inputs: integer products, XOR and bit count, or the faster."
    )
    ends: bool = Field(
        False, description="Also take a first or last layer that holds under 2% of the weights."
    )

    @model_validator(mode="after")
    def _kernel_needs_bits(self) -> Self:
        if self.kernel != "auto" and not self.activations:
            raise ValueError("kernel applies to binary inputs. Add activations=true.")
        return self

    def check_model(self, model: ir.Model, context: Context) -> None:
        if self.activations and context.job.calibration is None:
            raise UsageError("binarize:activations=true needs samples. Give --data.")

    def run(self, model: ir.Model, context: Context) -> Outcome:
        timed = self.activations and self.kernel != "integer"
        can_xor = timed and gridding.require_opset(model, context, xnor.OPSET)
        packs = gridding.require_opset(model, context, packing.OPSET)
        if (self.activations and not packs) or (self.kernel == "xnor" and not can_xor):
            raise UsageError(
                f"binarize needs opset {xnor.OPSET} for this, to which the model cannot be "
                "converted. Export it at that opset or later, or leave out activations=true."
            )
        weights, untouched = gridding.float_weights(model, context)
        outcome = Outcome(model, untouched=untouched, notes=[] if packs else [gridding.NOT_PACKED])
        leads = [gridding.lead_of(readers) for readers in weights]
        spared = self._small_ends(model)
        refusals = {x.name: activations.refusal(x, model) for x in leads if self.activations}
        binary = [x for x in leads if refusals.get(x.name, "") is None and x.name not in spared]
        self._round(model, context, leads, spared, binary)
        how = self._choose_kernel(model, context, binary, can_xor, outcome.notes)
        for lead, readers in zip(leads, weights, strict=True):
            why = refusals.get(lead.name)
            what = f"signs, with float inputs: {why}" if why else "signs"
            what = f"signs and binary inputs, {how[lead.name]}" if lead.name in how else what
            what = "8 bits: a small first or last layer" if lead.name in spared else what
            outcome.changed |= dict.fromkeys((layer.name for layer in readers), what)
        return outcome

    def _small_ends(self, model: ir.Model) -> set[str]:
        layers = find_layers(model)
        total = sum({layer.weight: layer.layout.size for layer in layers}.values())
        ends = [] if self.ends else layers[:1] + layers[-1:]
        return {layer.name for layer in ends if layer.layout.size < _SMALL_END * total}

    def _round(
        self,
        model: ir.Model,
        context: Context,
        leads: list[Layer],
        spared: set[str],
        binary: list[Layer],
    ) -> None:
        job, samples, editor = context.job, context.calibration_samples(), Editor(model)
        calibrator = context.calibrator(model, model.clone())
        activation_stats: dict[str, ActivationStats] = {}
        if samples and binary:
            axes = {v: x.channel_axis for x in binary for v in (x.input, x.output)}
            activation_stats = collect_stats(model, axes, samples, job.settings.seed, job.track)
        for layer, ends in [(x, (name_of(x.input), name_of(x.output))) for x in binary]:
            activations.binarize_input(editor, layer, activation_stats[ends[0]])
            fake_quant.set_kernel(layer, Kernel.INTEGER)
            if layer.kind is Kind.CONV:  # The integer Conv needs a quantized output.
                found = fit_range(activation_stats[ends[1]], "minmax", symmetric=True)
                output = layer.output
                codes, restored = activations.on_grid(editor, output, _HEADROOM * found.scale, 128)
                editor.replace(output, restored, keep=[codes.producer()])
        remove_unused(model)
        for layer in job.track(leads, "Binarizing weights"):
            moments = gridding.observe(calibrator, layer, model)
            matrix = layer.matrix() if moments is None else moments.refit()
            if layer.name in spared:
                grid = fit_int_grid(matrix, Format(paired=True))
            else:
                grid = sign_grid(matrix, self.scale == "channel")
            if moments is None or grid.pinned:
                rounded = grid.nearest(matrix)
            else:
                rounded = round_with_feedback(matrix, moments.damped(), grid.snapper())
            gridding.set_weight(editor, layer, rounded, moments)
            fake_quant.attach_grid(layer, grid)
            fake_quant.round_bias(editor, layer)

    def _choose_kernel(
        self,
        model: ir.Model,
        context: Context,
        binary: list[Layer],
        can_xor: bool,
        notes: list[str],
    ) -> dict[str, Kernel]:
        """Set and return the kernel of each binary layer. Only dense layers have the XOR form."""
        job, dense = context.job, [layer for layer in binary if layer.kind is Kind.DENSE]

        def lowered(kernel: Kernel) -> ir.Model:
            for layer in dense:
                fake_quant.set_kernel(layer, kernel)
            return lower(model, job.backend)

        kernel = Kernel.XNOR if self.kernel == "xnor" else Kernel.INTEGER
        if dense and can_xor and self.kernel == "auto":
            both = [lowered(Kernel.INTEGER), lowered(Kernel.XNOR)]
            integer, xor = agreed(lambda: timing.latencies(both, job.timed(), job.settings.threads))
            kernel = Kernel.XNOR if xor < integer else Kernel.INTEGER
            notes.append(f"XOR and bit count took {xor / integer:.2f}x the integer kernels' time.")
        lowered(kernel)
        return {layer.name: fake_quant.kernel_of(layer) or Kernel.INTEGER for layer in binary}
