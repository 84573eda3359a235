"""Compiles a kernel's text with NVRTC, which needs no toolkit and no card, through a disk cache."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from rnncells.backends.gpu import cache

HEADERS = Path(__file__).parents[2] / "csrc" / "cuda"


def checked(function: Any, *args: Any) -> Any:
    """Calls a function of ``cuda.bindings``, and raises if its first result is not success."""
    status, *results = function(*args)
    if status != 0:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def architectures() -> list[int]:
    return list(checked(nvrtc.nvrtcGetSupportedArchs))


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(HEADERS.glob("*.cuh"))}


def cubin(text: str, architecture: int) -> bytes:
    """The compiled kernel. If the cache is damaged or cannot be written, it is compiled again."""
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--std=c++17", b"-default-device"]
    key = repr((text, options, _headers(), checked(nvrtc.nvrtcVersion))).encode()
    path = cache.folder() / f"{hashlib.sha256(key).hexdigest()}.kernel"
    if (image := cache.read(path)) is None:
        cache.write(path, image := _compile(text, options))
        with contextlib.suppress(OSError):
            path.with_suffix(".cu").write_text(text)  # for people to read
    return image


def _compile(text: str, options: list[bytes]) -> bytes:
    names, contents = list(_headers()), list(_headers().values())
    program = checked(
        nvrtc.nvrtcCreateProgram, text.encode(), b"step.cu", len(names), contents, names
    )
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != 0:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            raise RuntimeError(f"NVRTC cannot compile a kernel:\n{log.decode(errors='replace')}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    result = bytes(checked(get_size, program))  # the bindings fill it in place
    checked(get, program, result)
    return result
