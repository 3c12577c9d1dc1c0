"""The original Marvin's faults (F1 to F53), each with a test that it would fail, and the oddities kept (K1 to K12).

A row has its test here, named after it, or is listed in ELSEWHERE.
"""

import ast
import os
import re
import subprocess
from pathlib import Path

import marvin_tools
import numpy as np
import pytest
from support import files
from support.commands import assert_mentions
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import (
    PLAIN_DESCENT,
    activation,
    dropout,
    inner_product,
    layer,
    loss,
    memory_data,
    pooling,
    softmax,
    squared_error,
    variable,
)
from support.probe import Case, Probe, check_against_reference, check_finite_differences, coarse, labels

ELSEWHERE = {
    "F17": [
        "test_solver.py::test_steps_below_the_storage_precision_add_up",
        "test_solver.py::test_loss_scaling_loses_no_gradient_and_skips_no_update",
    ],
    "F18": ["test_data.py::test_large_labels_stay_exact"],
    "F24": [
        "test_solver.py::test_learning_rate_is_logged_and_applied",
        "test_solver.py::test_cyclical_policy_is_refused",
    ],
    "F26": [
        "test_data.py::test_training_serves_every_full_batch_and_starts_again",
        "test_data.py::test_a_set_smaller_than_the_batch_is_repeated",
        "test_data.py::test_items_never_served_are_reported",
    ],
    "F27": ["test_commands.py::test_padding_is_never_scored"],
    "F28": ["test_data.py::test_testing_serves_each_item_once_in_file_order"],
    "F31": [
        "test_image_data.py::test_serves_planes_in_the_order_of_a_windows_list",
        "test_image_data.py::test_resizes_grey_images_bilinearly",
    ],
    "F32": [
        "test_commands.py::test_training_files_are_not_opened",
        "test_data.py::test_phases_may_differ_in_batch_size",
    ],
    "F35": ["test_files.py::test_a_parameter_without_a_record_stops_testing_but_not_training"],
    "F36": [
        "test_files.py::test_a_damaged_file_is_refused_by_name",
        "test_files.py::test_weights_of_any_floating_type_load",
        "test_files.py::test_data_of_every_numeric_type",
    ],
    "F37": [
        "test_files.py::test_a_missing_file_is_refused_by_name",
        "test_commands.py::test_folders_are_created",
        "test_commands.py::test_an_existing_output_is_replaced",
    ],
    "F39": ["test_resume.py::test_a_resumed_run_is_the_same_bit_for_bit"],
    "F42": ["test_commands.py::test_lines_and_log_report_the_weights_of_their_iteration"],
    "F43": ["test_commands.py::test_the_log_has_a_row_for_each_loss_that_ran"],
    "F44": ["test_layers.py::test_a_tie_is_not_a_correct_answer"],
    "F45": ["test_commands.py::test_zero_means_never"],
    "F49": [
        "test_net_file.py::test_spelling_does_not_change_the_result",
        "test_net_file.py::test_a_syntax_error_has_its_line_and_column",
        "test_net_file.py::test_an_unknown_key_gets_a_warning_with_the_nearest_key",
    ],
    "F50": ["test_layers.py::test_dropout"],
    "F51": [
        "test_net_file.py::test_a_mistake_is_refused_with_its_cause",
        "test_data.py::test_files_of_unequal_length_are_refused",
        "test_data.py::test_a_mean_of_the_wrong_size_is_refused",
    ],
    "F52": ["test_commands.py::test_bad_usage_gives_status_2", "test_commands.py::test_an_unknown_response_is_refused"],
    "K1": ["test_solver.py::test_sgd_settings"],
    "K2": ["test_files.py::test_weights_of_another_shape_and_equal_size_load_flat"],
    "K4": ["test_layers.py::test_pooling_ignores_padding_and_gives_zero_for_an_empty_window"],
    "K8": ["test_solver.py::test_update_rule"],
    "K10": ["test_data.py::test_mean_and_scale_apply_in_order_and_to_their_own_file"],
    "K12": ["test_commands.py::test_snapshot_i_holds_i_updates"],
}

FLOAT = TOLERANCE["float"]
SHAPE = (3, 4, 2, 3)
X = variable("x", *SHAPE)


def names_of_tests(path):
    return [node.name for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef)]


def test_every_row_has_a_test():
    here = re.findall(r"\btest_([fk])(\d\d)_", " ".join(names_of_tests(Path(__file__))))
    rows = {f"{letter.upper()}{int(number)}" for letter, number in here} | set(ELSEWHERE)
    assert rows == {f"F{i + 1}" for i in range(53)} | {f"K{i + 1}" for i in range(12)}
    for file, name in (test.split("::") for tests in ELSEWHERE.values() for test in tests):
        assert name in names_of_tests(Path(__file__).with_name(file))


def prepare(marvin, layers, weights=None, train=None, **data):
    """Serves each array of `data` as one batch, and sets up one step of descent at rate 1."""
    for name, array in data.items():
        marvin.write(f"{name}.tensor", np.asarray(array, np.float32))
    sources = [memory_data(name, len(array)) for name, array in data.items()]
    marvin.write_net(sources + layers, **(PLAIN_DESCENT | {"base_lr": 1, "max_iter": 1} | (train or {})))
    marvin.write_weights(weights or {"unused": np.ones(1, np.float32)})


