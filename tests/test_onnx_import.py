"""marvin-tools import, on small graphs, against ONNX Runtime."""

import json

import numpy as np
import pytest
from support.compare import TOLERANCE, assert_close
from support.tools import needing, run_onnx

needing("onnx", "onnxruntime", "PIL", "tqdm")
from support.onnx_models import write_classifier, write_model  # noqa: E402

IMAGE = (4, 9, 8)
FILTERS = {"w": (6, 4, 3, 3), "b": (6,)}
NORM = {"s": (4,), "t": (4,)}


def case(nodes, shape=IMAGE, opset=20, **constants):
    return shape, nodes, opset, constants


EXACT = {
    "conv": case("y = Conv<strides=[2, 1], pads=[1, 2, 1, 2], dilations=[1, 2]>(x, w, b)", **FILTERS),
    "conv-1d-groups": case("y = Conv<group=2>(x, w)", (4, 11), w=(6, 2, 3)),
    "conv-3d": case("y = Conv<pads=[1, 0, 1, 1, 0, 1]>(x, w, b)", (2, 4, 5, 6), w=(3, 2, 3, 2, 3), b=(3,)),
    "conv-uneven": case("y = Conv<strides=[2, 3], pads=[0, 2, 2, 0]>(x, w, b)", **FILTERS),
    "conv-same-upper": case('y = Conv<strides=[2, 2], auto_pad="SAME_UPPER">(x, w)', **FILTERS),
    "conv-same-lower": case('y = Conv<strides=[2, 2], auto_pad="SAME_LOWER">(x, w)', **FILTERS),
    "deconv": case("y = ConvTranspose<strides=[2, 2], group=2>(x, w, b)", w=(4, 3, 2, 2), b=(6,)),
    "deconv-uneven": case(
        "y = ConvTranspose<strides=[2, 2], pads=[1, 0, 1, 2], output_padding=[1, 0]>(x, w)", w=(4, 3, 3, 3)
    ),
    "gemm": case("f = Flatten(x) y = Gemm<alpha=0.5, beta=2.0>(f, w, b)", w=(288, 5), b=(1, 5)),
    "matmul-bias": case("p = MatMul(x, w) y = Add(b, p)", (7,), w=(7, 5), b=(5,)),
    "matmul-read-twice": case("p = MatMul(x, w) y = Add(p, b) y2 = Relu(p)", (7,), w=(7, 5), b=(5,)),
    "batch-norm": case("y = BatchNormalization<epsilon=0.1>(x, s, t, t, variance)", variance=(4,), **NORM),
    "instance-norm": case("y = InstanceNormalization(x, s, t)", **NORM),
    "group-norm": case("y = GroupNormalization<num_groups=2>(x, s, t)", opset=21, **NORM),
    "group-norm-of-pytorch": case(
        "a = Reshape(x, to) b = InstanceNormalization(a, s, s) own = Shape(x) c = Reshape(b, own) y = Mul(c, t)",
        to=[0, 2, -1],
        s=(2,),
        t=(4, 1, 1),
    ),
    "lrn": case("y = LRN<size=3, alpha=0.5, beta=0.6, bias=2.0>(x)"),
    **{name: case(f"y = {name}(x)") for name in ("Relu", "Sigmoid", "Tanh", "Gelu", "HardSwish", "HardSigmoid")},
    **{name: case(f"y = {name}(x)") for name in ("GlobalAveragePool", "GlobalMaxPool", "Identity", "Dropout")},
    "leaky": case("y = LeakyRelu<alpha=0.3>(x)"),
    "relu6": case("y = Clip(x, low, high)", low=0.0, high=6.0),
    "clip-of-opset-10": case("y = Clip<min=-1.0, max=2.0>(x)", opset=10),
    "silu": case("s = Sigmoid(x) y = Mul(s, x) y2 = Identity(s)"),
    "hard-swish-in-parts": case("s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)"),
    "squeeze-excite": case("p = GlobalAveragePool(x) s = Sigmoid(p) y = Mul(s, x)"),
    **{
        name: case(f"t = Tanh(x) s = Sigmoid(t) y = {name}(x, s{', x' * (name in ('Sum', 'Min'))})")
        for name in ("Add", "Sum", "Sub", "Mul", "Div", "Min", "Max")
    },
    "constants": case("a = Sub(x, c) b = Div(a, k) d = Sub(e, b) y = Mul(d, e)", c=(4, 1, 1), k=3.0, e=(9, 8)),
    **{
        f"{name}-{settings}": case(f"y = {name}<kernel_shape=[3, 2], strides=[2, 2], {settings}{more}>(x)", (4, 8, 7))
        for name, more in (("MaxPool", ""), ("AveragePool", ""), ("AveragePool ", ", count_include_pad=1"))
        for settings in ("pads=[1, 0, 1, 0]", "pads=[1, 1, 1, 1], ceil_mode=1", "pads=[0, 1, 2, 0]")
    },
    "pool-stride-is-one": case("y = MaxPool<kernel_shape=[2]>(x)", (3, 7)),
    "mean": case("y = ReduceMean<keepdims=0>(x, axes)", axes=[-1, 2]),
    "max-of-opset-13": case("y = ReduceMax<axes=[2, 3]>(x)", opset=13),
    "pad": case("y = Pad(x, pads)", pads=[0, 0, 1, 0, 0, 0, 2, 3]),
    "nearest": case(
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", by)', by=[1.0, 1, 2, 3]
    ),
    "nearest-centred": case('y = Resize(x, "", by)', by=[1.0, 1, 3, 2]),
    "linear-to-a-computed-size": case(
        's = Shape<end=2>(x) to = Concat<axis=0>(s, size) y = Resize<mode="linear">(x, "", "", to)', size=[18, 24]
    ),
    "concat": case("t = Tanh(x) one = Concat<axis=1>(t) y = Concat<axis=-3>(x, one, x)"),
    "slice": case("y = Slice(x, starts, ends, axes)", starts=[-5, 1], ends=[99, -1], axes=[-1, 1]),
    "slice-of-all-items": case("y = Slice(x, starts, ends)", starts=[0, 1], ends=[2**63 - 1, 3]),
    "split": case("y, y2 = Split<axis=2>(x, sizes)", sizes=[2, 7]),
    "shuffle": case(
        "a = Reshape(x, to) b = Transpose<perm=[0, 2, 1, 3, 4]>(a) y = Reshape(b, back)",
        to=[-1, 2, 2, 9, 8],
        back=[0, 4, 9, 8],
    ),
    "squeeze": case("a = Unsqueeze(x, axes) y = Squeeze(a, axes) y2 = Cast<to=1>(a)", axes=[2]),
    "softmax": case("y = Softmax<axis=1>(x) y2 = Softmax(x)"),
    "dead-branch": case("unread = Cos(x) y = Relu(x)"),
}

