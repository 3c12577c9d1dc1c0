"""LSTM and SequenceGeneration against NumPy. The gradients are checked in test_registry.py."""

import numpy as np
import pytest
from support import files
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import PLAIN_DESCENT, inner_product, layer, memory_data, squared_error, variable
from support.probe import Case, check_against_reference, coarse

STEPS, STREAMS, INPUTS, UNITS = 12, 3, 7, 5
LSTM = layer("LSTM", "x flags", "h", num_output=UNITS)


def lstm_weights(inputs=INPUTS, units=UNITS, seed=0):
    return {
        "x_transform.weight": coarse(4 * units, inputs, seed=seed) / 4,
        "x_transform.bias": coarse(4 * units, seed=seed + 1) / 4,
        "transform.weight": coarse(4 * units, units, seed=seed + 2) / 2,
    }


def reference(weights, x, flags, extra=0):
    """The output of all steps, as [T, N, H]."""
    h = c = np.zeros((x.shape[1], weights["transform.weight"].shape[1]))
    outputs = []
    for step, flag in zip(x.astype(np.float64), flags, strict=True):
        sums = step @ weights["x_transform.weight"].T + weights["x_transform.bias"] + extra
        *gates, candidate = np.split(sums + (flag * h) @ weights["transform.weight"].T, 4, axis=1)
        admit, forget, emit = 1 / (1 + np.exp(-np.array(gates)))
        c = flag * forget * c + admit * np.tanh(candidate)
        h = emit * np.tanh(c)
        outputs.append(h)
    return np.array(outputs)


@pytest.fixture
def sequence(marvin):
    x, flags = coarse(STEPS, STREAMS, INPUTS), np.ones((STEPS, STREAMS, 1), np.float32)
    flags[4, 0] = flags[6, 1] = 0
    marvin.write("x.tensor", x)
    marvin.write("flags.tensor", flags)
    marvin.write_weights(lstm_weights())
    return x, flags


@on_each_device
@in_precisions("half", "float", "double")
@pytest.mark.parametrize("batch_size", [1, 4, 5, 12])
def test_state_is_carried_across_batches_and_reset_per_stream(marvin, sequence, batch_size):
    marvin.write_net([memory_data("x flags", batch_size), LSTM])
    expected = reference(lstm_weights(), *sequence).reshape(-1, UNITS, 1)
    assert_close(marvin.extract(["h"])["h"], expected, TOLERANCE[marvin.precision])


@on_each_device
def test_a_static_input_joins_every_step(marvin, sequence):
    z, matrix = coarse(STREAMS, 2, 3), coarse(4 * UNITS, 6) / 4
    marvin.write("z.tensor", z)
    marvin.write_weights(lstm_weights() | {"W_xc_x_static.weight": matrix})
    static = layer("Tensor", "", "z", files=["z.tensor"])
    marvin.write_net([static, memory_data("x flags", 4), LSTM | {"in": ["x", "flags", "z"]}])
    expected = reference(lstm_weights(), *sequence, extra=z.reshape(STREAMS, 6) @ matrix.T)
    assert_close(marvin.extract(["h"])["h"], expected.reshape(-1, UNITS, 1), TOLERANCE["float"])


@on_each_device
@in_precisions("half", "float")
def test_neither_tests_nor_the_search_for_a_loss_scale_disturb_training(marvin, sequence):
    marvin.write("zero.tensor", np.zeros((4 * STREAMS, UNITS, 1), np.float32))
    target = layer("Tensor", "", "zero", files=["zero.tensor"])
    settings = PLAIN_DESCENT | {"test_iter": 1, "test_interval": 1, "display_iter": 1}
    marvin.write_net(
        [memory_data("x flags", 4), target, LSTM, squared_error("h zero")], **settings, base_lr=0, max_iter=3
    )
    marvin.train("init.marvin")
    expected = (reference(lstm_weights(), *sequence).reshape(3, -1) ** 2).mean(axis=1) / 2
    for phase in ("train", "test"):
        assert_close([float(row["loss"]) for row in marvin.log(phase)][:3], expected, TOLERANCE[marvin.precision])


