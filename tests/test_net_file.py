"""The dialect of net files, and the errors for what it does not allow."""

import re

import pytest
from support.commands import assert_mentions
from support.probe import coarse, labels

NET = """\
{
  "train": {"path": "out", "max_iter": 2, "base_lr": 0.5, "lr_policy": "LR_fixed", "test_iter": 0, "GPU": [0]},
  "test": {"GPU": 0},
  "layers": [
    {"type": "MemoryData", "name": "input", "file_data": ["x.tensor", "y.tensor"], "batch_size": 2, "out": ["x", "y"]},
    {"type": "Convolution", "name": "conv1", "num_output": 4, "window": [3, 3], "in": ["x"], "out": ["a"]},
    {"type": "Activation", "name": "squash", "mode": "TanH", "in": ["a"], "out": ["a"]},
    {"type": "InnerProduct", "name": "fc", "num_output": 3, "in": ["a"], "out": ["b"]},
    {"type": "Softmax", "name": "softmax", "in": ["b"], "out": ["p"]},
    {"type": "Loss", "name": "loss", "mode": "MultinomialLogistic_StableSoftmax", "in": ["p", "y"]}
  ]
}
"""


@pytest.fixture(autouse=True)
def net(marvin):
    marvin.write("x.tensor", coarse(4, 2, 5, 5))
    marvin.write("my data, é.tensor", coarse(4, 2, 5, 5))
    marvin.write("y.tensor", labels(3, 4, 1, 1, 1))
    (marvin.folder / "net.json").write_text(NET)


def edit(marvin, old, new):
    assert old in NET
    (marvin.folder / "net.json").write_bytes(NET.replace(old, new).encode())


def train(marvin):
    notices = marvin.run("train", "net.json", "--seed", 1).err
    return (marvin.folder / "out.marvin").read_bytes(), notices


