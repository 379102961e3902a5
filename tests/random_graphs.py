"""Seeded random models: a walk through layers, joins and changes of layout, at a random opset."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = (7, 9, 10, 11, 12, 13, 14, 17, 18, 21, 23, 25)
WIDTHS = (5, 16, 24, 32, 48, 64)


class LayerwiseCalibrator:
    """``x`` is the newest value and ``shape`` its shape without the batch: a vector ``(C,)``, a
    sequence ``(T, C)`` or an image ``(C, H, W)``.
    """

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(*OPSETS)
        self.nodes, self.weights, self.matrices, self.count = [], [], {}, 0
        self.x, self.shape = "x", self.pick((48,), (6, 32), (8, 8, 6), (3, 9, 9))
        self.seen = [(self.x, self.shape)]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def op(self, op_type, *inputs, outputs=1, **attributes):
        inputs = [self.constant(i) if isinstance(i, np.ndarray) else i for i in inputs]
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, array):
        if self.opset >= 9 and self.rng.random() < 0.15:
            return self.op("Constant", value=numpy_helper.from_array(array))
        self.weights.append(numpy_helper.from_array(array, self.name()))
        return self.weights[-1].name

    def noise(self, *shape, mean=0.0, scale=0.2):
        return np.asarray(mean + scale * self.rng.standard_normal(shape), np.float32)

    def matrix(self, rows, columns):
        """Keeps the variance. It may be near a low rank, or have a dead column."""
        rank = max(min(rows, columns) // self.pick(1, 4), 1)
        matrix = self.noise(rows, rank) @ self.noise(rank, columns)
        matrix = matrix / matrix.std() + self.noise(rows, columns, scale=0.01)
        matrix[:, 0] *= self.rng.random() > 0.15
        return matrix / np.float32(np.sqrt(rows))

    @property
    def axis(self):
        return 2 if len(self.shape) == 2 else 1

    @property
    def channels(self):
        return self.shape[self.axis - 1]

    def widened(self, channels):
        return (*self.shape[: self.axis - 1], channels, *self.shape[self.axis :])

    def reshape(self, x, *shape):
        return self.op("Reshape", x, np.array([-1, *shape])), shape

    def layer(self):
        return self.conv() if len(self.shape) == 3 else self.dense()

    def dense(self):
        sizes = self.channels, self.pick(*WIDTHS, self.channels)
        if sizes not in self.matrices or self.rng.random() < 0.5:  # Otherwise it is shared.
            self.matrices[sizes] = self.constant(self.matrix(*sizes))
        weight, bias = self.matrices[sizes], self.noise(sizes[1])
        form = self.pick("plain", "bias", *("gemm", "turned") * (len(self.shape) == 1))
        if form == "gemm":
            y = self.op("Gemm", self.x, weight, bias, alpha=self.pick(1.0, 0.5), beta=2.0)
        elif form == "turned":
            y = self.op("Gemm", self.x, self.op("Transpose", weight), bias, transB=1)
        else:
            y = self.op("MatMul", self.x, weight)
            y = self.op("Add", *self.pick((y, bias), (bias, y))) if form == "bias" else y
        return y, self.widened(sizes[1])

    def conv(self):
        inputs, *sides = self.shape
        groups = self.pick(1, 1, inputs, 2 - inputs % 2)
        outputs = groups * max(self.pick(*WIDTHS[:4]) // groups, 1)
        size, stride, gap = self.pick(1, 3), self.pick(1, 1, 2), self.pick(1, 1, 2)
        shape = outputs, inputs // groups, size, size
        weight = self.matrix(np.prod(shape[1:]), outputs).T.reshape(shape)
        bias = [self.noise(outputs)] * self.pick(0, 1)
        attributes = {"strides": [stride] * 2, "dilations": [gap] * 2, "group": groups}
        y = self.op("Conv", self.x, weight, *bias, pads=[gap * (size // 2)] * 4, **attributes)
        return y, (outputs, *(-(-side // stride) for side in sides))

    def activation(self):
        kind = self.pick("Relu", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Elu", "clip", "swish")
        if kind == "swish":
            return self.op("Mul", self.x, self.op("Sigmoid", self.x)), self.shape
        if kind == "clip" and self.opset < 11:
            return self.op("Clip", self.x, min=0.0, max=6.0), self.shape
        if kind == "clip":
            return self.op("Clip", self.x, *(np.array(b, np.float32) for b in (0, 6))), self.shape
        return self.op(kind, self.x), self.shape

    def affine(self):
        shape = self.pick((), (self.channels, *[1] * (len(self.shape) - self.axis)))
        kind = self.pick("Add", "Sub", "Mul", "Div")
        return self.op(kind, self.x, self.noise(*shape, mean=1.2)), self.shape

    def norm(self):
        gain, shift = self.noise(self.channels, mean=1), self.noise(self.channels)
        if len(self.shape) < 3 and self.opset >= 17:
            return self.op("LayerNormalization", self.x, gain, shift), self.shape
        if len(self.shape) == 2:
            return self.op("Softmax", self.x, axis=2), self.shape
        return self.op("BatchNormalization", self.x, gain, shift, -shift, gain**2), self.shape

    def join(self):
        other, shape = self.pick(*self.seen)
        if len(shape) == len(self.shape) and self.widened(shape[self.axis - 1]) == shape:
            if shape == self.shape and self.pick(0, 1, 1):
                return self.op(self.pick("Add", "Add", "Sub", "Max"), self.x, other), shape
            total = self.channels + shape[self.axis - 1]
            return self.op("Concat", self.x, other, axis=self.axis), self.widened(total)
        return self.x, self.shape

    def gate(self):
        if self.channels % 2:
            return self.x, self.shape
        count = {"num_outputs": 2} if self.opset >= 18 else {}
        a, b = self.op("Split", self.x, axis=self.axis, outputs=2, **count)
        return self.op("Mul", a, self.op("Sigmoid", b)), self.widened(self.channels // 2)

    def branch(self):
        """Both sides of an If hold a layer of their own."""
        if len(self.shape) == 3 or self.opset < 9:
            return self.x, self.shape
        sides, outer = {}, (self.nodes, self.weights)
        for side in ("then_branch", "else_branch"):
            self.nodes, self.weights = [], []
            y = self.op("MatMul", self.x, self.matrix(self.channels, 32))
            result = helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, None)
            sides[side] = helper.make_graph(self.nodes, side, [], [result], self.weights)
        self.nodes, self.weights = outer
        bound = np.array(self.pick(-1e6, 1e6), np.float32)
        condition = self.op("Greater", self.op("ReduceMax", self.x, keepdims=0), bound)
        return self.op("If", condition, **sides), self.widened(32)

    def special(self):
        """What only one layout has."""
        if len(self.shape) == 1:
            return self.dense()
        return self.pick(*[(self.recur, self.attend), (self.pool, self.enlarge)][self.axis == 1])()

    def recur(self):
        kind, gates = self.pick(("LSTM", 4), ("GRU", 3), ("RNN", 1))
        units, ways = self.pick(16, 32), self.pick(1, 2)
        weights = [
            np.stack([self.matrix(rows, gates * units).T / 2 for _ in range(ways)])
            for rows in (self.channels, units)
        ]
        bias = [self.noise(ways, 2 * gates * units)] * self.pick(0, 1)
        steps = self.op("Transpose", self.x, perm=[1, 0, 2])
        direction = self.pick("forward", "reverse") if ways == 1 else "bidirectional"
        y = self.op(kind, steps, *weights, *bias, hidden_size=units, direction=direction)
        return self.reshape(self.op("Transpose", y, perm=[2, 0, 1, 3]), self.shape[0], ways * units)

    def attend(self):
        tokens, heads = self.shape[0], []
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]):
            y = self.op("MatMul", self.x, self.matrix(self.channels, 32) / 2)
            heads.append(self.op("Transpose", self.reshape(y, tokens, 4, 8)[0], perm=order))
        shares = self.op("Softmax", self.op("MatMul", *heads[:2]), axis=3)
        mixed = self.op("Transpose", self.op("MatMul", shares, heads[2]), perm=[0, 2, 1, 3])
        return self.reshape(mixed, tokens, 32)

    def pool(self):
        kind = self.pick("MaxPool", "AveragePool")
        return self.op(kind, self.x, kernel_shape=[3, 3], pads=[1] * 4), self.shape

    def enlarge(self):
        weight = self.matrix(self.channels, 16 * 4).reshape(-1, 16, 2, 2)
        return self.op("ConvTranspose", self.x, weight), (16, *(n + 1 for n in self.shape[1:]))

    def relayout(self):
        if len(self.shape) == 1:
            return self.x, self.shape
        if len(self.shape) == 2:
            return self.pick(
                lambda: (self.op("Gather", self.x, np.array(0), axis=1), self.shape[1:]),
                lambda: (self.op("Transpose", self.x, perm=[0, 2, 1]), self.shape[::-1]),
            )()
        if self.pick(0, 1):
            return self.op("Flatten", self.op("GlobalAveragePool", self.x)), self.shape[:1]
        y, shape = self.reshape(self.x, self.channels, self.shape[1] * self.shape[2])
        return self.op("Transpose", y, perm=[0, 2, 1]), shape[::-1]

    def take(self, step):
        self.x, self.shape = step()
        self.seen.append((self.x, self.shape))


def random_model(seed, samples=160):
    """A model and its inputs. Besides its last value, it may give one from the middle."""
    walk = LayerwiseCalibrator(seed)
    others = ("activation", "activation", "affine", "norm", "join", "join", "gate", "branch")
    for _ in range(walk.pick(2, 3, 4)):
        walk.take(walk.layer)
        for _ in range(walk.pick(1, 2, 3)):
            walk.take(getattr(walk, walk.pick(*others, "special", "special", "relayout")))
    walk.take(walk.layer)
    ends = dict([walk.seen[-1], *[walk.pick(*walk.seen[1:])] * walk.pick(0, 0, 1)])
    inputs, outputs = (
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["N", *s]) for n, s in values]
        for values in (walk.seen[:1], ends.items())
    )
    opsets = [helper.make_opsetid("", walk.opset)]
    model = helper.make_model(
        helper.make_graph(walk.nodes, f"random{seed}", inputs, outputs, walk.weights),
        opset_imports=opsets,
        ir_version=max(helper.find_min_ir_version_for(opsets), 4),
    )
    return model, {"x": walk.noise(samples, *walk.seen[0][1], scale=1)}