def differentiate(marvin, x, layers, **data):
    """The first reported loss, and the gradient of the Variable "x"."""
    x = np.asarray(x, np.float32)
    prepare(marvin, [variable("x", *x.shape), *layers], {"x.weight": x}, **data)
    gradient = x - marvin.train("init.marvin")["x.weight"]
    return float(marvin.log("train")[0]["loss"]), gradient


def column(values):
    return np.float32(values).reshape(-1, 1, 1, 1)


def element_wise(inputs, outputs, mode="SUM", **attributes):
    return layer("ElementWise", inputs, outputs, mode=f"ElementWise_{mode}", **attributes)


def batch_normalization(inputs, outputs, **attributes):
    return layer("BatchNormalization", inputs, outputs, mode="Spatial", **attributes)


def lstm(inputs, outputs, **attributes):
    return layer("LSTM", inputs, outputs, num_output=3, **attributes)


def lstm_weights(inputs, seed=0):
    shapes = {"x_transform.weight": (12, inputs), "x_transform.bias": (12,), "transform.weight": (12, 3)}
    return {name: coarse(*shape, seed=seed + i) / 2 for i, (name, shape) in enumerate(shapes.items())}


def disk_data(outputs, batch_size, **attributes):
    defaults = {"file_data": ["x.tensor"], "file_label": "label.tensor", "phase": "TrainingTesting"}
    return layer("DiskData", "", outputs, batch_size=batch_size, **(defaults | attributes))


def check_train_iter_doubles_the_gradient(marvin, case):
    probe = Probe(marvin, case)
    once, twice = (probe.train_once(marvin, "--set", f"train.train_iter={count}")[1] for count in (1, 2))
    for name, gradient in once.items():
        assert_close(twice[name], 2 * gradient, FLOAT, name)


def patches(marvin, response, top_k, channel=0):
    marvin.run("activate", "net.json", "init.marvin", "x", response, f"[{channel}]", "top_", top_k, 100)
    return [values for _, values in files.read_records(marvin.folder / f"top_{response}_{channel}.tensor")]


# Gradients and layers


@on_each_device
def test_f01_the_plain_multinomial_gradient_lowers_the_loss(marvin):
    subject = loss("x label", "MultinomialLogistic", loss_weights=[1, 3])
    _, gradient = differentiate(marvin, [[[0.25], [0.75]], [[0.5], [0.5]]], [subject], label=column([0, 1]))
    assert_close(gradient.ravel(), [-2, 0, 0, -3], FLOAT)


@on_each_device
@pytest.mark.parametrize("rank", [2, 3])
def test_f02_roi_pooling_passes_gradient_to_every_channel_and_item(marvin, rank):
    x = 1 + np.random.default_rng(0).permutation(6 * 3**rank).reshape(2, 3, *[3] * rank)
    layers = [layer("ROIPooling", "x boxes", "y", shape=[1] * rank, spatial_scale=1), squared_error("y zero")]
    boxes = [[item, *[0, 2] * rank] for item in (0, 1, 1)]
    _, gradient = differentiate(marvin, x, layers, boxes=boxes, zero=np.zeros((3, 3, *[1] * rank)))
    winners = x * (x == x.max(tuple(range(2, 2 + rank)), keepdims=True))
    assert_close(gradient, np.stack([winners[0], 2 * winners[1]]) / 9, FLOAT)


@in_precisions("double")
def test_f03_softmax_backward_sums_over_channels_only(marvin):
    check_finite_differences(marvin, Case([X, softmax("x", "y", stable_gradient=False)]))


ONE_TO_ONE = {
    "Activation": {"mode": "TanH"},
    "LRN": {"alpha": 1},
    "Dropout": {},
    "BatchNormalization": {"mode": "Spatial"},
    "Softmax": {"stable_gradient": False},
}


@in_precisions("double")
@pytest.mark.parametrize("kind", ONE_TO_ONE)
def test_f04_a_later_reader_keeps_its_share_of_the_gradient(marvin, kind):
    check_finite_differences(marvin, Case([X, layer(kind, "x", "y", **ONE_TO_ONE[kind]), element_wise("x y", "z")]))


WITHOUT_GRADIENT = {
    "Dropout": [dropout("data", "y"), inner_product("y", "z", 2)],
    "ElementWise": [X, element_wise("x data", "y")],
    "BatchNormalization": [batch_normalization("data", "y")],
    "Contrastive": [X, loss("x data similar", "Contrastive")],
    "frozen BatchNormalization": [batch_normalization("data", "y", train_me=False), inner_product("y", "z", 2)],
    "frozen LSTM": [lstm("data flags", "y", train_me=False), inner_product("y", "z", 2)],
}


