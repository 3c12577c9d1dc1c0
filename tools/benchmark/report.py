"""The results as Markdown, also those of a run that was cut short: python -m tools.benchmark.report FILE.json"""

import json
import statistics
import sys
from pathlib import Path

from .case import Result

TITLES = {"train": "Training", "infer": "Inference", "batch1": "Inference at batch 1"}
NAMES = {"marvin": "Marvin", "torch": "PyTorch", "jax": "JAX"}


def ratio(row: Result) -> float | None:
    """The better peer's time over ours. None if any failed, as the other might be the weaker peer."""
    runs = row["runs"]
    if len(runs) < 2 or any("error" in run for run in runs.values()):
        return None
    return float(min(run["ms"] for name, run in runs.items() if name != "marvin") / runs["marvin"]["ms"])


def table(rows: list[Result]) -> list[str]:
    names = [NAMES[name] for name in rows[0]["runs"]]
    header = ["Net", "Input", *(f"{name} ms" for name in names), "Ratio", *(f"{name} MiB" for name in names)]
    lines = [header, ["---", "---", *["--:"] * (len(header) - 2)]]
    ratios = [ratio(row) for row in rows]
    for row, speedup in zip(rows, ratios, strict=True):
        runs = row["runs"].values()
        times = ["failed" if "error" in run else f"{run['ms']:#.4g}".rstrip(".") for run in runs]
        memory = [f"{run['peak_bytes'] / 2**20:,.0f}" if "peak_bytes" in run else "" for run in runs]
        lines.append(
            [row["name"], "x".join(map(str, row["shape"])), *times, f"{speedup:.2f}" if speedup else "", *memory]
        )
    if known := list(filter(None, ratios)):
        title = "**Geometric mean**" + (f" of {len(known)}" if len(known) < len(rows) else "")
        blanks = [""] * len(names)
        lines.append([title, "", *blanks, f"**{statistics.geometric_mean(known):.2f}**", *blanks])
    return [f"| {' | '.join(line)} |" for line in lines]


def markdown(rows: list[Result]) -> str:
    lines = []
    for mode, title in TITLES.items():
        if chosen := [row for row in rows if row["mode"] == mode]:
            lines += [f"### {title}", "", *table(chosen), ""]
    lines += ["Ratio: the better peer's time over Marvin's. MiB: peak memory, without the data set.", ""]
    runs = [(row, NAMES[name], run) for row in rows for name, run in row["runs"].items()]
    lines += dict.fromkeys(f"- {run['device']}" for _, _, run in runs if "device" in run)
    lines += dict.fromkeys(f"- {name} {run['version']}" for _, name, run in runs if "version" in run)
    if differences := [run["difference"] for _, _, run in runs if "difference" in run]:
        lines.append(f"- Outputs differ from Marvin's by at most {max(differences):.2g} of their spread.")
    if any(row.get("overlap") for row in rows):
        lines.append("- Some were timed while other peers compiled.")
    for row, name, run in runs:
        lines += [
            f"- {name}, {row['name']}, {row['mode']}: {run[key]}" for key in ("error", "warning", "note") if key in run
        ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(markdown(json.loads(Path(sys.argv[1]).read_text())))
