"""Ways to train: fine-tuning, frozen layers, phases, schedules, clipping, fillers, augmentation and debug_mode."""

import re

import numpy as np
import pytest
from support.commands import assert_mentions
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import (
    PLAIN_DESCENT,
    activation,
    convolution,
    inner_product,
    memory_data,
    squared_error,
    variable,
)
from support.probe import Case, Probe, coarse

FLOAT = TOLERANCE["float"]


def losses(marvin, phase):
    return [float(row["loss"]) for row in marvin.log(phase)]


@on_each_device
def test_fine_tuning_takes_layers_from_several_files_and_fills_a_new_head(marvin):
    marvin.write("x.tensor", coarse(4, 2, 3, 3))
    marvin.write("target.tensor", coarse(4, 5, 1, 1))
    trunk = {"conv.weight": coarse(3, 2, 3, 3) / 4, "conv.bias": coarse(3), "head.weight": coarse(1000, 4)}
    middle = {"fc.weight": coarse(4, 3) / 4, "fc.bias": coarse(4)}
    marvin.write_weights(trunk, "trunk.marvin")
    marvin.write_weights(middle, "middle.marvin")
    layers = [
        memory_data("x target", 4),
        convolution("x", "conv", 3, 3, train_me=False),
        inner_product("conv", "fc", 4, weight_lr_mult=0, bias_lr_mult=0),
        inner_product("fc", "head", 5, weight_filler="Constant", weight_filler_param=0.5),
        squared_error("head target"),
    ]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=0.05, max_iter=5, display_iter=1)
    assert_mentions(marvin.run("train", "net.json", "trunk.marvin,middle.marvin").err, "head.weight")
    trained = marvin.read_weights("out.marvin")
    for name in ("conv.weight", "conv.bias", "fc.weight", "fc.bias"):
        assert np.array_equal(trained[name].ravel(), (trunk | middle)[name].ravel()), name
    assert trained["head.weight"].shape == (5, 4)
    assert marvin.log("train")[0]["iteration"] == "0"
    assert (np.diff(losses(marvin, "train")) < 0).all()


@on_each_device
def test_gradient_passes_through_a_frozen_layer(marvin):
    probe = Probe(marvin, Case([variable("x", 2, 3, 4, 4), convolution("x", "y", 4, 3)]))
    free, frozen = (probe.train_once(marvin, "--set", f"y.train_me={flag}")[1] for flag in ("true", "false"))
    assert_close(frozen["x.weight"], free["x.weight"], FLOAT)
    assert not frozen["y.weight"].any()
    assert not frozen["y.bias"].any()


@on_each_device
def test_a_layer_runs_in_its_own_phase_only(marvin):
    marvin.write("zero.tensor", np.zeros((1, 1, 1), np.float32))
    marvin.write_weights({"x.weight": np.ones((1, 1, 1), np.float32)})
    layers = [
        memory_data("zero", 1),
        variable("x", 1, 1, 1),
        activation("x", mode="TanH") | {"phase": "Training"},
        activation("x", mode="Sigmoid") | {"phase": "Testing"},
        squared_error("x zero"),
    ]
    marvin.write_net(layers, max_iter=1, test_iter=1)
    marvin.train("init.marvin")
    assert_close(losses(marvin, "train")[0], np.tanh(1) ** 2 / 2, FLOAT)
    assert_close(losses(marvin, "test")[0], (1 + np.exp(-1)) ** -2 / 2, FLOAT)


@on_each_device
@pytest.mark.parametrize(("command", "train_iter"), [("train", 1), ("train", 3), ("test", 1)])
def test_debug_mode_reports_each_layer_and_changes_no_result(marvin, classifier, command, train_iter):
    marvin.write_net(classifier.layers, max_iter=3, display_iter=1, train_iter=train_iter)

    def run(flag):
        result = marvin.run(command, "net.json", "init.marvin", "--set", f"{command}.debug_mode={flag}")
        return result, [float(number) for number in re.findall(r"(?:loss|eval) = (\S+)", result.out)]

    (quiet, expected), (verbose, found) = run("false"), run("true")
    assert_close(found, expected, FLOAT)
    assert "mean |x|" not in quiet.err
    scores = classifier.data[command][:4].reshape(4, -1) @ classifier.weights["fc.weight"].T
    reported = [float(size) for size in re.findall(r"\bfc\b.* ms; .*mean \|x\| ([^,]+), 0 not finite", verbose.err)]
    assert pytest.approx(abs(scores + classifier.weights["fc.bias"]).mean(), rel=FLOAT) in reported


