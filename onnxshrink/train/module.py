"""An ONNX model as a `torch.nn.Module`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from onnxshrink.graph.flow import gradient_path
from onnxshrink.train.constants import store, tensor_of
from onnxshrink.train.program import Program, moved
from onnxshrink.train.tensors import to_array, to_tensor
from onnxshrink.utils.errors import DataError, ModelError


class Weight(nn.Module):
    """One trainable constant. Calling it gives what the graph's nodes read.

    Attributes:
        parameter: What the optimiser changes.
        transform: An optional function between the weight and all its readers, such as a
            straight-through grid. If it is a module, its parameters are trained too.
    """

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        self.parameter = nn.Parameter(initial)
        self.transform: Callable[[Tensor], Tensor] | None = None
        self._half = initial.dtype if initial.element_size() == 2 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "transform":  # torch would not let a plain function replace a module.
            self._modules.pop(name, None)
        super().__setattr__(name, value)

    def latent(self) -> Tensor:
        """The weight ahead of `transform`."""
        return self.parameter

    def forward(self) -> Tensor:
        value = self.latent() if self.transform is None else self.transform(self.latent())
        # A half-precision weight may be trained through a float32 parameter.
        return value.to(self._half) if self._half and value.dtype == torch.float32 else value


class Scale(Weight):
    """A quantization scale. Its parameter is the logarithm of its growth, so it stays positive."""

    def __init__(self, initial: Tensor) -> None:
        super().__init__(torch.zeros_like(initial))
        self.initial = nn.Buffer(initial)

    def latent(self) -> Tensor:
        # The floor keeps the product from underflowing to zero.
        return self.initial * self.parameter.exp().clamp(min=1e-6)


class GraphModule(nn.Module):
    """Runs a model's graph in torch, with its weights as parameters.

    The module keeps `model`, and changes it only in `write_back`. It computes the same in
    training and in evaluation mode.

    Attributes:
        input_names: The model's inputs, in order.
        output_names: The model's outputs, in order.
        weights: The trainable constants, by name.

    Raises:
        ModelError: Some operators have no torch form. The message names them all.
    """

    def __init__(self, model: ir.Model) -> None:
        super().__init__()
        self._program = program = Program(model)
        self.input_names = [str(value.name) for value in program.inputs]
        self.output_names = [str(value.name) for value in program.graph.outputs]
        self.weights: dict[str, Weight] = {}
        self._by_origin: dict[int, Weight] = {}  # By id, so that a deep copy copies no graph.
        self.trained = nn.ModuleDict()
        self.frozen = nn.Module()
        self._anchor = nn.Buffer(torch.empty(0), persistent=False)
        self._on_host: dict[str, Tensor] = {}  # Not buffers, so that `.to()` leaves them.
        for value, key in program.keys.items():
            tensor = to_tensor(tensor_of(value).numpy())
            if value in program.weights:
                self.trained[key] = weight = (Scale if value in program.scales else Weight)(tensor)
                # Two branches may each have a constant of the same name.
                self.weights[key if value.name in self.weights else str(value.name)] = weight
                self._by_origin[id(program.origins[value])] = weight
            elif value in program.on_host:
                self._on_host[key] = tensor
            else:
                self.frozen.register_buffer(key, tensor, persistent=False)

    @property
    def model(self) -> ir.Model:
        """The model that `write_back` writes to."""
        return self._program.model

    def weight_of(self, constant: ir.Value) -> Weight | None:
        """The `Weight` that stands for a constant of `model`, or None if that is not trained."""
        return self._by_origin.get(id(constant))

    def can_learn(self) -> bool:
        """Whether a gradient leads from any output to any weight."""
        return bool(gradient_path(self._program.graph, self._program.weights))

    def forward(
        self, /, *inputs: Tensor, wanted: Sequence[str] | None = None, **named: Tensor
    ) -> Any:
        """Run the model on tensors given by position or by name.

        Returns:
            The output, or a tuple if there are several. With `wanted`, what `run` returns: that
            form is for wrappers such as DistributedDataParallel, which only see calls.
        """
        by_position = dict(zip(self.input_names, inputs, strict=False))
        if len(inputs) > len(self.input_names) or by_position.keys() & named.keys():
            raise DataError(f"Give each of these inputs once: {', '.join(self.input_names)}.")
        results = self.run(by_position | named, wanted)
        if wanted is not None:
            return results
        outputs = tuple(results[name] for name in self.output_names)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(
        self, given: Mapping[str, Tensor], wanted: Sequence[str] | None = None
    ) -> dict[str, Tensor]:
        """Compute the `wanted` values, by default the outputs, from the `given` ones.

        Both may name any value of the main graph. Only the nodes between them run.
        """
        program, device = self._program, self._anchor.device
        wanted = self.output_names if wanted is None else wanted
        if strays := [name for name, x in given.items() if not isinstance(x, Tensor | list)]:
            raise DataError(f"These inputs must be torch tensors: {', '.join(strays)}.")
        values = {program.value(name): tensor for name, tensor in given.items()}
        targets = [program.value(name) for name in wanted]
        results = program.run(program.graph, values, targets, self._read, device)
        return {
            name: result if target in program.on_host else moved(result, device)
            for name, target, result in zip(wanted, targets, results, strict=True)
        }

    @torch.no_grad()
    def write_back(self) -> None:
        """Store the weights, as the nodes read them, where the model had them.

        Raises:
            ModelError: A weight is not finite. Nothing is written then.
        """
        changed = {}
        for value in self._program.keys:
            if value in self._program.weights:
                origin = self._program.origins[value]
                old = tensor_of(origin)
                new = to_array(self._read(value), old.dtype)
                if new.tobytes() == old.tobytes():
                    continue
                if not to_tensor(new).isfinite().all():
                    raise ModelError(
                        f"Training left '{value.name}' infinite or NaN, so nothing was written. "
                        "Try a lower learning rate."
                    )
                changed[origin] = new
        for origin, new in changed.items():
            store(origin, new)

    def _read(self, value: ir.Value) -> Tensor:
        key = self._program.keys.get(value)
        if key is None:  # Asked for by name, though no torch function reads it.
            return to_tensor(tensor_of(value).numpy())
        if key in self._on_host:
            return self._on_host[key]
        tensor: Tensor = self.trained[key]() if key in self.trained else getattr(self.frozen, key)
        return tensor
