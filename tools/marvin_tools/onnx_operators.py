"""The layers that each ONNX operator becomes. Each is exact, or is refused."""

import math
from collections.abc import Callable

import numpy as np

from . import onnx_windows as windows
from .nets import Response
from .onnx_graph import FLOATS
from .onnx_node import Node, require, short
from .tensors import Array

ACTIVATIONS = {"Relu": "ReLU", "Sigmoid": "Sigmoid", "Tanh": "TanH", "HardSwish": "HardSwish"}
ACTIVATIONS |= {"Gelu": "GELU", "Swish": "SiLU", "LeakyRelu": "LeakyReLU"}
ARITHMETIC = {"Add": "SUM", "Sum": "SUM", "Sub": "SUB", "Mul": "MUL", "Div": "DIV", "Min": "MIN", "Max": "MAX"}


def activation(node: Node) -> Response:
    node.expect("approximate", "none")
    if node.kind != "LeakyRelu":
        node.expect("alpha", 1)
        return node.add("Activation", node.x, mode=ACTIVATIONS[node.kind])
    slope = short(node.get("alpha", 0.01))
    require(slope >= 0, "a negative slope")
    return node.add("Activation", node.x, mode="LeakyReLU", slope=slope)


def clip(node: Node) -> Response:
    """Any clipped line is a ReLU6 between two others."""
    if node.kind == "Clip":
        slope, offset, low, high = 1, 0, node.get("min", -math.inf, 1), node.get("max", math.inf, 2)
        if low == 0 and (high == 6 or high >= np.finfo(np.float32).max):
            return node.add("Activation", node.x, mode="ReLU6" if high == 6 else "ReLU")
        # A wide range would lose the precision of small numbers.
        require(-8 <= low < high <= 8, f"clipping to {low}..{high}")
    else:
        slope, offset, low, high = node.get("alpha", 0.2), node.get("beta", 0.5), 0, 1
    stretch = 6 / (high - low)
    clipped = node.add("Activation", node.affine(node.x, slope * stretch, (offset - low) * stretch), mode="ReLU6")
    return node.affine(clipped, 1 / stretch, low)


def inner_product(node: Node) -> Response:
    x, matrix = node.x, node.constant(1)
    node.expect("transA", 0)
    require(len(x.shape) == matrix.ndim == 2, f"the product of {list(x.shape)} and {list(matrix.shape)}")
    weight = node.get("alpha", 1) * (matrix if node.get("transB", 0) else matrix.T)
    require(weight.shape[1] == x.shape[1], f"weights for {weight.shape[1]} inputs on {list(x.shape)}")
    y = node.add("InnerProduct", x, node.shape, num_output=node.shape[1], bias_term=False)
    node.net.set_weights(y, weight=weight)
    return add_constant(node, y, node.get("beta", 1) * node.constant(2), True) if node.has(2) else y


def add_constant(node: Node, x: Response, shift: Array, may_change_source: bool) -> Response:
    """As the bias of the layer before, where that has none, so that it learns."""
    source, per_channel = node.net.layers[-1], (1, x.shape[1]) + (1,) * (len(x.shape) - 2)
    is_bias = may_change_source and source["name"] == x.name and source.get("bias_term") is False
    if not is_bias or np.broadcast_shapes(shift.shape, per_channel) != per_channel:
        return with_constant(node, x, np.array(1), shift)
    del source["bias_term"]
    bias = np.broadcast_to(shift, per_channel)
    node.net.set_weights(x, bias=bias[0] if source["type"] == "InnerProduct" else bias)
    return x


def with_constant(node: Node, x: Response, scale: Array, shift: Array) -> Response:
    item = (1, *x.shape[1:])
    fits = np.broadcast_shapes(scale.shape, shift.shape, item) == item
    require(fits, "a constant that differs among items, or is larger than one")
    return node.affine(x, scale, shift)


def arithmetic(node: Node) -> Response:
    mode = ARITHMETIC[node.kind]
    responses = [value for value in node.operands if isinstance(value, Response)]
    if len(responses) == len(node.operands):
        fits = len({(len(x.shape), x.shape[0]) for x in responses}) == 1
        require(fits, "broadcasting over the batch, or between ranks")
        if len(responses) == 1:
            return node.x
        return node.net.add("ElementWise", node.name, responses, node.shape, mode=f"ElementWise_{mode}")
    require(len(node.operands) == 2, "several operands with a constant among them")
    x, is_first = responses[0], node.operands[0] is responses[0]
    constant, one, zero = node.constant(1 if is_first else 0).astype(float), np.array(1), np.array(0)
    if mode == "SUM":
        return add_constant(node, x, constant, node.is_only_reader_of_product(node.proto.input[0 if is_first else 1]))
    if mode == "SUB":
        return with_constant(node, x, one, -constant) if is_first else with_constant(node, x, -one, constant)
    require(mode == "MUL" or (mode == "DIV" and is_first and constant.all()), "this operation with a constant")
    return with_constant(node, x, constant if mode == "MUL" else 1 / constant, zero)


