"""Training on several ranks, on the CPU: sockets stand in for NCCL, which test_nccl.py runs."""

import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from support.commands import ROOT, assert_mentions
from support.compare import assert_close
from support.long_run import command, outcome, uninterrupted, write_net
from support.marks import in_precisions
from support.nets import PLAIN_DESCENT, inner_product, layer, memory_data, squared_error
from support.probe import coarse
from support.processes import ended, library_command, run_to_end, running, wait_until


def part(marvin, *words):
    return library_command(marvin, *words, entry="marvin_part")


@contextmanager
def job(marvin, *lines):
    """A rank for each command line."""
    with ExitStack() as stack:
        pairs = [socket.socketpair() for _ in lines[1:]]
        processes = []
        for rank, line in enumerate(lines):
            ends = [pair[0].fileno() for pair in pairs] if rank == 0 else [pairs[rank - 1][1].fileno()]
            words = part(marvin, "rank", rank, len(lines), ",".join(map(str, ends)), *line[1:], "--device=cpu")
            processes.append(stack.enter_context(running(words, marvin.folder, stdout=subprocess.PIPE, pass_fds=ends)))
        for pair in pairs:
            for end in pair:
                end.close()
        yield processes


def attempt_on(marvin, *lines):
    with job(marvin, *lines) as processes:
        return [ended(process) for process in processes]


def train_on(marvin, count, line):
    first, *others = (result.succeeded() for result in attempt_on(marvin, *[line] * count))
    assert [result.out + result.err for result in others] == [""] * (count - 1), "only the first rank prints"
    return first


def logged_numbers(marvin):
    return [
        [float(row[key]) for key in ("iteration", "loss", "accuracy")]
        for row in marvin.log("train") + marvin.log("test")
    ]


@in_precisions("half", "float")
@pytest.mark.parametrize(("count", "streams"), [(2, "false"), (2, "true"), (4, "false")])
def test_ranks_give_the_weights_and_the_log_of_one_rank_with_train_iter(marvin, count, streams):
    """With shuffling, crops, flips, dropout and running statistics. A test's 3 batches do not share out evenly."""
    write_net(marvin, remembers=False)
    expected = marvin.train(*command(45, "--seed=7", train_iter=count)[2:])
    expected_log = logged_numbers(marvin)
    train_on(marvin, count, command(45, "--seed=7", f"--set=data.stream={streams}", train_iter=1))
    for name, values in marvin.read_weights("out.marvin").items():
        assert np.array_equal(values, expected[name]), name
    assert_close(logged_numbers(marvin), expected_log, 1e-12)


def test_gradients_that_take_several_buckets_are_all_summed(marvin):
    marvin.write("x.tensor", coarse(2, 8, 1))
    widths = {"a": 2100, "b": 2100, "c": 2100, "y": 8}  # 17 MiB each for b and c.
    layers = [inner_product(before, name, widths[name]) for before, name in zip("xabc", widths, strict=True)]
    marvin.write_net([memory_data("x", 1), *layers, squared_error("y x")], **PLAIN_DESCENT, max_iter=1, seed=1)
    expected = marvin.train("--set=train.train_iter=2")
    train_on(marvin, 2, ["train", "net.json"])
    for name, values in marvin.read_weights("out.marvin").items():
        assert np.array_equal(values, expected[name]), name


@pytest.mark.parametrize(("named", "notice"), [(4, "train_iter is raised to 2"), (1, "2 batches")])
def test_another_number_of_gpus_than_the_files_is_noticed(marvin, named, notice):
    write_net(marvin, remembers=False)
    assert_mentions(train_on(marvin, 2, command(1, train_iter=1, GPU=list(range(named)))).err, notice)
    assert marvin.read_weights("out.state")["training_batches"].item() == max(named, 2)


@in_precisions("half")
def test_a_resumed_job_is_the_same_bit_for_bit_with_each_ranks_lstm_memory(marvin):
    """The seed is drawn, so the ranks must agree on it."""
    write_net(marvin)
    train_on(marvin, 2, command(60))
    expected = outcome(marvin)
    for name in ("out.marvin", "out.state"):
        (marvin.folder / name).unlink()
    assert_mentions(train_on(marvin, 2, command(60, "--resume")).err, "iteration 50", "2 ranks")
    assert outcome(marvin) == expected


