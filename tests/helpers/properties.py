"""What the property-based tests share: seeds, random calls, and the plain loop that judges them.

A long run, of about seven cases for each example::

    RNNCELLS_EXAMPLES=3000 RNNCELLS_SEED=1 pytest tests/properties/test_random_*.py
"""

import copy
import math
import os
from typing import NamedTuple

import hypothesis
import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

from helpers.support import CPU_TARGETS, assert_close, on_target, tensors, threads

HOST_TARGETS = ["reference", "interpreter", *CPU_TARGETS * 2]


def cases(share=1.0):
    """Runs ``test(rng)`` on this share of ``RNNCELLS_EXAMPLES`` cases."""
    settings = hypothesis.settings(
        max_examples=math.ceil(share * int(os.environ.get("RNNCELLS_EXAMPLES", "60"))),
        phases=[hypothesis.Phase.generate],  # a smaller seed is no simpler case
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seed = hypothesis.seed(int(os.environ.get("RNNCELLS_SEED", "0")))
    generators = st.randoms(use_true_random=True).map(_seeding_torch)
    return lambda test: seed(settings(hypothesis.given(rng=generators)(test)))


def _seeding_torch(rng):
    torch.manual_seed(rng.getrandbits(32))
    return rng


class Call(NamedTuple):
    """A call's sizes, options and masks. ``resets`` is time-major."""

    steps: int
    batch: int
    lengths: list | None = None
    resets: torch.Tensor | None = None
    reverse: bool = False
    batch_first: bool = False

    @classmethod
    def random(cls, rng, steps=(1, 2, 3, 6), batches=(1, 2, 3, 7, 19)):
        steps, batch = rng.choice(steps), rng.choice(batches)
        lengths = [rng.randint(0, steps) for _ in range(batch)] if rng.random() < 0.45 else None
        resets = torch.rand(steps, batch) < 0.3 if rng.random() < 0.35 else None
        return cls(steps, batch, lengths, resets, rng.random() < 0.3, rng.random() < 0.3)

    def swap(self, tree):
        """From time-major to the call's layout, or back."""
        return tree_map(lambda x: x.transpose(0, 1), tree) if self.batch_first else tree

    def valid(self):
        lengths = torch.tensor(self.lengths or [self.steps] * self.batch)
        return torch.arange(self.steps)[:, None] < lengths

    def spoil(self, x):
        """The time-major sequence with NaN in its padding."""
        if self.lengths is None:
            return x
        return x.where(self.valid().view(*x.shape[:2], *[1] * (x.dim() - 2)), torch.nan)

    def sequence(self, rng, *shape):
        return self.spoil(values(rng, self.steps, self.batch, *shape))

    def masks(self):
        resets = None if self.resets is None else self.swap(self.resets)
        return {"lengths": self.lengths, "resets": resets}

    def unroll(self, unroll, inputs, state):
        """Calls a function like ``Cell.unroll``; sequences come and go time-major."""
        options = {"reverse": self.reverse, "batch_first": self.batch_first, **self.masks()}
        outputs, state = unroll(self.swap(inputs), state, **options)
        return self.swap(outputs), state


def plain_loop(step, inputs, state, call, fresh):
    """The expected result of a call. Each step gets only the rows still running, never padding."""

    def put(rows, old, new):
        return tree_map(lambda a, b: a.index_copy(0, rows, b), old, new)

    def take(rows, tree):
        return tree_map(lambda x: x[rows], tree)

    valid, outputs = call.valid(), {}
    for t in range(call.steps)[:: -1 if call.reverse else 1]:
        boundary, rows = t + call.reverse, valid[t].nonzero()[:, 0]
        if call.resets is not None and boundary < call.steps:
            cut = (call.resets[boundary] & valid[boundary]).nonzero()[:, 0]
            state = put(cut, state, take(cut, fresh))
        y, new = step(tree_map(lambda x, t=t, rows=rows: x[t, rows], inputs), take(rows, state))
        blank = tree_map(lambda y: y.new_zeros(call.batch, *y.shape[1:]), y)
        outputs[t], state = put(rows, blank, y), put(rows, state, new)
    return tree_map(lambda *ys: torch.stack(ys), *map(outputs.get, range(call.steps))), state


def values(rng, *shape):
    """Random numbers, now and then repeated along an axis."""
    x = torch.randn(shape)
    if shape and x.numel() and rng.random() < 0.12:
        return x.narrow(rng.randrange(len(shape)), 0, 1).expand(shape)
    return x


def scattered(rng, x, device, dtype):
    """The same values at random strides and offsets, with NaN in the gaps. Repeats stay so."""
    x, shape = x.detach(), x.shape
    for axis, stride in enumerate(x.stride()):
        x = x.narrow(axis, 0, 1) if stride == 0 and shape[axis] else x
    order, cuts = list(range(x.dim())), [(0, 1)] * x.dim()
    if rng.random() < 0.3:
        rng.shuffle(order)
    if rng.random() < 0.3:
        cuts = [rng.choice([(0, 1), (1, 1), (3, 1), (0, 2), (1, 3)]) for _ in order]
    sizes = [cuts[axis][0] + cuts[axis][1] * x.shape[axis] for axis in order]
    room = torch.full(sizes, torch.nan, dtype=dtype, device=device)
    room = room.permute([order.index(axis) for axis in range(x.dim())])
    return room[tuple(slice(start, None, step) for start, step in cuts)].copy_(x).expand(shape)


def compare(rng, target, call, module, args, run, oracle, dtype=torch.float64):
    """Holds ``run(module, *args)`` on the target to ``oracle(module, *args)`` in float64.

    Both give time-major outputs and a state. Strides, threads, the operands that need gradients and
    the results that get them are random. A case is discarded if it fails and rounding its operands
    moves the oracle too, as at a kink.
    """
    chance, seed = rng.choice([0, 0.5, 0.8, 1, 1]), rng.getrandbits(32)
    needs = [rng.random() < chance for _ in (*tensors(args), *module.parameters())]
    upstream = []

    def results(function, place):
        own, given = copy.deepcopy(module), tree_map(lambda x: _placed(place, x), args)
        for param in own.parameters():
            param.data = place(param.data)
        operands = zip((*tensors(given), *own.parameters()), needs, strict=True)
        sources = [x for x, need in operands if x.requires_grad_(need).requires_grad]
        torch.manual_seed(seed)
        outputs, state = function(own, *given)
        ys = tree_leaves((outputs, state))
        if not upstream:
            grads = [call.spoil(values(rng, *y.shape)) for y in tree_leaves(outputs)]
            grads += [values(rng, *h.shape) for h in tree_leaves(state)]
            upstream.extend(g if rng.random() < 0.8 else None for g in grads)
        pairs = [(y, g) for y, g in zip(ys, upstream, strict=True) if g is not None]
        return ys, _gradients([(y, place(g)) for y, g in pairs if y.requires_grad], sources)

    def judged(noise):
        def place(x):
            x = x.double().clone(memory_format=torch.contiguous_format)
            return x * (1 + noise * torch.randn_like(x)) if noise else x

        with on_target("reference"):
            return results(oracle, place)

    expected = judged(0)
    with on_target(target) as device, threads(rng.choice([1, 1, 1, 2, 3])):
        actual = results(run, lambda x: scattered(rng, x, device, dtype))
    try:
        assert_close(actual, expected, dtype)
    except AssertionError:
        for _ in range(3):
            hypothesis.assume(_is_close(judged(2 * torch.finfo(dtype).eps), expected, dtype))
        raise


def _placed(place, x):
    return place(x) if isinstance(x, torch.Tensor) and x.is_floating_point() else x


def _gradients(pairs, sources):
    if not (pairs and sources):
        return [torch.zeros_like(x) for x in sources]
    ys, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(ys, sources, grads, materialize_grads=True)


def _is_close(actual, expected, dtype):
    try:
        assert_close(actual, expected, dtype)
    except AssertionError:
        return False
    return True
