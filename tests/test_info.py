"""marvin info, and the labels that --shape leaves out."""

import json
import re

import numpy as np
import pytest
from support.commands import assert_mentions, call
from support.nets import convolution, inner_product, layer, loss, memory_data, softmax, squared_error
from support.probe import coarse, labels

SHAPE = ("--shape", "data=4,3,8,8")
CLASSIFIER = [
    memory_data("data label", 2),
    convolution("data", "conv", 5, 3),
    layer("BatchNormalization", "conv", "norm", mode="Spatial"),
    inner_product("norm", "fc", 7),
    softmax("fc", "prob"),
    loss("prob label"),
]


def attempt(marvin, *arguments):
    return call("info", *arguments, precision=marvin.precision, folder=marvin.folder)


def info(marvin, layers, *flags):
    """The net has no train block."""
    (marvin.folder / "net.json").write_text(json.dumps({"layers": layers}))
    return attempt(marvin, "net.json", *flags).succeeded().out


def row(page, name):
    return next(line.split() for line in page.splitlines() if line.startswith(f"{name} "))


def mebibytes(page, phase):
    amount, unit = re.search(rf"^{phase}: .* (\S+) ([MG])iB", page, re.MULTILINE).groups()
    return float(amount) * (1024 if unit == "G" else 1)


def test_lists_shapes_parameters_and_flops_without_data_files(marvin):
    page = info(marvin, CLASSIFIER, *SHAPE)
    assert row(page, "conv") == ["conv", "Convolution", "conv", "[4,5,6,6]", "140", str(2 * 4 * 36 * 135)]
    assert row(page, "norm")[-2] == "10"
    assert row(page, "fc") == ["fc", "InnerProduct", "fc", "[4,7,1,1]", "1267", str(2 * 4 * 1260)]
    assert "\nparameters: 1417\n" in page
    assert row(page, "training:")[1] == str(2 * 4 * (36 * 135 + 1260))
    assert marvin.listing() == {"net.json"}


def test_takes_shapes_from_the_data_files(marvin):
    marvin.write("data.tensor", coarse(6, 3, 8, 8))
    marvin.write("label.tensor", labels(7, 6))
    assert "[2,5,6,6]" in row(info(marvin, CLASSIFIER), "conv")


def test_missing_data_suggests_shape(marvin):
    marvin.write_net(CLASSIFIER)
    result = attempt(marvin, "net.json")
    assert result.status == 1
    assert_mentions(result.err, "data.tensor", "--shape")
    assert_mentions(attempt(marvin, "net.json", "--shape", "dada=1,1").err, '"dada"', '"data"')


def test_counts_shared_weights_once_and_layers_of_either_phase(marvin):
    layers = [
        memory_data("data twin", 2),
        inner_product("data twin", "a b", 3),
        inner_product("a", "extra", 2, phase="Testing"),
        squared_error("a b"),
    ]
    assert "\nparameters: 26\n" in info(marvin, layers, "--shape", "data=2,5", "--shape", "twin=2,5")


@pytest.mark.parametrize("phase", ["Testing", "TrainingTesting"])
def test_a_net_for_inference_has_no_training_figures(marvin, phase):
    page = info(marvin, [memory_data("data label", 2, phase=phase), *CLASSIFIER[1:-1]], *SHAPE)
    assert "\nparameters: 1417\n" in page
    assert "testing:" in page
    assert "training:" not in page


def test_reports_more_memory_than_any_machine_has(marvin):
    layers = [memory_data("data label", 2), inner_product("data", "fc", 1 << 20), loss("fc label")]
    page = info(marvin, layers, "--shape", f"data=8,{1 << 20}")
    weights = 4 << 20
    assert weights <= mebibytes(page, "testing") < 1.01 * weights
    # Weights, gradients and momentum; the solver's tables of addresses add 1/64 of the weights.
    assert 3 * weights <= mebibytes(page, "training") < 3.02 * weights


@pytest.mark.parametrize(
    ("sources", "scoring"),
    [
        (["data label"], loss("prob label")),
        (["data", "label"], loss("prob label")),
        (["data label weight"], loss("prob label weight")),
        (["data target"], squared_error("prob target")),
    ],
    ids=["per pixel", "in a layer of its own", "weighted", "regression"],
)
def test_a_label_gets_the_shape_that_its_loss_needs(marvin, sources, scoring):
    layers = [*(memory_data(names, 2) for names in sources), CLASSIFIER[1], softmax("conv", "prob"), scoring]
    assert ("target [4,5,6,6]" if "target" in scoring["in"] else "label [4,1,6,6]") in info(marvin, layers, *SHAPE)
    assert json.loads(marvin.run("time", "net.json", *SHAPE, "--json").out)["skipped_updates"] == 0


def test_labels_are_followed_through_reshapes_and_comparisons(marvin):
    sequence = [
        memory_data("data flags label", 2),
        layer("LSTM", "data flags", "h", num_output=3),
        layer("Reshape", "label", "rows", shape=[-1, 1, 1]),
        loss("h rows"),
    ]
    assert "rows [20,1,1]" in info(marvin, sequence, "--shape", "data=5,4,3", "--shape", "flags=5,4,1")
    twins = [
        memory_data("data label", 2),
        memory_data("twin twin_label", 2),
        inner_product("data twin", "a b", 3),
        layer("ElementWise", "label twin_label", "same", mode="ElementWise_EQL"),
        loss("a b same", "Contrastive"),
    ]
    assert "same [4,1,1,1]" in info(marvin, twins, *SHAPE, "--shape", "twin=4,3,8,8")


def test_lists_the_records_of_a_file(marvin):
    marvin.write_weights({"a.weight": coarse(2, 3), "b": np.zeros(4, np.uint8)}, "weights.bin")
    page = attempt(marvin, "weights.bin").succeeded().out
    assert row(page, "a.weight") == ["a.weight", "float", "[2,3]", "6"]
    assert row(page, "b") == ["b", "uint8", "[4]", "4"]
    marvin.write("array.npy", np.zeros((5, 2), np.int16))
    assert "int16  [5,2]" in attempt(marvin, "array.npy").succeeded().out


def test_a_failed_download_is_named(marvin):
    (marvin.folder / "weights.marvin").write_text("<html>")
    result = attempt(marvin, "weights.marvin")
    assert result.status == 1
    assert_mentions(result.err, "weights.marvin", "HTML")


def test_json_has_each_use_of_a_layer_with_its_defaults_and_shapes(marvin):
    twins = convolution("data wide", "a b", 5, 3, name='"\n', dilation=2, weight_lr_mult=0.123456789)
    page = info(marvin, [memory_data("data label", 2), layer("Upsample", "data", "wide"), twins], *SHAPE, "--json")
    data, _, first, second = json.loads(page)["testing"]
    assert data["out"] == [{"name": "data", "shape": [4, 3, 8, 8]}, None]
    assert (first["name"], first["index"], second["index"]) == ('"\n', 2, 2)
    assert (second["in"], second["out"]) == (["wide"], [{"name": "b", "shape": [4, 5, 12, 12]}])
    assert second["parameters"] == {"weight": [5, 3, 3, 3], "bias": [1, 5, 1, 1]}
    assert [second["settings"][key] for key in ("upscale", "stride", "weight_lr_mult")] == [[2], [1], 0.123456789]
