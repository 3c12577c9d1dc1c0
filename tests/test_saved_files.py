"""Files as people save them give the result of clean ones, or a message where they are ambiguous."""

import numpy as np
import pytest
from support import files
from support.commands import assert_mentions, call
from support.marks import on_each_device
from support.nets import convolution, inner_product, loss, memory_data, pooling, softmax
from support.probe import coarse

IMAGES = np.random.default_rng(0).integers(0, 100, (6, 1, 8, 8)).astype(np.float32)
LABELS = np.float32([0, 1, 2, 2, 1, 0]).reshape(6, 1, 1, 1)


def write(marvin, x=IMAGES, y=LABELS, window=(3, 3), kind="MemoryData", **keys):
    marvin.write("x.npy", x)
    marvin.write("y.npy", y)
    source = memory_data("x y", 2, file_data=["x.npy"], file_label="y.npy", scale=0.01, **keys) | {"type": kind}
    layers = [convolution("x", "conv", 64, window), inner_product("conv", "fc", 3), softmax("fc", "p"), loss("p y")]
    marvin.write_net([source, *layers], max_iter=3, test_iter=0)


def trained(marvin, net="net.json"):
    marvin.run("train", net, "--seed", 1)
    return (marvin.folder / "out.marvin").read_bytes()


EDITORS = {
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR, with comments": lambda text: text.replace("\n", " // é\r"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "block comments": lambda text: text.replace("\n", "/* 注\n */"),
    "number in quotes": lambda text: text.replace("64", '"64"'),
    "number with a point": lambda text: text.replace("64", "64.0"),
}


@pytest.mark.parametrize("editor", EDITORS)
def test_net_files(marvin, editor):
    write(marvin)
    expected = trained(marvin)
    (marvin.folder / "saved.json").write_bytes(EDITORS[editor]((marvin.folder / "net.json").read_text()).encode())
    assert trained(marvin, "saved.json") == expected


def test_spaces_and_other_alphabets_in_paths(marvin):
    write(marvin)
    expected = trained(marvin)
    folder = marvin.folder / "Mes données 数据"
    folder.mkdir()
    (marvin.folder / "x.npy").rename(folder / "größe 1.npy")
    text = (marvin.folder / "net.json").read_text().replace("x.npy", "größe 1.npy")
    (folder / "my net.json").write_bytes(text.encode())
    assert trained(marvin, folder / "my net.json") == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_utf_16_is_named(marvin, encoding):
    write(marvin)
    path = marvin.folder / "net.json"
    path.write_bytes(path.read_text().encode(encoding))
    marvin.refuses("train", "net.json", naming=["net.json", "UTF-16", "UTF-8"])
    assert_mentions(call("info", path).err, "UTF-16")


ARRAYS = {
    "Fortran order": {"x": np.asfortranarray(IMAGES)},
    "big-endian Fortran order": {"x": np.asfortranarray(IMAGES).astype(">i2"), "y": LABELS.astype(">f8")},
    **{str(kind): {"x": IMAGES.astype(kind), "y": LABELS.astype(kind)} for kind in files.TYPES if kind.kind in "fiu"},
    "int64 labels of [N]": {"y": LABELS.ravel().astype(np.int64)},
    "labels of [N, 1]": {"y": LABELS.reshape(6, 1)},
    "grey images of [N, H, W]": {"x": IMAGES[:, 0].astype(np.uint8), "y": LABELS.ravel()},
    "grey images and a lone window": {"x": IMAGES[:, 0], "window": 3},
    "grey images on disk": {"x": IMAGES[:, 0], "y": LABELS.ravel(), "kind": "DiskData"},
}


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays(marvin, name):
    write(marvin)
    expected = trained(marvin)
    write(marvin, **ARRAYS[name])
    assert trained(marvin) == expected


@pytest.mark.parametrize(
    ("shape", "window", "filters", "notice"),
    [
        ((6, 8, 9), [3, 3], (64, 1, 3, 3), None),
        ((6, 8, 8), [3], (64, 8, 3), None),
        ((6, 8, 8), 3, (64, 1, 3, 3), "taken as grey images"),
        ((6, 8, 9), 3, (64, 8, 3), "taken as sequences of 8 channels"),
        ((6, 5, 6, 7), [3, 3, 3], (64, 1, 3, 3, 3), None),
        ((6, 8, 3, 3), [3, 3], (64, 8, 3, 3), None),
        ((6, 8, 9, 1), [3, 1], (64, 8, 3, 1), None),
    ],
    ids=str,
)
def test_the_window_tells_which_axes_are_spatial(marvin, shape, window, filters, notice):
    write(marvin, coarse(*shape), window=window)
    notices = marvin.run("train", "net.json").err
    assert marvin.read_weights("out.marvin")["conv.weight"].shape == filters
    assert notice in notices if notice else "taken as" not in notices


def test_square_sequences_in_a_tensor_file_stay_sequences(marvin):
    write(marvin, window=3)
    marvin.write("x.tensor", coarse(6, 8, 8))
    assert marvin.train("--set", "x.file_data=x.tensor")["conv.weight"].shape == (64, 8, 3)


@pytest.mark.parametrize("colours", [1, 3, 4])
def test_channels_last_is_named_unless_the_file_is_a_tensor(marvin, colours):
    write(marvin, coarse(6, 8, 9, colours))
    padded = ["train", "net.json", "--set", "conv.padding=1"]
    marvin.refuses(*padded, naming=["x.npy", f"[6,8,9,{colours}]", "channels-last", "moveaxis"])
    marvin.write("x.tensor", coarse(6, 8, 9, colours))
    assert marvin.train(*padded[2:], "--set", "x.file_data=x.tensor")["conv.weight"].shape == (64, 8, 3, 3)


@on_each_device
@pytest.mark.parametrize("kind", ["MemoryData", "DiskData"])
@pytest.mark.parametrize("shape", [(6, 8, 8), (6, 8, 8, 1)], ids=str)
def test_a_label_map_without_channels_is_cropped_with_its_images(marvin, kind, shape):
    write(marvin, IMAGES[:, 0], IMAGES.reshape(shape), kind=kind, size_crop=[4, 6])
    marvin.write_weights({"unused": coarse(1)})
    assert np.array_equal(marvin.extract(["x", "y"])["y"], IMAGES[:, :, 2:6, 1:7])


NAME = '=../a,"b"\n\x1b[2J'


def test_names_stay_text(marvin):
    write(marvin)
    layers = [pooling("x", "a", 2), inner_product("a", "fc", 3, name=NAME), loss("fc y", "HingeL1") | {"name": NAME}]
    marvin.write_net([memory_data("x y", 2, file_data=["x.npy", "y.npy"]), *layers], max_iter=1, debug_mode=True)
    results = [marvin.run("train", "net.json"), *(call("info", marvin.folder / f) for f in ("net.json", "out.marvin"))]
    shown = r'=../a,"b"\u000a\u001b[2J'
    for result in results:
        assert shown in result.out + result.err
        assert "\x1b" not in result.out + result.err
    assert [row["layer"] for row in marvin.log("train")] == ["'" + shown]
    assert list(marvin.read_weights("out.marvin")) == [f"{NAME}.weight", f"{NAME}.bias"]
