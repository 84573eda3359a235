"""Reads named arrays from a mapping, an ``.npz`` file or an MXNet ``.params`` file."""

from __future__ import annotations

import math
import struct
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy
from torch import Tensor

from rnncells.interop import sources
from rnncells.weights.slots import as_tensor

_PARAMS_MAGIC = struct.pack("<QQ", 0x112, 0)
_OLD_ARRAY_MAGIC = 0xF993FAC8  # MXNet 0.11
_ARRAY_MAGICS = (0xF993FAC9, 0xF993FACA)  # the second marks NumPy's rules for shapes
_PARAMS_DTYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?"])) | {12: "V2"}


def read(source: Any, other: str, label: str = "", allow_params: bool = False) -> dict[str, Any]:
    """The arrays by name, less the ``:0`` that TensorFlow appends.

    Args:
        other: what the caller would have taken besides an ``.npz`` file, for the message.
    """
    if sources.is_file(source):
        with sources.opened(source) as file:
            source = _read_file(file, label or sources.label_of(source), other, allow_params)
    if not isinstance(source, Mapping):
        raise TypeError(
            f"source must be a mapping, a path or a binary file, got {type(source).__name__}"
        )
    arrays = {}
    for key, values in source.items():
        name = str(key).removesuffix(":0")
        if name in arrays:
            raise ValueError(f"source has {name} twice")
        arrays[name] = values
    return arrays


def tensors(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: as_tensor(name, values) for name, values in arrays.items()}


def _read_file(file: BinaryIO, label: str, other: str, allow_params: bool) -> dict[str, Any]:
    magic = sources.start_of(file)
    with sources.reading(label):
        if magic.startswith(b"PK"):
            return _read_npz(file)
        if magic == _PARAMS_MAGIC and allow_params:
            return _ParamsFile(file).arrays()
    raise ValueError(f"{label} is not an .npz file or {other}: it starts with {magic[:8]!r}")


def _read_npz(file: BinaryIO) -> dict[str, Any]:
    arrays, npy, budget = {}, numpy.lib.format, sources.Budget(sources.size_of(file))
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(".npy"):
                raise ValueError(f"it holds {member.filename}, which is not an .npy array")
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as stream:
                is_first = npy.read_magic(stream) == (1, 0)
                header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
                shape, _, dtype = header(stream)
                if dtype.hasobject:
                    raise ValueError(f"{name} holds pickled objects, which are never loaded")
                if math.prod(shape) * dtype.itemsize > member.file_size:
                    raise ValueError(f"{name} claims the shape {shape}, more than the file holds")
                budget.claim(name, shape, dtype.itemsize)
                stream.seek(0)
                arrays[name] = npy.read_array(stream, allow_pickle=False)
                if stream.read(1):  # only at the end does zipfile compare the checksum
                    raise ValueError(f"{name} is followed by bytes that its shape does not cover")
    return arrays


class _ParamsFile:
    """MXNet 1's format, after its magic number: a list of arrays, then a list of their names."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, sources.size_of(file)
        file.seek(len(_PARAMS_MAGIC))

    def arrays(self) -> dict[str, Any]:
        arrays = [self._array(f"array {i}") for i in range(self._count("the number of arrays"))]
        count = self._count("the number of names")
        names = [self._bytes(self._count("a name"), "a name").decode() for _ in range(count)]
        if len(set(names)) != len(arrays) or count != len(arrays):
            raise ValueError(f"it has {len(arrays)} arrays but {len(set(names))} distinct names")
        return dict(zip(names, arrays, strict=True))

    def _array(self, what: str) -> Any:
        *shape, _, _, code = self._numbers(f"<{self._shape_layout(what)}3i", what)  # _: the device
        if code not in _PARAMS_DTYPES or min(shape, default=0) < 0:
            raise ValueError(f"{what} has the type code {code} and the shape {tuple(shape)}")
        dtype = numpy.dtype(_PARAMS_DTYPES[code])
        data = self._bytes(math.prod(shape) * dtype.itemsize, what)
        return numpy.frombuffer(data, dtype).reshape(shape)

    def _shape_layout(self, what: str) -> str:
        (magic,) = self._numbers("<I", what)
        if magic in _ARRAY_MAGICS:
            (storage, rank), kind = self._numbers("<iI", what), "q"
        elif magic == _OLD_ARRAY_MAGIC:
            storage, (rank,), kind = 0, self._numbers("<I", what), "q"
        else:  # before MXNet 0.11 an array started with its rank
            storage, rank, kind = 0, magic, "I"
        if storage != 0 or rank > 32:
            raise ValueError(f"{what} is not a dense array")
        return f"{rank}{kind}"

    def _count(self, what: str) -> int:
        (count,) = self._numbers("<Q", what)
        if count > self.size:
            raise ValueError(f"{what} is given as {count}, in a file of {self.size} bytes")
        return count

    def _numbers(self, layout: str, what: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._bytes(struct.calcsize(layout), what))

    def _bytes(self, count: int, what: str) -> bytes:
        left = self.size - self.file.tell()
        if count > left:
            raise ValueError(f"{what} needs {count} bytes, but the file ends after {left} more")
        return self.file.read(count)
