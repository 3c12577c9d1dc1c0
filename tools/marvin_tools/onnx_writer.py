"""An ONNX graph in the making."""

from collections import Counter
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

from .files import Error
from .nets import Response
from .tensors import Shape

OPSET, IR_VERSION = 21, 10  # The first whose GroupNormalization has a scale for each channel.
MOST_BYTES = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.


class Writer:
    def __init__(self, reserved: list[str]) -> None:
        """The inputs and outputs get the `reserved` names."""
        self.model = helper.make_model(
            helper.make_graph([], "marvin", [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="marvin-tools",
        )
        self.graph = self.model.graph
        self.names = Counter(reserved)
        self.stem = ""  # Of the names of new nodes.
        self.batch_size = 0
        self.bytes = 0

    def new_name(self, wanted: str) -> str:
        name = wanted
        while self.names[name]:
            self.names[wanted] += 1
            name = f"{wanted}_{self.names[wanted]}"
        self.names[name] = 1
        return name

    def constant(self, values: ArrayLike, dtype: type = np.float32, name: str = "") -> str:
        array: Any = np.asarray(values, dtype)
        self.bytes += array.nbytes
        if self.bytes > MOST_BYTES:
            raise Error("the weights are larger than the 2 GB that an ONNX file can hold")
        name = self.new_name(name or f"{self.stem}.constant")
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def integers(self, values: ArrayLike) -> str:
        return self.constant(values, np.int64)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = self.new_name(f"{self.stem}/{operator}")
        self.graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def reshape(self, x: str, shape: Shape) -> str:
        return self.node("Reshape", x, self.integers([-1, *shape[1:]]))

    def block(self, x: str, spans: dict[int, tuple[int, int]]) -> str:
        """`spans` has a start and a size for some axes."""
        starts, ends = [start for start, _ in spans.values()], [start + size for start, size in spans.values()]
        return self.node("Slice", x, *map(self.integers, (starts, ends, list(spans))))

    def declared(self, response: Response) -> onnx.ValueInfoProto:
        items = "batch" if response.shape[0] == self.batch_size else f"{response.name}.items"
        return helper.make_tensor_value_info(response.name, onnx.TensorProto.FLOAT, [items, *response.shape[1:]])

    def input(self, response: Response) -> str:
        self.batch_size = self.batch_size or response.shape[0]
        name = response.name if all(entry.name != response.name for entry in self.graph.input) else ""
        self.graph.input.append(self.declared(Response(name or self.new_name(response.name), response.shape)))
        return str(self.graph.input[-1].name)

    def output(self, x: str, response: Response) -> None:
        """One that overwrote an input in place cannot have its name."""
        is_free = all(entry.name != response.name for entry in self.graph.input)
        name = response.name if is_free else self.new_name(response.name)
        self.graph.node.append(helper.make_node("Identity", [x], [name]))
        self.graph.output.append(self.declared(Response(name, response.shape)))
