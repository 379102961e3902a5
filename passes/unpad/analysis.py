"""Whether a model can skip its padding, and the check of the model that does."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.data.padding import Padding, mask_names
from onnxshrink.graph.edit import is_op, name_of, remove_unused, required
from onnxshrink.graph.operators import made_by
from onnxshrink.graph.segment import subgraphs
from onnxshrink.io.opset import opset
from onnxshrink.layers.exits import IS_EXIT
from onnxshrink.runtime.equivalence import agree, tolerance_of
from onnxshrink.runtime.session import RunError, Session, as_array
from onnxshrink.utils.arrays import Array

from .influence import Influence
from .probes import Probe, from_tokens, make_probes
from .region import Region, find_region
from .rewrite import packed

NO_MASK = "no padding mask"
_OPSET = 11  # GatherND and CumSum came with this opset.


@dataclass(frozen=True)
class Packing:
    """A way to skip a model's padding that is proved to leave the real tokens as they are."""

    model: ir.Model
    padding: Padding
    region: Region
    zeroed: list[str]  #: The outputs whose padded positions come to hold zeros.
    probes: list[Probe]

    def apply(self) -> ir.Model:
        return packed(self.model, self.padding, self.region, self.zeroed, self.probes[0].shapes)

    def confirms(self, result: ir.Model) -> bool:
        """Whether onnxruntime, too, finds the real tokens' outputs unchanged on the probes."""
        try:
            before, after = self._outputs(self.model), self._outputs(result)
        except RunError:
            return False
        tolerance = tolerance_of(self.model)
        return all(agree(before[name], after[name], tolerance) for name in before)

    def _outputs(self, model: ir.Model) -> dict[str, tuple[Array, ...]]:
        session = Session(_unrounded(model), as_written=True)
        found: dict[str, tuple[Array, ...]] = {}
        for probe in self.probes:
            for name, output in session.run(probe.feed).items():
                array = as_array(output)
                if name in self.zeroed:
                    array = array[probe.real]
                elif array.shape[:1] == probe.real.shape[:1]:
                    array = array[probe.real.any(axis=1)]
                found[name] = (*found.get(name, ()), array)
        return found


def paddings(context: Context) -> list[Padding]:
    """The padding that the samples have shown, or else each reading of what looks like a mask."""
    if (shown := context.job.validation.samples.padding) is not None:
        return [shown]
    return [Padding(name, real) for name in mask_names(context.job.feed) for real in (True, False)]


def find_packing(model: ir.Model, context: Context) -> Packing | str:
    """The packing of a model, or why there is none."""
    if not (readings := paddings(context)):
        return NO_MASK
    if any(subgraphs(node) or IS_EXIT.get(node) for node in model.graph):
        return "the model has control flow or a cascade"
    if opset(model) < _OPSET:
        return f"packing needs opset {_OPSET}"
    if not all(array.size for array in context.job.validation.samples.first.feed.values()):
        return "the mask may cover a cache as well as the tokens"
    tried = [_packing(model, padding, context) for padding in readings]
    proved = [each for each in tried if isinstance(each, Packing)]
    if len(proved) > 1:
        return "the model does not show which positions are padding"
    return proved[0] if proved else tried[0]


def _packing(model: ir.Model, padding: Padding, context: Context) -> Packing | str:
    context.job.keep_time()
    try:
        probes = make_probes(model, context.job.validation.samples.first.feed, padding)
    except RunError:
        return "the model does not run with other paddings"
    layers, excluded = context.layers(model)
    products = [x.node for x in layers if is_op(x.node, "MatMul")]
    barred = {node for node in model.graph if node.name in excluded}
    region = find_region(products, barred, from_tokens(model, padding), probes)
    if not region:
        return "no product works on [batch, tokens, channels]"
    traces = [Influence(model, region, probe) for probe in probes]
    zeroed = [x for x in model.graph.outputs if not all(trace.spares(x) for trace in traces)]
    for output in zeroed:
        if not all(trace.spares_real_tokens(output) for trace in traces):
            return f"padded positions may affect the output {output.name!r}"
    return Packing(model, padding, region, list(map(name_of, zeroed)), probes)


def _unrounded(model: ir.Model) -> ir.Model:
    """A copy without QDQ pairs. A dynamic grid spans the padding too, so packing makes it finer."""
    model = model.clone()
    for node in model.graph:
        if is_op(node, "DequantizeLinear") and not node.outputs[0].is_graph_output():
            source = made_by(node.inputs[0], "QuantizeLinear", "DynamicQuantizeLinear")
            if source is not None:
                node.outputs[0].replace_all_uses_with(required(source, 0))
    remove_unused(model)
    return model
