"""C functions of the libraries that torch has loaded."""

from __future__ import annotations

import ctypes
from typing import Any

from rnncells.compat.probes import optional

_PATH = optional("torch._C:__file__")


def c_function(name: str) -> Any:
    """None if there is none of this name."""
    try:
        return getattr(ctypes.CDLL(_PATH), name, None) if _PATH else None
    except OSError:
        return None
