"""Reads an HDF5 file through h5py, without following a link out of it."""

from __future__ import annotations

import itertools
import math
import struct
from typing import Any, BinaryIO

import numpy
from torch import Tensor

from rnncells.interop import sources
from rnncells.weights.slots import as_tensor

MAGIC = b"\x89HDF\r\n\x1a\n"


class _CheckedReads:
    """The file as h5py reads it, with a check that the HDF5 library lacks.

    The library steps through a heap of strings by their sizes, and at a size of zero, as in a file
    with a blank stretch, it spins for ever and cannot be interrupted.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell

    def readinto(self, buffer: Any) -> int:
        start, data = self.tell(), self.read(len(buffer))
        if data.startswith(b"GCOL\x01"):
            self._check_heap(start + 16, start + int.from_bytes(data[8:16], "little"))
            self.seek(start + len(data))
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)

    def _check_heap(self, position: int, end: int) -> None:
        while position + 16 <= end:
            self.seek(position)
            number, size = struct.unpack("<H6xQ", self.read(16))
            step = 16 + -(-size // 8) * 8 if number else size  # entry 0 is the free space
            if not 0 < step <= end - position:
                raise ValueError("a heap of strings is damaged")
            position += step


class File:
    """All groups and datasets by path. Nothing is looked up in any other way."""

    def __init__(self, file: BinaryIO) -> None:
        self.h5py = sources.library("h5py", "keras")
        self.budget = sources.Budget(sources.size_of(file))
        self.root = self.h5py.File(_CheckedReads(file), "r")
        self.items: dict[str, Any] = {"": self.root}

    def __enter__(self) -> File:
        links: dict[str, Any] = {}
        try:
            self.root.visititems_links(links.__setitem__)
            for path, link in links.items():
                if not isinstance(link, self.h5py.HardLink):
                    raise ValueError(f"{path} is a link, and links are never followed")
            self.items |= {path: self.root[path] for path in links}
            self.datasets = {
                k: x for k, x in self.items.items() if isinstance(x, self.h5py.Dataset)
            }
        except BaseException:
            self.root.close()
            raise
        return self

    def __exit__(self, *error: Any) -> None:
        self.root.close()

    def address(self, path: str) -> int:
        """Where the item lies in the file, which grows as items are written."""
        return self.h5py.h5o.get_info(self.items[path].id).addr

    def text(self, path: str, key: str) -> str:
        """An attribute; empty if there is none."""
        return _decoded(self.items[path].attrs.get(key, "")) if path in self.items else ""

    def names(self, path: str, key: str) -> list[str]:
        """An attribute that is a list. Keras cuts a long one into numbered parts."""
        attributes = self.items[path].attrs
        numbered = (f"{key}{number}" for number in itertools.count())
        keys = (
            [key] if key in attributes else itertools.takewhile(attributes.__contains__, numbered)
        )
        return [_decoded(name) for part in keys for name in attributes[part]]

    def tensor(self, path: str) -> Tensor:
        dataset = self.datasets.get(path)
        if dataset is None:
            raise ValueError(f"{path} is missing")
        if dataset.external or dataset.is_virtual:
            raise ValueError(f"{path} lies in another file, and links are never followed")
        self.budget.claim(path, dataset.shape, dataset.dtype.itemsize)
        if dataset.chunks:  # HDF5 unpacks a whole chunk, however little of it is in use
            self.budget.claim(f"a chunk of {path}", dataset.chunks, dataset.dtype.itemsize)
        if not _is_stored(dataset):  # HDF5 would give zeros
            raise ValueError(f"{path} claims the shape {dataset.shape}, more than the file holds")
        if dataset.dtype.hasobject:
            raise ValueError(f"{path} must hold numbers")
        return as_tensor(path, numpy.asarray(dataset[()]))


def _is_stored(dataset: Any) -> bool:
    if dataset.chunks is None:
        return dataset.id.get_storage_size() >= dataset.nbytes
    axes = zip(dataset.shape, dataset.chunks, strict=True)
    return dataset.id.get_num_chunks() >= math.prod(math.ceil(n / chunk) for n, chunk in axes)


def _decoded(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
