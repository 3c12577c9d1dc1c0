"""Two real NCCL ranks, which share GPU 0, against one rank with train_iter 2."""

import os
import shutil
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from support.commands import BINARY, assert_mentions
from support.long_run import command, outcome, write_net
from support.processes import ended, run_to_end, running, wait_until

pytestmark = pytest.mark.nccl

SECONDS = 35


@pytest.fixture(autouse=True)
def net(marvin, monkeypatch):
    if b"libnccl.so" not in BINARY.read_bytes():
        pytest.skip(f"{BINARY} was built without NCCL")
    write_net(marvin, remembers=False)
    # A rank that hangs ends itself, with a message. Launchers put theirs beyond the reach of the test's kill.
    monkeypatch.setenv("MARVIN_TIMEOUT", str(SECONDS - 10))
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    monkeypatch.setenv("NCCL_DEBUG_FILE", "/dev/stderr")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(until, *words, **settings):
    return [BINARY, *command(until, "--device=0,0", *words, train_iter=1, **settings)]


def run(marvin, line):
    return run_to_end(line, marvin.folder, seconds=SECONDS).succeeded()


def assert_is_one_rank_with_train_iter_2(marvin, until):
    weights, log = outcome(marvin)["out.marvin"], marvin.log("train") + marvin.log("test")
    run(marvin, [BINARY, *command(until, "--seed=7", "--device=0", train_iter=2)])
    assert weights == outcome(marvin)["out.marvin"]
    expected = marvin.log("train") + marvin.log("test")
    assert np.allclose(*([float(row["loss"]) for row in rows] for rows in (log, expected)), rtol=1e-12, atol=0)


def test_the_gpu_list_of_a_net_file(marvin):
    result = run(marvin, [BINARY, *command(25, "--seed=7", train_iter=1, GPU=[0, 0])])
    assert_mentions(result.err, "2 ranks")
    assert result.out.count("Iteration 20  learning_rate") == 1
    assert_is_one_rank_with_train_iter_2(marvin, 25)


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_under_a_launcher(marvin, launcher):
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    flags = {
        "torchrun": f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} --no-python",
        "mpirun": "-n 2 --allow-run-as-root --oversubscribe --bind-to none",
    }
    assert_mentions(run(marvin, [launcher, *flags[launcher].split(), *two_ranks(25, "--seed=7")]).err, "2 ranks")
    assert_is_one_rank_with_train_iter_2(marvin, 25)


def listening_addresses(pid):
    files = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # A snapshot was closed meanwhile.
            files.add(os.readlink(link))
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in files}


def other_rank(first):
    def is_child(status):
        try:
            return f"PPid:\t{first.pid}\n" in status.read_text()
        except OSError:  # Some other process has ended meanwhile.
            return False

    [status] = filter(is_child, Path("/proc").glob("[0-9]*/status"))
    return int(status.parent.name)


def test_a_killed_rank_ends_the_job_and_it_resumes_exactly(marvin):
    with running(two_ranks(10**9, "--seed=7", snapshot_iter=10), marvin.folder) as process:
        wait_until((marvin.folder / "out_snapshot_10.state").exists, process, SECONDS)
        addresses = listening_addresses(process.pid) | listening_addresses(other_rank(process))
        os.kill(other_rank(process), signal.SIGKILL)
        result = ended(process, SECONDS)
    assert result.status == 1
    assert_mentions(result.err, "error: ", "rank")
    assert "MARVIN_TIMEOUT" not in result.err
    until = max(marvin.read_weights(state.name)["iteration"].item() for state in marvin.folder.glob("*.state")) + 15
    assert_mentions(run(marvin, two_ranks(until, "--resume")).err, "resuming")
    assert_is_one_rank_with_train_iter_2(marvin, until)
    if not addresses:
        pytest.skip("all else passed, but /proc/net does not show where the ranks listen")
    assert addresses <= {"0100007F", "00000000000000000000000001000000"}, "only loopback"


@pytest.mark.parametrize(("number", "status", "message"), [("SIGKILL", 1, "rank"), ("SIGTERM", 143, "interrupted")])
def test_a_rank_that_no_launcher_watches_is_signalled(marvin, number, status, message):
    """As under srun, or on another machine."""
    variables = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_PORT": str(free_port() - 1)}
    line = two_ranks(10**9, "--set=data.stream=true", snapshot_iter=0)
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(running(line, marvin.folder, variables | {"RANK": rank, "LOCAL_RANK": rank}))
            for rank in "01"
        )
        wait_until(lambda: "out_log.csv" in marvin.listing() and marvin.log("train"), first, SECONDS)
        second.send_signal(signal.Signals[number])
        result = ended(first, SECONDS)
    assert result.status == status
    assert_mentions(result.err, message)
    assert "MARVIN_TIMEOUT" not in result.err
    assert len(list(marvin.folder.glob("*.state"))) == (number == "SIGTERM")
