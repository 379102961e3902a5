"""Small recurrent models, written with onnx alone."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.cases import Builder

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS = 6
#: Keyword arguments of `recurrent` that between them use every input and attribute.
VARIANTS = {
    "plain": {},
    "bare": {"bias": False, "outputs": (1,)},
    "reverse": {"direction": "reverse", "lengths": True},
    "bidirectional": {"direction": "bidirectional", "lengths": True, "state": True},
    "peepholes": {"peepholes": True, "state": True, "clip": 2.0, "outputs": (0, 2)},
}


def random_weight(rng, directions, gates, hidden, width):
    return rng.normal(0, width**-0.5, (directions, gates * hidden, width))


def recurrent(
    op="LSTM",
    inputs=40,
    hidden=32,
    make_w=random_weight,
    make_r=random_weight,
    bias=True,
    lengths=False,
    state=False,
    peepholes=False,
    outputs=(0, 1),
    **attributes,
):
    """One recurrent node named `rnn`, and a function from a seed to a feed."""
    rng, gates = np.random.default_rng(0), GATES[op]
    directions = 1 + (attributes.get("direction") == "bidirectional")
    stored = {
        "W": make_w(rng, directions, gates, hidden, inputs),
        "R": make_r(rng, directions, gates, hidden, hidden),
    }
    if bias:
        stored["B"] = rng.normal(0, 0.2, (directions, 2 * gates * hidden))
    if peepholes and op == "LSTM":
        stored["P"] = rng.normal(0, 0.3, (directions, 3 * hidden))
    batch_first = attributes.get("layout", 0)

    def ordered(first, *rest):
        return ["batch", first, *rest] if batch_first else [first, "batch", *rest]

    fed = {"x": ordered(STEPS, inputs)} | ({"lengths": ["batch"]} if lengths else {})
    fed |= dict.fromkeys(["h", "c"][: state * (1 + (op == "LSTM"))], ordered(directions, hidden))
    slots = ["x", "W", "R", "B", "lengths", "h", "c", "P"][: 8 if op == "LSTM" else 6]
    history = ["batch", STEPS, directions] if batch_first else [STEPS, directions, "batch"]
    shapes = {"y": [*history, hidden], "y_h": ordered(directions, hidden)}
    shapes |= {"y_c": shapes["y_h"]} if op == "LSTM" else {}
    results = [name if index in outputs else "" for index, name in enumerate(shapes)]
    names = [name if name in stored | fed else "" for name in slots]
    node = helper.make_node(op, names, results, "rnn", hidden_size=hidden, **attributes)

    def info(name, shape):
        kind = TensorProto.INT32 if name == "lengths" else TensorProto.FLOAT
        return helper.make_tensor_value_info(name, kind, shape)

    graph = helper.make_graph(
        [node],
        "recurrent",
        [info(name, shape) for name, shape in fed.items()],
        [info(name, shapes[name]) for name in results if name],
        [numpy_helper.from_array(a.astype(np.float32), name) for name, a in stored.items()],
    )

    def feed(seed, batch=8):
        rng = np.random.default_rng(seed)
        return {
            name: rng.integers(1, STEPS + 1, batch, np.int32)
            if name == "lengths"
            else rng.standard_normal([batch if n == "batch" else n for n in shape], np.float32)
            for name, shape in fed.items()
        }

    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feed


def sequence_model(op="LSTM", direction="forward", layers=1, history=True, **attributes):
    """Batch-first steps of 6 numbers, a projection, stacked recurrent layers and a dense head.

    Without `history` the last layer gives only its final state.
    """
    b, rng, hidden, width = Builder(3), np.random.default_rng(3), 48, 64
    directions = 1 + (direction == "bidirectional")
    x = b.op("MatMul", b.input(STEPS, 6), b.const(b.noise(6, width, scale=0.6)))
    x = b.op("Relu", b.op("Add", x, b.const(b.noise(width))))
    x = b.op("Transpose", x, perm=[1, 0, 2])
    for index in range(layers):
        w, r = (
            b.const(random_weight(rng, directions, GATES[op], hidden, n)) for n in (width, hidden)
        )
        bias = b.const(b.noise(directions, 2 * GATES[op] * hidden))
        whole, width = history or index < layers - 1, directions * hidden
        outputs = [f"states{index}"] if whole else ["", f"states{index}"]
        options = {"hidden_size": hidden, "direction": direction, **attributes}
        b.nodes.append(helper.make_node(op, [x, w, r, bias], outputs, f"rnn{index}", **options))
        x = b.op("Transpose", outputs[-1], perm=[0, 2, 1, 3] if whole else [1, 0, 2])
        x = b.op("Reshape", x, b.ints(*[0] * (1 + whole), -1))
    x = b.op("ReduceMean", x, axes=[0], keepdims=0) if history else x
    b.op("Gemm", x, b.const(b.noise(width, 10, scale=0.5)), b.const(b.noise(10)), out="y")
    return b.finish(y=("N", 10))[0]


def sequences(seed, count):
    return {"x": np.random.default_rng(seed).standard_normal((count, STEPS, 6), np.float32)}


def stored_numbers(model):
    return sum(int(np.prod(tensor.dims)) for tensor in model.graph.initializer)