def normalization(node: Node) -> Response:
    x, epsilon = node.x, max(short(node.get("epsilon", 1e-5)), 1e-20)
    if node.kind == "BatchNormalization":
        node.expect("training_mode", 0)
        node.expect("spatial", 1)
        y = node.add("BatchNormalization", x, mode="Spatial", epsilon=epsilon)
    else:
        y = node.add("GroupNormalization", x, group=node.get("num_groups", 0), epsilon=epsilon)
    for index, key in enumerate(("weight", "bias", "running_mean", "running_var")[: len(node.operands) - 1], 1):
        values = node.constant(index)
        # Opset 18 has a number for each group.
        require(values.size in (x.shape[1], node.get("num_groups")), f"{values.size} factors on {list(x.shape)}")
        per_channel = values.repeat(x.shape[1] // values.size)
        node.net.set_weights(y, **{key: per_channel.reshape(1, -1, *[1] * (len(x.shape) - 2))})
    return y


def local_normalization(node: Node) -> Response:
    numbers = {"alpha": node.get("alpha", 1e-4), "beta": node.get("beta", 0.75), "k": node.get("bias", 1)}
    return node.add("LRN", node.x, local_size=node.get("size"), **{key: short(n) for key, n in numbers.items()})


def softmax(node: Node) -> Response:
    x, flattens = node.x, node.graph.opset < 13
    axis = node.axis(node.get("axis", 1 if flattens else -1))
    require(not flattens or math.prod(x.shape[axis + 1 :]) == 1, "a softmax over several axes")
    if axis == 1:
        return node.add("Softmax", x)
    swap = [{1: axis, axis: 1}.get(other, other) for other in range(len(x.shape))]
    return permuted(node, node.add("Softmax", permuted(node, x, swap)), swap)


def permuted(node: Node, x: Response, order: list[int]) -> Response:
    require(order[0] == 0, "moving the batch axis")
    return node.add("Permute", x, tuple(x.shape[axis] for axis in order), order=order)


def transpose(node: Node) -> Response:
    return permuted(node, node.x, node.get("perm", list(reversed(range(len(node.x.shape))))))


def reshape(node: Node) -> Response:
    x, shape = node.x, node.shape
    fits = len(shape) >= 2 and shape[0] == x.shape[0] and math.prod(shape) == math.prod(x.shape)
    require(fits, f"reshaping {list(x.shape)} to {list(shape)}, which does not keep the batch axis and the size")
    return x if shape == x.shape else node.net.add_reshape(node.name, x, shape)


def concat(node: Node) -> Response:
    responses = [value for value in node.operands if isinstance(value, Response)]
    require(len(responses) == len(node.operands), "joining a constant")
    require(node.axis(node.get("axis")) == 1, "joining along any axis but the channels")
    return node.x if len(responses) == 1 else node.net.add("Concat", node.name, responses, node.shape)


def slice_(node: Node) -> Response:
    starts, ends = node.get("starts", None, 1), node.get("ends", None, 2)
    require(set(node.get("steps", [1], 4)) == {1}, "slicing in steps")
    corner = [0] * len(node.x.shape)
    for axis, start, end in zip(node.get("axes", range(len(starts)), 3), starts, ends, strict=True):
        # Shapes take a free batch for one item, of which x[:1] and x[-1:] would seem to be all.
        if axis % len(corner) == 0 and node.graph.has_free_batch:
            require(start == 0 and end >= np.iinfo(np.int32).max, "slicing the batch")
        corner[axis] = slice(start, None).indices(node.x.shape[axis])[0]
    require(node.shape[0] == node.x.shape[0] and min(node.shape) > 0, "slicing the batch, or an empty slice")
    return node.crop(node.x, corner[1:], node.shape)


def split(node: Node) -> list[Response]:
    axis, corner, parts = node.axis(node.get("axis", 0)), [0] * len(node.x.shape), []
    for shape in node.shapes:
        parts.append(node.crop(node.x, corner[1:], shape))
        corner[axis] += shape[axis]
    return parts


def dropout(node: Node) -> Response:
    require(not node.get("training_mode", False, 2), "dropout in testing")
    return node.add("Dropout", node.x, dropout_rate=short(node.get("ratio", 0.5, 1)))


def identity(node: Node) -> Response:
    node.expect("to", *FLOATS)
    return node.x


OPERATORS: dict[str, Callable[[Node], Response | list[Response]]] = {
    **dict.fromkeys(ACTIVATIONS, activation),
    **dict.fromkeys(ARITHMETIC, arithmetic),
    **dict.fromkeys(("AveragePool", "MaxPool"), windows.pooling),
    **dict.fromkeys(("BatchNormalization", "GroupNormalization", "InstanceNormalization"), normalization),
    **dict.fromkeys(("Cast", "Identity"), identity),
    **dict.fromkeys(("Clip", "HardSigmoid"), clip),
    **dict.fromkeys(("Conv", "ConvTranspose"), windows.convolution),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze"), reshape),
    **dict.fromkeys(("Gemm", "MatMul"), inner_product),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMean"), windows.global_pooling),
    **dict.fromkeys(("Resize", "Upsample"), windows.resize),
    "Concat": concat,
    "Dropout": dropout,
    "LRN": local_normalization,
    "Pad": windows.pad,
    "Slice": slice_,
    "Softmax": softmax,
    "Split": split,
    "Transpose": transpose,
}
