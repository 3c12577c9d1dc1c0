#!/usr/bin/env python3
"""Prepares data, trains a model, and scores it on held-out items beside a trivial baseline. Needs NumPy."""

import argparse
import itertools
import string
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

MODELS = Path(__file__).resolve().parent
UINT8_TYPE_ID, CHAR_TYPE_ID = 3, 11
ALPHABET = string.ascii_lowercase + " ."
Array: TypeAlias = NDArray[Any]


@dataclass
class Score:
    measure: str
    learned: float
    baseline: float
    baseline_name: str
    lower_is_better: bool = False

    def beats_baseline(self) -> bool:
        return self.learned < self.baseline if self.lower_is_better else self.learned > self.baseline


class Task:
    """One folder of models/, run in the working folder, where its net finds data/ and writes runs/."""

    def __init__(self, name: str, arguments: argparse.Namespace) -> None:
        self.name = name
        self.arguments = arguments
        self.folder: Path = arguments.folder
        self.weights = f"runs/{name}.marvin"
        self.random = np.random.default_rng(0)
        self.seconds = 0.0

    def marvin(self, verb: str, *operands: str, net: str = "net.json") -> str:
        command = [self.arguments.marvin.resolve(), verb, MODELS / self.name / net, *operands]
        command += ["--seed", self.arguments.seed]
        command += ["--device", self.arguments.device] if self.arguments.device else []
        done = subprocess.run(command, cwd=self.folder, stdout=subprocess.PIPE, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{self.name}: marvin {verb} failed")
        return done.stdout

    def train_and_extract(self, *responses: str) -> list[Array]:
        start = time.perf_counter()
        self.marvin("train", *(f"--set={assignment}" for assignment in self.arguments.set))
        self.seconds = time.perf_counter() - start
        files = [f"runs/{self.name}_{response}.npy" for response in responses]
        self.marvin("extract", self.weights, ",".join(responses), ",".join(files))
        return [np.load(self.folder / file).astype(np.float32) for file in files]

    def write(self, name: str, array: Array, type_id: int = UINT8_TYPE_ID) -> None:
        path = self.folder / "data" / f"{name}.tensor"
        path.parent.mkdir(parents=True, exist_ok=True)
        header = struct.pack(f"<BIii{array.ndim}i", type_id, 1, 0, array.ndim, *array.shape)
        path.write_bytes(header + array.astype(np.uint8).tobytes())

    def fashion_mnist(self, split: str) -> tuple[Array, Array]:
        folder = self.folder / "data/fashion-mnist"
        if not (folder / "test-labels.tensor").is_file():
            source = ["--source", self.arguments.data] if self.arguments.data else []
            converter = [sys.executable, MODELS / "lenet/fashion_mnist.py", folder, *source]
            if subprocess.run(converter, check=False).returncode != 0:
                sys.exit("cannot prepare Fashion-MNIST")
        header = struct.calcsize("<BIii4i")
        images = np.fromfile(folder / f"{split}-images.tensor", np.uint8, offset=header)
        return images.reshape(-1, 1, 28, 28), np.fromfile(folder / f"{split}-labels.tensor", np.uint8, offset=header)


def fashion_resnet(task: Task) -> Score:
    _, labels = task.fashion_mnist("test")
    (prob,) = task.train_and_extract("prob")
    accuracy = np.mean(prob.argmax(axis=1).ravel() == labels)
    return Score("accuracy", accuracy, np.bincount(labels).max() / len(labels), "the commonest class")


def siamese(task: Task) -> Score:
    for split in "train", "test":
        images, labels = task.fashion_mnist(split)
        # Each class has equally many images. Half of the images get a partner of their own class.
        members = np.argsort(labels).reshape(10, -1)
        same = np.arange(len(labels)) % 2 == 0
        classes = np.where(same, labels, (labels + task.random.integers(1, 10, len(labels))) % 10)
        partners = members[classes, task.random.integers(members.shape[1], size=len(labels))]
        for kind, array in ("p", images), ("q", images[partners]), ("labels", same):
            task.write(f"pairs/{split}-{kind}", array)

    def accuracy(p: Array, q: Array) -> float:
        distances = np.linalg.norm((p - q).reshape(len(p), -1), axis=1)
        return float(np.mean((distances < np.median(distances)) == same))

    learned = accuracy(*task.train_and_extract("feat_p", "feat_q"))
    return Score("same-class accuracy", learned, accuracy(images / 256, images[partners] / 256), "pixel distance")


def autoencoder(task: Task) -> Score:
    mean = task.fashion_mnist("train")[0].mean(axis=0) / 256
    images = task.fashion_mnist("test")[0] / 256
    (decoded,) = task.train_and_extract("image")
    errors = float(np.mean((decoded - images) ** 2)), float(np.mean((mean - images) ** 2))
    return Score("mean squared error", *errors, "the mean image", lower_is_better=True)


def char_lstm(task: Task) -> Score:
    """The second half of each sentence follows from the first, so predicting it takes memory."""
    streams, steps = 32, 64
    animals = ["cat", "dog", "hen", "fox", "owl", "pig", "ram", "yak", "bee", "elk", "newt", "wolf"]
    verbs = ["sees", "likes", "hears", "meets", "fears", "trusts"]
    pairs = itertools.permutations(animals, 2)
    sentences = [f"the {a} {verb} the {b} so the {b} {verb} the {a}. " for a, b in pairs for verb in verbs]
    held_out, known = np.split(task.random.permutation(sentences), [len(sentences) // 8])

    def prepare(split: str, pool: Array, length: int) -> Array:
        texts = ["".join(task.random.choice(pool, length // 16))[: length + 1] for _ in range(streams)]
        codes = np.array([[ALPHABET.index(symbol) for symbol in text] for text in texts]).T
        flags = np.ones((length, streams, 1))
        flags[0] = 0
        task.write(f"text/{split}-symbols", np.eye(len(ALPHABET), dtype=np.uint8)[codes[:-1]])
        task.write(f"text/{split}-flags", flags)
        task.write(f"text/{split}-labels", codes[1:, :, None])
        return codes

    train, test = prepare("train", known, 100 * steps), prepare("test", held_out, 4 * steps)
    task.write("text/alphabet", np.frombuffer(ALPHABET.encode(), np.uint8), CHAR_TYPE_ID)
    (prob,) = task.train_and_extract("prob")
    print(task.marvin("test", task.weights, net="generate.json").strip())

    counts = np.full((len(ALPHABET), len(ALPHABET)), 0.01)
    np.add.at(counts, (train[:-1], train[1:]), 1)
    bigrams = (counts / counts.sum(axis=1, keepdims=True))[test[:-1], test[1:]]
    learned = prob[np.arange(len(prob)), test[1:].ravel()]
    bits = -np.log2(learned.clip(1e-9)).mean(), -np.log2(bigrams).mean()
    return Score("bits per character", *bits, "letter pairs", lower_is_better=True)


def unet3d(task: Task) -> Score:
    """Each noisy volume holds a ball and a cube of the same brightness, so only their shape tells them apart."""
    side, ball, cube, brightness = 32, 1, 2, 64
    grid = np.indices((side,) * 3)
    for split, count in ("train", 400), ("test", 20):
        labels = np.zeros((count, 1, *grid.shape[1:]), np.uint8)
        for volume in labels:
            for kind, norm, radius in (ball, 2, task.random.uniform(4, 7)), (cube, np.inf, task.random.uniform(3, 6)):
                centre = task.random.uniform(radius, side - radius, (3, 1, 1, 1))
                volume[0, np.linalg.norm(grid - centre, norm, axis=0) < radius] = kind
        images = task.random.normal(96 + brightness * (labels > 0), 24).clip(0, 255)
        task.write(f"volumes/{split}-images", images)
        task.write(f"volumes/{split}-labels", labels)

    def dice(found_balls: Array, found_cubes: Array) -> float:
        pairs = (found_balls, labels == ball), (found_cubes, labels == cube)
        return float(np.mean([2 * np.sum(found & true) / (found.sum() + true.sum()) for found, true in pairs]))

    classes = task.train_and_extract("prob")[0].argmax(axis=1, keepdims=True)
    bright = images > 96 + brightness
    return Score("mean Dice", dice(classes == ball, classes == cube), dice(bright, bright), "a brightness threshold")


TASKS = {task.__name__: task for task in (siamese, autoencoder, char_lstm, unet3d, fashion_resnet)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(TASKS)} (default: all)")
    parser.add_argument("--marvin", type=Path, default=MODELS.parent / "marvin", help="the program")
    parser.add_argument("--data", help="folder of Fashion-MNIST's four .gz files (default: Debian's, else download)")
    parser.add_argument("--folder", type=Path, default=MODELS.parent, help="where data/ and runs/ go")
    parser.add_argument("--device", help="cpu, or a GPU's number")
    parser.add_argument("--seed", default="1", help="for training; the data is always the same")
    parser.add_argument("--set", action="append", default=[], metavar="LAYER.KEY=VALUE", help="for marvin train")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"unknown task {min(unknown)}; the tasks are {', '.join(TASKS)}")
    if not arguments.marvin.is_file():
        parser.error(f"there is no {arguments.marvin}: run ./compile.sh, or name the program with --marvin")

    failed = []
    for name in arguments.tasks or TASKS:
        task = Task(name, arguments)
        score = TASKS[name](task)
        figures = f"{score.measure} {score.learned:.4f}, against {score.baseline:.4f} for {score.baseline_name}"
        print(f"{name}: held-out {figures}; trained in {task.seconds:.1f} s", flush=True)
        failed += [] if score.beats_baseline() else [name]
    if failed:
        sys.exit(f"no better than the baseline: {', '.join(failed)}")


if __name__ == "__main__":
    main()
