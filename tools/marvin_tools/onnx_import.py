"""The walk over an ONNX graph that turns it into a net."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from .files import Error
from .nets import Net, Response
from .onnx_graph import FLOATS, Graph, operator
from .onnx_node import Node, require
from .onnx_operators import OPERATORS
from .tensors import Shape


@dataclass(frozen=True)
class Normalization:
    """Of pixels in 0..1, for each channel or for all, as torchvision and timm state it."""

    mean: Sequence[float]
    deviation: Sequence[float]

    def apply(self, net: Net, pixels: Response) -> Response:
        if not {len(self.mean), len(self.deviation)} <= {1, pixels.shape[1]}:
            raise Error(f"--normalize needs one number, or one for each of the model's {pixels.shape[1]} channels")
        per_channel = (-1,) + (1,) * (len(pixels.shape) - 2)
        mean, deviation = np.reshape(self.mean, per_channel), np.reshape(self.deviation, per_channel)
        return net.add_affine("normalize", pixels, 1 / (255 * deviation), -mean / deviation)


def input_shape(entry: onnx.ValueInfoProto, given: Shape | None) -> Shape:
    tensor = entry.type.tensor_type
    if tensor.elem_type not in FLOATS:
        raise Error(f"the input {entry.name!r} does not hold floating-point numbers")
    declared = [size.dim_value or size.dim_param or "?" for size in tensor.shape.dim]
    if len(declared) < 2:
        raise Error(f"the input {entry.name!r} is {declared}; it needs axes for items and channels")
    if given and len(given) != len(declared):
        raise Error(f"--shape is {list(given)}, but the input {entry.name!r} is {declared}")
    # Constants in the graph may hold the batch size that it was exported with.
    shape = (max(1, tensor.shape.dim[0].dim_value), *(given or [size.dim_value for size in tensor.shape.dim])[1:])
    if min(shape) < 1:
        raise Error(f"the input {entry.name!r} is {declared}; give its size with --shape N,C,..")
    return shape


def translate(node: Node) -> None:
    made = OPERATORS[node.kind](node)
    results = made if isinstance(made, list) else [made]
    if any(min(result.shape) < 1 for result in results):
        raise Error(f"its output would be empty, from the input {list(node.x.shape)}")
    for name in node.proto.output[len(results) :]:
        require(not node.graph.readers[name], f"its output {name!r}")
    node.graph.values.update(zip(node.proto.output, results, strict=False))


def import_model(model: onnx.ModelProto, shape: Shape | None, normalization: Normalization | None) -> Net:
    graph, net = Graph(model), Net()
    varying = graph.varying_nodes()
    if lacking := Counter(operator(node) for node in varying if operator(node) not in OPERATORS):
        listed = ", ".join(f"{name} (used {count}x)" for name, count in sorted(lacking.items()))
        raise Error(f"Marvin has no layer for these operators: {listed}")
    if len(graph.inputs) != 1 and (shape or normalization):
        raise Error(f"--shape and --normalize are for a model with one input, and this has {len(graph.inputs)}")

    for entry in graph.inputs:
        data = net.add_input("data" if len(graph.inputs) == 1 else entry.name, input_shape(entry, shape))
        net.layers[-1]["dim"] = shape or data.shape
        graph.values[entry.name] = normalization.apply(net, data) if normalization else data
    varying_ids = set(map(id, varying))
    for proto in graph.nodes:
        try:
            if id(proto) in varying_ids:
                translate(Node(proto, graph, net))
            else:
                graph.fold(proto)
        except (ValueError, TypeError, RuntimeError) as error:
            raise Error(f"{proto.op_type} node {proto.name or proto.output[0]!r}: {error}") from error

    for name in graph.outputs:
        result = graph.values[name]
        if not isinstance(result, Response):
            raise Error(f"the output {name!r} does not depend on the input")
        if result.name in net.inputs + net.outputs:  # A second name needs a copy.
            result = net.add_reshape(name, result, result.shape)
        net.outputs.append(result.name)
    for old, name in zip(list(net.outputs), graph.outputs, strict=True):
        net.rename_response(old, name)
    return net
