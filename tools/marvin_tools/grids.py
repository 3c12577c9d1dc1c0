"""Filters and patches, laid out as grids of small pictures."""

import math
from pathlib import Path

import numpy as np

from . import tensors
from .figures import DPI, figure, printable
from .files import Error
from .tensors import Array

WIDTH = 900  # In pixels, which small grids are enlarged towards.
MARGIN = 0.15  # In inches.
LINE = 0.3
LETTER = 0.09
PAPER = (205, 222, 240)  # Against white, the brightest cells of a grey tile would vanish.


def tiled(tiles: Array, columns: int, gap: int) -> Array:
    """[..., tiles, height, width, 1 or 3] becomes [..., height, width, 3], with paper between the tiles."""
    *outer, count, height, width, _ = tiles.shape
    rows, tall, wide = math.ceil(count / columns), height + gap, width + gap
    cells = np.full((*outer, rows * columns, tall, wide, 3), PAPER, np.uint8)
    cells[..., :count, :height, :width, :] = tiles
    sheet = cells.reshape(*outer, rows, columns, tall, wide, 3).swapaxes(-4, -3)
    return sheet.reshape(*outer, rows * tall, columns * wide, 3)[..., :-gap, :-gap, :]


def as_pictures(items: Array, low: Array, high: Array, is_bgr: bool) -> Array:
    """[items, channels, spatial...] becomes bytes of [items, height, width, colours], with `low` black, `high` white.

    Three channels are colours, and any others are tiles. The slices of a volume lie side by side.
    """
    shades = np.rint(255 * np.nan_to_num((items - low) / np.where(high > low, high - low, 1))).astype(np.uint8)
    volumes = shades.reshape(items.shape[:2] + (1,) * (5 - items.ndim) + items.shape[2:])
    if items.shape[1] == 3:
        volumes = np.moveaxis(volumes[:, ::-1] if is_bgr else volumes, 1, -1)[:, None]
    else:
        volumes = volumes[..., None]
    depth = volumes.shape[2]
    channels = tiled(volumes, depth if depth <= 7 else math.ceil(math.sqrt(depth)), 1)
    return tiled(channels, columns_for(channels[0]), 1)


def columns_for(tiles: Array) -> int:
    """Those that make the sheet about square."""
    count, height, width, _ = tiles.shape
    return int(min(count, math.ceil(math.sqrt(count * (height + 1) / (width + 1)))))


def show(sheets: list[tuple[str, Array]], picture: Path) -> None:
    """One below the other, each under its title, and enlarged by a whole factor so that all cells are equal."""
    zooms = [max(1, min(WIDTH // max(sheet.shape[:2]), 32)) for _, sheet in sheets]
    sizes = [np.array(sheet.shape[:2]) * zoom / DPI for (_, sheet), zoom in zip(sheets, zooms, strict=True)]
    width = 2 * MARGIN + max(*(size[1] for size in sizes), *(LETTER * len(title) for title, _ in sheets))
    top = height = MARGIN + sum(size[0] + LINE for size in sizes)
    with figure(picture, width, height) as drawing:
        drawing.set_facecolor("#" + bytes(PAPER).hex())
        for (title, sheet), (tall, wide) in zip(sheets, sizes, strict=True):
            top -= LINE + tall
            drawing.text(MARGIN / width, (top + tall + LINE / 4) / height, printable(title))
            axes = drawing.add_axes((MARGIN / width, top / height, wide / width, tall / height))
            axes.imshow(sheet, interpolation="none")
            axes.set_axis_off()


def gap_between(pictures: Array, items: Array) -> int:
    """Wider than the gaps within a picture, if it has any."""
    is_whole = pictures.shape[2] == items.shape[-1] and items.shape[1] in (1, 3)
    return max(1 if is_whole else 3, pictures.shape[2] // 24)


def filters(weight_file: Path, layer: str | None, is_bgr: bool, picture: Path) -> None:
    records = tensors.read_records(weight_file)
    # A normalisation's weight is [1, channels, 1...].
    layers = [
        (name.removesuffix(".weight"), array)
        for name, array in records
        if name.endswith(".weight") and 3 <= array.ndim <= 5 and array.size > array.shape[1]
    ]
    chosen = [(name, array) for name, array in layers if layer in (None, name)]
    if not chosen:
        known = ", ".join(name for name, _ in layers) or "no layer"
        raise Error(f"{weight_file} has no filters{f' for {layer!r}' if layer else ''}; it has those of {known}")
    name, weights = chosen[0][0], chosen[0][1].astype(np.float32)
    reach = np.abs(weights).max(axis=tuple(range(1, weights.ndim)), keepdims=True)
    reach[reach == 0] = 1
    pictures = as_pictures(weights, -reach, reach, is_bgr)
    title = f"{name}: {len(weights)} filters of {' x '.join(map(str, weights.shape[1:]))}; mid-grey is 0"
    show([(title, tiled(pictures, columns_for(pictures), gap_between(pictures, weights)))], picture)


def patches(files: list[Path], is_bgr: bool, picture: Path) -> None:
    sheets = []
    for path in files:
        records = [array for _, array in tensors.read_records(path)]
        shapes = {array.shape for array in records}
        if len(shapes) > 1 or not 2 <= records[0].ndim <= 4 or records[0].size == 0 or records[0].dtype.kind == "S":
            raise Error(f"{path} does not hold patches, which are all of one shape, [channels, spatial...]")
        items = np.array(records, np.float32)
        pictures = as_pictures(items, items.min(keepdims=True), items.max(keepdims=True), is_bgr)
        sheets.append((path.stem, tiled(pictures, min(len(items), 12), gap_between(pictures, items))))
    show(sheets, picture)
