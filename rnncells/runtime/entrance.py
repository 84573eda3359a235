"""Runs a step over a sequence, by whichever route fits the call."""

from __future__ import annotations

import dataclasses
import functools
import operator
import warnings

import torch
from torch import Tensor

from rnncells.backends import cpu
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import HALVES, is_autocast, precise, widened, without_autocast
from rnncells.backends.storage import check_storage
from rnncells.backends.walk import Walk
from rnncells.compat import dynamo
from rnncells.compat.modes import is_observed
from rnncells.compat.probes import constant, lacking
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph, Unfusable
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Equations, Results, Shapes, Tensors, trace
from rnncells.compiler.tracing.tracer import as_matrix
from rnncells.runtime import floor, fused, operators, reference, report, routing
from rnncells.runtime.dtypes import Dtypes, as_promised, cast, cast_each, narrowed, result_dtype
from rnncells.runtime.floor.stock import Call, mode_of
from rnncells.runtime.masks import directed_resets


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
    is_layer: bool = False,
) -> Results:
    """The outputs and final states of a step, run in each of the walk's directions.

    ``params`` has the first direction's parameters, then the second's. Inputs and outputs are
    laid out as ``walk`` says, and two directions' outputs are joined on the first feature axis.
    States are ``(D, B, ...)``. Where ``resets`` ``(T, B)`` is true, the state goes back to
    ``fresh`` ``(B, ...)``, or to zero if that is None.

    A ``refusal`` says why the step must not be traced; nothing is cast then. Else the results have
    ``dtypes``, or by default those of a layer. ``is_layer`` is as in ``Graph``.
    """
    routing.keep_for_recomputation()
    setting, x = routing.setting.name, inputs[0]
    # A layer has offered its whole stack to torch's operation already.
    is_offered = not (refusal or is_layer or fresh)
    if is_offered and (found := _by_torch(equations, [*inputs, *states, *params], walk, resets)):
        return as_promised(found, x, dtypes)
    reason = refusal or obstacle(inputs, [*states, *params], dtypes is not None)
    if reason is not None:
        routing.fall_back(setting, reason)
        _note(walk, "reference", reason)
    elif setting == "reference" and not is_observed():
        _note(walk, "reference", "it was asked for")
    elif found := _fused(equations, params, inputs, states, walk, resets, fresh, dtypes, is_layer):
        return as_promised(found, x, dtypes)
    loop = functools.partial(reference.scan, functools.partial(equations[0], *equations[1:]))
    if refusal or (dtypes is None and _mismatch(inputs, [*states, *params], False)):
        return loop(params, inputs, states, walk, resets, fresh)
    # The state and the sums stay in float32, as on the other back ends.
    params, inputs, states, fresh = (
        widened(part) for part in (params, inputs, states, fresh or ())
    )
    if torch.is_grad_enabled() and not is_observed():  # aliases, for the reason in derivatives.py
        params = [p[...] if type(p) is not Int8Weight else p for p in params]
    with without_autocast(x):
        results = loop(params, inputs, states, walk, resets, fresh or None)
    return as_promised(results, x, dtypes)


def _by_torch(
    equations: Equations, operands: Tensors, walk: Walk, resets: Tensor | None
) -> Results | None:
    """A stock step's results from torch's own operation, if no kernel can run it."""
    why = floor.reason(operands[0])
    mode = mode_of(equations) if why else None
    results = floor.attempt(Call(mode, walk, resets), operands, why) if why and mode else None
    return (results[:1], results[1:]) if results else None


def obstacle(inputs: Tensors, others: Tensors, may_mix: bool = False) -> str | None:
    """Why no fast back end can take these tensors. Inputs after the first may be truth values."""
    return _mismatch(inputs, others, may_mix) or lacking() or routing.transform_in_use()


def _mismatch(inputs: Tensors, others: Tensors, may_mix: bool) -> str | None:
    """Under autocast, or if they ``may_mix``, float32 and 16-bit tensors go together."""
    dtype, device = inputs[0].dtype, inputs[0].device
    numbers = [x for x in inputs[1:] if x.dtype != torch.bool or x.device != device]
    for x in (inputs[0], *numbers, *others):
        if x.dtype not in routing.FLOATS:
            return f"a tensor is {x.dtype}"
        is_alike = x.dtype == dtype or (
            torch.float64 not in (x.dtype, dtype) and (may_mix or is_autocast(x))
        )
        if x.device != device or not is_alike:
            return f"one tensor is {dtype} on {device} and another is {x.dtype} on {x.device}"
    return None


