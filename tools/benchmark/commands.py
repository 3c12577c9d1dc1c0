"""Times whole commands against `marvin time`, on random bytes in files. It needs no peer."""

import argparse
import json
import os
import pty
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from . import ours
from .net import Net, generator
from .operands import ROOT, parse_net, parse_program

BATCHES = 24
CROP_MARGIN = 32


def speeds_shown(marvin: Path, *arguments: object) -> list[int]:
    """The items per second on the progress bar, which counts from the end of the first batch."""
    ours_end, its_end = pty.openpty()
    shown = b""
    with subprocess.Popen([marvin, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=its_end) as process:
        os.close(its_end)
        with open(ours_end, "rb", buffering=0) as terminal, suppress(OSError):  # Reading fails once it has closed.
            while chunk := terminal.read(4096):
                shown += chunk
    speeds = [int(speed) for speed in re.findall(rb"(?:Training|Extracting) \[[^\r]*? (\d+) items/s", shown)]
    if process.returncode != 0 or not speeds or 0 in speeds[-2:]:
        raise ValueError(f"marvin {arguments[0]} exited with {process.returncode} after showing {shown[-300:]!r}")
    return speeds


class Commands:
    """Each public method measures one row: the figure, and what it is held against."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        _, path, shape = arguments.net
        self.marvin, self.seconds, self.folder = arguments.marvin, arguments.seconds, folder
        self.device = f"--device={arguments.device}"
        self.embedded = arguments.embedded and [arguments.embedded, arguments.device]
        self.training, self.testing = Net(path, shape, trains=True), Net(path, shape, trains=False)
        self.train_file = self._write_net(self.training, BATCHES)
        self.weights = ours.write_weights(self.testing, folder / "weights.marvin")

    def _write_net(self, net: Net, batches: int) -> Path:
        crops = "size_crop" in net.data_layer
        stored = (*net.shape[:2], *(size + CROP_MARGIN * crops for size in net.shape[2:]))
        images = [name for name, node in net.inputs.items() if node.kind == "Data"]
        batch = net.random_batch() | {
            name: generator(name).integers(256, size=stored, dtype=np.uint8) for name in images
        }
        return ours.write_net(
            net,
            self.folder / f"{net.phase}_{batches}.json",
            file_data=ours.write_data(net, batch, self.folder, batches * net.shape[0]),
            scale=[1 / 128 if name in images else 1 for name in net.data_layer["out"]],
            mean=[int(name in images) for name in net.data_layer["out"]],
            size_crop=net.shape[2:] if crops else [],
            mirror=net.data_layer.get("mirror", False),
        )

    def _time(self, *arguments: object) -> float:
        return float(json.loads(ours.run(self.marvin, "time", *arguments, "--json", self.device))["ms"])

    @cached_property
    def _iteration(self) -> float:
        return self._time(self.train_file)

    def _train(self, net_file: Path) -> float:
        iterations = max(4, round(self.seconds * 1000 / self._iteration))
        speeds = speeds_shown(self.marvin, "train", net_file, f"--set=train.max_iter={iterations}", self.device)
        return self.training.shape[0] * 1000 / speeds[-2:][0]  # The last one includes saving the solver's state.

    @cached_property
    def _from_memory(self) -> float:
        return self._train(self.train_file)

    def _extraction(self, net_file: Path) -> list[object]:
        return ["extract", net_file, self.weights, self.testing.last_response, self.folder / "out.npy", self.device]

    def train(self) -> tuple[float, float]:
        return self._from_memory, self._iteration

    def disk_data(self) -> tuple[float, float]:
        net, net_file = json.loads(self.train_file.read_text()), self.folder / "disk.json"
        net["layers"][0] |= {"type": "DiskData", "stream": True}  # Or data this small would stay on the GPU.
        net_file.write_text(json.dumps(net))
        return self._train(net_file), self._from_memory

    def deterministic(self) -> tuple[float, float]:
        return self._time(self.train_file, "--deterministic"), self._iteration

    def first_result(self) -> tuple[float, float]:
        """Leaves the new caches in use, so that `extract` need not time the same plans again."""
        os.environ.update(MARVIN_CACHE=str(self.folder / "plans"), CUDA_CACHE_PATH=str(self.folder / "kernels"))
        command = self._extraction(self._write_net(self.testing, 1))

        def milliseconds() -> float:
            began = time.perf_counter()
            ours.run(self.marvin, *command)
            return (time.perf_counter() - began) * 1000

        return milliseconds(), milliseconds()

    @cached_property
    def _test_file(self) -> Path:
        return self._write_net(self.testing, BATCHES)

    @cached_property
    def _test_batch(self) -> float:
        return self._time(self._test_file, "--phase=test")

    def extract(self) -> tuple[float, float]:
        speed = speeds_shown(self.marvin, *self._extraction(self._test_file))[-1]
        return self.testing.shape[0] * 1000 / speed, self._test_batch

    @cached_property
    def _in_a_program(self) -> dict[str, float]:
        net = self.testing
        responses = next(iter(net.inputs)), ",".join(map(str, net.shape)), net.last_response
        return dict(json.loads(ours.run(*self.embedded, self._test_file, self.weights, *responses)))

    def forward(self) -> tuple[float, float]:
        return self._in_a_program["forward"], self._test_batch

    def round_trip(self) -> tuple[float, float]:
        return self._in_a_program["round_trip"], self._in_a_program["forward"]


ROWS = {
    ("An iteration of `train`", "`time`"): Commands.train,
    ("The same with DiskData, streamed from the page cache", "MemoryData"): Commands.disk_data,
    ("`time --deterministic`", "`time`"): Commands.deterministic,
    ("The whole of `extract` on one batch, with no plan cache", "A warm cache"): Commands.first_result,
    ("A batch of `extract`", "`time --phase test`"): Commands.extract,
}
EMBEDDED_ROWS = {
    ("`Net::forward`", "`time --phase test`"): Commands.forward,
    ("`set`, `forward` and `get`", "`forward` alone"): Commands.round_trip,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark.commands", description=__doc__)
    add = parser.add_argument
    add("net", nargs="?", type=parse_net, default="resnet50", metavar="NET[=N,C,..]", help="default: %(default)s")
    add("--marvin", type=parse_program, default=str(ROOT / "marvin"), help="default: ./marvin")
    add("--embedded", type=parse_program, help="a build of embedded.cu, to time the C++ interface too")
    add("--device", default="0", help="a GPU's number, or cpu")
    add("--seconds", type=float, default=2, help="the length of each training run; default: %(default)s")
    arguments = parser.parse_args()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        try:
            commands = Commands(arguments, Path(folder))
        except ValueError as error:
            sys.exit(f"error: {error}")
        print("| What | ms | Against | ms | Ratio |\n| --- | --: | --- | --: | --: |")
        for (what, against), measure in (ROWS | EMBEDDED_ROWS if arguments.embedded else ROWS).items():
            try:
                figure, baseline = measure(commands)
                print(f"| {what} | {figure:.5g} | {against} | {baseline:.5g} | {figure / baseline:.3f} |", flush=True)
            except ValueError as error:
                failed = True
                print(f"error: {what}: {error}", file=sys.stderr)
    return failed


if __name__ == "__main__":
    sys.exit(main())
