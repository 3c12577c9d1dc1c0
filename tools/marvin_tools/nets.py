"""A net in the making: its layers and weights, and the files that they become."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .files import replacing
from .tensors import Array, Shape, write_records

Layer: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Response:
    name: str
    shape: Shape


@dataclass
class Net:
    """Every layer writes a response of its own name, so any of them can be extracted."""

    layers: list[Layer] = field(default_factory=list)
    weights: dict[str, dict[str, Array]] = field(default_factory=dict)  # By layer, then by suffix.
    shapes: dict[str, Shape] = field(default_factory=dict)  # By response.
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    train: dict[str, Any] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)

    def new_name(self, wanted: str) -> str:
        """Commas and equals signs would keep a name off the command line, where train and test are the blocks."""
        name = stem = re.sub(r"[,=]", "_", wanted)
        count = 1
        while name in self.names or name in ("train", "test"):
            count += 1
            name = f"{stem}_{count}"
        self.names.add(name)
        return name

    def add(self, kind: str, name: str, inputs: list[Response], shape: Shape, /, **settings: Any) -> Response:
        name = self.new_name(name)
        reads = {"in": [response.name for response in inputs]} if inputs else {}
        self.layers.append({"type": kind, "name": name, **reads, "out": [name], **settings})
        self.shapes[name] = shape
        return Response(name, shape)

    def add_input(self, name: str, shape: Shape) -> Response:
        response = self.add("PlaceHolderData", name, [], shape, dim=shape)
        self.inputs.append(response.name)
        return response

    def add_reshape(self, name: str, x: Response, shape: Shape) -> Response:
        return self.add("Reshape", name, [x], shape, shape=[0, -1] if len(shape) == 2 else [0, *shape[1:]])

    def set_weights(self, layer: Response, **arrays: ArrayLike) -> None:
        self.weights.setdefault(layer.name, {}).update({key: np.asarray(a, np.float32) for key, a in arrays.items()})

    def add_affine(self, name: str, x: Response, scale: ArrayLike, shift: ArrayLike) -> Response:
        """x * scale + shift with fixed factors, as a frozen BatchNormalization, which testing folds away."""
        item = (1, *x.shape[1:])
        per_channel = item[:2] + (1,) * (len(item) - 2)
        is_spatial = np.broadcast_shapes(np.shape(scale), np.shape(shift), per_channel) == per_channel
        mode, shape = ("Spatial", per_channel) if is_spatial else ("PerActivation", item)
        y = self.add("BatchNormalization", name, [x], x.shape, mode=mode, epsilon=1e-20, train_me=False)
        scale, shift, zeros, ones = (np.broadcast_to(values, shape) for values in (scale, shift, 0, 1))
        self.set_weights(y, weight=scale, bias=shift, running_mean=zeros, running_var=ones)
        return y

    def rename_response(self, old: str, wanted: str) -> str:
        new = old if old == wanted else self.new_name(wanted)
        for names in self.outputs, *(layer.get(key, []) for layer in self.layers for key in ("in", "out")):
            names[:] = [new if name == old else name for name in names]
        self.shapes[new] = self.shapes[old]
        return new

    def save(self, net_file: Path, weight_file: Path) -> None:
        layers = ",\n".join(f"    {json.dumps(layer, ensure_ascii=False)}" for layer in self.layers)
        train = json.dumps(self.train, indent=2, ensure_ascii=False).replace("\n", "\n  ")
        blocks = (f'  "train": {train},\n' if self.train else "") + f'  "test": {{}},\n  "layers": [\n{layers}\n  ]'
        records = {f"{layer}.{key}": array for layer, own in self.weights.items() for key, array in own.items()}
        with replacing(net_file) as file:
            file.write(f"{{\n{blocks}\n}}\n".encode())
            # A weight file cannot be empty.
            write_records(weight_file, records or {"": np.zeros(1, np.float32)})
