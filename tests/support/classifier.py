"""A net small enough to redo in NumPy, for tests of everything around the layers."""

import numpy as np

from support.commands import Marvin
from support.files import Tensors
from support.nets import inner_product, loss, memory_data, softmax


class Classifier:
    """Writes net.json, init.marvin and the data of a softmax regression. Neither set fills its last batch."""

    def __init__(self, marvin: Marvin) -> None:
        random = np.random.default_rng(1)
        self.weights: Tensors = {
            "fc.weight": (random.integers(-64, 65, (3, 32)) / 256).astype(np.float32),
            "fc.bias": np.array([0.5, -0.25, 0.125], np.float32),
        }
        self.data = {
            "train": (random.integers(-32, 33, (10, 2, 4, 4)) / 16).astype(np.float32),
            "test": (random.integers(-32, 33, (7, 2, 4, 4)) / 16).astype(np.float32),
        }
        # Every third label is wrong, so accuracy is neither 0 nor 1 and shows which items were counted.
        self.labels = {
            part: (self.probabilities(data).argmax(1).ravel() + (np.arange(len(data)) % 3 == 1)) % 3
            for part, data in self.data.items()
        }
        self.layers = [
            memory_data(
                "data label", 4, name="trainSet", phase="Training", file_data=["train.tensor", "train_y.tensor"]
            ),
            memory_data("data label", 4, name="testSet", phase="Testing", file_data=["test.tensor", "test_y.tensor"]),
            inner_product("data", "fc", 3),
            softmax("fc", "prob"),
            loss("prob label"),
        ]
        marvin.write_net(self.layers, max_iter=5, base_lr=0.05, display_iter=2, test_iter=2, test_interval=2)
        marvin.write_weights(self.weights)
        for part, data in self.data.items():
            marvin.write(f"{part}.tensor", data)
            marvin.write(f"{part}_y.tensor", self.labels[part].astype(np.float32).reshape(-1, 1, 1, 1))

    def probabilities(self, data: np.ndarray, weights: Tensors | None = None) -> np.ndarray:
        weights = weights or self.weights
        odds = np.exp(data.reshape(len(data), -1).astype(np.float64) @ weights["fc.weight"].T + weights["fc.bias"])
        return (odds / odds.sum(1, keepdims=True))[:, :, None, None]

    def scores(self, part: str, weights: Tensors | None = None, items: slice = slice(None)) -> tuple[float, float]:
        """Mean loss and accuracy."""
        labels = self.labels[part][items]
        probabilities = self.probabilities(self.data[part][items], weights)[:, :, 0, 0]
        chosen = probabilities[np.arange(len(labels)), labels]
        return float(-np.log(chosen).mean()), float((probabilities.argmax(1) == labels).mean())
