"""The text of a kernel: generated functions, and an entry that gives them to a template."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from rnncells.backends.gpu.call import FULL
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.gpu.printing import parts_of
from rnncells.backends.gpu.tasks import Span
from rnncells.backends.triton.printer import Body, Scope, Tile
from rnncells.compiler.ir.graph import Block, Node

POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_SIZES = ("tokens", "steps", "batch", "time_stride", "row_stride", "reverse")
HEADER = """\
import triton
import triton.language as tl

from rnncells.backends.triton.functions import (
    device_function, divide, largest, libdevice, load_pairs, product, sigmoid, store_pairs, take,
    tanh, to_tf32, weights,
)
from rnncells.backends.triton.templates import {template}, meet, own_tiles
"""
_IN_GRID = "column_block, blank = tl.program_id(1), 0.0"  # ``blank`` is stored for padding
_IN_RINGS = "slot, next_slot, inside, column_block, blank = ring"


class Source(NamedTuple):
    """Its ``kernel`` takes the arrays, each direction's parameters, the clock and a number."""

    text: str
    signature: tuple[tuple[str, str], ...]  # names and types
    arrays: tuple[int, ...]
    params: tuple[int, ...]
    tile: Tile
    tilings: tuple[tuple[int, int], ...]  # for each stage, a tile's rows and the tiles across
    is_cooperative: bool = False  # it takes counters too, and its blocks wait for each other


# Never launched. If it compiles and loads, this Triton works on this card.
SMOKE_TEST = Source(
    HEADER.format(template="own_rows")
    + "@triton.jit\ndef kernel(x):\n    tl.store(x + own_rows(16), libdevice.exp(tl.load(x)))\n",
    (("x", "*fp32"),),
    (),
    (),
    Tile(16, None, 1),
    (),
)


class Stage(NamedTuple):
    """One phase of a step, or the last of one step and the first of the next, on the same tiles."""

    phases: Sequence[Sequence[Node]]
    tile: Tile


