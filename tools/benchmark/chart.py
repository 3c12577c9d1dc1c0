"""The ratios as a bar chart: python -m tools.benchmark.chart runs/benchmark.json > docs/speed.svg"""

import json
import sys
from html import escape
from pathlib import Path

from .case import Result
from .report import TITLES, ratio

LEFT, PANEL, ROW, TOP = 110, 290, 26, 58


def label(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def svg(rows: list[Result]) -> str:
    ratios = {(row["mode"], row["name"]): value for row in rows if (value := ratio(row))}
    modes, nets = (list(dict.fromkeys(keys)) for keys in zip(*ratios, strict=True))
    unit = (PANEL - 60) / max(1, *ratios.values())
    bottom = TOP + ROW * len(nets)
    parts = [label(10, 20, "Speed relative to the faster of PyTorch and JAX (dashed: equal)")]
    parts += [label(LEFT - 10, TOP + ROW * i + 14, net, 'text-anchor="end"') for i, net in enumerate(nets)]
    for (mode, net), value in ratios.items():
        x, y = LEFT + PANEL * modes.index(mode), TOP + ROW * nets.index(net)
        parts.append(f'<rect x="{x}" y="{y}" width="{value * unit:.0f}" height="18" fill="#5b9bd5"/>')
        parts.append(label(x + value * unit + 6, y + 14, f"{value:.2f}"))
    for i, mode in enumerate(modes):
        x = LEFT + PANEL * i
        parts.append(label(x, TOP - 10, TITLES[mode], 'font-weight="bold"'))
        parts.append(f'<path d="M{x + unit:.0f} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    size = f'width="{LEFT + PANEL * len(modes)}" height="{bottom + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>"])


if __name__ == "__main__":
    print(svg(json.loads(Path(sys.argv[1]).read_text())))
