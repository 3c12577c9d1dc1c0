"""Marvin's record format (.tensor and .marvin), implemented apart from the product so that each checks the other."""

import math
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np

# Indexed by the type id that starts a record.
TYPES = [np.dtype(code) for code in ("f2", "f4", "f8", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "S1", "?")]

Record = tuple[str, np.ndarray]
Tensors = dict[str, np.ndarray]


def encode(records: Iterable[Record]) -> bytes:
    content = bytearray()
    for name, array in records:
        text = name.encode()
        content += struct.pack("<BIi", TYPES.index(array.dtype), array.itemsize, len(text)) + text
        content += struct.pack(f"<i{array.ndim}i", array.ndim, *array.shape) + array.tobytes()
    return bytes(content)


def decode(content: bytes) -> list[Record]:
    """Strict, since it judges the product's output: stray or missing bytes raise."""
    records = []
    position = 0

    def take(layout: str) -> tuple:
        nonlocal position
        values = struct.unpack_from(layout, content, position)
        position += struct.calcsize(layout)
        return values

    while position < len(content):
        type_id, size, name_length = take("<BIi")
        assert size == TYPES[type_id].itemsize
        name, rank = take(f"<{name_length}si")
        shape = take(f"<{rank}i")
        (values,) = take(f"{size * math.prod(shape)}s")
        records.append((name.decode(), np.frombuffer(values, TYPES[type_id]).reshape(shape)))
    return records


def read_records(path: Path) -> list[Record]:
    return decode(path.read_bytes())


def read_array(path: Path) -> np.ndarray:
    if path.suffix == ".npy":
        return np.load(path)
    [(_, array)] = read_records(path)
    return array


def write_array(path: Path, array: np.ndarray) -> None:
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        path.write_bytes(encode([("", array)]))
