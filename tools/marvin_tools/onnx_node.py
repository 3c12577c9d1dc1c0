"""One ONNX node on its way to becoming layers."""

import re
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike

from .files import Error
from .nets import Net, Response
from .onnx_graph import Graph, Value, attributes
from .tensors import Array, Shape


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Error(f"Marvin has no layer for {otherwise}")


def short(number: float) -> float:
    """ONNX's attributes are floats, whose 1e-05 would otherwise print as 9.999999747378752e-06."""
    return float(str(np.float32(number)))


class Node:
    def __init__(self, proto: onnx.NodeProto, graph: Graph, net: Net) -> None:
        self.proto, self.graph, self.net = proto, graph, net
        self.kind: str = proto.op_type
        self.attributes = attributes(proto)
        self.operands: list[Value] = [graph.values[name] for name in proto.input if name]
        # Exporters name parameters after their modules, and nodes less well.
        modules = [name.removesuffix(".weight") for name in proto.input[1:2] if name.endswith(".weight")]
        self.name: str = modules[0] if modules else re.sub("^(node_|/)", "", proto.name) or self.kind.lower()

    @cached_property
    def shapes(self) -> list[Shape]:
        return self.graph.output_shapes(self.proto)

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def x(self) -> Response:
        if not isinstance(self.operands[0], Response):
            raise Error("Marvin has no layer for it with a constant first input")
        return self.operands[0]

    def constant(self, index: int) -> Array:
        value = self.graph.values[self.proto.input[index]]
        if isinstance(value, Response):
            raise Error(f"its input {self.proto.input[index]!r} must be a constant")
        return value

    def has(self, index: int) -> bool:
        return index < len(self.proto.input) and self.proto.input[index] != "" and 0 not in self.constant(index).shape

    def get(self, key: str, default: Any = None, index: int | None = None) -> Any:
        """An attribute, which later opsets may give as input `index`."""
        if index is not None and self.has(index):
            return self.constant(index).tolist()
        return self.attributes.get(key, default)

    def expect(self, key: str, *allowed: Any) -> Any:
        """The first that is allowed is the default."""
        value = self.get(key, allowed[0])
        require(value in allowed, f"{key} = {value}")
        return value

    def axis(self, axis: int) -> int:
        require(axis % len(self.x.shape), "working along the batch axis")
        return axis % len(self.x.shape)

    def is_only_reader_of_product(self, name: str) -> bool:
        is_product = self.graph.makers.get(name) in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        return is_product and self.graph.readers[name] == 1

    def add(self, kind: str, x: Response, shape: Shape | None = None, /, **settings: Any) -> Response:
        return self.net.add(kind, self.name, [x], shape or x.shape, **settings)

    def affine(self, x: Response, scale: ArrayLike, shift: ArrayLike) -> Response:
        return self.net.add_affine(self.name, x, scale, shift)

    def crop(self, x: Response, start: list[int], shape: Shape) -> Response:
        """`start` leaves out the batch."""
        if x.shape == shape:
            return x
        return self.net.add("Crop", f"{self.name}.crop", [x], shape, shape=shape[1:], start=start)
