"""``circulant``: layers of blocks that are each one vector, ``Wx = IFFT(FFT(c) · FFT(x))``."""

from typing import Annotated, Any, Literal

import onnx_ir as ir
from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator

from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import remove_unused
from onnxshrink.layers.layer import find_layers, layers_by_name
from onnxshrink.utils.errors import ModelError

from ..gridding import require_opset
from .autotune import Autotuner
from .blocks import Blocking, choose_blocks
from .rewrite import Rewriter
from .weight import OPSETS, CirculantWeight, Form, find_targets


class Circulant(Pass):
    """Make layers block-circulant: each square block is one vector and its rotations.

    Takes Gemm, MatMul, pointwise Conv and the matrices of LSTM, GRU and RNN, in any shape. A layer
    that is already circulant is converted exactly. Any other starts as the nearest such matrix and
    needs training: put finetune after this pass.
    """

    name = "circulant"
    stage = Stage.STRUCTURE
    needs_training = True

    block: Annotated[int, Field(ge=2)] | Literal["full"] | None = Field(
        None, description="The side of a block, or full for one per matrix. By default 16."
    )
    form: Literal["auto", "matmul", "dft", "dense"] = Field(
        "auto",
        description="The DFT as MatMul or as an operator, or expand at load; auto times them.",
    )

    @field_validator("block", mode="wrap")
    @classmethod
    def _name_both_kinds(cls, value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError("Give a whole number of at least 2, or full") from None

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        """For each layer, why the pass cannot take it, or None."""
        layers = find_layers(model)
        return dict.fromkeys(layer.name for layer in layers) | find_targets(layers)[1]

    def run(self, model: ir.Model, context: Context) -> Outcome:
        layers, untouched = context.layers(model)
        targets, refused = find_targets(layers)
        stated = self.block is not None or self.form != "auto"
        plans, left = choose_blocks(model, targets, self.block, stated, context.budget is not None)
        outcome = Outcome(model, untouched=untouched | refused | left)
        if plans:
            self._build(outcome, plans, self._forms(model, plans, context), context)
        return outcome

    def _forms(self, model: ir.Model, plans: list[Blocking], context: Context) -> dict[str, Form]:
        """Each layer's form. The model is raised to the opset that they need."""
        shapes = context.shapes(model)
        autotuner, forms = Autotuner(model, shapes, context.job.settings.threads), {}
        for plan in context.job.track(plans, "Choosing forms"):
            for layer in plan.target.readers:
                if plan.target.only_dense(layer) or (self.form == "auto" and context.keep_kernels):
                    forms[layer.name] = Form.DENSE
                elif self.form == "auto":
                    forms[layer.name] = autotuner.fastest(layer, plan.block)
                else:
                    forms[layer.name] = Form(self.form)
        needed = max(OPSETS[form] for form in forms.values())
        if require_opset(model, context, needed):
            return forms
        if self.form == "auto" and require_opset(model, context, OPSETS[Form.DENSE]):
            return dict.fromkeys(forms, Form.DENSE)
        raise ModelError(
            f"{self.spec()} needs opset {needed}, to which this model cannot be converted. Export "
            "it at that opset or later."
        )

    def _build(
        self, outcome: Outcome, plans: list[Blocking], forms: dict[str, Form], context: Context
    ) -> None:
        model, job = outcome.model, context.job
        fitted = any(plan.exact is None for plan in plans)
        calibrator = context.calibrator(model, model.clone()) if fitted else None
        # Raising the opset makes a new graph, so layers are looked up again.
        layers, rewriter = layers_by_name(model), Rewriter(model)
        for plan in job.track(plans, "Making layers circulant"):
            target = CirculantWeight([layers[layer.name] for layer in plan.target.readers])
            exact = ", exact" if plan.exact else ""
            for layer in target.readers:
                line = f"blocks of {plan.block}{exact}: {forms[layer.name]}"
                why = self.form != "dense" and target.only_dense(layer)
                outcome.changed[layer.name] = f"{line} ({why})" if why else line
            found = plan.exact or target.fit(rewriter.editor, plan.block, calibrator)
            rewriter.rewrite(target, found, forms)
        remove_unused(model)
