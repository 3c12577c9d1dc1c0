"""Rewrites and memory reuse change no response and no gradient, including those of responses that they remove."""

import pytest
from support.marks import in_main_builds, in_precisions
from support.nets import activation, convolution, dropout, inner_product, layer, loss, pooling, softmax, variable
from support.probe import Case, check_against_reference, check_finite_differences, coarse, labels

# Chains share these shapes because each new one is timed on the GPU. No ReLU or max pooling follows a smooth function
# or more than two weighted layers: see Probe._draw.
X = variable("x", 4, 8, 6, 6)
CONV = convolution("x", "conv", 8, [3, 3], padding=[1, 1])
FC = inner_product("x", "fc", 20)
LABEL = {"label": labels(5, 4, 1, 1, 1)}


def stem(channels, size, window, stride, padding):
    """A first layer reads straight from the data, with few channels and no input gradient."""
    first = convolution("image", "conv", 20, window, stride=stride, padding=padding)
    return Case([first, activation("conv"), pooling("conv", "pool", 2)], {"image": coarse(2, channels, *size)})


def classify(features):
    return [inner_product(features, "score", 5), softmax("score", "prob"), loss("prob label")]


def add(inputs, output):
    return layer("ElementWise", inputs, output, mode="ElementWise_SUM")


def norm(source, output):
    return layer("BatchNormalization", source, output, mode="Spatial")


SIDE = convolution("x", "side", 8, [1, 1])


def skip_connection(second_channels):
    parts = [variable("a", 2, 16, 5, 6), variable("b", 2, second_channels, 5, 6), layer("Concat", "a b", "joined")]
    return Case([*parts, convolution("joined", "y", 7, [3, 3], padding=[1, 1]), activation("y")])


def tiled_pool(source, stride, padding):
    return pooling(source, "pool", [3, 3], stride=[stride] * 2, padding=[padding] * 2)


def grouped(source, output, channels, **attributes):
    return convolution(source, output, channels, [3, 2], padding=[1, 0], group=2, **attributes)


WIDE = variable("x", 2, 16, 5, 6)
ODD = variable("x", 2, 20, 11, 7)

