"""Layers with random options, called in every form, against their equations in a plain loop."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from helpers.properties import HOST_TARGETS, Call, cases, compare, plain_loop, values
from helpers.support import EMULATED_TARGETS, GPU_TARGETS, KINDS


def equations(layer, suffix, x, state):
    w_ih, w_hh, b_ih, b_hh, w_hr = (
        getattr(layer, name + suffix, None)
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")
    )
    a, u = F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh)
    if layer.mode == "LSTM":
        i, f, g, o = (a + u).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        h = h if w_hr is None else F.linear(h, w_hr)
        return h, [h, c]
    if layer.mode == "GRU":
        r, z, _ = (a + u).sigmoid().chunk(3, 1)
        h = z * state[0] + (1 - z) * (a.chunk(3, 1)[2] + r * u.chunk(3, 1)[2]).tanh()
    else:
        h = getattr(torch, layer.nonlinearity)(a + u)
    return h, [h]


def state_shapes(layer, batch):
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    return [(layer.num_layers * (1 + layer.bidirectional), batch, width) for width in widths]


def oracle(call, layer, x, hx):
    zeros, finals = [x.new_zeros(shape) for shape in state_shapes(layer, call.batch)], []
    for level in range(layer.num_layers):
        x, outputs = F.dropout(x, layer.dropout if level else 0, layer.training), []
        for suffix in ("", "_reverse")[: 1 + layer.bidirectional]:
            step = functools.partial(equations, layer, f"_l{level}{suffix}")
            first = [h[len(finals)] for h in (zeros if hx is None else tree_leaves(hx))]
            way = call._replace(reverse=bool(suffix))
            y, last = plain_loop(step, x, first, way, [h[0] for h in zeros])
            outputs.append(y)
            finals.append(last)
        x = torch.cat(outputs, 2)
    return x, [torch.stack(h) for h in zip(*finals, strict=True)]


def padded(call, layer, x, hx):
    y, state = layer(call.swap(x), hx, **call.masks())
    return call.swap(y), state


def packed(call, layer, x, hx):
    is_sorted = call.lengths == sorted(call.lengths, reverse=True)
    y, state = layer(pack_padded_sequence(x, call.lengths, enforce_sorted=is_sorted), hx)
    return pad_packed_sequence(y, total_length=call.steps)[0], state


def unbatched(call, layer, x, hx):
    resets = None if call.resets is None else call.resets[:, 0]
    hx = hx if hx is None else tree_map(lambda h: h[:, 0], hx)
    results = layer(x[:, 0], hx, lengths=call.lengths and call.lengths[0], resets=resets)
    return tree_map(lambda y: y[:, None], results)


def pieces(call, size):
    for start in range(0, call.steps, size):
        span = slice(start, start + size)
        steps = len(range(call.steps)[span])
        lengths = call.lengths and [min(max(n - start, 0), steps) for n in call.lengths]
        resets = None if call.resets is None else call.resets[span]
        yield span, call._replace(steps=steps, lengths=lengths, resets=resets)


def stepped(call, layer, x, hx):
    outputs = []
    for span, piece in pieces(call, 1):
        y, hx = padded(piece, layer, x[span], hx)
        outputs.append(y)
    return torch.cat(outputs), hx


def streamed(call, layer, x, hx):
    """A reset at the start of a chunk is made with ``reset``."""
    stream, outputs = rnncells.Stateful(layer), []
    stream.state = hx
    for span, piece in pieces(call, 2):
        if piece.resets is not None:
            stream.reset(piece.resets[0] & piece.valid()[0])
            piece = piece._replace(resets=piece.resets & (torch.arange(piece.steps) > 0)[:, None])
        outputs.append(call.swap(stream(call.swap(x[span]), **piece.masks())[0]))
    return tree_map(torch.Tensor.detach, (torch.cat(outputs), stream.state))


def unfused(call, layer, x, hx):
    stack, start = layer.unfuse(), None
    if hx is not None:
        entries = itertools.chain(*zip(*tree_leaves(hx), strict=True))
        start = tree_map(lambda _: next(entries), stack.initial_state(x[0]))
    y, state = call.unroll(stack.unroll, x, start)
    leaves, count = tree_leaves(state), 1 + (layer.mode == "LSTM")
    return y, [torch.stack(leaves[i::count]) for i in range(count)]


def check_layer(rng, target, call, sizes):
    form = rng.choice([padded] * 4 + [packed, packed, unbatched, stepped, streamed, unfused])
    call, is_whole = call._replace(reverse=False), form not in (stepped, streamed)
    if form is packed:
        lengths = [rng.randint(1, call.steps) for _ in range(call.batch)]
        call = call._replace(lengths=sorted(lengths)[::-1] if rng.random() < 0.3 else lengths)
        call = call._replace(resets=None)
    if form is unbatched:
        resets = None if call.resets is None else call.resets[:, :1]
        call = call._replace(batch=1, lengths=call.lengths and call.lengths[:1], resets=resets)
    (name, options), hidden = KINDS[rng.choice(list(KINDS))], rng.choice(sizes)
    levels, dtype = rng.choice([1, 1, 2, 3]), rng.choice([torch.float32, torch.float64])
    options = options | ({"proj_size": rng.randrange(hidden)} if "proj_size" in options else {})
    if levels > 1 and is_whole and form is not packed and target in HOST_TARGETS:
        options["dropout"] = rng.choice([0, 0.3])
    options |= {"bias": rng.random() < 0.8, "bidirectional": is_whole and rng.random() < 0.4}
    layer = getattr(rnncells, name)(
        rng.choice(sizes), hidden, levels, batch_first=call.batch_first, **options
    )
    hx = tuple(values(rng, *shape) for shape in state_shapes(layer, call.batch))
    hx = None if rng.random() < 0.3 else hx if name == "LSTM" else hx[0]
    args = (call.sequence(rng, layer.input_size), hx)

    def expected(*args):
        with torch.set_grad_enabled(form is not streamed):
            return oracle(call, *args)

    run = functools.partial(form, call)
    compare(rng, target, call, layer.train(rng.random() < 0.7), args, run, expected, dtype)


@cases(4)
def test_random_layers(rng):
    is_large = rng.random() < 0.1  # enough work for threads, packed weights and several chunks
    call = Call.random(rng, (1, 5, 13), (1, 5, 37)) if is_large else Call.random(rng)
    sizes = (33, 64, 130) if is_large else (1, 3, 8, 17, 20, 40)
    check_layer(rng, rng.choice(HOST_TARGETS), call, sizes)


@pytest.mark.parametrize("backend", GPU_TARGETS + EMULATED_TARGETS)
@cases(0.003)
def test_random_layers_on_the_gpu_back_ends(backend, rng):
    check_layer(rng, backend, Call.random(rng, (1, 3), (1, 3, 19)), (3, 20))
