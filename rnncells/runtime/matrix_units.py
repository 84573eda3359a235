"""Which stock calls go to torch because it has matrix units that the engine does not use.

Those are Intel's AMX for bfloat16, and Apple's for float32, which torch reaches through Accelerate.
They multiply several times as fast as vector units, but torch's loop spends tens of microseconds on
each step, and as long on the gates as on a narrow product. The limits are reasoned, not measured.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import is_autocast
from rnncells.compat import flags
from rnncells.compat.probes import constant
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime.dtypes import result_dtype

LEAST_WIDTH = 256  # of the state; below it the gates outweigh the products
LEAST_ROWS = 16  # the height of a unit's tile
# Of rows * width**2, for each thread. An LSTM's step of this size takes the engine some 100 us.
LEAST_WORK = 2**19

WHY = "torch has this processor's matrix units, and the call is large enough for them"


def find_dtype() -> torch.dtype | None:
    """What torch multiplies in matrix units on this processor, if anything."""
    has = torch.cpu.get_capabilities()
    if has.get("amx_bf16") and torch.backends.mkldnn.is_available():
        return torch.bfloat16
    if has.get("neon") and "BLAS_INFO=accelerate" in torch.__config__.show():
        return torch.float32
    return None


dtype = constant(functools.cache(find_dtype))


def may_win(x: Tensor, rows: int, width: int) -> bool:
    """Whether a call on this input is large enough, and of a dtype that the units take."""
    if rows < LEAST_ROWS or width < LEAST_WIDTH or not _has_their_dtype(x):
        return False
    return rows * width**2 >= LEAST_WORK * torch.get_num_threads()


def are_in_question(operands: Tensors) -> bool:
    """What can be told even if a compiled program leaves the batch size open.

    The operands are those of a stock call: the input, the states ``(L * D, B, H)`` and the weights.
    """
    if dtype() is None or len(operands) < 3 or operands[1].dim() != 3 or not operands[0].is_cpu:
        return False
    _, rows, width = operands[1].shape
    if width < LEAST_WIDTH or not _has_their_dtype(operands[0]):
        return False
    if is_dynamo_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # a slow import

        if statically_known_true(rows < LEAST_ROWS):
            return False
    return not any(type(x) is Int8Weight for x in operands)


def win(operands: Tensors, has_state: bool) -> bool:
    """For a stock call. ``has_state`` is false if its states are zeros that stand for none."""
    if not (are_in_question(operands) and may_win(operands[0], *operands[1].shape[1:])):
        return False
    x, state, is_lstm = operands[0], operands[1], operands[2].dim() == 3
    if result_dtype(x) == torch.float32:  # on AMX, torch's LSTM alone stays in float32
        return dtype() == torch.float32 or not is_lstm
    # Torch's operation has one dtype for all, and a given float32 state must not be rounded.
    keeps_state = not has_state if is_autocast(x) else state.dtype == x.dtype
    return keeps_state and bool(torch.backends.mkldnn.enabled)


def _has_their_dtype(x: Tensor) -> bool:
    given = result_dtype(x)
    return given == dtype() or (given == torch.float32 and _may_round())


@constant
def _may_round() -> bool:
    """Whether the user lets torch give float32 products to units for bfloat16."""
    return dtype() == torch.bfloat16 and flags.allows_bfloat16("matmul")
