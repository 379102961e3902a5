"""``clean``: make the graph canonical, so that no later pass meets an exporter's habits."""

from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from onnxshrink.contract import Outcome, Pass, Stage
from onnxshrink.core.context import Context, remember_names
from onnxshrink.io.defaults import OVERRIDABLE_IR
from onnxshrink.runtime.equivalence import Reference
from onnxshrink.runtime.session import RunError

from . import attention, einsum, fused
from .affine import fold_affine
from .dead_channels import drop_dead_channels
from .expand import Expander
from .gemm import normalise_gemms
from .loops import hoist_invariants
from .pooling import normalise_pools
from .positions import narrow_positions
from .reshapes import simplify_reshapes
from .structure import fix_weights, flatten, name_nodes, simplify
from .tied import tie_weights

#: A step rewrites a model in place, and may return a line for each layer that it has changed.
type Step = Callable[[ir.Model], dict[str, str] | None]


class Clean(Pass):
    """Tidy the graph without changing what it computes. It always runs first.

    Inlines functions, lifts and folds constants without growing the file, folds batch norm and
    constant scales into layers, normalises Gemm, sorts and names nodes, and drops dead code.
    Writes fused operators and Einsum as plain layers, and stores tied weights once. Where only a
    few positions of a tensor are read, it computes only those. Channels that are provably
    constant or unread are dropped. A step that changes the outputs is undone.
    """

    name = "clean"
    stage = Stage.LOSSLESS

    def run(self, model: ir.Model, context: Context) -> Outcome:
        job, steps = context.job, _steps(context)
        reference = Reference(model, job.validation.samples)
        overridable = model.ir_version >= OVERRIDABLE_IR
        count = fix_weights(
            model, {*job.validation.samples.first.feed, *job.test.samples.first.feed}
        )
        flatten(model)
        outcome = _all_at_once(model, steps, reference) or _one_by_one(model, steps, reference)
        if overridable and count:
            outcome.notes.append(
                f"{count} weights were also listed as inputs, and are now constants. One that the "
                "data feeds stays an input."
            )
        return outcome


def _steps(context: Context) -> list[tuple[str, Step]]:
    """The steps in order, each with its name for the report."""
    return [
        ("reading a loop's weights from outside", hoist_invariants),
        ("folding constants", simplify),
        ("naming nodes", name_nodes),
        ("noting names", remember_names),
        ("writing out fused operators", lambda model: Expander(model, context).apply(fused.RULES)),
        ("writing out Attention", lambda model: Expander(model, context).apply(attention.RULES)),
        ("writing Einsum as MatMul", lambda model: Expander(model, context).apply(einsum.RULES)),
        ("storing tied weights once", tie_weights),
        ("normalising Gemm", normalise_gemms),
        ("normalising pools", normalise_pools),
        ("folding scales and shifts", fold_affine),
        ("making a Gemm of each product that has gained a bias", normalise_gemms),
        ("computing only the positions that are read", narrow_positions),
        ("simplifying attention's reshapes", simplify_reshapes),
        ("dropping dead channels", partial(drop_dead_channels, context=context)),
    ]


def _applied(model: ir.Model, steps: list[Step]) -> Outcome | None:
    """A copy of the model after the steps; None if one of them has left it unable to run."""
    outcome = Outcome(model.clone())
    try:
        for step in steps:
            outcome.changed |= step(outcome.model) or {}
    except RunError:
        return None
    return outcome


def _all_at_once(
    model: ir.Model, steps: list[tuple[str, Step]], reference: Reference
) -> Outcome | None:
    """Apply all steps and check the outputs once. Returns None if a step has changed them."""
    outcome = _applied(model, [step for _, step in steps])
    # If the model differs even before the steps, its outputs do not repeat from run to run.
    if outcome and (reference.matches(outcome.model) or not reference.matches(model)):
        return outcome
    return None


def _one_by_one(model: ir.Model, steps: list[tuple[str, Step]], reference: Reference) -> Outcome:
    outcome = Outcome(model)
    for name, step in steps:
        tried = _applied(outcome.model, [step])
        if tried and reference.matches(tried.model):
            outcome.model = tried.model
            outcome.changed |= tried.changed
        else:
            outcome.notes.append(f"One step changed the model's outputs, and was undone: {name}.")
    return outcome
