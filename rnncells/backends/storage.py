"""Whether tensors have the memory that their shapes claim. FSDP and offloading shrink storages."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor


def check_storage(tensors: Iterable[Tensor]) -> None:
    """Raises for a tensor that a kernel, or one of torch's copies, would read out of bounds."""
    for x in tensors:
        if x.is_contiguous():
            extent = x.nbytes
        else:
            last = sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
            extent = (last + 1) * x.itemsize
        needed = x.storage_offset() * x.itemsize + extent
        if extent and needed > (held := x.untyped_storage().nbytes()):
            raise ValueError(
                f"a tensor of shape {tuple(x.shape)} has no storage for its values: it needs "
                f"{needed} bytes and has {held}; restore it before the forward and backward pass"
            )
