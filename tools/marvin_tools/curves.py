"""Loss and accuracy over a training run, from its CSV log."""

import csv
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator

from .figures import figure, printable
from .files import Error
from .tensors import Array

COLUMNS = ("iteration", "phase", "layer", "loss", "accuracy")
COLOURS = {"train": "#0072b2", "test": "#d55e00"}


def read_log(path: Path) -> dict[str, dict[str, Array]]:
    """By layer and phase: rows of iteration, loss and accuracy. A line that is still being written is left out."""
    *lines, _ = path.read_text("utf-8", "replace").split("\n")
    if not lines or tuple(lines[0].split(",")[: len(COLUMNS)]) != COLUMNS:
        raise Error(f"{path} is not a training log, whose columns start with {','.join(COLUMNS)}")
    rows: dict[str, dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    reader = csv.reader(lines[1:])
    try:
        for iteration, phase, layer, loss, accuracy, *_ in filter(None, reader):
            rows[layer][phase].append([float(iteration), float(loss), float(accuracy or "nan")])
    except (ValueError, csv.Error) as error:
        raise Error(f"{path}:{reader.line_num + 1}: {error}") from error
    if not rows:
        raise Error(f"{path} has no rows yet")
    # The log puts an apostrophe before a name that a spreadsheet would take for a formula.
    return {re.sub("^'(?=[=+@-])", "", name): {p: np.array(r) for p, r in own.items()} for name, own in rows.items()}


def curves(log: Path, picture: Path) -> None:
    layers = read_log(log)
    scored = [name for name, own in layers.items() if any(np.isfinite(rows[:, 2]).any() for rows in own.values())]
    columns = 2 if scored else 1
    with figure(picture, 5.5 * columns, 3.6 * len(layers), "constrained") as drawing:
        for row, (name, phases) in enumerate(layers.items()):
            for column, measure in enumerate(("loss", "accuracy")[: 1 + (name in scored)], 1):
                axes = drawing.add_subplot(len(layers), columns, row * columns + column)
                for phase, rows in sorted(phases.items(), reverse=True):
                    style = "o-" if len(rows) <= (40 if phase == "test" else 1) else "-"
                    label = printable(f"{phase}, last {rows[-1, column]:.4g}")
                    axes.plot(rows[:, 0], rows[:, column], style, markersize=4, color=COLOURS.get(phase), label=label)
                title = measure.capitalize() + (f" of {printable(name)}" if len(layers) > 1 else "")
                axes.set(xlabel="iteration", title=title)
                axes.set_ylim(*((-0.02, 1.02) if measure == "accuracy" else (min(0, axes.dataLim.ymin), None)))
                axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
                axes.grid(alpha=0.3)
                axes.legend(loc="upper right" if measure == "loss" else "lower right")
