"""Shorthand for the layers of a net file."""

from typing import Any

Layer = dict[str, Any]

# Solver settings under which one update is exactly `base_lr` times the gradient.
PLAIN_DESCENT = {"lr_policy": "LR_fixed", "momentum": 0, "weight_decay": 0, "test_iter": 0, "snapshot_iter": 0}


def layer(kind: str, inputs: str, outputs: str, **attributes: Any) -> Layer:
    """Responses are separated by spaces. The layer is named after its first output unless `name` is given."""
    responses = {key: names.split() for key, names in (("in", inputs), ("out", outputs)) if names}
    name = outputs.split()[0] if outputs else kind.lower()
    return {"type": kind, "name": name, **responses, **attributes}


def variable(name: str, *shape: int, **attributes: Any) -> Layer:
    """A layer of the test libraries that outputs its own parameter `<name>.weight`, exposing input gradients."""
    return layer("Variable", "", name, dim=list(shape), **attributes)


def memory_data(outputs: str, batch_size: int, **attributes: Any) -> Layer:
    """By default serves `<output>.tensor` in file order, in both phases."""
    defaults = {
        "file_data": [f"{name}.tensor" for name in outputs.split()],
        "phase": "TrainingTesting",
        "random": False,
    }
    return layer("MemoryData", "", outputs, batch_size=batch_size, **(defaults | attributes))


def convolution(inputs: str, outputs: str, num_output: int, window: Any, **attributes: Any) -> Layer:
    return layer("Convolution", inputs, outputs, num_output=num_output, window=window, **attributes)


def inner_product(inputs: str, outputs: str, num_output: int, **attributes: Any) -> Layer:
    return layer("InnerProduct", inputs, outputs, num_output=num_output, **attributes)


def pooling(inputs: str, outputs: str, window: Any, mode: str = "max", **attributes: Any) -> Layer:
    return layer("Pooling", inputs, outputs, window=window, mode=mode, **attributes)


def activation(inputs: str, outputs: str = "", mode: str = "ReLU") -> Layer:
    """In place unless `outputs` is given."""
    outputs = outputs or inputs
    return layer("Activation", inputs, outputs, name=f"{outputs.split()[0]}_{mode}", mode=mode)


def dropout(inputs: str, outputs: str = "", **attributes: Any) -> Layer:
    """In place unless `outputs` is given."""
    outputs = outputs or inputs
    return layer("Dropout", inputs, outputs, name=f"{outputs.split()[0]}_dropout", **attributes)


def softmax(inputs: str, outputs: str, **attributes: Any) -> Layer:
    return layer("Softmax", inputs, outputs, name=f"{outputs.split()[0]}_softmax", **attributes)


def loss(inputs: str, mode: str = "MultinomialLogistic_StableSoftmax", **attributes: Any) -> Layer:
    return layer("Loss", inputs, "", name=f"{inputs.split()[0]}_loss", mode=mode, **attributes)


def squared_error(inputs: str, **attributes: Any) -> Layer:
    return loss(inputs, "EuclideanSSE", **attributes)
