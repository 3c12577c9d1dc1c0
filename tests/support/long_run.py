"""A small net with every kind of state, for tests that stop, kill and resume runs, or share them among ranks."""

import numpy as np

from support.nets import activation, convolution, dropout, inner_product, layer, loss, memory_data, softmax


def write_net(marvin, remembers=True):
    """Has every kind of state. An epoch is 7 batches, and the LSTM never forgets."""
    random = np.random.default_rng(1)
    marvin.write("data.tensor", random.normal(size=(29, 2, 5, 5)).astype(np.float32))
    marvin.write("label.tensor", random.integers(0, 3, (29, 1, 1)).astype(np.float32))
    marvin.write("flags.tensor", np.ones((29, 3, 1), np.float32))
    memory = [layer("LSTM", "norm flags", "lstm", num_output=3), layer("Reshape", "lstm", "rows", shape=[4, 9, 1])]
    layers = [
        memory_data("data label", 4, random=True, size_crop=[4, 4], mirror=True),
        memory_data("flags", 4),
        convolution("data", "conv", 3, [3, 3]),
        layer("BatchNormalization", "conv", "norm", mode="Spatial"),
        activation("norm"),
        dropout("norm"),
        *(memory if remembers else []),
        inner_product("rows" if remembers else "norm", "fc", 3),
        softmax("fc", "prob"),
        loss("prob label"),
    ]
    schedule = {"base_lr": 0.01, "lr_policy": "LR_inv", "train_iter": 2, "solver": "Adam"}
    marvin.write_net(layers, **schedule, snapshot_iter=50, display_iter=10, test_iter=3, test_interval=20)


def command(until, *words, **settings):
    overrides = [f"--set=train.{key}={value}" for key, value in ({"max_iter": until} | settings).items()]
    return ["train", "net.json", *words, *overrides, "--deterministic"]


def train(marvin, until, *words, **settings):
    return marvin.run(*command(until, *words, **settings)).err


def outcome(marvin):
    return {name: (marvin.folder / name).read_bytes() for name in ("out.marvin", "out_log.csv")}


def uninterrupted(marvin, until, **settings):
    train(marvin, until, "--seed", 7, **settings)
    expected = outcome(marvin)
    for path in marvin.folder.glob("out*"):
        path.unlink()
    return expected
