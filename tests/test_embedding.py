"""The C++ interface and the examples, through the host program of tests/embedding/, which is built in half."""

import os
import subprocess
from dataclasses import dataclass, replace

import numpy as np
import pytest
from support.commands import BUILD, ROOT, Marvin, Result, assert_mentions
from support.compare import TOLERANCE, assert_close
from support.marks import on_each_device
from support.nets import (
    PLAIN_DESCENT,
    activation,
    convolution,
    dropout,
    inner_product,
    layer,
    loss,
    memory_data,
    softmax,
    squared_error,
)
from support.probe import coarse

SHAPE = (4, 3, 6, 5)
BODY = [
    convolution("data", "conv", 5, 3, padding=1),
    layer("BatchNormalization", "conv", "norm", mode="Spatial"),
    activation("norm", "relu"),
    inner_product("relu", "scores", 3),
    softmax("scores", "prob"),
]
RESPONSES = ["conv", "norm", "relu", "scores", "prob"]
START = "Malloc; loadWeights init.marvin"
PLACEHOLDER = [layer("PlaceHolderData", "", "data", dim=SHAPE), *BODY]
FROM_FILES = [memory_data("data label", 4), *BODY, loss("prob label")]


@dataclass(frozen=True)
class Host:
    """Its global nets are net.json. `reference` is the command line in double, on the CPU."""

    reference: Marvin
    device: str

    def attempt(self, *arguments):
        environment = os.environ | {"HOST_NET": "net.json", "HOST_DEVICE": self.device}
        command = [BUILD / "test/embedding", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.reference.folder, env=environment, capture_output=True, text=True, timeout=300
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def run(self, *scripts):
        """Returns what was printed, after a clean exit."""
        result = self.attempt(*scripts).succeeded()
        assert result.err == ""
        return result.out

    def silently(self, *scripts):
        assert self.run(*scripts) == ""

    def check(self, file, expected):
        assert_close(self.reference.read(file), expected, TOLERANCE["half"], file)


@pytest.fixture
def host(marvin, device):
    return Host(replace(marvin, precision="double", device="cpu"), device)


@pytest.fixture
def expected(host):
    """Writes weights and three batches, and gives each response for each. The net is left with a placeholder."""
    marvin = host.reference
    data = coarse(12, *SHAPE[1:])
    marvin.write("data.tensor", data)
    marvin.write("label.tensor", np.arange(12, dtype=np.float32).reshape(12, 1, 1, 1) % 3)
    for index, batch in enumerate(np.split(data, 3)):
        marvin.write(f"{index}.npy", batch)
    marvin.write_net(FROM_FILES, max_iter=3, seed=1)
    marvin.write_weights(marvin.train())
    responses = marvin.extract(["data", "label", *RESPONSES], "--no-fuse")
    marvin.write_net(PLACEHOLDER)
    return {name: np.split(values, 3) for name, values in responses.items()}


@on_each_device
@pytest.mark.parametrize(("put", "take"), [("write", "read"), ("set", "get")])
def test_batches_go_in_and_features_come_out(host, expected, put, take):
    batches = "; ".join(f"{put} data {i}.npy; forward; {take} relu relu{i}.npy; {take} prob prob{i}.npy" for i in "012")
    host.silently(f"{START}; ask relu; ask prob; {batches}")
    for name in ("relu", "prob"):
        for i in range(3):
            host.check(f"{name}{i}.npy", expected[name][i])


@on_each_device
def test_any_response_can_be_asked_for_after_forward(host, expected):
    reads = "; ".join(f"read {name} {name}.npy" for name in [*reversed(RESPONSES), "data"])
    host.silently(f"{START}; write data 1.npy; forward; {reads}")
    for name in [*RESPONSES, "data"]:
        host.check(f"{name}.npy", expected[name][1])


@on_each_device
@pytest.mark.parametrize("stream", [False, True])
def test_a_data_layer_serves_its_batches_and_asking_late_skips_none(host, expected, stream):
    host.reference.write_net([FROM_FILES[0] | {"stream": stream}, *FROM_FILES[1:]])
    host.silently(
        f"{START}; ask data; forward; read data data0.npy; forward; read conv conv1.npy; read label label1.npy; "
        "forward; read prob prob2.npy; read data data2.npy; read label label2.npy"
    )
    for name, batch in [("data", 0), ("conv", 1), ("label", 1), ("prob", 2), ("data", 2), ("label", 2)]:
        host.check(f"{name}{batch}.npy", expected[name][batch])


@on_each_device
def test_what_is_copied_into_a_data_layers_response_replaces_its_batches(host, expected):
    host.reference.write_net(FROM_FILES)
    host.silently(
        f"{START}; ask data; forward; read prob served.npy; write data 2.npy; forward; read prob written.npy; "
        "forward; forward; read conv again.npy; write data 1.npy; forward; read prob next.npy"
    )
    host.check("served.npy", expected["prob"][0])
    host.check("written.npy", expected["prob"][2])
    host.check("again.npy", expected["conv"][2])
    host.check("next.npy", expected["prob"][1])


@on_each_device
def test_zeros_or_the_last_batch_count_as_written(host, expected):
    host.reference.write_net([FROM_FILES[0], activation("data", "relu")])
    host.reference.write("zeros.npy", np.zeros(SHAPE, np.float32))
    host.silently(
        "Malloc; write data zeros.npy; forward; read relu of_zeros.npy",
        "Malloc; ask data; forward; set data 0.npy; forward; read relu repeated.npy",
    )
    assert not host.reference.read("of_zeros.npy").any()
    host.check("repeated.npy", np.maximum(expected["data"][0], 0))


@on_each_device
@pytest.mark.parametrize("layers", [FROM_FILES, PLACEHOLDER], ids=["files", "placeholder"])
def test_a_given_shape_needs_no_data_files(host, expected, layers):
    host.reference.write_net(layers)
    host.reference.write("item.npy", expected["data"][1][:1])
    for name in ("data.tensor", "label.tensor"):
        (host.reference.folder / name).unlink()
    host.silently(f"open net.json data 1,3,6,5; {START}; write data item.npy; forward; read prob prob.npy")
    host.check("prob.npy", expected["prob"][1][:1])


def test_an_input_outlasts_a_layer_that_works_on_it_in_place(host, expected):
    host.reference.write_net([PLACEHOLDER[0], activation("data"), activation("data", "squashed", "TanH")])
    host.silently("Malloc; write data 0.npy; forward; read squashed squashed.npy; read data data.npy")
    host.check("squashed.npy", np.tanh(np.maximum(expected["data"][0], 0)))
    host.check("data.npy", expected["data"][0])


def test_a_net_in_the_training_phase_drops_the_same_numbers_when_asked_late(host, expected):
    host.reference.write_net([FROM_FILES[0], dropout("data", "thin"), activation("thin", "relu")])
    host.silently("Malloc Training; forward; read relu relu.npy; read thin thin.npy")
    thin = host.reference.read("thin.npy")
    host.check("relu.npy", np.maximum(thin, 0))
    host.check("thin.npy", np.where(thin == 0, 0, 2 * expected["data"][0]))
    assert 0.3 < np.count_nonzero(thin) / np.count_nonzero(expected["data"][0]) < 0.7


@on_each_device
def test_an_lstm_keeps_its_state_while_only_earlier_responses_are_asked_for(host):
    marvin = host.reference
    marvin.write("data.tensor", coarse(6, 2, 3))
    marvin.write("flags.tensor", np.ones((6, 2, 1), np.float32))
    layers = [memory_data("data flags", 2), activation("data", "relu"), layer("LSTM", "relu flags", "h", num_output=4)]
    marvin.write_net([*layers, squared_error("h h")], max_iter=0, seed=1)
    marvin.write_weights(marvin.train())
    states = np.split(marvin.extract(["h"])["h"], 3)
    host.silently(f"{START}; ask relu; forward; forward; read h h1.npy; forward; read h h2.npy")
    host.check("h1.npy", states[1])
    host.check("h2.npy", states[2])


def test_generated_symbols_can_be_asked_for_late(host):
    marvin = host.reference
    marvin.write("letters.tensor", np.frombuffer(b"abc", np.uint8))
    source = layer("SequenceGeneration", "", "symbol flag", map2char="letters.tensor", length=9, seed=0, result="next")
    marvin.write_net([source, inner_product("symbol", "next", 3, bias_term=False)])
    marvin.write_weights({"next.weight": np.roll(np.eye(3, dtype=np.float32), 1, axis=0)})
    host.silently(f"{START}; forward; forward; read symbol second.npy; forward; read symbol third.npy")
    assert [marvin.read(file).argmax() for file in ("second.npy", "third.npy")] == [1, 2]


@on_each_device
def test_two_global_nets_run_on_two_threads(host, expected):
    def script(thread, name):
        batches = (f"write data {(i + thread) % 3}.npy; forward; read {name} {name}{i}.npy" for i in range(30))
        return f"{START}; {'; '.join(batches)}"

    host.silently(script(0, "prob"), script(1, "relu"))
    for thread, name in enumerate(("prob", "relu")):
        for i in range(30):
            host.check(f"{name}{i}.npy", expected[name][(i + thread) % 3])


@on_each_device
def test_weights_can_be_replaced_between_batches(host, expected):
    weights = host.reference.read_weights("init.marvin")
    host.reference.write_weights({name: 2 * weights[name] for name in ("scores.weight", "scores.bias")}, "head.marvin")
    host.silently(f"{START}; ask scores; set data 0.npy; forward; loadWeights head.marvin; forward; get scores s.npy")
    host.check("s.npy", 2 * expected["scores"][0])


@on_each_device
def test_a_large_input_is_set_whole_or_not_at_all(host):
    """Several threads check it, and each `set` reuses the memory from which the one before is uploaded."""
    marvin, shape = host.reference, (3, 5, 301, 307)
    marvin.write_net([layer("PlaceHolderData", "", "data", dim=shape), activation("data", "relu")])
    first, second = np.random.default_rng(0).integers(-999, 999, (2, *shape)).astype(np.float32)
    marvin.write("first.npy", first)
    marvin.write("second.npy", second)
    marvin.write("bad.npy", np.append(first.ravel()[1:], np.float32("nan")).reshape(shape))
    calls = "set data first.npy; forward; set data second.npy; set data bad.npy; get relu r.npy; get data d.npy"
    assert_mentions(host.run(f"Malloc; ask relu; {calls}"), "set threw", "cannot hold nan")
    np.testing.assert_array_equal(marvin.read("r.npy"), np.maximum(first, 0))
    np.testing.assert_array_equal(marvin.read("d.npy"), second)


@on_each_device
def test_errors_throw_and_the_net_goes_on(host, expected):
    marvin = host.reference
    weights = marvin.read_weights("init.marvin")
    marvin.write_weights({name: values for name, values in weights.items() if "scores" not in name}, "body.marvin")
    marvin.write_weights({"other.weight": np.ones(2, np.float32)}, "other.marvin")
    marvin.write("huge.npy", np.full(SHAPE, 1e6, np.float32))
    calls = {
        "open gone.json": ["gone.json"],
        "train net.json": ["Malloc", "train"],
        "forward ": ["Malloc", "forward"],
        "Malloc": None,
        "Malloc ": ["already"],
        "ask relu": None,
        "forward": ["loadWeights", "conv.weight"],
        "loadWeights gone.marvin": ["gone.marvin"],
        "loadWeights other.marvin": ["other.marvin", "matches"],
        "loadWeights body.marvin": None,
        "ask prod": ["prod", '"prob"'],
        "set relu 0.npy": ["relu", "data layers"],
        "set data data.tensor": ["360", "1080"],
        "set data huge.npy": ["1e+06", "precision"],
        "set data 2.npy; forward": None,
        "ask prob": ["scores.weight"],
        "forward; get relu relu.npy": None,
    }
    lines = host.run("; ".join(calls)).splitlines()
    for line, words in zip(lines, filter(None, calls.values()), strict=True):
        assert_mentions(line, "threw", *words)
    host.check("relu.npy", expected["relu"][2])


@on_each_device
def test_get_reports_bad_data_that_a_kernel_met(host, expected):
    host.reference.write_net(FROM_FILES)
    host.reference.write("data.tensor", np.full((12, *SHAPE[1:]), np.inf, np.float32))
    assert_mentions(host.run(f"{START}; forward; get prob prob.npy"), "get threw", "data.tensor", "inf")


def test_layers_and_responses_are_listed_in_file_order(host, expected):
    sizes = [f"response {name} {2 * expected[name][0].size}" for name in ["data", *RESPONSES]]
    assert host.run("Malloc; list").splitlines() == [f"layer {entry['name']}" for entry in PLACEHOLDER] + sizes


@on_each_device
def test_scoring_and_patches_match_the_command_line(host, expected):
    marvin = replace(host.reference, precision="half", device=host.device)
    marvin.write_net(FROM_FILES)
    accuracy = host.run(f"{START}; forward; test prob prob.npy; activate data conv [1] ours_; forward")
    assert float(accuracy) == pytest.approx(marvin.run("test", "net.json", "init.marvin").mean_scores()[2], abs=1e-5)
    host.check("prob.npy", np.concatenate(expected["prob"]))
    marvin.run("activate", "net.json", "init.marvin", "data", "conv", "[1]", "theirs_", 2, 9)
    assert (marvin.folder / "ours_conv_1.tensor").read_bytes() == (marvin.folder / "theirs_conv_1.tensor").read_bytes()


@on_each_device
@pytest.mark.parametrize("calls", ["Malloc,randInit", "Malloc"])
def test_a_solver_trains_as_the_command_line_does(host, expected, calls):
    marvin = replace(host.reference, precision="half", device=host.device)
    marvin.write_net(FROM_FILES, max_iter=2, seed=2)
    host.silently(f"train net.json {calls}")
    ours, theirs = marvin.read_weights("out.marvin"), marvin.train()
    for name in ("conv.weight", "norm.running_var", "scores.weight"):
        assert_close(ours[name], theirs[name], TOLERANCE["half"], name)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["0"])
