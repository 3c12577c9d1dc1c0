"""A net file as a list of nodes with known shapes, and the one walk over them that both peers use."""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Array = Any  # Of NumPy, PyTorch or JAX.
Layer = dict[str, Any]
Shape = tuple[int, ...]

STATISTICS = (".running_mean", ".running_var")


@dataclass
class Node:
    """One output of a layer."""

    kind: str
    layer: Layer
    inputs: list[int]  # Places in the net's list, since a layer that works in place reuses a name.
    shape: Shape  # Channels first.
    input_shape: Shape = ()
    parameters: dict[str, Shape] = field(default_factory=dict)
    window: Shape = ()
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()

    @property
    def is_global(self) -> bool:
        return self.window == self.input_shape[2:] and not any(self.padding)


def read_layers(path: Path, phase: str) -> list[Layer]:
    """The layers of one phase, the data layer first."""
    strings_or_comments = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
    layers = json.loads(strings_or_comments.sub(lambda match: match[1] or "", path.read_text("utf-8-sig")))["layers"]
    return [layer for layer in layers if phase in layer.get("phase", phase if "in" in layer else "Training")]


def slide(node: Node) -> Shape:
    """Fills in the node's window, and returns the spatial size of its output."""
    layer, sizes = node.layer, node.input_shape[2:]
    pools = node.kind == "Pooling"

    def per_axis(value: Any) -> Shape:
        return tuple(np.broadcast_to(value, len(sizes)).tolist())

    node.window = sizes if layer.get("global", layer.get("global_pooling")) else per_axis(layer["window"])
    node.stride = per_axis(layer.get("stride", node.window if pools else 1))
    node.padding = per_axis(layer.get("padding", 0))
    node.dilation = per_axis(layer.get("dilation", layer.get("upscale", 1)))
    spans = [(window - 1) * dilation + 1 for window, dilation in zip(node.window, node.dilation, strict=True)]
    axes = zip(sizes, spans, node.stride, node.padding, strict=True)
    if node.kind == "Deconvolution":
        return tuple((size - 1) * stride + span - 2 * padding for size, span, stride, padding in axes)
    rounded = math.ceil if pools and layer.get("rounding", "ceil") == "ceil" else math.floor
    return tuple(rounded((size + 2 * padding - span) / stride) + 1 for size, span, stride, padding in axes)


