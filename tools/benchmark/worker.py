"""One peer on one case, in a process of its own: python -m tools.benchmark.worker PEER CASE_JSON FOLDER [--overlap]

FOLDER holds Marvin's output for the first items, and receives PEER.json. Its parent holds the lock on the GPU.
"""

import fcntl
import importlib
import json
import os
import sys
from pathlib import Path

import numpy as np

from .case import Case
from .node import Array

TOLERANCE = {"float16": 5e-2, "float32": 1e-3}


def difference(found: Array, expected: Array) -> float:
    """Relative to the spread of the values, because probabilities of random weights can all be nearly equal."""
    found, expected = found.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean()))


def main(peer: str, case: Case, folder: Path, overlaps: bool) -> None:
    # Compiling uses the GPU now and then, so it shares the lock. A timing holds it alone, until the process is gone.
    lock = os.open(folder.parent / "gpu.lock", os.O_CREAT | os.O_RDWR)
    if overlaps:
        os.nice(10)
    else:
        fcntl.flock(lock, fcntl.LOCK_SH)

    def take_gpu() -> None:
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)

    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    result, output = importlib.import_module(f".{peer}_peer", __package__).measure(case, take_gpu)
    file = folder / "expected.npy"
    if not np.isfinite(output).all():
        result["error"] = "its output is not finite"
    elif file.exists():
        expected = np.load(file)
        result["difference"] = difference(output[: len(expected)], expected)
        if not result["difference"] <= TOLERANCE[case.precision]:
            result["error"] = f"its output differs from Marvin's by {result['difference']:.2g} of the spread"
    (folder / f"{peer}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Case(**json.loads(sys.argv[2])), Path(sys.argv[3]), "--overlap" in sys.argv)
    os._exit(0)  # An orderly exit would keep the GPU from the next in line for a second more.
