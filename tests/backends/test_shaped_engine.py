"""The loops from the literature on the CPU, in every division of a call, against the plain loop."""

import dataclasses
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import rnncells
from bench import loops, passes
from helpers.literature import (
    SIZES,
    assert_same,
    case,
    check,
    divided,
    expected,
    found,
    plain_call,
    shortened,
)
from helpers.properties import scattered
from helpers.support import CPU_TARGETS, IS_FULL, on_target
from rnncells.compiler.ir.program import Program

# Rows in lanes or not, teams, members of each, rows in a pass, and steps in a chunk.
DIVISIONS = [
    (False, 1, 1, 1, 1),
    (False, 1, 1, 5, 16),
    (False, 2, 1, 2, 4),
    (False, 1, 3, 4, 8),
    (False, 2, 2, 3, 2),
    (True, 1, 1, 5, 3),
    (True, 3, 1, 2, 16),
]
MIXES_ROWS = {"bn_lstm"}
REPLAYED = ["mlstm", "deltanet", "mamba"]
# A product with per-row memory, a lookup, a replayed state, complex numbers, and no input.
VARIED = ["bahdanau", "rnnt_greedy", "deltanet", "lru", "char_rnn"]


def ragged(call):
    """Rows that end inside a block of replayed steps, at its edge, and before they start."""
    return call._replace(lengths=[call.steps // 2, call.steps, 0, min(call.steps - 1, 16), 1])


def test_every_loop_has_sizes():
    assert SIZES.keys() == loops.CASES.keys()


@pytest.mark.parametrize("name", SIZES)
def test_every_division_and_instruction_set(name):
    c = case(name)
    whole = plain_call(c)
    other = (whole if name in MIXES_ROWS else ragged(whole))._replace(
        reverse=True, batch_first=True
    )
    for turn, call in enumerate((whole, other)):
        wanted = expected(c, call)
        for target in ("interpreter", CPU_TARGETS[0]):
            with on_target(target):
                check(c, call, wanted)
        # In a short run the two calls share the divisions.
        for i, division in enumerate(DIVISIONS if IS_FULL else DIVISIONS[turn::2], turn):
            with on_target(CPU_TARGETS[i % len(CPU_TARGETS)]), divided(*division) as calls:
                assert_same(found(c, call), wanted)
            if not calls:  # the step is flat
                break


@pytest.mark.parametrize("name", ["bahdanau", "deltanet", "lru", "crf_forward", "conv_lstm"])
@pytest.mark.parametrize("build", CPU_TARGETS)
def test_float32_with_more_rows_than_lanes(name, build):
    c, exact = (case(name, dtype, B=19) for dtype in (torch.float32, torch.float64))
    call = plain_call(c)
    call = call._replace(lengths=torch.randint(call.steps + 1, (19,)).tolist())
    wanted = expected(exact, call)
    for division in [(False, 1, 2, 19, 4), (True, 1, 1, 19, 4)]:
        with on_target(build), divided(*division):
            check(c, call, wanted, dtype=torch.float32)


@pytest.mark.parametrize("name", VARIED)
def test_resets_and_a_mask(name):
    c = case(name)
    call = plain_call(c)
    flags = torch.rand(call.steps, call.batch) < 0.3
    with on_target(CPU_TARGETS[0]):
        for own in (call, ragged(call)._replace(reverse=True, batch_first=True)):
            own = own._replace(resets=flags)
            assert_same(found(c, own), expected(c, own))
        if not c.random:  # a row's draws go to its real steps
            check(c, call, expected(c, call, ~flags), ~flags)


@pytest.mark.parametrize("name", [*VARIED, "bn_lstm"])
def test_one_step_and_none(name):
    one, none = (shortened(case(name), steps) for steps in (1, 0))
    wanted = expected(one, plain_call(one))
    with on_target(CPU_TARGETS[0]):
        check(one, plain_call(one), wanted)
        values, gradients = found(none, plain_call(none))
    count = len(tree_leaves(none.state))
    assert_same(values, [*(y[:0] for y in wanted[0][:-count]), *tree_leaves(none.state)])
    assert not any(g.any() for g in gradients[: len([*none.module.parameters()])])


@pytest.mark.parametrize("name", ["deltanet", "rnnt_greedy", "kalman"])
def test_one_row_and_none(name):
    def first_rows(c, count):
        inputs = tree_map(lambda x: x[:, :count], c.inputs)
        return dataclasses.replace(c, inputs=inputs, state=tree_map(lambda h: h[:count], c.state))

    for c in (first_rows(shortened(case(name), 3), count) for count in (1, 0)):
        with on_target(CPU_TARGETS[0]):
            check(c, plain_call(c), expected(c, plain_call(c)))


@pytest.mark.parametrize("name", ["bahdanau", "mamba", "crf_forward", "conv_lstm"])
def test_odd_strides(name):
    def spread(x):
        return scattered(rng, x, "cpu", x.dtype) if x.is_floating_point() else x

    c, rng = case(name), random.Random(0)
    wanted = expected(c, plain_call(c))
    for division in DIVISIONS[1:]:
        inputs, state = tree_map(spread, (c.inputs, c.state))
        with on_target(CPU_TARGETS[0]), divided(*division):
            moved = dataclasses.replace(c, inputs=inputs, state=state)
            assert_same(passes.run(rnncells.scan, moved, True, probe=True), wanted)


@pytest.mark.parametrize("name", REPLAYED)
def test_a_large_state_is_saved_once_in_16_steps(name, monkeypatch):
    programs, own, c = [], Program.saved_shape, case(name)
    monkeypatch.setattr(Program, "saved_shape", lambda *a: programs.append(a[0]) or own(*a))
    with on_target(CPU_TARGETS[0]):
        found(c, plain_call(c))
    state = tree_leaves(c.state)[0][0].numel()
    (saved,) = own(programs[0], 1600, 1)
    assert 100 * state <= saved < 1600 * state / 4


@pytest.mark.parametrize("steps", [15, 16, 17, 32, 33])
def test_replay_at_the_edges_of_a_block(steps):
    c = shortened(case("deltanet"), steps)
    for call in (plain_call(c), plain_call(c)._replace(lengths=[steps - 1, 15, steps, 0, 2])):
        wanted = expected(c, call)
        for division in DIVISIONS[1:3]:
            with on_target(CPU_TARGETS[0]), divided(*division) as calls:
                assert_same(found(c, call), wanted)
            assert calls


@pytest.mark.parametrize("name", ["bahdanau", "mamba", "graph_gru"])
def test_a_repeat_gives_the_same_bits(name):
    c = case(name)
    with on_target(CPU_TARGETS[0]), divided(False, 2, 2, 2, 4):
        first, second = (tree_leaves(found(c, plain_call(c))) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_backward_pass_with_nothing_to_find():
    weight, x = torch.randn(4, requires_grad=True), torch.randn(2, 3, 4)
    with on_target(CPU_TARGETS[0]):
        y, _ = rnncells.scan(lambda x, h: (x.softmax(1) * (x > weight), h), x, ())
        (gradient,) = torch.autograd.grad(y.sum() + weight.sum(), weight)
    assert gradient.tolist() == [1] * 4
