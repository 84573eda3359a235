"""A shaped program on a card: torch calls over all tokens, around a loop that a back end runs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.backends import interpreter
from rnncells.backends.gpu.call import bounds_on, longest_row
from rnncells.backends.gpu.memory import divide_up
from rnncells.backends.precision import widened, without_autocast
from rnncells.backends.storage import check_storage
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.evaluate import compute
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph, Node, ancestors, descendants, node
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import REPLAYED_STEPS, Program, Stage
from rnncells.compiler.planning.sections import NARROW, sections


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """The part of a program that runs step by step."""

    outside: Program  # the rest
    given: dict[Node, int]  # what it reads of that, and its leading axes: 2 for (T, B), 1 for (B,)
    nodes: list[Node]  # that a step computes, each after its arguments
    updates: dict[Node, Node]  # each state's next value
    kept: list[Node]  # values that the rest reads
    totals: list[Node]  # effects whose argument is summed over the steps
    large: dict[Node, int]  # the states that are copied, or replayed, and their column in a copy
    replay_nodes: list[Node]  # as ``nodes`` and ``updates``, for a replayed step
    replay_updates: dict[Node, Node]


class Operands(NamedTuple):
    """The tensors of a recurrence, all of one dtype, with any strides."""

    given: dict[Node, Tensor]
    states: dict[Node, Tensor]  # (B, width)
    copies: Tensor  # (runs of steps, B, all large states), contiguous; the forward pass writes it
    lengths: Tensor  # (B,), on the device and within T
    steps: int  # T
    longest: int  # no row has more steps
    reverse: bool  # of the forward pass


# Gives the kept values, with anything in their padding; the final states; and the totals' sums.
ThroughTime = Callable[[Recurrence, Operands], tuple[list[Tensor], list[Tensor], list[Tensor]]]


@functools.lru_cache(CACHE_SIZE)
def refusal(graph: Graph) -> str | None:
    """Why no GPU back end takes this graph."""
    products = [x for x in ancestors(graph.outputs + graph.updates) if x.op == "contract"]
    has_windows = any(any(x.nests[0].overlaps(place)) for x in products for place in range(3))
    return "it holds a convolution, which on a card is left to cuDNN" if has_windows else None


def recurrence_of(program: Program) -> Recurrence:
    if Recurrence not in program.compiled:
        program.compiled[Recurrence] = _divided(program)
    return program.compiled[Recurrence]


def _divided(program: Program) -> Recurrence:
    effects = [x for x in program.nodes() if has(x, "effect")]
    replays = [x for stage in program.replay for x in stage.nodes if x.op == "replay"]
    updates, replay_updates = (
        {node(op, x.width, blocks=x.blocks[:1]): x.args[0] for x in setters}
        for op, setters in (("state", program.nodes("next")), ("replayed", replays))
    )
    leading, nodes, replay_nodes = _sections(program, effects, replays)
    inside = {*nodes, *updates, *replay_updates}
    totals = [x for x in effects if x.op == "scatter_total" and x.args[0] in inside]
    earlier = {*leading, *inside, *totals}
    after = [x for x in ancestors(effects) if x not in earlier]
    kept = [arg for x in after if x.op != "next" for arg in x.args if arg in inside]
    read = [arg for x in nodes + replay_nodes for arg in x.args]
    read += [*updates.values(), *replay_updates.values()]
    once, before = ([x for x in leading if bool(leading[x]) == varies] for varies in (False, True))
    first, second, last = ((Stage("shaped", (*x,)),) for x in (once, before, after))
    rest = dataclasses.replace(program, loop=(), replay=(), compiled={})
    return Recurrence(
        dataclasses.replace(rest, once=first, before=second, after=last),
        {x: leading[x] for x in read if x in leading},
        nodes,
        updates,
        list(dict.fromkeys(kept)),
        totals,
        _columns_of(program, [*updates, *replay_updates]),
        replay_nodes,
        replay_updates,
    )


def _sections(
    program: Program, effects: list[Node], replays: list[Node]
) -> tuple[dict[Node, int], list[Node], list[Node]]:
    """The values that come before the loop, with their leading axes; a step's; a replayed step's.

    Work that is no wider than a sequence leaves the loop if it can. That shortens the step, and
    takes out most of what would tie a step's heads together.
    """
    every = [x for x in ancestors(effects + replays) if not has(x, "effect")]
    stepwise = descendants(every, lambda x: has(x, "array"))
    narrow = max(NARROW, *(width for kind, width in program.arrays if kind in ("input", "output")))
    # After the loop, a term as wide as a large state would take that memory for every step.
    terms = [x for x in effects if x.op == "scatter_total" and x.args[0].width > narrow]
    own = sections(effects + _awaiting(terms if program.large else []), narrow)
    again = sections(_awaiting(replays), narrow)
    once = {*own["once"], *again["once"]}
    early = {*once, *own["before"], *again["before"], *(x for x in every if x.op == "load")}
    early.update(ancestors(x for x in every if x not in stepwise and x.op != "view"))
    leading = {x: 0 if x in once else 1 + (x in stepwise) for x in every if x in early}
    step, replayed_step = (
        [x for x in found["loop"] if x not in early and not has(x, "effect")]
        for found in (own, again)
    )
    return leading, step, replayed_step


def _awaiting(effects: list[Node]) -> list[Node]:
    """Effects that make ``sections`` find these ones' arguments within the loop."""
    return [node("next", x.width, x.args, x.blocks) for x in effects]


