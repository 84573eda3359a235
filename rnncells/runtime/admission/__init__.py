"""What ``"auto"`` runs on a card: the fastest of the floor and the kernels admitted there.

Kernels meet the card in another process first. So a trial cannot touch the caller's CUDA context,
generators or modes, and all that happens here is a look-up, or a wait for that process.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from rnncells.backends.gpu import timeouts
from rnncells.backends.walk import Walk
from rnncells.compat import checkpoints, flags
from rnncells.compat.dispatch import is_in_custom_function
from rnncells.compiler.ir.graph import Graph
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime.admission import card, verdicts
from rnncells.runtime.admission.cases import case_of, shape_of
from rnncells.runtime.admission.rules import BACKENDS, Choice, choice_for
from rnncells.runtime.floor.stock import mode_of_graph

if TYPE_CHECKING:
    from rnncells.runtime.fused import Loop


class Request(NamedTuple):
    """A call on a card, with its slow parts put off until a choice has to be made anew."""

    step: Hashable  # equal for calls whose steps are equal; None if only a trace can tell
    walk: Walk
    operands: Tensors  # all whose dtype, or need of a gradient, may matter
    # Gives the lowest level's loop, marked for the gradients that are wanted, its operands and the
    # dtypes that they will have; or why the step cannot be traced.
    as_loop: Callable[[], tuple[Loop, Tensors, tuple[torch.dtype, ...]] | str]
    narrows_state: bool = False  # see ``Case``


_choices: dict[Hashable, Choice] = {}
_backward_passes: dict[Hashable, bool] = {}
_without_backward: set[Graph] = set()  # steps with a backward pass that no kernel may run
_awaiting_recomputation: weakref.WeakSet[Any] = weakref.WeakSet()


def choose(request: Request, step: Hashable, has_operation: bool) -> Choice:
    """The choice for a call, given what tells its step from others.

    ``has_operation`` says that the floor is torch's own operation, and not the plain loop.
    """
    _, walk, operands, _, narrows_state = request
    if not (walk.steps and walk.batch):
        return Choice(None, "the call is empty")
    device = operands[0].device
    key = (
        step,
        has_operation,
        narrows_state,
        device,
        shape_of(walk),
        tuple([(x.dtype, x.requires_grad) for x in operands]),
        torch.is_grad_enabled(),
        not torch.is_grad_enabled() and _is_recomputed_later(),
        torch.are_deterministic_algorithms_enabled(),
        flags.stamp(),
    )
    choice = _choices.get(key)
    if choice is None:
        if card.is_capturing():  # a kernel's first call loads it, which a graph cannot hold
            return Choice(None, "no such call ran before the CUDA graph was captured")
        choice = _choices[key] = _chosen_or_floor(request, has_operation)
    if choice.backend and (why := _reason_to_drop(choice, device)):
        choice = _choices[key] = Choice(None, why)
    return choice


def admits_backward(loop: Loop, operands: Tensors, fed: tuple[bool, ...]) -> bool:
    """Whether the loop's back end may run this backward pass.

    Its kernels are not those that were tried if only some results have a gradient, or if a flag
    of torch's has changed since the forward pass.
    """
    if loop.setting != "auto" or loop.backend not in BACKENDS:
        return True
    device, dtypes = operands[0].device, tuple([x.dtype for x in operands])
    if timeouts.has_timed_out(device):
        return False
    widths = tuple([x.shape[-1] for x in operands[: len(loop.graph.inputs)]])
    layout = (device, dtypes, widths, shape_of(loop.walk)[:3])
    key = (loop.graph, loop.backend, loop.wanted, fed, layout, flags.stamp())
    if (is_admitted := _backward_passes.get(key)) is None:
        case = case_of(loop, operands, dtypes, plan.reach(loop.graph, fed)[0])
        is_admitted = verdicts.is_admitted(device, case, loop.backend)
        if not card.is_capturing():
            _backward_passes[key] = is_admitted
            if not is_admitted:
                _without_backward.add(loop.graph)
    return is_admitted


def _is_recomputed_later() -> bool:
    """Whether this may be a reentrant checkpoint's first pass, which runs with no gradients."""
    return is_in_custom_function() and not torch.is_inference_mode_enabled()


def _reason_to_drop(choice: Choice, device: torch.device) -> str | None:
    """Why the floor takes over from chosen kernels. Not while a checkpoint needs them."""
    if not _awaiting_recomputation:
        if timeouts.has_timed_out(device):
            verdicts.warn_once(
                "timeout", f"rnncells stops using its GPU kernels: {timeouts.REASON}"
            )
            return timeouts.REASON
        if choice.trained in _without_backward:  # the floor is faster than the interpreter
            return "the kernels for an earlier backward pass of this step were not admitted"
    if checkpoints.is_checkpoint(hook := checkpoints.innermost()):
        _awaiting_recomputation.add(hook)
    return None


def _chosen_or_floor(request: Request, has_operation: bool) -> Choice:
    try:
        return _chosen(request, has_operation)
    except Warning:  # the user has made warnings into errors
        raise
    except Exception as error:
        return Choice(None, verdicts.note_trouble(error))


def _chosen(request: Request, has_operation: bool) -> Choice:
    if isinstance(found := request.as_loop(), str):
        return Choice(None, found)
    loop, operands, dtypes = found
    if loop.graph.is_shaped and len(loop.walk.reverse) > 1:
        return Choice(None, "each direction of a shaped step has a choice of its own")
    device, mode = operands[0].device, mode_of_graph(loop.graph) if has_operation else None
    case = case_of(loop, operands, dtypes)._replace(mode=mode, narrows_state=request.narrows_state)
    levels = loop.split(operands)[1][0].shape[0] // len(case.reverse) if mode else 1
    needed = [x.requires_grad for x in operands]
    if case.wanted is not None:
        return choice_for(device, case, levels)._replace(trained=loop.graph)
    if not (any(needed) and _is_recomputed_later()):
        return choice_for(device, case, levels)
    # Choose as the recomputation will, whose input needs a gradient.
    wanted = loop.for_gradients([True, *needed[1:]]).wanted
    choice = choice_for(device, case._replace(wanted=wanted), levels)
    if choice.backend and levels == 1 and not verdicts.is_admitted(device, case, choice.backend):
        return Choice(None, f"the {choice.backend} kernels for inference are not admitted")
    return choice._replace(trained=loop.graph)
