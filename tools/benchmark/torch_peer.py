"""PyTorch at its best: autocast, channels-last, cudnn.benchmark, torch.compile, fused SGD and one CUDA graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch.nn import functional

from .case import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Case, Result, milliseconds_per_step
from .net import Net
from .node import STATISTICS, Array, Node, combine, contrastive_loss, dropout_rate, lrn_factor, part

ACTIVATIONS = {
    "ReLU": functional.relu,
    "ReLU6": functional.relu6,
    "Sigmoid": torch.sigmoid,
    "TanH": torch.tanh,
    "GELU": functional.gelu,
    "SiLU": functional.silu,
    "HardSwish": functional.hardswish,
}


def activate(node: Node, x: Array) -> Array:
    mode = node.layer.get("mode", "ReLU")
    return functional.leaky_relu(x, node.layer.get("slope", 0.01)) if mode == "LeakyReLU" else ACTIVATIONS[mode](x)


def convolve(node: Node, x: Array, weight: Array, bias: Array = None) -> Array:
    function = (functional.conv1d, functional.conv2d, functional.conv3d)[x.ndim - 3]
    return function(x, weight, bias, node.stride, node.padding, node.dilation, node.layer.get("group", 1))


def deconvolve(node: Node, x: Array, weight: Array, bias: Array = None) -> Array:
    function = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)[x.ndim - 3]
    return function(x, weight, bias, node.stride, node.padding, 0, node.layer.get("group", 1), node.dilation)


def pool(node: Node, x: Array) -> Array:
    mode, rounds_up = node.layer.get("mode", "max"), node.layer.get("rounding", "ceil") == "ceil"
    if mode == "max":
        function = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)[x.ndim - 3]
        return function(x, node.window, node.stride, node.padding, ceil_mode=rounds_up)
    if node.is_global:
        return x.mean(tuple(range(2, x.ndim)), keepdim=True)
    function = (functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d)[x.ndim - 3]
    return function(x, node.window, node.stride, node.padding, rounds_up, mode == "average_include")


def lrn(node: Node, x: Array) -> Array:
    """As shifted slices, which the compiler fuses. The built-in one is a slow 3D pooling."""
    size = node.layer.get("local_size", 5)
    squares = functional.pad(x.float().square(), (0, 0) * (x.ndim - 2) + ((size - 1) // 2, size // 2))
    return (x * lrn_factor(node, [squares[:, shift : shift + x.shape[1]] for shift in range(size)])).to(x.dtype)


def crop(node: Node, x: Array) -> Array:
    for axis in range(1, x.ndim):
        x = x.narrow(axis, node.padding[axis - 1], node.window[axis - 1])
    return x


def unrolled_lstm(
    node: Node, x: Array, _flags: Array, x_transform_weight: Array, x_transform_bias: Array, transform_weight: Array
) -> Array:
    steps, streams = node.input_shape[:2]
    outputs: list[Array] = []
    memory: Array = 0
    for from_input in functional.linear(x.reshape(steps, streams, -1), x_transform_weight, x_transform_bias).unbind():
        sums = from_input + functional.linear(outputs[-1], transform_weight) if outputs else from_input
        admit, keep, emit, candidate = sums.float().chunk(4, 1)
        memory = keep.sigmoid() * memory + admit.sigmoid() * candidate.tanh()
        outputs.append((emit.sigmoid() * memory.tanh()).to(sums.dtype))
    return torch.cat(outputs)


def cudnn_lstms(net: Net, weights: dict[str, Array]) -> Callable[..., Array]:
    """Moves each LSTM's weights into an nn.LSTM, which keeps them in one block as cuDNN wants them."""
    modules = {}
    for node in net.nodes.values():
        if node.kind != "LSTM":
            continue
        first = weights[next(iter(node.parameters))]
        module = torch.nn.LSTM(first.shape[1], node.shape[1], device=first.device, dtype=first.dtype)
        module.bias_hh_l0.requires_grad_(False).zero_()
        for name, own in zip(
            node.parameters, (module.weight_ih_l0, module.bias_ih_l0, module.weight_hh_l0), strict=True
        ):
            admit, keep, emit, candidate = weights[name].detach().chunk(4)
            own.detach().copy_(torch.cat([admit, keep, candidate, emit]))
            weights[name] = own
        modules[node.layer["name"]] = module.train(net.trains)
    return lambda node, x, _flags, **_: modules[node.layer["name"]](x.reshape(*x.shape[:2], -1))[0].flatten(0, 1)


