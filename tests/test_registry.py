"""Every registered layer, in every mode, has true gradients and gives the same numbers in every build.

A new layer is checked with no change here, on Variables of shape SHAPE. One that needs other inputs gets an entry in
SPECIAL_INPUTS; further shapes go in MORE_CASES.
"""

import numpy as np
import pytest
from support.commands import call, registry
from support.marks import in_main_builds, in_precisions
from support.nets import (
    activation,
    convolution,
    dropout,
    inner_product,
    layer,
    loss,
    pooling,
    softmax,
    squared_error,
    variable,
)
from support.probe import Case, check_against_reference, check_finite_differences, coarse, labels

SHAPE = (2, 5, 6, 7)
X = variable("x", *SHAPE)
CLASSES = labels(5, 2, 1, 6, 7)
FLAGS = np.float32([[0, 0, 1], [1, 1, 1], [1, 0, 1], [0, 1, 1]]).reshape(4, 3, 1)
BOXES = np.float32([[1, 0, 10, 2, 12], [0, 3, 5, -4, 7], [1, 4, 20, 0, 9]])


def reading(inputs, before=(X,), **data):
    return lambda subject: Case([*before, subject | {"in": inputs.split()}], data)


# By type, or by type and mode: what makes a case of the layer.
SPECIAL_INPUTS = {
    # The divisor stays away from zero, and labels are what EQL compares.
    "ElementWise ElementWise_DIV": reading("x by", by=abs(coarse(*SHAPE)) + 1),
    "ElementWise ElementWise_EQL": lambda subject: Case(
        [
            X,
            subject | {"in": ["a", "b"], "out": ["same"]},
            layer("ElementWise", "x same", "y", mode="ElementWise_MUL"),
        ],
        {"a": labels(2, *SHAPE), "b": np.ones(SHAPE, np.float32)},
    ),
    "BatchNormalization": reading("x", [variable("x", 16, 5, 3, 2)]),
    "LSTM": lambda subject: Case([variable("x", 4, 3, 5), subject | {"in": ["x", "flags"]}], {"flags": FLAGS}),
    "Loss": reading("x target", target=coarse(*SHAPE)),
    "Loss MultinomialLogistic": reading("p label", [X, softmax("x", "p", stable_gradient=False)], label=CLASSES),
    "Loss MultinomialLogistic_StableSoftmax": reading("p label", [X, softmax("x", "p")], label=CLASSES),
    "Loss HingeL1": reading("x label", label=CLASSES),
    "Loss HingeL2": reading("x label", label=CLASSES),
    "Loss SigmoidCrossEntropy": reading("x target", target=labels(2, *SHAPE)),
    "Loss Dice": reading("p label", [X, softmax("x", "p")], label=CLASSES),
    "ROI": reading("x start", start=np.float32([[0, 2, 1], [0, 0, 3]])),
    "ROIPooling": reading("x boxes", boxes=BOXES),
    "Slice": lambda subject: Case([X, subject | {"in": ["x"], "out": ["y", "z"], "sizes": [2, 3]}]),
    "Loss Contrastive": lambda subject: Case(
        [variable("a", 4, 5, 1, 1), variable("b", 4, 5, 1, 1), subject | {"in": ["a", "b", "similar"], "margin": 8}],
        {"similar": np.float32([1, 0, 0, 1]).reshape(4, 1, 1, 1)},
    ),
}

# Contrastive divides by distance + 1e-4, as the original does.
GRADIENT_TOLERANCE = {"Loss-Contrastive": 1e-3, "Loss-Contrastive-spatial-fractional": 1e-3}


def on(shape, *layers, **data):
    return Case([variable("x", *shape), *layers], data)


def on_pair(first, second, subject):
    return Case([variable("a", *first), variable("b", *second), subject])


def on_packed(shape, *layers, **data):
    """The layers read "h", which has the padded channels-last layout."""
    return on(shape, activation("x", "h", "TanH"), *layers, **data)


