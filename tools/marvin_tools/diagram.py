"""A net as boxes and arrows, from its data at the top to its results at the bottom."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.path import Path as Outline

from .figures import figure, printable
from .program import Use

# Lengths are in inches.
LINE, LETTER, SPACE, ARROW = 0.15, 0.067, 0.16, 0.34
FOLLOWERS = ("Activation", "BatchNormalization", "Dropout", "GroupNormalization", "LRN")
COLOURS = {
    **dict.fromkeys(("Convolution", "Deconvolution"), "#cfe3f5"),
    **dict.fromkeys(("InnerProduct", "LSTM"), "#ddd3ef"),
    **dict.fromkeys(("Pooling", "ROIPooling", "Upsample"), "#d3ecd5"),
    **dict.fromkeys(("Concat", "ElementWise"), "#fbe8bf"),
    **dict.fromkeys(("Loss", "Softmax"), "#f8d5cf"),
}


@dataclass(eq=False)
class Box:
    """A layer with the followers that only it feeds. Without any, the place where an arrow passes a row."""

    uses: list[Use]
    sources: list["Box"]
    row: int = 0
    x: float = 0
    y: float = 0
    lines: list[str] = field(default_factory=list)
    is_shortcut: bool = False  # Its arrow goes round other readers of the same box.

    @property
    def width(self) -> float:
        return LETTER * max(map(len, self.lines)) + SPACE if self.lines else 0

    @property
    def height(self) -> float:
        return LINE * (len(self.lines) + 0.6)


def by(sizes: list[int] | tuple[int, ...]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


def summary(use: Use) -> str:
    settings, words = use.settings, [use.kind]
    if use.kind in ("Activation", "ElementWise", "Loss", "Pooling", "Upsample"):
        mode = settings["mode"].removeprefix("ElementWise_").split("_")[0]
        words = [mode] if use.kind == "Activation" else [use.kind, mode]
    if settings.get("global"):
        words.append("global")
    elif "window" in settings:
        words.append(by(np.broadcast_to(settings["window"], len(use.outputs[0].shape) - 2).tolist()))
        words += [f"stride {by(settings['stride'])}"] if set(settings["stride"]) - {1} else []
    words += [f"in {settings['group']} groups"] if settings.get("group", 1) > 1 else []
    words += ["(frozen)"] if use.parameters and not use.train_me else []
    return " ".join(words)


def boxes_of(uses: list[Use]) -> list[Box]:
    writers: dict[str, Box] = {}
    single = []
    for use in uses:
        single.append(Box([use], list(dict.fromkeys(writers[name] for name in use.inputs))))
        writers |= {output.name: single[-1] for output in use.outputs.values()}
    readers = Counter(source for box in single for source in box.sources)
    homes: dict[Box, Box] = {}
    for box in single:
        joins = box.uses[0].kind in FOLLOWERS and readers[box.sources[0]] == 1 and box.sources[0].sources
        homes[box] = homes[box.sources[0]] if joins else Box([], [homes[source] for source in box.sources])
        homes[box].uses += box.uses
    boxes = list(dict.fromkeys(homes.values()))
    for box in boxes:
        first, *followers = box.uses
        shapes = [f"{output.name}: {by(output.shape[1:])}" for output in box.uses[-1].outputs.values()]
        lines = [first.name, summary(first), *([", ".join(map(summary, followers))] if followers else []), *shapes]
        box.lines = [printable(line) for line in lines]
        box.row = max((source.row + 1 for source in box.sources), default=0)
    return boxes


def rows_of(boxes: list[Box]) -> list[list[Box]]:
    """Every arrow then joins neighbouring rows. Those from one box share their way down."""
    rows: list[list[Box]] = [[] for _ in range(1 + max(box.row for box in boxes))]
    ways = {box: [box] for box in boxes}
    readers = Counter(source for box in boxes for source in box.sources)
    for box in boxes:
        rows[box.row].append(box)
        for way in (ways[source] for source in box.sources):
            for row in range(way[-1].row + 1, box.row):
                way.append(Box([], [way[-1]], row, is_shortcut=readers[way[0]] > 1))
                rows[row].append(way[-1])
        box.sources = [ways[source][box.row - source.row - 1] for source in box.sources]
    return rows


def place(rows: list[list[Box]]) -> float:
    """Each box goes as near below its sources as its neighbours allow. Returns the height."""
    y = SPACE
    for row in rows:
        for box in row:
            near = [source for source in box.sources if not source.is_shortcut] or box.sources
            box.x = sum(source.x for source in near) / max(len(near), 1)
        row.sort(key=lambda box: (round(box.x, 6), not box.uses))
        groups: list[list[Box]] = []
        wishes = {box: box.x for box in row}
        for box in row:
            groups.append([box])
            while len(groups) > 1 and left(groups[-1][0]) < right(groups[-2][-1]) + SPACE:
                groups[-2:] = [side_by_side(groups[-2] + groups[-1], wishes)]
        height = max(box.height for box in row)
        for box in row:
            box.y = y + height / 2
        y += height + ARROW
    return y - ARROW + SPACE


def left(box: Box) -> float:
    return box.x - box.width / 2


def right(box: Box) -> float:
    return box.x + box.width / 2


def side_by_side(group: list[Box], wishes: dict[Box, float]) -> list[Box]:
    """Arrows give way to layers, which keeps the main line straight."""
    edge = 0.0
    for box in group:
        box.x, edge = edge + box.width / 2, edge + box.width + SPACE
    firm = [box for box in group if box.uses] or group
    shift = math.fsum(wishes[box] - box.x for box in firm) / len(firm)
    for box in group:
        box.x += shift
    return group


def diagram(uses: list[Use], picture: Path) -> None:
    boxes = boxes_of(uses)
    rows = rows_of(boxes)
    height = place(rows)
    low, high = min(left(row[0]) for row in rows) - SPACE, max(right(row[-1]) for row in rows) + SPACE
    reach = [max(box.height for box in row) / 2 for row in rows]
    curve = [Outline.MOVETO, Outline.LINETO, *[Outline.CURVE4] * 3, Outline.LINETO]
    arrows = []
    for box in (box for row in rows for box in row):
        for source in box.sources:
            start, end = source.y + reach[source.row], box.y - reach[box.row] - ARROW / 4
            bend = [(source.x, start), (source.x, (start + end) / 2), (box.x, (start + end) / 2), (box.x, end)]
            arrows.append(Outline([(source.x, source.y), *bend, (box.x, box.y)], curve))
    unit = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2
    corners = [unit * (box.width, box.height) + (box.x, box.y) for box in boxes]
    tip = np.array([(0, 0), (-0.035, -0.08), (0.035, -0.08)])
    heads = [tip + np.array((box.x, box.y - box.height / 2)) for box in boxes if box.sources]
    with figure(picture, high - low, height) as drawing:
        axes = drawing.add_axes((0, 0, 1, 1), xlim=(low, high), ylim=(height, 0))
        axes.set_axis_off()
        axes.add_collection(PathCollection(arrows, facecolors="none", edgecolors="#555555"), autolim=False)
        axes.add_collection(PolyCollection(heads, color="#555555"), autolim=False)
        fills = [COLOURS.get(box.uses[0].kind, "#eeeeee") for box in boxes]
        axes.add_collection(PolyCollection(corners, facecolors=fills, edgecolors="#555555"), autolim=False)
        for box in boxes:
            for number, line in enumerate(box.lines):
                y = box.y + LINE * (number - len(box.lines) / 2 + 0.75)
                axes.text(
                    box.x, y, line, ha="center", family="monospace", size=8, weight="normal" if number else "bold"
                )
