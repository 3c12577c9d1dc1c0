"""Nets and data that do not fit, responses beyond 32-bit indices, and runs that must not grow."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.commands import BINARY, assert_mentions
from support.compare import TOLERANCE, assert_close
from support.marks import on_each_device
from support.nets import (
    PLAIN_DESCENT,
    activation,
    convolution,
    inner_product,
    layer,
    loss,
    memory_data,
    pooling,
    softmax,
    squared_error,
)
from support.probe import coarse
from support.processes import gpu_mebibytes, library_command, run_to_end, running


def write_wide_net(marvin, batch, items=8, extra=()):
    """In float, an item is 16 KiB in its file and 0.64 MiB in the net."""
    marvin.write("x.tensor", coarse(items, 1, 64, 64))
    layers = [
        memory_data("x", batch),
        layer("Upsample", "x", "wide", mode="nearest", scale=2),
        pooling("wide", "small", 32, "average_include"),
        *extra,
        inner_product("small", "y", 1),
        inner_product("small", "z", 1),
        squared_error("y z"),
    ]
    marvin.write_net(layers, max_iter=2, test_iter=1, seed=1)


@on_each_device
@pytest.mark.parametrize("command", ["train", "test"])
def test_a_net_that_does_not_fit_names_the_largest_batch_that_does(marvin, monkeypatch, command):
    write_wide_net(marvin, 1)
    marvin.train()
    monkeypatch.setenv("MARVIN_MEMORY", "24")

    def advice(batch):
        result = marvin.attempt(command, "net.json", f"--set=x.batch_size={batch}")
        assert (result.status, result.out) == (1, "")
        assert_mentions(result.err, "does not fit", f"batches of {batch}", "needs", "24.0 MiB are free")
        return int(re.search(r"largest batch_size that fits is (\d+)", result.err)[1])

    largest = advice(1000)
    marvin.run(command, "net.json", f"--set=x.batch_size={largest}")
    if marvin.device == "cpu":  # On a GPU, the advice leaves room for workspace that is not known yet.
        assert advice(largest + 1) == largest


def test_a_batch_beyond_the_machine_is_refused_before_anything_is_allocated(marvin):
    write_wide_net(marvin, 10**8)
    marvin.refuses("train", "net.json", naming=["does not fit", "largest batch_size"])


def test_a_net_whose_shapes_spell_out_the_batch_gets_advice_too(marvin, monkeypatch):
    write_wide_net(marvin, 1000, extra=[layer("Reshape", "small", "small", shape=[1000, 16, 1], name="flat")])
    monkeypatch.setenv("MARVIN_MEMORY", "24")
    marvin.refuses("train", "net.json", naming=["does not fit", "largest batch_size"])


def test_parameters_that_leave_no_room_are_not_blamed_on_the_batch(marvin, monkeypatch):
    write_wide_net(marvin, 4, extra=[inner_product("small", "small", 50000, name="many")])
    monkeypatch.setenv("MARVIN_MEMORY", "4")
    marvin.refuses("train", "net.json", naming=["does not fit", "no smaller batch"])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["0"])
@pytest.mark.parametrize("items", [1000, 8000], ids=["only without the net", "not at all"])
def test_data_that_does_not_fit_streams_by_itself(marvin, monkeypatch, items):
    """Of 64 MiB, 1,000 items are just under the quarter that may stay, and the net takes over three quarters."""
    write_wide_net(marvin, 80, items)
    expected = marvin.train("--deterministic")
    monkeypatch.setenv("MARVIN_MEMORY", "64")
    for name, values in marvin.train("--deterministic").items():
        assert np.array_equal(values, expected[name])


def growth_over_a_long_run(marvin, program, measure):
    """From iteration 10,000 to 100,000, with streamed data, tests, a log and snapshots."""
    settings = {"max_iter": 10**9, "display_iter": 100, "test_interval": 100, "snapshot_iter": 1000}
    overrides = [f"--set=train.{key}={value}" for key, value in settings.items()]
    command = [*program, "train", "net.json", *overrides, "--set=testSet.stream=true", f"--device={marvin.device}"]
    with running(command, marvin.folder, stdout=subprocess.PIPE) as process:

        def at(iteration):
            assert any(line.startswith(f"Iteration {iteration} ") for line in process.stdout), process.stderr.read()
            resident = re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
            return np.array([int(resident[1]) / 1024, measure()])

        early = at(10_000)
        return at(100_000) - early


@pytest.mark.usefixtures("classifier")
def test_memory_is_flat_over_100000_iterations(marvin):
    host, _ = growth_over_a_long_run(marvin, library_command(marvin), lambda: 0)
    assert host < 1, "MiB, which is 12 bytes an iteration"


@pytest.mark.large
@pytest.mark.parametrize("device", ["0"])
@pytest.mark.usefixtures("classifier")
def test_memory_is_flat_over_100000_iterations_on_the_gpu(marvin):
    host, card = growth_over_a_long_run(marvin, [BINARY], lambda: gpu_mebibytes("used"))
    print(f"The host's memory grew by {host} MiB, and the card's by {card}")
    assert host < 4, "MiB, which is 47 bytes an iteration"
    assert card <= 0


@pytest.mark.large
def test_a_response_beyond_2_to_the_31_gives_what_its_items_give_one_by_one(marvin):
    """The response "big" is 9 x 64 x 2048 x 2048, so its last item lies wholly beyond element 2^31."""
    if gpu_mebibytes("free") < 40 << 10:
        pytest.skip("needs 40 GiB of free GPU memory")
    items, side, scale = 9, 32, 64
    labels = np.arange(items, dtype=np.uint8).reshape(-1, 1, 1, 1) * 7
    marvin.write("x.tensor", coarse(items, 8, side, side))
    marvin.write("label.tensor", np.tile(labels, (1, 1, side * scale, side * scale)))
    marvin.write("target.tensor", coarse(items, 64, side, side, seed=1))
    start = {"first.weight": coarse(8, 8, 1, 1, seed=2) / 4, "big.weight": coarse(64, 8, 3, 3, seed=3) / 8}
    start |= {"first.bias": np.zeros((1, 8, 1, 1), np.float32), "big.bias": np.zeros((1, 64, 1, 1), np.float32)}
    marvin.write_weights(start)

    def outcome(batch):
        layers = [
            memory_data("x label target", batch),
            convolution("x", "first", 8, 1),
            layer("Upsample", "first", "wide", mode="nearest", scale=scale),
            convolution("wide", "big", 64, 3, padding=1),
            activation("big"),
            pooling("big", "half", 2),
            pooling("half", "y", scale // 2, "average_include"),
            squared_error("y target", loss_weight=batch / items),
            softmax("big", "prob"),
            loss("prob label", loss_weight=batch / items),
        ]
        marvin.write_net(layers, **PLAIN_DESCENT, base_lr=0.1, max_iter=1, train_iter=items // batch)
        for words in (["train", "net.json", "init.marvin"], ["extract", "net.json", "init.marvin", "y", "y.npy"]):
            run_to_end([BINARY, *words], marvin.folder).succeeded()
        return (
            marvin.read("y.npy"),
            [float(row["loss"]) for row in marvin.log("train")],
            marvin.read_weights("out.marvin"),
        )

    (features, losses, weights), (expected_features, expected_losses, expected_weights) = outcome(items), outcome(1)
    for item in range(items):
        assert_close(features[item], expected_features[item], TOLERANCE["half"], f"item {item}")
    assert_close(losses, expected_losses, TOLERANCE["half"])
    for name, values in weights.items():
        assert_close(values, expected_weights[name], TOLERANCE["half"], name, origin=start[name])
