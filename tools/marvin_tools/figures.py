"""What all pictures share: their style, and how they reach a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .files import Error, replacing

FORMATS = (".pdf", ".png", ".svg")
DPI = 110
LONGEST_SIDE = 2**15  # In pixels. Viewers refuse more.


def printable(name: str) -> str:
    """Control characters and stray bytes are spelled out, as no font or SVG file can hold them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


@contextmanager
def figure(path: Path, width: float, height: float, layout: str | None = None) -> Iterator[Figure]:
    """Sizes are in inches. Dollar signs in names stay as they are, and an SVG file keeps text as text."""
    if path.suffix.lower() not in FORMATS:
        raise Error(f"a picture's name ends in one of {', '.join(FORMATS)}, unlike {path}")
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        drawing = Figure((width, height))
        drawing.set_layout_engine(layout)  # type: ignore[arg-type, unused-ignore]
        yield drawing
        with replacing(path) as file:
            drawing.savefig(file, format=path.suffix[1:].lower(), dpi=min(DPI, LONGEST_SIDE / max(width, height)))
    print(f"Wrote {path}")
