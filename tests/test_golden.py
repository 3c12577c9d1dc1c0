"""The original Marvin's own outputs; see golden/README.md."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support.compare import assert_close
from support.files import read_records
from support.marks import in_precisions, on_each_device
from support.probe import is_parameter

GOLDEN = Path(__file__).parent / "golden"


def compare_weights(found, expected, start, tolerance):
    assert list(filter(is_parameter, found)) == list(expected)
    for name, values in expected.items():
        origin = start[name].reshape(values.shape)
        if np.array_equal(values, origin):
            assert np.array_equal(found[name], origin), f"{name} is frozen"
        else:
            assert_close(found[name], values, tolerance, name, origin=origin)


@on_each_device
@in_precisions("half", "float", "double")
@pytest.mark.parametrize("case", sorted(path.parent for path in GOLDEN.glob("*/commands")), ids=lambda case: case.name)
def test_golden(marvin, case):
    commands = [line.split()[1:] for line in (case / "commands").read_text().splitlines()]
    shutil.copytree(case, marvin.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("expected"))
    for command in commands:
        marvin.run(*command)

    tolerance = 5e-2 if marvin.precision == "half" or case.name == "half_conv2d" else 1e-3
    paths = sorted((case / "expected").iterdir())
    assert paths
    for path in paths:
        found, expected = read_records(marvin.folder / path.name), read_records(path)
        if path.suffix == ".marvin":
            compare_weights(dict(found), dict(expected), marvin.read_weights("init.marvin"), tolerance)
        else:
            for (name, values), (_, wanted) in zip(found, expected, strict=True):
                assert name == ""
                assert_close(values, wanted, tolerance, path.name)
