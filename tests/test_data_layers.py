"""DiskData, Tensor, Constant and PlaceHolderData. What they share with MemoryData is in test_data.py."""

import numpy as np
import pytest
from support.compare import assert_close
from support.marks import in_precisions, on_each_device
from support.nets import (
    PLAIN_DESCENT,
    activation,
    convolution,
    inner_product,
    layer,
    loss,
    memory_data,
    squared_error,
    variable,
)
from support.probe import coarse

streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["resident", "streamed"])


def disk_data(outputs, batch_size, **attributes):
    return memory_data(outputs, batch_size, **attributes) | {"type": "DiskData"}


def extract(marvin, layers, *flags):
    """Every response of a net without parameters."""
    marvin.write_net(layers)
    return marvin.extract([name for each in layers for name in each["out"]], *flags, weights="")


def training_batches(marvin, source, shape, count):
    """At this rate a step moves a Variable exactly onto its target, so each snapshot is a copy of a batch."""
    layers = [source, variable("copy", *shape), squared_error("copy data")]
    marvin.write_net(layers, **(PLAIN_DESCENT | {"snapshot_iter": 1}), base_lr=int(np.prod(shape)), max_iter=count)
    marvin.train("--seed", 1)
    return np.rint([marvin.read_weights(f"out_snapshot_{i + 1}.marvin")["copy.weight"] for i in range(count)])


@on_each_device
@streamed_or_not
def test_disk_data_runs_on_across_the_end_of_a_pass(marvin, stream):
    marvin.write("data.tensor", np.arange(6, dtype=np.uint8).reshape(6, 1, 1, 1))
    served = training_batches(marvin, disk_data("data", 4, stream=stream), (4, 1, 1, 1), 6)
    assert served.ravel().tolist() == list(range(6)) * 4


@on_each_device
def test_streaming_serves_the_same_shuffled_crops_and_flips(marvin):
    marvin.write("data.tensor", np.arange(7 * 2 * 4 * 5, dtype=np.int16).reshape(7, 2, 4, 5))
    resident, streamed = (
        training_batches(
            marvin, disk_data("data", 4, random=True, mirror=True, size_crop=[2, 4], stream=stream), (4, 2, 2, 4), 7
        )
        for stream in (False, True)
    )
    assert np.array_equal(resident, streamed)
    items = (streamed[:, :, 0, 0, 0] // 40).reshape(4, 7)
    assert (np.sort(items) == np.arange(7)).all()
    assert set(np.unique(np.diff(streamed, axis=-1))) == {-1, 1}


@on_each_device
@streamed_or_not
@pytest.mark.parametrize("element", ["u1", "i1", "u2", "i4", "i8", "f2", "f8"])
def test_disk_data_tests_each_item_once_cropped_centrally(marvin, stream, element):
    images = np.random.default_rng(0).integers(0, 100, (11, 2, 5, 6)).astype(element)
    mean, targets = coarse(2, 3, 2), coarse(11, 3)
    for name, array in (("data", images), ("mean", mean), ("label", targets)):
        marvin.write(f"{name}.tensor", array)
    files = {"file_data": ["data.tensor"], "file_label": "label.tensor", "file_mean": ["mean.tensor"]}
    source = disk_data("data label", 2, **files, size_crop=[3, 2], mirror=True, random=True, stream=stream)
    found = extract(marvin, [source])
    assert np.array_equal(found["data"], images[:, :, 1:4, 2:4] - mean)
    assert np.array_equal(found["label"], targets.reshape(11, 3, 1, 1))


@on_each_device
@in_precisions("half", "float")
def test_fixed_values_are_exact(marvin):
    whole = np.int32([[2049, 70001], [-3, 0]])
    marvin.write("whole.npy", whole)
    found = extract(marvin, [layer("Tensor", "", "t", files=["whole.npy"]), layer("Constant", "", "c", data=[4097, 1])])
    assert np.array_equal(found["t"], whole)
    assert found["c"].tolist() == [[[4097]], [[1]]]


@on_each_device
def test_a_constant_neither_ends_a_test_nor_is_changed_in_place(marvin):
    marvin.write("data.tensor", coarse(6, 1, 1))
    layers = [
        layer("Constant", "", "c", data=[9, 9], phase="Training"),
        layer("Constant", "", "c", data=[1, 2], phase="Testing"),
        memory_data("data", 2),
        activation("c", mode="TanH"),
    ]
    found = extract(marvin, layers)
    assert len(found["data"]) == 6
    assert_close(found["c"].ravel(), np.tanh([1, 2] * 3), 1e-6)


PLACEHOLDER = layer("PlaceHolderData", "", "data", dim=[2, 3, 2, 2], file_mean="absent.tensor")


@pytest.fixture
def weights(marvin):
    weights = {"fc.weight": coarse(4, 12), "fc.bias": coarse(4, seed=1)}
    marvin.write_weights(weights)
    marvin.write_net([PLACEHOLDER, inner_product("data", "fc", 4)])
    return weights


@on_each_device
def test_a_placeholder_is_one_batch_of_zeros(marvin, weights):
    found = marvin.extract(["data", "fc"])
    assert np.array_equal(found["data"], np.zeros((2, 3, 2, 2)))
    assert np.array_equal(found["fc"].reshape(2, 4), [weights["fc.bias"]] * 2)
    assert "Average over 1 iterations" in marvin.run("test", "net.json", "init.marvin").out


@on_each_device
def test_a_placeholder_feeds_an_unfolded_convolution(marvin):
    marvin.write_weights({"y.weight": coarse(4, 3, 2, 2), "y.bias": np.float32([1, 2, 3, 4])})
    marvin.write_net([PLACEHOLDER, convolution("data", "y", 4, 2)])
    assert marvin.extract(["y"])["y"].reshape(2, 4).tolist() == [[1, 2, 3, 4]] * 2


@on_each_device
def test_a_placeholder_serves_an_input(marvin, weights):
    items = coarse(5, 3, 2, 2)
    marvin.write("items.npy", items)
    found = marvin.extract(["fc"], "--input", "data=items.npy")["fc"]
    assert_close(found.reshape(5, 4), items.reshape(5, 12) @ weights["fc.weight"].T + weights["fc.bias"], 1e-6)
    assert "Average over 3 iterations" in marvin.run("test", "net.json", "init.marvin", "--input", "data=items.npy").out


@pytest.mark.parametrize(
    ("layers", "naming"),
    [
        ([layer("Tensor", "", "a b", files=["a.tensor"])], ["Tensor", "1 files", "2 outputs"]),
        ([layer("Tensor", "", "a", files=["absent.tensor"])], ["Tensor", "absent.tensor"]),
        ([layer("Constant", "", "a b", data=[1])], ["Constant", "one output"]),
        ([layer("Constant", "", "a", data=[])], ["Constant", "data"]),
        ([layer("PlaceHolderData", "", "a", dim=[2, 0])], ["PlaceHolderData", "dim"]),
        ([disk_data("a", 2, size_crop=[4, 4])], ["DiskData", "size_crop", "a.tensor"]),
        ([disk_data("a", 2), loss("a b")], ["Loss", '"b"']),
    ],
)
def test_mistakes_are_named(marvin, layers, naming):
    marvin.write("a.tensor", coarse(2, 1, 3, 3))
    marvin.write_net(layers)
    marvin.refuses("test", "net.json", "", "a", "found.tensor", naming=naming)
