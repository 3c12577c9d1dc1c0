#!/usr/bin/env python3
"""Loads, trains and tests every net file under a folder, unchanged, on random data. Prints a row for each."""

import argparse
import json
import math
import random
import re
import shlex
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

UINT8_TYPE_ID, CHAR_TYPE_ID = 3, 11
Layer = dict[str, Any]

# The shape of one item. The first pattern that is found in a file's name decides.
ITEM_SHAPES = {
    r"mean_224": (3, 224, 224),
    r"mean_227": (3, 227, 227),
    r"label480x640|segmentation/.*labels": (1, 480, 640),
    r"images480x640|segmentation/": (3, 480, 640),
    r"volumes/": (1, 32, 32, 32),
    r"text/.*symbols": (2, 28),
    r"text/": (2, 1),
    r"^labels.tensor": (117, 1, 1),
    r"label": (1,),
    r"modelnet": (1, 30, 30, 30),
    r"mnist|pairs/|sample/": (1, 28, 28),
    r"imagenet|places": (3, 256, 256),
}


class Failure(Exception):
    pass


def listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def bits(count: int) -> bytes:
    """Zeros and ones are valid as labels, and small enough as pixels for any learning rate."""
    return random.randbytes(count).translate(bytes([0, 1] * 128))


def tensor(shape: tuple[int, ...], values: bytes, type_id: int = UINT8_TYPE_ID) -> bytes:
    return struct.pack(f"<BIii{len(shape)}i", type_id, 1, 0, len(shape), *shape) + values


def random_items(name: str, count: int) -> bytes:
    for pattern, item in ITEM_SHAPES.items():
        if re.search(pattern, name):
            return tensor((count, *item), bits(count * math.prod(item)))
    raise Failure(f"ITEM_SHAPES has no pattern for {name}")


def files_for(layer: Layer, layers: list[Layer]) -> dict[str, bytes]:
    """One batch of each file that a layer reads."""
    count = max(other.get("batch_size", 1) for other in layers)
    names = listed(layer.get("file_data", [])) + listed(layer.get("file_label", []))
    files = {name: random_items(name, count) for name in names}
    files |= {name: random_items(name, 1) for name in listed(layer.get("file_mean", [])) if name}
    if "file_list" in layer:
        files |= {"photo.ppm": b"P6 64 48 255\n" + bits(64 * 48 * 3), layer["file_list"]: b"photo.ppm\n" * count}
    if "map2char" in layer:
        size = [other["num_output"] for other in layers if "num_output" in other][-1]
        files[layer["map2char"]] = tensor((size,), bytes(ord("a") + i % 26 for i in range(size)), CHAR_TYPE_ID)
    return files


def with_a_loss(layers: list[Layer]) -> list[Layer]:
    """A net for inference, changed so that `train` will write its fillers' values."""
    kept = [layer | {"phase": "TrainingTesting"} for layer in layers if layer.get("phase") != "Training"]
    last = listed(kept[-1]["out"])[-1]
    return [*kept, {"type": "Loss", "name": "loss", "in": [last, last], "mode": "EuclideanSSE"}]


def with_small_batches(layers: list[Layer], most: int) -> list[Layer]:
    """An LSTM's batch is its time axis, which other layers spell out."""
    if any(layer["type"] == "LSTM" for layer in layers):
        return layers
    return [
        layer | {"batch_size": min(layer["batch_size"], most)} if "batch_size" in layer else layer for layer in layers
    ]