SPELLINGS = {
    "line comment": ('"layers": [', '"layers": [ // "quoted" {braced}'),
    "commented-out layer": (
        '{"type": "Softmax"',
        '/* {"type": "Dropout",\n"in": ["b"], "out": ["b"]}, */ {"type": "Softmax"',
    ),
    "CRLF and tabs": ("\n  ", "\r\n\t"),
    "trailing comma in an object": ('"out": ["b"]}', '"out": ["b"],}'),
    "trailing comma in a list": ("[3, 3]", "[3, 3,]"),
    "trailing comma after the layers": ("}\n  ]", "},\n  ],"),
    "no comma between layers": ("]},\n    {", "]}\n    {"),
    "lone response": ('"in": ["x"]', '"in": "x"'),
    "lone window for every axis": ("[3, 3]", "3"),
    "file_label on MemoryData": ('["x.tensor", "y.tensor"]', '"x.tensor", "file_label": "y.tensor"'),
    "lone GPU": ('"GPU": [0]', '"GPU": 0'),
    "list for a scalar": ('"GPU": 0', '"GPU": [0, 1]'),
    "repeated key": ('"num_output": 4', '"num_output": true, "num_output": 4'),
    "repeated layer name": ('"name": "squash"', '"name": "softmax"'),
    "case of a type": ('"InnerProduct"', '"innerproduct"'),
    "case of a value": ('"TanH"', '"Tanh"'),
    "no leading zero": ("0.5", ".5"),
    "exponent": ("0.5", "5E-1"),
    "integer with an exponent": ('"max_iter": 2', '"max_iter": 0.2e1'),
    "spaces and escapes in a path": ('"x.tensor"', r'"my data, \u00e9.tensor"'),
    "slashes in a string": ('"x.tensor"', '".//x.tensor"'),
    "no test block": ('"test": {"GPU": 0},', ""),
    "block after the layers": ("  ]\n", '  ], "test": {}\n'),
    "another machine's GPU, overridden": ('"GPU": [0]', '"GPU": [7]'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling_does_not_change_the_result(marvin, spelling):
    expected, _ = train(marvin)
    edit(marvin, *SPELLINGS[spelling])
    assert train(marvin)[0] == expected


@pytest.mark.parametrize(
    ("beside", "key", "value"),
    [
        ('"path"', "snapshot_prefix", '"old"'),
        ('"batch_size"', "mirror", "false"),
        ('"window"', "fwdAlgo", '"fft_tiling"'),
        ('"name": "loss"', "stable_gradient", "true"),
    ],
)
def test_stale_keys_of_real_nets_pass_in_silence(marvin, beside, key, value):
    expected, _ = train(marvin)
    edit(marvin, beside, f'"{key}": {value}, {beside}')
    weights, notices = train(marvin)
    assert weights == expected
    assert key not in notices


@pytest.mark.parametrize(
    ("beside", "typo", "line", "nearest"), [('"window"', "strides", 6, "stride"), ('"path"', "momentun", 2, "momentum")]
)
def test_an_unknown_key_gets_a_warning_with_the_nearest_key(marvin, beside, typo, line, nearest):
    expected, _ = train(marvin)
    edit(marvin, beside, f'"{typo}": 2, {beside}')
    weights, notices = train(marvin)
    assert weights == expected
    assert_mentions(notices, f"net.json:{line}:", typo)
    assert re.search(rf"\b{nearest}\b", notices)


def test_a_syntax_error_has_its_line_and_column(marvin):
    edit(marvin, "[3, 3]", "[3, @]")
    column = NET.splitlines()[5].index("3]") + 1
    marvin.refuses("train", "net.json", naming=[f"net.json:6:{column}: "])


MISTAKES = {
    "empty file": (NET, "", ["net.json"]),
    "cut file": (NET[300:], "", [f"net.json:{NET[:300].count(chr(10)) + 1}:"]),
    "open comment": ('"test"', '/* "test"', ["net.json:", "comment"]),
    "no colon": ('"window":', '"window"', ["net.json:6:"]),
    "unknown type": ('"Convolution"', '"Convolve"', ["net.json:6:", "Convolve", "Convolution", "Pooling"]),
    "unknown value": ('"TanH"', '"Wiggle"', ["net.json:7:", "Wiggle", "ReLU", "Sigmoid"]),
    "unknown solver": ('"path"', '"solver": "Newton", "path"', ["net.json:2:", "Newton", "SGD"]),
    "no type": ('"type": "Softmax", ', "", ["net.json:9:", "type"]),
    "no required key": ('"num_output": 4, ', "", ["net.json:6:", "num_output"]),
    "no path": ('"path": "out", ', "", ["path"]),
    "text for a number": ('"num_output": 4', '"num_output": "many"', ["net.json:6:", "num_output"]),
    "negative count": ('"num_output": 4', '"num_output": -4', ["net.json:6:", "num_output"]),
    "zero stride": ('"window"', '"stride": [0, 1], "window"', ["net.json:6:", "stride"]),
    "zero batch": ('"batch_size": 2', '"batch_size": 0', ["net.json:5:", "batch_size"]),
    "window of another rank": ("[3, 3]", "[3, 3, 3]", ["conv1", "window"]),
    "window beyond the input": ("[3, 3]", "[3, 9]", ["conv1", "window"]),
    "groups that do not divide": ('"window"', '"group": 4, "window"', ["conv1", "group"]),
    "input that nobody produces": ('"in": ["b"]', '"in": ["ghost"]', ["softmax", "ghost"]),
    "more inputs than outputs": ('"in": ["b"]', '"in": ["b", "a"]', ["net.json:9:", "softmax"]),
    "too few inputs": ('["p", "y"]', '["p"]', ["net.json:10:", "loss"]),
    "labels of the wrong shape": ('["p", "y"]', '["p", "x"]', ["net.json:10:", "loss"]),
    "loss that was never implemented": ("MultinomialLogistic_StableSoftmax", "Infogain", ["Infogain"]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_refused_with_its_cause(marvin, mistake):
    old, new, words = MISTAKES[mistake]
    edit(marvin, old, new)
    marvin.refuses("train", "net.json", naming=words)


def test_inputs_are_sought_in_the_working_folder_then_beside_the_net(marvin):
    expected, _ = train(marvin)
    model = marvin.folder / "model"
    model.mkdir()
    for name in ("net.json", "x.tensor", "out.marvin"):
        (marvin.folder / name).rename(model / name)
    marvin.write("model/y.tensor", (labels(3, 4, 1, 1, 1) + 1) % 3)
    marvin.run("train", "model/net.json", "--seed", 1)
    assert (marvin.folder / "out.marvin").read_bytes() == expected