# Channel counts straddle the multiples of 8 to which the GPU layout pads.
MORE_CASES = {
    "Convolution-1d": on((2, 3, 11), convolution("x", "y", 4, [3], stride=[2], padding=[1])),
    "Convolution-3d": on((2, 3, 4, 5, 6), convolution("x", "y", 4, [2, 3, 3], stride=[1, 2, 1], padding=[1, 0, 1])),
    "Convolution-1-channel-batch-1": on((1, 1, 9, 8), convolution("x", "y", 3, [5, 3], padding=[2, 0])),
    "Convolution-pointwise-8-channels": on((2, 8, 3, 3), convolution("x", "y", 16, [1, 1])),
    "Convolution-groups-20-channels": on((2, 20, 5, 4), convolution("x", "y", 6, [3, 2], group=2)),
    "Convolution-depthwise": on((2, 8, 5, 5), convolution("x", "y", 8, [3, 3], group=8, padding=[1, 1])),
    "Convolution-dilated": on((2, 3, 9, 8), convolution("x", "y", 4, [3, 2], upscale=[2, 3])),
    "Convolution-stride-beyond-window": on((2, 3, 8, 9), convolution("x", "y", 4, [2, 2], stride=[3, 4])),
    "Convolution-padding-beyond-window": on((1, 3, 3, 4), convolution("x", "y", 4, [3, 3], padding=[4, 3])),
    "Convolution-pairs": on_pair((2, 3, 5, 5), (1, 3, 4, 6), convolution("a b", "y z", 4, [3, 3])),
    "InnerProduct-1d-batch-1": on((1, 3, 5), inner_product("x", "y", 7)),
    "InnerProduct-3d": on((3, 20, 2, 2, 3), inner_product("x", "y", 8)),
    "InnerProduct-no-bias": on((3, 8, 1, 1), inner_product("x", "y", 20, bias_term=False)),
    "InnerProduct-pairs": on_pair((2, 3, 2, 2), (2, 3, 2, 2), inner_product("a b", "y z", 5)),
    **{
        f"Pooling-{mode}-{name}": on(shape, pooling("x", "y", window, mode, stride=stride, padding=padding))
        for mode in ("max", "average_include", "average_exclude")
        for name, shape, window, stride, padding in (
            ("1d", (1, 1, 10), [3], [2], [1]),
            ("overlapping", (2, 20, 8, 7), [3, 3], [2, 2], [1, 0]),
            ("3d", (2, 8, 5, 4, 5), [2, 3, 2], [2, 1, 2], [0, 1, 0]),
        )
    },
    **{
        f"Pooling-max-{name}": on(shape, pooling("x", "y", window, stride=stride, padding=padding))
        for name, shape, window, stride, padding in (
            ("unit-stride", (2, 9, 5, 6), [3, 3], [1, 1], [1, 1]),
            ("3d-tiles", (1, 9, 5, 4, 6), [2, 2, 2], [2, 2, 2], [0, 0, 0]),
            ("padded-tiles", (1, 3, 5, 6), [2, 2], [2, 2], [1, 2]),
            ("289-taps", (1, 3, 19, 18), [17, 17], [1, 1], [0, 0]),
        )
    },
    "BatchNormalization-3d": on((3, 20, 2, 3, 4), layer("BatchNormalization", "x", "y", mode="Spatial")),
    "BatchNormalization-pairs": on_pair(
        (4, 3, 2, 2), (3, 3, 5, 1), layer("BatchNormalization", "a b", "y z", mode="Spatial")
    ),
    **{f"LRN-of-{size}": on((2, 20, 3, 2), layer("LRN", "x", "y", local_size=size, alpha=0.75)) for size in (4, 5, 16)},
    "Concat-whole-packs": on_pair((2, 8, 3, 2), (2, 16, 3, 2), layer("Concat", "a b a b b a", "y")),
    "ElementWise-three": on_pair(
        SHAPE, SHAPE, layer("ElementWise", "a b a", "y", mode="ElementWise_SUM", coeff=[1, -0.5, 0.25])
    ),
    **{
        f"ElementWise-{mode}-broadcast": on_pair(
            (2, 5, 1, 7), (1, 5, 6, 1), layer("ElementWise", "a b", "y", mode=f"ElementWise_{mode}")
        )
        for mode in ("SUB", "MUL", "MAX")
    },
    **{
        f"ElementWise-{mode}-packed": on(
            SHAPE, activation("x", "s", "Sigmoid"), layer("ElementWise", "x s", "y", mode=f"ElementWise_{mode}")
        )
        for mode in ("SUB", "MUL", "MIN", "DIV")
    },
    "ElementWise-factors-by-item": on(
        SHAPE,
        layer("ElementWise", "x x x by", "y", mode="ElementWise_SUM", last_in_is_coeff=True),
        by=coarse(2, 3, 1, 1),
    ),
    "Pooling-pairs": on_pair((2, 3, 4, 4), (1, 3, 5, 7), pooling("a b", "y z", [2, 2])),
    "Activation-pairs": on_pair((2, 3, 5), (1, 20, 2, 3, 2), activation("a b", "y z", "TanH")),
    "Dropout-pairs": on_pair((2, 20, 3, 3), (2, 1, 9, 9), dropout("a b", "y z", dropout_rate=0.25)),
    **{
        f"LSTM-static-{units}-units": Case(
            [variable("x", 4, 3, 2, 5), variable("z", 3, 2, 3), layer("LSTM", "x flags z", "y", num_output=units)],
            {"flags": FLAGS},
        )
        for units in (3, 8, 11)
    },
    "Reshape-packed": on_packed((2, 10, 3, 2), layer("Reshape", "h", "y", shape=[-1, 3, 4])),
    "Crop-packed-3d": on_packed((2, 20, 4, 5, 3), layer("Crop", "h", "y", shape=[9, 2, 3, 0], start=[3, 1, 2, 0])),
    "Crop-shared-input": on_packed(SHAPE, layer("Crop", "h h", "y z", shape=[0, 3, 3]), softmax("h", "p")),
    "ROI-packed-1d": on_packed((2, 11, 9), layer("ROI", "h at", "y", shape=[3, 4]), at=np.float32([[7, 5], [1, 0]])),
    "Slice-packed": on_packed((2, 18, 3, 2), layer("Slice", "h", "y z w")),
    "Slice-spatial": on_packed(SHAPE, layer("Slice", "h", "y z", axis=3, sizes=[6, 1])),
    "Permute-packed-3d": on_packed((2, 9, 3, 4, 2), layer("Permute", "h", "y", order=[3, 4, 0, 1, 2])),
    "Upsample-linear-3d": on((1, 9, 3, 1, 4), layer("Upsample", "x", "y", mode="linear", scale=[3, 2, 1])),
    "Upsample-nearest-1d": on((2, 3, 5), layer("Upsample", "x", "y", scale=3)),
    "ROIPooling-3d": on(
        (2, 9, 4, 5, 6),
        layer("ROIPooling", "x boxes", "y", shape=[2, 2, 4], spatial_scale=1),
        boxes=np.float32([[1, 0, 3, 0, 4, 0, 5], [1, 1, 1, 2, 4, 3, 9], [0, 0, 2, 1, 3, 2, 3]]),
    ),
    "GroupNormalization-across-packs": on((3, 20, 2, 3, 4), layer("GroupNormalization", "x", "y", group=4)),
    "GroupNormalization-one-group": on((1, 40, 1, 1), layer("GroupNormalization", "x", "y", group=1)),
    "GroupNormalization-large": on((2, 3, 40, 60), layer("GroupNormalization", "x", "y")),
    "GroupNormalization-pairs": on_pair((2, 6, 9), (1, 6, 5), layer("GroupNormalization", "a b", "y z", group=2)),
    "Loss-Contrastive-spatial-fractional": Case(
        [variable("a", 3, 9, 2, 3), variable("b", 3, 9, 2, 3), loss("a b similar", "Contrastive", margin=20)],
        {"similar": np.float32([[0.25], [0], [1]])},
    ),
    "Loss-Dice-one-channel": on(
        (2, 1, 4, 5, 6),
        activation("x", "p", "Sigmoid"),
        loss("p label", "Dice", ignore_label=2),
        label=labels(3, 2, 1, 4, 5, 6),
    ),
    "Loss-smoothed-ignoring": on(
        SHAPE, softmax("x", "p"), loss("p label", label_smoothing=0.25, ignore_label=3), label=CLASSES
    ),
    "Softmax-3d": on((1, 20, 2, 3, 2), softmax("x", "y")),
    "Softmax-300-classes": on((3, 300, 1, 1), softmax("x", "y")),
    "Loss-300-classes": on((3, 300, 1, 1), softmax("x", "p"), loss("p label"), label=labels(300, 3, 1, 1, 1)),
    "Loss-without-softmax": on(
        SHAPE, activation("x", "p", "Sigmoid"), loss("p label", "MultinomialLogistic"), label=CLASSES
    ),
    **{
        f"Loss-weighted-{name}": on(
            SHAPE,
            softmax("x", "p"),
            loss("p label w", loss_weight=0.5, loss_weights=[0.5, 1, 2, 0, 1.5]),
            label=CLASSES,
            w=abs(coarse(items, 5, 6, 7)),
        )
        for name, items in (("by-element", 2), ("by-one-item", 1))
    },
    "Loss-weighted-EuclideanSSE": on(
        SHAPE, squared_error("x target w", loss_weight=4), target=coarse(*SHAPE), w=abs(coarse(*SHAPE, seed=1))
    ),
}


