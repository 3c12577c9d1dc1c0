"""A run that is stopped and resumed is the run that was never stopped."""

import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from support import files
from support.commands import ROOT, assert_mentions, library
from support.compare import assert_close
from support.marks import in_precisions, on_each_device
from support.nets import activation, convolution, dropout, inner_product, layer, loss, memory_data, softmax

SOLVERS = ["SGD", "NAG", "AdaGrad", "RMSprop", "AdaDelta", "Adam", "AdamW"]


@pytest.fixture(autouse=True)
def net(marvin):
    """Has every kind of state. An epoch is 7 batches, and the LSTM never forgets."""
    random = np.random.default_rng(1)
    marvin.write("data.tensor", random.normal(size=(29, 2, 5, 5)).astype(np.float32))
    marvin.write("label.tensor", random.integers(0, 3, (29, 1, 1)).astype(np.float32))
    marvin.write("flags.tensor", np.ones((29, 3, 1), np.float32))
    layers = [
        memory_data("data label", 4, random=True, size_crop=[4, 4], mirror=True),
        memory_data("flags", 4),
        convolution("data", "conv", 3, [3, 3]),
        layer("BatchNormalization", "conv", "norm", mode="Spatial"),
        activation("norm"),
        dropout("norm"),
        layer("LSTM", "norm flags", "lstm", num_output=3),
        layer("Reshape", "lstm", "rows", shape=[4, 9, 1]),
        inner_product("rows", "fc", 3),
        softmax("fc", "prob"),
        loss("prob label"),
    ]
    schedule = {"base_lr": 0.01, "lr_policy": "LR_inv", "train_iter": 2, "solver": "Adam"}
    marvin.write_net(layers, **schedule, snapshot_iter=50, display_iter=10, test_iter=3, test_interval=20)


def command(until, *words, **settings):
    overrides = [f"--set=train.{key}={value}" for key, value in ({"max_iter": until} | settings).items()]
    return ["train", "net.json", *words, *overrides, "--deterministic"]


def train(marvin, until, *words, **settings):
    return marvin.run(*command(until, *words, **settings)).err


def outcome(marvin):
    return {name: (marvin.folder / name).read_bytes() for name in ("out.marvin", "out_log.csv")}


def uninterrupted(marvin, until, **settings):
    train(marvin, until, "--seed", 7, **settings)
    expected = outcome(marvin)
    for path in marvin.folder.glob("out*"):
        path.unlink()
    return expected


@on_each_device
@in_precisions("half", "float")
@pytest.mark.parametrize("solver", SOLVERS)
def test_a_resumed_run_is_the_same_bit_for_bit(marvin, solver):
    expected = uninterrupted(marvin, 200, solver=solver)
    train(marvin, 100, "--seed", 7, solver=solver)
    assert_mentions(train(marvin, 200, "--resume", solver=solver), "iteration 100", "seed 7")
    assert outcome(marvin) == expected


def test_a_named_snapshot_resumes_exactly_only_with_its_own_state(marvin):
    train(marvin, 120)
    expected = outcome(marvin)
    train(marvin, 120, "out_snapshot_100.marvin", 100)
    assert outcome(marvin) == expected
    assert_mentions(train(marvin, 120, "out_snapshot_50.marvin", 110), "weights alone", "iteration 50")
    (marvin.folder / "out_snapshot_100.state").unlink()
    assert_mentions(train(marvin, 120, "out_snapshot_100.marvin", 100), "weights alone", "out_snapshot_100.state")
    assert outcome(marvin)["out.marvin"] != expected["out.marvin"]


@on_each_device
def test_sigterm_leaves_a_snapshot_to_resume_from(marvin):
    program = (
        "import ctypes, sys; words = [word.encode() for word in sys.argv[1:]];"
        "sys.exit(ctypes.CDLL(sys.argv[1]).marvin_main(len(words), (ctypes.c_char_p * len(words))(*words)))"
    )
    words = command(10**9, "--seed=7", f"--device={marvin.device}", snapshot_iter=0)
    launch = [sys.executable, "-c", program, library(marvin.precision)._name, *words]
    with subprocess.Popen(launch, cwd=marvin.folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            deadline = time.monotonic() + 120
            while "out_log.csv" not in marvin.listing() and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
            process.terminate()
            message = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM, message
    assert "--resume" in message
    [state] = marvin.folder.glob("*.state")
    until = marvin.read_weights(state.name)["iteration"].item() + 30
    train(marvin, until, "--resume")
    assert outcome(marvin) == uninterrupted(marvin, until)


@pytest.mark.parametrize("start", [(), ("out_snapshot_50.marvin", 50)], ids=["fresh", "branched"])
def test_two_runs_under_one_path_are_not_mixed(marvin, start):
    train(marvin, 160, "--seed", 1)
    train(marvin, 70, *start, base_lr=0.02)
    assert_mentions(train(marvin, 80, "--resume"), "out_snapshot_150.marvin", "another run", "iteration 70")
    assert {"out_snapshot_150.marvin", "out_snapshot_150.state"} <= marvin.listing()


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "cut between records": lambda content: files.encode(files.decode(content)[:-1]),
    "empty": lambda _: b"",
    "one bit": lambda content: content[:-150] + bytes([content[-150] ^ 1]) + content[-149:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["out.state", "out.marvin"])
def test_a_damaged_snapshot_is_passed_over(marvin, name, damage):
    expected = uninterrupted(marvin, 80)
    train(marvin, 60, "--seed", 7)
    path = marvin.folder / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_mentions(train(marvin, 80, "--resume"), "passing over", name, "iteration 50")
    assert outcome(marvin) == expected


def test_without_a_whole_snapshot_there_is_nothing_to_resume(marvin):
    marvin.refuses(*command(20, "--resume"), naming=["no run", "out.run"])
    train(marvin, 10)
    (marvin.folder / "out.state").unlink()
    marvin.refuses(*command(20, "--resume"), naming=["no whole snapshot"])
    assert marvin.attempt(*command(20, "out.marvin", "--resume")).status == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [("train.solver=AdamW", "AdamW"), ("fc.num_output=4", "fc."), ("train.max_iter=5", "max_iter")],
)
def test_a_state_that_does_not_fit_is_refused(marvin, change, cause):
    train(marvin, 10)
    marvin.refuses(*command(20, "--resume"), "--set", change, naming=["out.state", cause])


def test_fine_tuning_is_not_tested_before_statistics_are_measured(marvin):
    train(marvin, 10)
    marvin.write_weights(
        {name: each for name, each in marvin.read_weights("out.marvin").items() if "running" not in name}
    )
    assert_mentions(train(marvin, 20, "init.marvin"), "skipping the test", "statistics")
    assert [row["iteration"] for row in marvin.log("test")] == ["20"]
    train(marvin, 20, "out.marvin")
    assert [row["iteration"] for row in marvin.log("test")] == ["0", "20"]


@on_each_device
@in_precisions("half", "float")
def test_a_snapshot_of_release_0_2_0_resumes(marvin):
    """The float build wrote the folder on the CPU: out.* after 10 iterations, expected.marvin after 15."""
    shutil.copytree(ROOT / "tests/releases/0.2.0", marvin.folder, dirs_exist_ok=True)
    start = marvin.read_weights("out.marvin")
    train(marvin, 15, "--resume")
    found, expected = marvin.read_weights("out.marvin"), marvin.read_weights("expected.marvin")
    tolerance = 5e-2 if marvin.precision == "half" else 1e-3
    for name in ("conv.weight", "norm.running_var", "transform.weight", "fc.weight"):
        assert_close(found[name], expected[name], tolerance, name, origin=start[name])
