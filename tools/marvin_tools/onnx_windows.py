"""The ONNX operators that slide a window. Marvin pads both sides alike, so others are padded more and then cropped."""

from typing import Any

import numpy as np

from .nets import Response
from .onnx_node import Node, require, short
from .tensors import Array, Shape


def per_axis(node: Node, key: str, default: int) -> Array:
    rank = len(node.x.shape) - 2
    require(1 <= rank <= 3, f"{rank} spatial axes")
    return np.array(node.get(key, [default] * rank * (2 if key == "pads" else 1)))


def window_settings(**lists: Array) -> dict[str, Any]:
    """A lone number stands for every axis."""
    settings = {key: values.tolist() if np.ptp(values) else int(values[0]) for key, values in lists.items()}
    return {key: value for key, value in settings.items() if (key, value) not in (("padding", 0), ("dilation", 1))}


def pads(node: Node, span: Array, stride: Array) -> list[Array]:
    """Before and after each axis."""
    mode = node.expect("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if not mode.startswith("SAME"):
        return np.split(per_axis(node, "pads", 0), 2)
    size = np.array(node.x.shape[2:])
    total = np.maximum((-(-size // stride) - 1) * stride + span - size, 0)
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return [before, total - before]


def covering(size: Shape, span: Array, stride: Array, before: Array, wanted: Array) -> tuple[Array, Array, Array]:
    """The least even padding whose windows, rounding down, include those wanted; their count; and the first wanted."""
    after = (wanted - 1) * stride + span - size - before
    first = np.maximum(-(-(after - before) // stride), 0)
    padding = before + first * stride
    return padding, (size + 2 * padding - span) // stride + 1, first


def add_weights(node: Node, y: Response) -> None:
    """PyTorch's exporter gives zeros for the bias that a convolution before a normalisation does not have."""
    node.net.set_weights(y, weight=node.constant(1))
    if node.has(2) and (node.constant(2).any() or node.proto.output[0] not in node.graph.normalized):
        node.net.set_weights(y, bias=node.constant(2).reshape(1, -1, *[1] * (len(y.shape) - 2)))
    else:
        node.net.layers[-1]["bias_term"] = False


def convolution(node: Node) -> Response:
    x, window = node.x, np.array(node.constant(1).shape[2:])
    stride, dilation, group = per_axis(node, "strides", 1), per_axis(node, "dilations", 1), node.get("group", 1)
    span = (window - 1) * dilation + 1
    if node.kind == "Conv":
        kind, channels = "Convolution", node.constant(1).shape[1] * group
        before = pads(node, span, stride)[0]
        padding, size, first = covering(x.shape[2:], span, stride, before, np.array(node.shape[2:]))
    else:
        kind, channels = "Deconvolution", node.constant(1).shape[0]
        node.expect("auto_pad", "NOTSET", "VALID")
        node.expect("output_shape", None)
        before, after = pads(node, span, stride)
        padding = np.minimum(before, after - per_axis(node, "output_padding", 0))
        require(padding.min() >= 0, "an output_padding larger than the padding")
        size, first = (np.array(x.shape[2:]) - 1) * stride + span - 2 * padding, before - padding
    require(channels == x.shape[1], f"filters of {channels} channels on the input {list(x.shape)}")
    settings = window_settings(window=window, stride=stride, padding=padding, dilation=dilation)
    settings |= {"group": group} if group > 1 else {}
    y = node.add(kind, x, (*node.shape[:2], *size.tolist()), num_output=node.shape[1], **settings)
    add_weights(node, y)
    return node.crop(y, [0, *first.tolist()], node.shape)


def pooling(node: Node) -> Response:
    x, window, stride = node.x, per_axis(node, "kernel_shape", 1), per_axis(node, "strides", 1)
    require(per_axis(node, "dilations", 1).max() == 1, "dilated pooling")
    before, after = pads(node, window, stride)
    counts_padding = node.get("count_include_pad", 0) and (before + after).any()
    mode = "max" if node.kind == "MaxPool" else "average_include" if counts_padding else "average_exclude"
    is_even, rounds_up = np.array_equal(before, after), node.get("ceil_mode", 0)
    room = x.shape[2:] + before + after - window
    wanted = size = (room + (stride - 1 if rounds_up else 0)) // stride + 1
    if rounds_up:  # ONNX drops a last window that starts past the input.
        wanted = size - ((size - 1) * stride >= x.shape[2:] + before)
    require(wanted.min() >= 1, f"a window of {window.tolist()} on the input {list(x.shape)}")
    require(is_even or not (counts_padding and rounds_up), "an average that counts uneven padding and rounds up")
    padding, size, first = (
        (before, size, 0 * size) if is_even else covering(x.shape[2:], window, stride, before, wanted)
    )
    settings = window_settings(window=window, stride=stride, padding=padding)
    rounding = "ceil" if is_even and rounds_up else "floor"
    y = node.add("Pooling", x, (*x.shape[:2], *size.tolist()), mode=mode, **settings, rounding=rounding)
    return node.crop(y, [0, *first.tolist()], (*x.shape[:2], *wanted.tolist()))


def global_pooling(node: Node) -> Response:
    x, rank = node.x, len(node.x.shape)
    if node.kind.startswith("Reduce"):
        axes = sorted(axis % rank for axis in node.get("axes", [], 1))
        require(axes and axes == list(range(2, rank)), f"reducing the axes {axes}, which are not the spatial ones")
    require(3 <= rank <= 5, f"{rank - 2} spatial axes")
    settings = {"mode": "max" if "Max" in node.kind else "average_include", "global": True}
    y = node.add("Pooling", x, x.shape[:2] + (1,) * (rank - 2), **settings)
    return y if y.shape == node.shape else node.net.add_reshape(f"{y.name}.flat", y, node.shape)


def pad(node: Node) -> Response:
    """A pooling window with no real cell gives 0."""
    x, rank = node.x, len(node.x.shape)
    node.expect("mode", "constant")
    require(not np.any(node.get("value", 0, 2)), "padding with anything but zeros")
    edges = np.zeros((2, rank), int)
    edges[:, node.get("axes", list(range(rank)), 3)] = np.reshape(node.get("pads", None, 1), (2, -1))
    if not edges.any():
        return x
    require(3 <= rank <= 5 and not edges[:, :2].any() and edges.min() >= 0, f"the pads {edges.ravel().tolist()}")
    padding = edges.max(axis=0)
    shape = tuple((x.shape + 2 * padding).tolist())
    y = node.add("Pooling", x, shape, mode="average_include", window=1, **window_settings(padding=padding[2:]))
    return node.crop(y, (padding - edges[0])[1:].tolist(), node.shape)


def resize(node: Node) -> Response:
    x, is_modern = node.x, node.kind == "Resize" and node.graph.opset >= 11
    mode = node.expect("mode", "nearest", "linear")
    node.expect("keep_aspect_ratio_policy", "stretch")
    scale = np.divide(node.shape, x.shape)
    scales = [] if is_modern and node.has(3) else node.get("scales", [], 2 if is_modern else 1)
    is_whole = not any(factor % 1 for factor in (*scale, *scales)) and scale.min() >= 1
    require(
        is_whole and node.shape[:2] == x.shape[:2] and 3 <= len(x.shape) <= 5,
        f"the scales {list(map(short, scales or scale))}",
    )
    grid = node.get("coordinate_transformation_mode", "half_pixel" if is_modern else "asymmetric")
    rounding = node.get("nearest_mode", "round_prefer_floor" if is_modern else "floor")
    is_centred = grid in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    if mode == "linear":
        require(is_centred, f"linear resizing with the coordinates {grid}")
    else:
        is_plain = rounding.startswith("round") if is_centred else (grid, rounding) == ("asymmetric", "floor")
        require(is_plain, f"nearest resizing with the coordinates {grid} and the rounding {rounding}")
    return node.add("Upsample", x, node.shape, mode=mode, **window_settings(scale=scale[2:].astype(int)))
