"""Times Marvin, PyTorch and JAX on the same net files and one card, and checks that their inference outputs agree."""

import argparse
import json
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from . import ours
from .case import Case, Result, gpu_turn
from .node import Shape
from .operands import MAIN_NETS, ROOT, parse_net, parse_program
from .report import NAMES, TITLES, markdown


def parse_tagged_net(word: str) -> tuple[str, Path, Shape, list[str]]:
    net, *tags = word.split(":")
    if unknown := set(tags) - {*TITLES, "float"}:
        raise argparse.ArgumentTypeError(f"a tag is float or one of {', '.join(TITLES)}, not {unknown.pop()}")
    return *parse_net(net), tags


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    add = parser.add_argument
    add(
        "nets",
        nargs="*",
        type=parse_tagged_net,
        metavar="NET[=N,C,..][:TAG..]",
        help=f"in models/, or a file; a tag is a mode for this net, or float; default: {' '.join(MAIN_NETS)}",
    )
    add("--modes", nargs="+", choices=TITLES, default=list(TITLES), help="default: all")
    add("--peers", nargs="*", choices=("torch", "jax"), default=["torch", "jax"], help="default: both")
    add("--marvin", type=parse_program, default=str(ROOT / "marvin"), help="in half or float, which the peers follow")
    add("--float-marvin", type=parse_program, help="the float build, for nets tagged float")
    add("--device", choices=("gpu", "cpu"), default="gpu", help="the first visible GPU, or cpu to check this tool")
    add("--jobs", type=int, default=12, help="peers that compile at once; with 1, JAX also tunes on an idle GPU")
    add("--overlap", action="store_true", help="times while other peers still compile: quicker, and less exact")
    add("--json", type=Path, default=Path("runs/benchmark.json"), help="written as it goes; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if not arguments.float_marvin and any("float" in tags for *_, tags in arguments.nets):
        parser.error("a net tagged float needs --float-marvin")
    arguments.nets = arguments.nets or [parse_tagged_net(name) for name in MAIN_NETS]
    return arguments


class Benchmark:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch = arguments, scratch
        self.rows: dict[Case, Result] = {}
        self.programs: dict[Case, tuple[Path, str]] = {}
        self.recording = threading.Lock()
        for name, path, shape, tags in arguments.nets:
            self.add_cases(name, path, shape, tags)

    def add_cases(self, name: str, path: Path, shape: Shape, tags: list[str]) -> None:
        program = self.arguments.float_marvin if "float" in tags else self.arguments.marvin
        version = ours.run(program, "--version").strip().removeprefix("marvin ")
        builds = {"StorageT=float": "float32"} | ({} if "float" in tags else {"StorageT=half": "float16"})
        precision = next((dtype for build, dtype in builds.items() if build in version), None)
        if not precision:
            raise ValueError(f"{name} needs a build with {' or '.join(builds)}, but {program} is marvin {version}")
        title = name + (", float" if "float" in tags else "")
        for mode in [tag for tag in tags if tag in TITLES] or self.arguments.modes:
            sizes = (1, *shape[1:]) if mode == "batch1" else shape
            case = Case(title, str(path), mode, sizes, self.arguments.device, precision)
            case.net()  # Refuses a layer that the peers lack before minutes are spent.
            runs = {runner: {"error": "it did not finish"} for runner in ("marvin", *self.arguments.peers)}
            self.rows[case] = asdict(case) | {"overlap": self.arguments.overlap, "runs": runs}
            self.programs[case] = program, version
            self.folder(case).mkdir(exist_ok=True)

    def folder(self, case: Case) -> Path:
        return self.scratch / str(list(self.rows).index(case))

    def record(self, case: Case, name: str, result: Result) -> None:
        with self.recording:
            self.rows[case]["runs"][name] = result
            self.arguments.json.parent.mkdir(parents=True, exist_ok=True)
            partial = self.arguments.json.with_suffix(".partial")
            partial.write_text(json.dumps(list(self.rows.values()), indent=1))
            partial.replace(self.arguments.json)
            outcome = result.get("error") or f"{result['ms']:.4g} ms"
            print(f"{case.name}, {case.mode}, {NAMES[name]}: {outcome}", file=sys.stderr)

    def write_expected(self, case: Case) -> Result:
        try:
            if case.mode != "train" and self.arguments.peers:
                ours.extract(self.programs[case][0], case, self.folder(case))
        except ValueError as error:
            return {"error": str(error)}
        return {}

    def run_ours(self, case: Case, so_far: Result) -> None:
        program, version = self.programs[case]
        try:
            with gpu_turn(self.scratch / "gpu.lock"):
                result = ours.measure(program, case, self.folder(case))
        except ValueError as error:
            result = {"error": str(error)}
        self.record(case, "marvin", {"version": version} | result | so_far)

    def run_peer(self, case: Case, peer: str) -> None:
        command = [
            sys.executable,
            "-m",
            f"{__package__}.worker",
            peer,
            json.dumps(asdict(case)),
            str(self.folder(case)),
        ]
        command += ["--overlap"] if self.arguments.overlap else []
        status = subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=False).returncode
        failure = {"error": f"it exited with {status}; its messages are above"}
        file = self.folder(case) / f"{peer}.json"
        self.record(case, peer, json.loads(file.read_text()) if file.exists() else failure)

    def run_wave(self, tasks: list[tuple[Case, str]], new_cases: list[Case]) -> None:
        """A whole wave ends before the next starts, or each new compilation would hold up all waiting timings."""
        with ThreadPoolExecutor(len(tasks) + len(new_cases)) as pool:
            with gpu_turn(self.scratch / "gpu.lock"):  # No peer is timed until its expected output is there.
                peers = [pool.submit(self.run_peer, *task) for task in tasks]
                checks = list(pool.map(self.write_expected, new_cases))
            for case, check in zip(new_cases, checks, strict=True):
                self.run_ours(case, check)
            for peer in peers:
                peer.result()

    def run(self) -> list[Result]:
        tasks, jobs = [(case, peer) for case in self.rows for peer in self.arguments.peers], self.arguments.jobs
        if not tasks:
            self.run_wave([], list(self.rows))
        for wave in (tasks[first : first + jobs] for first in range(0, len(tasks), jobs)):
            self.run_wave(wave, [case for case, peer in wave if peer == self.arguments.peers[0]])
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
