"""Times Marvin, PyTorch and JAX on the same net files and one card, and checks that their inference outputs agree."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from . import ours
from .case import Case, Result
from .net import Shape
from .report import NAMES, TITLES, markdown

ROOT = Path(__file__).resolve().parents[2]
NETS: dict[str, Shape] = {
    "lenet": (64, 1, 28, 28),
    "shapenets3d": (32, 1, 30, 30, 30),
    "alexnet": (256, 3, 227, 227),
    "googlenet": (128, 3, 224, 224),
    "unet3d": (2, 1, 128, 128, 128),
    "resnet50": (256, 3, 224, 224),
    "vgg16": (128, 3, 224, 224),
}


def parse_net(word: str) -> tuple[str, Path, Shape]:
    name, _, sizes = word.partition("=")
    path = Path(name) if name.endswith(".json") else ROOT / "models" / name / "net.json"
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"there is no {path}")
    if not sizes and name in NETS:
        return name, path, NETS[name]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes.split(",")) or "," not in sizes:
        raise argparse.ArgumentTypeError(f"{name} needs an input shape, as in {name}=64,3,224,224")
    return name, path.resolve(), tuple(map(int, sizes.split(",")))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add(
        "nets",
        nargs="*",
        type=parse_net,
        metavar="NET[=N,C,..]",
        help=f"in models/, or a file; default: {' '.join(NETS)}",
    )
    add("--modes", nargs="+", choices=TITLES, default=list(TITLES), help="default: all")
    add("--peers", nargs="*", choices=("torch", "jax"), default=["torch", "jax"], help="default: both")
    add("--marvin", type=Path, default=ROOT / "marvin", help="a half or float build, whose precision the peers take")
    add("--device", choices=("gpu", "cpu"), default="gpu", help="the first visible GPU, or cpu to check this tool")
    add("--jobs", type=int, default=12, help="peers that compile at once; with 1, JAX also tunes on an idle GPU")
    add("--json", type=Path, default=Path("runs/benchmark.json"), help="written as it goes; default: %(default)s")
    arguments = parser.parse_args()
    if not arguments.marvin.is_file():
        parser.error(f"there is no {arguments.marvin}: run ./compile.sh, or give --marvin")
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    arguments.marvin = arguments.marvin.absolute()
    arguments.nets = arguments.nets or [parse_net(name) for name in NETS]
    return arguments


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.version = ours.run(arguments.marvin, "--version").strip().removeprefix("marvin ")
        self.rows: dict[Case, Result] = {}

    def cases(self) -> list[Case]:
        builds = {"StorageT=half": "float16", "StorageT=float": "float32"}
        precision = next((dtype for build, dtype in builds.items() if build in self.version), None)
        if not precision:
            raise ValueError(f"the peers run in half or float, but this is marvin {self.version}")
        cases = [
            Case(
                name, str(path), mode, (1, *shape[1:]) if mode == "batch1" else shape, self.arguments.device, precision
            )
            for name, path, shape in self.arguments.nets
            for mode in self.arguments.modes
        ]
        for case in cases:
            case.net()  # Refuses a layer that the peers lack before minutes are spent.
        return list(dict.fromkeys(cases))

    def folder(self, case: Case) -> Path:
        return self.scratch / str(list(self.rows).index(case))

    def record(self, case: Case, name: str, result: Result) -> None:
        self.rows[case]["runs"][name] = result
        self.arguments.json.parent.mkdir(parents=True, exist_ok=True)
        self.arguments.json.write_text(json.dumps(list(self.rows.values()), indent=1))
        outcome = result.get("error") or f"{result['ms']:.4g} ms"
        print(f"{case.name}, {case.mode}, {NAMES[name]}: {outcome}", file=sys.stderr)

    def run_ours(self, case: Case) -> None:
        self.rows[case] = asdict(case) | {"runs": {}}
        self.folder(case).mkdir()
        result: Result = {"version": self.version}
        try:
            result |= ours.measure(self.arguments.marvin, case)
            if case.mode != "train" and self.arguments.peers:
                ours.extract(self.arguments.marvin, case, self.folder(case))
        except ValueError as error:
            result["error"] = str(error)
        self.record(case, "marvin", result)

    def run_peers(self, wave: list[tuple[Case, str]]) -> None:
        """A whole wave ends before the next starts, or each new compilation would hold up all waiting timings."""
        command = [sys.executable, "-m", f"{__package__}.worker"]
        workers = [
            subprocess.Popen([*command, peer, json.dumps(asdict(case)), self.folder(case)], cwd=ROOT, stdout=sys.stderr)
            for case, peer in wave
        ]
        for (case, peer), worker in zip(wave, workers, strict=True):
            failure = {"error": f"it exited with {worker.wait()}; its messages are above"}
            file = self.folder(case) / f"{peer}.json"
            self.record(case, peer, json.loads(file.read_text()) if file.exists() else failure)

    def run(self) -> list[Result]:
        cases, peers, jobs = self.cases(), self.arguments.peers, self.arguments.jobs
        tasks = [(case, peer) for case in cases for peer in peers]
        if not peers:
            for case in cases:
                self.run_ours(case)
        for wave in (tasks[first : first + jobs] for first in range(0, len(tasks), jobs)):
            for case, _ in wave:
                if case not in self.rows:
                    self.run_ours(case)
            self.run_peers(wave)
        return list(self.rows.values())


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            rows = Benchmark(arguments, Path(scratch)).run()
        except ValueError as error:
            sys.exit(f"error: {error}")
    print(markdown(rows))
    return any("error" in run for row in rows for run in row["runs"].values())


if __name__ == "__main__":
    sys.exit(main())
