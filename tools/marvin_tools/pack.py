"""Writes a data set: tensors of items and of labels for training and testing, and the names of the classes."""

import os
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from . import tensors
from .files import Error, refuse_overwriting, replacing
from .photos import Decoder
from .sources import Source
from .tensors import Array, Shape

MOST_CLASSES = 1 << 24  # Labels are floats in the net.
SPLITS = ("train", "test")


@dataclass(frozen=True)
class DataSet:
    folder: Path

    @property
    def class_file(self) -> Path:
        return self.folder / "classes.txt"

    def path(self, split: str, kind: str) -> Path:
        return self.folder / f"{split}-{kind}.{'txt' if kind == 'files' else 'tensor'}"

    def all_paths(self) -> list[Path]:
        return [self.class_file, *(self.path(s, kind) for s in SPLITS for kind in ("images", "labels", "files"))]

    def images(self, split: str) -> Array:
        return tensors.read(self.path(split, "images"))

    def classes(self) -> list[bytes]:
        return self.class_file.read_bytes().splitlines()


@dataclass
class Split:
    source: Source
    rows: Array


def number_classes(sources: list[Source]) -> list[str]:
    """Turns the labels into class numbers, with an axis for the channel. Returns the names."""
    labels = [source.labels for source in sources if source.labels is not None]
    if len({array.dtype.kind in "US" for array in labels}) > 1:
        raise Error("one source's labels are names and the other's are numbers")
    distinct = np.unique(np.concatenate([np.unique(piece) for array in labels for piece in tensors.pieces(array)]))
    are_names = distinct.dtype.kind in "US"
    if are_names:
        names = [os.fsdecode(name) for name in distinct.tolist()]
        if unknown := np.setdiff1d(distinct, labels[0]).tolist():
            raise Error(f"the training data lacks the test data's class {unknown[0]!r}")
    elif bad := [n for n in distinct.tolist() if isinstance(n, complex) or not 0 <= n < MOST_CLASSES or n % 1]:
        raise Error(f"the label {bad[0]} is not a class number from 0")
    else:
        names = [str(number) for number in range(int(distinct[-1]) + 1)]
    for source in sources:
        if source.labels is not None:
            numbers = np.searchsorted(distinct, source.labels) if are_names else source.labels
            source.labels = with_channel(numbers.astype(np.min_scalar_type(len(names) - 1), copy=False), source)
    return names


def with_channel(labels: Array, source: Source) -> Array:
    if labels.size == len(labels):
        return labels.reshape(-1, 1)
    spatial = () if isinstance(source.items, list) else source.items.shape[2:]
    if labels.shape[1:] not in (spatial, (1, *spatial), (*spatial, 1)):
        raise Error(f"the labels are {list(labels.shape)}: neither a class for each item, nor one for each position")
    return labels.reshape(-1, 1, *spatial)


def hold_out(source: Source, share: float) -> dict[str, Split]:
    """That share of each class is for testing, and the same items every time. Each class keeps one for training."""
    if source.labels is None:
        return {"test": Split(source, np.arange(len(source.items)))}
    count = len(source.labels)
    classes = source.labels.ravel() if source.labels.size == count else np.zeros(count, int)
    order = np.lexsort((np.random.RandomState(0).permutation(count), classes))
    is_held = np.zeros(count, bool)
    for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        is_held[members[: min(max(round(share * len(members)), share > 0), len(members) - 1)]] = True
    rows = {"train": np.flatnonzero(~is_held), "test": np.flatnonzero(is_held)}
    return {name: Split(source, chosen) for name, chosen in rows.items() if len(chosen)}


