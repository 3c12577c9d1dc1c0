"""Marvin's .tensor and .marvin files as NumPy arrays. The `marvin-tools` command has the rest."""

from .files import Error
from .tensors import read, read_records, write, write_records

__all__ = ["Error", "read", "read_records", "write", "write_records"]
