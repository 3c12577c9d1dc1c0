"""The judges of the other tests are right themselves."""

import struct

import numpy as np
import pytest
from support import files
from support.compare import assert_close


def test_comparison_measures_relative_l2_error():
    assert_close([3, 4.05], [3, 4], 0.0101)
    with pytest.raises(AssertionError, match="off by"):
        assert_close([3, 4.05], [3, 4], 0.0099)


def test_comparison_of_updates_fails_when_nothing_moved():
    start, trained = [100, 100], [100.001, 100]
    assert_close(start, trained, 1e-3)
    with pytest.raises(AssertionError, match="off by"):
        assert_close(start, trained, 0.5, origin=start)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        pytest.param([1, np.nan], [1, 2], id="NaN found"),
        pytest.param([1, 2], [1, np.nan], id="NaN expected"),
        pytest.param([1, np.nan], [1, np.nan], id="NaN in both"),
        pytest.param([1, 2], [1, np.inf], id="infinity expected"),
        pytest.param([1, np.inf], [1, np.inf], id="infinity in both"),
        pytest.param([[1, 2]], [1, 2], id="shapes that broadcast"),
        pytest.param([0, 0], [0, 0], id="zero reference"),
        pytest.param([], [], id="empty"),
    ],
)
def test_comparison_fails_whatever_the_tolerance(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected, np.inf)


def test_record_bytes():
    content = bytes.fromhex("01 04000000 01000000 77 02000000 02000000 01000000 0000803f 000000c0")
    assert files.encode([("w", np.float32([[1], [-2]]))]) == content
    [(name, array)] = files.decode(content)
    assert (name, array.dtype, array.tolist()) == ("w", np.float32, [[1], [-2]])
    for damaged in (content[:-1], content + b"\0"):
        with pytest.raises(struct.error):
            files.decode(damaged)
