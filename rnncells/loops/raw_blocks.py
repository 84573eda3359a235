"""Runs the steps of ``raw_rnn`` fused, a block at a time, since their number is not known.

The cell and ``loop_fn`` are captured as one step, whose state is all that passes from one to the
next. ``time`` is a symbol there, so what depends on it alone is left to the edge before the loop,
which computes that in Python, with ints. A branch on it stops the capture.
"""

from __future__ import annotations

import functools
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
from rnncells.compiler.ir.graph import Unfusable
from rnncells.runtime.states import conform, map_pairs

_FIRST_BLOCK = 16  # steps; later blocks add half of the steps so far, which bounds those wasted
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
        while not at.finished.all():
            if (found := self._block(at, max(_FIRST_BLOCK, at.time // 2))) is None:
                break
            emits, at = found
            blocks.append(emits)
        return blocks, at

    def _obstacle(self, at: Progress, emit: Any) -> str | None:
        carried = tree_leaves((at.x, at.state, map_leaves(lambda y: y[0], emit)))
        if not all(isinstance(h, Tensor) and h.shape[:1] == at.finished.shape for h in carried):
            return "an input, a state or an emit has no batch axis"
        if not any(h.is_floating_point() for h in carried):
            return "it has no floating-point tensor"
        return None if at.loop_state is self._start.loop_state else "its loop state changes"

    def _block(self, at: Progress, steps: int) -> tuple[Any, Progress] | None:
        """At most so many steps; None if the plain loop has to go on."""
        like = next(h for h in tree_leaves((at.state, at.x)) if h.is_floating_point())
        walk, state = Walk(steps, len(like)), (at.finished.to(like)[:, None], at.x, at.state)
        times = torch.arange(at.time + 1, at.time + 1 + steps, device="cpu")[:, None]
        inputs = like.new_zeros(()).expand(steps, len(like), 1), times.expand(steps, len(like))
        function = functools.partial(_step, self._cell, self._loop_fn, at.loop_state)
        step = self._record.note(capture.attempt(function, [x[0] for x in inputs], state, walk))
        if isinstance(step, str) or step.refusal:
            return None
        seed, step = torch.get_rng_state(), step._replace(function=None)  # a failed check raises
        try:
            (emits, running), (finished, x, state) = step.run(inputs, state, walk, None, None)
        except Exception as error:  # perhaps in a step past the end, which the loop never takes
            torch.set_rng_state(seed)
            good = getattr(error, "good_steps", 0)
            return self._block(at, good) if good else None
        if (taken := int(running.any(1).sum())) < steps:
            _draw_again(step, seed, walk._replace(steps=taken))
        after = Progress(at.time + taken, finished[:, 0] > 0, x, state, at.loop_state)
        return map_leaves(lambda y: y[:taken], emits), after


def _draw_again(step: Step, seed: Tensor, walk: Walk) -> None:
    """Leaves the generator where the plain loop does, which draws for no step past the end."""
    torch.set_rng_state(seed)
    noise.settle(step.extras, walk, True)


def _step(cell: Any, loop_fn: Callable[..., Any], loop_state: Any, inputs: Any, old: Any) -> Any:
    """A row that has finished repeats its last input, whatever ``loop_fn`` would feed it."""
    (flags, x, state), time = old, inputs[1][0].item()
    dispatch.assume(time >= 2)  # so that `if time == 0` is no branch
    output, stepped = cell(x, state)
    with _TruthAsTensor():
        done, next_x, new, emit, next_loop_state = loop_fn(time, output, stepped, loop_state)
    effects.forget_modes()
    done = torch.as_tensor(done, dtype=torch.bool, device=flags.device)
    if done.shape != flags.shape[:1] or not (
        next_loop_state is None or next_loop_state is loop_state
    ):
        raise Unfusable("the plain loop has to deal with what loop_fn returns")
    running = flags == 0
    goes_on = running & ~done[:, None]
    new = stepped if new is None else conform(new, stepped, "next_state")
    emit = map_leaves(lambda y: select(running, y, None), output if emit is None else emit)
    new = (~goes_on).to(flags.dtype), _where(goes_on, next_x, x), _where(running, new, state)
    return (emit, running.to(flags.dtype)), new


class _TruthAsTensor(TorchFunctionMode):
    """To trace ``flags | (time > 9)``, torch would need to know the comparison's value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _BITWISE and isinstance(args[1], bool):
            args = args[0], torch.scalar_tensor(torch.sym_ite(args[1], 1, 0), device="cpu").bool()
        return func(*args, **(kwargs or {}))


def _where(rows: Tensor, new: Any, old: Any) -> Any:
    def pick(a: Tensor, b: Tensor) -> Tensor:
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise Unfusable("an input or a state changes its shape or dtype")
        return select(rows, b, a)

    return map_pairs(pick, old, new)
