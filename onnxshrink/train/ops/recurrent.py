"""RNN, GRU and LSTM: three cells around one loop over time and directions."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from onnxshrink.train.ops.table import Floats, op

Direction = Literal["forward", "reverse", "bidirectional"]
Activations = Sequence[Literal["Sigmoid", "Tanh", "Relu"]]
_ACTIVATIONS = {"Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "Relu": torch.relu}
#: The default activations of one direction.
_USUAL: dict[str, Activations] = {
    "RNN": ("Tanh",),
    "GRU": ("Sigmoid", "Tanh"),
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
}
_TORCH_GATES = [0, 2, 3, 1]  # From ONNX's input, output, forget, cell to torch's order.


@dataclass(frozen=True)
class _Cell:
    """What one direction's step reads besides its input and state."""

    direction: int
    r: Tensor
    bias: Tensor
    activations: Activations
    clip: float | None

    def gate(self, which: int, x: Tensor) -> Tensor:
        clipped = x if self.clip is None else x.clamp(-self.clip, self.clip)
        return _ACTIVATIONS[self.activations[which]](clipped)


def _rnn_step(cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.gate(0, x + F.linear(h, cell.r, cell.bias))]


def _gru_step(cell: _Cell, x: Tensor, h: Tensor, *, linear_before_reset: int) -> list[Tensor]:
    n = 2 * h.shape[1]
    update, reset = cell.gate(0, x[:, :n] + F.linear(h, cell.r[:n], cell.bias[:n])).chunk(2, 1)
    if linear_before_reset:
        recalled = reset * F.linear(h, cell.r[n:], cell.bias[n:])
    else:
        recalled = F.linear(reset * h, cell.r[n:], cell.bias[n:])
    return [(1 - update) * cell.gate(1, x[:, n:] + recalled) + update * h]


def _lstm_step(
    cell: _Cell, x: Tensor, h: Tensor, c: Tensor, *, peepholes: Tensor | None, input_forget: int
) -> list[Tensor]:
    i, o, f, g = (x + F.linear(h, cell.r, cell.bias)).chunk(4, 1)
    peep = () if peepholes is None else peepholes[cell.direction].chunk(3)
    if peep:
        i, f = i + peep[0] * c, f + peep[2] * c
    i = cell.gate(0, i)
    c = (1 - i if input_forget else cell.gate(0, f)) * c + i * cell.gate(1, g)
    o = cell.gate(0, o + peep[1] * c if peep else o)
    return [o * _ACTIVATIONS[cell.activations[2]](c), c]


def _fused_lstm(
    x: Tensor,
    weights: tuple[Tensor, Tensor, Tensor | None],
    initial: list[Tensor | None],
    direction: Direction,
    layout: int,
) -> tuple[Tensor, ...]:
    """The plain LSTM on torch's own kernel."""
    w, r, bias = weights
    parameters = [
        torch.unflatten(part, 0, (4, -1))[_TORCH_GATES].flatten(0, 1)
        for d in range(len(w))
        for part in (w[d], r[d], *(() if bias is None else bias[d].chunk(2)))
    ]
    x = x.transpose(0, layout)
    blank = x.new_zeros(len(w), x.shape[1], r.shape[2])
    state = [blank if s is None else s.transpose(0, layout).contiguous() for s in initial]
    backward = [0] if direction == "reverse" else []
    training, both = torch.is_grad_enabled(), len(w) == 2
    y, *last = torch.lstm(
        x.flip(backward), state, parameters, bias is not None, 1, 0.0, training, both, False
    )
    y = torch.unflatten(y.flip(backward), 2, (len(w), -1))
    y = y.transpose(0, 1) if layout else y.transpose(1, 2)
    return y, *(s.transpose(0, layout) for s in last)


@op("RNN", outputs=2)
@op("GRU", outputs=2)
@op("LSTM", outputs=3)
def recurrent(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    h: Tensor | None = None,
    c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Activations = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: ir.Node,
) -> tuple[Tensor, ...]:
    """Gives the hidden states of all steps, then each last state."""
    usual = tuple(_USUAL[node.op_type]) * 2
    activations, initial = tuple(activations) or usual, [h]
    step: Callable[..., list[Tensor]] = _rnn_step
    if node.op_type == "GRU":
        step = functools.partial(_gru_step, linear_before_reset=linear_before_reset)
    elif node.op_type == "LSTM":
        step = functools.partial(_lstm_step, peepholes=peepholes, input_forget=input_forget)
        initial.append(c)
        plain = peepholes is None and clip is None and not input_forget
        # On CUDA torch's kernel wants its weights in one buffer, and warns at each call.
        fits = plain and activations == usual[: len(activations)] and x.is_cpu and x.numel()
        if fits and (lengths is None or (lengths == x.shape[layout]).all()):
            return _fused_lstm(x, (w, r, bias), initial, direction, layout)

    x = x.transpose(0, 1) if layout else x
    blank = x.new_zeros(x.shape[1], r.shape[2])
    bias = w.new_zeros(len(w), 2 * w.shape[1]) if bias is None else bias
    share = len(activations) // len(w)
    histories, finals = [], []
    for d in range(len(w)):
        input_bias, state_bias = bias[d].chunk(2)
        cell = _Cell(d, r[d], state_bias, activations[d * share :], clip)
        inputs = list(enumerate(F.linear(x, w[d], input_bias).unbind()))
        state = [blank if s is None else s.select(layout, d) for s in initial]
        history = [blank] * len(inputs)
        for t, projected in reversed(inputs) if d or direction == "reverse" else inputs:
            new = step(cell, projected, *state)
            if lengths is None:
                state, history[t] = new, new[0]
            else:
                live = (t < lengths)[:, None]
                state = [torch.where(live, n, s) for n, s in zip(new, state, strict=True)]
                history[t] = torch.where(live, new[0], 0)
        histories.append(torch.stack(history, layout))
        finals.append(state if lengths is None else [s * (lengths > 0)[:, None] for s in state])
    last = [torch.stack(states, layout) for states in zip(*finals, strict=True)]
    return torch.stack(histories, 1 + layout), *last
