"""Runs the real PTX of both GPU back ends on the CPU, and checks what it does with memory.

    with ptx.emulated() as card, rnncells.use_backend("cuda"):
        layer(x)  # CPU tensors

To teach it an instruction, add a row (see ``table.py``) to ``integers.py``, ``floats.py``,
``transfers.py``, ``tensor_cores.py`` or ``clusters.py``. For a driver call, add a method to
``Card``.
"""

from .card import Card
from .errors import Fault, Unsupported
from .install import emulated
from .scheduler import Launch

__all__ = ["Card", "Fault", "Launch", "Unsupported", "emulated"]
