"""marvin-tools pack."""

import gzip
import struct

import numpy as np
import pytest
from support.commands import assert_mentions
from support.files import read_array
from support.tools import needing

needing("PIL", "tqdm")
from PIL import Image  # noqa: E402

ORANGE, BLUE, WHITE = (250, 120, 10), (0, 0, 255), (255, 255, 255)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def packed(tools, name):
    return read_array(tools.folder / f"data/{name}.tensor")


def listed(tools, name):
    return (tools.folder / f"data/{name}.txt").read_text().splitlines()


@pytest.fixture
def photos(tools):
    """Ten cats and five dogs, each of its own shade."""
    shades = {f"photos/{'cat' if i < 10 else 'dog, wet'}/{i:02} a.PNG": 10 * i for i in range(15)}
    for name, shade in shades.items():
        save(tools.folder / name, Image.new("RGB", (9, 6), (shade, 1, 2)))
    return shades


def test_a_folder_is_split_by_class_and_each_row_keeps_its_label_and_name(tools, photos):
    for stray in ".DS_Store", "cat/.DS_Store", "cat/._00 a.PNG", "cat/Thumbs.db", "notes.txt", "__MACOSX/a.png":
        (tools.folder / "photos" / stray).parent.mkdir(exist_ok=True)
        (tools.folder / "photos" / stray).write_text("not an image")
    assert_mentions(tools.run("pack", "photos", "data", "--size", "4,5").err, "1 .db", "1 .txt")
    classes = listed(tools, "classes")
    assert classes == ["cat", "dog, wet"]
    assert sorted(listed(tools, "train-files") + listed(tools, "test-files")) == list(photos)
    for split, counts in ("train", [8, 4]), ("test", [2, 1]):
        images, labels, names = packed(tools, f"{split}-images"), packed(tools, f"{split}-labels"), f"{split}-files"
        assert (images.dtype, labels.dtype, images.shape[1:]) == (np.uint8, np.uint8, (3, 4, 5))
        assert np.bincount(labels.ravel()).tolist() == counts
        for image, (label,), name in zip(images, labels, listed(tools, names), strict=True):
            assert ((photos[name], 1, 2) == image.T).all()
            assert classes[label] == name.split("/")[1]
    first = tools.contents()
    tools.run("pack", "photos", "data", "--size", "4,5")
    assert tools.contents() == first


def grey_ink_profile():
    """A CMYK profile by which every mix without black has a lightness of 50%, which is 119 in sRGB."""
    header = struct.pack(">I4xI4s4s4s12x4s88x", 2048, 2 << 24, b"prtr", b"CMYK", b"Lab ", b"acsp")
    table = struct.pack(">4s4x3Bx9i", b"mft1", 4, 3, 2, *(np.eye(3, dtype=int).ravel() << 16))
    table += bytes(range(256)) * 4 + bytes([128, 128, 128, 0, 128, 128]) * 8 + bytes(range(256)) * 3
    return (header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table).ljust(2048, b"\0")


def test_every_kind_of_image_gets_the_colour_that_a_viewer_shows(tools):
    size, palette = (16, 16), Image.new("P", (16, 16), 1)
    palette.putpalette([0, 0, 0, *ORANGE])
    kinds = {
        "bilevel.png": (Image.new("1", size, 1), {}, WHITE),
        "cmyk.jpg": (Image.new("CMYK", size, (5, 135, 245, 0)), {"quality": 100}, ORANGE),
        "cmyk.tif": (Image.new("CMYK", size, (5, 135, 245, 0)), {}, ORANGE),
        "cmyk_profile.tif": (Image.new("CMYK", size, 99), {"icc_profile": grey_ink_profile()}, (119,) * 3),
        "float.tif": (Image.new("F", size, 0.2), {}, (51,) * 3),
        "grey.png": (Image.new("L", size, 77), {}, (77,) * 3),
        "grey16.png": (Image.new("I;16", size, 100 * 257), {}, (100,) * 3),
        "grey16.pgm": (Image.new("I;16", size, 100 * 257), {}, (100,) * 3),
        "grey16.tif": (Image.new("I;16B", size, 3 * 257), {}, (3,) * 3),
        "grey_alpha.png": (Image.new("LA", size, (0, 51)), {}, (204,) * 3),
        "palette.gif": (palette, {}, ORANGE),
        "palette_clear.png": (palette, {"transparency": 1}, WHITE),
        "rgba.png": (Image.new("RGBA", size, (*BLUE, 102)), {}, (153, 153, 255)),
    }
    for name, (image, options, _) in kinds.items():
        save(tools.folder / "loose" / name, image, **options)
    tools.run("pack", "loose", "data", "--size", 4)
    found = dict(zip(listed(tools, "test-files"), packed(tools, "test-images"), strict=True))
    for name, (_, _, colour) in kinds.items():
        assert found[f"loose/{name}"].reshape(3, -1).T.tolist() == [list(colour)] * 16, name


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_all_eight_exif_orientations_come_out_upright_and_cropped_centrally(tools, suffix):
    blocks = np.uint8([[9, 0, 80, 9], [9, 160, 240, 9]])
    upright = np.kron(blocks, np.ones((64, 64), np.uint8))
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, upright.T[::-1], upright.T[::-1, ::-1], upright.T[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(tools.folder / f"loose/{orientation}.{suffix}", Image.fromarray(pixels), exif=exif)
    tools.run("pack", "loose", "data", "--size", 16, "--grey")
    assert packed(tools, "test-images")[:, 0, 4::8, 4::8].tolist() == [blocks[:, 1:3].tolist()] * 8


def test_every_corrupt_image_is_named_and_the_old_data_stays(tools, photos):
    tools.run("pack", "photos", "data", "--size", 4)
    cut = tools.folder / "photos/cat/cut.jpg"
    save(cut, Image.effect_noise((64, 64), 50))
    cut.write_bytes(cut.read_bytes()[:-900])
    (tools.folder / "photos/dog, wet/page.png").write_text("<html>")
    tools.refuses("pack", "photos", "data", "--size", 4, naming=["cat/cut.jpg", "dog, wet/page.png"])


@pytest.mark.parametrize(("labels", "classes"), [((" 2", "\t0"), ["0", "1", "2"]), ((",b c", ", a"), ["a", "b c"])])
def test_a_list_names_images_beside_it(tools, photos, labels, classes):
    (tools.folder / "photos/list.txt").write_text(f"cat/03 a.PNG{labels[0]}\r\n\ndog, wet/11 a.PNG{labels[1]}\n")
    tools.run("pack", "photos/list.txt", "data", "--size", 2, "--hold-out", 0)
    assert packed(tools, "train-images")[:, 0, 0, 0].tolist() == [30, 110]
    assert packed(tools, "train-labels").ravel().tolist() == [len(classes) - 1, 0]
    assert listed(tools, "classes") == classes


def test_idx_files_plain_and_compressed(tools):
    images, labels = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.array([300, 0, 1, 2], ">i2")
    (tools.folder / "x-ubyte.gz").write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 4, 2, 3) + images.tobytes()))
    (tools.folder / "y").write_bytes(struct.pack(">HBBI", 0, 11, 1, 4) + labels.tobytes())
    tools.run("pack", "x-ubyte.gz", "data", "--labels", "y", "--test", "x-ubyte.gz", "--test-labels", "y")
    for split in "train", "test":
        assert np.array_equal(packed(tools, f"{split}-images"), images[:, None])
        assert np.array_equal(packed(tools, f"{split}-labels"), labels[:, None])
    (tools.folder / "y").write_bytes((tools.folder / "y").read_bytes()[:-2])
    tools.refuses("pack", "x-ubyte.gz", "data", "--labels", "y", naming=["y", "3 numbers", "[4]"])


