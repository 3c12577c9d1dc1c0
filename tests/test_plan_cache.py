"""The plan cache is only a cache: whatever is wrong with it, a plan is found whole or not at all."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.compare import TOLERANCE, assert_close
from support.nets import activation, convolution, inner_product, memory_data, squared_error
from support.probe import coarse
from support.processes import library_command, run_to_end

DAMAGE = {
    "empty": lambda _: b"",
    "cut": lambda content: content[:-1],
    "longer": lambda content: content + b"1",
    "one bit": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "another card": lambda content: b"other " + content,
}


@pytest.fixture
def folder(marvin, monkeypatch):
    monkeypatch.setenv("MARVIN_CACHE", str(marvin.folder / "plans"))
    return marvin.folder / "plans"


def cache(marvin, *words):
    """CONTEXT PROBLEM finds a plan, and CONTEXT PROBLEM PLAN stores one."""
    return run_to_end(library_command(marvin, "cache", *words, entry="marvin_part"), marvin.folder)


def test_a_plan_is_found_only_whole_and_for_its_own_card_and_problem(marvin, folder):
    cache(marvin, "card", "problem", "cudnn\n12").succeeded()
    assert cache(marvin, "card", "problem").out == "cudnn\n12"
    assert cache(marvin, "other card", "problem").out == cache(marvin, "cardp", "roblem").out == "none"
    [path] = folder.iterdir()
    content = path.read_bytes()
    for name, damage in DAMAGE.items():
        path.write_bytes(damage(content))
        assert cache(marvin, "card", "problem").out == "none", name


def test_a_cache_that_cannot_be_written_is_no_error(marvin, folder):
    folder.write_text("a file, not a folder")
    assert (cache(marvin, "card", "problem", "plan").err, cache(marvin, "card", "problem").out) == ("", "none")


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["0"])
class TestOnTheGpu:
    @pytest.fixture(autouse=True)
    def net(self, marvin):
        marvin.write("x.tensor", coarse(4, 8, 6, 6))
        marvin.write("target.tensor", coarse(4, 3, 1, 1))
        layers = [convolution("x", "conv", 8, 3), activation("conv", mode="TanH"), inner_product("conv", "y", 3)]
        marvin.write_net(
            [memory_data("x target", 4), *layers, squared_error("y target")], max_iter=3, test_iter=0, seed=1
        )

    def test_damage_changes_results_only_within_rounding_and_is_repaired(self, marvin, folder):
        expected = marvin.train()["conv.weight"]
        paths = sorted(folder.iterdir())
        assert len(paths) >= len(DAMAGE)
        damaged = [damage(path.read_bytes()) for path, damage in zip(paths, DAMAGE.values(), strict=False)]
        for path, content in zip(paths, damaged, strict=False):
            path.write_bytes(content)
        assert_close(marvin.train()["conv.weight"], expected, TOLERANCE["float"])
        assert not {path.read_bytes() for path in paths} & set(damaged)

    def test_two_processes_may_fill_it_at_once(self, marvin, folder):
        commands = [library_command(marvin, "train", "net.json", f"--set=train.path={name}") for name in "ab"]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda command: run_to_end(command, marvin.folder).succeeded(), commands))
        written = {path: path.stat().st_ino for path in folder.iterdir()}
        expected = marvin.train()["conv.weight"]
        assert {path: path.stat().st_ino for path in folder.iterdir()} == written, "every plan was found"
        for name in ("a.marvin", "b.marvin"):
            assert_close(marvin.read_weights(name)["conv.weight"], expected, TOLERANCE["float"])

    def test_a_deterministic_run_is_the_same_with_any_cache_or_none(self, marvin, folder, monkeypatch):
        marvin.train()
        runs = [marvin.train("--deterministic"), marvin.train("--deterministic")]
        monkeypatch.setenv("MARVIN_CACHE", str(folder.parent / "net.json"))
        for name, values in marvin.train("--deterministic").items():
            assert all(np.array_equal(values, run[name]) for run in runs)
