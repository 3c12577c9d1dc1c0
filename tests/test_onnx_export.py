"""marvin-tools export, against ONNX Runtime."""

import shutil

import numpy as np
import pytest
from support.commands import ROOT, registry
from support.compare import TOLERANCE, assert_close
from support.nets import activation, convolution, dropout, inner_product, layer, loss, memory_data, pooling, softmax
from support.probe import Case, coarse
from support.tools import needing, run_onnx

needing("onnx", "onnxruntime")
import onnx  # noqa: E402
from marvin_tools.onnx_layers import LAYERS  # noqa: E402

FLOAT = TOLERANCE["float"]
SHAPE = (3, 6, 8, 7)


def modes(kind):
    return next(entry["choices"] for entry in registry()[kind]["attributes"] if entry["key"] == "mode")


def pools(windows):
    return [
        pooling("x", f"{mode}{i}", window, mode, stride=stride, padding=padding, rounding=rounding)
        for mode in modes("Pooling")
        for i, (window, stride, padding, rounding) in enumerate(windows)
    ]


# Each reads x, and all its loose ends are compared.
NETS = {
    "activations": lambda: [activation("x", mode, mode) | {"slope": 0.123456789} for mode in modes("Activation")],
    "products": lambda: [
        convolution("x", "a", 4, [3, 2], stride=[2, 1], padding=1, dilation=[1, 2], group=2),
        activation("a"),
        dropout("a"),
        layer("Deconvolution", "a", "b", num_output=6, window=3, stride=2, padding=[1, 0], group=2, bias_term=False),
        inner_product("b", "c", 5),
        softmax("c", "c"),
    ],
    "pooling": lambda: [
        *pools([(3, 2, 1, "ceil"), (3, 2, 0, "ceil"), (2, 2, 1, "ceil"), (3, [2, 1], 1, "floor"), (1, 3, 0, "ceil")]),
        pooling("x", "tiles", 2),
        layer("Pooling", "x", "whole", mode="average_exclude", global_pooling=True),
    ],
    "normalizations": lambda: [
        *(layer("BatchNormalization", "x", mode, mode=mode, epsilon=0.1) for mode in modes("BatchNormalization")),
        *(layer("GroupNormalization", "x", f"groups{group}", group=group) for group in (0, 2)),
        layer("LRN", "x", "lrn", local_size=3, alpha=0.5, k=2),
        layer("Reshape", "x", "line", shape=[0, 6, -1]),
        layer("LRN", "line", "lrn1d", alpha=0.5),
    ],
    "arithmetic": lambda: [
        activation("x", "s", "TanH"),
        activation("s", "s", "Sigmoid"),
        layer("Reshape", "s", "flat", shape=[0, -1]),
        inner_product("flat", "gate", 6),
        *(layer("ElementWise", "x s gate", mode, mode=mode, coeff=[2, 1, -3]) for mode in modes("ElementWise")[2:]),
        activation("x", "r"),
        layer("ElementWise", "x r x", "equal", mode="ElementWise_EQL"),
        layer("Constant", "", "half", data=[0.5]),
        layer("ElementWise", "x half", "sum", mode="ElementWise_SUM"),
    ],
    "shapes": lambda: [
        layer("Crop", "x", "centre", shape=[0, 5, 4]),
        layer("Crop", "x", "corner", shape=[2, 5, 4], start=[3, 0, 2]),
        layer("Slice", "x", "a b", sizes=[2, 4]),
        layer("Concat", "b x a", "joined"),
        layer("Permute", "x", "turned", order=[0, 3, 1, 2]),
        *(layer("Upsample", "x", mode, mode=mode, scale=[2, 3]) for mode in modes("Upsample")),
    ],
    "shared weights and namesakes": lambda: [
        activation("x", "t", "TanH"),
        convolution("x t", "a b", 6, 1, name="twin"),
        convolution("a", "c", 6, 1, name="twin"),
    ],
    "in place on the input": lambda: [activation("x", "x", "TanH")],
}


def prepare(marvin, layers, **data):
    """Writes the net, and random weights of the right shapes with running statistics."""
    marvin.write("x.tensor", np.random.default_rng(0).normal(0, 3, SHAPE).astype(np.float32))
    idle = [convolution("x", "idle", 1, 1), loss("idle idle", "EuclideanSSE")]
    marvin.write_net([memory_data("x", 2, **data), *idle, *layers], max_iter=0, test_iter=0)
    weights = marvin.train()
    for kind in (each for each in layers if each["type"] == "BatchNormalization"):
        like = weights[f"{kind['name']}.weight"]
        weights |= {f"{kind['name']}.running_{name}": like for name in ("mean", "var")}
    marvin.write_weights({name: abs(coarse(*w.shape, seed=i)) + 0.1 for i, (name, w) in enumerate(weights.items())})


