"""Triton's disk cache, made to survive damage and a folder that cannot be written.

By itself Triton raises on both, or hands a damaged binary to the driver. With a Triton that lacks
the names used here, its own cache serves as it is. Importing this imports Triton.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rnncells.compat.forks import new_lock
from rnncells.compat.probes import optional

_knobs = optional("triton:knobs.cache")
_FileCacheManager: Any = optional("triton.runtime.cache:FileCacheManager", object)
_setting = new_lock()


@contextlib.contextmanager
def checked_cache() -> Iterator[None]:
    """The setting is the whole process's, so it is put back. A user's own manager stays."""
    with _setting, contextlib.ExitStack() as stack:
        if _FileCacheManager is not object and getattr(_knobs, "manager_class", object) is None:
            _knobs.manager_class = _Manager
            stack.callback(delattr, _knobs, "manager_class")
        yield


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="rnncells-")


def _digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _is_whole(path: str) -> bool:
    try:
        return Path(f"{path}.sha256").read_bytes() == _digest(path)
    except OSError:
        return False


class _Manager(_FileCacheManager):
    """Keeps a digest beside each file. What does not match it is missing, and is made anew."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self.is_override = override  # such files are the user's, and have no digest
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._move_to_spare_folder()

    def _move_to_spare_folder(self) -> None:
        self.cache_dir = str(Path(_spare_folder().name, self.key))
        self.lock_path = str(Path(self.cache_dir, "lock"))

    def get_file(self, filename: str) -> str | None:
        path = super().get_file(filename)
        return path if path and (self.is_override or _is_whole(path)) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        listing = self.get_file(f"__grp__{filename}")
        paths = json.loads(Path(listing).read_text())["child_paths"] if listing else {}
        return paths if paths and all(map(_is_whole, paths.values())) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        try:
            return self._put(data, filename)
        except OSError:
            self._move_to_spare_folder()
            return self._put(data, filename)

    def _put(self, data: Any, filename: str) -> str:
        path = super().put(data, filename)
        super().put(_digest(path), f"{filename}.sha256")
        return path