def operations(trains: bool) -> dict[str, Callable[..., Array]]:
    def normalize(node: Node, x: Array, weight: Array, bias: Array, running_mean: Array, running_var: Array) -> Array:
        epsilon = node.layer.get("epsilon", 1e-5)
        return functional.batch_norm(x, running_mean, running_var, weight, bias, trains, eps=epsilon)

    return {
        "Activation": activate,
        "BatchNormalization": normalize,
        "Concat": lambda _, *inputs: torch.cat(inputs, 1),
        "Contrastive": lambda node, a, b, similarity: contrastive_loss(node, a.float() - b.float(), similarity),
        "Convolution": convolve,
        "Crop": crop,
        "CrossEntropy": lambda _, logits, label: functional.cross_entropy(logits, label),
        "Deconvolution": deconvolve,
        "Dropout": lambda node, x: functional.dropout(x, dropout_rate(node)) if trains else x,
        "ElementWise": combine,
        "InnerProduct": lambda _, x, weight, bias=None: functional.linear(x.flatten(1), weight, bias),
        "LRN": lrn,
        "LSTM": unrolled_lstm,
        "Part": part,
        "Pooling": pool,
        "Reshape": lambda node, x: x.reshape(node.shape),
        "Softmax": lambda _, x: x.softmax(1),
        "Stack": lambda _, *towers: torch.cat(towers),
    }


def compiled(function: Callable[[], Array], take_gpu: Callable[[], None]) -> Any:
    """Kernels and cuDNN plans are timed at their first run, so the GPU is taken between compiling and running."""

    def backend(graph: Any, inputs: Any) -> Any:
        program = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        take_gpu()
        return program

    torch._functorch.config.force_non_lazy_backward_lowering = True
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def time_as_graph(step: Callable[[], Array]) -> tuple[Result, Array]:
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()  # Leaves out the workspaces of the plans that cuDNN tried and rejected.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        output = step()
    milliseconds = milliseconds_per_step(graph.replay, torch.cuda.synchronize)
    return {"ms": milliseconds, "peak_bytes": torch.cuda.max_memory_allocated()}, output


def measure(case: Case, take_gpu: Callable[[], None]) -> tuple[Result, Array]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    ways = {"compiled": measure_one_way(case, take_gpu, uses_cudnn_lstm=False)}
    if "LSTM" in case.net().kinds:
        ways["nn.LSTM"] = measure_one_way(case, lambda: None, uses_cudnn_lstm=True)
    result, output = min(ways.values(), key=lambda way: way[0]["ms"])
    if len(ways) > 1:
        result["note"] = "the faster of " + " and ".join(
            f"{name} ({way[0]['ms']:.4g} ms)" for name, way in ways.items()
        )
    return result | {"version": f"{torch.__version__} (cuDNN {torch.backends.cudnn.version()})"}, output


def measure_one_way(case: Case, take_gpu: Callable[[], None], uses_cudnn_lstm: bool) -> tuple[Result, Array]:
    net, dtype = case.net(), getattr(torch, case.precision)
    device = "cuda" if case.device == "gpu" else "cpu"

    def upload(array: Array, dtype: Any) -> Array:
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(array.ndim, torch.contiguous_format)
        return torch.from_numpy(array).to(device, dtype).to(memory_format=layout)

    weights = {
        name: torch.nn.Parameter(upload(array, torch.float32))
        if net.trains and not name.endswith(STATISTICS)
        else upload(array, torch.float32 if net.trains else dtype)
        for name, array in net.random_weights().items()
    }
    batch = {
        name: upload(array, dtype) if net.inputs[name].kind == "Data" else torch.from_numpy(array).to(device).long()
        for name, array in net.random_batch().items()
    }
    table = operations(net.trains) | ({"LSTM": cudnn_lstms(net, weights)} if uses_cudnn_lstm else {})

    def forward() -> Array:
        return net.walk(table, weights, batch)

    # torch.compile does not take nn.LSTM. The CUDA graph still spares it all launches.
    run = compiled(forward, take_gpu) if device == "cuda" and not uses_cudnn_lstm else forward
    if net.trains:
        learned = [weight for weight in weights.values() if weight.requires_grad]
        solver = torch.optim.SGD(learned, LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, fused=True)
        step = partial(train_step, run, solver, torch.autocast(device, torch.float16, dtype == torch.float16, False))
    else:
        step = torch.no_grad()(run)

    if device == "cuda":
        result, output = time_as_graph(step)
    else:
        take_gpu()
        result, output = {"ms": milliseconds_per_step(step, lambda: None)}, step()
    return result, output.float().cpu().numpy()


def train_step(forward: Callable[[], Array], solver: Any, autocast: Any) -> Array:
    solver.zero_grad()
    with autocast:
        loss = forward()
    loss.backward()
    solver.step()
    return loss.detach()
