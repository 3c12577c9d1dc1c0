"""A net file as the marvin program reads it, with every default and shape filled in."""

import json
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .files import Error
from .nets import Response
from .tensors import Shape


@dataclass(frozen=True)
class Use:
    """A layer or, if it has several sets of inputs, its use on one of them."""

    index: int  # Of the layer in the file.
    kind: str
    name: str
    train_me: bool
    inputs: list[str]
    outputs: dict[int, Response]  # By place in the layer's list. Data that nothing reads is left out.
    settings: dict[str, Any]
    parameters: dict[str, Shape]

    @staticmethod
    def of(entry: dict[str, Any]) -> "Use":
        outputs = {i: Response(out["name"], tuple(out["shape"])) for i, out in enumerate(entry["out"]) if out}
        parameters = {suffix: tuple(shape) for suffix, shape in entry["parameters"].items()}
        identity = entry["index"], entry["type"], entry["name"], entry["train_me"]
        return Use(*identity, entry["in"], outputs, entry["settings"], parameters)


def describe(program: str | None, net: Path, shapes: list[str], phase: str) -> list[Use]:
    """The layers of "training" or "testing", or of the other phase if this one has no data."""
    program = program or shutil.which("marvin") or shutil.which("./marvin")
    if not program:
        raise Error("the marvin program reads the net, and is neither on PATH nor here: name it with --marvin")
    command = [program, "info", "--json", str(net), *(f"--shape={shape}" for shape in shapes)]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="surrogateescape", check=False)
    if done.returncode != 0:
        raise Error(done.stderr.split("error: ", 1)[-1].strip() or f"{program} ended with status {done.returncode}")
    phases = json.loads(done.stdout)
    return [Use.of(entry) for entry in phases.get(phase) or next(iter(phases.values()))]