def pull_toward(marvin, targets, **train):
    """Variables that start at zero, where the gradient of each is minus its target."""
    layers = []
    for name, target in targets.items():
        marvin.write(f"{name}_target.tensor", target)
        pull = squared_error(f"{name} {name}_target", loss_weight=target.size)
        layers += [
            memory_data(f"{name}_target", len(target)),
            variable(name, *target.shape, weight_filler="Constant"),
            pull,
        ]
    marvin.write_net(layers, **(PLAIN_DESCENT | {"base_lr": 1, "max_iter": 1} | train))
    return marvin.train("--seed", 1)


@on_each_device
@in_precisions("half", "float")
@pytest.mark.parametrize(("limit", "factor"), [(1, 0.2), (6, 1)])
def test_clipping_limits_the_norm_of_all_gradients_together(marvin, limit, factor):
    trained = pull_toward(marvin, {"a": np.float32([[[3]]]), "b": np.float32([[[4]]])}, clip_gradients=limit)
    assert_close([values.item() for values in trained.values()], [3 * factor, 4 * factor], TOLERANCE[marvin.precision])


@on_each_device
@pytest.mark.parametrize("warmup", [0, 4])
def test_cosine_schedule_and_warm_up(marvin, warmup):
    train = {"lr_policy": "LR_cosine", "warmup_iter": warmup, "base_lr": 0.25, "max_iter": 8, "display_iter": 1}
    trained = pull_toward(marvin, {"x": np.float32([[[1]]])}, **train)
    i = np.arange(8)
    rates = 0.25 * np.minimum((i + 1) / max(warmup, 1), 1) * (1 + np.cos(np.pi * i / 8)) / 2
    assert_close([float(row["learning_rate"]) for row in marvin.log("train")], rates, FLOAT)
    assert_close(trained["x.weight"].item(), 1 - np.prod(1 - rates), FLOAT)


@on_each_device
def test_kaiming_and_uniform_fillers(marvin):
    layers = [
        variable("x", 1, 16, 5, 5),
        convolution("x", "conv", 64, 5, group=2, weight_filler="Kaiming"),
        inner_product("conv", "fc", 200, weight_filler="Uniform", weight_filler_param=0.5),
        squared_error("fc fc"),
    ]
    marvin.write_net(layers, max_iter=0, test_iter=0)
    weights = marvin.train("--seed", 1)
    kaiming, uniform = weights["conv.weight"], weights["fc.weight"]
    assert_close([kaiming.mean(), kaiming.std()], [0, (2 / 200) ** 0.5], 0.03)
    assert abs(kaiming).max() > 3 * kaiming.std(), "a uniform law has no such tail"
    assert_close([uniform.min(), uniform.max(), uniform.std()], [-0.5, 0.5, 0.5 / 3**0.5], 0.01)


@on_each_device
@pytest.mark.parametrize("size", [3, 2], ids=["whole", "cropped"])
def test_a_padded_crop_reaches_every_shift_in_training_and_none_in_testing(marvin, size):
    item = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    marvin.write("image.tensor", np.tile(item, (256, 1, 1, 1)))
    layers = [
        memory_data("image", 256, size_crop=[size, size], crop_padding=1),
        variable("x", 256, 1, size, size, weight_filler="Constant"),
        squared_error("x image", loss_weight=256 * size**2),
    ]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=1, max_iter=1)
    served = np.rint(marvin.train("--seed", 1)["x.weight"])
    shifts = np.lib.stride_tricks.sliding_window_view(np.pad(item, 1), (size, size))
    assert {tuple(each.ravel()) for each in served} == {tuple(each) for each in shifts.reshape(-1, size**2)}
    assert (marvin.extract(["image"], weights="out.marvin")["image"] == item[:size, :size]).all()


def test_two_layers_of_one_name_load_the_same_record(marvin):
    weights = {"twin.weight": coarse(2, 3), "twin.bias": np.float32([1, 2])}
    marvin.write("x.tensor", coarse(4, 3, 1, seed=1))
    marvin.write_weights(weights)
    marvin.write_net([memory_data("x", 4), *(inner_product("x", out, 2, name="twin") for out in "ab")])
    expected = coarse(4, 3, seed=1) @ weights["twin.weight"].T + weights["twin.bias"]
    assert_close(list(marvin.extract(["a", "b"]).values()), [expected[:, :, None]] * 2, FLOAT)
