"""Marvin's side: its time, and the output that the peers must match."""

import json
import struct
import subprocess
from pathlib import Path

import numpy as np

from .case import LEARNING_RATE, Case, Result
from .net import Shape


def run(marvin: Path, *arguments: object) -> str:
    done = subprocess.run([marvin, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise ValueError(f"marvin {arguments[0]} exited with {done.returncode}: {done.stderr.strip()[-500:]}")
    return done.stdout


def device_option(case: Case) -> str:
    return "--device=" + ("0" if case.device == "gpu" else "cpu")


def shape_option(response: str, shape: Shape) -> str:
    return f"--shape={response}={','.join(map(str, shape))}"


def measure(marvin: Path, case: Case) -> Result:
    net = case.net()
    options = ["--json", device_option(case), shape_option(net.data_names[0], net.shape)]
    if net.trains:
        items, _, *sizes = net.prediction_shape
        options += [shape_option(net.data_names[1], (items, 1, *sizes))] if sizes else []
        options += ["--set=train.solver=SGD", "--set=train.train_iter=1", f"--set=train.base_lr={LEARNING_RATE}"]
    result: Result = json.loads(run(marvin, "time", case.path, "--phase", "train" if net.trains else "test", *options))
    if result["skipped_updates"] > 0:
        result["warning"] = f"it skipped {result['skipped_updates']} updates"
    return result


def extract(marvin: Path, case: Case, folder: Path) -> None:
    """Writes expected.npy: the last response for the first item, which reaches the net without scale, mean or crop."""
    net = case.net()
    data, weights, plain_net = folder / "data.npy", folder / "weights.marvin", folder / "net.json"
    np.save(data, net.random_data()[:1])
    with weights.open("wb") as file:
        for name, array in net.random_weights().items():
            text = name.encode()
            file.write(struct.pack(f"<BIi{len(text)}si{array.ndim}i", 0, 2, len(text), text, array.ndim, *array.shape))
            array.tofile(file)
    source = {"type": "MemoryData", "name": "input", "phase": "Testing", "batch_size": 1, "file_data": [str(data)]}
    layers = [source | {"out": net.data_names[:1]}, *(node.layer for node in net.nodes.values())]
    plain_net.write_text(json.dumps({"test": {}, "layers": layers}))
    run(marvin, "extract", plain_net, weights, net.last_response, folder / "expected.npy", device_option(case))
    weights.unlink()
