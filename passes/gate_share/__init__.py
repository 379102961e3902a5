"""``gate-share``: one matrix for all gates of a recurrent layer, ``W_g = a_g S``."""

from functools import partial
from typing import Literal

import numpy as np
import onnx_ir as ir
from pydantic import Field

from onnxshrink.calibration.layerwise import can_fit
from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, content, remove_unused
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Layer, by_weight, read_otherwise, sift
from onnxshrink.layers.recurrent import gates_of, is_recurrent, mixed_readers

from ..gridding import ON_A_GRID
from . import rewrite
from .fit import nearest


class GateShare(Pass):
    """Let the gates of each LSTM and GRU share one input matrix, with a coefficient each.

    It starts from the best such fit: in the error of the gates' outputs with data, else in the
    weights. The file holds only the shared matrix and the coefficients. Ordinary models need
    training afterwards: use gate-share,finetune.
    """

    name = "gate-share"
    stage = Stage.STRUCTURE
    needs_training = True

    matrices: int = Field(1, ge=1, le=3, description="How many shared matrices each gate mixes.")
    per_unit: bool = Field(False, description="Give each hidden unit its own coefficients.")
    recurrent: bool = Field(False, description="Share the recurrent matrices too.")
    form: Literal["auto", "project", "expand"] = Field(
        "auto",
        description="Apply the shared matrix to the input once, ahead of the layer, or expand it "
        "at load. By default, whichever is faster.",
    )

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        weights = by_weight(context.layers(model)[0])
        return {layer.name: cls()._refusal(readers) for readers in weights for layer in readers}

    def run(self, model: ir.Model, context: Context) -> Outcome:
        outcome = Outcome(model.clone())
        layers, excluded = context.layers(outcome.model)
        chosen, refused = sift(layers, self._refusal)
        outcome.untouched = excluded | refused
        if not chosen:
            outcome.notes.append("gate-share found no LSTM or GRU whose gates it could share.")
            return outcome
        job, editor = context.job, Editor(outcome.model)
        calibrator, shapes = context.calibrator(outcome.model, model), context.shapes(model)
        for readers in job.track(chosen, "Sharing gates"):
            lead = gates_of(readers[0])
            fits = can_fit(lead, outcome.model)
            moments = calibrator.moments(lead) if calibrator and fits else None
            fit = partial(nearest, matrices=self.matrices, per_unit=self.per_unit)
            if moments is None:
                sharing = fit(lead.matrix(), np.ones(lead.gates), covariance=None)
            else:
                sharing = fit(moments.refit(), lead.slopes, covariance=moments.damped())
                lead.set_bias(editor, moments.bias(sharing.matrix()))
            project = rewrite.can_project(outcome.model, lead) and self.form != "expand"
            if project and self.form == "auto":
                faster = rewrite.projecting_pays(lead, self.matrices, shapes)
                project = faster and not context.keep_kernels
            rewrite.share(editor, readers, sharing, project)
            done = (
                f"{lead.gates} gates on {self.matrices} shared, fit error {sharing.error:.0%}, "
                f"{'input projected once' if project else 'expanded at load'}"
            )
            outcome.changed |= dict.fromkeys((layer.name for layer in readers), done)
        remove_unused(outcome.model)
        return outcome

    def _refusal(self, readers: list[Layer]) -> str | None:
        """Why the weight that these layers read stays as it is."""
        if not any(map(is_recurrent, readers)):
            return "no recurrent layer"
        if mixed_readers(readers) or read_otherwise(readers):
            return "weight also read in another way"
        lead = gates_of(readers[0])
        if lead.gates == 1:
            return "it has only one gate"
        if lead.on_state and not self.recurrent:
            return "a recurrent matrix: shared only with recurrent=true"
        if fake_quant.grid_of(lead.weight):
            return ON_A_GRID
        coefficients = lead.gates * (lead.units if self.per_unit else 1)
        kept = self.matrices * (lead.units * lead.width + coefficients)
        if lead.directions * kept >= lead.layout.size:
            return "no smaller when shared"
        return None if np.isfinite(content(lead.weight)).all() else "weight not finite"
