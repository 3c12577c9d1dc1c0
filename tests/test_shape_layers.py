"""The layers that move or resample numbers, GroupNormalization and the further losses: results and refusals."""

import numpy as np
import pytest
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import PLAIN_DESCENT, activation, layer, loss, memory_data, softmax, squared_error, variable
from support.probe import coarse, labels

X = coarse(2, 10, 4, 6)
CLASSES = labels(10, 2, 1, 4, 6)


def write_net(marvin, layers, **data):
    """Each array is served whole, as one batch."""
    for name, array in data.items():
        marvin.write(f"{name}.tensor", np.float32(array))
    sources = [memory_data(name, len(array)) for name, array in data.items()]
    marvin.write_net([*sources, variable("unused", 1, 1), *layers], **PLAIN_DESCENT, max_iter=1)
    marvin.write_weights({"unused.weight": np.zeros((1, 1), np.float32)})


def reported_loss(marvin, layers, **data):
    write_net(marvin, layers, **data)
    result = marvin.run("test", "net.json", "init.marvin")
    return float(result.out.rpartition("loss = ")[2].split()[0])


MOVES = {
    "Reshape": (layer("Reshape", "x", "y", shape=[0, -1, 3]), lambda x: x.reshape(2, -1, 3)),
    "Crop-centred": (layer("Crop", "x", "y", shape=[0, 2, 3]), lambda x: x[:, :, 1:3, 1:4]),
    "Crop-start": (layer("Crop", "x", "y", shape=[9, 0, 2], start=[1, 0, 4]), lambda x: x[:, 1:, :, 4:]),
    "Slice-equal": (layer("Slice", "x", "z y"), lambda x: x[:, 5:]),
    "Slice-sizes": (layer("Slice", "x", "z y w", axis=3, sizes=[1, 3, 2]), lambda x: x[..., 1:4]),
    "Slice-batch": (layer("Slice", "x", "z y", axis=0), lambda x: x[1:]),
    "Permute": (layer("Permute", "x", "y", order=[2, 0, 3, 1]), lambda x: x.transpose(2, 0, 3, 1)),
    "ROI": (layer("ROI", "x at", "y", shape=[3, 0, 2]), lambda x: np.stack([x[0, 7:, :, 1:3], x[1, :3, :, 4:]])),
}
STARTS = [[7, 0, 1.9], [-0.5, 0, 4]]


@on_each_device
@in_precisions("half", "bfloat16")
@pytest.mark.parametrize("name", MOVES)
def test_moving_data_keeps_it_exact(marvin, name):
    subject, expected = MOVES[name]
    x = 100001 + np.arange(X.size).reshape(X.shape)
    write_net(marvin, [subject], x=x, at=STARTS)
    assert np.array_equal(marvin.extract(["y"])["y"], expected(x))


@on_each_device
@pytest.mark.parametrize("name", MOVES)
def test_moving_a_packed_response(marvin, name):
    subject, expected = MOVES[name]
    write_net(marvin, [activation("x"), subject], x=X, at=STARTS)
    assert np.array_equal(marvin.extract(["y"])["y"], expected(np.maximum(X, 0)))


@on_each_device
def test_an_unused_slice_passes_no_gradient(marvin):
    marvin.write("zero.tensor", 0 * X[:, 5:])
    layers = [memory_data("zero", 2), variable("x", *X.shape), layer("Slice", "x", "z y"), squared_error("y zero")]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=X.size / 4, max_iter=1)
    marvin.write_weights({"x.weight": X})
    assert_close(marvin.train("init.marvin")["x.weight"], np.concatenate([X[:, :5], X[:, 5:] / 2], axis=1), 1e-6)


@on_each_device
@in_precisions("half")
def test_starts_and_boxes_are_read_exactly(marvin):
    x = np.zeros((1, 1, 1, 5000))
    x[..., 4097] = 1
    layers = [
        layer("ROI", "x at", "y", shape=[1, 1, 1]),
        layer("ROIPooling", "x box", "z", shape=[1, 3], spatial_scale=1),
    ]
    write_net(marvin, layers, x=x, at=[[0, 0, 4097]], box=[[0, 0, 0, 4096, 4098]])
    found = marvin.extract(["y", "z"])
    assert found["y"].ravel().tolist() == [1]
    assert found["z"].ravel().tolist() == [0, 1, 0]


@on_each_device
def test_roi_takes_constant_starts_written_for_a_larger_batch(marvin):
    starts = layer("Constant", "", "at", data=[0, 1, 2, 0, 0, 0])
    write_net(marvin, [starts, layer("ROI", "x at", "y", shape=[0, 3, 4])], x=X[:1])
    assert np.array_equal(marvin.extract(["y"])["y"], X[:1, :, 1:, 2:])