REFUSED = {
    "Cos (used 2x), Erf": case("a = Cos(x) b = Erf(a) y = Cos(b)"),
    "custom.Relu": case("y = custom.Relu(x)"),
    "RandomNormal": case("r = RandomNormal<shape=[8]>() y = Add(x, r)"),
    "approximate = tanh": case('y = Gelu<approximate="tanh">(x)'),
    "align_corners": case(
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", by)', by=[1.0, 1, 2, 2]
    ),
    "2.1": case('y = Resize(x, "", by)', by=[1.0, 1, 2.1, 2]),
    "reflect": case('y = Pad<mode="reflect">(x, pads)', pads=[0, 0, 1, 1] * 2),
    "dilated": case("y = MaxPool<kernel_shape=[2, 2], dilations=[2, 2]>(x)"),
    "its output": case("y, i = MaxPool<kernel_shape=[2, 2]>(x) y2 = Cast<to=1>(i)"),
    "axes [1]": case("y = ReduceMean(x, axes)", axes=[1]),
    "batch axis": case("y = Transpose<perm=[1, 0, 2, 3]>(x)"),
    "several axes": case("y = Softmax(x)", opset=11),
    "in steps": case("y = Slice(x, one, end, one, two)", one=[1], end=[4], two=[2]),
    "slicing the batch": case("y = Slice(x, start, end)", start=[0], end=[1]),
    "to = 7": case("i = Cast<to=7>(x) y = Cast<to=1>(i)"),
    "must be a constant": case("y = MatMul(x, x)", (4, 4)),
    "between ranks": case("m = ReduceMean<keepdims=0>(x, axes) y = Add(x, m)", (4, 4, 4), axes=[2, 3]),
    "empty": case("y = Conv(x, w)", (4, 2, 2), **FILTERS),
    "--shape": case("y = Relu(x)", (3, "H", "W")),
}


def write(tools, shape, nodes, opset, constants):
    write_model(tools.folder / "model.onnx", shape, nodes, opset, **constants)


def layers(tools):
    return json.loads((tools.folder / "net.json").read_text())["layers"]


@pytest.mark.parametrize("name", EXACT)
def test_the_net_matches_onnx_runtime(tools, marvin, name):
    write(tools, *EXACT[name])
    x = np.random.default_rng(1).normal(0, 3, (3, *EXACT[name][0])).astype(np.float32)
    marvin.write("x.npy", x)
    tools.run("import", "model.onnx", ".", "--shape", ",".join(map(str, (2, *x.shape[1:]))))
    expected = run_onnx(tools.folder / "model.onnx", x=x)
    found = marvin.extract(expected, "--input", "data=x.npy", weights="weights.marvin")
    for output, values in expected.items():
        assert_close(found[output], values, TOLERANCE["float"], output)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_has_no_exact_layer_is_named(tools, cause):
    write(tools, *REFUSED[cause])
    tools.refuses("import", "model.onnx", ".", naming=[cause])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hard-swish-in-parts", "HardSwish"),
        ("relu6", "ReLU6"),
        ("matmul-bias", "InnerProduct"),
        ("conv", "Convolution"),
    ],
)
def test_common_patterns_become_one_layer(tools, name, expected):
    write(tools, *EXACT[name])
    tools.run("import", "model.onnx", ".")
    assert [layer.get("mode", layer["type"]) for layer in layers(tools)[1:]] == [expected]