def connect(layer: Layer, inputs: list[int], shapes: list[Shape]) -> Node:
    node = Node(layer["type"], layer, inputs, shape=shapes[0], input_shape=shapes[0])
    items, channels, *sizes = node.shape
    outputs, group = layer.get("num_output", 0), layer.get("group", 1)
    parameters: dict[str, Shape] = {"bias": (outputs,)} if outputs and layer.get("bias_term", True) else {}
    match node.kind, layer.get("mode"):
        case "Convolution", _:
            node.shape = (items, outputs, *slide(node))
            parameters["weight"] = (outputs, channels // group, *node.window)
        case "Deconvolution", _:
            node.shape = (items, outputs, *slide(node))
            parameters["weight"] = (channels, outputs // group, *node.window)
        case "InnerProduct", _:
            node.shape = (items, outputs)
            parameters["weight"] = (outputs, channels * math.prod(sizes))
        case "BatchNormalization", "Spatial":
            parameters = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), (channels,))
        case "Pooling", _:
            node.shape = (items, channels, *slide(node))
        case "Concat", _:
            node.shape = (items, sum(shape[1] for shape in shapes), *sizes)
        case "Crop", _:
            node.window = tuple(wanted or size for wanted, size in zip(layer["shape"], node.shape[1:], strict=True))
            spare = (size - kept for size, kept in zip(node.shape[1:], node.window, strict=True))
            node.padding = tuple(layer.get("start", (cells // 2 for cells in spare)))
            node.shape = (items, *node.window)
        case "Loss", "MultinomialLogistic_StableSoftmax":
            node.shape = ()
        case ("Activation" | "Dropout" | "LRN" | "Softmax", _) | ("ElementWise", "ElementWise_SUM" | "ElementWise_MUL"):
            pass
        case kind, mode:
            raise ValueError(f'the peers lack layer "{layer["name"]}": {kind}' + (f" in mode {mode}" if mode else ""))
    node.parameters = {f"{layer['name']}.{key}": shape for key, shape in parameters.items()}
    return node


class Net:
    """What training needs for its losses, or inference for the last response."""

    def __init__(self, path: Path, shape: Shape, trains: bool) -> None:
        data, *layers = read_layers(path, "Training" if trains else "Testing")
        self.trains = trains
        self.shape = shape
        self.data_names: list[str] = data["out"]
        nodes = [Node("data", data, [], shape), Node("label", data, [], ())]
        places = {name: place for place, name in enumerate(self.data_names)}
        for layer in layers:
            inputs = [places[name] for name in layer["in"]]
            if layer["type"] == "Loss":
                if not trains:
                    continue
                if nodes[inputs[0]].kind != "Softmax":
                    raise ValueError(f'the peers need a Softmax before the loss "{layer["name"]}"')
                inputs[0] = nodes[inputs[0]].inputs[0]  # They compute the loss from the logits.
            elif len(layer["out"]) > 1:
                raise ValueError(f'the peers lack layers with several outputs, such as "{layer["name"]}"')
            else:
                self.last_response: str = layer["out"][0]
                places[self.last_response] = len(nodes)
            nodes.append(connect(layer, inputs, [nodes[place].shape for place in inputs]))

        self.results = [place for place, node in enumerate(nodes) if node.kind == "Loss"] or [len(nodes) - 1]
        needed = set(self.results)
        for place in reversed(range(len(nodes))):
            if place in needed:
                needed.update(nodes[place].inputs)
        self.nodes = {place: nodes[place] for place in sorted(needed - {0, 1})}
        self.prediction_shape = nodes[self.results[0]].input_shape

    def walk(
        self, operations: Mapping[str, Callable[..., Array]], weights: Mapping[str, Array], data: Array, label: Array
    ) -> Array:
        """The weighted sum of the losses, or the last response. An operation takes the node, inputs and weights."""
        values = {0: data, 1: label}
        for place, node in self.nodes.items():
            own = {name.rsplit(".", 1)[1]: weights[name] for name in node.parameters}
            values[place] = operations[node.kind](node, *[values[source] for source in node.inputs], **own)
        if self.trains:
            return sum([values[place] * self.nodes[place].layer.get("loss_weight", 1) for place in self.results])
        return values[self.results[0]]

    def random_weights(self) -> dict[str, Array]:
        """The same in every process, exact in half, and scaled so that responses neither vanish nor overflow."""
        weights = {}
        for node in self.nodes.values():
            for name, shape in node.parameters.items():
                draws: Array = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1
                if len(shape) > 1:
                    draws *= math.sqrt(6 / math.prod(shape[1:]))
                else:
                    draws = {"weight": 0.7, "running_var": 1}.get(name.rsplit(".", 1)[1], 0) + draws / 8
                weights[name] = draws.astype(np.float16)
        return weights

    def random_data(self) -> Array:
        """The first item is the same at every batch size."""
        return (np.random.default_rng(0).random(self.shape, np.float32) * 2 - 1).astype(np.float16)

    def random_labels(self) -> Array:
        items, classes, *sizes = self.prediction_shape
        return np.random.default_rng(1).integers(classes, size=(items, *sizes))


def combine(node: Node, *inputs: Array) -> Array:
    if node.layer["mode"] == "ElementWise_MUL":
        return math.prod(inputs[1:], start=inputs[0])
    factors = node.layer.get("coeff", [1] * len(inputs))
    terms = [x if factor == 1 else x * factor for x, factor in zip(inputs, factors, strict=True)]
    return sum(terms[1:], terms[0])


def lrn_factor(node: Node, shifted_squares: list[Array]) -> Array:
    layer = node.layer
    mean = sum(shifted_squares[1:], shifted_squares[0]) / len(shifted_squares)
    return (layer.get("k", 1) + layer.get("alpha", 1e-4) * mean) ** -layer.get("beta", 0.75)


def dropout_rate(node: Node) -> float:
    rate: float = node.layer.get("dropout_ratio", 0.5)
    return float(node.layer.get("dropout_rate", rate))