@on_each_device
def test_roi_pooling_has_a_row_per_real_box(marvin):
    marvin.write("box.tensor", np.float32([[0, 0, 3], [0, 2, 9], [0, 7, 8]]))
    pool = layer("ROIPooling", "x box", "y", shape=[2], spatial_scale=1)
    write_net(marvin, [memory_data("box", 4), pool], x=[[[-4, -3, -1, -2]]])
    assert marvin.extract(["y"])["y"].tolist() == [[[-3, -1]], [[-1, 0]], [[0, 0]]]


@on_each_device
@pytest.mark.parametrize("scale", [1, 2, 3, 4])
def test_upsample(marvin, scale):
    layers = [layer("Upsample", "x", mode, mode=mode, scale=[1, scale]) for mode in ("nearest", "linear")]
    write_net(marvin, layers, x=X)
    found = marvin.extract(["nearest", "linear"])
    centres = (np.arange(6 * scale) + 0.5) / scale - 0.5
    assert np.array_equal(found["nearest"], X.repeat(scale, axis=3))
    assert_close(found["linear"], np.apply_along_axis(lambda row: np.interp(centres, range(6), row), 3, X), 1e-6)


@on_each_device
@pytest.mark.parametrize(("group", "mean"), [(0, 0), (2, 0), (0, 4096), (1, 4096)])
def test_group_normalization_survives_a_large_mean(marvin, group, mean):
    x, weight, bias = coarse(2, 10, 9, 11, 13) + mean, coarse(1, 10, 1, 1, 1, seed=1), coarse(1, 10, 1, 1, 1, seed=2)
    write_net(marvin, [layer("GroupNormalization", "x", "y", group=group, epsilon=0.01)], x=x)
    marvin.write_weights({"y.weight": weight, "y.bias": bias})
    groups = np.float64(x).reshape(2, group or 10, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.01)
    # A float mean of 4096 is itself known only to 2^-12.
    assert_close(marvin.extract(["y"])["y"], normal.reshape(x.shape) * weight + bias, 2**-12 if mean else 1e-6)


@on_each_device
@pytest.mark.parametrize(("mode", "power"), [("HingeL1", 1), ("HingeL2", 2)])
def test_hinge(marvin, mode, power):
    signs = np.where(np.arange(10).reshape(10, 1, 1) == CLASSES, 1, -1)
    expected = (np.maximum(0, 1 - signs * X) ** power).sum(axis=1).mean()
    assert_close(reported_loss(marvin, [loss("x label", mode)], x=X, label=CLASSES), expected, TOLERANCE["float"])


@on_each_device
def test_sigmoid_cross_entropy_survives_large_scores(marvin):
    x, target = np.float64([[1000, -1000, 0.5, -2, 3]]), np.float64([[0, 0, 1, 0.25, -1]])
    expected = ((np.logaddexp(0, x) - x * target) * (target != -1)).mean()
    found = reported_loss(marvin, [loss("x t", "SigmoidCrossEntropy", ignore_label=-1)], x=x, t=target)
    assert_close(found, expected, 1e-5)


@on_each_device
@pytest.mark.parametrize("channels", [1, 10])
def test_dice(marvin, channels):
    p, label = abs(X[:, :channels]) / 2, labels(max(channels, 2), 2, 1, 4, 6)
    label[:, :, 0] = 255
    t = label == (np.arange(channels).reshape(-1, 1, 1) if channels > 1 else 1)
    expected = 1 - np.mean((2 * (p * t).sum((2, 3)) + 1) / ((p * (label != 255) + t).sum((2, 3)) + 1))
    found = reported_loss(marvin, [loss("p label", "Dice", ignore_label=255)], p=p, label=label)
    assert_close(found, expected, TOLERANCE["float"])


@on_each_device
def test_ignored_labels_smoothing_and_top_k(marvin):
    x = np.float64([[3, 2, 1]] * 4)
    subject = loss("p label", ignore_label=-1, label_smoothing=0.3, top_k=2)
    write_net(marvin, [softmax("x", "p"), subject], x=x, label=[[0], [1], [2], [-1]])
    surprise = np.log(np.exp(x[0]).sum()) - x[0]
    expected = (0.7 * surprise + 0.3 * surprise.mean()).sum() / 4
    assert marvin.run("test", "net.json", "init.marvin").mean_scores() == pytest.approx((4, expected, 2 / 3), rel=1e-4)


def roi_pooling(shape=(2, 2)):
    return layer("ROIPooling", "x other", "y", shape=shape, spatial_scale=1)