def default_case(entry, settings):
    inputs = [f"x{index}" for index in range(entry["inputs"][0])]
    examples = {each["key"]: each["example"] for each in entry["attributes"] if each["required"]}
    subject = examples | layer(entry["type"], " ".join(inputs), "" if entry["outputs"] == "none" else "y") | settings
    for key in (f"{entry['type']} {subject.get('mode')}", entry["type"]):
        if key in SPECIAL_INPUTS:
            return SPECIAL_INPUTS[key](subject)
    return Case([*(variable(name, *SHAPE) for name in inputs), subject])


def registered_cases():
    for kind, entry in registry().items():
        if entry["inputs"][0] == 0:
            continue  # Sources have no gradient; test_data.py checks what they serve.
        choices = [
            (each["key"], choice)
            for each in entry["attributes"]
            if each["key"] != "phase" and not each["key"].endswith("_filler")
            for choice in each.get("choices") or []
        ]
        if not choices:
            yield kind, default_case(entry, {})
        for key, choice in choices:
            yield f"{kind}-{choice}" if key == "mode" else f"{kind}-{key}-{choice}", default_case(entry, {key: choice})


CASES = dict(registered_cases()) | MORE_CASES


@in_precisions("double")
@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(marvin, name):
    check_finite_differences(marvin, CASES[name], GRADIENT_TOLERANCE.get(name, 1e-5))


@in_main_builds
@pytest.mark.parametrize("name", CASES)
def test_builds_agree(marvin, name):
    check_against_reference(marvin, CASES[name])


def test_core_layers_are_registered():
    """Otherwise the loops above would pass over a lost layer."""
    core = {"MemoryData", "Convolution", "Pooling", "InnerProduct", "Activation", "Dropout", "Softmax", "Loss"}
    assert core <= set(registry())
    assert {"Activation-TanH", "Pooling-average_exclude", "Loss-MultinomialLogistic"} <= set(CASES)


@pytest.mark.parametrize("kind", sorted(set(registry()) - {"Variable"}))
def test_layer_is_documented(kind):
    entry, page = registry()[kind], call("layers").succeeded().out
    assert entry["doc"]
    assert kind in page
    for attribute in entry["attributes"]:
        assert attribute["doc"], attribute["key"]
        assert attribute["key"] in page
