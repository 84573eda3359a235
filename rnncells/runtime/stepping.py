"""Training a cell that the user's own loop steps: one node for each step, on the CPU engine.

A step's node saves a tape and gives the gradients of its input and states; ``deferral.py`` has
those of the weights. The tape is a result that autograd follows, and the backward pass is itself a
step, so derivatives of any order run on the engine too.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch.autograd.function import FunctionCtx

from rnncells.backends import cpu
from rnncells.backends.precision import without_autocast
from rnncells.backends.storage import check_storage
from rnncells.compat import autograd, dynamo
from rnncells.compat.modes import is_batched_gradient, transform_in_use
from rnncells.compiler.ir import evaluate
from rnncells.compiler.ir.graph import const
from rnncells.compiler.planning import single
from rnncells.runtime import deferral, derivatives
from rnncells.runtime.profiling import BACKWARD, FORWARD, labelled
from rnncells.runtime.setting import allow_fall_back, setting

# A tensor holds one of a step's arrays as (B, 1, width) or (B, width), or n as (n, B, width).
BATCH_FIRST, MATRIX = -1, 0
Layouts = tuple[int, ...]
Marks = tuple[bool, ...]

_LEADING = 3  # a node's arguments before the given tensors


class Step:
    """A single step, with the layouts of the tensors that it is given and that it makes."""

    def __init__(self, plan: single.Single, given: Layouts, made: Layouts) -> None:
        self.plan, self.given, self.made = plan, given, made
        self.route, self.taped = functools.cache(self._route), functools.cache(self._taped)
        self.graph = functools.cache(plan.graph)
        self.backward = functools.cache(self._backward)
        self.weights_read = functools.cache(self._weights_read)

    def _route(self) -> tuple[Any, ...]:
        """As ``csrc/cpu/step.h`` reads it."""
        return cpu.lowered(self.plan.program()), self.given, self.made

    def _taped(self) -> Step:
        return Step(single.with_tape(self.plan), self.given, (*self.made, MATRIX))

    def _backward(self, needed: Marks, fed: Marks, trained: Marks) -> Backward:
        """For a step with a tape. The marks are of its node's arguments, results and weights."""
        each_fed = [mark for mark, n in zip(fed, self.made, strict=True) for _ in range(max(n, 1))]
        found = single.derivative(self.plan, each_fed, trained)
        arrays = zip(found.inputs, self.plan.inputs, strict=True)
        results: list[single.Pieces] = []
        places = [0] * _LEADING
        made: list[int] = []
        for is_needed, layout in zip(needed[_LEADING:], self.given, strict=True):
            own = list(itertools.islice(arrays, max(layout, 1)))
            has_one = is_needed and any(pieces for pieces, _ in own)
            places.append(1 + len(made) if has_one else 0)
            if has_one:
                results += [pieces or (const(0, width),) for pieces, width in own]
                made.append(layout)
        if found.sums:
            results, made = [*results, found.operands], [*made, MATRIX]
        widths = self.plan.widths()
        plan = single.Single((widths[-1], *widths), self.plan.params, tuple(results))
        step = Step(plan, (MATRIX, *self.made), tuple(made))
        return Backward(step, operator.itemgetter(*places), found.sums)

    def _weights_read(self, needed: Marks, trained: Marks) -> list[int]:
        """Those that a backward pass may read. As in torch, the others may change before it."""
        return self.backward(needed, (True,) * len(self.made), trained).step.plan.params_read()


class Backward(NamedTuple):
    step: Step  # from the tape and the gradients; it makes gradients, and then any operands
    arrange: Callable[[Any], Any]  # picks the node's gradients from None and then those
    sums: single.Sums | None


def run(step: Step, given: tuple[Any, ...], weights: list[Any]) -> tuple[Tensor, ...] | None:
    """The results of a step with a tape, tied into autograd; None if the engine refuses.

    A state may be None, for zeros.
    """
    if (found := _on_engine(step, given, weights, FORWARD)) is None:
        return None
    results, fingerprint = found
    shared = deferral.shared_for(weights, fingerprint)
    return _record((step, shared, setting.name), [results], shared.token, *given)


