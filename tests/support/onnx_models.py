"""Small ONNX models, from the text of their nodes."""

import re
from pathlib import Path

import numpy as np
import onnx


def write_model(path: Path, shape: tuple, nodes: str, opset: int = 20, **constants: object) -> None:
    """The input is x, with a free batch size. The outputs are y, y2 and so on.

    A tuple among the constants is the shape of random numbers. Other values stand for themselves.
    """
    random = np.random.default_rng(0)
    outputs = sorted(set(re.findall(r"\by\d?\b", nodes)))
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": {opset}, "custom": 1]>
        test (float[N, {",".join(map(str, shape))}] x) => ({", ".join(f"float[] {name}" for name in outputs)})
        {{ {nodes} }}""")
    for name, value in constants.items():
        array = random.normal(0, 0.5, value) if isinstance(value, tuple) else np.array(value)
        array = abs(array) + 0.5 if name.startswith("variance") else array
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    for output in model.graph.output:  # The checker wants a shape, of any rank.
        output.type.tensor_type.shape.dim.add()
    onnx.save(model, path)


def write_classifier(path: Path, size: int, stride: int) -> None:
    """A residual net of seven classes."""
    nodes = f"""
        a = Conv<strides=[{stride}, {stride}], pads=[1, 1, 1, 1]>(x, stem)
        b = BatchNormalization(a, variance, shift, shift, variance)
        c = Relu(b)
        narrow = Conv(c, squeeze)
        d = Conv<pads=[1, 1, 1, 1]>(narrow, inner)
        e = BatchNormalization(d, variance, shift, shift, variance)
        f = Add(e, c)
        g = Relu(f)
        h = GlobalAveragePool(g)
        i = Flatten(h)
        y = Gemm<transB=1>(i, last, bias)"""
    weights = {"stem": (16, 3, 3, 3), "squeeze": (8, 16, 1, 1), "inner": (16, 8, 3, 3), "last": (7, 16), "bias": (7,)}
    write_model(path, (3, size, size), nodes, variance=(16,), shift=(16,), **weights)