def run_net(net: Path, folder: Path, arguments: argparse.Namespace, row: list[str]) -> None:
    """Appends a cell to `row` for each command that succeeds."""

    def marvin(*words: str | Path, under: str = "") -> str:
        device = [] if words[0] == "info" else ["--device", arguments.device]
        command = [*shlex.split(under), arguments.marvin, *words, *device]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode != 0:
            if under:
                print(f"{title}, under {under}:\n{done.stdout[:3000]}", file=sys.stderr)
            message = done.stderr.partition("error: ")[2].strip().replace(f"{net.parent}/", "")
            raise Failure(f"{words[0]}: {message or f'exit status {done.returncode}'}")
        return done.stdout

    title = row[0].strip()
    blocks = json.loads(net.read_text())
    layers = blocks["layers"]
    if arguments.batch:
        layers = with_small_batches(layers, arguments.batch)
        net = folder / net.name
        net.write_text(json.dumps(blocks | {"layers": layers}))
    for layer in layers:
        for name, content in (files_for(layer, layers) if layer["type"].lower() in arguments.types else {}).items():
            path = (folder / name).resolve()
            if not path.is_relative_to(folder):
                raise Failure(f"{name} lies outside the working folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    row.append(f"{int(re.findall(r'parameters: ([0-9]+)', marvin('info', net))[-1]):>11,} parameters")
    trains = any(layer["type"] == "Loss" for layer in layers)
    training = ("train", str(net), "--set=train.max_iter=2", "--set=train.test_iter=1")
    if trains:
        marvin(*training, "--set=train.path=weights")
        row.append("trains")
    else:
        train = {"path": "weights", "max_iter": 0, "test_iter": 0}
        (folder / "fill.json").write_text(json.dumps({"train": train, "layers": with_a_loss(layers)}))
        marvin("train", "fill.json")
        row.append("no loss")
    marvin("test", net, "weights.marvin")
    row.append("tests")

    def check(number: int, tool: str) -> None:
        words = (*training, f"--set=train.path=under{number}") if trains else ("test", str(net), "weights.marvin")
        marvin(*words, under=tool)

    with ThreadPoolExecutor() as pool:
        checked = list(pool.map(check, range(len(arguments.under)), arguments.under))
    if checked:
        row.append(f"clean under {len(checked)}")


def report(net: Path, arguments: argparse.Namespace) -> tuple[bool, str]:
    """A net with a custom layer passes if the error names that layer's type."""
    row = [f"{net.relative_to(arguments.folder)!s:<50}"]
    with tempfile.TemporaryDirectory() as folder:
        try:
            run_net(net.resolve(), Path(folder).resolve(), arguments, row)
        except json.JSONDecodeError as error:
            return False, f"{row[0]}  FAILED: this script reads only strict JSON: {error}"
        except Failure as error:
            types = {layer["type"] for layer in json.loads(net.read_text())["layers"]}
            custom = any(kind.lower() not in arguments.types and kind in str(error) for kind in types)
            return custom, "  ".join([*row, "custom layer:" if custom else "FAILED:", str(error)[:200]])
    return True, "  ".join(row)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--marvin", type=Path, default=Path(__file__).resolve().parents[1] / "marvin")
    parser.add_argument("--device", default="0", help="cpu, or a GPU's number (default: 0)")
    parser.add_argument("--jobs", type=int, default=1, help="nets to run at once")
    parser.add_argument("--batch", type=int, help="lower each batch_size to this")
    parser.add_argument("--under", action="append", default=[], help="also run under this command; repeatable")
    arguments = parser.parse_args()
    arguments.marvin = arguments.marvin.resolve()
    nets = sorted(arguments.folder.rglob("*.json"))
    if not nets:
        parser.error(f"there are no .json files under {arguments.folder}")
    if not arguments.marvin.is_file():
        parser.error(f"there is no {arguments.marvin}: run ./compile.sh, or name the program with --marvin")
    registry = json.loads(subprocess.check_output([arguments.marvin, "layers", "--json"]))
    arguments.types = {entry["type"].lower() for entry in registry}

    failures = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for done in as_completed([pool.submit(report, net, arguments) for net in nets]):
            passed, row = done.result()
            print(row, flush=True)
            failures += not passed
    print(f"{len(nets) - failures} passed, {failures} failed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
