"""Rows that have ended, or not yet begun, while a plain loop steps the others.

Such a row gets a copy of a running row's input and state, and its result is discarded. Given zeros
or padding, the step might give infinity, and zero times that would put NaN into the gradients.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk, select
from rnncells.compat.modes import has_values, is_observed
from rnncells.compat.trees import map_leaves, tree_leaves, tree_map
from rnncells.runtime.states import checked, map_pairs, settled


def repeated(tree: Any, sources: Tensor) -> Any:
    """Row i of each tensor becomes its row ``sources[i]``."""

    def pick(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        return x.index_select(0, sources if sources.device == x.device else sources.to(x.device))

    return map_leaves(pick, tree)


def sources_for(finished: Tensor) -> Tensor:
    """For ``repeated``: a row that has finished is computed from the first that has not."""
    rows = torch.arange(finished.shape[0], device=finished.device)
    return torch.where(finished, finished.to(torch.uint8).argmin(), rows)


def advanced(running: Tensor, state: Any, new: Any) -> Any:
    """The new state in the ``running`` rows, and the old one in the others."""

    def pick(old: Any, h: Any) -> Any:
        if not isinstance(old, Tensor):  # a gap, which the step has filled
            old = settled(old)
            return h if old is None else advanced(running, old, h)
        is_recast = old.dtype != h.dtype and is_autocast(h)
        return select(running, h, old.to(h.dtype) if is_recast else old)

    try:
        return map_pairs(pick, state, new)
    except (AttributeError, KeyError, TypeError, ValueError):
        checked(((), new), state)  # it says what is wrong
        raise


class Repeats:
    """The row that each is computed from, in a walk with lengths: itself, or else the longest."""

    def __init__(self, walk: Walk, device: torch.device) -> None:
        valid: Any = walk.valid(device)
        self._counts, donor = valid.sum(1), valid.sum(0).argmax()[None]
        self.sources = torch.where(valid, torch.arange(walk.batch, device=device), donor)
        times = torch.arange(walk.steps, device=device) * (self._counts > 0)  # 0 if no row runs
        self._tokens = (times[:, None] * walk.batch + self.sources).flatten()
        is_known = walk.lengths is not None and walk.lengths.is_cpu and has_values(walk.lengths)
        on_host = walk.valid(torch.device("cpu")) if is_known else None
        self.known = None if on_host is None else on_host.sum(1).tolist()  # running rows, by step

    def without_padding(self, x: Tensor) -> Tensor:
        """For a time-major sequence. It is all zeros if no row has any step."""
        x = repeated(x.flatten(0, 1), self._tokens).view(x.shape)
        return x if self.known and self.known[0] else select(self._counts[0] > 0, x, None)


class Resting:
    """Holds the states of the rows that rest, so that steps between two changes need no mask."""

    def __init__(self) -> None:
        self.sources: Tensor | None = None  # for ``repeated``; None while all rows run
        self._running: Any = None
        self._held: Any = None

    def change(self, state: Any, running: Tensor, sources: Tensor) -> Any:
        """The state for the next step, from which on the ``running`` rows run."""
        self._held = self.true_state(state)
        self._running, self.sources = running, sources
        return repeated(self._held, sources)

    def true_state(self, state: Any) -> Any:
        """``state`` is what the last step returned."""
        return state if self.sources is None else advanced(self._running, self._held, state)


class ZeroGradients(TorchFunctionMode):
    """For a step in which no row runs, so that there is none to copy and the step may give NaN.

    Whatever the step reads from outside, weights too, it reads as a copy whose gradient is zero.
    """

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, tuple[Any, Any]] = {}  # by id: the value, and what stands for it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            args, kwargs = tree_map(self._stand_in, (args, kwargs))
        result = func(*args, **(kwargs or {}))
        for made in tree_leaves(result):
            self._seen.setdefault(id(made), (made, made))
        return result

    def _stand_in(self, x: Any) -> Any:
        if type(x) not in (Tensor, torch.nn.Parameter) or not x.requires_grad:
            return x
        if id(x) not in self._seen:
            copy = guarded(x, torch.tensor(False, device=x.device))
            self._seen |= {id(x): (x, copy), id(copy): (copy, copy)}
        return self._seen[id(x)][1]


def guarded(x: Tensor, runs: Tensor) -> Tensor:
    """A copy of ``x`` that passes its gradient on if ``runs``, and else zeros, even for NaN."""
    if is_observed():  # a tracer would not record the hook
        return x.where(runs, x.detach())
    copy = x.clone()  # the derivative of ``where`` refuses an embedding's sparse gradient
    copy.register_hook(functools.partial(_passed, runs))
    return copy


def _passed(runs: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if not gradient.is_sparse:
        return gradient.where(runs, 0)
    gradient = gradient.coalesce()
    values = gradient.values().where(runs, 0)
    return torch.sparse_coo_tensor(
        gradient.indices(), values, gradient.shape, check_invariants=False
    )
