"""The two matrices of an LSTM, GRU or RNN: as affine layers, and as products of stored parts."""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import (
    Editor,
    constant,
    content,
    is_constant,
    is_op,
    name_of,
    operand,
    required,
)
from onnxshrink.layers.layer import TRAINABLE, Layer
from onnxshrink.utils.arrays import Array

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
#: Inputs of the recurrent operators.
INPUT_MATRIX, STATE_MATRIX, BIAS, LENGTHS, HIDDEN, CELL, PEEPHOLES = range(1, 8)
#: The slopes of activations at zero. All others have a slope of about 1.
_SLOPES = {"sigmoid": 0.25, "hardsigmoid": 0.2}


class Gates(Layer):
    """W on the input, or R on the previous state, with its half of the bias.

    Its matrix is ``(directions, inputs, gates x units)``: each direction is a group. Its output
    is no tensor of the graph, so only ``LayerwiseCalibrator.moments`` can see it.
    """

    @property
    def directions(self) -> int:
        return self.layout.shape[self.layout.axes[1]]

    @property
    def width(self) -> int:
        """The inputs of one direction."""
        return self.layout.fan_in // self.directions

    @property
    def gates(self) -> int:
        return GATES[self.node.op_type]

    @property
    def units(self) -> int:
        return self.layout.channels // self.gates

    @property
    def on_state(self) -> bool:
        return self.slot == STATE_MATRIX

    @property
    def slopes(self) -> Array:
        """For each gate, how much of an error passes through its activation."""
        names = self.node.attributes.get_strings("activations") or ("Sigmoid", "Tanh")
        chosen = [names[0]] * (self.gates - 1) + [names[1 if self.gates > 1 else 0]]
        return np.array([_SLOPES.get(name.lower(), 1) for name in chosen], np.float32)

    @property
    def has_bias(self) -> bool:
        return operand(self.node, BIAS) is not None

    @property
    def bias_is_stored(self) -> bool:
        """Whether the bias can be read and set."""
        return not self.has_bias or is_constant(self.node.inputs[BIAS])

    def matrix(self) -> Array:
        return super().matrix().reshape(self.directions, self.width, -1)

    def set_matrix(self, matrix: Array) -> None:
        super().set_matrix(matrix.reshape(1, self.layout.fan_in, -1))

    def _biases(self) -> Array:
        stored, shape = constant(operand(self.node, BIAS)), (self.directions, 2, -1)
        biases = np.zeros(2 * self.layout.size // self.width) if stored is None else stored
        return biases.astype(np.float32).reshape(shape)

    def bias(self) -> Array:
        return self._biases()[:, int(self.on_state)]

    def set_bias(self, editor: Editor, bias: Array) -> None:
        biases = self._biases()
        biases[:, int(self.on_state)] = bias.reshape(self.directions, -1)
        biases = biases.reshape(self.directions, -1).astype(self.dtype.numpy())
        editor.set_constant(self.node, BIAS, biases)


def is_recurrent(layer: Layer) -> bool:
    return is_op(layer.node, *GATES)


def gates_of(layer: Layer) -> Gates:
    return Gates(**vars(layer))


def affine(layer: Layer) -> Layer:
    """The view in which a layer is fitted: its gates if it is recurrent, else itself."""
    return gates_of(layer) if is_recurrent(layer) else layer


def mixed_readers(readers: list[Layer]) -> bool:
    """Whether a recurrent layer's weight is also read in another way."""
    uses = {(layer.node.op_type, layer.slot, layer.layout) for layer in readers}
    return len(uses) > 1 and any(map(is_recurrent, readers))


def store(editor: Editor, layer: Layer, array: Array, suffix: str) -> ir.Value:
    """A part of the layer's weight, kept beside it and in its type, for training to change."""
    weight = layer.weight
    array = array.astype(content(weight).dtype)
    part = editor.constant(weight.graph, array, name_of(weight) + suffix)
    TRAINABLE.set(part, True)
    return part


def cast(editor: Editor, layer: Layer, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """``value`` in this type. One of unknown type is taken to be float32."""
    same = (value.dtype or ir.DataType.FLOAT) == dtype
    return value if same else editor.op(layer.node, "Cast", value, to=dtype)


def multiply_at_load(editor: Editor, layer: Layer, left: ir.Value, right: ir.Value) -> ir.Value:
    """A product of constants, in float32, which onnxruntime can fold."""
    operands = (cast(editor, layer, value, ir.DataType.FLOAT) for value in (left, right))
    return editor.op(layer.node, "MatMul", *operands, name=editor.fresh(f"{layer.name}/expand"))


def set_weight(editor: Editor, layer: Layer, weight: ir.Value) -> None:
    """Let the node read this ``(directions, gates x units, inputs)`` in the layer's place."""
    layer.node.replace_input_with(layer.slot, cast(editor, layer, weight, layer.dtype))


def project_input(editor: Editor, layer: Layer, matrix: ir.Value) -> None:
    """Multiply the input by ``matrix`` ahead of the node, for all steps at once."""
    operands = required(layer.node, 0), cast(editor, layer, matrix, layer.dtype)
    name = editor.fresh(f"{layer.name}/reduce")
    layer.node.replace_input_with(0, editor.op(layer.node, "MatMul", *operands, name=name))


def put_steps_first(model: ir.Model) -> None:
    """Turn batch-first recurrent nodes, which onnxruntime refuses, into usual ones."""
    nodes = (node for node in model.graph.all_nodes() if is_op(node, *GATES))
    if not (chosen := [node for node in nodes if node.attributes.get_int("layout", 0)]):
        return
    editor, swap = Editor(model), (1, 0, 2)
    for node in chosen:
        del node.attributes["layout"]
        for slot in (0, HIDDEN, CELL):
            if (value := operand(node, slot)) is not None:
                node.replace_input_with(slot, editor.op(node, "Transpose", value, perm=swap))
        for index, value in enumerate(node.outputs):
            if value.name:
                perm = swap if index else (2, 0, 1, 3)
                editor.replace(value, editor.op_after(node, "Transpose", value, perm=perm))
                value.shape = None