@on_each_device
@pytest.mark.parametrize("name", WITHOUT_GRADIENT)
def test_f05_inputs_without_a_gradient_are_left_alone(marvin, name):
    data = {"data": coarse(*SHAPE), "similar": column([1, 1, 1]), "flags": np.ones((3, 4, 1), np.float32)}
    probe = Probe(marvin, Case(WITHOUT_GRADIENT[name], data))
    found, expected = (probe.train_once(each)[1] for each in (marvin, probe.reference))
    assert_close(*(np.concatenate([g.ravel() for g in each.values()]) for each in (found, expected)), FLOAT)


@on_each_device
def test_f06_a_net_that_compares_labels_trains(marvin):
    layers = [element_wise("a b", "same", "EQL"), squared_error("x same")]
    _, gradient = differentiate(marvin, column([0, 0]), layers, a=column([3, 4]), b=column([3, 5]))
    assert_close(gradient.ravel(), [-0.5, 0], FLOAT)


IN_PLACE = [
    layer("Reshape", "a", "a", shape=[3, 2, 4, 3]),
    element_wise("a x", "a"),
    layer("LRN", "a", "a", alpha=1),
    batch_normalization("a", "a"),
    dropout("a"),
]


@on_each_device
@pytest.mark.parametrize("subject", IN_PLACE, ids=lambda subject: subject["type"])
def test_f07_in_place_gives_the_result_of_out_of_place(marvin, subject):
    def measure(out):
        layers = [X, activation("x", "a", "Sigmoid"), subject | {"out": [out]}, softmax(out, "y")]
        return Probe(marvin, Case(layers)).train_once(marvin)[1]["x.weight"]

    assert_close(measure("a"), measure("b"), FLOAT)


@on_each_device
def test_f08_class_weights_stay_with_their_position_in_a_huge_batch(marvin):
    label = labels(2, 1, 1, 1250, 1200)
    layers = [softmax("x", "p"), loss("p label", loss_weights=[2, 3], loss_weight=label.size)]
    _, gradient = differentiate(marvin, np.zeros((1, 2, 1250, 1200)), layers, label=label)
    assert_close(gradient[:, :1], np.where(label == 0, -1, 1.5), FLOAT)


@on_each_device
def test_f09_the_labels_own_weight_serves_loss_gradient_and_accuracy(marvin):
    x = np.log([[[3], [1]], [[1], [3]]])
    w = [[[0.5], [7]], [[5], [0.25]]]
    found, gradient = differentiate(marvin, x, [softmax("x", "p"), loss("p label w")], label=column([0, 1]), w=w)
    assert_close(found, -np.log(0.75) * 0.75 / 2, FLOAT)
    assert_close(gradient.ravel(), np.array([-2, 2, 1, -1]) / 32, FLOAT)
    assert_close(float(marvin.log("train")[0]["accuracy"]), 0.75 / 2, FLOAT)


@on_each_device
def test_f10_contrastive_uses_the_whole_item_and_a_fractional_label(marvin):
    x = np.ones((1, 1, 2, 2))  # At distance 2 from zero.
    layers = [loss("x zero similar", "Contrastive", margin=3)]
    found, gradient = differentiate(marvin, x, layers, zero=0 * x, similar=column([0.75]))
    assert_close(found, (0.75 * 4 + 0.25) / 2, FLOAT)
    assert_close(gradient, (0.75 - 0.25 / 2.0001) * x, FLOAT)


@in_precisions("double")
def test_f11_batch_normalization_handles_each_pair_and_accumulates(marvin):
    case = Case([X, variable("z", *SHAPE), batch_normalization("x z", "a b")])
    check_finite_differences(marvin, case)
    check_train_iter_doubles_the_gradient(marvin, case)


@on_each_device
@in_precisions("half")
def test_f12_batch_normalization_works_in_half_and_at_the_least_epsilon(marvin):
    check_against_reference(marvin, Case([X, batch_normalization("x", "y", epsilon=1e-5)]))


def run_lstm(marvin, x, flags, steps):
    marvin.write("x.tensor", x)
    marvin.write("flags.tensor", np.float32(flags)[:, :, None])
    prepare(marvin, [memory_data("x flags", steps), lstm("x flags", "y")], lstm_weights(2))
    return marvin.extract(["y"])["y"].reshape(len(x), -1, 3)


@on_each_device
@pytest.mark.parametrize("steps", [1, 3])
def test_f13_lstm_state_carries_over_batches(marvin, steps):
    x, flags = coarse(6, 2, 2), [[0, 0], [1, 1], [1, 1], [1, 0], [1, 1], [1, 1]]
    assert_close(run_lstm(marvin, x, flags, steps), run_lstm(marvin, x, flags, 6), FLOAT)


@on_each_device
def test_f14_each_lstm_stream_follows_its_own_flags(marvin):
    x, flags = coarse(4, 2, 2), np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    assert_close(run_lstm(marvin, x, flags, 4)[:, 1:], run_lstm(marvin, x[:, 1:], flags[:, 1:], 4), FLOAT)


@on_each_device
def test_f15_lstm_gradients_add_over_train_iter(marvin):
    flags = np.float32([[0] * 4, [1] * 4, [1] * 4])[:, :, None]
    check_train_iter_doubles_the_gradient(marvin, Case([X, lstm("x flags", "y")], {"flags": flags}))


