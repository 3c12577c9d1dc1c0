"""Runs marvin-tools in this process, and ONNX Runtime as the judge of its import and export."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from marvin_tools.cli import main

from support.commands import BINARY, Result, assert_mentions


def needing(*modules: str) -> None:
    for module in modules:
        pytest.importorskip(module, reason=f"{module} is not installed, or does not load", exc_type=ImportError)


@dataclass(frozen=True)
class Tools:
    folder: Path

    def attempt(self, *arguments: object) -> Result:
        program = ["--marvin", BINARY] if arguments[0] in ("export", "diagram") and "--marvin" not in arguments else []
        previous = Path.cwd()
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            os.chdir(self.folder)
            try:
                status = main([str(word) for word in (*arguments, *program)])
            finally:
                os.chdir(previous)
        return Result(status, out.getvalue(), err.getvalue())

    def run(self, *arguments: object) -> Result:
        __tracebackhide__ = True
        return self.attempt(*arguments).succeeded()

    def refuses(self, *arguments: object, naming: list[object]) -> None:
        """Requires an error that mentions each of `naming`, and that no file appears or changes."""
        __tracebackhide__ = True
        before = self.contents()
        result = self.attempt(*arguments)
        assert result.status == 1, result
        assert_mentions(result.err, "error: ", *naming)
        assert self.contents() == before

    def contents(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}


def run_onnx(path: Path, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {name: np.float32(values) for name, values in inputs.items()})
    return {output.name: result for output, result in zip(session.get_outputs(), results, strict=True)}
