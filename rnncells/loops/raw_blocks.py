"""Runs the steps of ``raw_rnn`` fused, a block at a time, since their number is not known.

The cell and ``loop_fn`` are captured as one step, whose state is all that passes from one to the
next. ``time`` is a symbol there, so what depends on it alone is left to the edge before the loop,
which computes that in Python, with ints. A branch on it stops the capture.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnncells import capture
from rnncells.backends.walk import Walk, select
from rnncells.capture import noise, refusals
from rnncells.capture.step import Step
from rnncells.compat import dispatch, effects
from rnncells.compat.modes import is_eager
from rnncells.compat.trees import map_leaves, tree_leaves
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import stored_step
from rnncells.runtime.rows import repeated, sources_for
from rnncells.runtime.states import conform, map_pairs

# In steps. Later blocks add half of the steps so far, which bounds those that training wastes. In
# inference the engine stops at the end, and blocks are longer.
_FIRST_BLOCK, _LONGER = 16, 2
_BITWISE = tuple(f"__{side}{name}__" for side in ("", "r", "i") for name in ("and", "or", "xor"))


class Progress(NamedTuple):
    """Where the loop stands after ``time`` steps."""

    time: int
    finished: Tensor
    x: Any
    state: Any
    loop_state: Any


class Blocks:
    """The fused steps of one call."""

    def __init__(self, cell: Any, loop_fn: Callable[..., Any], start: Progress) -> None:
        self._cell, self._loop_fn, self._start = cell, loop_fn, start
        self._record = refusals.on(functools.partial(_step, cell, loop_fn), start.x)
        self.may_fuse = is_eager() and start.finished.is_cpu and not self._record.recall()

    def run(self, at: Progress, emit: Any) -> tuple[list[Any], Progress]:
        """Each block's emits, and how far they have come. ``emit`` is one step's, stacked."""
        blocks: list[Any] = []
        if refusal := self._obstacle(at, emit):
            self._record.note(refusal)
            return blocks, at
        limit = sys.maxsize
        while at.time < limit and not at.finished.all():
            steps = max(_FIRST_BLOCK, at.time // 2) * (1 if torch.is_grad_enabled() else _LONGER)
            seed = torch.get_rng_state()
            if (found := self._block(at, min(steps, limit - at.time))) is None:
                break
            emits, after = found
            if after.finished.all() and _has_history((emits, after)):
                # The steps past the end, and the input for the first of them, get zero gradients,
                # and zero times infinity is NaN. So the block runs again, up to its last real step.
                torch.set_rng_state(seed)
                limit = after.time - 1
            elif _has_history((emits, after)) and not self._rests_safely(after):
                torch.set_rng_state(seed)
                break
            else:
                blocks.append(emits)
                at = after
        return blocks, at

    def _rests_safely(self, at: Progress) -> bool:
        """Whether the step that finished rows kept repeating is finite, as their gradients need."""
        if not at.finished.any():
            return True
        with torch.no_grad(), torch.random.fork_rng([]):
            results = tree_leaves(self._cell(at.x, at.state))
        return all(y[at.finished].isfinite().all() for y in results if _has_rows(y, at))

    def _obstacle(self, at: Progress, emit: Any) -> str | None:
        carried = tree_leaves((at.x, at.state, map_leaves(lambda y: y[0], emit)))
        if not all(_has_rows(h, at) for h in carried):
            return "an input, a state or an emit has no batch axis"
        if not any(h.is_floating_point() for h in carried):
            return "it has no floating-point tensor"
        is_constant = at.loop_state is self._start.loop_state
        if not (is_constant or all(isinstance(h, Tensor) for h in tree_leaves(at.loop_state))):
            return "its loop state changes, and is not made of tensors"
        return None

    def _block(self, at: Progress, steps: int) -> tuple[Any, Progress] | None:
        """At most so many steps; None if the plain loop has to go on."""
        like = next(h for h in tree_leaves((at.state, at.x)) if h.is_floating_point())
        is_constant, walk = at.loop_state is self._start.loop_state, Walk(steps, len(like))
        kept = () if is_constant else (map_leaves(_in_row, at.loop_state),)
        state = (at.finished.to(like)[:, None], at.x, at.state, kept)
        times = torch.arange(at.time + 1, at.time + 1 + steps, device="cpu")[:, None]
        inputs = like.new_zeros(()).expand(steps, len(like), 1), times.expand(steps, len(like))
        step = self._record.note(self._capture([x[0] for x in inputs], state, walk, is_constant))
        if isinstance(step, str) or step.refusal:
            return None
        seed, step = torch.get_rng_state(), step._replace(function=None)  # a failed check raises
        if step.equations[0] is stored_step and not torch.is_grad_enabled():
            _, text, shapes = step.equations
            step = step._replace(equations=(stored_step, stored.ending_early(text), shapes))
        try:
            (emits, running), (finished, x, state, kept) = step.run(inputs, state, walk, None, None)
        except Exception as error:  # perhaps in a step past the end, which the loop never takes
            torch.set_rng_state(seed)
            good = getattr(error, "good_steps", 0)
            return self._block(at, good) if good else None
        if (taken := int(running.any(1).sum())) < steps:
            _draw_again(step, seed, walk._replace(steps=taken))
        loop_state = map_leaves(_out_of_row, kept[0]) if kept else at.loop_state
        after = Progress(at.time + taken, finished[:, 0] > 0, x, state, loop_state)
        return map_leaves(lambda y: y[:taken], emits), after

    def _capture(self, x: Any, state: Any, walk: Walk, is_constant: bool) -> Step | str:
        """What finished rows compute shows in a loop state that changes, and where rows meet."""
        constant = self._start.loop_state if is_constant else None
        function = functools.partial(_step, self._cell, self._loop_fn, constant)
        if is_constant:
            step = capture.attempt(functools.partial(function, False), x, state, walk)
            if isinstance(step, str) or not (step.coding and step.coding.is_one_row):
                return step
        return capture.attempt(functools.partial(function, True), x, state, walk)


def _has_rows(x: Any, at: Progress) -> bool:
    return isinstance(x, Tensor) and x.shape[:1] == at.finished.shape


def _has_history(tree: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(y, Tensor) and y.requires_grad for y in tree_leaves(tree)
    )


def _draw_again(step: Step, seed: Tensor, walk: Walk) -> None:
    """Leaves the generator where the plain loop does, which draws for no step past the end."""
    torch.set_rng_state(seed)
    noise.settle(step.extras, step.coding.walk(walk) if step.coding else walk, True)


def _step(
    cell: Any, loop_fn: Callable[..., Any], constant: Any, copies: bool, inputs: Any, old: Any
) -> Any:
    """A row that has finished repeats its last input, whatever ``loop_fn`` would feed it.

    With ``copies`` it repeats a running row, as in the plain loop, which makes the batch one row.
    The loop state is the ``constant``, unless it is ``kept`` among the states.
    """
    (flags, x, state, kept), time = old, inputs[1][0].item()
    dispatch.assume(time >= 2)  # so that `if time == 0` is no branch
    running, loop_state = flags == 0, map_leaves(_out_of_row, kept[0]) if kept else constant
    given = repeated((x, state), sources_for(~running[:, 0])) if copies else (x, state)
    output, stepped = cell(*given)
    with _ForUnknownTime():
        done, next_x, new, emit, left = loop_fn(time, output, stepped, loop_state)
    effects.forget_modes()
    done = torch.as_tensor(done, dtype=torch.bool, device=flags.device)
    is_changed = not (left is None or left is loop_state)
    if done.shape != flags.shape[:1] or (is_changed and not kept):
        raise Unfusable("the plain loop has to deal with what loop_fn returns")
    if is_changed:
        kept = _where(running.any().view(1), (map_leaves(_in_row, left),), kept)
    goes_on = running & ~done[:, None]
    new = _where(running, stepped if new is None else conform(new, stepped, "next_state"), state)
    emit = map_leaves(lambda y: select(running, y, None), output if emit is None else emit)
    flags = (~goes_on).to(flags.dtype)
    return (emit, running.to(flags.dtype)), (flags, _where(goes_on, next_x, x), new, kept)


def _in_row(h: Tensor) -> Tensor:
    return h.unsqueeze(0)


def _out_of_row(h: Tensor) -> Tensor:
    return h.squeeze(0)


class _ForUnknownTime(TorchFunctionMode):
    """Respells ``flags | (time > 9)`` and ``x[:, time]``, which torch traces only for an int."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _BITWISE and isinstance(args[1], bool):
            args = args[0], torch.scalar_tensor(torch.sym_ite(args[1], 1, 0), device="cpu").bool()
        if name == "__getitem__" and isinstance(args[1], tuple):
            args = _with_numbers_selected(*args)
        return func(*args, **(kwargs or {}))


def _with_numbers_selected(x: Tensor, index: tuple[Any, ...]) -> tuple[Tensor, tuple[Any, ...]]:
    """The same elements as ``x[index]``, by an index that holds no whole number."""
    if not all(i is None or i is ... or type(i) in (int, slice) or _is_long(i) for i in index):
        return x, index
    rest: list[Any] = []
    for place, i in enumerate(index):
        if type(i) is not int:
            rest.append(i)
        elif any(j is ... for j in rest):
            x = x.select(-len([j for j in index[place:] if j is not None]), i)
        else:
            x = x.select(len([j for j in rest if j is not None]), i)
    return x, tuple(rest)


def _is_long(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.int64


def _where(rows: Tensor, new: Any, old: Any) -> Any:
    def pick(a: Tensor, b: Tensor) -> Tensor:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise Unfusable("an input or a state changes its shape or dtype")
        return select(rows, b, a)

    return map_pairs(pick, old, new)
