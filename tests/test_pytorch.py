"""Layers, losses and solvers against PyTorch in float64, forward and backward, on seeded random shapes.

A twin is a function from a Draw to a Case and to the same computation in PyTorch. That takes the Variables, data and
parameters by name, and gives the case's loose ends in order, or else its loss.
"""

import functools
import math

import numpy as np
import pytest
from support.commands import gpu_count, registry
from support.compare import TOLERANCE, assert_close
from support.marks import in_precisions, on_each_device
from support.nets import (
    PLAIN_DESCENT,
    activation,
    dropout,
    inner_product,
    layer,
    loss,
    memory_data,
    softmax,
    squared_error,
    variable,
)
from support.probe import Case, Probe, is_parameter

gpu_count()  # Loads the cuDNN that the build chose, before PyTorch can bring its own under the same name.
torch = pytest.importorskip("torch", reason="PyTorch is not installed, or does not load", exc_type=ImportError)
F = torch.nn.functional
schedulers = torch.optim.lr_scheduler
torch.set_num_threads(1)

pytestmark = [on_each_device, in_precisions("double")]
EXACT = TOLERANCE["double"]


class Draw:
    """Over seeds 0 to 8, every two of rank (1, 2, 3), channels (1, 3, many) and batch (1, 2, 5) meet once."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.rank = seed % 3 + 1
        self.channels = (1, 3, self.between(8, 20))[seed // 3]
        self.batch = (1, 2, 5)[(seed + seed // 3) % 3]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def one_of(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def per_axis(self, low, high):
        return [self.between(low, high) for _ in range(self.rank)]

    def shape(self, min_batch=1, min_channels=1):
        spatial = [self.one_of(5, 7, 9), *self.per_axis(5, 8)[1:]]
        return [max(self.batch, min_batch), max(self.channels, min_channels), *spatial]

    def labels(self, shape):
        return self.random.integers(0, shape[1], (shape[0], 1, *shape[2:])).astype(np.float64)


TWINS = {}


def twin(kind, *variants):
    def register(make):
        for variant in variants:
            TWINS[f"{kind}-{variant}"] = functools.partial(make, variant=variant)
        if not variants:
            TWINS[kind] = make
        return make

    return register


def single(kind, size, /, **attributes):
    return Case([variable("x", *size), layer(kind, "x", "y", **attributes)])


def of_rank(name, draw):
    return getattr(F, f"{name}{draw.rank}d")


def linear_filter(kind, function, draw, variant):
    shape = draw.shape()
    group = {"groups": draw.between(2, 3), "depthwise": shape[1]}.get(variant, 1)
    if variant == "groups":
        shape[1] = group * draw.one_of(shape[1], 8)
    outputs = group * draw.one_of(1, 3, 8)
    window, stride, padding = draw.per_axis(1, 3), draw.per_axis(1, 3), draw.per_axis(0, 2)
    dilation = [2, *draw.per_axis(1, 2)[1:]] if variant == "dilated" else [1] * draw.rank
    keys = {"window": window, "stride": stride, "padding": padding, "upscale": dilation, "group": group}
    case = single(kind, shape, num_output=outputs, bias_term=variant != "no-bias", **keys)

    def compute(v):
        bias = v["y.bias"].flatten() if variant != "no-bias" else None
        return of_rank(function, draw)(v["x"], v["y.weight"], bias, stride, padding, groups=group, dilation=dilation)

    return case, compute


FILTERS = ("plain", "no-bias", "groups", "depthwise", "dilated")
twin("Convolution", *FILTERS)(functools.partial(linear_filter, "Convolution", "conv"))
twin("Deconvolution", *FILTERS)(functools.partial(linear_filter, "Deconvolution", "conv_transpose"))


@twin("Convolution", "pairs")
def shared_convolution(draw, variant):
    first, second = draw.shape(), draw.shape(min_batch=3)
    subject = layer("Convolution", "a b", "y z", num_output=5, window=3)
    return (
        Case([variable("a", *first), variable("b", *second), subject]),
        lambda v: [of_rank("conv", draw)(v[x], v["y.weight"], v["y.bias"].flatten()) for x in "ab"],
    )


@twin("InnerProduct", "plain", "no-bias")
def fully_connected(draw, variant):
    return (
        single("InnerProduct", draw.shape(), num_output=draw.between(1, 20), bias_term=variant == "plain"),
        lambda v: F.linear(v["x"].flatten(1), v["y.weight"], v.get("y.bias"))[(..., *[None] * draw.rank)],
    )


def pool(draw, mode, x, *geometry, **options):
    if mode == "max":
        return of_rank("max_pool", draw)(x, *geometry, **options)
    return of_rank("avg_pool", draw)(x, *geometry, count_include_pad=mode == "average_include", **options)


@twin("Pooling", "max", "average_include", "average_exclude")
def pooling(draw, variant):
    window, rounding = draw.per_axis(2, 4), draw.one_of("ceil", "floor")
    padding = [draw.between(0, size // 2) for size in window]
    # With a longer stride the last window may start beyond the input, and PyTorch drops it.
    stride = [draw.between(1, size - border) for size, border in zip(window, padding, strict=True)]
    return (
        single("Pooling", draw.shape(), mode=variant, window=window, stride=stride, padding=padding, rounding=rounding),
        lambda v: pool(draw, variant, v["x"], window, stride, padding, ceil_mode=rounding == "ceil"),
    )


@twin("Pooling-global", "max", "average_include")
def global_pooling(draw, variant):
    shape = draw.shape()
    return single("Pooling", shape, mode=variant, **{"global": True}), lambda v: pool(draw, variant, v["x"], shape[2:])


ACTIVATIONS = {
    "ReLU": F.relu,
    "Sigmoid": torch.sigmoid,
    "TanH": torch.tanh,
    "LeakyReLU": lambda x: F.leaky_relu(x, 0.2),
    "ReLU6": F.relu6,
    "GELU": F.gelu,
    "SiLU": F.silu,
    "HardSwish": F.hardswish,
}


@twin("Activation", *ACTIVATIONS)
def nonlinearity(draw, variant):
    # Variables lie within 2 of zero; the product reaches the kinks at 3 and 6.
    shape = draw.shape(min_batch=2)
    layers = [
        variable("x", *shape),
        layer("ElementWise", "x gain", "wide", mode="ElementWise_MUL"),
        layer("Activation", "wide", "y", mode=variant, slope=0.2),
    ]
    return Case(layers, {"gain": np.full(shape, 4.0)}), lambda v: ACTIVATIONS[variant](4 * v["x"])


@twin("Softmax")
def probabilities(draw):
    return single("Softmax", draw.shape(min_channels=2)), lambda v: F.softmax(v["x"], 1)


@twin("LRN")
def local_response(draw):
    size = draw.between(1, 6)
    # A window of even size leans the other way in PyTorch.
    return (
        single("LRN", draw.shape(), local_size=size, alpha=0.7, beta=0.6, k=1.5),
        lambda v: F.local_response_norm(v["x"].flip(1), size, 0.7, 0.6, 1.5).flip(1),
    )


def batch_norm(mode, x, v, mean=None, variance=None, training=True):
    rows = x if mode == "Spatial" else x.flatten(1)
    scale, shift = v["y.weight"].flatten(), v["y.bias"].flatten()
    return F.batch_norm(rows, mean, variance, scale, shift, training, momentum=0.1, eps=1e-3).view_as(x)


@twin("BatchNormalization", "Spatial", "PerActivation")
def batch_normalization(draw, variant):
    shape = draw.shape(min_batch=1 if variant == "Spatial" else 3)
    return single("BatchNormalization", shape, mode=variant, epsilon=1e-3), lambda v: batch_norm(variant, v["x"], v)


@twin("GroupNormalization", "groups", "instance")
def group_normalization(draw, variant):
    shape, group = draw.shape(), draw.between(1, 3) if variant == "groups" else 0
    shape[1] *= group or 1
    return (
        single("GroupNormalization", shape, group=group, epsilon=1e-3),
        lambda v: F.group_norm(v["x"], group or shape[1], v["y.weight"].flatten(), v["y.bias"].flatten(), 1e-3),
    )


OPERATIONS = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "MUL": torch.mul,
    "DIV": torch.div,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}


def element_wise(draw, variant, broadcasts):
    shape = draw.shape()
    shapes = {name: [draw.one_of(size, 1) if broadcasts and name != "a" else size for size in shape] for name in "abc"}
    names = "abc"[: draw.between(2, 3)]
    subject = layer("ElementWise", " ".join(names), "y", mode=f"ElementWise_{variant}")
    # An operand that never wins would have no gradient to compare, so each also has a reader of its own.
    layers = [*(variable(name, *shapes[name]) for name in names), subject]
    layers += [activation(name, f"own_{name}", "TanH") for name in names]
    return Case(layers), lambda v: [
        functools.reduce(OPERATIONS[variant], [v[name] for name in names]),
        *(v[name].tanh() for name in names),
    ]


twin("ElementWise", *OPERATIONS)(functools.partial(element_wise, broadcasts=False))
twin("ElementWise-broadcast", *OPERATIONS)(functools.partial(element_wise, broadcasts=True))


@twin("ElementWise", "coefficients")
def weighted_sum(draw, variant):
    shape = draw.shape()
    subject = layer("ElementWise", "a b k", "y", mode="ElementWise_SUM", coeff=[0.5, -3], last_in_is_coeff=True)
    factors = draw.random.uniform(1, 2, (shape[0], 2, *[1] * draw.rank))

    def compute(v):
        k = v["k"].view(2, shape[0], 1, *[1] * draw.rank)
        return 0.5 * k[0] * v["a"] - 3 * k[1] * v["b"]

    return Case([variable("a", *shape), variable("b", *shape), subject], {"k": factors}), compute


@twin("ElementWise", "EQL")
def equality(draw, variant):
    shape = draw.shape()
    a, b = draw.random.integers(0, 2, (2, *shape)).astype(np.float64)
    b.flat[0] = a.flat[0]
    layers = [
        variable("x", *shape),
        layer("ElementWise", "a b", "same", mode="ElementWise_EQL"),
        layer("ElementWise", "x same", "y", mode="ElementWise_MUL"),
    ]
    return Case(layers, {"a": a, "b": b}), lambda v: v["x"] * torch.eq(v["a"], v["b"])


@twin("Concat")
def concatenation(draw):
    batch, channels, *spatial = draw.shape()
    widths = {"a": channels, "b": draw.one_of(1, 8), "c": draw.between(1, 12)}
    layers = [*(variable(name, batch, width, *spatial) for name, width in widths.items())]
    return Case([*layers, layer("Concat", "a b c", "y")]), lambda v: torch.cat([v[name] for name in widths], 1)


@twin("Reshape")
def reshape(draw):
    shape = draw.shape()
    return single("Reshape", shape, shape=[0, shape[2], -1, 1]), lambda v: v["x"].reshape(shape[0], shape[2], -1, 1)


@twin("Permute")
def permute(draw):
    order = [0, *(draw.random.permutation(draw.rank + 1) + 1).tolist()]
    return single("Permute", draw.shape(), order=order), lambda v: v["x"].permute(order)


@twin("Slice")
def split(draw):
    shape, axis, sizes = draw.shape(), draw.between(1, draw.rank + 1), [draw.between(1, 9) for _ in range(3)]
    shape[axis] = sum(sizes)
    subject = layer("Slice", "x", "a b c", axis=axis, sizes=sizes)
    return Case([variable("x", *shape), subject]), lambda v: v["x"].split(sizes, axis)


def region(starts, sizes):
    return tuple(slice(int(start), int(start) + size) for start, size in zip(starts, sizes, strict=True))


@twin("Crop", "centred", "placed")
def crop(draw, variant):
    shape = draw.shape()
    sizes = [draw.between(1, size) for size in shape[1:]]
    slack = np.subtract(shape[1:], sizes)
    starts = (slack // 2).tolist() if variant == "centred" else [draw.between(0, room) for room in slack]
    keys = {"start": starts} if variant == "placed" else {}
    return single("Crop", shape, shape=sizes, **keys), lambda v: v["x"][(slice(None), *region(starts, sizes))]


@twin("Upsample", "nearest", "linear")
def upsample(draw, variant):
    scale = draw.per_axis(1, 3)
    mode = "nearest" if variant == "nearest" else ("linear", "bilinear", "trilinear")[draw.rank - 1]
    return (
        single("Upsample", draw.shape(), mode=variant, scale=scale),
        lambda v: F.interpolate(v["x"], scale_factor=[float(factor) for factor in scale], mode=mode),
    )


@twin("ROI")
def region_of_interest(draw):
    draw.rank = max(draw.rank, 2)
    shape = draw.shape()
    sizes = [draw.between(1, size) for size in shape[1:]]
    starts = draw.random.integers(0, np.subtract(shape[1:], sizes) + 1, (shape[0], len(sizes)))
    return (
        Case([variable("x", *shape), layer("ROI", "x starts", "y", shape=sizes)], {"starts": starts.astype(float)}),
        lambda v: torch.stack([item[region(start, sizes)] for item, start in zip(v["x"], starts, strict=True)]),
    )


@twin("ROIPooling")
def region_pooling(draw):
    draw.rank = max(draw.rank, 2)
    shape = draw.shape()
    # Bin edges are rounded from floating point, which is exact when the divisor is a power of two.
    pooled = [draw.one_of(1, 2, 4) for _ in shape[2:]]
    items = draw.random.integers(0, shape[0], 4)
    ends = np.sort(draw.random.integers(0, np.array(shape[2:])[:, None], (4, draw.rank, 2)))
    boxes = np.column_stack([items, 2.0 * ends.reshape(4, -1)])

    def compute(v):
        parts = [
            v["x"][item][(slice(None), *(slice(a, e + 1) for a, e in box))]
            for item, box in zip(items, ends, strict=True)
        ]
        return torch.stack([of_rank("adaptive_max_pool", draw)(part, pooled) for part in parts])

    subject = layer("ROIPooling", "x boxes", "y", shape=pooled, spatial_scale=0.5)
    return Case([variable("x", *shape), subject], {"boxes": boxes}), compute


@twin("LSTM", "plain", "static-input")
def lstm(draw, variant):
    steps, streams, hidden = draw.between(2, 5), draw.batch, draw.one_of(1, 3, 8, 11)
    flags = (draw.random.random((steps, streams, 1)) < 0.7).astype(np.float64)
    flags[1, 0] = 1
    static = [variable("z", streams, 3, 1)] if variant == "static-input" else []
    subject = layer("LSTM", "x flags z" if static else "x flags", "y", num_output=hidden)

    def reordered(rows):
        entry, forget, output, candidate = rows.chunk(4)
        return torch.cat([entry, forget, candidate, output])

    def compute(v):
        x, weight = v["x"], v["x_transform.weight"]
        if static:
            x = torch.cat([x, v["z"][:, :, 0].expand(steps, -1, -1)], 2)
            weight = torch.cat([weight, v["W_xc_x_static.weight"]], 1)
        parameters = [reordered(rows) for rows in (weight, v["transform.weight"], v["x_transform.bias"])]
        h = c = x.new_zeros(streams, hidden)
        outputs = []
        for step, keep in zip(x, v["flags"], strict=True):
            h, c = torch.lstm_cell(step, (keep * h, keep * c), *parameters, x.new_zeros(4 * hidden))
            outputs.append(h)
        return torch.cat(outputs)[:, :, None]

    return Case([variable("x", steps, streams, draw.channels), *static, subject], {"flags": flags}), compute


def classification(draw, mode, **keys):
    shape = draw.shape(min_channels=2)
    layers = [variable("x", *shape), softmax("x", "p"), loss("p label", mode, **keys)]
    return Case(layers, {"label": draw.labels(shape)})


def cross_entropy(v, **options):
    """PyTorch's mean would divide by the weights, where Marvin's divides by the count."""
    return F.cross_entropy(v["x"], v["label"][:, 0].long(), reduction="none", **options).mean()


@twin("Loss", "MultinomialLogistic_StableSoftmax", "MultinomialLogistic")
def multinomial(draw, variant):
    weights = draw.random.uniform(0.5, 2, max(draw.channels, 2))
    case = classification(draw, variant, loss_weights=weights.tolist(), loss_weight=0.3)
    return case, lambda v: 0.3 * cross_entropy(v, weight=torch.tensor(weights))


@twin("Loss", "ignore-and-smooth")
def smoothed_multinomial(draw, variant):
    case = classification(draw, "MultinomialLogistic_StableSoftmax", ignore_label=255, label_smoothing=0.1)
    case.data["label"].flat[::3] = 255
    return case, lambda v: cross_entropy(v, ignore_index=255, label_smoothing=0.1)


@twin("Loss", "likelihood-without-softmax")
def likelihood(draw, variant):
    shape = draw.shape()
    layers = [variable("x", *shape), activation("x", "p", "Sigmoid"), loss("p label", "MultinomialLogistic")]
    return Case(layers, {"label": draw.labels(shape)}), lambda v: F.nll_loss(
        F.logsigmoid(v["x"]), v["label"][:, 0].long()
    )


def one_hot(v):
    return torch.zeros_like(v["x"]).scatter(1, v["label"].long(), 1.0)


@twin("Loss", "Dice")
def dice(draw, variant):
    def compute(v):
        p, t = F.softmax(v["x"], 1).flatten(2), one_hot(v).flatten(2)
        return 1 - ((2 * (p * t).sum(2) + 1) / (p.sum(2) + t.sum(2) + 1)).mean()

    return classification(draw, variant), compute


@twin("Loss", "HingeL1", "HingeL2")
def hinge(draw, variant):
    shape, power = draw.shape(min_channels=2), int(variant[-1])
    return (
        Case([variable("x", *shape), loss("x label", variant)], {"label": draw.labels(shape)}),
        lambda v: (F.relu(1 - (2 * one_hot(v) - 1) * v["x"]) ** power).sum(1).mean(),
    )


POINTWISE = {
    "SmoothL1": lambda x, target: F.smooth_l1_loss(x, target, reduction="none"),
    "EuclideanSSE": lambda x, target: F.mse_loss(x, target, reduction="none") / 2,
    "SigmoidCrossEntropy": lambda x, target: F.binary_cross_entropy_with_logits(x, target, reduction="none"),
}


@twin("Loss", *POINTWISE)
def pointwise(draw, variant):
    shape = draw.shape()
    case = Case([variable("x", *shape), loss("x target", variant)], {"target": draw.random.random(shape)})
    return case, lambda v: POINTWISE[variant](v["x"], v["target"]).mean()


@twin("Loss-weighted", "SmoothL1", "EuclideanSSE")
def weighted_pointwise(draw, variant):
    shape = draw.shape()
    data = {"target": draw.random.random(shape), "w": draw.random.uniform(0.5, 2, shape)}
    return (
        Case([variable("x", *shape), loss("x target w", variant)], data),
        lambda v: (POINTWISE[variant](v["w"] * v["x"], v["w"] * v["target"]) / v["w"]).mean(),
    )


@twin("Loss", "Contrastive")
def contrastive(draw, variant):
    shape = draw.shape()
    margin = 1.65 * math.sqrt(math.prod(shape[1:]))  # The usual distance, so that pairs fall on both sides of it.
    similar = np.resize([1.0, 0, 0, 0.25, 0], (shape[0], 1, *[1] * draw.rank))

    def compute(v):
        y, distance = v["similar"].flatten(), (v["a"] - v["b"]).flatten(1).norm(dim=1)
        # Equal to the distance, but its gradient divides by distance + 1e-4, as the original's does.
        damped = distance.detach() + (distance - distance.detach()) * (distance / (distance + 1e-4)).detach()
        return (y * distance**2 + (1 - y) * F.relu(margin - damped) ** 2).mean() / 2

    layers = [variable("a", *shape), variable("b", *shape), loss("a b similar", variant, margin=margin)]
    return Case(layers, {"similar": similar}), compute


def tensors(arrays):
    return {name: torch.tensor(array, requires_grad=is_parameter(name)) for name, array in arrays.items()}


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("name", TWINS)
def test_layer(marvin, name, seed):
    case, compute = TWINS[name](Draw(seed))
    probe = Probe(marvin, case)
    # Without running statistics, BatchNormalization computes the same in both phases.
    marvin.write_weights({name: values for name, values in probe.weights.items() if is_parameter(name)})
    v = tensors(probe.weights | case.data)
    v |= {each["name"]: v[f"{each['name']}.weight"] for each in case.layers if each["type"] == "Variable"}

    total = result = compute(v)
    if ends := case.loose_ends():
        expected = dict(zip(ends, [result] if torch.is_tensor(result) else result, strict=True))
        for end, values in marvin.extract(ends).items():
            assert_close(values, expected[end].detach().numpy(), EXACT, end)
        targets = {end: torch.tensor(marvin.read(f"{end}_target.tensor")).double() for end in ends}
        total = sum(F.mse_loss(expected[end], targets[end]) / 2 for end in ends)
    total.backward()

    found, gradients = probe.train_once(marvin)
    assert_close(found, total.item(), EXACT, "the loss")
    for parameter, gradient in gradients.items():
        assert_close(gradient, v[parameter].grad.numpy(), EXACT, f"the gradient of {parameter}")


def test_every_layer_and_mode_has_a_twin(marvin):
    covered = {(each["type"], each.get("mode")) for make in TWINS.values() for each in make(Draw(4))[0].layers}
    for kind, entry in registry().items():
        if entry["inputs"][0] > 0 and kind != "Dropout":
            modes = [mode for each in entry["attributes"] if each["key"] == "mode" for mode in each["choices"]]
            assert kind in dict(covered)
            assert len(modes) < 2 or {(kind, mode) for mode in modes} <= covered


@pytest.mark.parametrize("seed", range(9))
def test_dropout_given_its_mask(marvin, seed):
    probe = Probe(marvin, Case([variable("x", *Draw(seed).shape(min_batch=4)), dropout("x", "y", dropout_rate=0.3)]))
    found, gradients = probe.train_once(marvin)
    x, kept = tensors(probe.weights)["x.weight"], torch.tensor(gradients["x.weight"] != 0)
    total = F.mse_loss(x * kept / 0.7, torch.tensor(marvin.read("y_target.tensor")).double()) / 2
    total.backward()
    assert not kept.all()
    assert_close(found, total.item(), EXACT, "the loss")
    assert_close(gradients["x.weight"], x.grad.numpy(), EXACT)


@pytest.mark.parametrize("top_k", [1, 3])
def test_accuracy(marvin, top_k):
    case = classification(Draw(8), "MultinomialLogistic_StableSoftmax", top_k=top_k)
    probe = Probe(marvin, case)
    probe.train_once(marvin)
    best = torch.tensor(probe.weights["x.weight"]).topk(top_k, 1).indices.numpy()
    assert_close(float(marvin.log("train")[0]["accuracy"]), (best == case.data["label"]).any(1).mean(), EXACT)


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("mode", ["Spatial", "PerActivation"])
def test_running_statistics(marvin, mode, seed):
    draw, steps = Draw(seed), 4
    shape = draw.shape(min_batch=1 if mode == "Spatial" else 2)
    batches = draw.random.normal(1, 2, (steps, *shape))
    marvin.write("x.tensor", np.concatenate(batches))
    subject = layer("BatchNormalization", "x", "y", mode=mode, epsilon=1e-3)
    marvin.write_net([memory_data("x", shape[0]), subject, squared_error("y x")], **PLAIN_DESCENT, max_iter=steps)

    def observe_and_compare(weights, mass):
        for x in torch.tensor(batches):
            batch_norm(mode, x, tensors(weights), mean, variance)
        for name, running in (("y.running_mean", mean), ("y.running_var", variance)):
            running /= mass
            assert_close(weights[name].ravel(), running.numpy(), EXACT, name)

    # An average that starts from zero, divided by the weight of what it has seen, has no start-up bias.
    trained = marvin.train()
    mean, variance = torch.zeros(2, trained["y.weight"].size, dtype=torch.float64)
    observe_and_compare(trained, 1 - 0.9**steps)

    expected = batch_norm(mode, torch.tensor(np.concatenate(batches)), tensors(trained), mean, variance, training=False)
    assert_close(marvin.extract(["y"], weights="out.marvin")["y"], expected.detach().numpy(), EXACT)

    observe_and_compare(marvin.train("out.marvin"), 1)


@pytest.mark.parametrize("mode", ["Spatial", "PerActivation"])
def test_frozen_batch_normalization_trains_on_its_statistics(marvin, mode):
    probe = Probe(marvin, single("BatchNormalization", Draw(4).shape(), mode=mode, epsilon=1e-3, train_me=False))
    names, weights = ("y.running_mean", "y.running_var"), probe.weights
    found, gradients = probe.train_once(marvin)
    v = tensors(weights)
    y = batch_norm(mode, v["x.weight"], v, *(v[name].flatten() for name in names), training=False)
    total = F.mse_loss(y, torch.tensor(marvin.read("y_target.tensor")).double()) / 2
    total.backward()
    assert_close(found, total.item(), EXACT, "the loss")
    assert_close(gradients["x.weight"], v["x.weight"].grad.numpy(), EXACT)
    assert all(np.array_equal(marvin.read_weights("out.marvin")[name], weights[name]) for name in names)


STEPS = 8
DECAY = {"weight_decay": 0.03}
ADAM = {"momentum": 0.8, "momentum2": 0.95, "delta": 1e-3}

# The "train" block, and PyTorch's optimiser with its arguments.
SOLVERS = {
    "SGD": ({"momentum": 0.8}, "SGD", {"momentum": 0.8}),
    "NAG": ({"momentum": 0.8}, "SGD", {"momentum": 0.8, "nesterov": True}),
    "AdaGrad": ({"delta": 1e-3}, "Adagrad", {"eps": 1e-3}),
    "RMSprop": ({"rms_decay": 0.7, "delta": 1e-3}, "RMSprop", {"alpha": 0.7, "eps": 1e-3}),
    "AdaDelta": ({"momentum": 0.8, "delta": 1e-3}, "Adadelta", {"rho": 0.8, "eps": 1e-3}),
    "Adam": (ADAM, "Adam", {"betas": (0.8, 0.95)}),
    "AdamW": (ADAM, "AdamW", {"betas": (0.8, 0.95)}),
}


def check_training(marvin, train, optimise, schedule=None):
    """Trains two layers on three batches, here and in PyTorch."""
    random = np.random.default_rng(0)
    x, target = random.normal(size=(3, 5, 3, 7)), random.normal(size=(3, 5, 2, 1))
    shapes = {"a.weight": (9, 21), "a.bias": (9,), "b.weight": (2, 9), "b.bias": (2,)}
    start = {name: random.normal(0, 0.3, shape) for name, shape in shapes.items()}
    layers = [
        memory_data("x target", 5),
        inner_product("x", "a", 9, bias_lr_mult=1),
        activation("a", mode="TanH"),
        inner_product("a", "b", 2, bias_lr_mult=1),
        squared_error("b target"),
    ]
    marvin.write("x.tensor", np.concatenate(x))
    marvin.write("target.tensor", np.concatenate(target))
    marvin.write_weights(start)
    marvin.write_net(layers, **(PLAIN_DESCENT | train), base_lr=0.05, max_iter=STEPS)

    v = tensors(start)
    optimiser = optimise(v.values(), lr=0.05)
    scheduler = schedule and schedule(optimiser)
    batches = train.get("train_iter", 1)
    for step in range(STEPS):
        optimiser.zero_grad()
        for batch in np.arange(step * batches, (step + 1) * batches) % 3:
            hidden = F.linear(torch.tensor(x[batch]).flatten(1), v["a.weight"], v["a.bias"]).tanh()
            y = F.linear(hidden, v["b.weight"], v["b.bias"])
            (F.mse_loss(y, torch.tensor(target[batch, :, :, 0])) / 2).backward()
        if limit := train.get("clip_gradients"):
            norm = torch.cat([each.grad.flatten() for each in v.values()]).norm().item()
            torch.nn.utils.clip_grad_norm_(v.values(), limit * (norm + 1e-6) / norm)  # It adds 1e-6 to the norm.
        if train.get("regularizer") == "L1":
            (train["weight_decay"] * sum(each.abs().sum() for each in v.values())).backward()
        if "momentum2" in train:  # Marvin adds delta before it corrects the second moment, and PyTorch after.
            optimiser.param_groups[0]["eps"] = train["delta"] / math.sqrt(1 - train["momentum2"] ** (step + 1))
        optimiser.step()
        if scheduler:
            scheduler.step()
    for name, values in marvin.train("init.marvin").items():
        assert_close(values, v[name].detach().numpy(), EXACT, name, origin=start[name])


@pytest.mark.parametrize("extra", [{}, {"train_iter": 2}, {"clip_gradients": 0.8}], ids=lambda keys: "".join(keys))
@pytest.mark.parametrize("solver", SOLVERS)
def test_solver(marvin, solver, extra):
    train, name, arguments = SOLVERS[solver]
    optimise = functools.partial(getattr(torch.optim, name), **arguments, **DECAY)
    check_training(marvin, {"solver": solver} | train | DECAY | extra, optimise)


def test_l1_regulariser(marvin):
    check_training(marvin, {"regularizer": "L1"} | DECAY, torch.optim.SGD)


def warm_up(optimiser):
    return schedulers.LinearLR(optimiser, 1 / 4, total_iters=3)


def cosine(optimiser):
    return schedulers.CosineAnnealingLR(optimiser, STEPS)


SCHEDULES = {
    "step": ({"lr_policy": "LR_step", "lr_stepsize": 3}, lambda each: schedulers.StepLR(each, 3, 0.5)),
    "multistep": (
        {"lr_policy": "LR_multistep", "stepvalue": [2, 5]},
        lambda each: schedulers.MultiStepLR(each, [2, 5], 0.5),
    ),
    "exp": ({"lr_policy": "LR_exp"}, lambda each: schedulers.ExponentialLR(each, 0.5)),
    "poly": ({"lr_policy": "LR_poly"}, lambda each: schedulers.PolynomialLR(each, STEPS, 0.75)),
    "cosine": ({"lr_policy": "LR_cosine"}, cosine),
    "warm-up": ({"warmup_iter": 4}, warm_up),
    "warm-up and cosine": (
        {"lr_policy": "LR_cosine", "warmup_iter": 4},
        lambda each: schedulers.ChainedScheduler([cosine(each), warm_up(each)]),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_schedule(marvin, name):
    train, schedule = SCHEDULES[name]
    check_training(marvin, train | {"lr_gamma": 0.5}, torch.optim.SGD, schedule)