CHAINS = {
    "concat-conv": skip_connection(8),
    "concat-conv-with-padding-lanes": skip_connection(13),
    "conv-relu6": Case([X, CONV, activation("conv", mode="ReLU6")]),
    "two-groups": Case([WIDE, grouped("x", "y", 32, bias_term=False), activation("x", "other", "TanH")]),
    "two-groups-twice": Case([WIDE, grouped("x", "a", 16), activation("a"), grouped("a", "y", 48), activation("y")]),
    "two-groups-norm": Case([WIDE, grouped("x", "conv", 16, bias_term=False), norm("conv", "y")]),
    "norm-relu": Case([X, norm("x", "y"), activation("y")]),
    "norm-sum-relu": Case([X, norm("x", "normal"), SIDE, add("normal side", "y"), activation("y")]),
    "norm-relu6": Case([X, norm("x", "y"), activation("y", mode="ReLU6")]),
    "global-mean": Case([ODD, layer("Pooling", "x", "y", mode="average_include", global_pooling=True)]),
    "wide-softmax": Case([variable("x", 4, 2100, 1, 1), softmax("x", "prob"), loss("prob label")], LABEL),
    "narrow-softmax": Case([X, convolution("x", "conv", 3, [1, 1]), softmax("conv", "y")]),
    "lrn-pool": Case([ODD, layer("LRN", "x", "y", alpha=0), tiled_pool("y", 2, 0)]),
    **{f"pool-3-by-{s}-padded-{p}": Case([ODD, tiled_pool("x", s, p)]) for s in (1, 2) for p in (0, 1, 2)},
    "two-residuals-of-one-input": Case(
        [X, SIDE, CONV, add("conv side", "a"), convolution("a", "z", 8, [1, 1]), add("z side", "y"), activation("y")]
    ),
    "conv-sum-relu": Case([X, CONV, SIDE, add("conv side", "y"), activation("y")]),
    "conv-sum-of-its-own-input": Case([X, SIDE, convolution("side", "z", 8, [1, 1]), add("z side", "y")]),
    "conv-norm": Case([X, convolution("x", "conv", 8, [3, 3], padding=[1, 1], bias_term=False), norm("conv", "y")]),
    "norm-sum": Case([X, norm("x", "normal"), SIDE, add("normal side", "y")]),
    "conv-relu-lrn": Case([X, CONV, activation("conv"), layer("LRN", "conv", "y", alpha=0.5)]),
    "inception": Case([X, CONV, activation("conv"), SIDE, activation("side"), layer("Concat", "conv side x", "y")]),
    "relu-read-by-two-convolutions": Case(
        [X, CONV, activation("conv"), convolution("conv", "a", 8, [1, 1]), convolution("conv", "b", 8, [1, 1])]
    ),
    "conv-relu-pool": Case([X, CONV, activation("conv", "relu"), pooling("relu", "pool", [2, 2])]),
    "conv-relu-overlapping-pool": Case([X, CONV, activation("conv"), pooling("conv", "pool", [3, 3], stride=[2, 2])]),
    "conv-pool-relu": Case([X, CONV, pooling("conv", "pool", [2, 2]), activation("pool")]),
    "conv-tanh-average": Case([X, CONV, activation("conv", mode="TanH"), pooling("conv", "y", 2, "average_include")]),
    "conv-relu-conv-relu": Case(
        [X, CONV, activation("conv"), convolution("conv", "y", 8, [3, 3], padding=[1, 1]), activation("y")]
    ),
    "stem-1-channel": stem(1, (12, 12), [5, 5], [1, 1], [0, 0]),
    "stem-1-channel-strided": stem(1, (13, 10), [3, 4], [2, 2], [1, 0]),
    "stem-3-channels-stride-2": stem(3, (15, 14), [7, 7], [2, 2], [3, 3]),
    "stem-3-channels-stride-4": stem(3, (23, 25), [11, 11], [4, 4], [0, 0]),
    "stem-3d": stem(1, (8, 9, 7), [3, 3, 3], [2, 2, 2], [1, 1, 1]),
    "stem-with-input-gradient": Case(
        [variable("x", 2, 3, 15, 14), convolution("x", "y", 20, [7, 7], stride=[2, 2], padding=[3, 3]), activation("y")]
    ),
    "fc-relu-dropout": Case([X, FC, activation("fc", "relu"), dropout("relu", "kept"), *classify("kept")], LABEL),
    "fc-relu-dropout-in-place": Case([X, FC, activation("fc"), dropout("fc"), *classify("fc")], LABEL),
    "dropout-in-place-after-sigmoid": Case([X, FC, activation("fc", mode="Sigmoid"), dropout("fc")]),
    "dropout-in-place-after-pool": Case([X, pooling("x", "pool", [2, 2]), dropout("pool")]),
    "in-place-after-a-reader": Case([X, CONV, pooling("conv", "pool", [2, 2]), activation("conv", mode="TanH")]),
    "in-place-on-a-parameter": Case([X, activation("x"), CONV]),
    "softmax-in-place": Case([X, FC, softmax("fc", "fc"), loss("fc label")], LABEL),
    "softmax-with-a-second-reader": Case(
        [X, FC, softmax("fc", "prob"), loss("prob label", loss_weight=0.125), activation("prob", "y", "TanH")], LABEL
    ),
    "branch-before-relu": Case([X, CONV, activation("conv", "relu"), pooling("conv", "pool", 2, "average_include")]),
    "branch-after-relu": Case(
        [X, CONV, activation("conv"), pooling("conv", "pool", 2), inner_product("conv", "y", 20)]
    ),
    "branches-of-the-input": Case([X, CONV, FC, activation("x", "y", "Sigmoid")]),
    "shared-weights": Case(
        [X, variable("z", 4, 8, 6, 6), convolution("x z", "a b", 8, [3, 3], padding=[1, 1]), activation("a")]
    ),
    "lenet": Case(
        [
            convolution("image", "conv1", 20, [5, 5]),
            pooling("conv1", "pool1", [2, 2]),
            inner_product("pool1", "fc", 20),
            activation("fc"),
            *classify("fc"),
        ],
        {"image": coarse(4, 1, 12, 12), **LABEL},
    ),
}


@in_main_builds
@pytest.mark.parametrize("name", CHAINS)
def test_builds_agree(marvin, name):
    check_against_reference(marvin, CHAINS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["0"], ids=["gpu"])
@in_precisions("bfloat16", "double")
@pytest.mark.parametrize("name", ["conv-relu-pool", "lenet"])
def test_rarer_precisions_agree_on_the_gpu(marvin, name):
    check_against_reference(marvin, CHAINS[name])


@in_precisions("double")
@pytest.mark.parametrize("name", CHAINS)
def test_gradients_match_finite_differences(marvin, name):
    check_finite_differences(marvin, CHAINS[name])
