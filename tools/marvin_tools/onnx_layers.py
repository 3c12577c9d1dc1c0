"""The ONNX operators that each layer becomes, as it behaves in testing."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from . import tensors
from .files import Error, locate
from .nets import Response
from .onnx_writer import Writer
from .program import Use
from .tensors import Array, Shape


@dataclass
class Site:
    """A layer, with its inputs and weights under their names in the ONNX graph."""

    use: Use
    writer: Writer
    inputs: list[Response]
    weights: dict[str, Array]
    net_file: Path

    def __getitem__(self, key: str) -> Any:
        return self.use.settings[key]

    @property
    def x(self) -> Response:
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        return self.use.outputs[0].shape

    def per_axis(self, key: str) -> list[int]:
        return [int(number) for number in np.broadcast_to(self[key], len(self.x.shape) - 2)]

    def weight(self, key: str, shape: Shape | None = None) -> str:
        values = self.weights[key].reshape(shape or self.use.parameters[key])
        return self.writer.constant(values, name=f"{self.use.name}.{key}")

    def weight_and_bias(self) -> list[str]:
        return [self.weight("weight"), *([self.weight("bias", (-1,))] if self["bias_term"] else [])]

    def file(self, name: str) -> Array:
        return tensors.read(locate(name, self.net_file))


def data(site: Site) -> list[str]:
    """An input is an item as stored, but at the cropped size. The layer's mean and scale are part of the graph."""
    writer, results = site.writer, []
    for place, response in site.use.outputs.items():
        own = {key: site.use.settings.get(key, [])[place : place + 1] for key in ("file_mean", "scale", "mean")}
        x = writer.input(response)
        if site.use.kind != "PlaceHolderData" and any(own["file_mean"]):
            x = writer.node("Sub", x, writer.constant(mean_item(site, place, site.file(own["file_mean"][0]))))
        elif place == 0 and any(site.use.settings.get("mean_value", [])):
            x = writer.node("Sub", x, writer.constant(np.reshape(site["mean_value"], (-1, 1, 1))))
        for operator, key in ("Mul", "scale"), ("Sub", "mean"):
            x = writer.node(operator, x, writer.constant(own[key][0])) if own[key] else x
        results.append(x)
    return results