@pytest.mark.parametrize(
    ("shape", "flags", "arrange"),
    [
        ((2, 5, 6, 3), [], lambda x: x.transpose(0, 3, 1, 2)),
        ((2, 3, 5, 6), [], lambda x: x),
        ((2, 5, 6, 7), [], lambda x: x[:, None]),
        ((2, 5, 6, 7), ["--channels", "first"], lambda x: x),
        ((2, 5, 6, 7, 1), [], lambda x: x[:, None, ..., 0]),
    ],
)
@pytest.mark.parametrize(("offset", "stored"), [(0, np.uint8), (0.5, np.float32), (-1, np.float32)])
def test_arrays_get_channels_first_and_lose_nothing(tools, shape, flags, arrange, offset, stored):
    array = np.float32(np.arange(np.prod(shape)).reshape(shape) % 256 + offset)
    np.save(tools.folder / "x.npy", array)
    tools.run("pack", "x.npy", "data", *flags)
    assert packed(tools, "test-images").dtype == stored
    assert np.array_equal(packed(tools, "test-images"), arrange(array))


def test_label_maps_stay_with_their_volumes(tools):
    volumes = np.random.default_rng(0).integers(0, 256, (10, 5, 6, 7))
    np.save(tools.folder / "x.npy", volumes)
    np.save(tools.folder / "y.npy", volumes > 99)
    tools.run("pack", "x.npy", "data", "--labels", "y.npy")
    for split, count in ("train", 8), ("test", 2):
        assert packed(tools, f"{split}-labels").shape == (count, 1, 5, 6, 7)
        assert np.array_equal(packed(tools, f"{split}-labels"), packed(tools, f"{split}-images") > 99)


@pytest.mark.parametrize(
    ("items", "labels", "naming"),
    [
        (np.ones((3, 5, 5)), [0, 1], ["2 labels", "3 items"]),
        (np.ones((2, 5, 5)), [0, -1], ["-1"]),
        (np.ones((2, 5, 5)), [0, 0.5], ["0.5"]),
        (np.ones((2, 5, 5)), [0, np.nan], ["nan"]),
        (np.ones((2, 5, 5)), np.eye(2), ["[2, 2]"]),
        (np.full((2, 5, 5), np.nan), [0, 1], ["NaN"]),
        (np.ones((2, 3, 5, 3)), [0, 1], ["--channels"]),
        (np.ones((0, 5, 5)), [0], ["no items"]),
    ],
)
def test_bad_arrays_are_refused(tools, items, labels, naming):
    np.save(tools.folder / "x.npy", items)
    np.save(tools.folder / "y.npy", labels)
    tools.refuses("pack", "x.npy", "data", "--labels", "y.npy", naming=naming)


def test_mistaken_folders_are_refused(tools, photos):
    tools.run("pack", "photos", "data", "--size", 5)
    tools.refuses("pack", "photos", "data", "--hold-out", 0, naming=["test-images.tensor", "left over"])
    tools.refuses("pack", "data/test-images.tensor", "data", naming=["input too"])
    tools.refuses("pack", "data", "other", naming=["no images"])
    tools.refuses("pack", "absent", "other", naming=["absent", "No such file"])
    for name in "splits/train/a.png", "splits/val/a.png", "photos/a.png":
        save(tools.folder / name, Image.new("L", (2, 2)))
    tools.refuses("pack", "splits", "other", naming=["splits/train", "--test"])
    tools.refuses("pack", "photos", "other", naming=["photos/a.png", "no class"])
