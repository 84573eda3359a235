"""The loops of ``bench/loops.py`` at small odd sizes, and the plain loop that judges them."""

import contextlib
import dataclasses
import functools
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from bench import loops, passes
from helpers.properties import Call
from helpers.support import assert_close, threads
from rnncells.backends.cpu import division

# The three matrix states are large enough to be replayed, and their steps span three blocks.
SIZES = {
    "lstm_stack": {"H": 7},
    "bn_lstm": {"I": 3, "H": 9},
    "ea_lstm": {"I": 3, "S": 4, "H": 9},
    "cfc": {"I": 3, "H": 7, "W": 11},
    "amp_gru": {"H": 3},
    "bahdanau": {"S": 13, "E": 3, "H": 67},
    "tacotron2": {"S": 19, "P": 3, "E": 6, "H": 7, "A": 21},
    "char_rnn": {"V": 11, "H": 7},
    "rnnt_greedy": {"H": 9, "V": 4},
    "rssm": {"A": 2, "E": 3, "H": 9, "G": 3, "K": 7},
    "mlstm": {"T": 35, "N": 1, "D": 23},
    "deltanet": {"T": 35, "N": 3, "D": 19},
    "mamba": {"T": 35, "D": 67, "N": 17},
    "lif": {"I": 31, "H": 9, "O": 3},
    "lru": {"H": 3, "N": 7},
    "crf_forward": {"K": 17},
    "hmm": {"K": 3},
    "kalman": {},
    "biquad": {},
    "lpc_synthesis": {"order": 7},
    "neural_ode": {"H": 9},
    "conv_lstm": {"C": 2, "H": 3, "S": 7},
    "graph_gru": {"N": 37, "H": 9},
}


@functools.cache
def case(name, dtype=torch.float64, **sizes):
    return loops.CASES[name](dtype, **{"T": 6, "B": 5} | SIZES[name] | sizes)


def plain_call(c):
    """The case's sizes, with no option."""
    steps = c.steps if c.inputs is None else len(tree_leaves(c.inputs)[0])
    return Call(steps, len(tree_leaves(c.state)[0]))


def shortened(c, steps):
    if c.inputs is None:
        return dataclasses.replace(c, steps=steps)
    return dataclasses.replace(c, inputs=tree_map(lambda x: x[:steps], c.inputs))


def _where(rows, new, old):
    return torch.where(rows.view(*rows.shape, *[1] * (new.dim() - rows.dim())), new, old)


def masked_loop(call, real, step, inputs, state, steps):
    """All rows take all steps, since a step may close over them; ``real`` says which count."""
    first, outputs = state, {}
    for t in range(call.steps)[:: -1 if call.reverse else 1]:
        if call.resets is not None and (boundary := t + call.reverse) < call.steps:
            cut = call.resets[boundary] & real[boundary]
            state = tree_map(functools.partial(_where, cut), first, state)
        y, new = step(None if inputs is None else tree_map(lambda x, t=t: x[t], inputs), state)
        outputs[t] = tree_map(lambda y, t=t: _where(real[t], y, torch.zeros_like(y)), y)
        state = tree_map(functools.partial(_where, real[t]), new, state)
    return tree_map(lambda *ys: torch.stack(ys), *map(outputs.get, range(call.steps))), state


def fused_loop(call, mask, step, inputs, state, steps):
    """``scan`` with the call's options, and with NaN in every step that does not count."""
    real = call.valid() if mask is None else mask

    def spoiled(x):
        return _where(real, x, torch.nan) if passes.is_inexact(x) else x

    inputs = None if inputs is None else call.swap(tree_map(spoiled, inputs))
    options = call.masks() | {"reverse": call.reverse, "batch_first": call.batch_first}
    mask = None if mask is None else call.swap(mask)
    outputs, state = rnncells.scan(step, inputs, state, steps=steps, mask=mask, **options)
    return call.swap(outputs), state


def expected(c, call, mask=None):
    loop = functools.partial(masked_loop, call, call.valid() if mask is None else mask)
    return passes.run(loop, c, c.trains, probe=True)


def found(c, call, mask=None, trains=True):
    loop = functools.partial(fused_loop, call, mask)
    return passes.run(loop, c, c.trains and trains, probe=True)


def as_numbers(tree):
    """Integer and complex tensors too, which ``assert_close`` would pass over."""
    leaves = [x.detach().resolve_conj() for x in tree_leaves(tree)]
    return [torch.view_as_real(x).double() if x.is_complex() else x.double() for x in leaves]


def assert_same(actual, wanted, dtype=torch.float64):
    assert_close(as_numbers(actual), as_numbers(wanted), dtype)


def check(c, call, wanted, mask=None, dtype=torch.float64):
    """Compares training, and inference, which runs other programs, with what is ``wanted``."""
    assert_same(found(c, call, mask), wanted, dtype)
    if c.trains:
        assert_same(found(c, call, mask, trains=False)[0], wanted[0], dtype)


@contextlib.contextmanager
def divided(in_lanes, parts, members, rows, chunk_steps):
    """Forces a division on the shaped engine; gives a list that grows with each of its calls."""
    calls = []

    def choose(costs, steps, batch, *_):
        calls.append(division.Division(min(parts, batch), members, rows, chunk_steps))
        return in_lanes and not costs._replays, calls[-1]

    forced = property(
        lambda costs: functools.partial(choose, costs),
        lambda costs, own: vars(costs).update(choose=own),
    )
    with mock.patch.object(division.Costs, "choose", forced, create=True), threads(parts * members):
        yield calls