def test_a_file_that_is_no_model_is_named(tools):
    write(tools, *EXACT["conv"])
    for content in b"", b"<html>Not found</html>", (tools.folder / "model.onnx").read_bytes()[:-40]:
        (tools.folder / "bad.onnx").write_bytes(content)
        tools.refuses("import", "bad.onnx", ".", naming=["bad.onnx"])
    tools.refuses("import", "absent.onnx", ".", naming=["absent.onnx"])


@pytest.fixture
def pixels(tools, marvin):
    """Three classes of 10 x 10 items, each bright in one colour, for a model that takes 8 x 8."""
    labels = np.arange(30) % 3
    items = np.random.default_rng(0).integers(0, 128, (30, 3, 10, 10)) + 100 * np.eye(3)[labels, :, None, None]
    marvin.write("x.npy", items)
    marvin.write("y.npy", labels)
    tools.run("pack", "x.npy", "data", "--labels", "y.npy")
    write_classifier(tools.folder / "model.onnx", 8, 1)
    return items


def test_a_normalizing_net_takes_pixels(tools, marvin, pixels):
    tools.run("import", "model.onnx", ".", "--normalize", "0.1,0.2,0.7/0.5", "--shape", "4,3,10,10")
    found = marvin.extract(["y"], "--input", "data=x.npy", weights="weights.marvin")
    write_classifier(tools.folder / "model.onnx", 10, 1)
    expected = run_onnx(tools.folder / "model.onnx", x=(pixels / 255 - np.reshape([0.1, 0.2, 0.7], (3, 1, 1))) / 0.5)
    assert_close(found["y"], expected["y"], TOLERANCE["float"])


@pytest.mark.parametrize("flags", [[], ["--train-all"]])
def test_fine_tuning_moves_the_head_alone_or_all_but_the_normalization(tools, marvin, pixels, flags):
    tools.run("import", "model.onnx", ".", "--data", "data", "--normalize", "imagenet", *flags)
    marvin.run("train", "net.json", "weights.marvin", "--seed", 1)
    before, after = marvin.read_weights("weights.marvin"), marvin.read_weights("tuned.marvin")
    assert set(after) - set(before) == {"head.weight", "head.bias"}
    assert after["head.weight"].shape == (3, 16)
    moved = {name for name, values in before.items() if not np.array_equal(values, after[name])}
    assert moved == {name for name in before if flags and not name.startswith("normalize.")}
    assert marvin.run("test", "net.json").mean_scores()[::2] == (6, 1)
    assert marvin.extract(["features"], weights="tuned.marvin")["features"].shape == (6, 16)


def test_a_segmenting_net_gets_a_new_head_in_place_of_its_own(tools, marvin):
    volumes = np.random.default_rng(0).normal(0, 1, (5, 6, 6, 6))
    marvin.write("x.npy", volumes)
    marvin.write("y.npy", np.digitize(volumes, [-1, 1]))
    tools.run("pack", "x.npy", "data", "--labels", "y.npy")
    nodes = "a = Conv(x, w) b = Relu(a) c = Conv(b, last) y = Sigmoid(c)"
    write(tools, *case(nodes, (1, 4, 4, 4), w=(8, 1, 1, 1, 1), last=(1, 8, 1, 1, 1)))
    tools.run("import", "model.onnx", ".", "--data", "data")
    marvin.run("train", "net.json", "weights.marvin", "--seed", 1)
    assert [layer["name"] for layer in layers(tools)[-3:]] == ["head", "prob", "loss"]
    assert marvin.extract(["prob"], weights="tuned.marvin")["prob"].shape == (1, 3, 4, 4, 4)


def test_normalisations_sums_and_relus_are_fused(tools, marvin):
    write_classifier(tools.folder / "model.onnx", 8, 1)
    tools.run("import", "model.onnx", ".")
    steps = json.loads(marvin.run("time", "net.json", "--phase=test", "--json").out)["steps"]
    kinds = {layer["name"]: layer["type"] for layer in layers(tools)}
    running = [kinds.get(step["name"].split()[0]) for step in steps]
    assert running.count("Convolution") >= 3
    assert not {"Activation", "BatchNormalization", "ElementWise"} & set(running)


def test_data_that_does_not_suit_the_model_is_refused(tools, pixels):
    command = ["import", "model.onnx", ".", "--data", "data"]
    tools.refuses(*command, naming=["--normalize"])
    tools.refuses(*command, "--normalize", "0,0/1", naming=["3 channels"])
    tools.refuses(*command, "--normalize", "none", "--shape", "1,3,12,12", naming=["[3, 10, 10]", "[3, 12, 12]"])
    write(tools, *case("y = Relu(x)", (3, 8, 8)))
    tools.refuses(*command, "--normalize", "none", naming=["each class"])
