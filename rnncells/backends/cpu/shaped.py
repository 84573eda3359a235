"""Runs a shaped program on the engine in ``csrc/cpu/shaped``."""

from __future__ import annotations

import collections
import typing
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.cpu.division import Costs
from rnncells.backends.cpu.lower import as_words
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.program import Program
from rnncells.compiler.planning.kernels import MODES, PHASES, Kernel, Kernels, Line, Role

_KINDS = ("map", "contract", "gather", "deposit", "count")
_ACTIONS = ("compute", "const", "read", *MODES)
_NONE = -1


def attempt(
    engine: ModuleType, program: Program, walk: Walk, arrays: list[Any], params: list[Tensor]
) -> bool:
    """As ``cpu.attempt``. Lengths must be in the order that ``in_order`` gives them."""
    if not any(program.stages()):  # a backward pass with nothing to find; the engine needs a dtype
        return True
    lowered, division = divided(engine, program, walk, arrays[0].itemsize)
    way = walk.steps, walk.batch, walk.batch_first, walk.reverse[0] != program.is_backward
    lengths = None if walk.lengths is None else walk.lengths.tolist()
    params = [p.contiguous() for p in params]  # gradients are so already
    for x, array in zip(arrays, program.arrays, strict=True) if program.ends_early else ():
        if array.kind == "output":
            x.zero_()
    threads = torch.get_num_threads()
    return engine.run_shaped(lowered, way, lengths, arrays, params, division, threads)


def divided(engine: ModuleType, program: Program, walk: Walk, itemsize: int) -> tuple[object, Any]:
    """The program in the engine's form that suits this walk, and how threads share its work."""
    compiled, threads = program.compiled, torch.get_num_threads()
    if "costs" not in compiled:
        compiled["costs"] = Costs(program, engine.vector_bytes())
    in_lanes, division = compiled["costs"].choose(walk.steps, walk.batch, threads, itemsize)
    if ("cpu", in_lanes) not in compiled:
        kernels = compiled["costs"].kernels(in_lanes)
        tables = _tables(program, kernels, in_lanes, engine.operations().split())
        compiled["cpu", in_lanes] = engine.read_shaped(as_words(tables))
    return compiled["cpu", in_lanes], division


def in_order(
    run: Callable[..., None], program: Program, walk: Walk, arrays: list[Any], params: list[Tensor]
) -> None:
    """Runs a program with lengths on time-major copies, whose rows go forward and longest first."""
    valid = walk.valid(torch.device("cpu"))
    assert valid is not None
    lengths, order = valid.sum(0).sort(descending=True, stable=True)
    ordered = Walk(walk.steps, walk.batch, (program.is_backward,), False, lengths)
    turn = ordered.flipped if walk.reverse[0] != program.is_backward else lambda x: x
    copies = list(arrays)
    for i, (x, (kind, _)) in enumerate(zip(arrays, program.arrays, strict=True)):
        if kind == "input" and x is not None:
            copies[i] = turn(walk.time_major(x).index_select(1, order))
        elif kind == "initial" and x is not None:
            copies[i] = x.index_select(1, order)
        elif kind in ("output", "final"):
            copies[i] = x.new_zeros(walk.steps if kind == "output" else 1, walk.batch, x.shape[-1])
        elif kind == "saved" and not program.is_backward:
            x.zero_()  # an operator must not return unwritten memory
    per_row = [i for i, shape in enumerate(program.params) if shape[0] < 0]
    own = [p.index_select(0, order) if i in per_row else p for i, p in enumerate(params)]
    run(program, ordered, copies, own)
    places = order.argsort()
    for x, copy, (kind, _) in zip(arrays, copies, program.arrays, strict=True):
        if kind == "output":
            x.copy_(walk.restore(turn(copy).index_select(1, places)))
        elif kind == "final":
            x.copy_(copy.index_select(1, places))
    for i in program.trained().intersection(per_row):
        params[i].copy_(own[i].index_select(0, places))


def _tables(
    program: Program, found: Kernels, in_lanes: bool, operations: Sequence[str]
) -> tuple[Any, ...]:
    def kernel(x: Kernel) -> tuple[Any, ...]:
        axes = zip(x.nest.axes, x.divisible(), strict=True)
        return (
            *(_KINDS.index(x.kind), x.adds, list(x.buffers), list(x.nest.offsets)),
            [(size, is_divisible, list(strides)) for (size, strides), is_divisible in axes],
            [line(own) for own in _with_products(x.lines)],
        )

    def line(x: Line) -> tuple[Any, ...]:
        kind = (_ACTIONS.index(x.op), 0) if x.op in _ACTIONS else (0, operations.index(x.op))
        return *kind, *(*x.args, _NONE, _NONE, _NONE)[:3], x.place, float(x.value)

    roles = typing.get_args(Role)
    return (
        *(
            len(program.arrays),
            len(program.params),
            program.is_backward,
            program.ends_early,
            in_lanes,
        ),
        [(roles.index(role), *rest) for role, *rest in found.buffers],
        *(list(map(kernel, found.phases[name])) for name in PHASES),
    )


def _with_products(lines: Sequence[Line]) -> list[Line]:
    """Makes a product part of each sum that reads it, or of the one addition that does."""
    reads = collections.Counter(arg for x in lines for arg in x.args)
    summed = collections.Counter(x.args[0] for x in lines if x.op in ("sum", "add to"))
    found = dict(enumerate(lines))
    for i, x in enumerate(lines):
        for a, *rest in (x.args, x.args[::-1]) if x.op in ("add", "sum", "add to") else ():
            if lines[a].op == "mul" and reads[a] == (1 if rest else summed[a]):
                found[i] = x._replace(op="mul_add" if rest else x.op, args=(*lines[a].args, *rest))
                found.pop(a, None)
                break
    number = {old: new for new, old in enumerate(found)}
    return [x._replace(args=tuple(number[arg] for arg in x.args)) for x in found.values()]