def _fused(
    equations: Equations,
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
    walk: Walk,
    resets: Tensor | None,
    fresh: Tensors | None,
    dtypes: Dtypes | None,
    is_layer: bool,
) -> Results | None:
    """The results from the traced step, or None if the reference loop has to give them."""
    setting = routing.setting.name
    leading, directions = (2 if walk.batch_sizes is None else 1), len(walk.reverse)
    signature = (
        _shapes(inputs, leading),
        _shapes(states, 2),
        _shapes(params[: len(params) // directions], 0),
    )
    to_zero = None if resets is None else fresh is None
    traced = _stored_trace(equations, signature, to_zero, is_layer, setting)
    if isinstance(traced, str):
        _note(walk, "reference", traced)
        return None
    text, output_shapes = traced
    sequences = [feature_rows(x, leading) for x in inputs]
    if resets is not None:
        sequences += _reset_inputs(resets, fresh or (), walk)
    matrices = [as_matrix(p) for p in params]
    arrays = [*sequences, *(feature_rows(h, 2) for h in states)]
    results = _run(text, walk, arrays, matrices, dtypes)
    if results is None:
        return None
    outputs = [
        y if len(shape) == 1 else _unflatten(y, shape, directions)
        for y, shape in zip(results, output_shapes, strict=False)
    ]
    finals = zip(results[len(outputs) :], states, strict=True)
    return outputs, [h if like.dim() == 3 else h.view(like.shape) for h, like in finals]


def _run(
    text: str, walk: Walk, arrays: Tensors, params: Tensors, dtypes: Dtypes | None
) -> Tensors | None:
    """A stored graph's results, or None if no back end takes it."""
    setting, x = routing.setting.name, arrays[0]
    is_compiled = torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting()
    is_traced = not is_compiled and (is_observed() or not all(map(_is_plain, (*arrays, *params))))
    is_int8 = any(type(p) is Int8Weight for p in params)
    products = result_dtype(x) if dtypes is None else dtypes.products
    on_cpu = x.is_cpu and setting not in ("triton", "cuda")
    if products in HALVES and on_cpu:  # what is exported has to run on any processor
        may_narrow = not (is_traced or is_int8 or setting == "reference")
        products = products if may_narrow and _multiplies_in(products) else torch.float32
    if not (is_compiled or is_traced):  # converting would read it
        check_storage([p for p in params if p.dtype != products and type(p) is not Int8Weight])
    text, operands = _converted(text, [*arrays, *params], products, dtypes, not on_cpu)
    if is_compiled and on_cpu and setting != "reference" and fused.is_inference(operands):
        return operators.infer(text, setting, walk, operands)
    if is_compiled or is_traced:
        return operators.run(text, setting, walk, operands)
    graph = stored.loads(text)
    operands = [x.resolve_neg() if x.is_neg() else x for x in operands]  # kernels read raw memory
    backend = routing.choose(setting, graph, operands[0])
    report.note(walk, backend, _why(setting, backend), graph)
    if backend == "reference":
        return None
    loop = fused.Loop(graph, walk, setting, backend)
    return (fused.run_int8 if is_int8 else fused.run)(loop, operands)


def _converted(
    text: str, operands: Tensors, products: torch.dtype, dtypes: Dtypes | None, rounds_weights: bool
) -> tuple[str, Tensors]:
    """The stored graph and the operands as a back end takes them."""
    if products in HALVES:
        given = tuple([x.dtype for x in operands])
        float_outputs = dtypes is not None and any(y != products for y in dtypes.outputs)
        float_states = dtypes is not None or is_autocast(operands[0])
        if found := narrowed(text, products, given, float_outputs, float_states, rounds_weights):
            return found[0], cast_each(operands, found[1])
        products = precise(products)
    return text, cast(operands, products)


@constant
def _multiplies_in(dtype: torch.dtype) -> bool:
    return cpu.multiplies_in(dtype)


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


@functools.lru_cache(CACHE_SIZE)
def graph_of(
    equations: Equations,
    signature: tuple[Shapes, ...],
    to_zero: bool | None,
    is_layer: bool = False,
) -> Graph:
    """The graph that runs; ``to_zero`` is None without resets."""
    graph = trace(equations, *signature).graph
    graph = graph if to_zero is None else plan.with_resets(graph, to_zero)
    return dataclasses.replace(graph, is_layer=True) if is_layer else graph


@constant
def _stored_trace(
    equations: Equations,
    signature: tuple[Shapes, ...],
    to_zero: bool | None,
    is_layer: bool,
    setting: str,
) -> tuple[str, Shapes] | str:
    """The stored graph and its output shapes, or why there is none."""
    try:
        text = stored.dumps(graph_of(equations, signature, to_zero, is_layer))
    except Unfusable as reason:
        routing.fall_back(setting, str(reason))
        warn_of_slow_loop(str(reason), setting)
        return str(reason)
    return text, trace(equations, *signature).output_shapes
