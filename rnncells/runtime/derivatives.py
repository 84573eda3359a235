"""Saving a loop's operands for its backward pass, and gradients that can be derived again.

``p.data = new`` gives a tensor other memory and leaves its version alone, so a node that saved the
tensor itself would read the new values in its backward pass. The nodes save aliases, which keep the
old memory and share the version.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import without_autocast
from rnncells.compat.autograd import is_awaited
from rnncells.compat.modes import is_batched_gradient, transform_in_use
from rnncells.compiler.tracing.trace import Tensors


def steady(operands: Sequence[Any]) -> list[Any]:
    """The operands for a node, with an alias of each that is not a leaf; ``save`` does those."""
    return [x if getattr(x, "is_leaf", True) else x[...] for x in operands]


def save(ctx: Any, operands: Tensors, *others: Tensor | None) -> None:
    """Saves a detached alias of each leaf. A view would add a node to the graph for each weight."""
    ctx.leaves = [x if x.requires_grad and x.is_leaf else None for x in operands]
    ctx.save_for_backward(*[x.detach() if x.is_leaf else x for x in operands], *others)


def attach(carrier: Tensor, value: Any) -> None:
    """Keeps ``value`` for as long as the carrier's memory lives, which an operator has made.

    So a forward operator can hand more than tensors to the backward one in a compiled program.
    """
    carrier.untyped_storage().rnncells_attached = value  # type: ignore[attr-defined]


def attached(carrier: Tensor) -> Any:
    """What ``attach`` was given; None if the carrier has been copied since."""
    return getattr(carrier.untyped_storage(), "rnncells_attached", None)


def attach_aliases(saved: Tensor, operands: Tensors) -> None:
    """Keeps aliases of the operands for a compiled program, which saves only the originals.

    On a GPU it leaves out the program's own buffers: CUDA graphs raise if one outlives its use.
    """
    own = [x for x in operands if x.is_cpu or x.requires_grad]
    attach(saved, {id(x): (weakref.ref(x), x.detach()) for x in own})


def attached_aliases(saved: Tensor, operands: Tensors) -> list[Tensor]:
    aliases = attached(saved) or {}
    pairs = [(x, aliases.get(id(x))) for x in operands]
    return [found[1] if found and found[0]() is x else x for x, found in pairs]


def needs_plain_loop(grads: Sequence[Tensor | None]) -> str | None:
    if torch.is_grad_enabled():
        return "the backward pass is being differentiated (create_graph=True)"
    for g in grads:
        if g is not None and is_batched_gradient(g):
            return "the gradients are batched"
    return transform_in_use()


def plain_gradients(
    results_of: Callable[[Tensors], Tensors],
    operands: Tensors,
    leaves: Sequence[Tensor | None],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Gradients by autograd, which can derive them again, of results computed anew.

    ``operands`` and ``leaves`` are what ``save`` kept.
    """
    keep_graph = torch.is_grad_enabled()
    with torch.enable_grad(), without_autocast(operands[0]):
        operands = [tied(x, leaf) for x, leaf in zip(operands, leaves, strict=True)]
        pairs = [
            (y, g)
            for y, g in zip(results_of(operands), grads, strict=True)
            if y.requires_grad and g is not None
        ]
    # A gradient penalty asks only for the input's gradient; the weights' would add a fifth.
    # An input that is a leaf is nearly always wanted, and asking about one is slow.
    wanted = [
        x.grad_fn is not None and (is_sure or is_awaited(x.grad_fn.next_functions[0][0]))
        for x, is_sure in itertools.zip_longest(operands, [leaves[0] is not None])
    ]
    if not (pairs and any(wanted)):
        return [None] * len(operands)
    results, seeds = zip(*pairs, strict=True)
    sources = list(itertools.compress(operands, wanted))
    found = iter(
        torch.autograd.grad(results, sources, seeds, create_graph=keep_graph, allow_unused=True)
    )
    return [next(found) if is_wanted else None for is_wanted in wanted]


def tied(x: Tensor, leaf: Tensor | None) -> Tensor:
    """The values of ``x``, whose gradient goes to the leaf if there is one.

    It is a new tensor, so that one that was passed twice gets each of its gradients once.
    """
    if leaf is None:
        return x[...]
    if type(x) is Tensor and x.is_cpu and leaf.is_cpu and leaf.is_set_to(x):
        return leaf[...]
    copy = leaf.clone()
    copy.detach().copy_(x)
    return copy
