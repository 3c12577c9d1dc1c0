#!/usr/bin/env python3
"""Writes the net files that are too repetitive to keep by hand."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

MODELS = Path(__file__).resolve().parent
PIXEL_DEVIATION = 64  # Roughly, for photographs in 0..255.
Keys = dict[str, Any]


class Net:
    """Each method appends layers and returns the name of the response that they write."""

    def __init__(self, folder: str, batch: int, train: Keys, augment: Keys | None = None, **data: Any) -> None:
        self.train = train
        self.layers: list[Keys] = []
        for name, phase, split in ("dataTrain", "Training", "train"), ("dataTest", "Testing", "test"):
            files = [f"data/{folder}/{split}-{kind}.tensor" for kind in ("images", "labels")]
            head = {"type": "MemoryData", "name": name, "phase": phase, "out": ["data", "label"]}
            self.layers.append(head | {"file_data": files, "batch_size": batch} | data)
        self.layers[0] |= augment or {}

    def add(self, kind: str, name: str, *inputs: str, out: str = "", **keys: Any) -> str:
        self.layers.append({"type": kind, "name": name, "in": inputs, "out": [out or name], **keys})
        return out or name

    def relu(self, name: str, x: str, mode: str = "ReLU") -> str:
        return self.add("Activation", name, x, out=x, mode=mode)

    def dropout(self, name: str, x: str, rate: float = 0.5) -> str:
        return self.add("Dropout", name, x, out=x, dropout_rate=rate)

    def pool(self, name: str, x: str, window: int, stride: int, mode: str = "max", **keys: Any) -> str:
        return self.add("Pooling", name, x, mode=mode, window=window, stride=stride, **keys)

    def average(self, name: str, x: str) -> str:
        keys: Keys = {"mode": "average_include", "global": True}
        return self.add("Pooling", name, x, **keys)

    def sum(self, name: str, a: str, b: str) -> str:
        return self.add("ElementWise", name, a, b, mode="ElementWise_SUM")

    def conv(self, name: str, x: str, width: int, window: int, **keys: Any) -> str:
        usual: Keys = {"num_output": width, "window": window, "padding": window // 2, "weight_filler": "Kaiming"}
        return self.add("Convolution", name, x, **usual | keys)

    def conv_bn(self, name: str, norm: str, x: str, width: int, window: int, **keys: Any) -> str:
        x = self.conv(name, x, width, window, bias_term=False, **keys)
        return self.add("BatchNormalization", norm, x, out=x, mode="Spatial", bias_filler_param=0)

    def block(self, name: str, x: str, width: int, window: int = 3, mode: str = "ReLU", **keys: Any) -> str:
        return self.relu(f"{name}_relu", self.conv_bn(name, f"{name}_bn", x, width, window, **keys), mode)

    def hidden(self, name: str, relu: str, x: str, width: int) -> str:
        return self.relu(relu, self.add("InnerProduct", name, x, num_output=width, weight_filler="Kaiming"))

    def loss(self, x: str, prefix: str = "", **keys: Any) -> "Net":
        inputs = [self.add("Softmax", f"{prefix}prob", x), "label"]
        mode = "MultinomialLogistic_StableSoftmax"
        self.layers.append({"type": "Loss", "name": f"{prefix}loss", "in": inputs, "mode": mode, **keys})
        return self

    def classify(self, name: str, x: str, classes: int, prefix: str = "", **keys: Any) -> "Net":
        return self.loss(self.add("InnerProduct", name, x, num_output=classes), prefix, **keys)

    def text(self, name: str) -> str:
        train = json.dumps({"path": f"runs/{name}"} | self.train, indent=2).replace("\n", "\n  ")
        layers = ",\n".join(f"    {json.dumps(layer)}" for layer in self.layers)
        return f'{{\n  "train": {train},\n  "test": {{}},\n  "layers": [\n{layers}\n  ]\n}}\n'


def schedule(rate: float, iterations: int, tests: int, **keys: Any) -> Keys:
    """A warm-up and a cosine, with a test of `tests` batches after each tenth."""
    rates = {"solver": "SGD", "base_lr": rate, "lr_policy": "LR_cosine", "warmup_iter": iterations // 20}
    return rates | {"max_iter": iterations, "test_iter": tests, "test_interval": iterations // 10} | keys


def imagenet(batch: int, rate: float, crop: int = 224, decay: float = 0.0005, **data: Any) -> Net:
    train = schedule(rate, 90 * 1_280_000 // batch, 100, weight_decay=decay, snapshot_iter=50_000)
    return Net(
        "imagenet", batch, train, {"mirror": True}, size_crop=crop, file_mean="data/imagenet/mean.tensor", **data
    )


def on_raw_pixels(window: int) -> Keys:
    """Published weights take unscaled pixels. With these keys a first layer learns as if they were scaled."""
    deviation = round(math.sqrt(2 / (3 * window**2)) / PIXEL_DEVIATION, 5)
    filler = {"weight_filler": "Gaussian", "weight_filler_param": deviation}
    return filler | {"weight_lr_mult": PIXEL_DEVIATION**-2, "weight_decay_mult": PIXEL_DEVIATION**2}


def three_inner_products(net: Net, x: str) -> Net:
    for i in 6, 7:
        x = net.dropout(f"drop{i}", net.hidden(f"fc{i}", f"relu{i}", x, 4096))
    return net.classify("fc8", x, 1000)


def alexnet() -> Net:
    net = imagenet(256, 0.01, crop=227)
    x = net.relu("relu1", net.conv("conv1", "data", 96, 11, stride=4, padding=0, **on_raw_pixels(11)))
    x = net.pool("pool1", net.add("LRN", "norm1", x), 3, 2)
    x = net.relu("relu2", net.conv("conv2", x, 256, 5, group=2))
    x = net.pool("pool2", net.add("LRN", "norm2", x), 3, 2)
    for i, width, group in (3, 384, 1), (4, 384, 2), (5, 256, 2):
        x = net.relu(f"relu{i}", net.conv(f"conv{i}", x, width, 3, group=group))
    return three_inner_products(net, net.pool("pool5", x, 3, 2))


def vgg_features(net: Net, depth: int, first_padding: int = 1, padding: int = 1) -> str:
    x = "data"
    for stage, (width, count) in enumerate([(64, 2), (128, 2), (256, depth), (512, depth), (512, depth)], 1):
        for i in range(1, count + 1):
            keys = {"padding": first_padding} | on_raw_pixels(3) if x == "data" else {"padding": padding}
            x = net.relu(f"relu{stage}_{i}", net.conv(f"conv{stage}_{i}", x, width, 3, **keys))
        x = net.pool(f"pool{stage}", x, 2, 2)
    return x


def vgg(depth: int) -> Net:
    net = imagenet(128, 0.005)
    return three_inner_products(net, vgg_features(net, depth))


def googlenet() -> Net:
    net = imagenet(128, 0.01, decay=0.0002)

    def conv(scope: str, name: str, x: str, width: int, window: int) -> str:
        return net.relu(f"{scope}/relu_{name}", net.conv(f"{scope}/{name}", x, width, window))

    def reduced(scope: str, x: str, narrow: int, width: int, window: int) -> str:
        name = f"{window}x{window}"
        return conv(scope, name, conv(scope, f"{name}_reduce", x, narrow, 1), width, window)

    def inception(name: str, x: str, *widths: int) -> str:
        scope = f"inception_{name}"
        branches = [
            conv(scope, "1x1", x, widths[0], 1),
            reduced(scope, x, widths[1], widths[2], 3),
            reduced(scope, x, widths[3], widths[4], 5),
            conv(scope, "pool_proj", net.pool(f"{scope}/pool", x, 3, 1, padding=1), widths[5], 1),
        ]
        return net.add("Concat", f"{scope}/output", *branches)

    def side_loss(scope: str, x: str) -> None:
        x = conv(scope, "conv", net.pool(f"{scope}/ave_pool", x, 5, 3, "average_include"), 128, 1)
        x = net.dropout(f"{scope}/drop_fc", net.hidden(f"{scope}/fc", f"{scope}/relu_fc", x, 1024), 0.7)
        net.classify(f"{scope}/classifier", x, 1000, f"{scope}/", loss_weight=0.3)

    x = net.relu("conv1/relu_7x7", net.conv("conv1/7x7_s2", "data", 64, 7, stride=2, **on_raw_pixels(7)))
    x = net.add("LRN", "pool1/norm1", net.pool("pool1/3x3_s2", x, 3, 2))
    x = net.add("LRN", "conv2/norm2", reduced("conv2", x, 64, 192, 3))
    x = inception("3a", net.pool("pool2/3x3_s2", x, 3, 2), 64, 96, 128, 16, 32, 32)
    x = inception("3b", x, 128, 128, 192, 32, 96, 64)
    x = inception("4a", net.pool("pool3/3x3_s2", x, 3, 2), 192, 96, 208, 16, 48, 64)
    side_loss("loss1", x)
    x = inception("4b", x, 160, 112, 224, 24, 64, 64)
    x = inception("4c", x, 128, 128, 256, 24, 64, 64)
    x = inception("4d", x, 112, 144, 288, 32, 64, 64)
    side_loss("loss2", x)
    x = inception("4e", x, 256, 160, 320, 32, 128, 128)
    x = inception("5a", net.pool("pool4/3x3_s2", x, 3, 2), 256, 160, 320, 32, 128, 128)
    x = inception("5b", x, 384, 192, 384, 48, 128, 128)
    x = net.dropout("pool5/drop_7x7_s1", net.pool("pool5/7x7_s1", x, 7, 1, "average_include"), 0.4)
    return net.classify("loss3/classifier", x, 1000)


def fcn8s(classes: int = 2) -> Net:
    net = Net("segmentation", 2, schedule(0.001, 80_000, 10))

    def enlarge(name: str, x: str, by: int) -> str:
        return net.add("Deconvolution", name, x, num_output=classes, window=2 * by, stride=by, padding=by // 2)

    x = vgg_features(net, 3, first_padding=186, padding=0)
    for i, window in (6, 7), (7, 1):
        x = net.relu(f"relu{i}", net.conv(f"fc{i}", x, 4096, window, padding=0))
    x = net.conv("score_fr", x, classes, 1, weight_filler="Xavier")
    for name, pool, step in ("upscore2", "pool4", 16), ("upscore_pool4", "pool3", 8):
        x = enlarge(name, x, 2)
        score = net.conv(f"score_{pool}", pool, classes, 1, weight_filler="Xavier")
        x = net.sum(f"fuse_{pool}", x, net.add("Crop", f"{score}c", score, shape=[0, 480 // step, 640 // step]))
    return net.loss(enlarge("upscore8", x, 8))


def shapenets3d() -> Net:
    net = Net("modelnet40", 32, schedule(0.003, 100_000, 32), scale=2, mean=1)
    x = net.relu("relu1", net.conv("conv1", "data", 32, 5, stride=2, padding=1))
    x = net.dropout("drop1", net.relu("relu2", net.conv("conv2", x, 32, 3, padding=0)))
    x = net.dropout("fc1_drop", net.hidden("fc1", "fc1_relu", net.pool("pool2", x, 2, 2), 128))
    return net.classify("fc2", x, 40)


def resnet(counts: list[int], bottleneck: bool) -> Net:
    net = imagenet(256, 0.1, decay=0.0001, scale=1 / PIXEL_DEVIATION)
    x = net.relu("relu", net.conv_bn("conv1", "bn1", "data", 64, 7, stride=2))
    x = net.pool("maxpool", x, 3, 2, padding=1, rounding="floor")
    for stage, count in enumerate(counts):
        for index in range(count):
            scope, width = f"layer{stage + 1}.{index}", 64 << stage
            stride = 2 if stage > 0 and index == 0 else 1
            basic = [(width, 3, stride), (width, 3, 1)]
            convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else basic
            y = x
            for i, (width, window, step) in enumerate(convs, 1):
                y = net.conv_bn(f"{scope}.conv{i}", f"{scope}.bn{i}", y, width, window, stride=step)
                if i < len(convs):
                    y = net.relu(f"{scope}.relu{i}", y)
            if index == 0 and (bottleneck or stage > 0):
                x = net.conv_bn(f"{scope}.downsample.0", f"{scope}.downsample.1", x, width, 1, stride=stride)
            x = net.relu(f"{scope}.relu", net.sum(scope, y, x))
    return net.classify("fc", net.average("avgpool", x), 1000)


def mobilenet() -> Net:
    net = imagenet(256, 0.05, decay=0.00004, scale=1 / PIXEL_DEVIATION)
    x, channels = net.block("stem", "data", 32, mode="ReLU6", stride=2), 32
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for stage, (width, count, stride) in enumerate(stages, 1):
        for index in range(count):
            scope, wide = f"block{stage}_{index + 1}", channels * (6 if stage > 1 else 1)
            y = net.block(f"{scope}_expand", x, wide, 1, "ReLU6") if stage > 1 else x
            y = net.block(f"{scope}_depthwise", y, wide, 3, "ReLU6", group=wide, stride=1 if index else stride)
            y = net.conv_bn(f"{scope}_project", f"{scope}_project_bn", y, width, 1)
            x, channels = net.sum(scope, y, x) if index else y, width
    x = net.average("pool", net.block("head", x, 1280, 1, "ReLU6"))
    return net.classify("fc", net.dropout("drop", x, 0.2), 1000)


def unet3d() -> Net:
    net = Net("volumes", 2, schedule(0.002, 1500, 10, solver="AdamW", weight_decay=0.01))

    def level(name: str, x: str, width: int) -> str:
        return net.block(f"{name}b", net.block(f"{name}a", x, width), width)

    x, widths = "data", {1: 32, 2: 64, 3: 128}
    for i, width in widths.items():
        x = net.pool(f"pool{i}", level(f"down{i}", x, width), 2, 2)
    x = level("bottom", x, 256)
    for i, width in reversed(widths.items()):
        x = net.add("Deconvolution", f"enlarge{i}", x, num_output=width, window=2, stride=2)
        x = level(f"up{i}", net.add("Concat", f"join{i}", f"down{i}b", x), width)
    return net.loss(net.conv("score", x, 3, 1, weight_filler="Xavier"))


def fashion_resnet() -> Net:
    train = schedule(0.2, 7200, 40, solver="NAG", warmup_iter=720, snapshot_iter=0)
    net = Net("fashion-mnist", 250, train, {"crop_padding": 2, "mirror": True}, scale=0.01)
    x = net.block("stem", "data", 64)
    for i, width in (1, 128), (2, 256):
        x = net.pool(f"pool{i}", net.block(f"conv{i}", x, width), 2, 2)
        x = net.sum(f"res{i}", net.block(f"res{i}b", net.block(f"res{i}a", x, width), width), x)
    return net.classify("fc", net.average("pool", x), 10, label_smoothing=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")
    check = parser.parse_args().check
    nets = {make.__name__: make() for make in (alexnet, googlenet, shapenets3d, mobilenet, unet3d, fashion_resnet)}
    nets |= {"vgg16": vgg(3), "vgg19": vgg(4), "fcn8s": fcn8s()}
    nets |= {"resnet18": resnet([2, 2, 2, 2], bottleneck=False), "resnet50": resnet([3, 4, 6, 3], bottleneck=True)}
    for name, net in nets.items():
        path = MODELS / name / "net.json"
        if not check:
            path.parent.mkdir(exist_ok=True)
            path.write_text(net.text(name))
        elif not path.is_file() or path.read_text() != net.text(name):
            sys.exit(f"{path} is stale: run models/generate.py")


if __name__ == "__main__":
    main()
