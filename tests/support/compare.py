"""The one numerical comparison."""

import numpy as np
from numpy.typing import ArrayLike

# Relative L2 error of a few layers' results: some tens of roundings, and in float cuDNN's transform-based algorithms.
TOLERANCE = {"half": 1e-2, "bfloat16": 5e-2, "float": 1e-4, "double": 1e-9}


def assert_close(
    actual: ArrayLike, expected: ArrayLike, tolerance: float, what: str = "result", origin: ArrayLike = 0
) -> None:
    """Requires |actual - expected| <= tolerance * |expected - origin| in the L2 norm.

    Give starting weights as `origin` to measure against the size of an update. NaN, infinity, unequal shapes and a
    reference of norm zero always fail: each would let a broken computation through.
    """
    __tracebackhide__ = True
    found, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert found.shape == wanted.shape, f"{what} has the wrong shape"
    assert np.isfinite(found).all(), f"{what} is not finite"
    size = np.linalg.norm(wanted - np.asarray(origin, np.float64))
    assert 0 < size < np.inf, f"the reference for {what} is zero or not finite"
    error = np.linalg.norm(found - wanted) / size
    assert error <= tolerance, f"{what} is off by {error:.3g} of its norm"
