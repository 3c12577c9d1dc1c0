"""The original Marvin's own outputs; see golden/README.md."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.commands import call, registry
from support.compare import assert_close
from support.files import read_records
from support.marks import in_precisions, on_each_device
from support.probe import is_parameter

GOLDEN = Path(__file__).parent / "golden"


def missing_features(case, commands):
    """The layer types, modes and commands of a case that this build does not offer."""
    missing = {verb for verb, *_ in commands if verb not in call("--help").out.split()}
    for layer in json.loads((case / "net.json").read_text())["layers"]:
        if layer["type"] not in registry():
            missing.add(layer["type"])
        elif "mode" in layer:
            [modes] = [each["choices"] for each in registry()[layer["type"]]["attributes"] if each["key"] == "mode"]
            missing |= {layer["mode"]} - set(modes)
    return sorted(missing)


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
    if missing := missing_features(case, commands):
        pytest.skip(f"not implemented: {', '.join(missing)}")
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
