"""Lengths, resets and a backward direction by torch's own operation, which knows none of them."""

from __future__ import annotations

import numpy
import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.compat.modes import has_values, transform_in_use
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime.floor import operation, packing
from rnncells.runtime.floor.stock import Stock, by_reference

# On the CPU torch's LSTM is 1.5 to 5 times as fast on padded rows as on packed ones. So a call
# stays padded if it has enough steps to repay oneDNN's start, and a large enough share are real.
_LEAST_STEPS, _LEAST_FILL = 8, 0.4

# In the padding, a huge number of this sign is added to each gate. An LSTM then keeps its c, and a
# ReLU layer cannot grow to infinity. The other layers' states are bounded anyway.
_STOPS = {"LSTM": (-1, 1, 0, 0), "RNN_RELU": (-1,)}


def run(call: Stock, operands: Tensors) -> list[Tensor]:
    """The results of any call with at least one step and row."""
    walk, x = call.walk, operands[0]
    is_masked = walk.lengths is not None or call.resets is not None
    is_captured = is_masked and x.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_captured and walk.lengths is not None and walk.lengths.is_cpu:
        # As constants, since a CUDA graph must not point into host memory.
        rows = [torch.full((1,), n, device=x.device) for n in walk.lengths.tolist()]
        call = call._replace(walk=(walk := walk._replace(lengths=torch.cat(rows))))
    if call.resets is not None:
        can_read = has_values(call.resets) and not is_captured
        return (_packed if can_read else by_reference)(call, operands)
    if walk.lengths is None:
        return _backward_only(call, operands) if walk.reverse[0] else operation.run(call, operands)
    if not (walk.lengths.is_cpu and has_values(walk.lengths)) or transform_in_use():
        return (_padded if x.is_floating_point() else by_reference)(call, operands)
    fill = sum(walk.lengths.tolist()) / (walk.steps * walk.batch)
    if fill == 1:
        return run(call._replace(walk=walk._replace(lengths=None)), operands)
    is_quick = call.mode == "LSTM" and x.is_cpu and x.dtype == torch.float32
    is_quick = is_quick and operands[1].shape == operands[2].shape  # oneDNN has no projection
    if is_quick and walk.steps >= _LEAST_STEPS and fill >= _LEAST_FILL:
        return _padded(call, operands)
    return _packed(call, operands)


def _backward_only(call: Stock, operands: Tensors) -> list[Tensor]:
    time, forward = int(call.walk.batch_first), call._replace(walk=call.walk.turned())
    y, *finals = operation.run(forward, [operands[0].flip(time), *operands[1:]])
    return [y.flip(time), *finals]


def _padded(call: Stock, operands: Tensors) -> list[Tensor]:
    """Runs each direction of each level over all steps. It never reads the lengths on the host."""
    x, states, weights = call.split(operands)
    walk, count = call.walk._replace(batch_first=False), len(weights) // len(states[0])
    valid = walk.valid(x.device)
    assert valid is not None
    valid, finals = valid[..., None], []
    x, firsts = call.walk.time_major(x).where(valid, 0), [h.where(valid[0], 0) for h in states]
    for level in range(0, len(states[0]), len(walk.reverse)):
        outputs = []
        for i, reverse in enumerate(walk.reverse, level):
            first, own = [h[i : i + 1] for h in firsts], weights[i * count : (i + 1) * count]
            marked, own = _with_stop(call.mode, walk.flipped(x) if reverse else x, own, valid)
            y, _, *c = operation.run(Stock(call.mode, Walk(*walk[:2])), [marked, *first, *own])
            outputs.append(walk.flipped(y) if reverse else y)
            finals.append([walk.last(y)[None], *c])
        x = (torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0]).where(valid, 0)
    pairs = zip(zip(*finals, strict=True), states, strict=True)
    return [
        call.walk.restore(x).contiguous(),
        *(torch.cat(h).where(valid[0], h0) for h, h0 in pairs),
    ]


def _with_stop(mode: str, x: Tensor, weights: Tensors, valid: Tensor) -> tuple[Tensor, Tensors]:
    """One more input feature, which is 1 in the padding, and its weights, which saturate gates."""
    if mode not in _STOPS:
        return x, weights
    push, rows = max(1e4, torch.finfo(x.dtype).max ** 0.5), len(weights[0]) // len(_STOPS[mode])
    column = torch.cat([x.new_full((rows, 1), sign * push) for sign in _STOPS[mode]])
    marked = torch.cat([x, (~valid).to(x.dtype)], 2)
    return marked, [torch.cat([weights[0], column], 1), *weights[1:]]


def _packed(call: Stock, operands: Tensors) -> list[Tensor]:
    """One packed call for all stretches of all rows, which leaves the padding unread."""
    x, states, weights = call.split(operands)
    walk, found = call.walk, packing.of(call.walk, call.resets)
    if found is None:
        return by_reference(call, operands)
    tokens, sizes = _index(found.tokens, x), torch.from_numpy(found.batch_sizes)
    firsts = states if call.resets is None else [_with_zeros(h) for h in states]
    count, reverse = len(found.sources[0]), (False, *walk.reverse[1:])
    packed = Stock(call.mode, Walk(len(found.batch_sizes), count, reverse, False, None, sizes))
    data = x.flatten(0, 1).index_select(0, tokens)
    y, *finals = operation.run(packed, [data, *_rows(firsts, found.sources), *weights])
    if found.has_empty_rows:
        finals = [torch.cat(pair, 1) for pair in zip(finals, states, strict=True)]
    y = y.new_zeros(walk.steps * walk.batch, y.shape[1]).index_copy_(0, tokens, y)
    return [y.view(*x.shape[:2], -1), *_rows(finals, found.ends)]


def _with_zeros(state: Tensor) -> Tensor:
    return torch.nn.functional.pad(state, (0, 0, 0, 1))


def _index(values: numpy.ndarray, like: Tensor) -> Tensor:
    index = torch.from_numpy(values)
    return index if like.is_cpu else index.to(like.device, non_blocking=like.is_cuda)


def _rows(states: Tensors, rows: list[numpy.ndarray]) -> list[Tensor]:
    """Of each state ``(L * D, B, H)``, the given rows: for all directions, or for each."""
    if len(rows) == 1:
        index = _index(rows[0], states[0])
        return [h.index_select(1, index) for h in states]
    index = _index(numpy.stack(rows * (len(states[0]) // 2)), states[0])[..., None]
    return [h.gather(1, index.expand(-1, -1, h.shape[2])) for h in states]