def export(tools, *flags, weights="init.marvin"):
    tools.run("export", "net.json", weights, "net.onnx", *flags)
    onnx.checker.check_model(tools.folder / "net.onnx", full_check=True)
    return tools.folder / "net.onnx"


@pytest.mark.parametrize("name", NETS)
def test_layers_match_at_another_batch_size(tools, marvin, name):
    layers = NETS[name]()
    prepare(marvin, layers)
    weights = "out.marvin" if "namesakes" in name else "init.marvin"
    ends = Case(layers).loose_ends()
    found = run_onnx(export(tools, "--responses", ",".join(ends), weights=weights), x=marvin.read("x.tensor"))
    for values, (end, expected) in zip(found.values(), marvin.extract(ends, weights=weights).items(), strict=True):
        assert_close(values, expected, FLOAT, end)


def test_only_the_layers_that_the_manual_lists_lack_an_export():
    assert set(registry()) - set(LAYERS) == {"LSTM", "Loss", "ROI", "ROIPooling", "SequenceGeneration", "Variable"}


@pytest.mark.parametrize("mean_shape", [(6, 8, 7), (1, 6, 5, 4)])
def test_the_mean_and_scale_are_part_of_the_graph(tools, marvin, mean_shape):
    marvin.write("mean.tensor", coarse(*mean_shape))
    prepare(marvin, [activation("x", "y", "TanH")], file_mean="mean.tensor", scale=0.1, mean=0.2, size_crop=[5, 4])
    found = run_onnx(export(tools), x=marvin.read("x.tensor")[:, :, 1:6, 1:5])
    assert_close(found["y"], marvin.extract(["y"])["y"], FLOAT)


def test_what_cannot_be_exported_is_named(tools, marvin):
    starts = layer("Constant", "", "starts", data=[0] * 6)
    prepare(marvin, [layer("BatchNormalization", "x", "n"), starts, layer("ROI", "x starts", "part", shape=[2, 2, 2])])
    marvin.write_weights({"other": coarse(1)}, "other.marvin")
    command = ["export", "net.json", "out.marvin", "net.onnx"]
    tools.refuses(*command, naming=["ROI", "part"])
    tools.refuses(*command, "--responses", "n", naming=["'n'", "running statistics"])
    tools.refuses(*command, "--responses", "absent", naming=["absent"])
    tools.refuses(*command, "--marvin", "absent", naming=["absent"])
    tools.refuses("export", "net.json", "other.marvin", "net.onnx", "--responses", "idle", naming=["idle", "weight"])
    tools.refuses("export", "net.json", "out.marvin", "out.marvin", naming=["input too"])
    (tools.folder / "x.tensor").unlink()
    tools.refuses(*command, naming=["x.tensor", "--shape"])


def test_a_trained_lenet_matches_and_comes_back(tools, marvin):
    needing("PIL", "tqdm")
    shutil.copytree(ROOT / "models/lenet", tools.folder, dirs_exist_ok=True)
    marvin.run("train", "net.json", "--set", "train.max_iter=10", "--set", "train.test_iter=0", "--seed", 1)
    images = marvin.read("sample/test-images.tensor")[:20]
    marvin.write("x.npy", images)
    expected = marvin.extract(["prob"], "--input", "data=x.npy", weights="runs/lenet.marvin")["prob"]
    assert_close(run_onnx(export(tools, weights="runs/lenet.marvin"), data=images)["prob"], expected, FLOAT)
    tools.run("import", "net.onnx", ".")
    assert_close(marvin.extract(["prob"], "--input", "data=x.npy", weights="weights.marvin")["prob"], expected, FLOAT)


def test_a_trained_unet_matches(tools, marvin):
    shutil.copy(ROOT / "models/unet3d/net.json", tools.folder)
    volumes = coarse(2, 1, 8, 8, 16)
    marvin.write("x.npy", volumes)
    marvin.write("y.npy", np.sign(volumes) + 1)
    inputs = ["--input", "data=x.npy", "--input", "label=y.npy"]
    marvin.run("train", "net.json", *inputs, "--set", "train.max_iter=2", "--set", "train.test_iter=0", "--seed", 1)
    expected = marvin.extract(["score"], *inputs, weights="runs/unet3d.marvin")["score"]
    model = export(tools, "--shape", "data=1,1,8,8,16", "--responses", "score", weights="runs/unet3d.marvin")
    assert_close(run_onnx(model, data=volumes)["score"], expected, FLOAT)
