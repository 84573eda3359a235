"""Runs a step over a sequence, by whichever route fits the call."""

from __future__ import annotations

import functools
import operator
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from rnncells.backends import choice, cpu, fused, library, reference, report
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.storage import check_storage
from rnncells.backends.walk import Walk, directed_resets, is_observed
from rnncells.compat import dynamo
from rnncells.compat.modes import is_any_autocast_enabled
from rnncells.compat.probes import constant, lacking
from rnncells.compiler import plan, stored
from rnncells.compiler.graph import Graph, Unfusable
from rnncells.compiler.trace import Equations, Results, Shapes, Tensors, trace
from rnncells.compiler.tracer import as_matrix


class Dtypes(NamedTuple):
    """The dtypes of a call under autocast: of its products' operands, and of each result."""

    products: torch.dtype
    outputs: tuple[torch.dtype, ...]
    states: tuple[torch.dtype, ...]


def scan(
    equations: Equations,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    walk: Walk,
    resets: Tensor | None = None,
    fresh: Tensors | None = None,
    refusal: str | None = None,
    dtypes: Dtypes | None = None,
) -> Results:
    """The outputs and final states of a step, run in each of the walk's directions.

    ``params`` has the first direction's parameters, then the second's. Inputs and outputs are
    laid out as ``walk`` says, and two directions' outputs are joined on the first feature axis.
    States are ``(D, B, ...)``. Where ``resets`` ``(T, B)`` is true, the state goes back to
    ``fresh`` ``(B, ...)``, or to zero if that is None. A ``refusal`` says why the step must not
    be traced.
    """
    choice.keep_for_recomputation()
    setting, x = choice.setting.name, inputs[0]
    dtype = result_dtype(x)
    reason = refusal or obstacle(inputs, [*states, *params])
    results = None
    if reason is not None:
        choice.fall_back(setting, reason)
        _note(walk, "reference", reason)
    elif setting != "reference" or is_observed():
        results = _fused(equations, params, inputs, states, walk, resets, fresh)
    else:
        _note(walk, "reference", "it was asked for")
    if results is None:
        loop = functools.partial(reference.scan, functools.partial(equations[0], *equations[1:]))
        is_traceable = not refusal and reason in (None, choice.transform_in_use())
        if is_traceable and dtype in (torch.float16, torch.bfloat16):
            # The state and the sums stay in float32, as on the other back ends.
            params, inputs, states, fresh = (
                _cast(part, torch.float32) for part in (params, inputs, states, fresh or ())
            )
            with torch.autocast(x.device.type, enabled=False):
                results = loop(params, inputs, states, walk, resets, fresh or None)
        else:
            results = loop(params, inputs, states, walk, resets, fresh)
            if refusal or not is_autocast(x):
                return results
    if dtypes is not None:
        outputs, finals = results
        return (
            [y.to(dtype) for y, dtype in zip(outputs, dtypes.outputs, strict=True)],
            [h.to(dtype) for h, dtype in zip(finals, dtypes.states, strict=True)],
        )
    return _cast(results[0], dtype), _cast(results[1], dtype)


def is_autocast(x: Tensor) -> bool:
    """Whether autocast applies to operations on ``x``."""
    if not is_any_autocast_enabled():
        return False
    kind = x.device.type
    eligible = x.is_floating_point() and x.dtype != torch.float64 and kind != "meta"
    return eligible and torch.is_autocast_enabled(kind)


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else x.dtype


def _cast(tensors: Tensors, dtype: torch.dtype) -> list[Tensor]:
    return [x if x.dtype == dtype or not x.is_floating_point() else x.to(dtype) for x in tensors]


def obstacle(inputs: Tensors, others: Tensors) -> str | None:
    """Why no fast back end can take these tensors. Inputs after the first may be truth values."""
    dtype, device, may_mix = inputs[0].dtype, inputs[0].device, is_autocast(inputs[0])
    numbers = [x for x in inputs[1:] if x.dtype != torch.bool or x.device != device]
    for x in (inputs[0], *numbers, *others):
        if x.dtype not in choice.FLOATS:
            return f"a tensor is {x.dtype}"
        if x.device != device or (x.dtype != dtype and not may_mix):
            return f"one tensor is {dtype} on {device} and another is {x.dtype} on {x.device}"
    return lacking() or choice.transform_in_use()


