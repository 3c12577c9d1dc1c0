"""Marvin's side: its time, and the output that the peers must match."""

import json
import subprocess
from pathlib import Path

import numpy as np

from ..marvin_tools import write_records
from .case import LEARNING_RATE, Case, Result
from .net import Net
from .node import Array, Layer


def run(marvin: Path, *arguments: object) -> str:
    done = subprocess.run([marvin, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise ValueError(f"marvin {arguments[0]} exited with {done.returncode}: {done.stderr.strip()[-500:]}")
    return done.stdout


def device_option(case: Case) -> str:
    return "--device=" + ("0" if case.device == "gpu" else "cpu")


def write_weights(net: Net, path: Path) -> Path:
    write_records(path, net.random_weights())
    return path


def write_data(net: Net, batch: dict[str, Array], folder: Path, items: int) -> list[str]:
    """A file for each output of the data layer, with the batch cut or repeated to that many items."""
    files = {name: folder / f"{net.phase}_{items}_{index}.npy" for index, name in enumerate(net.data_layer["out"])}
    for name, array in batch.items():
        if net.inputs[name].kind != "Data":
            keeps_axes = len(array) == net.shape[0] and array.ndim > 1 and net.inputs[name].kind == "Classes"
            array = array[:, None] if keeps_axes else array.reshape(net.shape[0], -1, 1)
        np.save(files[name], np.resize(array, (items, *array.shape[1:])))
    return list(map(str, files.values()))


def write_net(net: Net, path: Path, **data: object) -> Path:
    """The net's layers of one phase, behind a data layer with these settings."""
    source: Layer = {"type": "MemoryData", "name": "input", "phase": net.phase, "batch_size": net.shape[0]}
    train = {"path": str(path.with_suffix("")), "base_lr": LEARNING_RATE, "snapshot_iter": 0, "test_iter": 0}
    layers = [source | {"out": net.data_layer["out"]} | data, *net.layers]
    path.write_text(json.dumps({"train": train, "test": {}, "layers": layers}))
    return path


def measure(marvin: Path, case: Case, folder: Path) -> Result:
    net = case.net()
    data, (first, *others) = net.data_layer, net.inputs
    path, options = Path(case.path), ["--json", device_option(case)]
    # --shape makes up noise for the first output of a data set, and zeros for the rest, which suit only labels.
    if data["type"] in ("MemoryData", "DiskData") and all(net.inputs[name].kind == "Classes" for name in others):
        options.append(f"--shape={first}={','.join(map(str, net.shape))}")
        options += [f"--set={data['name']}.size_crop={list(net.shape[2:])}"] if "size_crop" in data else []
    else:
        path = write_net(
            net, folder / "timed.json", file_data=write_data(net, net.random_batch(), folder, net.shape[0])
        )
    if net.trains:
        options += ["--set=train.solver=SGD", "--set=train.train_iter=1", f"--set=train.base_lr={LEARNING_RATE}"]
        options += ["--set=train.clip_gradients=0"]
    result: Result = json.loads(run(marvin, "time", path, "--phase", "train" if net.trains else "test", *options))
    if result["skipped_updates"] > 0:
        result["warning"] = f"it skipped {result['skipped_updates']} updates"
    return result


def extract(marvin: Path, case: Case, folder: Path) -> None:
    """Writes expected.npy: the last response for the first items, which reach the net without scale, mean or crop.

    It times no plans, so several can share the GPU.
    """
    net = case.net()
    files = write_data(net, net.random_batch(), folder, net.checked_items())
    path = write_net(net, folder / "checked.json", file_data=files, batch_size=net.checked_items())
    weights = write_weights(net, folder / "weights.marvin")
    run(
        marvin,
        "extract",
        path,
        weights,
        net.last_response,
        folder / "expected.npy",
        device_option(case),
        "--deterministic",
    )
    weights.unlink()
