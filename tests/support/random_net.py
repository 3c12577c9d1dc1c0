"""Draws a small net from a seed, out of the patterns that real nets have and that rewrites look for."""

import math
import random

from support.nets import activation, convolution, dropout, inner_product, layer, loss, pooling, softmax, variable
from support.probe import Case, coarse, labels

# Each new shape of convolution is timed on the GPU. No block adds one to a net that has this many.
ENOUGH_PRODUCTS = 3
# Around the multiples of 8 to which channels are padded.
CHANNELS = [1, 3, 5, 8, 8, 12, 16, 16, 20, 24, 32]
LONGEST_SIDE = {1: 40, 2: 15, 3: 7}


class RandomNet:
    """Each method adds layers that read the response `x`, and returns the name of their result."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layers, self.data, self.shapes, self.products = [], {}, {}, set()
        self.axes = self.pick(1, 2, 2, 2, 2, 3)
        self.batch = self.pick(1, 2, 3, 4, 5, 8)
        self.widths = self.random.sample(CHANNELS, 2)

        x = self.source()
        light = [self.lrn_pool, self.pool_relu, self.norm, self.join, self.drop, self.upsample, self.swap, self.smooth]
        heavy = [self.residual, self.conv_relu_pool, self.inception, self.up, self.separable, self.twins, self.conv]
        for _ in range(self.random.randint(2, 6)):
            if self.chance(0.2):
                x = self.pick(*self.shapes)  # A branch. What it leaves behind gets a loss of its own.
            x = self.pick(*light, *(2 * heavy if len(self.products) < ENOUGH_PRODUCTS else []))(x)
        if self.chance(0.4):
            self.classify(x)

    def case(self):
        return Case(self.layers, self.data)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def per_axis(self, *choices):
        return (
            [self.pick(*choices)] * self.axes if self.chance(0.7) else [self.pick(*choices) for _ in range(self.axes)]
        )

    def add(self, subject, *shapes):
        """Names the layer, and those of its outputs that are "new"."""
        name = f"{subject['type'].lower()}{len(self.layers)}"
        outputs = [f"{name}_{i}" if output == "new" else output for i, output in enumerate(subject["out"])]
        self.layers.append(subject | {"name": name, "out": outputs})
        self.shapes |= dict(zip(outputs, map(tuple, shapes), strict=True))
        return " ".join(outputs)

    def maybe_in_place(self, x):
        return x if self.chance(0.6) else "new"

    def source(self):
        size = [self.random.randint(4, LONGEST_SIDE[self.axes]) for _ in range(self.axes)]
        if self.chance(0.7):
            shape = [self.batch, self.pick(*self.widths), *size]
            return self.add(variable("new", *shape), shape)
        self.shapes["image"] = (self.batch, self.pick(1, 2, 3, 3, 4), *(2 * side for side in size))
        self.data["image"] = coarse(*self.shapes["image"])
        stem = self.conv("image", window=self.per_axis(3, 4, 5, 7), stride=self.per_axis(1, 2, 2, 4))
        del self.shapes["image"]
        return stem

    def conv(self, x, channels=None, window=None, **given):
        """Several inputs share the weights."""
        items, inputs, *size = self.shapes[x.split()[0]]
        channels, window = channels or self.pick(*self.widths), window or self.per_axis(1, 2, 3, 3, 5)
        common = math.gcd(inputs, channels)
        settings = {
            "stride": self.per_axis(1, 1, 2),
            "upscale": self.per_axis(*[1] * 9, 2),
            "padding": self.per_axis(0, 1, 2),
            "group": self.pick(1, 1, 1, math.gcd(common, 2), math.gcd(common, 4)),
        } | given
        spans = [(taps - 1) * step + 1 for taps, step in zip(window, settings["upscale"], strict=True)]
        axes = zip(size, spans, settings["padding"], strict=True)
        settings["padding"] = [max(min(pad, span - 1), (span - side + 1) // 2) for side, span, pad in axes]
        axes = zip(size, spans, settings["padding"], settings["stride"], strict=True)
        size = [(side + 2 * pad - span) // step + 1 for side, span, pad, step in axes]
        self.products.add(repr((self.shapes[x.split()[0]], channels, window, settings)))
        count = len(x.split())
        subject = convolution(x, "new " * count, channels, window, bias_term=self.chance(0.7), **settings)
        return self.add(subject, *[[items, channels, *size]] * count)

    def same_size_conv(self, x, channels, taps, group=1):
        ones = [1] * self.axes
        padding = [taps // 2] * self.axes
        return self.conv(x, channels, [taps] * self.axes, stride=ones, upscale=ones, padding=padding, group=group)

    def relu(self, x):
        return self.add(activation(x, self.maybe_in_place(x)), self.shapes[x])

    def smooth(self, x):
        mode = self.pick("Sigmoid", "TanH", "LeakyReLU", "ReLU6", "GELU", "SiLU", "HardSwish")
        return self.add(activation(x, self.maybe_in_place(x), mode), self.shapes[x])

    def drop(self, x):
        return self.add(dropout(x, self.maybe_in_place(x), dropout_rate=0.25), self.shapes[x])

    def norm(self, x):
        items, channels, *size = self.shapes[x]
        if math.prod(size) >= 16 and self.chance(0.15):
            subject = layer("GroupNormalization", x, "new", group=math.gcd(channels, 4))
        elif items * math.prod(size) >= 16:
            subject = layer("BatchNormalization", x, self.maybe_in_place(x), mode="Spatial", train_me=self.chance(0.9))
        else:
            return self.smooth(x)  # So few numbers, once normalised, hardly depend on the input.
        return self.add(subject, self.shapes[x])

    def pool(self, x):
        items, channels, *size = self.shapes[x]
        window = [min(taps, side) for taps, side in zip(self.per_axis(2, 3), size, strict=True)]
        stride = [min(step, taps) for step, taps in zip(self.per_axis(1, 2, 2, 2), window, strict=True)]
        padding = [min(pad, (taps - 1) // 2) for pad, taps in zip(self.per_axis(0, 0, 1), window, strict=True)]
        rounding, mode = (
            self.pick("ceil", "floor"),
            self.pick("max", "max", "max", "average_include", "average_exclude"),
        )
        axes = zip(size, window, padding, stride, strict=True)
        size = [getattr(math, rounding)((side + 2 * pad - taps) / step) + 1 for side, taps, pad, step in axes]
        subject = pooling(x, "new", window, mode, stride=stride, padding=padding, rounding=rounding)
        return self.add(subject, [items, channels, *size])

    def upsample(self, x):
        items, channels, *size = self.shapes[x]
        scale = [2 if side < LONGEST_SIDE[self.axes] else 1 for side in size]
        subject = layer("Upsample", x, "new", mode=self.pick("nearest", "linear"), scale=scale)
        return self.add(subject, [items, channels, *(side * by for side, by in zip(size, scale, strict=True))])

    def combine(self, x, other, mode="SUM"):
        operands = " ".join(self.random.sample([x, other], 2))
        output = x if self.chance(0.2) else "new"
        return self.add(layer("ElementWise", operands, output, mode=f"ElementWise_{mode}"), self.shapes[x])

    def concat(self, *parts):
        items, _, *size = self.shapes[parts[0]]
        channels = sum(self.shapes[part][1] for part in parts)
        return self.add(layer("Concat", " ".join(parts), "new"), [items, channels, *size])

    def join(self, x):
        """With any earlier response of this size, which may be `x` itself."""
        other = self.pick(*(name for name, shape in self.shapes.items() if shape[2:] == self.shapes[x][2:]))
        if self.shapes[other] == self.shapes[x] and self.chance(0.7):
            return self.combine(x, other, self.pick("SUM", "SUM", "MUL", "MAX"))
        return self.concat(x, other)

    def swap(self, x):
        items, channels, *size = self.shapes[x]
        if channels == 1:
            return self.relu(x)
        cut = self.random.randint(1, channels - 1)
        sizes = [cut, channels - cut]
        parts = self.add(layer("Slice", x, "new new", sizes=sizes), *([items, part, *size] for part in sizes)).split()
        return self.concat(self.relu(parts[1]), parts[0])

    def lrn_pool(self, x):
        def lrn(x):
            return self.add(layer("LRN", x, "new", local_size=self.pick(3, 5, 5, 4), alpha=0.5), self.shapes[x])

        x = self.relu(x) if self.chance(0.7) else x
        return self.pool(lrn(x)) if self.chance(0.6) else lrn(self.pool(x))

    def pool_relu(self, x):
        return self.relu(self.pool(x))

    def conv_relu_pool(self, x):
        x = self.conv(x)
        x = self.norm(x) if self.chance(0.3) else x
        return self.lrn_pool(x) if self.chance(0.3) else self.pool(self.relu(x))

    def residual(self, x):
        channels, taps = self.pick(self.shapes[x][1], *self.widths), self.pick(1, 3)
        norm = self.norm if self.chance(0.8) else lambda y: y
        y = norm(self.same_size_conv(x, channels, taps))
        if self.chance(0.5):
            y = norm(self.same_size_conv(self.relu(y), channels, taps))
        shortcut = x if channels == self.shapes[x][1] else norm(self.same_size_conv(x, channels, 1))
        return self.relu(self.combine(y, shortcut))

    def inception(self, x):
        norm = self.norm if self.chance(0.3) else lambda y: y
        towers = [self.relu(norm(self.same_size_conv(x, self.pick(*self.widths), 1))) for _ in range(self.pick(2, 3))]
        if self.chance(0.5):
            towers[-1] = self.relu(self.same_size_conv(towers[-1], self.widths[0], 3))
        if self.chance(0.5):
            towers.append(self.add(pooling(x, "new", 3, stride=1, padding=1), self.shapes[x]))
        return self.concat(*towers)

    def separable(self, x):
        channels = self.shapes[x][1]
        x = self.conv(x, channels * self.pick(1, 1, 1, 2), self.per_axis(3, 3, 5), group=channels)
        x = self.pick(self.relu, self.smooth)(self.norm(x))
        return self.same_size_conv(x, self.pick(*self.widths), 1)

    def twins(self, x):
        other = self.add(activation(x, "new", "TanH"), self.shapes[x])
        first, second = self.conv(f"{x} {other}").split()
        return self.combine(self.relu(first), second, self.pick("SUM", "SUB"))

    def up(self, x):
        if max(self.shapes[x][2:]) > LONGEST_SIDE[self.axes] // 2:
            x = self.pool(x)
        items, _, *size = self.shapes[x]
        channels, (taps, step, pad) = self.pick(*self.widths), self.pick((2, 2, 0), (2, 2, 0), (4, 2, 1), (3, 1, 1))
        self.products.add(repr((self.shapes[x], channels, taps)))
        subject = layer("Deconvolution", x, "new", num_output=channels, window=taps, stride=step, padding=pad)
        x = self.add(subject, [items, channels, *(side * step for side in size)])
        return self.join(self.relu(x) if self.chance(0.5) else x)

    def classify(self, x):
        def connected(x, channels):
            return self.add(inner_product(x, "new", channels), [self.batch, channels, *cell])

        cell = [1] * self.axes
        if self.chance(0.5):
            x = self.add(pooling(x, "new", 1, "average_include", global_pooling=True), [*self.shapes[x][:2], *cell])
        elif self.chance(0.5):
            x = self.drop(self.relu(connected(x, 20)))
        x = connected(x, 7)
        self.data["label"] = labels(7, self.batch, 1, *cell)
        self.layers.append(loss(f"{self.add(softmax(x, self.maybe_in_place(x)), self.shapes[x])} label"))
