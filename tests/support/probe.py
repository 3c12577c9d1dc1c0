"""Measures the responses and gradients of a few layers through the command line, and checks them."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from support.commands import Marvin, registry
from support.compare import TOLERANCE, assert_close
from support.files import Tensors
from support.nets import PLAIN_DESCENT, Layer, memory_data, squared_error

# A gradient is read as a change of float weights; a large step keeps it above their rounding.
RATE = 64
SEED = ("--seed", 7)


@dataclass(frozen=True)
class Case:
    """Layers that start from Variables and from `data`: responses, such as labels, that take no gradient."""

    layers: list[Layer]
    data: Tensors = field(default_factory=dict)

    def responses(self) -> list[str]:
        return list(dict.fromkeys(name for layer in self.layers for name in layer.get("out", [])))

    def loose_ends(self) -> list[str]:
        """The responses that no layer reads."""
        ends: list[str] = []
        for layer in self.layers:
            ends = [name for name in ends if name not in layer.get("in", [])] + layer.get("out", [])
        return ends


def coarse(*shape: int, seed: int = 0) -> np.ndarray:
    """Random multiples of 1/2 in [-2, 2]."""
    return (np.random.default_rng(seed).integers(-4, 5, shape) / 2).astype(np.float32)


def labels(classes: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, classes, shape).astype(np.float32)


def is_parameter(name: str) -> bool:
    """False for statistics that a layer saves beside its parameters."""
    return name.endswith((".weight", ".bias"))


def with_plain_bias_rate(layer: Layer) -> Layer:
    """Biases move at twice the rate by default."""
    keys = {attribute["key"] for attribute in registry()[layer["type"]]["attributes"]}
    return layer | {"bias_lr_mult": 1} if "bias_lr_mult" in keys else layer


class Probe:
    """Completes a case into a net: each loose end gets a squared error against a random target."""

    def __init__(self, marvin: Marvin, case: Case) -> None:
        self.marvin = marvin
        self.case = case
        self.reference = replace(marvin, precision="double", device="cpu")

        # Shapes are known only once the net has run, so at first each end stands in for its own target.
        ends = case.loose_ends()
        self._write_net(case.data, [squared_error(f"{end} {end}") for end in ends])
        self.weights = self._draw(self.reference.train(*SEED, "--set", "train.max_iter=0"))
        marvin.write_weights(self.weights)
        outputs = self.reference.extract(ends) if ends else {}
        targets = {f"{end}_target": coarse(*outputs[end].shape, seed=100 + i) for i, end in enumerate(ends)}
        self._write_net(case.data | targets, [squared_error(f"{end} {end}_target") for end in ends])

    def _write_net(self, data: Tensors, losses: list[Layer]) -> None:
        for name, array in data.items():
            self.marvin.write(f"{name}.tensor", array)
        sources = [memory_data(name, len(array)) for name, array in data.items()]
        layers = [with_plain_bias_rate(layer) for layer in self.case.layers]
        self.marvin.write_net(sources + layers + losses, **PLAIN_DESCENT, base_lr=RATE, max_iter=1)

    def _draw(self, filled: Tensors) -> Tensors:
        """Draws parameters that keep responses near unit size.

        One ReLU or max-pooling decision flipped by rounding moves a gradient by several percent. With continuous
        values that is rare in float and common in 16 bits. There the values lie on a coarse binary grid, on which two
        layers of sums are exact, so every implementation sees the same signs and the same ties.
        """
        random = np.random.default_rng(2)
        inputs = {f"{layer['name']}.weight" for layer in self.case.layers if layer["type"] == "Variable"}
        weights = dict(filled)
        for name in filter(is_parameter, filled):
            shape = filled[name].shape
            if name in inputs:
                steps, unit = 4, 1 / 2
            elif name.endswith(".bias"):
                steps, unit = 2, 1 / 4
            else:
                steps, unit = 1, 2.0 ** -round(math.log2(math.prod(shape[1:])) / 2)
            if self.marvin.precision in ("half", "bfloat16"):
                values = random.integers(-steps, steps + 1, shape).astype(np.float32)
            else:
                values = random.uniform(-steps, steps, shape).astype(np.float32)
            weights[name] = (values * unit).astype(np.float64)
        for name in (layer["name"] for layer in self.case.layers if layer["type"] == "BatchNormalization"):
            spread = coarse(*weights[f"{name}.weight"].shape).astype(np.float64) / 4
            weights |= {f"{name}.running_mean": spread, f"{name}.running_var": 1 + spread}
        return weights

    def _small_rate(self, flags: tuple[str, ...], weights: Tensors) -> float:
        """Moves no weight by over 1/4. Weights whose loss overflows half would not be saved."""
        _, gradients = self.train_once(self.reference, *flags, weights=weights)
        steepest = max((np.abs(gradient).max() for gradient in gradients.values()), default=0)
        return 2.0 ** math.floor(-math.log2(max(4 * steepest, 1 / RATE)))

    def train_once(self, marvin: Marvin, *flags: str, weights: Tensors | None = None) -> tuple[float, Tensors]:
        """The total loss in the Training phase, and its gradient for each parameter."""
        weights = weights or self.weights
        marvin.write_weights(weights, "start.marvin")
        rate, result = RATE, marvin.attempt("train", "net.json", "start.marvin", *SEED, *flags)
        if marvin.precision == "half" and "diverged" in result.err:
            rate = self._small_rate(flags, weights)
            result = marvin.attempt("train", "net.json", "start.marvin", *SEED, f"--set=train.base_lr={rate}", *flags)
        result.succeeded()
        trained = marvin.read_weights("out.marvin")
        factors = {layer["name"]: layer.get("loss_weight", 1) for layer in self.case.layers}
        rows = [row for row in marvin.log("train") if row["iteration"] == "0"]
        total = sum(float(row["loss"]) * factors.get(row["layer"], 1) for row in rows)
        return total, {name: (weights[name] - trained[name]) / rate for name in filter(is_parameter, weights)}


def check_finite_differences(marvin: Marvin, case: Case, tolerance: float = 1e-5) -> None:
    """Each gradient must predict the change of the reported loss along three random directions. Needs double."""
    step = 1e-7  # Small enough that crossing a kink is unlikely, and nine digits above the loss's rounding.
    probe = Probe(marvin, case)
    random = np.random.default_rng(3)
    _, gradients = probe.train_once(marvin)
    assert gradients

    def loss_at(name: str, offset: np.ndarray) -> float:
        return probe.train_once(marvin, weights=probe.weights | {name: probe.weights[name] + offset})[0]

    for name, gradient in gradients.items():
        directions = random.standard_normal((3, *gradient.shape))
        measured = [(loss_at(name, step * d) - loss_at(name, -step * d)) / (2 * step) for d in directions]
        assert_close([np.vdot(gradient, d) for d in directions], measured, tolerance, f"the gradient of {name}")


def check_against_reference(marvin: Marvin, case: Case) -> None:
    """Fused and unfused, the loss, gradients and responses must match the unfused double build on the CPU."""
    probe = Probe(marvin, case)
    tolerance = TOLERANCE[marvin.precision]
    expected_loss, expected_gradients = probe.train_once(probe.reference, "--no-fuse")
    expected_responses = probe.reference.extract(case.responses(), "--no-fuse")

    for variant, flags in (("unfused", ["--no-fuse"]), ("fused", [])):
        total, gradients = probe.train_once(marvin, *flags)
        assert_close(total, expected_loss, tolerance, f"the {variant} loss")
        for name, expected in expected_gradients.items():
            assert_close(gradients[name], expected, tolerance, f"the {variant} gradient of {name}")
        # Asking for the ends alone leaves the planner free to fuse; asking for all makes it keep what it would drop.
        for wanted in filter(None, (case.loose_ends(), case.responses())):
            for name, values in marvin.extract(wanted, *flags).items():
                assert_close(values, expected_responses[name], tolerance, f"{name} ({variant}, keeping {wanted})")