def test_f15_lstm_honours_its_decay_multipliers(marvin):
    weights = lstm_weights(2)
    subject = lstm("x flags", "y", weight_decay_mult=3, bias_decay_mult=0)
    layers = [subject, squared_error("y y")]
    prepare(marvin, layers, weights, {"weight_decay": 0.125}, x=coarse(2, 1, 2), flags=np.ones((2, 1, 1)))
    for name, values in marvin.train("init.marvin").items():
        assert_close(values, weights[name] * (1 if name.endswith("bias") else 0.625), FLOAT, name)


def test_f16_two_lstms_read_bare_records_in_order_and_save_apart(marvin):
    first, second = lstm_weights(3), lstm_weights(3, seed=10)
    data = {"x": coarse(4, 2, 3), "flags": np.ones((4, 2, 1))}
    alone = []
    for weights in (first, second):
        prepare(marvin, [lstm("x flags", "y"), squared_error("y y")], weights, {"max_iter": 0}, **data)
        alone.append(marvin.extract(["y"])["y"])
        assert list(marvin.train("init.marvin")) == list(weights)

    prepare(marvin, [lstm("x flags", "a"), lstm("x flags", "b"), squared_error("a b")], train={"max_iter": 0}, **data)
    (marvin.folder / "init.marvin").write_bytes(files.encode([*first.items(), *second.items()]))
    marvin.train("init.marvin")
    for weights in ("init.marvin", "out.marvin"):
        assert_close(list(marvin.extract(["a", "b"], weights=weights).values()), alone, FLOAT, weights)


# Precision and missing features


@on_each_device
@in_precisions("half", "bfloat16")
def test_f18_starts_and_boxes_stay_exact(marvin):
    x = np.zeros((1, 1, 1, 4100))
    x[..., 4099] = 1
    layers = [
        layer("ROI", "x starts", "cut", shape=[1, 1, 1]),
        layer("ROIPooling", "x boxes", "pooled", shape=[1, 1], spatial_scale=1),
    ]
    prepare(marvin, layers, x=x, starts=[[0, 0, 4099]], boxes=[[0, 0, 0, 4099, 4099]])
    assert [values.item() for values in marvin.extract(["cut", "pooled"]).values()] == [1, 1]


@on_each_device
@in_precisions("half")
@pytest.mark.parametrize(
    ("shape", "value"),
    [((1, 8, 2, 2), 1024), ((1, 8, 2, 2), 2**-14), ((1, 64, 640, 512), 1)],
    ids=["overflow", "underflow", "over 2^24 terms"],
)
def test_f19_losses_are_summed_wide(marvin, shape, value):
    prepare(
        marvin,
        [activation("x", "y"), squared_error("y zero")],
        x=np.full(shape, value, np.float32),
        zero=np.zeros(shape, np.float32),
    )
    out = marvin.run("test", "net.json", "init.marvin").out
    assert_close(float(re.search(r"Mean over .* loss = (\S+)", out)[1]), value**2 / 2, FLOAT)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "device"), [("half", "0")])
def test_f20_a_response_may_exceed_2_to_the_31_elements(marvin):
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    if int(subprocess.check_output(query)) < 24 << 10:
        pytest.skip("needs 24 GiB of free GPU memory")
    # "both" is 9 x 64 x 2048 x 2048, and its last item lies wholly beyond element 2^31.
    x, scale = coarse(9, 32, 128, 128), 16
    layers = [
        layer("Upsample", "x", "large", mode="nearest", scale=scale),
        layer("Concat", "large large", "both"),
        activation("both"),
        pooling("both", "y", scale, "average_include"),
        squared_error("y zero", loss_weight=x.size),
    ]
    expected = np.maximum(x, 0)
    _, gradient = differentiate(marvin, x, layers, zero=np.zeros((9, 64, 128, 128), np.float32))
    assert_close(gradient, expected, TOLERANCE["half"])
    assert np.array_equal(marvin.extract(["y"])["y"], np.concatenate([expected, expected], 1))


@on_each_device
def test_f21_integers_above_2_to_the_24_are_exact(marvin):
    first = 2**24
    train = {"lr_policy": "LR_multistep", "lr_gamma": 0.5, "stepvalue": [first + 1], "max_iter": first + 3}
    prepare(marvin, [X, squared_error("x x")], {"x.weight": coarse(*SHAPE)}, train | {"display_iter": 1})
    marvin.train("init.marvin", first)
    rates = {int(row["iteration"]) - first: float(row["learning_rate"]) for row in marvin.log("train")}
    assert rates == {0: 1, 1: 0.5, 2: 0.5}


def test_f22_reshape_infers_one_size_and_checks_the_count(marvin):
    x = coarse(*SHAPE)
    prepare(marvin, [layer("Reshape", "x", "y", shape=[0, -1, 2])], x=x)
    assert np.array_equal(marvin.extract(["y"])["y"], x.reshape(3, 12, 2))
    marvin.refuses("extract", "net.json", "init.marvin", "y", "y.tensor", "--set", "y.shape=[3,5,5]", naming=["shape"])


