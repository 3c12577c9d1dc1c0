"""What is timed, and how: the same for all three."""

import fcntl
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .net import Net
from .node import Shape

Result = dict[str, Any]

# A low rate keeps random weights finite. NaNs and zeros draw less power, and so would run faster.
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 1e-5, 0.9, 5e-4


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    mode: str  # train, infer or batch1.
    shape: Shape
    device: str  # gpu or cpu.
    precision: str  # float16 or float32.

    def net(self) -> Net:
        return Net(Path(self.path), tuple(self.shape), trains=self.mode == "train")


@contextmanager
def gpu_turn(lock: Path) -> Iterator[None]:
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def milliseconds_per_step(step: Callable[[], object], wait: Callable[[], object]) -> float:
    """As `marvin time` does it: the median of five runs of at least 100 ms, after one that warms up."""

    def run(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            step()
        wait()
        return (time.perf_counter() - began) * 1000 / count

    run(1)
    count = math.ceil(100 / run(math.ceil(20 / run(1))))
    run(count)
    return statistics.median(run(count) for _ in range(5))