@on_each_device
@in_precisions("half")
@pytest.mark.parametrize(("streams", "units"), [(2, 128), (301, 37), (601, 8), (3, 100), (2, 129)])
def test_a_whole_pass_agrees_with_single_steps(marvin, streams, units):
    flags = np.float32(coarse(5, streams, 1) > -1.5)
    recurrent = layer("LSTM", "x flags z", "h", num_output=units)
    layers = [variable("x", 5, streams, 6), variable("z", streams, 3, 1), recurrent]
    check_against_reference(marvin, Case(layers, {"flags": flags}))


def test_bare_names_are_read_in_order_and_written_only_for_a_lone_lstm(marvin, sequence):
    first, second = lstm_weights(), lstm_weights(seed=10)
    (marvin.folder / "init.marvin").write_bytes(files.encode([*first.items(), *second.items()]))
    other = LSTM | {"name": "g", "out": ["g"]}
    marvin.write_net([memory_data("x flags", STEPS), LSTM, other, squared_error("h g")], max_iter=0)
    saved = marvin.train("init.marvin")
    for prefix, weights in (("h", first), ("g", second)):
        assert all(np.array_equal(saved[f"{prefix}.{name}"], values) for name, values in weights.items())
    marvin.write_net([memory_data("x flags", STEPS), LSTM, squared_error("h h")], max_iter=0)
    assert list(marvin.train()) == list(first)


@pytest.mark.usefixtures("sequence")
@pytest.mark.parametrize(
    ("inputs", "naming"), [("x x", ["flags", "3 streams"]), ("x flags x", ["static", "3 streams"])]
)
def test_inputs_that_do_not_fit_are_named(marvin, inputs, naming):
    marvin.write_net([memory_data("x flags", 4), LSTM | {"in": inputs.split()}])
    marvin.refuses("test", "net.json", "init.marvin", naming=["LSTM", *naming])


LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN"


def write_generator(marvin, weights, **changes):
    marvin.write("letters.tensor", np.array(list(LETTERS), "S1"))
    marvin.write_weights(weights)
    keys = {"map2char": "letters.tensor", "length": 20, "seed": 2, "result": "fc", "temperature": 1, "random": True}
    source = layer("SequenceGeneration", "", "x flags", **(keys | changes))
    marvin.write_net([source, LSTM, inner_product("h", "fc", len(LETTERS), bias_term=False)])
    return "test", "net.json", "init.marvin", "--set", "test.display_iter=0"


@on_each_device
def test_generation_feeds_back_the_likeliest_symbol(marvin):
    weights = {name: 4 * values for name, values in lstm_weights(len(LETTERS)).items()}
    weights["fc.weight"] = np.random.default_rng(0).standard_normal((len(LETTERS), UNITS), np.float32)
    symbols = [2]
    while len(symbols) < 20:
        h = reference(weights, np.eye(len(LETTERS))[symbols][:, None], np.ones(len(symbols)))
        symbols.append(np.argmax(weights["fc.weight"] @ h[-1, 0]))
    assert len(set(symbols)) > 3
    result = marvin.run(*write_generator(marvin, weights))
    assert result.out.splitlines()[0] == "".join(LETTERS[symbol] for symbol in symbols)
    assert "warning" not in result.err


@on_each_device
def test_generation_takes_the_first_of_equal_scores(marvin):
    weights = lstm_weights(len(LETTERS)) | {"fc.weight": np.zeros((len(LETTERS), UNITS), np.float32)}
    assert marvin.run(*write_generator(marvin, weights, length=4)).out.startswith("caaa\n")


@pytest.mark.parametrize(
    ("changes", "naming"),
    [
        ({"seed": 40}, ["seed", "40 symbols"]),
        ({"result": "fx"}, ['"fx"']),
        ({"result": "h"}, ['"h"', "40 symbols"]),
        ({"map2char": "init.marvin"}, ["init.marvin", "characters"]),
    ],
)
def test_generation_names_mistakes(marvin, changes, naming):
    weights = lstm_weights(len(LETTERS)) | {"fc.weight": coarse(len(LETTERS), UNITS)}
    marvin.refuses(*write_generator(marvin, weights, **changes), naming=naming)
