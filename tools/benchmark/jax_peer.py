"""JAX at its best: channels-last, float master weights, and the whole step in one jit with donated buffers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax import numpy as jnp

from .case import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Case, Result, milliseconds_per_step
from .net import Net
from .node import STATISTICS, Array, Node, combine, contrastive_loss, dropout_rate, lrn_factor, part

Weights = dict[str, Array]

ACTIVATIONS = {
    "ReLU": jax.nn.relu,
    "ReLU6": jax.nn.relu6,
    "Sigmoid": jax.nn.sigmoid,
    "TanH": jnp.tanh,
    "GELU": partial(jax.nn.gelu, approximate=False),
    "SiLU": jax.nn.silu,
    "HardSwish": jax.nn.hard_swish,
}


def channels_last(node: Node, weight: Array) -> Array:
    """A file's weight as [outputs, window..., inputs], which cuDNN reads without a transposition."""
    if weight.ndim == 1:
        return weight
    if node.kind == "InnerProduct":
        return np.moveaxis(weight.reshape(-1, *node.input_shape[1:]), 1, -1).reshape(weight.shape)
    if node.kind == "Deconvolution":
        grouped = weight.reshape(node.layer.get("group", 1), -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = np.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, weight.ndim)))
    return np.moveaxis(weight, 1, -1)


def activate(node: Node, x: Array) -> Array:
    mode = node.layer.get("mode", "ReLU")
    return jax.nn.leaky_relu(x, node.layer.get("slope", 0.01)) if mode == "LeakyReLU" else ACTIVATIONS[mode](x)


def convolve(node: Node, x: Array, weight: Array, bias: Array = None) -> Array:
    axes = "DHW"[-len(node.window) :]
    stride, spread, padding = node.stride, (1,) * len(axes), np.array(node.padding)
    if node.kind == "Deconvolution":
        stride, spread, padding = spread, stride, (np.array(node.window) - 1) * node.dilation - padding
    y = lax.conv_general_dilated(
        x,
        weight.astype(x.dtype),
        stride,
        [(cells, cells) for cells in padding.tolist()],
        lhs_dilation=spread,
        rhs_dilation=node.dilation,
        dimension_numbers=(f"N{axes}C", f"O{axes}I", f"N{axes}C"),
        feature_group_count=node.layer.get("group", 1),
    )
    return y if bias is None else y + bias.astype(x.dtype)


def inner_product(_: Node, x: Array, weight: Array, bias: Array = None) -> Array:
    y = x.reshape(len(x), -1) @ weight.astype(x.dtype).T
    return y if bias is None else y + bias.astype(x.dtype)


def pool(node: Node, x: Array) -> Array:
    mode = node.layer.get("mode", "max")
    if mode != "max" and node.is_global:
        return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)
    borders, cells = [], np.ones(())
    axes = zip(node.input_shape[2:], node.shape[2:], node.window, node.stride, node.padding, strict=True)
    for size, count, window, stride, padding in axes:
        starts = np.arange(count) * stride - padding
        borders.append((padding, max(int(starts[-1]) + window - size, 0)))
        counted = padding if mode == "average_include" else 0
        cells = np.multiply.outer(cells, np.minimum(starts + window, size + counted) - np.maximum(starts, -counted))
    geometry = (1, *node.window, 1), (1, *node.stride, 1), [(0, 0), *borders, (0, 0)]
    if mode == "max":
        return lax.reduce_window(x, -np.inf, lax.max, *geometry)
    return lax.reduce_window(x, 0.0, lax.add, *geometry) / cells[..., None].astype(x.dtype)