@on_each_device
@pytest.mark.parametrize(("mode", "function"), [("MUL", np.multiply), ("MIN", np.minimum), ("MAX", np.maximum)])
def test_f23_every_element_wise_mode_computes(marvin, mode, function):
    a, b = coarse(2, *SHAPE)
    prepare(marvin, [element_wise("a b", "y", mode)], a=a, b=b)
    assert np.array_equal(marvin.extract(["y"])["y"], function(a, b))


@on_each_device
@pytest.mark.parametrize(
    ("mode", "target", "expected", "slopes"),
    [
        ("HingeL1", [0], 2, [-1, 1]),
        ("HingeL2", [0], 2, [-2, 2]),
        ("SigmoidCrossEntropy", [1, 0], np.log(2), [-0.25, 0.25]),
    ],
)
def test_f23_the_declared_losses_compute(marvin, mode, target, expected, slopes):
    found, gradient = differentiate(marvin, np.zeros((1, 2, 1)), [loss("x t", mode)], t=np.reshape(target, (1, -1, 1)))
    assert_close([found, *gradient.ravel()], [expected, *slopes], FLOAT)


@pytest.mark.parametrize(
    "subject",
    [loss("x x", "Infogain"), layer("LRN", "x", "y", mode="DivisiveNormalization")],
    ids=lambda subject: subject["mode"],
)
def test_f23_modes_that_compute_nothing_are_refused(marvin, subject):
    prepare(marvin, [X, subject, squared_error("x x")])
    marvin.refuses("train", "net.json", naming=[subject["mode"]])


@on_each_device
@pytest.mark.parametrize(("kind", "expected"), [("Convolution", [31, 42]), ("Deconvolution", [1, 2, 13, 24, 30, 40])])
def test_f25_upscale_is_dilation(marvin, kind, expected):
    subject = layer(kind, "x", "y", num_output=1, window=[1, 2], upscale=[1, 2], bias_term=False)
    prepare(marvin, [subject], {"y.weight": np.float32([[[[1, 10]]]])}, x=[[[[1, 2, 3, 4]]]])
    assert_close(marvin.extract(["y"])["y"].ravel(), expected, FLOAT)


# Data


@on_each_device
def test_f27_disk_data_scores_each_item_once(marvin, classifier):
    source = disk_data("data label", 4, file_data=["test.tensor"], file_label="test_y.tensor", size_crop=[4, 4])
    marvin.write_net([source, *classifier.layers[2:]])
    assert_close(marvin.run("test", "net.json", "init.marvin").mean_scores(), [7, *classifier.scores("test")], FLOAT)


@on_each_device
def test_f29_disk_data_tests_on_centre_crops_in_order_and_unflipped(marvin):
    x = coarse(11, 2, 7, 8)
    marvin.write("x.tensor", x)
    marvin.write("label.tensor", column(range(11)))
    prepare(marvin, [disk_data("x label", 4, size_crop=[3, 4], mirror=True, random=True)])
    assert np.array_equal(marvin.extract(["x"])["x"], x[:, :, 2:5, 2:6])


def test_f30_disk_data_reads_each_header_and_needs_no_labels(marvin):
    a, b = coarse(2, 5, 1, 3, 3)
    (marvin.folder / "a.tensor").write_bytes(files.encode([("", a)]))
    (marvin.folder / "b.tensor").write_bytes(files.encode([("a longer name", b)]))
    keys = {"file_data": ["a.tensor", "b.tensor"], "batch_size": 2, "size_crop": [3, 3], "phase": "Testing"}
    prepare(marvin, [layer("DiskData", "", "a b", **keys)])
    assert np.array_equal(list(marvin.extract(["a", "b"]).values()), [a, b])


def test_f32_a_testing_only_layer_is_not_decayed(marvin):
    weights = {"x.weight": coarse(*SHAPE), "y.weight": coarse(2, 24), "y.bias": np.float32([1, 2])}
    layers = [
        X,
        squared_error("x x"),
        inner_product("x", "y", 2, phase="Testing"),
        squared_error("y y", phase="Testing"),
    ]
    prepare(marvin, layers, weights, {"weight_decay": 0.5, "test_iter": 1}, zero=np.zeros(SHAPE))
    trained = marvin.train("init.marvin")
    assert_close(trained["x.weight"], weights["x.weight"] / 2, FLOAT)
    assert np.array_equal(trained["y.weight"], weights["y.weight"])


@on_each_device
@pytest.mark.parametrize("kind", ["Constant", "Tensor"])
def test_f33_fixed_values_are_supplied_on_every_pass_and_by_phase(marvin, kind):
    def source(phase, value):
        marvin.write(f"{phase}.tensor", np.full((1, 1, 1), value, np.float32))
        keys = {"data": [value]} if kind == "Constant" else {"files": [f"{phase}.tensor"]}
        return layer(kind, "", "t", name=phase, phase=phase, **keys)

    layers = [source("Training", 1), source("Testing", 2), activation("t", mode="TanH")]
    train = {"base_lr": 0, "max_iter": 3, "display_iter": 1, "test_iter": 1, "test_interval": 1}
    prepare(marvin, [*layers, variable("x", 1, 1, 1), squared_error("x t")], {"x.weight": np.zeros((1, 1, 1))}, train)
    marvin.train("init.marvin")
    for phase, value in (("train", 1), ("test", 2)):
        assert_close([float(row["loss"]) for row in marvin.log(phase)][:3], [np.tanh(value) ** 2 / 2] * 3, FLOAT)


