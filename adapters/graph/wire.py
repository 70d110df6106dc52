"""Reading and writing a model's large weights in place.

onnx can do that only for external data. It copies the weights of a single file three times each way.
"""

from collections.abc import Iterator, Mapping
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy
from google.protobuf.message import DecodeError
from onnx import ModelProto, StringStringEntryProto, TensorProto, helper

LARGE = 2**16  # bytes
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the fields that lead from a model to a weight's bytes
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
_ALIGNMENT = 8


class _Field(NamedTuple):
    number: int | None  # of one that holds bytes or a message
    start: int
    content: int  # where that starts
    end: int


def write(file: BinaryIO, model: ModelProto, weights: Mapping[str, numpy.ndarray]) -> None:
    """`model`, which is used up, with these as further initializers. Blank comments align them, to be mapped."""
    nodes = model.graph.SerializeToString()
    model.ClearField("graph")
    headings = []
    for name, weight in weights.items():
        tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(weight.dtype), dims=weight.shape)
        headings.append(_aligned(tensor, _RAW_DATA, weight.nbytes, within=_INITIALIZER))
    size = len(nodes) + sum(map(len, headings)) + sum(weight.nbytes for weight in weights.values())
    file.write(_aligned(model, _GRAPH, size))
    for heading, weight in zip(headings, weights.values(), strict=True):
        file.write(heading)
        file.write(numpy.ascontiguousarray(weight, weight.dtype.newbyteorder("<")).view(numpy.uint8).data)
    file.write(nodes)


def _aligned(message: ModelProto | TensorProto, number: int, size: int, within: int | None = None) -> bytes:
    """All that comes before the `size` bytes of the message's last field."""
    while True:
        start = message.SerializeToString() + _heading(number, size)
        start = start if within is None else _heading(within, len(start) + size) + start
        if not size or len(start) % _ALIGNMENT == 0:
            return start
        message.doc_string += " "


def _heading(number: int, size: int) -> bytes:
    encoded = bytearray([number << 3 | _SIZED])
    while size > 0x7F:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def outline(path: Path) -> bytes:
    """The model, with its large weights as external data in this very file."""
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:

        def within(start: int, end: int, route: tuple[int, ...]) -> Iterator[bytes]:
            last = b""  # so that it overrides any location that the tensor states
            for field in _fields(data, start, end):
                if field.number != route[0] or field.end - field.content < LARGE:
                    yield data[field.start : field.end]
                elif route[1:]:
                    inner = b"".join(within(field.content, field.end, route[1:]))
                    yield _heading(route[0], len(inner)) + inner
                else:
                    place = {"location": path.name, "offset": field.content, "length": field.end - field.content}
                    entries = [StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
                    last = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString()
            yield last

        return b"".join(within(0, len(data), (_GRAPH, _INITIALIZER, _RAW_DATA)))


def _fields(data: mmap, start: int, end: int) -> Iterator[_Field]:
    """Of the message that lies there. Raises `DecodeError` if none does."""
    while start < end:
        tag, content = _varint(data, start, end)
        if tag & 7 == _SIZED:
            size, content = _varint(data, content, end)
        elif tag & 7 == _VARINT:
            size = _varint(data, content, end)[1] - content
        else:
            size = _FIXED_BYTES.get(tag & 7, end)
        if tag < 8 or content + size > end:
            raise DecodeError("not a message")
        yield _Field(tag >> 3 if tag & 7 == _SIZED else None, start, content, content + size)
        start = content + size


def _varint(data: mmap, start: int, end: int) -> tuple[int, int]:
    value = 0
    for place, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise DecodeError("not a number")
