"""marvin_tools reads and writes tensor files. tests/support/files.py, which is written apart, is the judge."""

import struct

import marvin_tools
import numpy as np
import pytest
from marvin_tools.tensors import MAPPED_BYTES
from support import files


@pytest.mark.parametrize("kind", files.TYPES, ids=str)
def test_every_type_is_read_and_written(tmp_path, kind):
    values = np.frombuffer(np.random.default_rng(0).bytes(24 * kind.itemsize), kind).reshape(2, 3, 4)
    records = [("conv.weight", values), ("", values[0, 0, :1].reshape(())), ("é", values[:0]), ("é", values.T)]
    marvin_tools.write_records(tmp_path / "ours.marvin", records)
    assert (tmp_path / "ours.marvin").read_bytes() == files.encode(records)
    assert files.encode(marvin_tools.read_records(tmp_path / "ours.marvin")) == files.encode(records)


def test_big_endian_arrays_mappings_and_npy_files(tmp_path):
    marvin_tools.write_records(tmp_path / "new/a.marvin", {"a": np.array([1, 2], ">i4")})
    assert (tmp_path / "new/a.marvin").read_bytes() == files.encode([("a", np.int32([1, 2]))])
    marvin_tools.write(str(tmp_path / "a.npy"), [[1.5]])
    assert np.load(tmp_path / "a.npy").tolist() == marvin_tools.read(tmp_path / "a.npy").tolist() == [[1.5]]


def test_a_large_file_is_mapped_and_stays_as_it_is(tmp_path):
    path, values = tmp_path / "large.tensor", np.arange(MAPPED_BYTES // 4 + 3, dtype=np.int32)
    marvin_tools.write(path, values)
    mapped = marvin_tools.read(path)
    assert isinstance(mapped, np.memmap)
    mapped[-1] = -1
    assert np.array_equal(files.read_array(path), values)
    marvin_tools.write(path, mapped[::-1])
    assert files.read_array(path)[:2].tolist() == [-1, values[-2]]


def test_trailing_zero_bytes_are_no_record(tmp_path):
    (tmp_path / "a.tensor").write_bytes(files.encode([("", np.float16([3]))]) + bytes(21))
    assert [array.tolist() for _, array in marvin_tools.read_records(tmp_path / "a.tensor")] == [[3]]


def test_a_damaged_file_is_named(tmp_path):
    whole = files.encode([("name", np.ones((2, 3), np.float32))])
    shapes = [struct.pack("<BIii2i", 1, 4, 0, 2, *shape) + bytes(99) for shape in ((-2, -3), (2**31 - 1, 2**31 - 1))]
    for content in *(whole[:size] for size in range(len(whole))), *shapes, b"<html>Not found</html>", b"\x93NUMPY":
        (tmp_path / "bad.tensor").write_bytes(content)
        with pytest.raises(marvin_tools.Error, match=r"bad\.tensor"):
            marvin_tools.read_records(tmp_path / "bad.tensor")


def test_a_refused_array_leaves_the_old_file(tmp_path):
    (tmp_path / "a.marvin").write_bytes(b"old")
    with pytest.raises(marvin_tools.Error, match="complex"):
        marvin_tools.write_records(tmp_path / "a.marvin", {"good": [1.0], "bad": [1j]})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
