"""Each source of GPU plans gives the CPU's numbers, whether or not timing would have picked it."""

import json

import numpy as np
import pytest
from support.commands import gpu_is_hopper
from support.marks import in_precisions
from support.nets import activation, convolution, variable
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
    "many-tiles": ((9, 8, 130, 127), 8, [3, 3], [1, 1]),
}


@in_precisions("half", "bfloat16")
@pytest.mark.parametrize("engine", ["direct", "cudnn"])
@pytest.mark.parametrize("name", SHAPES)
def test_engine_agrees_with_the_cpu(marvin, monkeypatch, engine, name):
    if engine == "direct" and not gpu_is_hopper():
        pytest.skip("the direct kernels need a Hopper GPU")
    monkeypatch.setenv("MARVIN_ENGINE", engine)
    shape, outputs, window, padding = SHAPES[name]
    subject = convolution("x", "y", outputs, window, padding=padding)
    check_against_reference(marvin, Case([variable("x", *shape), subject, activation("y")]))

    # A plan that fails its own check is replaced by the reference, which would pass too.
    steps = json.loads(marvin.run("time", "net.json", "--json").out)["steps"]
    assert [step["plan"].startswith(engine) for step in steps if step["plan"]] == [True] * 3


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