@pytest.mark.parametrize(
    "first",
    [
        layer("Constant", "", "fixed", data=[1]),
        layer("Tensor", "", "fixed", files=["train.tensor"]),
        layer("PlaceHolderData", "", "fixed", dim=[1, 1, 1]),
    ],
    ids=lambda first: first["type"],
)
def test_f34_a_data_set_drives_the_test_or_else_it_runs_once(marvin, classifier, first):
    marvin.write_net([first, *classifier.layers, squared_error("fixed fixed")])
    assert marvin.run("test", "net.json", "init.marvin").mean_scores()[0] == 7
    marvin.write_net([first, squared_error("fixed fixed")])
    assert "Average over 1 iterations" in marvin.run("test", "net.json", "init.marvin").out


# Files, loop and input


def test_f37_activate_takes_a_slash_in_a_response_name(marvin):
    prepare(marvin, [activation("x", "block/relu")], x=column([1, 3, 2]))
    before = marvin.listing()
    marvin.run("activate", "net.json", "init.marvin", "x", "block/relu", "[0]", "top_", 1, 100)
    [written] = marvin.listing() - before
    assert marvin.read(written).item() == 3


def test_f38_weights_replace_the_old_file_without_writing_into_it(marvin, classifier):
    (marvin.folder / "out.marvin").write_bytes(b"old weights")
    os.link(marvin.folder / "out.marvin", marvin.folder / "same file")
    assert list(marvin.train()) == list(classifier.weights)
    assert (marvin.folder / "same file").read_bytes() == b"old weights"


@on_each_device
def test_f39_adam_resumed_from_weights_alone_corrects_its_fresh_moments(marvin):
    x = np.ones(SHAPE, np.float32)
    train = {"solver": "Adam", "momentum": 0.9, "base_lr": 0.125, "max_iter": 5001}
    prepare(marvin, [X, squared_error("x zero")], {"x.weight": x}, train, zero=0 * x)
    # A corrected first step has the size of the rate. An uncorrected one is three times that.
    assert_close(marvin.train("init.marvin", 5000)["x.weight"], x - 0.125, 1e-3, origin=x)


@pytest.mark.parametrize("shape", [[8, 3, 1], [2, 12, 1]], ids=["more rows", "fewer rows"])
def test_f40_a_feature_header_has_the_true_row_count(marvin, shape):
    x = coarse(12, 6, 1)
    marvin.write("x.tensor", x)
    prepare(marvin, [memory_data("x", 4), layer("Reshape", "x", "y", shape=shape)])
    assert np.array_equal(marvin.extract(["y"])["y"], x.reshape(-1, *shape[1:]))


@pytest.mark.parametrize("kind", files.TYPES, ids=str)
def test_f41_every_element_type_is_read_at_its_own_size(marvin, kind):
    values = np.array([1, 0, 0, 1, 1, 0], np.uint8).reshape(3, 2, 1)
    stored = values.view(kind) if kind.kind == "S" else values.astype(kind)
    marvin.write("x.tensor", stored)
    prepare(marvin, [memory_data("x", 2)])
    assert np.array_equal(marvin.extract(["x"])["x"], values)

    found = marvin_tools.read(marvin.folder / "x.tensor")
    assert (found.dtype, found.tolist()) == (kind, stored.tolist())
    marvin_tools.write(marvin.folder / "again.tensor", found)
    assert (marvin.folder / "again.tensor").read_bytes() == (marvin.folder / "x.tensor").read_bytes()


@on_each_device
def test_f43_the_display_covers_every_batch_of_train_iter(marvin, classifier):
    marvin.train("init.marvin", "--set", "train.train_iter=2")
    row = marvin.log("train")[0]
    assert_close([float(row["loss"]), float(row["accuracy"])], classifier.scores("train", items=slice(8)), FLOAT)


@on_each_device
def test_f44_a_diverged_net_is_reported_and_never_correct(marvin, classifier):
    marvin.write_weights({name: np.sign(values) * 3e38 for name, values in classifier.weights.items()})
    result = marvin.attempt("test", "net.json", "init.marvin")
    assert re.search(r"nan|not finite", result.out + result.err, re.IGNORECASE)
    assert all(float(accuracy) == 0 for accuracy in re.findall(r"eval = (\S+)", result.out))


def test_f44_the_loss_keeps_the_sign_of_its_terms(marvin):
    found, _ = differentiate(marvin, column([4, 0.5]), [loss("x label", "MultinomialLogistic")], label=column([0, 0]))
    assert_close(found, -np.log(2) / 2, FLOAT)


@on_each_device
def test_f46_a_net_for_several_gpus_scores_each_test_item_once(marvin, classifier):
    marvin.train("init.marvin", "--set", "train.GPU=[0,1]")
    row = marvin.log("test")[0]
    assert_close([float(row["loss"]), float(row["accuracy"])], classifier.scores("test"), FLOAT)