def test_forward_does_not_wait_for_the_gpu(host, expected):
    printed = host.run(f"{START}; forward; forward; write data 1.npy; ask prob; forward_behind_a_gate; read prob p.npy")
    assert printed == "did not wait\n"
    host.check("p.npy", expected["prob"][1])


def test_the_features_example(host, expected):
    marvin, net = host.reference, ROOT / "models/lenet/net.json"
    marvin.run("train", net, "--seed", 1, "--set", "train.max_iter=0", "--set", "train.test_iter=0")
    bars = np.zeros((3, 1, 28, 28), np.float32)
    for bar, half_width in zip(bars, (4, 8, 12), strict=True):
        bar[..., 14 - half_width : 14 + half_width] = 0.75
    marvin.write("bars.npy", bars * 256)
    marvin.run("extract", net, "runs/lenet.marvin", "ip2", "ip2.npy", "--input", "data=bars.npy")
    printed = host.run("features", net, "runs/lenet.marvin", "ip2")
    features = np.array([line.split(":")[1].split() for line in printed.splitlines()], float)
    assert_close(features, marvin.read("ip2.npy").reshape(3, 10), TOLERANCE["half"], "ip2")


@on_each_device
def test_the_example_layer_has_the_right_gradients(host):
    marvin = host.reference
    x, target = coarse(4, 3, 5), coarse(4, 3, 5, seed=1)
    marvin.write("data.tensor", x)
    marvin.write("target.tensor", target)
    # The second layer's input gradient shows in the first one's slopes.
    layers = [layer("PReLU", "data", "a"), layer("PReLU", "a", "b"), squared_error("b target")]
    start = {"a.weight": np.array([0.5, 0.25, -1], np.float32), "b.weight": np.array([2, 0.5, 3], np.float32)}
    marvin.write_weights(start)
    marvin.write_net([memory_data("data target", 4), *layers], **PLAIN_DESCENT, base_lr=1, max_iter=1)
    (marvin.folder / "net.json").rename(marvin.folder / "prelu.json")
    marvin.write_net(PLACEHOLDER)  # The global nets may be made before the example's layer is registered.
    host.attempt("prelu", "train", "prelu.json", "init.marvin", "--device", host.device).succeeded()

    def error(a, b):
        y = x.astype(float)
        for slopes in (a, b):
            y = np.where(y > 0, y, y * slopes[:, None])
        return ((y - target) ** 2).sum()

    a, b = start.values()
    factor = float(marvin.log("train")[0]["loss"]) / error(a, b)
    trained = marvin.read_weights("out.marvin")
    steps = np.eye(3) / 64
    gradients = {
        "a.weight": [32 * (error(a + step, b) - error(a - step, b)) for step in steps],
        "b.weight": [32 * (error(a, b + step) - error(a, b - step)) for step in steps],
    }
    for name, gradient in gradients.items():
        assert_close(start[name] - trained[name][0], factor * np.array(gradient), TOLERANCE["half"], name)


@on_each_device
@pytest.mark.parametrize(("example", "least_accuracy"), [("prelu", 0.6), ("solids", 0.9)])
def test_the_example_nets_learn(host, example, least_accuracy):
    host.reference.write_net(PLACEHOLDER)
    net, flags = ROOT / f"examples/{example}.json", ("--device", host.device, "--seed", 1)
    host.attempt(example, "train", net, *flags).succeeded()
    assert host.attempt(example, "test", net, *flags).succeeded().mean_scores()[2] > least_accuracy
