"""Times each command of the installed marvin-tools on a small input, and on one of ten times the usual size.

python3 -m tools.benchmark.tool_times FOLDER, with marvin on PATH, fills that folder with 8 GB and prints a table.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from ..marvin_tools import write_records
from ..marvin_tools.nets import Net


@dataclass(frozen=True)
class Size:
    photos: int
    items: int
    layers: int
    channels: int
    rows: int
    patch_files: int


# Usual are 1,000 photos, Fashion-MNIST, ResNet-50's layers and weights, 10,000 rows of a log and 16 files of patches.
SIZES = {"small": Size(20, 1000, 3, 32, 100, 4), "large": Size(10_000, 600_000, 530, 232, 100_000, 160)}


def write_inputs(size: Size) -> None:
    random = np.random.default_rng(0)
    photo = Image.fromarray(random.integers(0, 256, (125, 167, 3), np.uint8)).resize((500, 375))
    for i in range(size.photos):
        Path(f"photos/{i % 10}").mkdir(parents=True, exist_ok=True)
        photo.save(f"photos/{i % 10}/{i}.jpg", quality=90)
    np.save("items.npy", random.integers(0, 256, (size.items, 28, 28), np.uint8))
    np.save("labels.npy", np.arange(size.items) % 10)

    net = Net()
    x = net.add_input("data", (1, size.channels, 14, 14))
    weight = random.standard_normal((size.channels, size.channels, 3, 3), np.float32)
    for _ in range(size.layers):
        x = net.add("Convolution", "conv", [x], x.shape, num_output=size.channels, window=3, padding=1, bias_term=False)
        net.set_weights(x, weight=weight)
        x = net.add("Activation", "relu", [x], x.shape)
    net.save(Path("net.json"), Path("net.marvin"))

    rows = "".join(f"{i},train,loss,{random.random()},{random.random()}\n" for i in range(size.rows))
    Path("log.csv").write_text("iteration,phase,layer,loss,accuracy\n" + rows)
    for i in range(size.patch_files):
        write_records(f"top/{i}.tensor", [("", patch) for patch in random.random((9, 3, 51, 51), "f4")])


def commands(size: Size) -> Iterator[tuple[str, str, str]]:
    """Each tool, its input in words, and its command line."""
    net = f"{size.layers} convolutions, {size.layers * size.channels**2 * 36 / 1e6:,.1f} MB"
    copy = "import marvin_tools as m; m.write_records('copy.marvin', m.read_records('net.marvin'))"
    yield "`read_records`, `write_records`", net, f'{sys.executable} -c "{copy}"'
    yield "`pack`", f"{size.photos:,} JPEGs of 500 x 375", "marvin-tools pack photos packed"
    yield "`pack`", f"{size.items:,} arrays of 28 x 28", "marvin-tools pack items.npy arrays --labels labels.npy"
    yield "`export`", net, "marvin-tools export net.json net.marvin net.onnx"
    yield "`import`", net, "marvin-tools import net.onnx imported"
    yield "`curves`", f"{size.rows:,} rows", "marvin-tools curves log.csv curves.png"
    yield "`filters`", f"{size.channels} of {size.channels} x 3 x 3", "marvin-tools filters net.marvin filters.png"
    yield "`patches`", f"{size.patch_files} files of 9", "marvin-tools patches top/*.tensor patches.png"
    yield "`diagram`", f"{2 * size.layers:,} layers", "marvin-tools diagram net.json net.png"


def cost(command: str) -> tuple[float, float]:
    """The processor seconds of all its processes, and the peak megabytes of the largest."""
    _, status, usage = os.wait4(subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL).pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    root, halves = Path(sys.argv[1]).resolve(), []
    for name, size in SIZES.items():
        (root / name).mkdir(parents=True)
        os.chdir(root / name)
        with ProcessPoolExecutor(1) as worker:  # A child's peak memory starts at its parent's.
            worker.submit(write_inputs, size).result()
        halves.append([(tool, words, *min(cost(line) for _ in range(3))) for tool, words, line in commands(size)])
    print("| Tool | Small input | s | Large input | s | MB |\n|---|---|---|---|---|---|")
    for (tool, small, short, _), (_, large, long, megabytes) in zip(*halves, strict=True):
        print(f"| {tool} | {small} | {short:.1f} | {large} | {long:.1f} | {megabytes:.0f} |")


if __name__ == "__main__":
    main()
