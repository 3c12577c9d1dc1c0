"""What can be packed: a folder of photos, a list of them, an IDX file or an array."""

import gzip
import math
import os
import re
import struct
import sys
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import tensors
from .files import Error, locate
from .photos import SUFFIXES
from .tensors import Array

IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))(?:[\s,]+(.+))?", re.IGNORECASE)


@dataclass
class Source:
    items: Array | list[Path]
    labels: Array | None  # Class names or numbers, or maps of numbers.


def photos_under(folder: Path, strays: Counter[str], above: tuple[Path, ...] = ()) -> list[Path]:
    if (real := folder.resolve()) in above:
        raise Error(f"{folder} is a link to a folder that holds it")
    found = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            found += photos_under(folder / entry.name, strays, (*above, real))
        elif entry.name.lower().endswith(SUFFIXES):
            found.append(folder / entry.name)
        else:
            strays[Path(entry.name).suffix or entry.name] += 1
    return found


def read_folder(folder: Path) -> Source:
    strays: Counter[str] = Counter()
    paths = photos_under(folder, strays)
    if strays:
        kinds = ", ".join(f"{count} {kind}" for kind, count in strays.most_common())
        print(f"Passed over files of other formats in {folder}: {kinds}", file=sys.stderr)
    places = [path.parts[len(folder.parts) :] for path in paths]
    loose = [path for path, place in zip(paths, places, strict=True) if len(place) == 1]
    if len(loose) == len(paths):
        return Source(paths, None)
    if loose:
        raise Error(f"{loose[0]} has no class, as it is in no subfolder")
    labels = np.array([place[0] for place in places])
    if "train" in labels and set(labels) <= {"train", "test", "val", "valid", "validation"}:
        raise Error(f"{folder} holds splits, not classes: pack {folder / 'train'}, and name the other with --test")
    return Source(paths, labels)


def read_list(path: Path) -> Source:
    paths, labels = [], []
    for number, line in enumerate(path.read_text("utf-8-sig", "surrogateescape").splitlines(), 1):
        if not line.strip():
            continue
        match = LISTED.fullmatch(line.strip())
        if not match:
            raise Error(f"{path}:{number}: expected an image's path and then its class, not {line[:80]!r}")
        paths.append(locate(match[1], path))
        labels.append(match[2])
        if (labels[0] is None) != (match[2] is None):
            raise Error(f"{path}:{number}: either every line has a class, or none has")
    if not any(labels):
        return Source(paths, None)
    are_numbers = all(re.fullmatch(r"\d{1,9}", label) for label in labels)
    return Source(paths, np.array(labels, int if are_numbers else str))


def read_idx(path: Path) -> Array:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        zero, type_id, rank = struct.unpack_from(">HBB", content)
        if zero != 0 or type_id not in IDX_TYPES:
            raise ValueError("it does not start as one")
        shape = struct.unpack_from(f">{rank}I", content, 4)
        values = np.frombuffer(content, IDX_TYPES[type_id], offset=4 + 4 * rank)
        if values.size != math.prod(shape):
            raise ValueError(f"it holds {values.size} numbers for the shape {list(shape)}")
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
        raise Error(f"{path} is not named .txt, .csv, .npy or .tensor, and is no whole IDX file: {error}") from error
    return values.reshape(shape)


def read_array(path: Path) -> Array:
    array = tensors.read(path) if path.suffix in (".npy", ".tensor") else read_idx(path)
    if array.ndim == 0 or array.size == 0:
        raise Error(f"{path} holds no items: its shape is {list(array.shape)}")
    return array


def channels_first(array: Array, channels: str | None) -> Array:
    if channels is None:
        few = [array.ndim > 3 and array.shape[axis] <= 4 for axis in (min(1, array.ndim - 1), -1)]
        if all(few) or (not any(few) and array.ndim > 4):
            raise Error(f"say with --channels where the channels of the shape {list(array.shape)} are")
        channels = "first" if few[0] else "last" if few[1] else "none"
    return (
        array[:, None]
        if channels == "none" or array.ndim == 1
        else np.moveaxis(array, 1 if channels == "first" else -1, 1)
    )


def read_source(path: Path, label_file: Path | None, channels: str | None) -> Source:
    if path.is_dir():
        source = read_folder(path)
    elif path.suffix in (".txt", ".csv"):
        source = read_list(path)
    else:
        array = read_array(path)
        if array.dtype.kind not in "biuf":
            raise Error(f"{path} holds {array.dtype}, not real numbers")
        source = Source(channels_first(array, channels), None)
    if len(source.items) == 0:
        raise Error(f"there are no images in {path}")
    if label_file:
        source.labels = read_array(label_file)
        if len(source.labels) != len(source.items):
            raise Error(f"{label_file} has {len(source.labels)} labels for the {len(source.items)} items of {path}")
    return source
