"""Opens what the user passed, and guards against files that are damaged or claim too much."""

from __future__ import annotations

import contextlib
import importlib
import io
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

# Weights hardly compress, so a file that unpacks to more than this is lying about its contents.
_GROWTH, _ALLOWANCE = 32, 64 << 20


class Budget:
    """How many bytes a file of some size may unpack to, all of its arrays together."""

    def __init__(self, size: int) -> None:
        self.left = _ALLOWANCE
        self.add(size)

    def add(self, size: int) -> None:
        """Counts so many more bytes as part of the file."""
        self.left += _GROWTH * size

    def claim(self, what: str, shape: Sequence[int], itemsize: int = 1) -> None:
        """Call it before reading or computing an array."""
        self.left -= math.prod(shape) * itemsize
        if self.left < 0 or min(shape, default=0) < 0:
            raise ValueError(f"{what} claims the shape {tuple(shape)}, more than the file holds")


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_file(source: Any) -> bool:
    return is_path(source) or hasattr(source, "read")


def label_of(source: Any) -> str:
    """What messages call the source."""
    name = os.fspath(source) if is_path(source) else getattr(source, "name", None)
    return name if isinstance(name, str) else "the source"


@contextlib.contextmanager
def opened(source: Any) -> Iterator[BinaryIO]:
    """A file that can seek and starts at 0. A file that the user opened stays open."""
    if is_path(source):
        with open(source, "rb") as file:
            yield file
    elif not hasattr(source, "read") or isinstance(source, io.TextIOBase):
        raise TypeError(f"source must be a path or a binary file, got {type(source).__name__}")
    elif hasattr(source, "seekable") and source.seekable() and source.tell() == 0:
        try:
            yield source
        finally:
            source.seek(0)  # so that another layer can be loaded from it
    else:
        yield io.BytesIO(source.read())


def size_of(file: BinaryIO) -> int:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    return size


def start_of(file: BinaryIO) -> bytes:
    """The bytes that tell the format."""
    file.seek(0)
    start = file.read(16)
    file.seek(0)
    return start


@contextlib.contextmanager
def reading(label: str) -> Iterator[None]:
    """Turns the dozen types that the formats' libraries raise for a damaged file into one."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(f"cannot read {label}: {error}") from error


def library(name: str, extra: str) -> Any:
    """Imports the library of an optional extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"reading this file needs {name}: run `pip install {name}`, or install rnncells "
            f"with the extra [{extra}]",
            name=name,
        ) from error