def test_a_snapshot_of_release_0_3_0_resumes(marvin):
    """Two ranks of the float build wrote it from 0.2.0's net: out.* after 10 iterations, expected.marvin after 15."""
    for release in ("0.2.0", "0.3.0"):
        shutil.copytree(ROOT / "tests/releases" / release, marvin.folder, dirs_exist_ok=True)
    start = marvin.read_weights("out.marvin")
    train_on(marvin, 2, command(15, "--resume"))
    found, expected = marvin.read_weights("out.marvin"), marvin.read_weights("expected.marvin")
    for name in ("conv.weight", "norm.running_var", "transform.weight", "fc.weight"):
        assert_close(found[name], expected[name], 1e-3, name, origin=start[name])


def test_one_rank_may_resume_what_two_began(marvin):
    write_net(marvin, remembers=False)
    expected = uninterrupted(marvin, 30)["out.marvin"]
    train_on(marvin, 2, command(13, "--seed=7", train_iter=1))
    marvin.run(*command(30, "--resume"))
    assert outcome(marvin)["out.marvin"] == expected


def test_with_an_lstm_each_rank_reads_consecutive_batches(marvin):
    """With a rate of 0, a rank's memory is that of one process that ran through the same stretch of the data."""
    sequence = coarse(8, 1, 3)
    layers = [memory_data("x flags", 1), layer("LSTM", "x flags", "h", num_output=2), squared_error("h h")]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=0, max_iter=4, seed=1)

    def memories(items, count):
        marvin.write("x.tensor", items)
        marvin.write("flags.tensor", np.ones((len(items), 1, 1), np.float32))
        train_on(marvin, count, ["train", "net.json"])
        return [values for name, values in marvin.read_weights("out.state").items() if "state/lstm" in name]

    assert np.array_equal(memories(sequence, 2), memories(sequence[:4], 1) + memories(sequence[4:], 1))


def write_regression(marvin, x):
    marvin.write("x.tensor", np.float32(x).reshape(-1, 1, 1))
    marvin.write("zero.tensor", np.zeros((len(x), 1, 1), np.float32))
    marvin.write_weights({"y.weight": np.float32([[2]])})
    layers = [memory_data("x zero", 1), inner_product("x", "y", 1, bias_term=False), squared_error("y zero")]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=0.25, max_iter=3)


@in_precisions("half")
def test_all_ranks_skip_a_step_that_overflows_on_one(marvin):
    write_regression(marvin, [1, 1, 1, 20000, 1, 1])
    assert_mentions(train_on(marvin, 2, ["train", "net.json", "init.marvin"]).err, "1 of 3 updates")
    assert marvin.read_weights("out.marvin")["y.weight"].item() == 0.5


@in_precisions("half")
def test_every_rank_names_the_layer_that_diverged_on_one(marvin):
    write_regression(marvin, [1, 40000])
    for result in attempt_on(marvin, *[["train", "net.json", "init.marvin"]] * 2):
        assert result.status == 1
        assert_mentions(result.err, "diverged", 'layer "y"')


@pytest.mark.parametrize(
    ("change", "cause"),
    [("train.display_iter=3", "settings"), ("fc.bias_filler_param=1", "weights"), ("data.batch_size=2", "data")],
)
def test_ranks_that_differ_are_refused(marvin, change, cause):
    write_net(marvin, remembers=False)
    first, second = attempt_on(marvin, command(5), [*command(5), "--set", change])
    assert (first.status, second.status) == (1, 1)
    assert_mentions(first.err, "ranks 0 and 1 differ", cause)
    assert "error: rank 1: " in second.err


def test_only_the_first_rank_writes(marvin):
    write_net(marvin)
    for result in attempt_on(marvin, command(60), command(60, path="second")):
        result.succeeded()
    assert "out_snapshot_50.marvin" in marvin.listing()
    assert not list(marvin.folder.glob("*second*"))


def test_a_signal_to_any_rank_stops_all_with_a_snapshot(marvin):
    write_net(marvin, remembers=False)
    with job(marvin, *[command(10**9, "--seed=7", train_iter=1, snapshot_iter=0)] * 2) as processes:
        wait_until((marvin.folder / "out_log.csv").exists, processes[0])
        processes[1].terminate()
        assert [ended(process).status for process in processes] == [128 + signal.SIGTERM, 0]
    [state] = marvin.folder.glob("*.state")
    until = marvin.read_weights(state.name)["iteration"].item() + 5
    train_on(marvin, 2, command(until, "--resume", train_iter=1))
    assert outcome(marvin)["out.marvin"] == uninterrupted(marvin, until)["out.marvin"]


