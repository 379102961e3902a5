"""A working model made ready for training: its grids, its scales, and what must stay as it is."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from torch import nn

from onnxshrink.graph.edit import Editor, content, is_op, name_of, required
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import TRAINABLE, Kind, Layer, find_layers
from onnxshrink.train.constants import constants
from onnxshrink.train.grids import Frozen, Rounding
from onnxshrink.train.module import GraphModule
from onnxshrink.train.tensors import to_tensor


class Student(nn.Module):
    """Trains a copy of ``model``, less the layers that are named in ``excluded``.

    Raises:
        ModelError: Some operators have no torch form.
    """

    def __init__(self, model: ir.Model, excluded: Collection[str]) -> None:
        super().__init__()
        model = model.clone()
        self.layers = find_layers(model)
        for layer in self.layers:
            if layer.name in excluded:
                _freeze(layer)
        _release_scales(model)
        editor, biased = Editor(model), [x for x in self.layers if fake_quant.has_integer_bias(x)]
        for layer in biased:
            layer.set_bias(editor, layer.bias())  # A shared bias is copied: its step is per layer.
            TRAINABLE.set(required(layer.node, 2), True)
            TRAINABLE.set(layer.weight, True)
        self.graph = GraphModule(model)
        self._roundings: dict[ir.Value, Rounding] = {}
        for value in constants(model.graph):
            if (weight := self.graph.weight_of(value)) is None:
                continue
            transforms: list[nn.Module] = []
            if (frozen := fake_quant.FROZEN.get(value)) is not None:
                transforms.append(Frozen(weight.parameter, frozen))
            if gridded := fake_quant.grid_of(value):
                transforms.append(self._roundings.setdefault(value, Rounding(gridded)))
            if transforms:
                weight.transform = nn.Sequential(*transforms)
            if weight.parameter.element_size() < 4:  # Small updates would vanish in half precision.
                weight.parameter = nn.Parameter(weight.parameter.data.float())
        for layer in biased:
            self._round_bias(layer)

    @property
    def quantized(self) -> bool:
        return bool(self._roundings)

    @property
    def normalised(self) -> bool:
        """Whether the model has layer norms, as operators or written out."""
        return any(
            "LayerNorm" in node.op_type
            or is_op(node, "RMSNormalization")
            or (is_op(node, "ReduceMean") and is_op(required(node, 0).producer(), "Pow"))
            for node in self.graph.model.graph.all_nodes()
        )

    def trains(self, layer: Layer) -> bool:
        weight = self.graph.weight_of(layer.weight)
        return weight is not None and weight.parameter.requires_grad

    def keep_tables_of(self, teacher: ir.Model) -> None:
        """Leave alone each embedding table that is still the teacher's.

        Few samples reach few of its rows, and yet every step would go over all of them.
        """
        if not any(self.trains(x) for x in self.layers if x.kind is not Kind.EMBEDDING):
            return
        for layer in self.layers:
            twin = teacher.graph.initializers.get(name_of(layer.weight))
            weight = self.graph.weight_of(layer.weight)
            plain = layer.kind is Kind.EMBEDDING and layer.weight not in self._roundings
            if plain and twin and weight and np.array_equal(content(twin), content(layer.weight)):
                weight.parameter.requires_grad_(False)

    def _round_bias(self, layer: Layer) -> None:
        source, bias = layer.input.producer(), self.graph.weight_of(required(layer.node, 2))
        assert source is not None and bias is not None
        rounding, scale = self._roundings[layer.weight], required(source, 1)
        trained, fixed = self.graph.weight_of(scale), to_tensor(content(scale))
        bias.transform = lambda x: rounding.round_bias(x, trained() if trained else fixed)

    def write_back(self) -> ir.Model:
        """The model with the present weights, on the present grids."""
        self.graph.write_back()
        for value, rounding in self._roundings.items():
            fake_quant.GRID.set(value, rounding.trained())
        return self.graph.model


def _freeze(layer: Layer) -> None:
    nodes = filter(None, (layer.node, layer.bias_node))
    for value in filter(None, (layer.weight, *(v for node in nodes for v in node.inputs))):
        TRAINABLE.set(value, False)


def _release_scales(model: ir.Model) -> None:
    """Let activation scales train, but not past a Clip, which would then stop fusing."""
    quantizers = (node for node in model.graph if is_op(node, "QuantizeLinear"))
    for node in filter(fake_quant.is_simulated, quantizers):
        scale = required(node, 1)
        bounds = fake_quant.clamp_bounds(required(node, 0).producer()) or ()
        capped = any(bound and math.isfinite(bound) for bound in bounds)
        TRAINABLE.set(scale, TRAINABLE.get(scale) is not False and not capped)
