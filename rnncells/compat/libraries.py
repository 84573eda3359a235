"""C functions of the libraries that torch has loaded."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from rnncells.compat.probes import optional

# Unix also searches a library's dependencies. Windows does not, but finds a loaded library by name.
_PATH = "torch_cpu.dll" if sys.platform == "win32" else optional("torch._C:__file__")


def c_function(name: str) -> Any:
    """None if there is none of this name."""
    try:
        return getattr(ctypes.CDLL(_PATH), name, None) if _PATH else None
    except OSError:
        return None