@on_each_device
@pytest.mark.parametrize("phases", [["Training", "Testing"], ["Testing"]], ids=" and ".join)
def test_f47_activate_scans_its_data_once_with_dropout_off(marvin, phases):
    items = {"Training": column(range(1, 12)), "Testing": column(range(21, 26))}
    sizes = {"Training": 4, "Testing": 2}
    for phase in phases:
        marvin.write(f"{phase}.tensor", items[phase])
    sources = [
        memory_data("x", sizes[phase], name=phase, phase=phase, file_data=[f"{phase}.tensor"], random=True)
        for phase in phases
    ]
    prepare(marvin, [*sources, dropout("x", "y")])
    assert np.array_equal(patches(marvin, "y", 20), items[phases[0]][::-1])


PADDED = pooling("x", "wide", 3, stride=1, padding=1)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        pytest.param(
            [PADDED, inner_product("wide", "y", 1)],
            np.pad(np.ones((1, 3, 3)), [(0, 0), (1, 1), (1, 1)]),
            id="InnerProduct",
        ),
        pytest.param([PADDED, element_wise("x wide", "y")], np.ones((1, 3, 3)), id="ElementWise"),
    ],
)
def test_f48_a_patch_is_the_true_extent_of_its_input(marvin, layers, expected):
    x = np.ones((1, 1, 3, 3))
    x[..., 1, 1] = 2
    prepare(marvin, layers, {"y.weight": np.ones((1, 9)), "y.bias": np.zeros(1)}, x=x)
    [patch] = patches(marvin, "y", 1)
    centre = len(expected[0]) // 2
    assert np.array_equal(patch > 0, expected)
    assert patch[0, centre, centre] == 2


def test_f48_a_response_whose_extent_is_lost_is_refused(marvin):
    prepare(marvin, [layer("Reshape", "x", "folded", shape=[0, 1, 6, 4])], x=coarse(*SHAPE))
    marvin.refuses("activate", "net.json", "init.marvin", "x", "folded", "[0]", "top_", 1, 1, naming=["folded"])


OUT_OF_BOUNDS = {
    "label above the classes": (loss("x bad"), np.full((3, 1, 2, 3), 4)),
    "negative label": (loss("x bad"), np.full((3, 1, 2, 3), -1)),
    "ROI beyond the input": (layer("ROI", "x bad", "y", shape=[0, 2, 2]), [[0, 0, 2]] * 3),
    "ROI before the input": (layer("ROI", "x bad", "y", shape=[0, 2, 2]), [[0, -1, 0]] * 3),
    "box of no item": (layer("ROIPooling", "x bad", "y", shape=[1, 1], spatial_scale=1), [[3, 0, 1, 0, 1]]),
    "Concat of unequal sizes": (layer("Concat", "x bad", "y"), np.ones((3, 4, 2, 4))),
    "ElementWise of unequal sizes": (element_wise("x bad", "y"), np.ones((3, 4, 2, 4))),
    "too few coefficients": (element_wise("x bad x", "y", coeff=[1, 2]), np.ones(SHAPE)),
    "too few class weights": (loss("x bad", loss_weights=[1, 2]), np.zeros((3, 1, 2, 3))),
    "crop beyond the item": (
        disk_data("y label", 1, file_data=["bad.tensor"], file_label="bad.tensor", size_crop=[3, 3]),
        np.ones(SHAPE),
    ),
}


@on_each_device
@pytest.mark.parametrize("mistake", OUT_OF_BOUNDS)
def test_f51_what_would_read_out_of_bounds_names_its_layer(marvin, mistake):
    subject, bad = OUT_OF_BOUNDS[mistake]
    end = subject.get("out", ["x"])[0]
    prepare(marvin, [X, subject | {"name": "culprit"}, squared_error(f"{end} {end}"), squared_error("x x")], bad=bad)
    result = marvin.attempt("train", "net.json")
    assert result.status == 1
    assert_mentions(result.err.partition("error: ")[2], "culprit")
    assert "out.marvin" not in marvin.listing()


@on_each_device
def test_f53_layers_without_their_optional_parameters_end_cleanly(marvin):
    layers = [lstm("x flags", "h"), inner_product("h", "y", 2, bias_term=False), squared_error("y y")]
    prepare(marvin, layers, x=coarse(2, 1, 2), flags=np.ones((2, 1, 1)))
    assert list(marvin.train()) == [*lstm_weights(2), "y.weight"]


# Oddities that old weights and tuned settings depend on


@on_each_device
def test_k03_weights_without_statistics_test_on_the_batch_and_say_so(marvin):
    x = coarse(*SHAPE)
    prepare(
        marvin,
        [batch_normalization("x", "y")],
        {"y.weight": np.ones((1, 4, 1, 1)), "y.bias": np.zeros((1, 4, 1, 1))},
        x=x,
    )
    assert_mentions(marvin.run("extract", "net.json", "init.marvin", "y", "y.tensor").err, "statistics")
    mean, variance = (measure(x, (0, 2, 3), keepdims=True) for measure in (np.mean, np.var))
    assert_close(marvin.read("y.tensor"), (x - mean) / np.sqrt(variance + 1e-5), FLOAT)