def _fused(
    equations: Equations,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    walk: Walk,
    resets: Tensor | None,
    fresh: Tensors | None,
) -> Results | None:
    """The results from the traced step, or None if the reference loop has to give them."""
    setting = choice.setting.name
    leading, directions = (2 if walk.batch_sizes is None else 1), len(walk.reverse)
    signature = (
        _shapes(inputs, leading),
        _shapes(states, 2),
        _shapes(params[: len(params) // directions], 0),
    )
    to_zero = None if resets is None else fresh is None
    traced = _stored_trace(equations, signature, to_zero, setting)
    if isinstance(traced, str):
        _note(walk, "reference", traced)
        return None
    text, output_shapes = traced
    sequences = [feature_rows(x, leading) for x in inputs]
    if resets is not None:
        sequences += _reset_inputs(resets, fresh or (), walk)
    matrices = [as_matrix(p) for p in params]
    results = _run(text, walk, [*sequences, *(feature_rows(h, 2) for h in states)], matrices)
    if results is None:
        return None
    outputs = [
        y if len(shape) == 1 else _unflatten(y, shape, directions)
        for y, shape in zip(results, output_shapes, strict=False)
    ]
    finals = zip(results[len(outputs) :], states, strict=True)
    return outputs, [h if like.dim() == 3 else h.view(like.shape) for h, like in finals]


def _run(text: str, walk: Walk, arrays: Tensors, params: Tensors) -> Tensors | None:
    """A stored graph's results, or None if no back end takes it."""
    setting, x, dtype = choice.setting.name, arrays[0], result_dtype(arrays[0])
    working = choice.working_dtype(x.device, dtype)
    is_compiled = torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting()
    is_traced = is_observed() or not all(map(_is_plain, (*arrays, *params)))
    if is_traced and not is_compiled:  # what is exported has to run on any processor
        return library.run(text, setting, walk, _convert([*arrays, *params], working))
    if not is_compiled:  # converting would read it
        check_storage([p for p in params if p.dtype != working and type(p) is not Int8Weight])
    may_narrow = x.is_cpu and setting in ("auto", "cpu")
    is_int8 = any(type(p) is Int8Weight for p in params)
    if may_narrow and not is_int8 and _may_round(text, dtype, tuple([a.dtype for a in arrays])):
        arrays, params = _convert(arrays, dtype), _convert(params, working, keep=dtype)
    else:
        arrays, params = _convert(arrays, working), _convert(params, working)
    if is_compiled:
        is_inference = may_narrow and fused.is_inference([*arrays, *params])
        return (library.infer if is_inference else library.run)(
            text, setting, walk, [*arrays, *params]
        )
    graph = stored.loads(text)
    arrays = [x.resolve_neg() if x.is_neg() else x for x in arrays]  # kernels read raw memory
    backend = choice.choose(setting, graph, arrays[0])
    report.note(walk, backend, _why(setting, backend), graph)
    if backend == "reference":
        return None
    loop = fused.Loop(graph, walk, setting, backend)
    return (fused.run_int8 if is_int8 else fused.run)(loop, [*arrays, *params])


def _convert(tensors: Tensors, dtype: torch.dtype, keep: torch.dtype | None = None) -> Tensors:
    return [x if x.dtype in (dtype, keep) else x.to(dtype) for x in tensors]


@constant
def _may_round(text: str, dtype: torch.dtype, given: tuple[torch.dtype, ...]) -> bool:
    """Whether the engine multiplies in ``dtype``, and autocast too would round each input.

    It does so only on the way into a product.
    """
    return cpu.multiplies_in(dtype) and all(
        own in (dtype, torch.bool) or is_multiplied
        for own, is_multiplied in zip(given, plan.only_multiplied(stored.loads(text)), strict=False)
    )


def _note(walk: Walk, backend: str, why: str) -> None:
    if not torch.compiler.is_dynamo_compiling():
        report.note(walk, backend, why)


def _why(setting: str, backend: str) -> str:
    if setting != "auto":
        return "it was asked for"
    if backend == "reference":
        return "no other can run this step on this device"
    return "it is the first choice for this step on this device"


def _shapes(tensors: Tensors, skipped: int) -> Shapes:
    if not is_observed():
        return tuple([tuple(x.shape)[skipped:] for x in tensors])
    return tuple(tuple(operator.index(size) for size in x.shape[skipped:]) for x in tensors)


def feature_rows(x: Tensor, leading: int) -> Tensor:
    """``x`` with exactly one feature axis."""
    return x if x.dim() == leading + 1 else x.unsqueeze(-1).flatten(leading)


def _unflatten(y: Tensor, shape: tuple[int, ...], directions: int) -> Tensor:
    return y.unflatten(-1, (directions * shape[0], *shape[1:])) if shape else y.squeeze(-1)


def _is_plain(x: Tensor) -> bool:
    return type(x) in (Tensor, torch.nn.Parameter, Int8Weight) and not x.is_meta


def _reset_inputs(resets: Tensor, fresh: Tensors, walk: Walk) -> list[Tensor]:
    """The inputs that ``plan.with_resets`` adds."""
    repeated = [feature_rows(h, 1).expand(walk.steps, -1, -1) for h in fresh]
    return [reset_flags(resets, walk), *map(walk.time_major, repeated)]


def reset_flags(resets: Tensor, walk: Walk) -> Tensor:
    """A sequence with a truth value for each direction."""
    return walk.time_major(torch.stack(directed_resets(resets, walk), 2))  # is its own inverse


@constant
def warn_of_slow_loop(reason: str, setting: str) -> None:
    if setting == "auto":
        warnings.warn(f"this step runs in a slow Python loop: {reason}", stacklevel=2)


def graph_of(equations: Equations, signature: tuple[Shapes, ...], to_zero: bool | None) -> Graph:
    """The graph that runs; ``to_zero`` is None without resets."""
    graph = trace(equations, *signature).graph
    return graph if to_zero is None else plan.with_resets(graph, to_zero)


@constant
def _stored_trace(
    equations: Equations, signature: tuple[Shapes, ...], to_zero: bool | None, setting: str
) -> tuple[str, Shapes] | str:
    """The stored graph and its output shapes, or why there is none."""
    try:
        text = stored.dumps(graph_of(equations, signature, to_zero))
    except Unfusable as reason:
        choice.fall_back(setting, str(reason))
        warn_of_slow_loop(str(reason), setting)
        return str(reason)
    return text, trace(equations, *signature).output_shapes