def write_photos(file: BinaryIO, paths: list[Path], shape: Shape, title: str) -> None:
    file.write(tensors.header("", np.dtype(np.uint8), (len(paths), *shape)))
    faults = []
    with ExitStack() as stack:
        workers = ProcessPoolExecutor()
        stack.callback(workers.shutdown, cancel_futures=True)
        decoded = workers.map(Decoder(shape), paths, chunksize=min(32, 1 + len(paths) // 256))
        for planes in tqdm(decoded, title, len(paths), leave=False, unit="image", disable=None):
            if isinstance(planes, str):
                faults.append(planes)
            else:
                file.write(planes)
    if faults:
        raise Error("\n  ".join(["nothing was packed, as these images cannot be read:", *faults]))


def holds_bytes(array: Array) -> bool:
    if array.dtype.kind == "f" and not all(np.isfinite(piece).all() for piece in tensors.pieces(array)):
        raise Error("the items hold NaN or infinity")
    return array.dtype == np.uint8 or all(np.array_equal(p, p.clip(0, 255) // 1) for p in tensors.pieces(array))


def write_array(file: BinaryIO, array: Array, rows: Array, title: str) -> np.dtype[np.generic]:
    """As uint8, unless that would change a value."""
    dtype = np.dtype(np.uint8) if holds_bytes(array) else array.dtype.newbyteorder("<")
    file.write(tensors.header("", dtype, (len(rows), *array.shape[1:])))
    chunks = np.array_split(rows, 1 + len(rows) * array[0].nbytes // tensors.MAPPED_BYTES)
    for chunk in tqdm(chunks, title, leave=False, unit="block", disable=None):
        file.write(array[chunk].astype(dtype, copy=False).tobytes())
    return dtype


def lines(texts: Iterable[str | Path]) -> bytes:
    encoded = [os.fsencode(text) for text in texts]
    if broken := [text for text in encoded if len((text + b".").splitlines()) > 1]:
        raise Error(f"the name {os.fsdecode(broken[0])!r} holds a line break")
    return b"".join(text + b"\n" for text in encoded)


def pack(source: Source, test: Source | float, data: DataSet, photo_shape: Shape, inputs: list[Path]) -> list[str]:
    """`test` is the test data, or the share to hold out. Returns a line about each thing written."""
    sources = [source, test] if isinstance(test, Source) else [source]
    shapes = [photo_shape if isinstance(each.items, list) else each.items.shape[1:] for each in sources]
    if len(set(shapes)) > 1:
        raise Error(f"the training items are {list(shapes[0])}, and the test items {list(shapes[1])}")
    if len({each.labels is None for each in sources}) > 1:
        raise Error("only one of the training and the test data has labels")
    classes = [] if source.labels is None else number_classes(sources)
    if isinstance(test, Source):
        splits = {name: Split(each, np.arange(len(each.items))) for name, each in zip(SPLITS, sources, strict=True)}
    else:
        splits = hold_out(source, test)

    paths = [data.class_file] if classes else []
    for name, split in splits.items():
        kinds = {"images": True, "labels": bool(classes), "files": isinstance(split.source.items, list)}
        paths += [data.path(name, kind) for kind, is_written in kinds.items() if is_written]
    refuse_overwriting(paths, inputs)
    if stale := [path for path in data.all_paths() if path.exists() and path not in paths]:
        raise Error(f"{stale[0]} would be left over from other data; remove it, or choose another folder")

    report = []
    with ExitStack() as stack:  # No file is replaced until all are written.
        files = {path: stack.enter_context(replacing(path)) for path in paths}
        for name, split in splits.items():
            items, images = split.source.items, data.path(name, "images")
            if isinstance(items, list):
                photos, dtype = [items[row] for row in split.rows], "uint8"
                files[data.path(name, "files")].write(lines(photos))
                write_photos(files[images], photos, photo_shape, name)
            else:
                dtype = write_array(files[images], items, split.rows, name).name
            if split.source.labels is not None:
                tensors.append(files[data.path(name, "labels")], "", split.source.labels[split.rows])
            report.append(f"{images}: {len(split.rows)} items of {list(shapes[0])}, {dtype}")
        if classes:
            files[data.class_file].write(lines(classes))
            report.append(f"{data.class_file}: {len(classes)} classes")
    return report
