"""marvin activate."""

import numpy as np
import pytest
from support.compare import assert_close
from support.files import read_records
from support.marks import in_precisions, on_each_device
from support.nets import convolution, dropout, layer, memory_data, pooling


def command(responses="sum", channels="[0]", prefix="top/", top=3, batches=100):
    return "activate", "net.json", "init.marvin", "data", responses, channels, prefix, top, batches


def write_summer(marvin, rank=2, name="sum", phase="Training", more=()):
    """Channel 0 of the response adds up a patch and channel 1 negates that, so a patch proves its score."""
    data = -np.random.default_rng(0).integers(1, 60, (7, 2, *[5] * rank)).astype(np.float32)
    marvin.write("data.tensor", data)
    ones = np.ones((2, *[3] * rank), np.float32)
    marvin.write_weights({f"{name}.weight": np.array([ones, -ones])})
    source = memory_data("data", 3, phase=phase, random=True, mirror=True)
    summer = convolution("data", name, 2, 3, stride=2, padding=1, bias_term=False)
    marvin.write_net([source, summer, dropout(name), *more])
    return data


def best_patches(data, sign, top):
    padded = np.pad(data, [(0, 0), (0, 0)] + [(1, 1)] * (data.ndim - 2))
    patches = [
        item[(slice(None), *(slice(2 * q, 2 * q + 3) for q in position))]
        for item in padded
        for position in np.ndindex(*[3] * (data.ndim - 2))
    ]
    return np.array(sorted(patches, key=lambda patch: -sign * patch.sum())[:top])


def patches_in(marvin, name):
    return np.array([patch for _, patch in read_records(marvin.folder / name)])


@on_each_device
@in_precisions("half", "float")
@pytest.mark.parametrize(("rank", "phase"), [(1, "Testing"), (2, "Training"), (3, "TrainingTesting")])
def test_finds_the_best_patches_of_real_items_without_dropout_or_flips(marvin, rank, phase):
    """All sums are negative, so the zeros that pad the last batch would win if they counted."""
    data = write_summer(marvin, rank, phase=phase)
    lines = marvin.run(*command(channels="[0, 1]")).out.splitlines()
    for channel, sign in enumerate((1, -1)):
        expected = best_patches(data, sign, 3)
        found = patches_in(marvin, f"top/sum_{channel}.tensor")
        assert np.array_equal(found, expected)
        assert found.dtype == {"half": np.float16, "float": np.float32}[marvin.precision]
        label, *scores = lines[channel].split()
        assert label == f"sum_{channel}:"
        assert_close(np.float64(scores), [sign * patch.sum() for patch in expected], 1e-3)


def test_stops_after_the_given_batches_with_fewer_patches_than_asked(marvin):
    data = write_summer(marvin)
    marvin.run(*command(top=1000, batches=1))
    assert np.array_equal(patches_in(marvin, "top/sum_0.tensor"), best_patches(data[:3], 1, 1000))


def test_prefers_training_data_and_leaves_the_test_files_alone(marvin):
    absent = memory_data("data", 5, phase="Testing", file_data=["absent.tensor"])
    data = write_summer(marvin, more=[absent])
    marvin.run(*command())
    assert np.array_equal(patches_in(marvin, "top/sum_0.tensor"), best_patches(data, 1, 3))


def test_a_name_with_slashes_stays_in_the_folder(marvin):
    write_summer(marvin, name="../a/b")
    before = marvin.listing()
    marvin.run(*command("../a/b"))
    assert marvin.listing() - before == {"top/.._a_b_0.tensor"}


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"channels": "[2]"}, ["channel 2", '"sum"']),
        ({"responses": "sun"}, ['"sun"']),
        ({"responses": "up"}, ['"up"', "patches"]),
        ({"responses": "more"}, ["more.weight"]),
        ({"responses": "a/b,a_b", "channels": "[0][0]"}, ["a_b_0.tensor"]),
        ({"prefix": "data.tensor/"}, ["data.tensor"]),
    ],
)
def test_mistakes_are_named(marvin, changes, naming):
    more = [
        layer("Deconvolution", "sum", "up", num_output=1, window=2),
        convolution("sum", "more", 1, 1),
        pooling("sum sum", "a/b a_b", 2),
    ]
    write_summer(marvin, more=more)
    marvin.refuses(*command(**changes), naming=naming)


@pytest.mark.parametrize(
    "changes", [{"channels": "0"}, {"channels": "[0"}, {"channels": "[-1]"}, {"channels": "[0],[1]"}, {"top": 0}]
)
def test_bad_usage(marvin, changes):
    write_summer(marvin)
    assert marvin.attempt(*command(**changes)).status == 2
