"""The text of a kernel: generated functions, and an entry that gives them to a template."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from rnncells.backends.gpu.call import FULL
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.gpu.printing import parts_of
from rnncells.backends.gpu.tasks import Span
from rnncells.backends.triton.printer import Body, Scope, Tile
from rnncells.compiler.ir.graph import Block, Node

_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
_SIZES = ("tokens", "steps", "batch", "time_stride", "row_stride", "reverse")
_HEADER = """\
import triton
import triton.language as tl

from rnncells.backends.triton.functions import (
    device_function, divide, libdevice, product, sigmoid, tanh, to_tf32, weights
)
from rnncells.backends.triton.templates import {template}
"""
_UNPACKING = {"at": "token, exists, valid = at", "ring": "slot, next_slot, inside = ring"}


class Source(NamedTuple):
    """Its ``kernel`` takes the arrays, each direction's parameters, the clock and a step."""

    text: str
    signature: tuple[tuple[str, str], ...]  # names and types
    arrays: tuple[int, ...]
    params: tuple[int, ...]
    tile: Tile
    column_blocks: int


# Never launched. If it compiles and loads, this Triton works on this card.
SMOKE_TEST = Source(
    _HEADER.format(template="own_rows")
    + "@triton.jit\ndef kernel(x):\n    tl.store(x + own_rows(16), libdevice.exp(tl.load(x)))\n",
    (("x", "*fp32"),),
    (),
    (),
    Tile(16, None, 1),
    1,
)


class _Function(NamedTuple):
    name: str
    arguments: tuple[str, ...]  # after ``memory``
    body: Body


def for_pass(scope: Scope, effects: Sequence[Node]) -> Source:
    body = Body(scope)
    body.compute(effects)
    return _assemble(
        scope, "all_tokens", [_Function("body", ("at",), body)], _blocks(scope, effects)
    )


def for_phases(scope: Scope, phases: Sequence[Sequence[Node]]) -> Source:
    """One phase of a step, or the last of one step and the first of the next."""
    functions = []
    names = ("closing", "opening") if len(phases) == 2 else ("phase",)
    for name, effects in zip(names, phases, strict=True):
        functions.append(_Function(name, ("at", "ring"), Body(scope)))
        functions[-1].body.compute(effects)
    template = "between_steps" if len(phases) == 2 else "one_step"
    blocks = _blocks(scope, [x for xs in phases for x in xs])
    return _assemble(scope, template, functions, blocks, "i")


def for_gradient(scope: Scope, left: Span, right: Span) -> Source:
    """Parts of ``left.T @ right``, into the scope's last buffer."""
    tile = scope.tile
    assert tile.columns is not None
    given: list[object] = []
    for block in (left.start, right.start, Block(len(scope.buffers) - 1)):
        given += [scope.array(block), scope.buffers[block.array].stride(scope.variant.directions)]
    blocks = divide_up(left.width, tile.rows) * divide_up(right.width, tile.columns)
    sizes = (left.width, right.width, scope.precision, tile.depth, tile.columns)
    return _assemble(scope, "token_sums", [], blocks, "i", *given, *sizes)


def for_loop(scope: Scope, effects: Sequence[Node]) -> Source:
    """The whole loop, with the state and the weights on chip."""
    nodes, fixed, terms, loads, nexts = parts_of(effects)
    fixed_names = _tuple([*map(scope.name, fixed), *(scope.name(term, "w") for term in terms)])
    load_names, state_names = _tuple(map(scope.name, loads)), _tuple(map(scope.name, nexts))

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
    step.lines.append(f"return {_tuple(new)}")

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
    return _assemble(scope, "all_steps", functions, _blocks(scope, effects))


def _blocks(scope: Scope, effects: Sequence[Node]) -> int:
    """The number of blocks across the columns."""
    columns = scope.tile.columns
    return divide_up(max(x.width for x in effects), columns) if columns else 1


def _tuple(items: Iterable[str]) -> str:
    found = list(items)
    return f"({', '.join(found)}{',' * (len(found) == 1)})"


def _define(decorator: str, name: str, arguments: Iterable[str], lines: Iterable[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"@{decorator}\ndef {name}({', '.join(arguments)}):\n{body}"


def _assemble(
    scope: Scope,
    template: str,
    functions: Sequence[_Function],
    blocks: int,
    *extra: object,
) -> Source:
    variant, tile = scope.variant, scope.tile
    memory = _tuple([*scope.arrays.values(), *scope.params.values()])
    parts = [_HEADER.format(template=template)]
    for name, arguments, body in functions:
        lines = [f"{memory} = memory", *(_UNPACKING[a] for a in arguments if a in _UNPACKING)]
        lines += body.statements()
        parts.append(_define("device_function", name, ("memory", *arguments), lines))
    signature = _signature(scope)
    clock = _tuple(["tokens" if variant.ends == FULL else "bounds", *_SIZES])  # FULL has no bounds
    given = [memory, "clock", *extra, *(f.name for f in functions), tile.rows, variant.ends]
    lines = [
        *_select_direction(scope),
        f"clock = {clock}",
        f"{template}({', '.join(map(str, given))})",
    ]
    parts.append(_define("triton.jit", "kernel", dict(signature), lines))
    text = "\n\n".join(parts)
    return Source(text, signature, tuple(scope.arrays), tuple(scope.params), tile, blocks)


def _signature(scope: Scope) -> tuple[tuple[str, str], ...]:
    variant = scope.variant
    found = [(name, _TYPES[variant.dtype_of(scope.buffers[i])]) for i, name in scope.arrays.items()]
    for suffix in ("", "_second")[: variant.directions]:
        found += [
            (name + suffix, _TYPES[variant.dtype_of_param(i)]) for i, name in scope.params.items()
        ]
    if variant.ends != FULL:
        found.append(("bounds", "*i64"))
    return (*found, *((name, "i64") for name in (*_SIZES, "i")))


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
