"""One autograd node between a cell's weights and all its steps, which computes their gradients.

Each step of torch's cell makes a whole gradient for each weight, and autograd adds them up. Here
a step takes a *token* in place of the weights, and its backward pass leaves a row of operands on a
pile. Autograd runs the token's node after the last step that took it, and one product ends the job.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends import cpu
from rnncells.backends.precision import without_autocast
from rnncells.backends.walk import Walk
from rnncells.compat import autograd, dynamo
from rnncells.compiler.ir.graph import Node
from rnncells.compiler.planning.single import Sums
from rnncells.runtime.profiling import BACKWARD, labelled

# A pile is multiplied out at this many rows, which bounds its memory and costs no speed.
MOST_ROWS = 512


class Pile:
    """What the steps have left for one token in one backward pass."""

    def __init__(self) -> None:
        self.waiting: dict[Sums, list[Tensor]] = defaultdict(list)
        self.rows = 0
        self.totals: dict[int, Tensor] = {}  # by the number of the weight
        self.needs_torch = False  # some operands are differentiable or batched

    def add(self, sums: Sums, operands: Tensor, is_plain: bool) -> None:
        self.waiting[sums].append(operands)
        self.needs_torch |= not is_plain
        self.rows += operands.shape[0]
        if self.rows >= MOST_ROWS and not self.needs_torch:
            self._multiply()

    def take(self, count: int) -> list[Tensor | None]:
        """Hands over each weight's gradient, or None. Autograd would copy one that we kept."""
        self._multiply()
        return [self.totals.pop(i, None) for i in range(count)]

    def _multiply(self) -> None:
        self.rows = 0
        while self.waiting:
            sums, parts = self.waiting.popitem()
            operands = parts[0] if len(parts) == 1 else torch.cat(parts)
            (self._by_torch if self.needs_torch else self._by_engine)(sums, operands)

    def _by_engine(self, sums: Sums, operands: Tensor) -> None:
        for i, shape in zip(sums.trained, sums.program.params, strict=True):
            if i not in self.totals:
                self.totals[i] = operands.new_zeros(shape)
        totals = [self.totals[i] for i in sums.trained]
        walk = Walk(1, operands.shape[0])
        labelled(BACKWARD, cpu.run)(sums.program, walk, [operands[None]], totals)

    def _by_torch(self, sums: Sums, operands: Tensor) -> None:
        loads = sorted({(x.blocks[0].column, x.width) for x in sums.program.nodes("load")})
        columns, widths = zip(*loads, strict=True)
        pieces = dict(zip(columns, operands.split(widths, 1), strict=True))
        with without_autocast(operands):
            for x in sums.program.nodes("outer", "total"):
                i, shape = sums.trained[x.blocks[0].array], sums.program.params[x.blocks[0].array]
                term = _padded(x, [pieces[arg.blocks[0].column] for arg in x.args], shape)
                self.totals[i] = self.totals[i] + term if i in self.totals else term


def _padded(x: Node, args: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    """What an outer or a total adds to a gradient. Adding in place would fail under ``vmap``."""
    block = args[0].t() @ args[1] if x.op == "outer" else args[0].sum(0, keepdim=True)
    (rows, columns), (_, left, top, _) = (1, *shape)[-2:], x.blocks[0]
    margins = (left, columns - left - block.shape[1], top, rows - top - block.shape[0])
    return torch.nn.functional.pad(block, margins).reshape(shape)


class WeightGradients(torch.autograd.Function):
    """The token's node. It saves no tensor, so it serves any number of backward passes."""

    @staticmethod
    def forward(ctx: Any, piles: Any, *weights: Tensor) -> Tensor:
        ctx.piles, ctx.count = piles, len(weights)
        ctx.set_materialize_grads(False)
        return weights[0].new_empty(0)

    @staticmethod
    @dynamo.untraced  # by compiled autograd
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        pile = ctx.piles.pop(autograd.running_pass(), None) or Pile()
        return None, *pile.take(ctx.count)


_tokenize = autograd.direct(WeightGradients)


class Shared:
    """What the steps with the same weights share. It lives as long as the node of any of them."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights  # while they live, nothing else takes the addresses in their key
        self.aliases = [w.detach() for w in weights]  # for the reason in derivatives.py
        self.trained = tuple(w.requires_grad for w in weights)
        # Each backward pass owns its pile, so one that fails leaves nothing behind.
        self._piles: weakref.WeakValueDictionary[int, Pile] = weakref.WeakValueDictionary()
        self.token = _tokenize(self._piles, *weights)
        if self.token.grad_fn is not None:
            autograd.run_when_ready(self.token.grad_fn)

    def pile(self) -> Pile | None:
        """The running backward pass's; None if that has no use for the weights' gradients."""
        running = autograd.running_pass()
        pile = self._piles.get(running)
        if pile is None and (node := self.token.grad_fn) and autograd.is_awaited(node):
            pile = self._piles[running] = Pile()
            autograd.keep_during_pass(pile)
        return pile


class _InUse(threading.local):
    """Per thread, so that how one thread's gradients are grouped does not depend on another."""

    def __init__(self) -> None:
        self.known: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()


_in_use = _InUse()


def shared_for(weights: list[Tensor], fingerprint: Hashable) -> Shared:
    """The engine's ``fingerprint`` changes if a weight is replaced, moved, frozen or recomputed."""
    known = _in_use.known
    return known.get(fingerprint) or known.setdefault(fingerprint, Shared(weights))