class _Function(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # after ``memory``
    body: Body


def for_pass(scope: Scope, effects: Sequence[Node]) -> Source:
    body = Body(scope)
    body.compute(effects)
    functions = [_Function("body", ("at",), body)]
    return _on_grid(scope, "all_tokens", functions, _blocks(scope.tile, effects))


def for_stages(scope: Scope, start: Stage, stages: Sequence[Stage], finish: Stage) -> Source:
    """The stepped loop. The blocks meet after each stage."""
    functions: list[_Function] = []
    tilings = []

    def on_tiles(stage: Stage, ends: int | None) -> str:
        names = ["None"]
        for effects in stage.phases:
            names.append(f"phase{len(functions)}")
            functions.append(_Function(names[-1], ("at", "ring"), Body(scope, tile=stage.tile)))
            functions[-1].body.compute(effects)
        tilings.append((stage.tile.rows, _blocks(stage.tile, itertools.chain(*stage.phases))))
        given = ("memory", "clock", "team", "i", *names[-2:], *tilings[-1], ends)
        return f"own_tiles({', '.join(map(str, given))})"

    step = [line for x in stages for line in (on_tiles(x, scope.variant.ends), "team = meet(team)")]
    callers = {
        "start": [on_tiles(start, None)],
        "step": [*step, "return team"],
        "finish": [on_tiles(finish, None)],
    }
    arguments = ("memory", "clock", "team", "i")
    texts = [define("device_function", name, arguments, lines) for name, lines in callers.items()]
    given = ["counters", "number", len(stages[0].phases) - 1, *callers]
    return _assemble(scope, "stepped", functions, tilings, given, texts)


def for_gradient(scope: Scope, left: Span, right: Span) -> Source:
    """Parts of ``left.T @ right``, into the scope's last buffer."""
    tile = scope.tile
    assert tile.columns is not None
    given: list[object] = []
    for block in (left.start, right.start, Block(len(scope.buffers) - 1)):
        given += [scope.array(block), scope.buffers[block.array].stride(scope.variant.directions)]
    blocks = divide_up(left.width, tile.rows) * divide_up(right.width, tile.columns)
    sizes = (left.width, right.width, scope.precision, tile.depth, tile.columns)
    return _on_grid(scope, "token_sums", [], blocks, "number", *given, *sizes)


def for_loop(scope: Scope, effects: Sequence[Node]) -> Source:
    """The whole loop, with the state and the weights on chip."""
    nodes, fixed, terms, loads, nexts = parts_of(effects)
    fixed_names = as_tuple([*map(scope.name, fixed), *(scope.name(term, "w") for term in terms)])
    load_names, state_names = as_tuple(map(scope.name, loads)), as_tuple(map(scope.name, nexts))

    start = Body(scope)
    start.compute([*fixed, *nexts])
    start.lines += [f"{scope.name(term, 'w')} = {start.weights(*term)}" for term in terms]
    start.lines.append(f"return {fixed_names}, {state_names}")

    fetch = Body(scope)
    for x in loads:
        fetch.assign(x, fetch.load(x.blocks[0], x.width))
    fetch.lines.append(f"return {load_names}")

    step = Body(scope, [*fixed, *loads, *nexts])
    step.lines += [f"{fixed_names} = fixed", f"{load_names} = inputs", f"{state_names} = state"]
    for x in loads:
        step.assign(x, f"{scope.name(x)}.to({scope.real})")
    # Each value is stored as soon as it is known. Kept until the end, they spill registers.
    stores = sorted((x for x in effects if x.op == "store"), key=lambda x: nodes.index(x.args[0]))
    step.compute([*stores, *(x.args[0] for x in nexts.values())])
    new = [f"tl.where(valid, {scope.name(x.args[0])}, {scope.name(h)})" for h, x in nexts.items()]
    step.lines.append(f"return {as_tuple(new)}")

    finish = Body(scope)
    finish.lines.append(f"{state_names} = state")
    for h, x in nexts.items():
        finish.store(x.blocks[1], x.width, scope.name(h))

    functions = [
        _Function("start", ("at",), start),
        _Function("fetch", ("at",), fetch),
        _Function("step", ("at", "fixed", "inputs", "state"), step),
        _Function("finish", ("at", "state"), finish),
    ]
    return _on_grid(scope, "all_steps", functions, _blocks(scope.tile, effects))


def _blocks(tile: Tile, effects: Iterable[Node]) -> int:
    """The number of tiles across the columns."""
    return divide_up(max(x.width for x in effects), tile.columns) if tile.columns else 1


def as_tuple(items: Iterable[str]) -> str:
    found = list(items)
    return f"({', '.join(found)}{',' * (len(found) == 1)})"


def define(decorator: str, name: str, arguments: Iterable[str], lines: Iterable[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"@{decorator}\ndef {name}({', '.join(arguments)}):\n{body}"


def _on_grid(
    scope: Scope, template: str, functions: Sequence[_Function], blocks: int, *extra: object
) -> Source:
    """A kernel with a block for each tile."""
    given = [*extra, *(f.name for f in functions), scope.tile.rows, scope.variant.ends]
    return _assemble(scope, template, functions, [(scope.tile.rows, blocks)], given)


def _assemble(
    scope: Scope,
    template: str,
    functions: Sequence[_Function],
    tilings: Sequence[tuple[int, int]],
    given: Sequence[object],
    texts: Sequence[str] = (),
) -> Source:
    """``given`` are the template's arguments after the clock; ``texts`` are further functions."""
    memory = as_tuple([*scope.arrays.values(), *scope.params.values()])
    parts, is_cooperative = [HEADER.format(template=template)], template == "stepped"
    for name, arguments, body in functions:
        lines = [f"{memory} = memory", "token, exists, valid = at"]
        lines += [_IN_RINGS if is_cooperative else _IN_GRID, *body.statements()]
        parts.append(define("device_function", name, ("memory", *arguments), lines))
    signature = _signature(scope, is_cooperative)
    bounds = "tokens" if scope.variant.ends == FULL else "bounds"  # FULL has no bounds
    lines = [
        *_select_direction(scope),
        f"clock = {as_tuple([bounds, *_SIZES])}",
        f"{template}({', '.join(map(str, [memory, 'clock', *given]))})",
    ]
    text = "\n\n".join([*parts, *texts, define("triton.jit", "kernel", dict(signature), lines)])
    used = tuple(scope.arrays), tuple(scope.params)
    return Source(text, signature, *used, scope.tile, tuple(tilings), is_cooperative)


def _signature(scope: Scope, has_counters: bool) -> tuple[tuple[str, str], ...]:
    variant = scope.variant
    found = [
        (name, POINTER_TYPES[variant.dtype_of(scope.buffers[i])])
        for i, name in scope.arrays.items()
    ]
    for suffix in ("", "_second")[: variant.directions]:
        found += [
            (name + suffix, POINTER_TYPES[variant.dtype_of_param(i)])
            for i, name in scope.params.items()
        ]
    if variant.ends != FULL:
        found.append(("bounds", "*i64"))
    if has_counters:
        found.append(("counters", "*i64"))
    return (*found, *((name, "i64") for name in (*_SIZES, "number")))


def _select_direction(scope: Scope) -> list[str]:
    """Statements that point the tensors at this block's direction; templates handle states."""
    if scope.variant.directions == 1:
        return []
    lines = ["direction = tl.program_id(2)"]
    for i, name in scope.arrays.items():
        buffer = scope.buffers[i]
        if buffer.stride(2) != buffer.width:
            lines.append(f"{name} += direction * {buffer.width}")
    return lines + [
        f"{name} = tl.where(direction == 0, {name}, {name}_second)"
        for name in scope.params.values()
    ]