def _columns_of(program: Program, states: list[Node]) -> dict[Node, int]:
    columns, column = dict[Node, int](), 0
    for array in program.large:
        columns |= {x: column for x in states if x.blocks[0].array == array}
        column += program.arrays[array].width
    return columns


def run(
    through_time: ThroughTime,
    program: Program,
    walk: Walk,
    arrays: list[Tensor],
    params: list[Tensor],
) -> None:
    """A back end's ``run``."""
    check_storage([*arrays, *params])
    with torch.no_grad(), without_autocast(arrays[0]):
        if walk.batch_sizes is None:
            _Call(through_time, program, walk, arrays, widened(params)).run(walk.reverse[0])
        else:
            _unpacked(functools.partial(run, through_time, program), program, walk, arrays, params)


def _unpacked(
    run_padded: Callable[..., None],
    program: Program,
    walk: Walk,
    arrays: list[Tensor],
    params: list[Tensor],
) -> None:
    """Runs on padded copies. ``Walk`` makes them from host indices, which waits for the device."""
    starts, count = bounds_on(walk, arrays[0].device), len(arrays[0])
    assert starts is not None
    tokens = starts[:-1, None] + torch.arange(walk.batch, device=starts.device)
    is_padding, padded = tokens >= starts[1:, None], list(arrays)
    for i, (x, (kind, width)) in enumerate(zip(arrays, program.arrays, strict=True)):
        if kind == "input":
            padded[i] = x[tokens.clamp(max=count - 1)]
        elif kind == "output":
            padded[i] = x.new_empty(walk.steps, walk.batch, width)
    lengths = walk.steps - is_padding.sum(0)
    run_padded(Walk(walk.steps, walk.batch, walk.reverse, False, lengths), padded, params)
    places = is_padding.flatten().byte().argsort(stable=True)[:count]
    for x, copy, (kind, _) in zip(arrays, padded, program.arrays, strict=True):
        if kind == "output":
            torch.index_select(copy.flatten(0, 1), 0, places, out=x)


class _Call(interpreter.Direction):
    def __init__(
        self,
        through_time: ThroughTime,
        program: Program,
        walk: Walk,
        arrays: list[Tensor],
        params: list[Tensor],
    ) -> None:
        self.through_time, self.recurrence = through_time, recurrence_of(program)
        self.longest, self.copies = longest_row(walk), _copies(program, walk, arrays)
        walk = walk._replace(lengths=bounds_on(walk, arrays[0].device))
        views = interpreter.parts_for(0, program, walk, arrays)
        super().__init__(self.recurrence.outside, walk, views, params)

    def _through_time(self, reverse: bool) -> None:
        recurrence, nexts = self.recurrence, self.program.nodes("next")
        if not nexts:
            return
        sizes = self.like.shape[:2]
        given = {
            x: self.values[x].to(self.like).expand(*sizes[2 - axes :], x.width)
            for x, axes in recurrence.given.items()
        }
        states = {
            h: self._columns(h).to(self.like).expand(sizes[1], h.width) for h in recurrence.updates
        }
        way = self.walk.steps, self.longest, reverse != self.program.is_backward
        operands = Operands(given, states, self.copies, self.valid.sum(0), *way)
        kept, finals, sums = self.through_time(recurrence, operands)
        self.values.update(zip(recurrence.kept, kept, strict=True))
        for x, final in zip(nexts, finals, strict=True):
            self._columns(x, 1).copy_(final)
        for x, total in zip(recurrence.totals, sums, strict=True):
            compute(x, [total[None]], self.params, self.like)


def _copies(program: Program, walk: Walk, arrays: list[Tensor]) -> Tensor:
    """The large states' part of the saved values."""
    if not program.large:
        return arrays[0].new_empty(0)
    i = [kind for kind, _ in program.arrays].index("saved")
    width = sum(program.arrays[array].width for array in program.large)
    copies = arrays[i][walk.steps * walk.batch * program.arrays[i].width :]
    if walk.lengths is not None and not program.is_backward:
        copies.zero_()  # an operator must not return unwritten memory
    return copies.view(divide_up(walk.steps, REPLAYED_STEPS), walk.batch, width)
