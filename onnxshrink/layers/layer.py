"""One view of every operator that multiplies by, or looks up in, a stored weight."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import (
    CONTRIB,
    Editor,
    assign,
    constant,
    content,
    is_constant,
    is_op,
    name_of,
    operand,
    other_input,
    required,
    sole_reader,
)
from onnxshrink.graph.meta import MetaKey
from onnxshrink.layers.layout import Layout
from onnxshrink.utils.arrays import Array

#: Whether training may change a constant; None leaves that to the trainer. Users set it by name.
TRAINABLE = MetaKey[bool | None]("trainable", None)
#: The names that a weight, its layers and their outputs had in the user's file.
ORIGINAL_NAMES = MetaKey[tuple[str, ...]]("names", ())
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_BIAS_SLOT = 2  # Conv, ConvTranspose and Gemm all read their bias at this input.
_BLOCKED = f"{CONTRIB}.nchwc"  # onnxruntime's operators on blocks of channels.


class Kind(StrEnum):
    DENSE = "dense"  #: ``x @ W + b`` over the last axis: Gemm or MatMul.
    CONV = "conv"
    EMBEDDING = "embedding"  #: Rows of a table. Each row counts as an output channel.
    OTHER = "other"  #: Known axes, but no matrix form of its input: it can only be stored smaller.


@dataclass(frozen=True, eq=False)
class Layer:
    """A node and the weight that it reads at input ``slot``.

    ``weight`` is the stored initializer, which may sit behind Transpose and Cast nodes and have
    other readers. ``layout`` describes that initializer, so no pass needs to know of either.
    """

    name: str
    node: ir.Node
    slot: int
    kind: Kind
    weight: ir.Value
    layout: Layout
    dtype: ir.DataType  #: The type that the node computes in.

    @property
    def input(self) -> ir.Value:
        return required(self.node, 1 if self.slot == 0 else 0)

    @property
    def output(self) -> ir.Value:
        """The result, bias included. For a recurrent node, the first output that is read."""
        outputs = (self.bias_node or self.node).outputs
        return next((v for v in outputs if v.uses() or v.is_graph_output()), outputs[0])

    @property
    def channel_axis(self) -> int:
        """The axis of the channels in the input and the output."""
        return 1 if is_op(self.node, "Conv", "ConvTranspose") else -1

    @property
    def depthwise(self) -> bool:
        return self.kind is Kind.CONV and self.layout.groups > 1 and self.layout.shape[1] == 1

    @property
    def shared(self) -> bool:
        """Whether anything else reads the weight."""
        value = required(self.node, self.slot)
        while len(value.uses()) == 1 and not value.is_graph_output():
            producer = value.producer()
            if producer is None:
                return False
            value = required(producer, 0)
        return True

    @property
    def bias_node(self) -> ir.Node | None:
        """The Add that holds the bias of a MatMul."""
        if self.kind is not Kind.DENSE or self.node.op_type != "MatMul":
            return None
        reader = sole_reader(self.node.outputs[0])
        if reader is None or not is_op(reader, "Add"):
            return None
        bias = constant(other_input(reader, self.node.outputs[0]))
        return reader if bias is not None and bias.shape == (self.layout.channels,) else None

    @property
    def has_bias(self) -> bool:
        return self._bias_value is not None

    @property
    def _bias_value(self) -> ir.Value | None:
        if (add := self.bias_node) is not None:
            return other_input(add, self.node.outputs[0])
        return operand(self.node, _BIAS_SLOT) if self.kind in (Kind.DENSE, Kind.CONV) else None

    def matrix(self) -> Array:
        """The weight as float32 ``(groups, inputs, outputs)``. Do not write to it."""
        return self.layout.to_matrix(content(self.weight)).astype(np.float32, copy=False)

    def bias(self) -> Array:
        """The bias as float32 ``(groups, outputs)``; zeros if there is none."""
        value = self._bias_value
        bias = np.zeros(self.layout.channels) if value is None else content(value)
        return bias.astype(np.float32).reshape(self.layout.groups, -1)

    def set_matrix(self, matrix: Array) -> None:
        """Change the weight, for all of its readers."""
        tensor = self.layout.to_tensor(matrix)
        shared = np.may_share_memory(tensor, matrix)
        assign(self.weight, tensor.astype(content(self.weight).dtype, copy=shared))

    def set_bias(self, editor: Editor, bias: Array) -> None:
        """Change the bias of this layer alone, adding one if there is none."""
        bias = bias.reshape(-1).astype(self.dtype.numpy())
        product = self.node.outputs[0]
        if self.node.op_type != "MatMul":
            editor.set_constant(self.node, _BIAS_SLOT, bias)
        elif (add := self.bias_node) is not None:
            editor.set_constant(add, 1 if add.inputs[0] is product else 0, bias)
        else:
            editor.replace(product, editor.op_after(self.node, "Add", product, bias))


def find_layers(model: ir.Model) -> list[Layer]:
    """The layers of a model, subgraphs included, in the order in which they run."""
    return layers_in([model.graph])


def layers_in(graphs: Iterable[ir.Graph]) -> list[Layer]:
    """The layers of these graphs and of their subgraphs, each once."""
    nodes = dict.fromkeys(node for graph in graphs for node in graph.all_nodes())
    return [layer for node in nodes for layer in layers_of(node)]


def layers_by_name(model: ir.Model) -> dict[str, Layer]:
    """The layers by name, which is how a layer is found again in a copy of the model."""
    return {layer.name: layer for layer in find_layers(model)}


def by_weight(layers: Iterable[Layer]) -> list[list[Layer]]:
    """The layers grouped by the weight that they read."""
    readers: defaultdict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[layer.weight].append(layer)
    return list(readers.values())


def read_otherwise(readers: Sequence[Layer]) -> bool:
    """Whether anything but these layers needs the weight that they read."""
    own, values = {(layer.node, layer.slot) for layer in readers}, [readers[0].weight]
    for value in values:
        others = [node for node, slot in value.uses() if (node, slot) not in own]
        if value.is_graph_output() or not all(is_op(node, "Transpose", "Cast") for node in others):
            return True
        values += [node.outputs[0] for node in others]
    return False


def sift(
    layers: Iterable[Layer], refusal: Callable[[list[Layer]], str | None]
) -> tuple[list[list[Layer]], dict[str, str]]:
    """The readers of each weight that has no ``refusal``, and for each other layer why not."""
    chosen = []
    reasons: dict[str, str] = {}
    for readers in by_weight(layers):
        if reason := refusal(readers):
            reasons |= dict.fromkeys((layer.name for layer in readers), reason)
        else:
            chosen.append(readers)
    return chosen, reasons


def layers_of(node: ir.Node) -> list[Layer]:
    """The layers of one node: none, one, or two for a recurrent operator."""
    layers: list[Layer] = []
    for slot in weight_slots(node):
        source = _stored_weight(operand(node, slot))
        if source is None:
            continue
        weight, order, dtype = source
        shape = tuple(weight.const_value.shape.numpy())  # type: ignore[union-attr]
        kind, axes, groups = _describe(node, slot, [shape[axis] for axis in order])
        layout = Layout(shape, tuple(order[axis] for axis in axes), groups)
        # A recurrent matrix keeps its name when the input matrix is no longer a stored one.
        name = f"{name_of(node)}:{slot}" if layers or slot > 1 else name_of(node)
        layers.append(Layer(name, node, slot, kind, weight, layout, dtype))
    return layers


def weight_slots(node: ir.Node) -> tuple[int, ...]:
    """The inputs at which the node may read a weight."""
    if is_op(node, "MatMul", "Gemm", "Einsum"):
        return (0, 1) if len(node.inputs) > 1 else ()
    if is_op(node, "LSTM", "GRU", "RNN"):
        return (1, 2)
    if is_op(node, "Gather", "GatherND"):
        return (0,)
    if is_op(node, "Conv", "ConvTranspose"):
        return (1,)
    fused = ("Attention", "FusedConv", "FusedGemm", "FusedMatMul")
    blocked = (node.domain, node.op_type) == (_BLOCKED, "Conv")
    return (1,) if blocked or (node.domain == CONTRIB and node.op_type in fused) else ()


def _stored_weight(value: ir.Value | None) -> tuple[ir.Value, list[int], ir.DataType] | None:
    """The float initializer behind ``value``, its axis for each axis of ``value``, and the type."""
    if value is None:
        return None
    producer = value.producer()
    if producer is None:
        tensor = value.const_value
        if tensor is None or not is_constant(value) or tensor.dtype not in _FLOATS:
            return None
        rank = len(tensor.shape)
        return (value, list(range(rank)), tensor.dtype) if rank > 1 and tensor.size else None
    source = _stored_weight(producer.inputs[0]) if is_op(producer, "Transpose", "Cast") else None
    if source is None:
        return None
    weight, order, dtype = source
    if producer.op_type == "Cast":
        dtype = ir.DataType(producer.attributes.get_int("to", 0))
        return (weight, order, dtype) if dtype in _FLOATS else None
    perm = producer.attributes.get_ints("perm", range(len(order))[::-1])
    return weight, [order[axis] for axis in perm], dtype


def _describe(node: ir.Node, slot: int, shape: list[int]) -> tuple[Kind, tuple[int, ...], int]:
    """The kind, the axes as ``Layout`` wants them and the groups of a weight as a node reads it."""
    rank, attributes = len(shape), node.attributes

    def led_by(axis: int) -> tuple[int, ...]:
        return (axis % rank, *(other for other in range(rank) if other != axis % rank))

    def plain_bias(channels: int) -> bool:
        value = operand(node, _BIAS_SLOT)
        bias = constant(value)
        return value is None or (bias is not None and bias.shape == (channels,))

    if is_op(node, "Conv") and plain_bias(shape[0]):
        return Kind.CONV, (0, *range(2, rank), 1), attributes.get_int("group", 1)
    if is_op(node, "MatMul"):
        dense = slot == 1 and rank == 2
        return Kind.DENSE if dense else Kind.OTHER, led_by(-1 if slot else -2), 1
    if is_op(node, "Gemm"):
        axis = 1 - attributes.get_int("transB", 0) if slot else attributes.get_int("transA", 0)
        factors = attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0)
        plain = factors == (1, 1) and not attributes.get_int("transA", 0)
        dense = slot == 1 and plain and plain_bias(shape[axis])
        return Kind.DENSE if dense else Kind.OTHER, led_by(axis), 1
    if is_op(node, "Gather"):
        axis = attributes.get_int("axis", 0) % rank
        return Kind.EMBEDDING if (rank, axis) == (2, 0) else Kind.OTHER, led_by(axis), 1
    if node.op_type in ("Conv", "FusedConv", "GatherND"):
        return Kind.OTHER, led_by(0), 1
    if is_op(node, "ConvTranspose"):
        return Kind.OTHER, led_by(1 if shape[1] > 1 else 0), 1
    return Kind.OTHER, led_by(1 if is_op(node, "LSTM", "GRU", "RNN") else -1), 1
