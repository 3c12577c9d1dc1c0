"""A run that is stopped and resumed is the run that was never stopped."""

import shutil

import pytest
from support import files
from support.commands import ROOT, assert_mentions
from support.compare import assert_close
from support.long_run import command, outcome, train, uninterrupted, write_net
from support.marks import in_precisions, on_each_device

SOLVERS = ["SGD", "NAG", "AdaGrad", "RMSprop", "AdaDelta", "Adam", "AdamW"]


@pytest.fixture(autouse=True)
def net(marvin):
    write_net(marvin)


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
@in_precisions("half", "float")
@pytest.mark.parametrize("train_iter", [1, 2])
def test_streaming_and_snapshots_change_no_bit_of_a_resumed_run(marvin, train_iter):
    """Each snapshot makes a dry pass, which steps back in the data and runs the LSTM."""
    expected = uninterrupted(marvin, 40, train_iter=train_iter, snapshot_iter=0)
    streamed = ["--set=data.stream=true", "--set=flags.stream=true"]
    train(marvin, 17, "--seed", 7, *streamed, train_iter=train_iter, snapshot_iter=3)
    train(marvin, 40, "--resume", *streamed, train_iter=train_iter, snapshot_iter=3)
    assert outcome(marvin) == expected


@in_precisions("half")
def test_finding_the_loss_scale_leaves_nothing_in_an_lstm(marvin):
    train(marvin, 0)
    memories = [values for name, values in marvin.read_weights("out.state").items() if "state/lstm" in name]
    assert [values.any() for values in memories] == [False, False]


@pytest.mark.parametrize("weights_came", [False, True])
def test_a_kill_between_the_two_files_of_a_snapshot_leaves_a_pair(marvin, weights_came):
    expected = uninterrupted(marvin, 30)
    train(marvin, 10, "--seed", 7)
    earlier = {name: (marvin.folder / name).read_bytes() for name in ("out.marvin", "out.state")}
    train(marvin, 20, "--resume")
    (marvin.folder / "out.state").rename(marvin.folder / "out.state.next")
    for name in ["out.state"] if weights_came else earlier:
        (marvin.folder / name).write_bytes(earlier[name])
    assert_mentions(train(marvin, 30, "--resume"), f"iteration {20 if weights_came else 10}")
    assert outcome(marvin) == expected
    assert "out.state.next" not in marvin.listing()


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


def test_an_iteration_past_the_end_does_not_replace_the_final_weights(marvin):
    train(marvin, 60)
    expected = outcome(marvin)
    marvin.refuses(*command(60, "out_snapshot_50.marvin", 500), naming=["iteration 500", "max_iter of 60"])
    assert outcome(marvin) == expected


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
