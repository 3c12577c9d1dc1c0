"""Decorators that repeat a test over devices and precisions. `pytest -m gpu` selects the GPU runs."""

import pytest

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("0", id="gpu", marks=pytest.mark.gpu)])


def in_precisions(*precisions: str) -> pytest.MarkDecorator:
    return pytest.mark.parametrize("precision", precisions)


in_each_precision = in_precisions("half", "bfloat16", "float", "double")

# Each precision times its own plans on the GPU, so long lists of nets run there in the two common ones only.
in_main_builds = pytest.mark.parametrize(
    ("precision", "device"),
    [
        *[(precision, "cpu") for precision in ("half", "bfloat16", "float", "double")],
        *[
            pytest.param(precision, "0", id=f"{precision}-gpu", marks=pytest.mark.gpu)
            for precision in ("half", "float")
        ],
    ],
)
