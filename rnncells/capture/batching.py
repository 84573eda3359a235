"""Runs a graph that is written for one step, and has no state, over whole sequences.

``vmap`` keeps each step's meaning: a statistic over the batch is still taken step by step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from rnncells.backends.precision import HALVES
from rnncells.capture import reasons
from rnncells.compat import dispatch, dynamo, exported
from rnncells.compat.guarded import without_warning

Function = Callable[..., list[Tensor]]


def over_time(
    module: fx.GraphModule, fixed: int, is_eager: bool, may_loop: bool
) -> Function | None:
    """The module for time-major sequences, after its first ``fixed`` arguments.

    Where ``vmap`` cannot do that, a Python loop does, or unless it ``may_loop`` the result is None.
    Unless the call ``is_eager``, ``vmap`` must also leave the number of steps free.
    """
    way = _as_it_is
    if not is_idle(module):
        for x in module.graph.find_nodes(op="call_function", target=torch.nn.functional.one_hot):
            x.target = _checked_one_hot
        _keep_autocast_dtypes(module)
        can_map = _can_map if is_eager else _can_map_any_length
        way = _mapped if _keeps_meaning(module, fixed) and can_map(module, fixed) else _looped
    if way is _looped and not may_loop:
        return None

    def edge(*args: Any) -> list[Tensor]:
        return way(module, fixed, *args)

    return edge


def is_idle(module: fx.GraphModule) -> bool:
    """Whether it only hands on some of its arguments."""
    return all(x.op in ("placeholder", "output") for x in module.graph.nodes)


def _as_it_is(module: fx.GraphModule, fixed: int, *args: Any) -> list[Tensor]:
    steps, kept = args[-1].shape[0], {id(x) for x in args[:fixed]}
    return [y.expand(steps, *y.shape) if id(y) in kept else y for y in module.forward(*args)]


def _mapped(module: fx.GraphModule, fixed: int, *args: Any) -> list[Tensor]:
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may switch it
        return torch.vmap(functools.partial(module.forward, *args[:fixed]))(*args[fixed:])


def _looped(module: fx.GraphModule, fixed: int, *args: Any) -> list[Tensor]:
    results: list[Any] = []
    try:
        for xs in zip(*[x.unbind() for x in args[fixed:]], strict=True):
            results.append(module.forward(*args[:fixed], *xs))
    except Exception as error:
        error.good_steps = len(results)  # type: ignore[attr-defined]  # raw_rnn may need no more
        raise
    return [torch.stack(ys) for ys in zip(*results, strict=True)]


def _checked_one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Under ``vmap``, torch's own gives zeros for a class out of range, but a lookup raises."""
    if num_classes == -1:
        return torch.nn.functional.one_hot(tensor)
    classes = torch.arange(num_classes, device=tensor.device)
    return (torch.nn.functional.embedding(tensor, classes[:, None]) == classes).long()


def _keeps_meaning(module: fx.GraphModule, fixed: int) -> bool:
    """``vmap`` makes one lookup of all steps' embeddings.

    That counts a token's frequency over all of them, and joins the tables if each has its own, so
    that an index out of range would read the next step's.
    """
    varying = set(module.graph.find_nodes(op="placeholder")[fixed:])
    for x in module.graph.nodes:
        given = varying.intersection(x.all_input_nodes)
        if given:
            varying.add(x)
        if reasons.name_of(x) == "embedding":
            counts = x.kwargs.get("scale_grad_by_freq") or any(a is True for a in x.args[3:6])
            if counts or any(dynamo.example(y).is_floating_point() for y in given):
                return False
    return True


def _keep_autocast_dtypes(module: fx.GraphModule) -> None:
    """``vmap`` adds a product's bias by itself, which brings a 16-bit result back to float32."""
    for x in list(module.graph.nodes):
        dtype = getattr(dynamo.example(x), "dtype", None)
        given = {getattr(dynamo.example(y), "dtype", None) for y in x.all_input_nodes}
        if dtype in HALVES and torch.float32 in given:
            with module.graph.inserting_after(x):
                cast = module.graph.call_method("to", (x, dtype))
            dynamo.set_example(cast, dynamo.example(x))
            x.replace_all_uses_with(cast, lambda user, cast=cast: user is not cast)
    module.recompile()


def _can_map(module: fx.GraphModule, fixed: int) -> bool:
    """Without a rule for an operation, ``vmap`` warns and loops, so that its work grows with T."""
    with dispatch.new_fakes(2):
        count = _trial(module, fixed, 2)
        return count is not None and count == _trial(module, fixed, 3)


def _can_map_any_length(module: fx.GraphModule, fixed: int) -> bool:
    if dynamo.is_exporting() and not exported.SAVES_VMAP:
        return False
    with dispatch.new_fakes(2) as steps:
        return _trial(
            module, fixed, steps
        ) is not None and not torch.fx.experimental.symbolic_shapes.has_static_value(steps)


def _trial(module: fx.GraphModule, fixed: int, steps: Any) -> int | None:
    """How many operations ``vmap`` takes on fake tensors; None if it fails or changes a dtype."""
    examples = map(dynamo.example, module.graph.find_nodes(op="placeholder"))
    args = [_like(x, *[steps] * (i >= fixed)) for i, x in enumerate(examples)]
    try:
        with without_warning("There is a performance drop"), _Counter() as counter:
            results = _mapped(module, fixed, *args)
    except Exception:  # its refusals are of many types
        return None
    wanted: Any = module.graph.output_node().args[0]
    is_alike = [y.dtype for y in results] == [dynamo.example(y).dtype for y in wanted]
    return counter.count if is_alike else None


def _like(example: Any, *leading: Any) -> Any:
    """A value like the example, with plain numbers for its symbols."""
    if isinstance(example, Tensor):
        shape = (*leading, *_like(example.shape))
        return torch.empty(shape, dtype=example.dtype, device=example.device)
    return tuple(map(_like, example)) if isinstance(example, tuple) else dynamo.hint(example)


class _Counter(dispatch.DispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += getattr(func, "namespace", None) == "aten"
        return func(*args, **(kwargs or {}))
