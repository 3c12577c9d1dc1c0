"""One layer's shapes and parameters, and the arithmetic that reads the same in both peers."""

import math
from dataclasses import dataclass, field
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
    first_item: int = 0

    @property
    def is_global(self) -> bool:
        return self.window == self.input_shape[2:] and not any(self.padding)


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


def lacking(layer: Layer, detail: str = "") -> ValueError:
    return ValueError(f'the peers lack layer "{layer["name"]}": {layer["type"]} {detail}'.strip())


def connect(layer: Layer, inputs: list[int], shapes: list[Shape]) -> Node:
    if not inputs:
        raise lacking(layer)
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
        case "Reshape", _:
            wanted = [size or (*node.shape, 1, 1, 1)[axis] for axis, size in enumerate(layer["shape"])]
            node.shape = tuple(size if size > 0 else math.prod(node.shape) // -math.prod(wanted) for size in wanted)
        case "LSTM", _ if len(inputs) == 2:
            node.shape = (items * channels, outputs)
            parameters = {
                "x_transform.weight": (4 * outputs, math.prod(sizes)),
                "x_transform.bias": (4 * outputs,),
                "transform.weight": (4 * outputs, outputs),
            }
        case "Loss", "MultinomialLogistic_StableSoftmax" if len(inputs) == 2:
            node.kind, node.shape = "CrossEntropy", ()
        case "Loss", "Contrastive":
            node.kind, node.shape = "Contrastive", ()
        case ("Activation" | "Dropout" | "LRN" | "Softmax", _) | ("ElementWise", "ElementWise_SUM" | "ElementWise_MUL"):
            pass
        case _, mode:
            raise lacking(layer, f"in mode {mode}" if mode else "")
    node.parameters = {f"{layer['name']}.{key}": shape for key, shape in parameters.items()}
    return node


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


def contrastive_loss(node: Node, difference: Array, similarity: Array) -> Array:
    squared = (difference * difference).reshape(len(difference), -1).sum(1)
    shortfall = (node.layer.get("margin", 1) - (squared + 1e-8) ** 0.5).clip(min=0)
    return (similarity * squared + (1 - similarity) * shortfall * shortfall).mean() / 2


def part(node: Node, stacked: Array) -> Array:
    return stacked[node.first_item : node.first_item + node.shape[0]]
