"""Each source of GPU plans gives the CPU's numbers, whether or not timing would have picked it."""

import json

import numpy as np
import pytest
from support.commands import gpu_is_hopper
from support.marks import in_precisions
from support.nets import activation, convolution, inner_product, layer, pooling, variable
from support.probe import Case, check_against_reference

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("device", ["0"], ids=["gpu"])]

# Input, outputs, window, padding. The channels give every width of cell, and the sizes leave partial tiles.
SHAPES = {
    "1-pack": ((3, 8, 11, 19), 24, [3, 3], [1, 1]),
    "2-packs": ((2, 16, 17, 9), 64, [4, 4], [0, 2]),
    "3-packs": ((2, 20, 12, 12), 50, [5, 5], [0, 0]),
    "4-packs-3d": ((2, 32, 4, 9, 10), 32, [3, 3, 3], [1, 1, 1]),
    "8-packs": ((2, 64, 10, 17), 72, [3, 2], [1, 0]),
    "1d": ((2, 48, 37), 8, [5], [4]),
    "1-pack-3d": ((2, 8, 7, 9, 10), 40, [3, 2, 3], [2, 0, 1]),
    "12-packs": ((2, 96, 9, 9), 16, [2, 2], [0, 0]),
    "pointwise": ((4, 72, 6, 5), 40, [1, 1], [0, 0]),
    "many-tiles": ((9, 8, 130, 127), 8, [3, 3], [1, 1]),
}


def plans_after_check(marvin, monkeypatch, engine, layers):
    """A plan that fails its own check is replaced by the reference, which would pass too; so the names count."""
    if engine in ("direct", "small") and not gpu_is_hopper():
        pytest.skip("these kernels need a Hopper GPU")
    monkeypatch.setenv("MARVIN_ENGINE", engine)
    check_against_reference(marvin, Case(layers))
    return [step["plan"] for step in json.loads(marvin.run("time", "net.json", "--json").out)["steps"] if step["plan"]]


@in_precisions("half", "bfloat16")
@pytest.mark.parametrize("engine", ["direct", "cudnn"])
@pytest.mark.parametrize("name", SHAPES)
def test_engine_agrees_with_the_cpu(marvin, monkeypatch, engine, name):
    shape, outputs, window, padding = SHAPES[name]
    layers = [variable("x", *shape), convolution("x", "y", outputs, window, padding=padding), activation("y")]
    assert [plan.startswith(engine) for plan in plans_after_check(marvin, monkeypatch, engine, layers)] == [True] * 3


@in_precisions("half", "bfloat16")
@pytest.mark.parametrize("rectifies", [False, True])
@pytest.mark.parametrize("name", ["1-pack", "8-packs", "1-pack-3d"])
def test_the_direct_kernel_pools(marvin, monkeypatch, name, rectifies):
    shape, outputs, window, padding = SHAPES[name]
    layers = [variable("x", *shape), convolution("x", "y", outputs, window, padding=padding)]
    layers += [activation("y")] * rectifies + [pooling("y", "pool", 2, rounding="floor")]
    assert plans_after_check(marvin, monkeypatch, "direct", layers)[0] == "direct with pool"


@in_precisions("half")
@pytest.mark.parametrize(("size", "window"), [((9, 10), [2, 2]), ((3, 5, 9), [2, 1, 3])])
def test_the_direct_kernel_enlarges(marvin, monkeypatch, size, window):
    enlarge = layer("Deconvolution", "x", "y", num_output=20, window=window, stride=window)
    assert plans_after_check(marvin, monkeypatch, "direct", [variable("x", 2, 16, *size), enlarge])[0] == "direct"


SMALL = {
    "product": ([variable("x", 19, 100, 1, 1), inner_product("x", "y", 44), activation("y")], 2),
    "long-product": ([variable("x", 3, 64, 8, 9), inner_product("x", "y", 20)], 2),
    "strided": ([variable("x", 2, 24, 9, 11), convolution("x", "y", 40, [3, 2], stride=[2, 1], padding=[1, 1])], 1),
    "dilated-3d": ([variable("x", 1, 8, 5, 6, 7), convolution("x", "y", 9, [2, 3, 2], upscale=[2, 1, 3])], 1),
}


@in_precisions("half", "bfloat16")
@pytest.mark.parametrize("name", SMALL)
def test_the_small_kernel_agrees_with_the_cpu(marvin, monkeypatch, name):
    layers, steps_taken = SMALL[name]
    assert plans_after_check(marvin, monkeypatch, "small", layers).count("small") == steps_taken


# Input, window, stride, padding.
DEPTHWISE = {
    "3": ((2, 24, 9, 11), [3, 3], [2, 2], [1, 1]),
    "3-unpadded": ((3, 8, 14, 7), [3, 3], [2, 1], [0, 0]),
    "5": ((1, 136, 6, 7), [5, 4], [2, 3], [4, 2]),
    "5-3d": ((2, 16, 3, 13, 6), [2, 5, 3], [2, 2, 1], [1, 2, 1]),
}


@in_precisions("half", "float")
@pytest.mark.parametrize("name", DEPTHWISE)
def test_the_depthwise_kernel_agrees_with_the_cpu(marvin, monkeypatch, name):
    shape, window, stride, padding = DEPTHWISE[name]
    each = convolution("x", "y", shape[1], window, stride=stride, padding=padding, group=shape[1])
    layers = [variable("x", *shape), each, activation("y")]
    assert plans_after_check(marvin, monkeypatch, "depthwise", layers)[1] == "depthwise"


@pytest.mark.parametrize(("precision", "filters"), [("half", 1024), ("float", 70)])
@pytest.mark.parametrize("size", [(7, 6), (3, 7, 5)], ids=["2d", "3d"])
def test_unfolded_products_agree_with_the_cpu(marvin, monkeypatch, size, filters):
    wide = convolution("x", "y", filters, 3, stride=[1, 2, 1][-len(size) :], padding=1, upscale=[1, 1, 2][-len(size) :])
    plans = plans_after_check(marvin, monkeypatch, "unfolded", [variable("x", 2, 12, *size), wide, activation("y")])
    assert [plan.startswith("unfolded") for plan in plans] == [True] * 3


@in_precisions("half")
@pytest.mark.parametrize(("engine", "window"), [("cublas", 1), ("cudnn", 1), ("cudnn", 3), ("direct", 3)])
def test_a_fused_relu_does_not_hide_an_overflow(marvin, monkeypatch, engine, window):
    monkeypatch.setenv("MARVIN_ENGINE", engine)
    layers = [convolution("x", "huge", 8, [1, 1]), convolution("huge", "y", 8, [window, window]), activation("y")]
    marvin.write_net([variable("x", 2, 8, 9, 9), *layers])
    opposed = np.ones((8, 8, window, window), np.float32)
    opposed[:, ::2] = -1  # Infinity minus infinity.
    weights = {"x.weight": np.full((2, 8, 9, 9), 100), "huge.weight": np.full((8, 8, 1, 1), 100), "y.weight": opposed}
    weights |= {"huge.bias": np.zeros(8), "y.bias": np.zeros(8)}
    marvin.write_weights({name: values.astype(np.float32) for name, values in weights.items()})
    marvin.refuses("extract", "net.json", "init.marvin", "y", "y.npy", naming=['"y"', "finite"])
