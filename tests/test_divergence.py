"""An overflow is skipped. A run that has diverged stops, names the layer, and saves nothing of it."""

import numpy as np
import pytest
from support.commands import assert_mentions
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import PLAIN_DESCENT, inner_product, loss, memory_data, squared_error

pytestmark = [on_each_device, in_precisions("half", "float")]


def regress(marvin, x, target, weight, mode="EuclideanSSE", **train):
    """y = weight * x, an item to a batch."""
    marvin.write("x.tensor", np.float32(x).reshape(-1, 1, 1))
    marvin.write("target.tensor", np.float32(target).reshape(-1, 1, 1))
    marvin.write_weights({"y.weight": np.float32([[weight]])})
    layers = [memory_data("x target", 1), inner_product("x", "y", 1, bias_term=False), loss("y target", mode)]
    marvin.write_net(layers, **PLAIN_DESCENT | train)
    return marvin.attempt("train", "net.json", "init.marvin")


def saved(marvin, name):
    return marvin.read_weights("out.state")[name].item()


def huge(marvin):
    """A number that the build holds, whose square it does not."""
    return 1000 if marvin.precision == "half" else 1e25


def test_a_step_whose_gradient_overflows_is_skipped(marvin):
    outlier = 30000 if marvin.precision == "half" else 1e12
    regress(marvin, [1], [0], 1, base_lr=0.5, max_iter=1).succeeded()
    undisturbed = marvin.read_weights("out.state")
    result = regress(marvin, [1, outlier, 1], [0, 0, 0], 1, base_lr=0.5, max_iter=3).succeeded()
    assert_close(marvin.read_weights("out.marvin")["y.weight"].item(), 0.25, TOLERANCE[marvin.precision])
    assert (saved(marvin, "skipped"), saved(marvin, "updates")) == (1, 2)
    assert_mentions(result.err, "1 of 3 updates")
    if marvin.precision == "half":
        assert saved(marvin, "state/loss_scale") == undisturbed["state/loss_scale"].item() / 2


def test_items_with_an_infinite_loss_are_skipped_and_do_not_wear_the_scale_down(marvin):
    """SmoothL1's gradient is finite wherever its loss is not."""
    big = huge(marvin)
    x, weight = [big, 1 / 1024], big
    regress(marvin, x, [0, 0], weight, "SmoothL1", base_lr=0, max_iter=2).succeeded()
    early = marvin.read_weights("out.state").get("state/loss_scale")
    regress(marvin, x, [0, 0], weight, "SmoothL1", base_lr=0, max_iter=60).succeeded()
    assert (saved(marvin, "skipped"), saved(marvin, "updates")) == (30, 30)
    if marvin.precision == "half":
        assert saved(marvin, "state/loss_scale") == early.item() > 1


@pytest.mark.parametrize("max_iter", [2, 1000])
def test_a_loss_that_stays_infinite_stops_the_run_though_its_gradient_is_finite(marvin, max_iter):
    result = regress(marvin, [huge(marvin)], [0], huge(marvin), "SmoothL1", max_iter=max_iter)
    assert result.status == 1
    assert_mentions(result.err, "diverged", "iteration 0", 'layer "y"')
    assert not list(marvin.folder.glob("out*.marvin"))


@pytest.mark.parametrize("max_iter", [1, 100], ids=["in the last update", "on the way"])
def test_weights_that_are_finite_but_give_no_finite_loss_are_never_saved(marvin, max_iter):
    """The first update takes the weight from 0 to 8 * rate."""
    rate = 4000 if marvin.precision == "half" else 2e37
    result = regress(marvin, [8], [1], 0, base_lr=rate, max_iter=max_iter, snapshot_iter=1)
    assert result.status == 1
    assert_mentions(result.err, "diverged", "iteration 1", 'layer "y"')
    assert not list(marvin.folder.glob("out*.marvin"))


def test_the_first_layer_at_fault_is_named_and_earlier_snapshots_are_sound(marvin):
    marvin.write("x.tensor", np.ones((1, 1, 1), np.float32))
    marvin.write_weights({"calm.weight": np.float32([[1]]), "wild.weight": np.float32([[2]])})
    layers = [
        memory_data("x", 1),
        inner_product("x", "calm", 1, bias_term=False, train_me=False),
        inner_product("calm", "wild", 1, bias_term=False),
        squared_error("wild x"),
    ]
    marvin.write_net(layers, **PLAIN_DESCENT | {"snapshot_iter": 1}, base_lr=1001, max_iter=1000)
    result = marvin.attempt("train", "net.json", "init.marvin")
    assert result.status == 1
    assert_mentions(result.err, "diverged", 'layer "wild')
    snapshots = list(marvin.folder.glob("out*.marvin"))
    assert snapshots
    for snapshot in snapshots:
        marvin.run("test", "net.json", snapshot.name)  # It refuses a loss that is not finite.
