"""Reads named arrays from a mapping, an ``.npz`` file or an MXNet ``.params`` file."""

from __future__ import annotations

import math
import os
import struct
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy
from torch import Tensor

from rnncells.weights.slots import as_tensor

_PARAMS_MAGIC = struct.pack("<QQ", 0x112, 0)
_ARRAY_MAGICS = (0xF993FAC9, 0xF993FACA)  # the second marks NumPy's rules for shapes
_PARAMS_DTYPES = {0: "<f4", 1: "<f8", 2: "<f2", 3: "u1", 4: "<i4", 5: "i1", 6: "<i8"}


def read(source: Any, allow_params: bool = False) -> dict[str, Tensor]:
    """The arrays by name, less the ``:0`` that TensorFlow appends."""
    if isinstance(source, str | os.PathLike):
        source = _read_file(os.fspath(source), allow_params)
    if not isinstance(source, Mapping):
        raise TypeError(f"source must be a mapping or a path, got {type(source).__name__}")
    arrays = {}
    for key, values in source.items():
        name = str(key).removesuffix(":0")
        if name in arrays:
            raise ValueError(f"source has {name} twice")
        arrays[name] = as_tensor(name, values)
    return arrays


def _read_file(path: str, allow_params: bool) -> dict[str, Any]:
    with open(path, "rb") as file:
        magic = file.read(len(_PARAMS_MAGIC))
        try:
            if magic.startswith(b"PK"):
                return _read_npz(file)
            if magic == _PARAMS_MAGIC and allow_params:
                return _ParamsFile(file).arrays()
        except Exception as error:  # zipfile, zlib and NumPy's parser raise a dozen types
            raise ValueError(f"cannot read {path}: {error}") from error
    kinds = "an .npz or MXNet .params file" if allow_params else "an .npz file"
    raise ValueError(f"{path} is not {kinds}: it starts with {magic[:8]!r}")


def _read_npz(file: BinaryIO) -> dict[str, Any]:
    arrays, npy = {}, numpy.lib.format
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
                stream.seek(0)
                arrays[name] = npy.read_array(stream, allow_pickle=False)
                if stream.read(1):  # only at the end does zipfile compare the checksum
                    raise ValueError(f"{name} is followed by bytes that its shape does not cover")
    return arrays


class _ParamsFile:
    """MXNet 1's format, after its magic number: a list of arrays, then a list of their names."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.size = os.fstat(file.fileno()).st_size

    def arrays(self) -> dict[str, Any]:
        arrays = [self._array(f"array {i}") for i in range(self._count("the number of arrays"))]
        count = self._count("the number of names")
        names = [self._bytes(self._count("a name"), "a name").decode() for _ in range(count)]
        if len(set(names)) != len(arrays) or count != len(arrays):
            raise ValueError(f"it has {len(arrays)} arrays but {len(set(names))} distinct names")
        return dict(zip(names, arrays, strict=True))

    def _array(self, what: str) -> Any:
        magic, storage, rank = self._numbers("<IiI", what)
        if magic not in _ARRAY_MAGICS or storage != 0 or rank > 32:
            raise ValueError(f"{what} is not a dense array")
        *shape, _, _, code = self._numbers(f"<{rank}q3i", what)  # between them lies the device
        if code not in _PARAMS_DTYPES or min(shape, default=0) < 0:
            raise ValueError(f"{what} has the type code {code} and the shape {tuple(shape)}")
        dtype = numpy.dtype(_PARAMS_DTYPES[code])
        data = self._bytes(math.prod(shape) * dtype.itemsize, what)
        return numpy.frombuffer(data, dtype).reshape(shape)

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
