"""Records of .tensor and .marvin files. An .npy file serves wherever they do."""

import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .files import Error, replacing

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
StrPath: TypeAlias = str | os.PathLike[str]

# Indexed by the type id that starts a record.
TYPES = [np.dtype(f"<{code}") for code in ("f2", "f4", "f8", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "S1", "?")]
MAX_RANK = 8
MAPPED_BYTES = 16 << 20


def read(path: StrPath) -> Array:
    """The first record, which is the one that data layers read."""
    return next(_records(Path(path)))[1]


def read_records(path: StrPath) -> list[tuple[str, Array]]:
    """Every record with its name, which may be empty or repeated. A large file is mapped; changes never reach it."""
    return list(_records(Path(path)))


def write(path: StrPath, array: ArrayLike) -> None:
    write_records(path, [("", array)])


def write_records(path: StrPath, records: Mapping[str, ArrayLike] | Iterable[tuple[str, ArrayLike]]) -> None:
    """Each array keeps its type. The file is replaced only once the new one is whole."""
    named = list(records.items() if isinstance(records, Mapping) else records)
    is_npy = Path(path).suffix == ".npy"
    if not named or (is_npy and len(named) > 1):
        raise Error(f"{path} cannot hold {len(named)} arrays")
    with replacing(Path(path)) as file:
        if is_npy:
            return np.save(file, named[0][1], allow_pickle=False)
        for name, values in named:
            append(file, name, np.asarray(values))


def header(name: str, dtype: np.dtype[Any], shape: Shape) -> bytes:
    if dtype.newbyteorder("<") not in TYPES:
        raise Error(f"a tensor cannot hold the type {dtype}")
    if len(shape) > MAX_RANK or max(shape, default=0) >= 2**31:
        raise Error(f"a tensor has at most {MAX_RANK} axes, each shorter than 2^31, not the shape {list(shape)}")
    text = name.encode(errors="surrogateescape")
    start = struct.pack("<BIi", TYPES.index(dtype.newbyteorder("<")), dtype.itemsize, len(text))
    return start + text + struct.pack(f"<i{len(shape)}i", len(shape), *shape)


def append(file: BinaryIO, name: str, array: Array) -> None:
    file.write(header(name, array.dtype, array.shape))
    for piece in pieces(array):
        file.write(piece.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def pieces(array: Array) -> list[Array]:
    """Runs of items, so that a mapped array is never copied whole."""
    array = np.atleast_1d(array)
    step = max(1, MAPPED_BYTES // max(1, array[:1].nbytes))
    return [array[start : start + step] for start in range(0, len(array), step)]


def _records(path: Path) -> Iterator[tuple[str, Array]]:
    is_large = path.stat().st_size >= MAPPED_BYTES
    rest = np.memmap(path, np.uint8, "c") if is_large else np.fromfile(path, np.uint8)

    def take(count: int) -> Array:
        nonlocal rest
        if not 0 <= count <= len(rest):
            raise ValueError(f"it is cut short or damaged: {count} bytes are needed where {len(rest)} are left")
        taken, rest = rest[:count], rest[count:]
        return taken

    def integers(count: int) -> Shape:
        return struct.unpack(f"<{count}i", take(4 * count).tobytes())

    def record() -> tuple[str, Array]:
        type_id, size, name_length = struct.unpack("<BIi", take(9).tobytes())
        if type_id >= len(TYPES) or size != TYPES[type_id].itemsize:
            raise ValueError(f"this is not a tensor: there is no element type {type_id} of {size} bytes")
        name = take(name_length).tobytes().decode(errors="surrogateescape")
        (rank,) = integers(1)
        if not 0 <= rank <= MAX_RANK or min(shape := integers(rank), default=0) < 0:
            raise ValueError(f"the shape of {name!r} is damaged")
        return name, take(size * math.prod(shape)).view(TYPES[type_id]).reshape(shape)

    try:
        if rest[:6].tobytes() == np.lib.format.MAGIC_PREFIX:
            yield "", np.load(path, mmap_mode="c" if is_large else None)
            return
        yield record()
        # Some feature files end in zero bytes, as no record starts.
        while rest[:5].any() or rest.any():
            yield record()
    except ValueError as error:
        raise Error(f"{path}: {error}") from error
