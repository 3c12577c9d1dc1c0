"""Runs the command line: in this process as a rule, because starting CUDA takes longer than most tests."""

import csv
import ctypes
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np

from support import files
from support.files import Tensors
from support.nets import Layer

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("MARVIN_BUILD", "build")
BINARY = BUILD / "marvin"


@dataclass(frozen=True)
class Result:
    status: int
    out: str
    err: str

    def succeeded(self) -> "Result":
        __tracebackhide__ = True
        assert self.status == 0, self.err
        return self

    def mean_scores(self) -> tuple[int, float, float]:
        """The item count, loss and accuracy with which `test` ends."""
        match = re.search(r"^Mean over (\d+) items: +loss = (\S+) \* \S+  eval = (\S+)", self.out, re.MULTILINE)
        assert match, self.out
        return int(match[1]), float(match[2]), float(match[3])


@cache
def library(precision: str) -> ctypes.CDLL:
    path = BUILD / "test" / f"libmarvin_{precision}.so"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing: tests/run.sh builds it")
    return ctypes.CDLL(str(path))


@cache
def gpu_count() -> int:
    return library("half").marvin_gpu_count()


@cache
def gpu_is_hopper() -> bool:
    query = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip() == "9.0"


@contextmanager
def redirected(descriptor: int) -> Iterator[IO[bytes]]:
    saved = os.dup(descriptor)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)


def call(*arguments: object, precision: str = "float", folder: Path = ROOT) -> Result:
    """Runs exactly this command line, from `folder`."""
    main = library(precision).marvin_main
    words = [b"marvin", *(str(argument).encode() for argument in arguments)]
    argv = (ctypes.c_char_p * (len(words) + 1))(*words, None)
    previous = Path.cwd()
    with redirected(1) as out, redirected(2) as err:
        os.chdir(folder)
        try:
            status = main(len(words), argv)
        finally:
            os.chdir(previous)
        out.seek(0)
        err.seek(0)
        return Result(status, out.read().decode(errors="replace"), err.read().decode(errors="replace"))


def spawn(*arguments: object, folder: Path, **environment: str) -> Result:
    """Runs the real binary, for what only a process shows."""
    command = [str(word) for word in (BINARY, *arguments)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | environment, capture_output=True, timeout=600, check=False
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


@cache
def registry() -> dict[str, dict[str, Any]]:
    return {entry["type"]: entry for entry in json.loads(call("layers", "--json").succeeded().out)}


def assert_mentions(message: str, *words: object) -> None:
    """Checks that a message names its cause, and leaves the wording free."""
    __tracebackhide__ = True
    missing = [word for word in words if str(word).lower() not in message.lower()]
    assert not missing, message


@dataclass(frozen=True)
class Marvin:
    """One build on one device, working in one folder. By convention the net is net.json and its `path` is "out"."""

    folder: Path
    precision: str
    device: str

    def attempt(self, *arguments: object) -> Result:
        device = () if "--device" in arguments else ("--device", self.device)
        return call(*arguments, *device, precision=self.precision, folder=self.folder)

    def run(self, *arguments: object) -> Result:
        __tracebackhide__ = True
        return self.attempt(*arguments).succeeded()

    def refuses(self, *arguments: object, naming: Iterable[object]) -> None:
        """Requires an error that mentions each of `naming`, and that no file appears."""
        __tracebackhide__ = True
        before = self.listing()
        result = self.attempt(*arguments)
        assert result.status == 1, result
        assert "error: " in result.err
        assert_mentions(result.err[result.err.index("error: ") :], *naming)
        assert self.listing() == before

    def train(self, *arguments: object) -> Tensors:
        self.run("train", "net.json", *arguments)
        return self.read_weights("out.marvin")

    def extract(self, responses: Iterable[str], *flags: object, weights: str = "init.marvin") -> Tensors:
        targets = {response: f"feature_{index}.tensor" for index, response in enumerate(responses)}
        self.run("extract", "net.json", weights, ",".join(targets), ",".join(targets.values()), *flags)
        return {response: self.read(name) for response, name in targets.items()}

    def write_net(self, layers: list[Layer], **train: Any) -> None:
        net = {"train": {"path": "out", **train}, "test": {}, "layers": layers}
        (self.folder / "net.json").write_text(json.dumps(net, indent=1))

    def write(self, name: str, array: np.ndarray) -> None:
        files.write_array(self.folder / name, array)

    def read(self, name: str) -> np.ndarray:
        return files.read_array(self.folder / name)

    def write_weights(self, weights: Tensors, name: str = "init.marvin") -> None:
        (self.folder / name).write_bytes(files.encode(weights.items()))

    def read_weights(self, name: str) -> Tensors:
        return dict(files.read_records(self.folder / name))

    def log(self, phase: str) -> list[dict[str, str]]:
        with (self.folder / "out_log.csv").open(newline="") as file:
            return [row for row in csv.DictReader(file) if row["phase"] == phase]

    def listing(self) -> set[str]:
        return {path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()}
