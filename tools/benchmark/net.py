"""A net file as a list of nodes with known shapes, and the one walk over them that both peers use."""

import json
import math
import re
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from .node import Array, Layer, Node, Shape, connect, lacking


def read_layers(path: Path, phase: str) -> list[Layer]:
    """The layers of one phase, the data layer first."""
    strings_or_comments = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
    layers = json.loads(strings_or_comments.sub(lambda match: match[1] or "", path.read_text("utf-8-sig")))["layers"]
    defaults = {"MemoryData": "Training", "DiskData": "Training", "ImageData": "Training", "PlaceHolderData": "Testing"}
    return [layer for layer in layers if phase in layer.get("phase", defaults.get(layer["type"], phase))]


class Net:
    """What training needs for its losses, or inference for the last response.

    Each output of the data layer is a node of kind Data and the given shape, until a layer takes it as Classes,
    Similarity or Flags.
    """

    def __init__(self, path: Path, shape: Shape, trains: bool) -> None:
        self.trains, self.shape = trains, shape
        self.phase = "Training" if trains else "Testing"
        self.data_layer, *self.layers = read_layers(path, self.phase)
        if "in" in self.data_layer:
            raise ValueError(f"{path} has no data layer for {self.phase}")
        self._all = [Node("Data", self.data_layer, [], shape) for _ in self.data_layer["out"]]
        sources = {name: place for place, name in enumerate(self.data_layer["out"])}
        places, self.results = dict(sources), []
        for layer in self.layers:
            inputs = [places[name] for name in layer.get("in", [])]
            if layer["type"] != "Loss":
                places.update(zip(layer["out"], self._add_layer(layer, inputs), strict=True))
                self.last_response: str = layer["out"][-1]
            elif trains:
                self.results.append(self._add_loss(layer, inputs))
        if trains and not self.results:
            raise ValueError(f"{path} has no loss to train")
        self.results = self.results or [places[self.last_response]]

        needed = set(self.results)
        for place in reversed(range(len(self._all))):
            if place in needed:
                needed.update(self._all[place].inputs)
        self.sources = {name: place for name, place in sources.items() if place in needed}
        self.inputs = {name: self._all[place] for name, place in self.sources.items()}
        self.nodes = {place: self._all[place] for place in sorted(needed) if place >= len(sources)}
        self.kinds = {node.kind for node in self.nodes.values()}

    def _add(self, node: Node) -> int:
        self._all.append(node)
        return len(self._all) - 1

    def _connect(self, layer: Layer, inputs: list[int]) -> int:
        return self._add(connect(layer, inputs, [self._all[place].shape for place in inputs]))

    def _take_as(self, kind: str, shape: Shape, place: int, reader: Layer) -> int:
        while self._all[place].kind == "Reshape":
            place = self._all[place].inputs[0]
        if self._all[place].inputs:
            raise lacking(reader, f"with {kind.lower()} that another layer computes")
        self._all[place].kind, self._all[place].shape = kind, shape
        return place

    def _add_layer(self, layer: Layer, inputs: list[int]) -> list[int]:
        if layer["type"] == "LSTM":
            inputs[1] = self._take_as("Flags", self._all[inputs[0]].shape[:2], inputs[1], layer)
        if len(layer["out"]) == 1:
            return [self._connect(layer, inputs)]
        if len(inputs) != len(layer["out"]) or layer["type"] in ("BatchNormalization", "Reshape"):
            raise lacking(layer, "with several outputs")
        if not self.trains:  # Only the tower of the last response is needed.
            return [self._connect(layer, [place]) for place in inputs]
        whole = self._connect(layer, [self._stack(layer, inputs)])
        items, *sizes = self._all[whole].shape
        each = items // len(inputs)
        return [self._add(Node("Part", layer, [whole], (each, *sizes), first_item=i)) for i in range(0, items, each)]

    def _stack(self, layer: Layer, towers: list[int]) -> int:
        """Towers that share weights run fastest as one batch."""
        first = self._all[towers[0]]
        shape = (first.shape[0] * len(towers), *first.shape[1:])
        if any(self._all[place].shape != first.shape for place in towers):
            raise lacking(layer, "with inputs of several shapes")
        whole = towers[0] - 1  # A node's parts follow it.
        in_order = towers == list(range(towers[0], towers[0] + len(towers)))
        if in_order and first.inputs == [whole] and first.kind == "Part" and self._all[whole].shape == shape:
            return whole
        return self._add(Node("Stack", layer, towers, shape))

    def _add_loss(self, layer: Layer, inputs: list[int]) -> int:
        place = self._connect(layer, inputs)
        prediction = self._all[inputs[0]]
        items, _, *sizes = prediction.shape
        if self._all[place].kind == "Contrastive":
            inputs[2] = self._take_as("Similarity", (items,), inputs[2], layer)
        elif prediction.kind == "Softmax":  # The peers compute the loss from the logits.
            inputs[:] = prediction.inputs[0], self._take_as("Classes", (items, *sizes), inputs[1], layer)
            self.classes = prediction.shape[1]
        else:
            raise lacking(layer, "without a Softmax before it")
        return place

    def walk(
        self, operations: Mapping[str, Callable[..., Array]], weights: Mapping[str, Array], batch: Mapping[str, Array]
    ) -> Array:
        """The weighted sum of the losses, or the last response. An operation takes the node, inputs and weights."""
        values = {place: batch[name] for name, place in self.sources.items()}
        for place, node in self.nodes.items():
            own = {name[len(node.layer["name"]) + 1 :].replace(".", "_"): weights[name] for name in node.parameters}
            values[place] = operations[node.kind](node, *[values[source] for source in node.inputs], **own)
        if self.trains:
            return sum([values[place] * self.nodes[place].layer.get("loss_weight", 1) for place in self.results])
        return values[self.results[0]]

    def random_weights(self) -> dict[str, Array]:
        """The same in every process, exact in half, and scaled so that responses neither vanish nor overflow."""
        weights = {}
        for node in self.nodes.values():
            for name, shape in node.parameters.items():
                draws: Array = generator(name).random(shape, np.float32) * 2 - 1
                if len(shape) > 1:
                    draws *= math.sqrt(6 / math.prod(shape[1:]))
                else:
                    draws = {"weight": 0.7, "running_var": 1}.get(name.rsplit(".", 1)[1], 0) + draws / 8
                weights[name] = draws.astype(np.float16)
        return weights

    def random_batch(self) -> dict[str, Array]:
        """The first item is the same at every batch size. No sequence restarts, as cuDNN's LSTM could not do that."""

        def draw(name: str, node: Node) -> Array:
            if node.kind == "Data":
                return (generator(name).random(node.shape, np.float32) * 2 - 1).astype(np.float16)
            if node.kind == "Flags":
                return np.ones(node.shape, np.int32)
            return generator(name).integers(self.classes if node.kind == "Classes" else 2, size=node.shape, dtype="i4")

        return {name: draw(name, node) for name, node in self.inputs.items()}

    def checked_items(self) -> int:
        """How many items of a batch give outputs to compare: one, unless items depend on each other."""
        return self.shape[0] if self.kinds & {"LSTM", "Reshape"} else 1


def generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
