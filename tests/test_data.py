"""What MemoryData serves, and in which order."""

from dataclasses import replace

import numpy as np
import pytest
from support.commands import assert_mentions
from support.compare import assert_close
from support.marks import in_precisions, on_each_device
from support.nets import PLAIN_DESCENT, convolution, inner_product, loss, memory_data, softmax, squared_error, variable
from support.probe import coarse, labels


def column(values):
    return np.float32(values).reshape(-1, 1, 1, 1)


def training_batches(marvin, items, count, seed=1, random=False, **train):
    """The item numbers in the first `count` batches of four.

    At this rate a step moves a Variable exactly onto its target, so each snapshot is a copy of a batch.
    """
    marvin.write("item.tensor", column(range(items)))
    marvin.write("twin.tensor", column(range(100, 100 + items)))
    layers = [
        memory_data("item twin", 4, phase="Training", random=random),
        memory_data("item twin", 4, phase="Testing", name="testSet"),
        *(variable(name, 4, 1, 1, 1) for name in "ab"),
        squared_error("a item"),
        squared_error("b twin"),
    ]
    marvin.write_net(layers, **(PLAIN_DESCENT | {"snapshot_iter": 1} | train), base_lr=4, max_iter=count)
    marvin.train("--seed", seed)
    snapshots = [marvin.read_weights(f"out_snapshot_{i + 1}.marvin") for i in range(count)]
    served, twins = (np.rint([each[name].ravel() for each in snapshots]) for name in ("a.weight", "b.weight"))
    assert np.array_equal(twins, served + 100), "the files of one layer must stay aligned"
    return served.astype(int).tolist()


@on_each_device
@pytest.mark.parametrize("items", [8, 10], ids=["last batch full", "last batch partial"])
def test_training_serves_every_full_batch_and_starts_again(marvin, items):
    assert training_batches(marvin, items, 4) == [[0, 1, 2, 3], [4, 5, 6, 7]] * 2


@on_each_device
def test_testing_does_not_move_the_training_position(marvin):
    assert training_batches(marvin, 12, 3, test_iter=1, test_interval=1) == np.arange(12).reshape(3, 4).tolist()


@on_each_device
def test_a_set_smaller_than_the_batch_is_repeated(marvin):
    assert training_batches(marvin, 2, 2) == [[0, 1, 0, 1]] * 2


def test_items_never_served_are_reported(marvin, classifier):
    assert_mentions(marvin.run("train", "net.json").err, "trainSet", 2)


@on_each_device
def test_each_epoch_is_a_new_permutation(marvin):
    epochs = np.reshape(training_batches(marvin, 12, 9, random=True), (3, 12)).tolist()
    assert [sorted(epoch) for epoch in epochs] == [list(range(12))] * 3
    assert len({tuple(order) for order in [*epochs, range(12)]}) == 4


def test_shuffling_reaches_the_items_beyond_the_last_full_batch(marvin):
    assert set(np.ravel(training_batches(marvin, 6, 20, random=True))) == set(range(6))


@on_each_device
def test_the_seed_alone_decides_the_order(marvin):
    order = training_batches(marvin, 12, 6, seed=1, random=True)
    assert order == training_batches(replace(marvin, precision="double", device="cpu"), 12, 6, seed=1, random=True)
    assert order != training_batches(marvin, 12, 6, seed=2, random=True)


def served(marvin, responses, **attributes):
    marvin.write_net([memory_data(responses, 4, **attributes), variable("unused", 1, 1, 1)])
    marvin.write_weights({"unused.weight": np.ones((1, 1, 1), np.float32)})
    return marvin.extract(responses.split())


@on_each_device
@pytest.mark.parametrize("phase", ["Testing", "TrainingTesting"])
@pytest.mark.parametrize("items", [1, 8, 11])
def test_testing_serves_each_item_once_in_file_order(marvin, phase, items):
    marvin.write("item.tensor", column(range(1, items + 1)))
    assert np.array_equal(served(marvin, "item", phase=phase, random=True)["item"], column(range(1, items + 1)))


