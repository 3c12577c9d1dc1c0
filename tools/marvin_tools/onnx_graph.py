"""An ONNX graph, simplified for import: constants are folded, and every other value has a known shape."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from .files import Error
from .nets import Response
from .tensors import Array, Shape

FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
HARD_GATE = {"alpha": float(np.float32(1 / 6)), "beta": 0.5}
OLDEST_OPSET = 7  # Earlier ones broadcast by other rules.

Value: TypeAlias = Response | Array


def load(path: Path) -> onnx.ModelProto:
    try:
        onnx.checker.check_model(path.resolve(strict=True))
        return onnx.load(path, format="protobuf")
    except (DecodeError, onnx.checker.ValidationError) as error:
        raise Error(f"{path} is not a valid ONNX model: {str(error).splitlines()[0]}") from error


def operator(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    found = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {key: value.decode() if isinstance(value, bytes) else value for key, value in found.items()}


def with_gates_fused(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Exporters write SiLU and HardSwish as x * gate(x)."""
    gates: dict[frozenset[str], tuple[str, str]] = {}
    for node in nodes:
        is_hard = operator(node) == "HardSigmoid" and {"beta": 0.5, **attributes(node)} == HARD_GATE
        if is_hard or operator(node) == "Sigmoid":
            gates[frozenset((*node.input, *node.output))] = "HardSwish" if is_hard else "Swish", node.input[0]
    fused = []
    for node in nodes:
        gate = gates.get(frozenset(node.input)) if operator(node) == "Mul" else None
        fused.append(helper.make_node(gate[0], [gate[1]], node.output, node.name) if gate else node)
    return fused


class Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
        if self.opset < OLDEST_OPSET:
            raise Error(f"the model has opset {self.opset}; export it with {OLDEST_OPSET} or later")
        self.values: dict[str, Value] = {entry.name: numpy_helper.to_array(entry) for entry in model.graph.initializer}
        self.inputs = [entry for entry in model.graph.input if entry.name not in self.values]
        self.outputs: list[str] = [entry.name for entry in model.graph.output]
        self.readers = Counter(self.outputs)
        self.nodes: list[onnx.NodeProto] = []
        for node in reversed(with_gates_fused(model.graph.node)):
            if any(self.readers[name] for name in node.output):
                self.nodes.append(node)
                self.readers.update(name for name in node.input if name)
        self.nodes.reverse()
        self.inputs = [entry for entry in self.inputs if self.readers[entry.name]]
        batches = (size for entry in self.inputs for size in entry.type.tensor_type.shape.dim[:1])
        self.has_free_batch = any(size.dim_value < 1 for size in batches)
        self.makers = {name: node.op_type for node in self.nodes for name in node.output}
        self.normalized = {node.input[0] for node in self.nodes if node.op_type == "BatchNormalization"}

    def varying_nodes(self) -> list[onnx.NodeProto]:
        """Those that cannot be folded."""
        varying = {entry.name for entry in self.inputs}
        found = []
        for node in self.nodes:
            read = {"Shape": [], "CastLike": node.input[:1]}.get(node.op_type, node.input)
            is_plain = operator(node) == node.op_type and not any(item.HasField("g") for item in node.attribute)
            if not is_plain or node.op_type.startswith(("Random", "Bernoulli")) or varying.intersection(read):
                varying.update(name for name in node.output if name)
                found.append(node)
        return found

    def fold(self, node: onnx.NodeProto) -> None:
        known = {name: self.values[name] for name in node.input if name}
        feeds = {
            name: np.broadcast_to(np.float32(0), value.shape) if isinstance(value, Response) else value
            for name, value in known.items()
        }
        inputs, outputs = ([helper.make_empty_tensor_value_info(n) for n in names] for names in (feeds, node.output))
        evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets={"": self.opset})
        self.values.update(zip(node.output, map(np.asarray, evaluator.run(None, feeds)), strict=True))

    def output_shapes(self, node: onnx.NodeProto) -> list[Shape]:
        types, data = {}, {}
        for name in filter(None, node.input):
            value = self.values[name]
            if isinstance(value, Response) or value.dtype.kind == "f":
                types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, value.shape)
            else:
                types[name] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            if not isinstance(value, Response) and value.ndim <= 1:  # Sizes, axes and scales.
                data[name] = numpy_helper.from_array(value.astype(np.float32) if value.dtype.kind == "f" else value)
        schema = onnx.defs.get_schema(node.op_type, self.opset)
        try:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise Error(f"its inputs do not fit: {error}") from error
        shapes = [found[name].tensor_type.shape.dim for name in node.output if name in found]
        return [tuple(size.dim_value for size in shape) for shape in shapes]
