"""Reading and writing a big one-file model a weight at a time.

Protobuf only parses and serialises whole messages, which takes two to three times their size. So
the two outer messages, the model and its graph, are taken apart and put together here.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxshrink.graph.paging import LARGE
from onnxshrink.graph.protos import serialize
from onnxshrink.graph.tensors import is_large, tensors_restored

#: A part of a file: plain bytes, or a tensor that stands for its raw ones.
type Piece = bytes | ir.TensorProtocol

_VARINT, _SIZED, _FIXED = 0, 2, {1: 8, 5: 4}  # The wire types.
_GRAPH = onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | _SIZED
_INITIALIZER = onnx.GraphProto.INITIALIZER_FIELD_NUMBER << 3 | _SIZED
_RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER << 3 | _SIZED


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError("A number has no end.")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def _field(tag: int, pieces: list[Piece]) -> list[Piece]:
    return [_varint(tag) + _varint(size_of(pieces)), *pieces]


def _rewritten(
    stream: BinaryIO, size: int, wanted: int, change: Callable[[int], list[Piece]]
) -> Iterator[Piece]:
    """The message that comes next. ``change`` reads and replaces each field of the wanted tag."""
    end = stream.tell() + size
    while (start := stream.tell()) < end:
        tag = _read_varint(stream)
        number = _read_varint(stream) if tag & 7 in (_VARINT, _SIZED) else 0
        length = number if tag & 7 == _SIZED else _FIXED.get(tag & 7, 0)
        if not tag or (stop := stream.tell() + length) > end:
            raise DecodeError("A field has no end.")
        if tag == wanted:
            yield from _field(tag, change(length))
        else:
            stream.seek(start)
            yield stream.read(stop - start)


def _with_initializers(
    stream: BinaryIO, size: int, change: Callable[[int], list[Piece]]
) -> list[Piece]:
    def graph(length: int) -> list[Piece]:
        return list(_rewritten(stream, length, _INITIALIZER, change))

    return list(_rewritten(stream, size, _GRAPH, graph))


def _joined(pieces: Iterable[Piece]) -> bytes:
    return b"".join(piece for piece in pieces if isinstance(piece, bytes))


def read_hollow(
    stream: BinaryIO, size: int, keep: Callable[[onnx.TensorProto, bytes | None], None]
) -> onnx.ModelProto:
    """The model with its large weights emptied, each of which ``keep`` is given first.

    Raw data comes beside its tensor, since protobuf would copy it twice.
    """

    def empty(length: int) -> list[Piece]:
        raw = b""

        def set_aside(length: int) -> list[Piece]:
            nonlocal raw
            raw = stream.read(length)
            return [raw] if length < LARGE else []

        fields = _rewritten(stream, length, _RAW_DATA, set_aside)
        tensor = onnx.TensorProto.FromString(_joined(fields))
        large = len(raw) >= LARGE or 4 * len(tensor.float_data) >= LARGE
        if large and not tensor.data_location:
            keep(tensor, raw or None)
            tensor = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0])
        return [tensor.SerializeToString()]

    return onnx.ModelProto.FromString(_joined(_with_initializers(stream, size, empty)))


def pieces_of(model: ir.Model) -> list[Piece]:
    """The model's file, without reading any large weight yet."""
    weights = {}
    with tensors_restored(model):
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value) is not None and is_large(tensor, LARGE):
                weights[name] = tensor
                empty = onnx.TensorProto(data_type=tensor.dtype.value, dims=tensor.shape.numpy())
                value.const_value = ir.serde.deserialize_tensor(empty)
        frame = serialize(model).SerializeToString()

    def fill(length: int) -> list[Piece]:
        tensor = onnx.TensorProto.FromString(stream.read(length))
        content = _field(_RAW_DATA, [weights[tensor.name]]) if tensor.name in weights else []
        return [tensor.SerializeToString(), *content]

    stream = io.BytesIO(frame)
    return _with_initializers(stream, len(frame), fill)
