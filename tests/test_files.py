"""The bytes of tensor, npy and weight files, and the rules for loading weights."""

import struct

import numpy as np
import pytest
from support import files
from support.commands import assert_mentions
from support.compare import TOLERANCE, assert_close
from support.marks import in_each_precision, on_each_device

NUMERIC = [kind for kind in files.TYPES if kind.kind in "fiu"]
FEATURE_TYPE = {"half": np.float16, "bfloat16": np.float32, "float": np.float32, "double": np.float64}


def load(marvin, weights):
    """The weights that `train` starts from, and its notices."""
    result = marvin.run("train", "net.json", weights, "--set", "train.max_iter=0", "--seed", 1)
    return marvin.read_weights("out.marvin"), result.err


def assert_same(found, expected):
    assert {name: values.tolist() for name, values in found.items()} == {
        name: values.tolist() for name, values in expected.items()
    }


@in_each_precision
def test_weight_file_bytes(marvin, classifier):
    load(marvin, "init.marvin")
    kind = np.float64 if marvin.precision == "double" else np.float32
    expected = files.encode((name, values.astype(kind)) for name, values in classifier.weights.items())
    assert (marvin.folder / "out.marvin").read_bytes() == expected


@in_each_precision
def test_feature_files_have_the_storage_type_and_no_name(marvin, classifier):
    marvin.run("extract", "net.json", "init.marvin", "prob,fc", "prob,fc.tensor")
    marvin.run("extract", "net.json", "init.marvin", "prob,fc", "prob.npy,fc.npy")
    [(name, values)] = files.read_records(marvin.folder / "prob")
    assert (name, values.dtype) == ("", FEATURE_TYPE[marvin.precision])
    assert_close(values, classifier.probabilities(classifier.data["test"]), TOLERANCE[marvin.precision])
    assert marvin.read("prob.npy").dtype == values.dtype
    assert np.array_equal(marvin.read("prob.npy"), values)


@on_each_device
@pytest.mark.parametrize("name", ["items.tensor", "items.npy"])
@pytest.mark.parametrize("kind", NUMERIC, ids=str)
def test_data_of_every_numeric_type(marvin, classifier, kind, name):
    # The ends of each range expose a wrong sign or width; float holds the larger ones to one part in 2^24.
    low, high = (-1000.5, 1000.5) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
    items = np.resize(np.array([low, high, 0, 1, 100], kind), (5, 2, 4, 4))
    marvin.write(name, items)
    assert np.array_equal(marvin.extract(["data"], "--input", f"data={name}")["data"], items.astype(np.float32))


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(lambda data: files.encode([("any name/at all", data)]), id="named"),
        pytest.param(lambda data: files.encode([("", data), ("", data + 1)]), id="more records"),
        pytest.param(lambda data: files.encode([("", data)]) + bytes(64), id="zero tail"),
    ],
)
def test_data_is_the_first_record(marvin, classifier, content):
    (marvin.folder / "test.tensor").write_bytes(content(classifier.data["test"]))
    assert np.array_equal(marvin.extract(["data"])["data"], classifier.data["test"])


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_npy_versions(marvin, classifier, version):
    with (marvin.folder / "items.npy").open("wb") as file:
        np.lib.format.write_array(file, classifier.data["train"], version)
    assert np.array_equal(marvin.extract(["data"], "--input", "data=items.npy")["data"], classifier.data["train"])


DAMAGE = {
    "empty": lambda content: b"",
    "cut in the header": lambda content: content[:7],
    "cut in the values": lambda content: content[:-3],
    "a web page": lambda content: b"<!DOCTYPE html>\n<html><body>Not found</body></html>\n",
    "wrong element size": lambda content: content[:1] + struct.pack("<I", 3) + content[5:],
    "absurd dimensions": lambda content: struct.pack("<BIii4i", 1, 4, 0, 4, *[2**31 - 1] * 4) + content,
}


@pytest.mark.parametrize("name", ["init.marvin", "test.tensor", "items.npy"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name(marvin, classifier, name, damage):
    marvin.write("items.npy", classifier.data["test"])
    path = marvin.folder / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    flags = ["--input", "data=items.npy"] if name == "items.npy" else []
    marvin.refuses("extract", "net.json", "init.marvin", "prob", "prob.tensor", *flags, naming=[name])


@pytest.mark.parametrize("name", ["net.json", "init.marvin", "test.tensor"])
def test_a_missing_file_is_refused_by_name(marvin, classifier, name):
    (marvin.folder / name).unlink()
    marvin.refuses("test", "net.json", "init.marvin", naming=[name])


@in_each_precision
@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_weights_of_any_floating_type_load(marvin, classifier, kind):
    marvin.write_weights({name: values.astype(kind) for name, values in classifier.weights.items()})
    assert_same(load(marvin, "init.marvin")[0], classifier.weights)


def test_weights_of_another_shape_and_equal_size_load_flat(marvin, classifier):
    marvin.write_weights(classifier.weights | {"fc.weight": classifier.weights["fc.weight"].reshape(3, 2, 4, 4)})
    weights, notices = load(marvin, "init.marvin")
    assert_same(weights, classifier.weights)
    assert_mentions(notices, "fc.weight")


def test_unknown_records_are_ignored(marvin, classifier):
    marvin.write_weights({"other.weight": np.ones(5, np.float32), **classifier.weights})
    assert_same(load(marvin, "init.marvin")[0], classifier.weights)


def test_the_last_record_that_fits_wins(marvin, classifier):
    bias = np.float32([1, 2, 3])
    records = [("fc.bias", -bias), ("fc.bias", bias), ("fc.bias", np.ones(4, np.float32))]
    (marvin.folder / "head.marvin").write_bytes(files.encode(records))
    assert_same(load(marvin, "init.marvin,head.marvin,")[0], classifier.weights | {"fc.bias": bias})
    assert_same(load(marvin, "head.marvin,init.marvin")[0], classifier.weights)


@pytest.mark.parametrize("bias", [{}, {"fc.bias": np.ones(4, np.float32)}], ids=["absent", "wrong size"])
def test_a_parameter_without_a_record_stops_testing_but_not_training(marvin, classifier, bias):
    weight = {"fc.weight": classifier.weights["fc.weight"]}
    marvin.write_weights(weight | bias)
    marvin.refuses("test", "net.json", "init.marvin", naming=["fc.bias"])
    weights, notices = load(marvin, "init.marvin")
    assert_same(weights, weight | {"fc.bias": np.zeros(3)})
    assert_mentions(notices, "fc.bias")
