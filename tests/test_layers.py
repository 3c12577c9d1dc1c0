"""What layers compute, where the golden cases are silent and agreement between builds would prove nothing."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import (
    PLAIN_DESCENT,
    convolution,
    dropout,
    inner_product,
    loss,
    memory_data,
    pooling,
    softmax,
    squared_error,
    variable,
)
from support.probe import coarse


def forward(marvin, x, subject, **weights):
    marvin.write_net([variable("x", *x.shape), subject])
    marvin.write_weights({"x.weight": x} | {f"y.{name}": values for name, values in weights.items()})
    return marvin.extract(["y"])["y"]


def test_1d_convolution(marvin):
    x, weight, bias = coarse(2, 3, 11), coarse(4, 3, 3, seed=1), coarse(1, 4, 1, seed=2)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, axis=2)[:, :, ::2]
    y = forward(marvin, x, convolution("x", "y", 4, [3], stride=[2], padding=[1]), weight=weight, bias=bias)
    assert_close(y, np.einsum("ncqr,kcr->nkq", windows, weight) + bias, TOLERANCE["float"])


@on_each_device
@pytest.mark.parametrize(
    ("mode", "expected"),
    [("max", [-1, -2, 0]), ("average_include", [-0.5, -2.5, 0]), ("average_exclude", [-1, -2.5, 0])],
)
def test_pooling_ignores_padding_and_gives_zero_for_an_empty_window(marvin, mode, expected):
    y = forward(marvin, np.float32([[[-1, -2, -3]]]), pooling("x", "y", [2], mode, padding=[1]))
    assert y.tolist() == [[expected]]


@on_each_device
@in_precisions("half", "float")
def test_softmax_and_its_loss_survive_large_scores(marvin):
    scores = np.float32([[1000, 0, 1000], [-1000, -1000, -950]]).reshape(2, 3, 1, 1)
    marvin.write("label.tensor", np.float32([0, 0]).reshape(2, 1, 1, 1))
    layers = [memory_data("label", 2), variable("x", *scores.shape), softmax("x", "p"), loss("p label")]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=2, max_iter=1)
    marvin.write_weights({"x.weight": scores})
    assert_close(marvin.extract(["p"])["p"].ravel(), [0.5, 0, 0.5, 0, 0, 1], 1e-3)
    assert_close((scores - marvin.train("init.marvin")["x.weight"]).ravel(), [-0.5, 0, 0.5, -1, 0, 1], 1e-3)
    assert_close(float(marvin.log("train")[0]["loss"]), (np.log(2) + 50) / 2, 1e-3)


@on_each_device
def test_a_tie_is_not_a_correct_answer(marvin, classifier):
    marvin.write_weights({name: np.zeros_like(values) for name, values in classifier.weights.items()})
    assert marvin.run("test", "net.json", "init.marvin").mean_scores() == pytest.approx((7, np.log(3), 0), rel=1e-4)


@on_each_device
@pytest.mark.parametrize("key", ["dropout_rate", "dropout_ratio"])
def test_dropout(marvin, key):
    ones = np.ones((4, 16, 8, 8), np.float32)
    marvin.write("zero.tensor", 0 * ones)
    layers = [memory_data("zero", 4), variable("x", *ones.shape), dropout("x", "y", **{key: 0.75})]
    marvin.write_net([*layers, squared_error("y zero")], **PLAIN_DESCENT, base_lr=ones.size / 32, max_iter=2)
    marvin.write_weights({"x.weight": ones})
    assert np.array_equal(marvin.extract(["y"])["y"], ones)

    # Each pass that keeps an element scales it by 4 both ways, and so halves it. Fresh masks give a binomial law.
    halvings = -np.log2(marvin.train("init.marvin", "--seed", 1)["x.weight"])
    assert_close([np.isclose(halvings, count, atol=1e-4).mean() for count in range(3)], [9 / 16, 6 / 16, 1 / 16], 0.05)


def test_fillers(marvin):
    layers = [
        variable("x", 1, 8, 5, 5),
        convolution("x", "conv", 64, [5, 5], group=2),
        inner_product("conv", "fc", 100, weight_filler="Gaussian", weight_filler_param=0.25, bias_filler_param=0.5),
        squared_error("fc fc"),
    ]
    marvin.write_net(layers, max_iter=0, test_iter=0)
    weights = marvin.train("--seed", 1)
    xavier, gaussian = weights["conv.weight"], weights["fc.weight"]
    assert_close([xavier.min(), xavier.max(), xavier.std()], np.array([-(3**0.5), 3**0.5, 1]) / 10, 0.02)
    assert_close([gaussian.mean(), gaussian.std()], [0, 0.25], 0.05)
    assert abs(gaussian).max() > 3 * 0.25, "a uniform law has no such tail"
    assert np.array_equal(weights["conv.bias"], np.zeros((1, 64, 1, 1)))
    assert np.array_equal(weights["fc.bias"], np.full(100, 0.5))
