"""Processes that a test signals, limits or kills. None outlives its test."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from support.commands import Result, library

CALL_LIBRARY = """
import ctypes, sys
words = [word.encode() for word in sys.argv[2:]]
sys.exit(ctypes.CDLL(sys.argv[1])[sys.argv[2]](len(words), (ctypes.c_char_p * len(words))(*words)))
"""


def library_command(marvin, *words, entry="marvin_main"):
    """The test library as a program. Its entry "marvin_part" is described in harness.cu."""
    return [sys.executable, "-S", "-c", CALL_LIBRARY, library(marvin.precision)._name, entry, *words]


@contextmanager
def running(command, folder, environment=None, **options):
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True} | options
    words, variables = [str(word) for word in command], os.environ | (environment or {})
    with subprocess.Popen(words, cwd=folder, env=variables, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def ended(process, seconds=120):
    """Returns once the process and all that share its pipes are gone."""
    out, err = process.communicate(timeout=seconds)
    return Result(process.returncode, out or "", err)


def run_to_end(command, folder, environment=None, seconds=120, **options):
    with running(command, folder, environment, stdout=subprocess.PIPE, **options) as process:
        return ended(process, seconds)


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, ended(process)
        assert time.monotonic() < deadline, "the process hangs"
        time.sleep(0.002)


def gpu_mebibytes(kind):
    """The first GPU's "total", "free" or "used" memory; 0 without one."""
    if not shutil.which("nvidia-smi"):
        return 0
    query = ["nvidia-smi", "--id=0", f"--query-gpu=memory.{kind}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    return int(answer) if answer.isdigit() else 0
