"""Learning rates and updates against NumPy, on a bowl whose gradient is (x - target) / SIZE."""

import numpy as np
import pytest
from support.compare import TOLERANCE, assert_close
from support.marks import in_each_precision, in_precisions, on_each_device
from support.nets import PLAIN_DESCENT, memory_data, squared_error, variable
from support.probe import coarse

START = coarse(2, 8, 1, 1)
# Far enough that no gradient changes sign, which the adaptive solvers would amplify.
TARGET = START + np.where(coarse(2, 8, 1, 1, seed=1) > 0, np.float32(3), np.float32(-4))
SIZE = START.size


def descend(marvin, *arguments, loss_weight=1, parameter=None, **train):
    marvin.write("target.tensor", TARGET)
    marvin.write_weights({"x.weight": START})
    x = variable("x", *START.shape, **(parameter or {}))
    layers = [memory_data("target", 2), x, squared_error("x target", loss_weight=loss_weight)]
    marvin.write_net(layers, **(PLAIN_DESCENT | train), display_iter=1)
    return marvin.train("init.marvin", *arguments)["x.weight"]


def after_plain_steps(rates):
    return TARGET + (START - TARGET) * np.prod(1 - np.asarray(rates, np.float64) / SIZE)


POLICIES = {
    "LR_fixed": lambda i: 1 + 0 * i,
    "LR_step": lambda i: 0.5 ** (i // 3),
    "LR_multistep": lambda i: 0.5 ** np.searchsorted([2, 7], i, side="right"),
    "LR_exp": lambda i: 0.5**i,
    "LR_inv": lambda i: (1 + 0.5 * i) ** -0.75,
    "LR_poly": lambda i: (1 - i / 10) ** 0.75,
    "LR_sigmoid": lambda i: 1 / (1 + np.exp(-0.5 * (i - 3))),
}


@on_each_device
@pytest.mark.parametrize("first", [0, 4], ids=["from the start", "resumed"])
@pytest.mark.parametrize("policy", POLICIES)
def test_learning_rate_is_logged_and_applied(marvin, policy, first):
    schedule = {"lr_policy": policy, "base_lr": 2, "lr_gamma": 0.5, "lr_stepsize": 3, "stepvalue": [2, 7]}
    x = descend(marvin, first, **schedule, max_iter=10)
    rates = 2 * POLICIES[policy](np.arange(first, 10))
    logged = {int(row["iteration"]): float(row["learning_rate"]) for row in marvin.log("train")}
    assert_close([logged[i] for i in range(first, 10)], rates, 1e-5, "the logged rate")
    assert_close(x, after_plain_steps(rates), 1e-4, origin=START)


def test_cyclical_policy_is_refused(marvin, classifier):
    marvin.refuses("train", "net.json", "--set", "train.lr_policy=LR_cyclical", naming=["LR_cyclical"])


def solve(solver, steps, rate, decay, regularizer="L2", batches=1):
    """The update rules, at the default momentum, momentum2, rms_decay and delta."""
    mu, beta, rho, delta = 0.9, 0.999, 0.98, 1e-8
    x = START.astype(np.float64)
    u = h = v = np.zeros_like(x)
    for t in range(1, steps + 1):
        g = batches * (x - TARGET) / SIZE + decay * (x if regularizer == "L2" else np.sign(x))
        match solver:
            case "SGD":
                u = mu * u + rate * g
            case "NAG":
                h, before = mu * h + rate * g, h
                u = (1 + mu) * h - mu * before
            case "AdaGrad":
                h = h + g**2
                u = mu * u + rate * g / (np.sqrt(h) + delta)
            case "RMSprop":
                h = rho * h + (1 - rho) * g**2
                u = rate * g / (np.sqrt(h) + delta)
            case "AdaDelta":
                h = mu * h + (1 - mu) * g**2
                e = g * np.sqrt((v + delta) / (h + delta))
                v = mu * v + (1 - mu) * e**2
                u = rate * e
            case "Adam":
                h, v = mu * h + (1 - mu) * g, beta * v + (1 - beta) * g**2
                u = rate * np.sqrt(1 - beta**t) / (1 - mu**t) * h / (np.sqrt(v) + delta)
        x = x - u
    return x


@on_each_device
@in_each_precision
@pytest.mark.parametrize(
    ("solver", "rate"),
    [("SGD", 0.25), ("NAG", 0.25), ("AdaGrad", 0.05), ("RMSprop", 0.02), ("AdaDelta", 100), ("Adam", 0.1)],
)
def test_update_rule(marvin, solver, rate):
    x = descend(marvin, solver=solver, base_lr=rate, momentum=0.9, weight_decay=0.02, max_iter=6)
    # Settings pass through float in some builds.
    assert_close(x, solve(solver, 6, rate, 0.02), max(TOLERANCE[marvin.precision], 1e-6), origin=START)


@on_each_device
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        pytest.param({"regularizer": "L1"}, solve("SGD", 4, 0.25, 0.1, regularizer="L1"), id="L1"),
        pytest.param({"train_iter": 3}, solve("SGD", 4, 0.25, 0.1, batches=3), id="train_iter sums, decays once"),
        pytest.param(
            {"parameter": {"weight_lr_mult": 0.5, "weight_decay_mult": 3}},
            solve("SGD", 4, 0.125, 0.3),
            id="multipliers",
        ),
    ],
)
def test_sgd_settings(marvin, settings, expected):
    x = descend(marvin, base_lr=0.25, momentum=0.9, weight_decay=0.1, max_iter=4, **settings)
    assert_close(x, expected, 1e-4, origin=START)


@on_each_device
@in_precisions("half")
@pytest.mark.parametrize("loss_weight", [2.0**-26, 1, 2.0**14], ids=["below half's range", "ordinary", "near overflow"])
def test_loss_scaling_loses_no_gradient_and_skips_no_update(marvin, loss_weight):
    x = descend(marvin, loss_weight=loss_weight, base_lr=1 / loss_weight, max_iter=3)
    assert_close(x, after_plain_steps([1, 1, 1]), TOLERANCE["half"], origin=START)


@on_each_device
@in_precisions("half", "bfloat16")
def test_steps_below_the_storage_precision_add_up(marvin):
    x = descend(marvin, base_lr=2**-12, max_iter=20)
    assert_close(x, after_plain_steps([2**-12] * 20), TOLERANCE[marvin.precision], origin=START)