class TestLaunchers:
    TORCHRUN = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_PORT=700"
    OPEN_MPI = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
    MPICH = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3"
    SRUN = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1 SLURM_STEP_TASKS_PER_NODE=4(x2)"

    @staticmethod
    def seat(marvin, variables, *words, visible=8):
        """Only prints what NCCL would be told."""
        environment = dict(each.split("=") for each in variables.split())
        return run_to_end(part(marvin, "seat", visible, *words), marvin.folder, environment)

    @pytest.mark.parametrize(
        ("variables", "expected"),
        [
            (f"{TORCHRUN} MASTER_ADDR=head", "rank=3 count=4 gpu=1 NCCL_COMM_ID=head:701"),
            (f"{TORCHRUN} {SRUN} MASTER_ADDR=2001:db8::1", "rank=3 count=4 gpu=1 NCCL_COMM_ID=[2001:db8::1]:701"),
            (f"{SRUN} MASTER_ADDR=head MASTER_PORT=9", "rank=5 count=8 gpu=1 NCCL_COMM_ID=head:10"),
            (f"{OPEN_MPI} {SRUN} MASTER_ADDR=head MASTER_PORT=9", "rank=1 count=2 gpu=1 LOOPBACK"),
            (f"{MPICH} MASTER_PORT=9", "rank=2 count=3 gpu=2 LOOPBACK"),
            ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=9", "rank=1 count=2 gpu=0 LOOPBACK"),
            ("SLURM_PROCID=0 SLURM_NTASKS=4 MASTER_PORT=9", "rank=0 count=1 gpu=0 LOOPBACK"),
            (f"WORLD_SIZE=1 {SRUN} MASTER_PORT=9", "rank=0 count=1 gpu=0 LOOPBACK"),
        ],
        ids=["torchrun", "under srun", "srun", "Open MPI", "MPICH", "by hand", "sbatch without srun", "opted out"],
    )
    def test_a_rank_finds_its_seat(self, marvin, variables, expected):
        loopback = "NCCL_COMM_ID=127.0.0.1:10 NCCL_SOCKET_IFNAME=lo"
        assert self.seat(marvin, variables).succeeded().out == expected.replace("LOOPBACK", loopback)

    def test_the_gpu_follows_the_list_or_what_is_visible(self, marvin):
        assert "gpu=6 NCCL_COMM_ID" in self.seat(marvin, self.OPEN_MPI, "--device=4,6").out
        assert "gpu=0" in self.seat(marvin, self.OPEN_MPI, visible=1).out
        assert "NCCL_HOSTID=marvin-rank-1" in self.seat(marvin, self.OPEN_MPI, "--device=0,0").out

    def test_jobs_without_a_port_get_their_own(self, marvin):
        assert len({self.seat(marvin, f"{self.OPEN_MPI} PMIX_NAMESPACE={name}").out for name in ("a", "b")}) == 2

    @pytest.mark.parametrize(
        ("variables", "cause"),
        [
            (SRUN, "MASTER_ADDR"),
            ("WORLD_SIZE=2", "RANK must be set"),
            ("WORLD_SIZE=two", "WORLD_SIZE"),
            (f"{OPEN_MPI} MASTER_PORT=65535", "MASTER_PORT"),
            (MPICH, "local rank 2"),
        ],
    )
    def test_what_is_missing_is_named(self, marvin, variables, cause):
        result = self.seat(marvin, variables, "--device=0,1")
        assert result.status == 1
        assert_mentions(result.err, cause)

    @pytest.mark.usefixtures("classifier")
    def test_a_build_without_nccl_says_so(self, marvin, monkeypatch):
        marvin.refuses("train", "net.json", "--device", "0,1", naming=["2 GPUs needs NCCL", "--device"])
        monkeypatch.setenv("WORLD_SIZE", "3")
        monkeypatch.setenv("RANK", "1")
        marvin.refuses("train", "net.json", naming=["3 GPUs needs NCCL"])


@pytest.mark.parametrize(
    ("last_rank", "patience", "message"),
    [
        ("kill -9 $$", "600", "rank 2 was killed by signal 9"),
        ("exit 3", "600", "rank 2 ended with status 3"),
        ("exit 0", "0", "MARVIN_TIMEOUT"),
    ],
)
def test_a_rank_that_dies_or_is_silent_ends_the_job(marvin, last_rank, patience, message):
    """The job has ended only when the sleeping rank has let go of the pipes too."""
    script = f'[ "$RANK/$LOCAL_RANK/$WORLD_SIZE" != 2/2/3 ] || {last_rank}; exec sleep 600'
    result = run_to_end(part(marvin, "watch", 3, script), marvin.folder, {"MARVIN_TIMEOUT": patience})
    assert result.status == 1
    assert_mentions(result.err, message, "--resume")