def mean_item(site: Site, place: int, mean: Array) -> Array:
    item = site.use.outputs[place].shape[1:]
    if mean.size == math.prod(item):
        return mean.reshape(item)
    full = mean.shape[-len(item) :]
    if len(full) != len(item) or mean.size != math.prod(full) or min(np.subtract(full, item)) < 0:
        raise Error(f"the mean is {list(mean.shape)}, from which an item of {list(item)} cannot be cropped")
    centre = [slice((size - kept) // 2, (size - kept) // 2 + kept) for size, kept in zip(full, item, strict=True)]
    return mean.reshape(full)[tuple(centre)]


def fixed_data(site: Site) -> list[str]:
    def values(place: int) -> Array:
        return np.array(site["data"]) if site.use.kind == "Constant" else site.file(site["files"][place])

    return [site.writer.constant(values(place).reshape(out.shape)) for place, out in site.use.outputs.items()]


def activation(site: Site) -> str:
    writer, x = site.writer, site.x.name
    match site["mode"]:
        case "LeakyReLU":
            return writer.node("LeakyRelu", x, alpha=float(site["slope"]))
        case "ReLU6":
            return writer.node("Clip", x, writer.constant(0), writer.constant(6))
        case "SiLU":
            return writer.node("Mul", x, writer.node("Sigmoid", x))
        case "ReLU" | "Sigmoid" | "TanH" | "GELU":
            return writer.node(site["mode"].capitalize(), x)
        case "HardSwish":
            return writer.node("HardSwish", x)
        case mode:
            raise Error(f"there is no export for the mode {mode}")


def batch_normalization(site: Site) -> str:
    if not {"running_mean", "running_var"} <= site.weights.keys():
        raise Error("its weights have no running statistics, so its result depends on the rest of the batch")
    writer, is_spatial = site.writer, site["mode"] == "Spatial"
    weights = [site.weight(key, (-1,)) for key in ("weight", "bias", "running_mean", "running_var")]
    x = site.x.name if is_spatial else writer.node("Flatten", site.x.name)
    y = writer.node("BatchNormalization", x, *weights, epsilon=float(site["epsilon"]))
    return y if is_spatial else writer.reshape(y, site.shape)


def group_normalization(site: Site) -> str:
    weights = [site.weight(key, (-1,)) for key in ("weight", "bias")]
    settings = {"num_groups": site["group"] or site.shape[1], "epsilon": float(site["epsilon"])}
    return site.writer.node("GroupNormalization", site.x.name, *weights, **settings)


def convolution(site: Site) -> str:
    return site.writer.node(
        "Conv" if site.use.kind == "Convolution" else "ConvTranspose",
        site.x.name,
        *site.weight_and_bias(),
        kernel_shape=site.per_axis("window"),
        strides=site.per_axis("stride"),
        pads=site.per_axis("padding") * 2,
        dilations=site.per_axis("upscale"),
        group=site["group"],
    )


def inner_product(site: Site) -> str:
    y = site.writer.node("Gemm", site.writer.node("Flatten", site.x.name), *site.weight_and_bias(), transB=1)
    return y if len(site.shape) == 2 else site.writer.reshape(y, site.shape)


def pooling(site: Site) -> str:
    writer, operator = site.writer, "MaxPool" if site["mode"] == "max" else "AveragePool"
    if site["global"]:
        return writer.node(f"Global{operator}", site.x.name)
    window, padding = np.array(site.per_axis("window")), np.array(site.per_axis("padding"))
    stride = np.array(site.per_axis("stride" if site["stride"] else "window"))
    x, size, wanted = site.x.name, np.array(site.x.shape[2:]), np.array(site.shape[2:])
    if (padding >= window).any():
        raise Error("ONNX Runtime takes no padding as wide as the window")
    # Runtimes disagree on ceil_mode, so the overhang is written as padding. ONNX has no windows without a real cell.
    real = np.minimum(wanted, -(-(size + padding) // stride))
    after = np.maximum((real - 1) * stride + window - size - padding, np.where(real < wanted, 0, padding))
    if site["mode"] == "average_include" and padding.any():  # Padding counts, and the overhang does not.
        x = writer.node("Pad", x, writer.integers([0, 0, *padding, 0, 0, *np.minimum(padding, after)]))
        padding, after = 0 * padding, np.maximum(after - padding, 0)
    pads = [*padding.tolist(), *after.tolist()]
    y = writer.node(operator, x, kernel_shape=window.tolist(), strides=stride.tolist(), pads=pads)
    empty = wanted - real
    return writer.node("Pad", y, writer.integers([0] * (len(size) + 4) + empty.tolist())) if empty.any() else y


def element_wise(site: Site) -> str:
    writer, mode, rank = site.writer, site["mode"].removeprefix("ElementWise_"), len(site.shape)
    is_linear = mode in ("SUM", "SUB")
    if is_linear and site["last_in_is_coeff"]:
        raise Error("there is no export for last_in_is_coeff")
    # Marvin adds missing axes at the end, and ONNX at the start.
    terms = [
        x.name if len(x.shape) == rank else writer.reshape(x.name, x.shape + (1,) * (rank - len(x.shape)))
        for x in site.inputs
    ]
    for place, factor in enumerate(site["coeff"] if is_linear else []):
        terms[place] = terms[place] if factor == 1 else writer.node("Mul", terms[place], writer.constant(factor))
    if mode == "EQL":
        mode, equal = "MUL", [writer.node("Equal", terms[0], term) for term in terms[1:]]
        terms = [writer.node("Cast", each, to=TensorProto.FLOAT) for each in equal]
    return functools.reduce(lambda a, b: writer.node("Add" if mode == "SUM" else mode.capitalize(), a, b), terms)


def local_normalization(site: Site) -> str:
    numbers = {"alpha": float(site["alpha"]), "beta": float(site["beta"]), "bias": float(site["k"])}
    if site["local_size"] % 2 == 0:
        raise Error("ONNX Runtime takes no even local_size")
    if len(site.shape) == 4:
        return site.writer.node("LRN", site.x.name, size=site["local_size"], **numbers)
    planes = site.writer.reshape(site.x.name, (*site.shape[:2], math.prod(site.shape[2:]), 1))
    return site.writer.reshape(site.writer.node("LRN", planes, size=site["local_size"], **numbers), site.shape)


def crop(site: Site) -> str:
    starts = site["start"] or [(size - kept) // 2 for size, kept in zip(site.x.shape, site.shape, strict=True)][1:]
    return site.writer.block(site.x.name, dict(enumerate(zip(starts, site.shape[1:], strict=True), 1)))


def slice_(site: Site) -> list[str]:
    if site["axis"] == 0:
        raise Error("it cuts the batch, whose size is free in the export")
    sizes = [response.shape[site["axis"]] for response in site.use.outputs.values()]
    return [site.writer.block(site.x.name, {site["axis"]: (sum(sizes[:i]), size)}) for i, size in enumerate(sizes)]


def permute(site: Site) -> str:
    if site["order"][0] != 0:
        raise Error("it moves the batch, whose size is free in the export")
    return site.writer.node("Transpose", site.x.name, perm=site["order"])


def upsample(site: Site) -> str:
    scales = site.writer.constant([1, 1, *site.per_axis("scale")])
    return site.writer.node("Resize", site.x.name, "", scales, mode=site["mode"])


LAYERS: dict[str, Callable[[Site], str | list[str]]] = {
    **dict.fromkeys(("Constant", "Tensor"), fixed_data),
    **dict.fromkeys(("Convolution", "Deconvolution"), convolution),
    **dict.fromkeys(("DiskData", "ImageData", "MemoryData", "PlaceHolderData"), data),
    "Activation": activation,
    "BatchNormalization": batch_normalization,
    "Concat": lambda site: site.writer.node("Concat", *(x.name for x in site.inputs), axis=1),
    "Crop": crop,
    "Dropout": lambda site: site.x.name,
    "ElementWise": element_wise,
    "GroupNormalization": group_normalization,
    "InnerProduct": inner_product,
    "LRN": local_normalization,
    "Permute": permute,
    "Pooling": pooling,
    "Reshape": lambda site: site.writer.reshape(site.x.name, site.shape),
    "Slice": slice_,
    "Softmax": lambda site: site.writer.node("Softmax", site.x.name, axis=1),
    "Upsample": upsample,
}