def test_k03_statistics_that_were_never_measured_are_not_saved(marvin):
    prepare(marvin, [X, batch_normalization("x", "y"), squared_error("y x")], train={"max_iter": 0})
    assert list(marvin.train()) == ["x.weight", "y.weight", "y.bias"]


@on_each_device
@pytest.mark.parametrize(
    ("mode", "terms", "slopes"),
    [("EuclideanSSE", [0, 0.25, 4], [0, 0.5, 4]), ("SmoothL1", [0, 0.25, 1.75], [0, 0.5, 1])],
)
def test_k05_a_weight_enters_the_gradient_once(marvin, mode, terms, slopes):
    x = column([5, 1, 2])
    found, gradient = differentiate(marvin, x, [loss("x zero w", mode)], zero=0 * x, w=column([0, 0.5, 2]))
    assert_close([found, *gradient.ravel()], np.divide([sum(terms), *slopes], 3), FLOAT)


def test_k06_masked_losses_divide_by_the_full_count_and_targets_get_no_gradient(marvin):
    weights = {"x.weight": column([3, 3]), "t.weight": column([1, 1])}
    layers = [variable("x", 2, 1, 1, 1), variable("t", 2, 1, 1, 1), squared_error("x t mask")]
    prepare(marvin, layers, weights, mask=column([1, 0]))
    trained = marvin.train("init.marvin")
    assert float(marvin.log("train")[0]["loss"]) == 1
    assert {name: values.ravel().tolist() for name, values in trained.items()} == {
        "x.weight": [2, 3],
        "t.weight": [1, 1],
    }


def test_k07_xavier_on_deconvolution_counts_outputs_and_a_zero_gaussian_is_noticed(marvin):
    layers = [
        X,
        layer("Deconvolution", "x", "up", num_output=75, window=2),
        inner_product("up", "dead", 2, weight_filler="Gaussian"),
        squared_error("dead dead"),
    ]
    prepare(marvin, layers, train={"max_iter": 0})
    assert_mentions(marvin.run("train", "net.json", "--seed", 1).err, "dead", "Gaussian")
    weights = marvin.read_weights("out.marvin")
    assert_close(abs(weights["up.weight"]).max(), (3 / 300) ** 0.5, 0.01)
    assert not weights["dead.weight"].any()


def test_k08_biases_and_batch_normalization_are_decayed(marvin):
    shapes = {"y.weight": (2, 24), "y.bias": (2,), "z.weight": (1, 2, 1, 1), "z.bias": (1, 2, 1, 1)}
    layers = [inner_product("x", "y", 2), batch_normalization("y", "z"), squared_error("z z")]
    prepare(
        marvin,
        layers,
        {name: np.ones(shape) for name, shape in shapes.items()},
        {"weight_decay": 0.25},
        x=coarse(*SHAPE),
    )
    trained = marvin.train("init.marvin")
    # An InnerProduct's bias moves at twice the rate.
    assert_close([trained[name].mean() for name in shapes], [0.75, 0.5, 0.75, 0.75], FLOAT)


@in_precisions("double")
@pytest.mark.parametrize("mode", ["MultinomialLogistic_StableSoftmax", "MultinomialLogistic"])
@pytest.mark.parametrize("stable", [True, False])
def test_k09_every_pairing_of_softmax_and_loss_has_the_true_gradient(marvin, stable, mode):
    layers = [X, softmax("x", "p", stable_gradient=stable), loss("p label", mode), activation("p", "y", "TanH")]
    check_finite_differences(marvin, Case(layers, {"label": labels(4, 3, 1, 2, 3)}))


@on_each_device
def test_k11_disk_data_flips_the_middle_axis_and_not_the_mean(marvin):
    item, mean = coarse(2, 1, 2, 3, 4)
    marvin.write("x.tensor", np.stack([item] * 32))
    marvin.write("label.tensor", column([0] * 32))
    marvin.write("mean.tensor", mean)
    source = disk_data("served label", 32, size_crop=[2, 3, 4], mirror=True, file_mean=["mean.tensor"])
    zeros = np.zeros((32, *item.shape))
    _, gradient = differentiate(marvin, zeros, [source, squared_error("x served", loss_weight=zeros.size)])
    served = {tuple(each.ravel()) for each in -gradient}
    assert served == {tuple((each - mean).ravel()) for each in (item, item[:, :, ::-1])}


@in_precisions("double")
def test_k11_contrastive_adds_to_the_distance(marvin):
    layers = [loss("x zero zero", "Contrastive")]
    _, gradient = differentiate(marvin, column([2**-13]), layers, zero=column([0]))
    assert_close(gradient.item(), -(1 - 2**-13) * 2**-13 / (2**-13 + 1e-4), TOLERANCE["double"])


def test_a_testing_only_layer_is_saved_with_tests_off(marvin):
    weights = {"x.weight": coarse(*SHAPE), "y.weight": coarse(2, 24), "y.bias": np.float32([1, 2])}
    layers = [X, squared_error("x x"), inner_product("x", "y", 2, phase="Testing")]
    prepare(marvin, layers, weights, {"test_iter": 0}, zero=np.zeros(SHAPE))
    assert np.array_equal(marvin.train("init.marvin")["y.weight"], weights["y.weight"])
