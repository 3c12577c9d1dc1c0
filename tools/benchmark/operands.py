"""Nets and programs as the command lines name them."""

import argparse
from pathlib import Path

from .node import Shape

ROOT = Path(__file__).resolve().parents[2]
MAIN_NETS: dict[str, Shape] = {
    "lenet": (64, 1, 28, 28),
    "shapenets3d": (32, 1, 30, 30, 30),
    "alexnet": (256, 3, 227, 227),
    "googlenet": (128, 3, 224, 224),
    "unet3d": (2, 1, 128, 128, 128),
    "resnet50": (256, 3, 224, 224),
    "vgg16": (128, 3, 224, 224),
}
SHAPES = MAIN_NETS | {"mobilenet": (256, 3, 224, 224), "fcn8s": (1, 3, 480, 640), "char_lstm": (64, 64, 28)}


def parse_net(word: str) -> tuple[str, Path, Shape]:
    name, _, sizes = word.partition("=")
    path = Path(name) if name.endswith(".json") else ROOT / "models" / name / "net.json"
    if not path.is_file():
        raise argparse.ArgumentTypeError(f"there is no {path}")
    if not sizes and name in SHAPES:
        return name, path, SHAPES[name]
    if not all(size.isdecimal() and int(size) > 0 for size in sizes.split(",")) or "," not in sizes:
        raise argparse.ArgumentTypeError(f"{name} needs an input shape, as in {name}=64,3,224,224")
    return name, path.resolve(), tuple(map(int, sizes.split(",")))


def parse_program(word: str) -> Path:
    if not Path(word).is_file():
        raise argparse.ArgumentTypeError(f"there is no {word}: ./compile.sh builds it")
    return Path(word).absolute()
