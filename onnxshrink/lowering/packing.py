"""Codes of less than a byte in a file, and the standard operators that unpack them.

All their inputs are constant, so onnxruntime runs them once, at load.

**Fixed width.** A code's place among the grid's levels is cut into fields of 4, 2 and 1 bits, and
each field of all codes is one uint8 tensor. So ``b`` bits take ``b / 8`` of a byte for any ``b``.

**Variable length** (Rice's code). Codes are ranked by how often they occur. The low bits of each
rank are stored at a fixed width, and the rest in unary: as runs of zeros in a bit string, each
ended by a one. The ones ahead of a bit tell whose it is, and a scatter counts each code's zeros.
NonZero would be simpler, but onnxruntime folds nothing whose size depends on the data.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.backends import Backend
from onnxshrink.graph.edit import Editor, ints
from onnxshrink.graph.meta import MetaKey
from onnxshrink.io.opset import opset
from onnxshrink.solve.grids import QuantParams
from onnxshrink.utils.arrays import Array

#: The first opset with arithmetic on uint8 and a scatter that adds, which unpacking needs.
OPSET = 16
_NODE_BYTES = 1000  # About what the operators for one tensor add to a file.
#: onnxruntime folds no tensor above 1 GiB, and unpacking takes four bytes for each entry.
_MOST_ENTRIES = 2**28 - 8
_COUNTED = 1 << 22  # Codes are counted this many at a time, since NumPy widens them to int64.
#: The small constants that the unpacking nodes of a graph share, by type, shape and content.
_CONSTANTS = MetaKey[dict[object, ir.Value] | None]("packing", None)


def _ranked(codes: Array) -> tuple[Array, Array, int, int]:
    """Plan Rice's code. Returns the byte values from most to least frequent, the rank of each
    byte value, the best number of low bits, and the total length in bits.
    """
    parts = np.array_split(codes.view(np.uint8).ravel(), 1 + codes.size // _COUNTED)
    counts = np.sum([np.bincount(part, minlength=256) for part in parts], axis=0)
    order = np.argsort(-counts, kind="stable")
    sizes = [int(counts[order] @ ((np.arange(256) >> low) + 1 + low)) for low in range(7)]
    table = order[: np.count_nonzero(counts)].astype(np.uint8).view(codes.dtype)
    return table, np.argsort(order).astype(np.uint8), int(np.argmin(sizes)), min(sizes)


def coded_bits(codes: Array) -> float:
    """The mean number of bits that these one-byte codes take in Rice's code."""
    return _ranked(codes)[3] / codes.size


class Packer:
    """Stores tensors in ``graph``, and puts what unpacks them ahead of its other nodes."""

    def __init__(self, editor: Editor, graph: ir.Graph, name: str, backend: Backend) -> None:
        self._backend = backend
        self._editor, self._graph, self._name, self._first = editor, graph, name, graph[0]

    def op(self, op_type: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        """Add a node. Unpacking takes many, so they have no names and share small constants."""
        values = [self._shared(x) if isinstance(x, np.ndarray) else x for x in inputs]
        node = self._editor.node(self._first, op_type, values, **attributes)
        node.name = ""  # For None, a copy would make up a name, which another node may have.
        return node.outputs[0]

    def _shared(self, array: Array) -> ir.Value:
        known = _CONSTANTS.get(self._graph) or {}
        if (key := (array.dtype, array.shape, array.tobytes())) not in known:
            known[key] = self._editor.constant(self._graph, array, "c")
            _CONSTANTS.set(self._graph, known)
        return known[key]

    def plain(self, array: Array) -> ir.Value:
        return self._editor.constant(self._graph, array, self._name)

    def scales(self, array: Array) -> ir.Value:
        """Float32 values, kept as bfloat16 if that holds them exactly."""
        short = array.astype(ir.DataType.BFLOAT16.numpy())
        exact = np.array_equal(short.astype(np.float32), array)
        if not exact or array.size < 32 or opset(self._editor.model) < OPSET:
            return self.plain(array)
        return self.op("Cast", self.plain(short), to=ir.DataType.FLOAT)

    def codes(self, codes: Array, grid: QuantParams) -> ir.Value:
        """A value that holds ``codes``, stored in as few bits as the grid allows."""
        if not grid.narrow or opset(self._editor.model) < OPSET:
            return self.plain(codes)
        table, bits, low = grid.levels, grid.bits * codes.size, grid.bits - 1
        if grid.coded:
            table, ranks, low, bits = _ranked(codes)
        if bits / 8 + _NODE_BYTES >= codes.nbytes or bits - low * codes.size > _MOST_ENTRIES:
            return self.plain(codes)
        if grid.coded:
            places = self._rice(ranks[codes.view(np.uint8).ravel()], low)
        else:
            ranks = np.zeros(256**codes.itemsize, np.uint8)  # Negative codes count from its end.
            ranks[table] = np.arange(len(table))
            places = self._fields(ranks[codes.ravel()], grid.bits)
        places = self.op("Reshape", places, ints(*codes.shape))
        return self.op("Gather", table, self.op("Cast", places, to=ir.DataType.INT32))

    def _rice(self, ranks: Array, low: int) -> ir.Value:
        """Store the ranks in Rice's code."""
        ends = np.cumsum((ranks >> low) + np.int64(1))
        string = np.zeros(ends[-1], np.uint8)
        string[ends - 1] = 1
        bits = self._field(string, 1)
        counted = self.op("Cast", bits, to=ir.DataType.INT32)
        owners = self.op("CumSum", counted, np.array(0, np.int64), exclusive=1)
        start = self.op("Expand", np.array(0, np.uint8), ints(len(ranks)))
        zeros = self.op("Sub", np.array(1, np.uint8), bits)
        lengths = self.op("ScatterElements", start, owners, zeros, reduction="add")
        return self._fields(ranks, low, lengths)

    def _fields(self, numbers: Array, bits: int, above: ir.Value | None = None) -> ir.Value:
        """The low ``bits`` of the numbers, appended to the bits of ``above``."""
        for width in (4, 2, 1):
            if bits & width:
                field = self._field(numbers >> (bits & width - 1) & (1 << width) - 1, width)
                if above is not None:
                    shifted = self.op("Mul", above, np.array(1 << width, np.uint8))
                    field = self.op("Add", shifted, field)
                above = field
        assert above is not None
        return above

    def _field(self, numbers: Array, width: int) -> ir.Value:
        """Store numbers of ``width`` bits. The first ones fill the top bits of all bytes."""
        shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
        parts = np.pad(numbers, (0, -len(numbers) % len(shifts))).reshape(len(shifts), -1)
        value = self.plain(np.bitwise_or.reduce(parts << shifts[::-1]))
        if self._backend.shifts_bytes:
            value = self.op("BitShift", value, shifts, direction="LEFT")
            value = self.op("BitShift", value, np.array(8 - width, np.uint8), direction="RIGHT")
        else:
            table = np.arange(256, dtype=np.uint8) << shifts >> 8 - width
            value = self.op("Gather", table, self.op("Cast", value, to=ir.DataType.INT32), axis=1)
        value = self.op("Reshape", value, ints(-1))
        if parts.size > len(numbers):
            value = self.op("Slice", value, ints(0), ints(len(numbers)))
        return value
