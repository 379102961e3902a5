"""``unpad``: run the position-wise layers of a text model on a batch's real tokens alone."""

import onnx_ir as ir

from onnxshrink.contract import Outcome, Stage
from onnxshrink.core.context import Context
from onnxshrink.graph.edit import name_of
from onnxshrink.search.driver import Moves, SearchedPass
from onnxshrink.search.tradeoff import Move, Plan, TradeoffCurve
from onnxshrink.utils.errors import UsageError

from .analysis import NO_MASK, Packing, find_packing, paddings

#: The settings of a plan, whose one line names the mask.
_PADDED, _PACKED = "padded", "packed"
_NO_PADDING = "the timed samples have no padding: give a batch size with --input-shape"


class Unpad(SearchedPass):
    """Spend no work on the padding in a batch of texts.

    Real tokens are gathered for the products, activations and norms, and scattered for attention.
    Their results stay the same, and outputs hold zeros at padded positions. No weight changes.
    Models in which padding could affect a real token are left alone.
    """

    name = "unpad"
    stage = Stage.ADAPTIVE

    @classmethod
    def applies(cls, model: ir.Model, context: Context) -> dict[str, str | None]:
        found = find_packing(model, context)
        if isinstance(found, str):
            return {} if found == NO_MASK else {**Outcome.unchanged(model, found).untouched}
        changed, untouched = _lines(found, context)
        return {**dict.fromkeys(changed), **untouched}

    def adapts(self) -> bool:
        """No budget has a say, since nothing is lost."""
        return False

    def moves(self, model: ir.Model, context: Context) -> Moves[str]:
        feeds, readings = context.job.timed(), paddings(context)
        if readings and all(readings[0].mask(feed).all() for feed in feeds):
            return Moves.none(Outcome.unchanged(model, _NO_PADDING))
        if isinstance(found := find_packing(model, context), str):
            return Moves.none(Outcome.unchanged(model, found))
        masks = [found.padding.mask(feed) for feed in feeds]
        whole, real = sum(mask.size for mask in masks), sum(int(mask.sum()) for mask in masks)
        offered = [Move(_PADDED, whole, 0.0), Move(_PACKED, real, 0.0)]
        curve = TradeoffCurve({found.padding.name: offered})
        return Moves(curve, lambda plan: _build(found, plan, context))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        """Asked for by name, the pass packs whatever batch size is timed."""
        if isinstance(found := find_packing(model, context), str):
            self.check_plan(())
            return Outcome.unchanged(model, found)
        self.check_plan([found.padding.name])
        plan = {found.padding.name: _PACKED} if self.plan is None else self.plan
        return _build(found, {name: str(setting) for name, setting in plan.items()}, context)


def _build(packing: Packing, plan: Plan[str], context: Context) -> Outcome:
    if (setting := plan.get(packing.padding.name, _PADDED)) == _PADDED:
        return Outcome.unchanged(packing.model, "the plan keeps the padding")
    if setting != _PACKED:
        raise UsageError(f"unpad's plan has {setting!r}. Write {_PACKED!r} or {_PADDED!r}.")
    if not packing.confirms(result := packing.apply()):
        return Outcome.unchanged(packing.model, "packing changed the results of real tokens")
    notes = [f"The output {name!r} holds zeros at padded positions." for name in packing.zeroed]
    return Outcome(result, *_lines(packing, context), notes, plan={**plan})


def _lines(packing: Packing, context: Context) -> tuple[dict[str, str], dict[str, str]]:
    """What the report says of the layers that are packed, and of the others."""
    layers, excluded = context.layers(packing.model)
    inside = {x.name: "real tokens only" for x in layers if name_of(x.node) in packing.region}
    outside = {x.name: "no product of every token" for x in layers if x.name not in inside}
    return inside, excluded | outside
