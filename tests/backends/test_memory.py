"""Failed allocations, and tensors past 2^31 elements."""

import ctypes
import mmap
import weakref

import pytest
import torch

import rnncells
from helpers.isolated import isolated, linux_only, spare_memory
from helpers.support import assert_close, on_target, train_once
from rnncells.backends.cpu import recycle

pytestmark = linux_only
MB = 1 << 20


def run_with_ever_more_memory(sizes, shape):
    """The kinds of error on the way to a limit under which the call succeeds."""
    for option, value in {-8: 1, -3: MB // 8}.items():  # one heap, which keeps no large block
        ctypes.CDLL(None).mallopt(option, value)
    layer, x, errors = rnncells.LSTM(*sizes), torch.randn(shape), set()
    torch.zeros(MB)  # starts OpenMP's threads, for want of which it would end the process
    train_once(layer, x[:2, :1])
    for spare in range(2 * MB, 400 * MB, 3 * MB):
        try:
            with spare_memory(spare):
                found = train_once(layer, x)
            break
        except (MemoryError, RuntimeError) as error:
            assert type(error) is MemoryError or "allocate memory" in str(error)
            errors.add(type(error))
    with on_target("reference"):
        assert_close(found, train_once(layer, x))
    return errors


@pytest.mark.parametrize(
    ("sizes", "shape", "error", "threads"),
    [((8, 500), (8, 16, 8), MemoryError, 2), ((8, 32), (6, 3000, 8), RuntimeError, 1)],
    ids=["in the engine", "in torch"],
)
def test_a_failed_allocation_raises_and_the_layer_goes_on(sizes, shape, error, threads):
    assert error in isolated(run_with_ever_more_memory, sizes, shape, threads=threads)


def allocate_beside_idle_blocks():
    like = torch.empty(0)
    recycle.empty((128 * MB // 4,), like)
    with spare_memory(4 * MB):
        size = recycle.empty((40 * MB // 4,), like).fill_(1).nbytes
        with pytest.raises(RuntimeError, match="allocate memory"):
            recycle.empty((200 * MB // 4,), like)
    return size


def test_idle_blocks_give_way_when_memory_is_short():
    assert isolated(allocate_beside_idle_blocks) == 40 * MB


def lend_at_exit():
    like = torch.empty(0)
    held = recycle.empty((MB,), like)
    weakref.finalize._exitfunc()
    return recycle.empty((MB,), like).data_ptr() != held.data_ptr()


def test_a_block_in_use_is_not_lent_again_while_python_exits():
    assert isolated(lend_at_exit)


def far_apart(x, axis):
    """A copy whose entries along the axis span over 2^32 elements, in pages that stay untouched."""
    x = x.detach().movedim(axis, 0)
    stride = 2**32 // (len(x) - 1) + 16
    size = (stride * (len(x) - 1) + x[0].numel()) * x.element_size()
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    block.madvise(mmap.MADV_NOHUGEPAGE)
    spread = torch.frombuffer(block, dtype=x.dtype).as_strided(
        x.shape, (stride, *x[0].contiguous().stride())
    )
    return spread.copy_(x).movedim(0, axis)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("steps", "batch"), [(2, 2), (9, 20)])  # weights as they lie, and packed
def test_offsets_past_32_bits(steps, batch, axis, dtype):
    layer = rnncells.GRU(4, 20, 2, bidirectional=True).to(dtype)
    x, h = torch.randn(steps, batch, 4, dtype=dtype), torch.randn(4, batch, 20, dtype=dtype)
    seed, lengths = torch.randn(steps, batch, 40, dtype=dtype), torch.arange(batch) % steps + 1

    def results(place):
        weights = {
            name: p if p.dim() == 1 else place(p, 0) for name, p in layer.state_dict().items()
        }
        sources = [t.requires_grad_() for t in (place(x, axis), place(h, axis), *weights.values())]
        call = (layer, weights, tuple(sources[:2]), {"lengths": lengths})
        y, _ = torch.func.functional_call(*call)
        with torch.no_grad():
            inferred = torch.func.functional_call(*call)
        return y, inferred, torch.autograd.grad(y, sources, place(seed, axis))

    with on_target("cpu"):
        expected = results(lambda t, axis: t.clone())
        torch.testing.assert_close(results(far_apart), expected, rtol=0, atol=0)
