"""The four kinds of picture. SVG files are read, as they keep text, lines and pixels apart."""

import base64
import io
import itertools
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from support import files
from support.commands import BINARY, ROOT
from support.nets import activation, convolution, layer, loss, memory_data, softmax
from support.tools import needing

needing("matplotlib", "PIL")
from marvin_tools import curves, diagram, grids, program  # noqa: E402
from PIL import Image  # noqa: E402

AWKWARD = '=$\\frac{a$ <b>&amp; "c", _d'


def texts(tools):
    return [element.text for element in ElementTree.parse(tools.folder / "a.svg").iterfind(".//{*}text")]


def pixels(tools):
    encoded = re.findall(r"base64,([^\"]+)", (tools.folder / "a.svg").read_text())
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each))))[..., :3] for each in encoded]


@pytest.fixture
def trained(marvin):
    marvin.write("x.tensor", np.random.default_rng(0).random((4, 3, 6, 6), np.float32))
    marvin.write("label.tensor", np.uint8([0, 1, 1, 0]))
    layers = [memory_data("x label", 2), convolution("x", "conv", 2, 6, name=AWKWARD), activation("conv", mode="TanH")]
    layers += [softmax("conv", "prob"), loss("prob label") | {"name": AWKWARD}, loss("conv prob", "EuclideanSSE")]
    marvin.write_net(layers, max_iter=4, display_iter=1, test_iter=2, test_interval=2)
    marvin.train()


def test_curves_show_each_loss_and_its_last_values(tools, marvin, trained):
    last = [row for row in marvin.log("test") if row["accuracy"]][-1]
    with (tools.folder / "out_log.csv").open("a") as log:
        log.write("5,train,conv_lo")  # A run is writing it.
    tools.run("curves", "out_log.csv", "a.svg")
    titles = [text for text in texts(tools) if " of " in text]
    assert titles == [f"Loss of {AWKWARD}", f"Accuracy of {AWKWARD}", "Loss of conv_loss"]
    assert {f"test, last {float(last[key]):.4g}" for key in ("loss", "accuracy")} <= set(texts(tools))
    rows = curves.read_log(tools.folder / "out_log.csv")[AWKWARD]["test"]
    assert rows[-1].tolist() == [float(last[key]) for key in ("iteration", "loss", "accuracy")]


def test_filters_are_coloured_and_scaled_about_zero(tools, marvin):
    weights = np.zeros((3, 3, 2, 2), np.float32)
    weights[0, 0, 0, 1], weights[1, 2, 1, 0] = 5, -0.1
    marvin.write_weights({"norm.weight": np.ones((1, 3, 1, 1)), f"{AWKWARD}\x01.weight": weights})
    expected = np.full((5, 5, 3), 128)
    expected[2] = expected[:, 2] = expected[2:, 2:] = grids.PAPER
    for flags, first, last in ([], 0, 2), (["--bgr"], 2, 0):
        colours = expected.copy()
        colours[0, 1, first], colours[1, 3, last] = 255, 0
        tools.run("filters", "init.marvin", "a.svg", *flags)
        assert np.array_equal(pixels(tools), [colours])
    assert texts(tools)[0].startswith(f"{AWKWARD}\\x01: 3 filters")


@pytest.mark.parametrize("shape", [(4, 1, 5), (4, 6, 3, 3), (2, 2, 3, 3, 3), (2, 3, 9, 2, 2)])
def test_filters_of_any_rank_show_every_number(tools, marvin, shape):
    marvin.write_weights({"a.weight": np.ones((2, 1, 2, 2)), "b.weight": -np.ones(shape)})
    tools.run("filters", "init.marvin", "a.svg", "--layer", "b")
    assert np.sum(pixels(tools)[0] == 0) == np.prod(shape) * (1 if shape[1] == 3 else 3)


def test_patches_lie_best_first_in_a_row_for_each_file(tools, marvin, trained):
    marvin.run("activate", "net.json", "out.marvin", "x", "conv", "[0,1]", "top/", 3, 2)
    tools.run("patches", "top/conv_0.tensor", "top/conv_1.tensor", "a.svg")
    assert texts(tools) == ["conv_0", "conv_1"]
    for channel, row in enumerate(pixels(tools)):
        patches = np.array([patch for _, patch in files.read_records(tools.folder / f"top/conv_{channel}.tensor")])
        shades = np.rint(255 * ((patches - patches.min()) / np.ptp(patches)))
        assert np.array_equal([row[:, start : start + 6] for start in (0, 7, 14)], shades.transpose(0, 2, 3, 1))


def test_the_diagram_names_layers_and_shapes(tools, marvin):
    branch = [convolution("x", "a", 4, 3, name=AWKWARD, stride=2), activation("a"), layer("Concat", "a a", "b")]
    marvin.write_net([memory_data("x", 2), *branch])
    tools.run("diagram", "net.json", "a.svg", "--shape", "x=2,3,9,7")
    expected = ["x", "MemoryData", "x: 3*9*7", AWKWARD, "Convolution 3*3 stride 2", "ReLU", "a: 4*4*3"]
    assert [text.replace("\N{MULTIPLICATION SIGN}", "*") for text in texts(tools)[:-3]] == expected
    tools.run("diagram", "net.json", "a.png", "--shape", "x=2,3,9,7")
    assert Image.open(tools.folder / "a.png").format == "PNG"


def test_the_boxes_of_a_branching_net_do_not_overlap():
    uses = program.describe(BINARY, ROOT / "models/googlenet/net.json", ["data=1,3,224,224"], "training")
    boxes = diagram.boxes_of(uses)
    rows = diagram.rows_of(boxes)
    diagram.place(rows)
    assert sum(len(box.uses) for box in boxes) == len(uses)
    for row in rows:
        assert all(diagram.right(a) < diagram.left(b) for a, b in itertools.pairwise(row))
        assert all(source.row == box.row - 1 for box in row for source in box.sources)


def test_the_wrong_file_is_named(tools, trained):
    tools.refuses("curves", "net.json", "a.png", naming=["net.json", "training log"])
    tools.refuses("curves", "out_log.csv", "out.marvin", naming=[".png", "out.marvin"])
    tools.refuses("filters", "out.marvin", "a.png", "--layer", "absent", naming=["absent", AWKWARD])
    tools.refuses("filters", "out_log.csv", "a.png", naming=["out_log.csv", "not a tensor"])
    tools.refuses("patches", "out.marvin", "a.png", naming=["out.marvin", "patches"])
    tools.refuses("diagram", "out_log.csv", "a.png", naming=["out_log.csv"])
