"""Fixtures. A test gets the float build on the CPU unless it parametrises `precision` or `device`."""

import os
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tools"))

from support.classifier import Classifier  # noqa: E402
from support.commands import Marvin, gpu_count  # noqa: E402
from support.processes import gpu_mebibytes  # noqa: E402
from support.tools import Tools  # noqa: E402


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--random-nets", type=int, default=6, help="how many nets test_random_nets.py draws")
    parser.addoption("--kills", type=int, default=10, help="how often test_interruptions.py kills a run")
    parser.addoption("--fuzz-seconds", type=int, default=0, help="how long test_fuzz.py runs each target")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")
    config.addinivalue_line("markers", "large: needs the program, and a GPU of 40 GiB to itself")
    config.addinivalue_line("markers", "nccl: needs the program, linked with NCCL, and one GPU")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and gpu_count() == 0:
        pytest.skip("this machine has no NVIDIA GPU")
    if (item.get_closest_marker("large") or item.get_closest_marker("nccl")) and gpu_mebibytes("total") == 0:
        pytest.skip("nvidia-smi finds no GPU")


@pytest.fixture(scope="session", autouse=True)
def plan_cache(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Keeps the tests out of the user's cache. Parallel workers share one, as timing plans is the GPU tests' cost."""
    folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        folder = folder.parent
    os.environ.setdefault("MARVIN_CACHE", str(folder / "plans"))


@pytest.fixture
def precision() -> str:
    return "float"


@pytest.fixture
def device() -> str:
    return "cpu"


@pytest.fixture
def marvin(tmp_path: Path, precision: str, device: str) -> Marvin:
    return Marvin(tmp_path, precision, device)


@pytest.fixture
def tools(tmp_path: Path) -> Tools:
    return Tools(tmp_path)


@pytest.fixture
def classifier(marvin: Marvin) -> Classifier:
    return Classifier(marvin)
