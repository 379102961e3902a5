"""What each node of any model stores and computes, be its weights float, quantized or packed."""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import Editor, name_of
from onnxshrink.graph.segment import subgraphs
from onnxshrink.layers import cost

_PRODUCTS = {
    *("MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "FusedConv", "LSTM", "GRU", "RNN"),
    *("Attention", *cost.FUSED_PRODUCTS, *cost.INTEGER_KERNELS),
}
_LOOKUPS = ("Gather", "GatherND", "GatherBlockQuantized", "EmbedLayerNormalization")
_LEAST_TABLE = 256  # Bytes. Smaller constants that are looked up in are shapes and the like.


def flattened(model: ir.Model) -> ir.Model:
    """A copy without functions, whose nodes each have a name of their own.

    A node that lacks one goes by its output, as ``exclude`` patterns may.
    """
    model = model.clone()
    common.InlinePass()(model)
    editor, seen = Editor(model), {""}
    for node in model.graph.all_nodes():
        names = (name for name in (name_of(node), *map(name_of, node.outputs)) if name not in seen)
        node.name = next(names, None) or editor.fresh(node.op_type)
        seen.add(node.name)
    return model


class NodeCosts:
    """The nodes of a model that depend on its inputs, and the stored bytes that each reads.

    A tensor is charged once, to the first layer that reads it or else to the first other node,
    however many constant nodes decode it on the way.
    """

    def __init__(self, model: ir.Model) -> None:
        self.nodes: list[ir.Node] = []
        #: For each value that no input affects, the stored tensors that it comes from.
        self.fixed: dict[ir.Value, set[ir.Value]] = {}
        self._sizes: dict[ir.Value, int] = {}
        for graph in model.graphs():
            for value in graph.initializers.values():
                self._store(value, value.const_value.nbytes if value.const_value else 0)
        for node in model.graph.all_nodes():
            inputs = [value for value in node.inputs if value is not None]
            if subgraphs(node) or any(value not in self.fixed for value in inputs):
                self.nodes.append(node)
                continue
            self.fixed |= dict.fromkeys(node.outputs, self._sources(node))
            if own := _attribute_bytes(node):
                self._store(node.outputs[0], own)
        self.layers = [node for node in self.nodes if self._is_layer(node)]
        self.bytes: Counter[ir.Node] = Counter({n: _attribute_bytes(n) for n in self.nodes})
        left = dict(self._sizes)
        for node in (*self.layers, *self.nodes):
            self.bytes[node] += sum(left.pop(source, 0) for source in self._sources(node))
        self.unread_bytes = sum(left.values())

    def _store(self, value: ir.Value, size: int) -> None:
        self._sizes[value] = size
        self.fixed[value] = {value, *self.fixed.get(value, ())}

    def _sources(self, node: ir.Node) -> set[ir.Value]:
        return {
            source for value in filter(None, node.inputs) for source in self.fixed.get(value, ())
        }

    def _is_layer(self, node: ir.Node) -> bool:
        if node.op_type not in _LOOKUPS:
            return node.op_type in _PRODUCTS
        tables = node.inputs[2:3] if node.op_type == "EmbedLayerNormalization" else node.inputs[:1]
        sources = (s for value in filter(None, tables) for s in self.fixed.get(value, ()))
        return sum(self._sizes[source] for source in sources) >= _LEAST_TABLE


def _attribute_bytes(node: ir.Node) -> int:
    tensors = (a for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)
    lists = (a.value for a in node.attributes.values() if a.type.name in ("FLOATS", "INTS"))
    numbers = sum(map(len, lists)) if node.domain == "ai.onnx.ml" else 0  # Trees store lists.
    return 4 * numbers + sum(attribute.as_tensor().nbytes for attribute in tensors)