def _on_engine(step: Step, given: tuple[Any, ...], weights: list[Any], label: str) -> Any:
    """The results, or None. The forward pass gets a pair of them and the weights' fingerprint."""
    run_step = labelled(label, cpu.engine().run_step)  # type: ignore[union-attr]
    found = run_step(step.route(), given, weights, get_num_threads(), label is FORWARD)
    if found is None and any(map(_has_columns_apart, given)):
        given = tuple([x.contiguous() if _has_columns_apart(x) else x for x in given])
        found = run_step(step.route(), given, weights, get_num_threads(), label is FORWARD)
    return found


def _has_columns_apart(x: Any) -> bool:
    return type(x) is Tensor and x.layout == torch.strided and x.dim() > 0 and x.stride(-1) != 1


class Stepped(torch.autograd.Function):
    """The node of a step that has run already. ``done`` is a list with the tuple of its results."""

    @staticmethod
    def forward(ctx: Any, call: Any, done: Any, token: Tensor, *given: Any) -> tuple[Tensor, ...]:
        step, shared, _ = ctx.call = call
        ctx.set_materialize_grads(False)
        # The weights are saved only so that autograd raises if they have changed in place.
        saved = [done[0][-1]]
        for i in step.weights_read(ctx.needs_input_grad, shared.trained):
            saved.append(shared.aliases[i])
        ctx.save_for_backward(*saved)
        return done[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return (_backward if isinstance(ctx, FunctionCtx) else _in_compiled_autograd)(ctx, grads)


_record = autograd.direct(Stepped)


def _backward(ctx: Any, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    given = (ctx.saved_tensors[0], *grads)
    step, shared, backend = ctx.call
    if not autograd.keeps_graph():  # the weights go when saved tensors do
        ctx.call = None
    fed, reason = [], transform_in_use()
    for g in grads:
        fed.append(g is not None)
        if g is not None and is_batched_gradient(g):
            reason = "the gradients are batched"
    pile = shared.pile()
    trained = shared.trained if pile else ()
    backward, arrange, sums = step.backward(ctx.needs_input_grad, tuple(fed), trained)
    if not backward.made:
        return arrange((None,))
    is_plain = not (reason or is_grad_enabled())
    if not (is_plain and (found := _on_engine(backward, given, shared.aliases, BACKWARD))):
        found, is_plain = _derivable(backward, given, shared, backend, reason), False
    if sums:
        pile.add(sums, found[-1], is_plain)
    return arrange((None, *found))


@dynamo.untraced
def _in_compiled_autograd(ctx: Any, grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Compiled autograd passes a stand-in for ``ctx``, and needs a real gradient for the token."""
    token = ctx.call[1].token
    return None, None, torch.empty_like(token), *_backward(ctx, grads)[_LEADING:]


def _derivable(
    step: Step, given: tuple[Any, ...], shared: deferral.Shared, backend: str, reason: str | None
) -> tuple[Tensor, ...]:
    """The results of a backward step that autograd or a transform has to follow."""
    if reason is None and (found := _on_engine(step.taped(), given, shared.aliases, BACKWARD)):
        return _record((step.taped(), shared, backend), [found], shared.token, *given)[:-1]
    allow_fall_back(backend, reason or "the engine cannot read the gradients")
    return _by_torch(step, given, shared)


def _by_torch(step: Step, given: tuple[Any, ...], shared: deferral.Shared) -> tuple[Tensor, ...]:
    """The results by torch's operations. The step reads no tensor that is None."""
    weights = shared.aliases
    check_storage(weights)
    if is_grad_enabled():
        triples = zip(weights, shared.weights, shared.trained, strict=True)
        weights = [derivatives.tied(x, w if is_trained else None) for x, w, is_trained in triples]
    arrays: list[Any] = []
    for x, n in zip(given, step.given, strict=True):
        arrays += [x] * max(n, 1) if x is None or n == MATRIX else x.unbind(int(n == BATCH_FIRST))
    with without_autocast(given[0]):
        results = iter(evaluate.step(step.graph(), weights, arrays, ())[0])
    return tuple(
        next(results)
        if n == MATRIX
        else torch.stack(list(itertools.islice(results, max(n, 1))), int(n == BATCH_FIRST))
        for n in step.made
    )
