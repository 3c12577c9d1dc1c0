"""ImageData, in a build of its own with OpenCV."""

import shutil
import subprocess

import numpy as np
import pytest
from support.commands import ROOT, Result, assert_mentions, call
from support.nets import PLAIN_DESCENT, layer, squared_error, variable

Image = pytest.importorskip("PIL.Image", reason="Pillow writes the test images")

MAIN = f"""#include "{ROOT}/tests/harness.cu"
int main(int argc, const char** argv) {{ return marvin_main(argc, argv); }}
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("pkg-config") or subprocess.run(["pkg-config", "opencv4"], check=False).returncode != 0:
        pytest.skip("pkg-config finds no opencv4")
    folder = tmp_path_factory.mktemp("opencv")
    (folder / "main.cu").write_text(MAIN)
    flags = ["--opencv", "--cpu-only", "--precision", "float", "-O0", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([ROOT / "compile.sh", *flags, "--source", folder / "main.cu", "-o", folder / "marvin"], check=True)
    return folder / "marvin"


@pytest.fixture
def run(program, marvin):
    def attempt(*arguments):
        done = subprocess.run([program, *arguments], cwd=marvin.folder, capture_output=True, text=True, check=False)
        return Result(done.returncode, done.stdout, done.stderr)

    return attempt


def image_data(outputs="data", **attributes):
    defaults = {"file_list": "list.txt", "image_output": [4, 6], "batch_size": 2, "phase": "TrainingTesting"}
    return layer("ImageData", "", outputs, **(defaults | attributes))


def served(marvin, run, listing, **attributes):
    (marvin.folder / attributes.get("file_list", "list.txt")).write_bytes(listing.encode())
    marvin.write_net([image_data(**attributes)])
    run("extract", "net.json", "", "data", "data.npy").succeeded()
    return marvin.read("data.npy")


def write_photos(folder, *names):
    """Returns them as planes of blue, green and red."""
    photos = np.random.default_rng(0).integers(0, 256, (len(names), 4, 6, 3), np.uint8)
    for name, photo in zip(names, photos, strict=True):
        Image.fromarray(photo).save(folder / name)
    return photos.transpose(0, 3, 1, 2)[:, ::-1].astype(np.float32)


@pytest.mark.parametrize("mean", [128, [104, 117, 123]])
def test_serves_planes_in_the_order_of_a_windows_list(marvin, run, mean):
    photos = write_photos(marvin.folder, "a.png", "my photo.png", "c.png")
    found = served(marvin, run, "\ufeffa.png\r\nmy photo.png\r\n\r\nc.png", mean_value=mean)
    assert np.array_equal(found, photos - np.reshape(mean, (-1, 1, 1)))


def test_paths_may_share_a_line_and_lie_beside_the_list(marvin, run):
    (marvin.folder / "set").mkdir()
    photos = write_photos(marvin.folder / "set", "a.png", "b.png")
    assert np.array_equal(served(marvin, run, "a.png\tb.png\n", file_list="set/list.txt"), photos)


def test_resizes_grey_images_bilinearly(marvin, run):
    grey = np.random.default_rng(0).integers(0, 256, (8, 12), np.uint8)
    Image.fromarray(grey).save(marvin.folder / "grey.png")
    found = served(marvin, run, "grey.png")
    assert found.shape == (1, 3, 4, 6)
    assert abs(found - grey.reshape(4, 2, 6, 2).mean(axis=(1, 3))).max() <= 0.5


def test_cmyk_and_rotated_photos_look_as_they_should(marvin, run):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:8, :16], upright[8:, 16:] = (250, 120, 10), (20, 60, 200)
    Image.fromarray(upright).convert("CMYK").save(marvin.folder / "cmyk.jpg", quality=100)
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    Image.fromarray(np.rot90(upright)).save(marvin.folder / "turned.jpg", quality=100, subsampling=0, exif=exif)
    found = served(marvin, run, "cmyk.jpg\nturned.jpg\n", image_output=[16, 32])
    assert abs(found - upright.transpose(2, 0, 1)[::-1]).max() <= 3


def test_training_keeps_labels_with_their_images_across_passes(marvin, run):
    photos = write_photos(marvin.folder, "a.png", "b.png", "c.png")
    (marvin.folder / "list.txt").write_text("a.png\nb.png\nc.png\n")
    marvin.write("label.tensor", np.arange(3, dtype=np.uint8))
    copies = [variable("image", 2, 3, 4, 6), variable("number", 2, 1, 1, 1)]
    losses = [squared_error("image data", loss_weight=144), squared_error("number label", loss_weight=2)]
    settings = PLAIN_DESCENT | {"snapshot_iter": 1, "base_lr": 1, "max_iter": 3}
    marvin.write_net([image_data("data label", file_label="label.tensor"), *copies, *losses], **settings)
    run("train", "net.json").succeeded()
    batches = [marvin.read_weights(f"out_snapshot_{i}.marvin") for i in (1, 2, 3)]
    images, numbers = (
        np.rint(np.concatenate([each[f"{name}.weight"] for each in batches])) for name in ("image", "number")
    )
    assert sorted(numbers.ravel()) == [0, 0, 1, 1, 2, 2]
    assert np.array_equal(images, photos[numbers.ravel().astype(int)])


@pytest.mark.parametrize(
    ("listing", "naming"),
    [
        ("a.png\nabsent.png", ["list.txt:2", "absent.png"]),
        ("a.png\nnet.json", ["decode", "net.json"]),
        ("a.png", ["label.tensor", "2 items"]),
        ("\n", ["list.txt", "no items"]),
    ],
)
def test_mistakes_are_named(marvin, run, listing, naming):
    write_photos(marvin.folder, "a.png")
    (marvin.folder / "list.txt").write_text(listing)
    marvin.write("label.tensor", np.float32([0, 1]))
    marvin.write_net([image_data("data label", file_label="label.tensor")])
    result = run("extract", "net.json", "", "data,label", "data.npy,label.npy")
    assert result.status == 1
    assert_mentions(result.err, "ImageData", *naming)


def test_a_build_without_opencv_names_the_switch_and_still_gives_info(marvin):
    marvin.write_net([image_data()])
    marvin.refuses("extract", "net.json", "", "data", "data.npy", naming=["ImageData", "./compile.sh --opencv"])
    call("info", "net.json", "--shape", "data=2,3,4,6", folder=marvin.folder).succeeded()
