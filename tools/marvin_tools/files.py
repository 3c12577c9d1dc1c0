"""The one error type, and the rules for finding inputs and replacing outputs, which are the program's own."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


class Error(ValueError):
    """Bad input. The message names the cause."""


def locate(name: str, named_in: Path) -> Path:
    """A name is relative to the working directory or, when it is not there, to the file that holds it."""
    return Path(name) if os.path.exists(name) else named_in.parent / name


def refuse_overwriting(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    read = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in read:
            raise Error(f"{path} is an input too; choose another output")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise Error(f"cannot write {path}: it is not a plain file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