@on_each_device
@in_precisions("half", "float")
def test_mean_and_scale_apply_in_order_and_to_their_own_file(marvin):
    image = np.random.default_rng(0).integers(0, 256, (6, 3, 4, 5), np.uint8)
    mean, label = 100 + coarse(3, 4, 5), column(range(6))
    for name, array in {"image": image, "mean": mean, "label": label}.items():
        marvin.write(f"{name}.tensor", array)
    found = served(marvin, "image label", file_mean=["mean.tensor"], scale=[0.25], mean=[3])
    assert_close(found["image"], (image - mean) * 0.25 - 3, 1e-6)
    assert np.array_equal(found["label"], label)


AUGMENTATIONS = {
    "none": {},
    "crop": {"size_crop": [9, 8], "file_mean": ["mean.tensor"]},
    "crop-of-the-mean's-size": {"size_crop": [9, 8], "file_mean": ["small_mean.tensor"], "mirror": True},
    "padded-crop": {"size_crop": [11, 13], "crop_padding": [4, 3], "file_mean": ["mean.tensor"], "mirror": True},
}


@on_each_device
@pytest.mark.parametrize("source", ["MemoryData", "DiskData"])
@pytest.mark.parametrize("element", [np.uint8, np.float32])
@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_a_stem_that_gathers_its_own_batch_sees_the_same_items(marvin, name, element, source):
    marvin.write("image.tensor", np.random.default_rng(0).integers(0, 256, (10, 3, 11, 13)).astype(element))
    marvin.write("mean.tensor", 128 + 16 * coarse(3, 11, 13))
    marvin.write("small_mean.tensor", 128 + 16 * coarse(3, 9, 8))
    marvin.write("label.tensor", labels(5, 10, 1, 1, 1))
    layers = [
        memory_data("image label", 4, random=True, scale=[1 / 64], mean=[0.25], type=source, **AUGMENTATIONS[name]),
        convolution("image", "conv", 8, [5, 4], stride=[2, 2], padding=[2, 1]),
        inner_product("conv", "score", 5),
        softmax("score", "prob"),
        loss("prob label"),
    ]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=0.01, max_iter=6)
    expected, found = (marvin.train("--seed", 1, *flags) for flags in (["--no-fuse"], []))
    assert_close(found["conv.weight"], expected["conv.weight"], 1e-5)
    expected, found = (marvin.extract(["conv"], *flags, weights="out.marvin") for flags in (["--no-fuse"], []))
    assert_close(found["conv"], expected["conv"], 1e-5)


@on_each_device
@in_precisions("half", "bfloat16")
def test_large_labels_stay_exact(marvin):
    classes = [257, 2049, 2051, 4099]
    marvin.write("label.tensor", column(classes))
    layers = [memory_data("label", 4), variable("x", 4, 4100, 1, 1), softmax("x", "prob"), loss("prob label")]
    marvin.write_net(layers, **PLAIN_DESCENT, base_lr=1, max_iter=1)
    marvin.write_weights({"x.weight": np.zeros((4, 4100, 1, 1), np.float32)})
    assert marvin.extract(["label"])["label"].ravel().tolist() == classes
    assert marvin.train("init.marvin")["x.weight"].argmax(1).ravel().tolist() == classes


def test_phases_may_differ_in_batch_size(marvin, classifier):
    marvin.train("init.marvin", "--set", "testSet.batch_size=7", "--set", "train.test_iter=1")
    assert float(marvin.log("test")[0]["loss"]) == pytest.approx(classifier.scores("test")[0], rel=1e-4)


def test_files_of_unequal_length_are_refused(marvin, classifier):
    marvin.write("train_y.tensor", column([0] * 9))
    marvin.refuses("train", "net.json", naming=["train_y.tensor", 9, 10])


def test_a_mean_of_the_wrong_size_is_refused(marvin, classifier):
    marvin.write("mean.tensor", coarse(2, 3, 3))
    marvin.refuses("train", "net.json", "--set", 'trainSet.file_mean=["mean.tensor"]', naming=["mean.tensor"])
