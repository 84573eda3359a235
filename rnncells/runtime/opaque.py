"""A loop of PyTorch operations as one operator, so that a compiled program serves every T and B.

The forward operator runs the loop under autograd and attaches that graph to a token, which the
program saves. If the token has been copied, as by offloading, the backward operator runs the loop
again. None of these operators reaches an exported program, so their schemas are free to change.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.walk import Walk
from rnncells.compat import checkpoints
from rnncells.compat.autograd import with_autograd
from rnncells.compat.probes import constant
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import derivatives
from rnncells.runtime.masks import whole_lengths

# ``(loop, like, *options)``, all constants. ``loop(*options, operands, walk, resets)`` gives the
# results, and ``like(*options, operands, directions)`` empty tensors of their shapes and dtypes.
Job = tuple[Any, ...]

_CALL = (
    "Tensor[] operands, str job, bool[] reverse, bool batch_first, Tensor? lengths, "
    "Tensor? batch_sizes, Tensor? resets"
)
_library = torch.library.Library("rnncells", "FRAGMENT")
_library.define(f"opaque_infer({_CALL}) -> Tensor[]")
# Inductor's CUDA graphs must know of every live tensor, and the token's autograd graph hides some.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"opaque_forward(bool[] wanted, {_CALL}) -> Tensor[]", tags=_TAGS)
_library.define(
    f"opaque_backward(Tensor token, Tensor[] grads, bool[] wanted, {_CALL}) -> Tensor[]", tags=_TAGS
)

_jobs: dict[str, Job] = {}


def run(job: Job, operands: Tensors, walk: Walk, resets: Tensor | None) -> list[Tensor]:
    """The job's results, while Dynamo compiles. The first operand is a sequence."""
    layout = (list(walk.reverse), walk.batch_first, walk.lengths, walk.batch_sizes)
    arguments = (list(operands), _enroll(job), *layout, resets)
    wanted = [torch.is_grad_enabled() and x.requires_grad for x in operands]
    if any(wanted):
        return torch.ops.rnncells.opaque_forward(wanted, *arguments)[:-1]
    return torch.ops.rnncells.opaque_infer(*arguments)


@constant
def _enroll(job: Job) -> str:
    """A name under which the operators find the job; it is the same in every process."""
    _jobs[name := _spelled(job)] = job
    return name


def _spelled(part: Any) -> str:
    if isinstance(part, tuple):
        return f"({', '.join(map(_spelled, part))})"
    return part.__name__ if callable(part) else repr(part)


def _results(
    operands: Tensors,
    name: str,
    reverse: Sequence[bool],
    batch_first: bool,
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    resets: Tensor | None,
) -> list[Tensor]:
    (loop, _, *options), shape = _jobs[name], operands[0].shape
    if batch_sizes is None:
        steps, batch = shape[batch_first], shape[not batch_first]
    else:
        steps, batch = len(batch_sizes), operands[1].shape[1]
    lengths = None if lengths is None else whole_lengths(lengths, steps)
    walk = Walk(steps, batch, tuple(reverse), batch_first, lengths, batch_sizes)
    return [y.contiguous() for y in loop(*options, operands, walk, resets)]


def _fake_infer(operands: Tensors, name: str, reverse: Sequence[bool], *rest: Any) -> list[Tensor]:
    _, like, *options = _jobs[name]
    return like(*options, operands, len(reverse))


def _infer(*arguments: Any) -> list[Tensor]:
    with torch.no_grad():
        return _results(*arguments)


def _recorded(wanted: Sequence[bool], operands: Tensors, *rest: Any) -> tuple[Tensors, Tensors]:
    """The results, with their graph, and its leaves."""
    with with_autograd():
        # A compiled program may write over its own buffers, none of which needs a gradient.
        leaves = [
            (x.detach() if x.requires_grad else x.clone()).requires_grad_(is_wanted)
            for x, is_wanted in zip(operands, wanted, strict=True)
        ]
        return _results(leaves, *rest), list(itertools.compress(leaves, wanted))


def _forward(wanted: Sequence[bool], *arguments: Any) -> list[Tensor]:
    token = arguments[0][0].new_zeros(1, dtype=torch.uint8)
    if checkpoints.innermost() is not None:  # it is there to save memory, so keep no graph
        return [*_infer(*arguments), token]
    derivatives.attach(token, recorded := _recorded(wanted, *arguments))
    return [*(y.detach() for y in recorded[0]), token]


def _fake_forward(wanted: Sequence[bool], *arguments: Any) -> list[Tensor]:
    return [*_fake_infer(*arguments), arguments[0][0].new_empty(1, dtype=torch.uint8)]


def _backward(token: Tensor, grads: Tensors, *arguments: Any) -> list[Tensor]:
    results, leaves = derivatives.attached(token) or _recorded(*arguments)
    pairs = [(y, g) for y, g in zip(results, grads, strict=True) if y.requires_grad]
    results, seeds = zip(*pairs, strict=True)
    with with_autograd():
        found = torch.autograd.grad(results, leaves, seeds, True, materialize_grads=True)
    # Autograd may give two biases one tensor, or views of one, but an operator's results are new.
    return [g.clone(memory_format=torch.contiguous_format) for g in found]


def _fake_backward(
    token: Tensor, grads: Tensors, wanted: Sequence[bool], operands: Tensors, *rest: Any
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in itertools.compress(operands, wanted)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    ctx.wanted, operands, *ctx.options, lengths, batch_sizes, resets = inputs
    derivatives.save(ctx, operands, output[-1], lengths, batch_sizes, resets)


def _differentiate(ctx: Any, grads: Tensors) -> tuple[Any, ...]:
    *operands, token, lengths, batch_sizes, resets = ctx.saved_tensors
    rest, grads = (*ctx.options, lengths, batch_sizes, resets), list(grads[:-1])
    if torch.is_grad_enabled():
        found = derivatives.plain_gradients(
            lambda xs: _results(xs, *rest), operands, ctx.leaves, grads
        )
    else:
        given = iter(torch.ops.rnncells.opaque_backward(token, grads, ctx.wanted, operands, *rest))
        found = [next(given) if is_wanted else None for is_wanted in ctx.wanted]
    return None, found, *[None] * len(rest)


for _name, _real, _fake in (
    ("opaque_infer", _infer, _fake_infer),
    ("opaque_forward", _forward, _fake_forward),
    ("opaque_backward", _backward, _fake_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rnncells::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "rnncells::opaque_forward", _differentiate, setup_context=_remember, lib=_library
)