# The layer, which reads x of [2,10,4,6]; its second input; and what the error must mention.
BAD_NETS = {
    "Reshape-count": (layer("Reshape", "x", "y", shape=[0, 7]), None, ["[0,7]", 480, "[2,10,4,6]"]),
    "Reshape-remainder": (layer("Reshape", "x", "y", shape=[-1, 7]), None, ["[-1,7]", 480]),
    "Reshape-two-unknowns": (layer("Reshape", "x", "y", shape=[-1, -1]), None, ["more than one -1"]),
    "Reshape-missing-axis": (layer("Reshape", "x", "y", shape=[0] * 5), None, ["axis 4"]),
    "Reshape-overflow": (layer("Reshape", "x", "y", shape=[2**30] * 3 + [-1]), None, ["limit"]),
    "Crop-rank": (layer("Crop", "x", "y", shape=[2, 2]), None, ["shape", "3 axes"]),
    "Crop-size": (layer("Crop", "x", "y", shape=[0, 5, 2]), None, ["[0,5,2]", "larger"]),
    "Crop-start-rank": (layer("Crop", "x", "y", shape=[0, 2, 2], start=[1]), None, ["start", "3 axes"]),
    "Crop-start": (layer("Crop", "x", "y", shape=[0, 2, 2], start=[0, 3, 0]), None, ["[0,3,0]", "outside"]),
    "Slice-axis": (layer("Slice", "x", "y z", axis=4), None, ["axis", "4 axes"]),
    "Slice-unequal": (layer("Slice", "x", "y z w"), None, ["3 equal parts", "sizes"]),
    "Slice-count": (layer("Slice", "x", "y z", sizes=[10]), None, ["sizes", "2 outputs"]),
    "Slice-total": (layer("Slice", "x", "y z", sizes=[4, 5]), None, ["[4,5]", "add up to 10"]),
    "Permute-repeat": (layer("Permute", "x", "y", order=[0, 1, 1, 3]), None, ["order", "0..3"]),
    "Permute-rank": (layer("Permute", "x", "y", order=[1, 0]), None, ["order", "0..3"]),
    "Upsample-rank": (layer("Upsample", "x", "y", scale=[2, 2, 2]), None, ["scale", "2 spatial axes"]),
    "Upsample-fraction": (layer("Upsample", "x", "y", scale=1.5), None, ["scale", "whole number"]),
    "GroupNormalization": (layer("GroupNormalization", "x", "y", group=4), None, ["group", "10 input channels"]),
    "ROI-starts": (layer("ROI", "x other", "y", shape=[0, 2, 2]), np.zeros((2, 4)), ["other", "3 values"]),
    "ROIPooling-rank": (roi_pooling([2, 2, 2]), np.zeros((2, 7)), ["shape", "2 spatial axes"]),
    "ROIPooling-boxes": (roi_pooling(), np.zeros((2, 4)), ["other", "5 values"]),
    "Infogain": (loss("x other", "Infogain"), CLASSES, ["Infogain", "HingeL1"]),
    "Contrastive-inputs": (loss("x x", "Contrastive"), None, ["3 inputs"]),
    "Contrastive-shapes": (loss("x other other", "Contrastive"), np.zeros((2, 1)), ["other", "[2,10,4,6]"]),
    "Contrastive-similarity": (loss("x x other", "Contrastive"), np.zeros((2, 2)), ["other", "one for each item"]),
    "Dice-labels": (loss("x x", "Dice"), None, ["one class number"]),
    "Dice-weights": (loss("x other x", "Dice"), CLASSES, ["no weights"]),
    "top_k-classes": (loss("x other", top_k=11), CLASSES, ["top_k", "10 classes"]),
    "top_k-mode": (squared_error("x x", top_k=2), None, ["top_k", "mode"]),
    "ignore_label-mode": (squared_error("x x", ignore_label=0), None, ["ignore_label", "mode"]),
    "ignore_label-list": (loss("x other", ignore_label=[1, 2]), CLASSES, ["ignore_label", "one label"]),
    "label_smoothing-mode": (loss("x other", "HingeL1", label_smoothing=0.1), CLASSES, ["label_smoothing", "mode"]),
}

ROI = layer("ROI", "x other", "y", shape=[0, 2, 2])
BAD_DATA = {
    "ROI-beyond": (ROI, [[0, 0, 0], [0, 3, 0]], ["start 3", "other", "outside"]),
    "ROI-negative": (ROI, [[0, 0, -1], [0, 0, 0]], ["start -1"]),
    "ROIPooling-item": (roi_pooling(), [[2, 0, 1, 0, 1]], ["item 2", "other", "0..1"]),
    "ROIPooling-far": (roi_pooling(), [[0, 0, 2**31, 0, 1]], ["coordinate 2147483648", "other"]),
    "Hinge-label": (loss("x other", "HingeL2"), 0 * CLASSES + 10, ["label 10", "0..9"]),
    "Dice-label": (loss("x other", "Dice"), 0 * CLASSES + 0.5, ["label 0.5", "0..9"]),
}


def assert_refused(marvin, subject, other, words):
    write_net(marvin, [subject], x=X, **({} if other is None else {"other": other}))
    marvin.refuses("test", "net.json", "init.marvin", naming=[f'{subject["type"]} layer "{subject["name"]}"', *words])


@pytest.mark.parametrize("name", BAD_NETS)
def test_bad_net_is_refused(marvin, name):
    assert_refused(marvin, *BAD_NETS[name])


@on_each_device
@pytest.mark.parametrize("name", BAD_DATA)
def test_bad_data_is_reported(marvin, name):
    assert_refused(marvin, *BAD_DATA[name])
