"""Fits an imported net to a packed data set: data layers, a new head, a loss and a schedule."""

import math
from pathlib import Path

from .files import Error
from .nets import Layer, Net, Response
from .pack import DataSet

BATCH_SIZE = 32
EPOCHS = 10
LEAST_ITERATIONS = 20  # However few the items.


def data_layer(data: DataSet, split: str, response: str, label: str, model_item: tuple[int, ...]) -> Layer:
    items, *item = data.images(split).shape
    if len(item) != len(model_item) or item[0] != model_item[0] or any(map(int.__lt__, item, model_item)):
        raise Error(
            f"the items in {data.folder} are {item}, and the model takes {list(model_item)}. "
            "Pack them with another --size, or import with --shape"
        )
    trains = split == "train"
    return {
        "type": "MemoryData",
        "name": "dataTrain" if trains else "dataTest",
        "phase": "Training" if trains else "Testing",
        "out": [response, label],
        "file_data": [str(data.path(split, kind)) for kind in ("images", "labels")],
        "batch_size": min(BATCH_SIZE, items),
        **({"size_crop": model_item[1:]} if tuple(item) != model_item else {}),
        **({"mirror": True} if trains and data.path(split, "files").exists() else {}),  # Photos, not any array.
    }


def replace_head(net: Net, classes: int) -> tuple[str, Response]:
    """The last product learns anew, under a name that no weights match. Returns its input and the net's scores."""
    products = ("InnerProduct", "Convolution", "Deconvolution")
    place = max((i for i, layer in enumerate(net.layers) if layer["type"] in products), default=0)
    head, *tail = net.layers[place:]
    if tail and (tail[-1]["type"] == "Softmax" or tail[-1].get("mode") == "Sigmoid"):
        net.names -= {tail[-1]["name"], *tail.pop()["out"]}
        net.layers.pop()
    shape, old_classes = net.shapes[net.outputs[0]], head.get("num_output")
    adapts = all(
        layer["type"] in ("Activation", "Dropout", "Pooling", "Upsample") or layer.get("shape") == [0, -1]
        for layer in tail
    )
    if shape[1] != old_classes or head.get("group", 1) != 1 or not adapts:
        raise Error("--data needs a model that ends in a product with a channel for each class")
    del net.weights[head["name"]]
    head.pop("bias_term", None)
    head |= {"name": net.new_name("head"), "num_output": classes, "bias_lr_mult": 1, "bias_decay_mult": 0}
    head |= {"weight_filler": "Gaussian", "weight_filler_param": 0.001}
    if head["in"][0] not in net.inputs:
        net.rename_response(head["in"][0], "features")
    return head["in"][0], Response(net.layers[-1]["out"][0], (shape[0], classes, *shape[2:]))


def fine_tune(net: Net, data: DataSet, path: Path, trains_all: bool) -> None:
    if len(net.inputs) != 1 or len(net.outputs) != 1:
        raise Error("--data needs a model with one input and one output")
    features, scores = replace_head(net, len(data.classes()))
    if not trains_all:
        for layer in net.layers:
            layer |= {"train_me": False} if layer["name"] in net.weights else {}
    prob, label = net.add("Softmax", "prob", [scores], scores.shape), net.new_name("label")
    loss = {"type": "Loss", "name": net.new_name("loss"), "in": [prob.name, label]}
    net.layers.append(loss | {"mode": "MultinomialLogistic_StableSoftmax"})
    net.outputs = [features, prob.name]

    splits = ["train", "test"] if data.path("test", "labels").exists() else ["train"]
    net.layers[:1] = [data_layer(data, split, net.inputs[0], label, net.shapes[net.inputs[0]][1:]) for split in splits]
    batches = {split: math.ceil(len(data.images(split)) / BATCH_SIZE) for split in splits}
    interval = max(batches["train"], LEAST_ITERATIONS // EPOCHS)
    net.train = {
        "path": str(path),
        "solver": "AdamW",
        "base_lr": 0.0002 if trains_all else 0.005,
        "weight_decay": 0.01,
        "lr_policy": "LR_cosine",
        "max_iter": EPOCHS * interval,
        "display_iter": math.ceil(interval / 4),
        "test_interval": interval,
        "test_iter": batches.get("test", 0),
    }