def lrn(node: Node, x: Array) -> Array:
    size = node.layer.get("local_size", 5)
    squares = jnp.pad(jnp.square(x.astype(jnp.float32)), [(0, 0)] * (x.ndim - 1) + [((size - 1) // 2, size // 2)])
    return (x * lrn_factor(node, [squares[..., shift : shift + x.shape[-1]] for shift in range(size)])).astype(x.dtype)


def crop(node: Node, x: Array) -> Array:
    channels, *axes = (slice(start, start + size) for start, size in zip(node.padding, node.window, strict=True))
    return x[(slice(None), *axes, channels)]


def reshape(node: Node, x: Array) -> Array:
    return jnp.moveaxis(jnp.moveaxis(x, -1, 1).reshape(node.shape), 1, -1)


def lstm(
    node: Node, x: Array, _flags: Array, x_transform_weight: Array, x_transform_bias: Array, transform_weight: Array
) -> Array:
    recurrent = transform_weight.astype(x.dtype).T

    def step(state: tuple[Array, Array], from_input: Array) -> tuple[tuple[Array, Array], Array]:
        admit, keep, emit, candidate = jnp.split((from_input + state[0] @ recurrent).astype(jnp.float32), 4, 1)
        memory = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        output = (jax.nn.sigmoid(emit) * jnp.tanh(memory)).astype(x.dtype)
        return (output, memory), output

    steps, streams = node.input_shape[:2]
    rows = jnp.moveaxis(x, -1, 1).reshape(steps * streams, -1)
    from_inputs = inner_product(node, rows, x_transform_weight, x_transform_bias).reshape(steps, streams, -1)
    zeros = jnp.zeros((streams, node.shape[1]), jnp.float32)
    return lax.scan(step, (zeros.astype(x.dtype), zeros), from_inputs, unroll=True)[1].reshape(node.shape)


def cross_entropy(_: Node, logits: Array, label: Array) -> Array:
    logs = jax.nn.log_softmax(logits.astype(jnp.float32))
    return -(logs * jax.nn.one_hot(label, logits.shape[-1])).sum(-1).mean()


def forward(net: Net, weights: Weights, batch: Weights, key: Array = None) -> tuple[Array, Weights]:
    """Also returns the new running statistics."""
    statistics = {}

    def normalize(node: Node, x: Array, weight: Array, bias: Array, running_mean: Array, running_var: Array) -> Array:
        wide, mean, variance = x.astype(jnp.float32), running_mean, running_var.astype(jnp.float32)
        if net.trains:
            axes = tuple(range(x.ndim - 1))
            mean = wide.mean(axes)
            variance = jnp.maximum(jnp.square(wide).mean(axes) - jnp.square(mean), 0)
            for suffix, old, new in zip(STATISTICS, (running_mean, running_var), (mean, variance), strict=True):
                statistics[node.layer["name"] + suffix] = 0.9 * old + 0.1 * new
        return ((wide - mean) * (weight * lax.rsqrt(variance + node.layer.get("epsilon", 1e-5))) + bias).astype(x.dtype)

    def drop(node: Node, x: Array) -> Array:
        kept = 1 - dropout_rate(node)
        return jnp.where(jax.random.bernoulli(jax.random.fold_in(key, node.inputs[0]), kept, x.shape), x / kept, 0)

    operations: dict[str, Callable[..., Array]] = {
        "Activation": activate,
        "BatchNormalization": normalize,
        "Concat": lambda _, *inputs: jnp.concatenate(inputs, -1),
        "Contrastive": lambda node, a, b, similarity: contrastive_loss(node, a.astype(jnp.float32) - b, similarity),
        "Convolution": convolve,
        "Crop": crop,
        "CrossEntropy": cross_entropy,
        "Deconvolution": convolve,
        "Dropout": lambda node, x: drop(node, x) if net.trains else x,
        "ElementWise": combine,
        "InnerProduct": inner_product,
        "LRN": lrn,
        "LSTM": lstm,
        "Part": part,
        "Pooling": pool,
        "Reshape": reshape,
        "Softmax": lambda _, x: jax.nn.softmax(x),
        "Stack": lambda _, *towers: jnp.concatenate(towers),
    }
    return net.walk(operations, weights, batch), statistics


def train_step(net: Net, state: Any, batch: Weights) -> tuple[Array, Any]:
    weights, statistics, velocity, count = state
    key = jax.random.fold_in(jax.random.key(0), count)
    differentiate = jax.value_and_grad(lambda own: forward(net, own | statistics, batch, key), has_aux=True)
    (loss, new_statistics), gradients = differentiate(weights)
    velocity = jax.tree.map(lambda v, g, w: MOMENTUM * v + g + WEIGHT_DECAY * w, velocity, gradients, weights)
    weights = jax.tree.map(lambda w, v: w - LEARNING_RATE * v, weights, velocity)
    return loss, (weights, new_statistics, velocity, count + 1)


def measure(case: Case, take_gpu: Callable[[], None]) -> tuple[Result, Array]:
    jax.config.update("jax_platforms", "cuda" if case.device == "gpu" else "cpu")
    if case.precision == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    net = case.net()
    in_file = net.random_weights()
    weights = {
        name: channels_last(node, in_file[name]).astype(np.float32 if net.trains else case.precision, order="C")
        for node in net.nodes.values()
        for name in node.parameters
    }
    batch = {
        name: np.moveaxis(array, 1, -1).astype(case.precision, order="C") if net.inputs[name].kind == "Data" else array
        for name, array in net.random_batch().items()
    }
    state: Any = weights
    if net.trains:
        statistics = {name: weights.pop(name) for name in in_file if name.endswith(STATISTICS)}
        state = weights, statistics, jax.tree.map(np.zeros_like, weights), np.uint32(0)
        function = jax.jit(partial(train_step, net), donate_argnums=0)
    else:
        function = jax.jit(lambda weights, batch: forward(net, weights, batch)[0])
    program = function.lower(state, batch).compile()

    take_gpu()
    state, batch = jax.device_put((state, batch))
    output: Array = None

    def step() -> None:
        nonlocal output, state
        if net.trains:
            output, state = program(state, batch)
        else:
            output = program(state, batch)

    milliseconds = milliseconds_per_step(step, lambda: jax.block_until_ready((output, state)))
    use = program.memory_analysis()
    peak = use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    output = np.asarray(output, np.float32)
    result = {"ms": milliseconds, "peak_bytes": peak, "version": jax.__version__}
    return result, output if net.trains else np.moveaxis(output, -1, 1)
