"""The general entrance: runs a step over a sequence, along the route that is decided for it."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from rnncells.backends import cpu
from rnncells.backends.int8 import Int8Weight
from rnncells.backends.precision import HALVES, is_autocast, precise, widened, without_autocast
from rnncells.backends.storage import check_storage
from rnncells.backends.walk import Walk
from rnncells.compat import dynamo
from rnncells.compat.modes import is_observed
from rnncells.compat.probes import constant
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import CACHE_SIZE, Graph, Unfusable
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import (
    Equations,
    Results,
    Shapes,
    Tensors,
    as_matrix,
    feature_rows,
    stored_step,
    trace,
)
from rnncells.runtime import floor, fused, heads, opaque, operators, plain, routing
from rnncells.runtime.admission import Request, card
from rnncells.runtime.dtypes import (
    Dtypes,
    as_promised,
    autocast_dtype,
    cast_each,
    mismatch,
    narrowed,
    result_dtype,
    state_dtype,
)
from rnncells.runtime.floor import repeats
from rnncells.runtime.floor.stock import Stock, mode_of
from rnncells.runtime.masks import reset_flags
from rnncells.runtime.routing import DEFERRED, OPERATOR, PLAIN, TORCH, Route, Traced
from rnncells.runtime.setting import keep_for_recomputation, setting


class Call(NamedTuple):
    """One call of a time loop, in each of the walk's directions.

    Inputs and outputs are laid out as ``walk`` says, and two directions' outputs are joined on the
    first feature axis. States are ``(D, B, ...)``, and ``params`` has the first direction's, then
    the second's. A layer may have L levels: its states are then ``(L * D, B, H)``.
    """

    equations: Equations
    params: Tensors
    inputs: Tensors
    states: Tensors
    walk: Walk
    resets: Tensor | None = None  # (T, B); where it is true, the state goes back to ``fresh``
    fresh: Tensors | None = None  # (B, ...); None for zeros
    refusal: str | None = None  # why the step must not be traced; nothing is cast then
    dtypes: Dtypes | None = None  # of the results; by default those of a layer
    mode: str | None = None  # torch's name for the step, if the call is a layer's
    has_state: bool = True  # false if a layer's states are zeros that stand for none
    dropout: float = 0  # between the levels

    def count_levels(self) -> int:
        return self.states[0].shape[0] // len(self.walk.reverse) if self.mode else 1


class Declined(Exception):
    """No kernel takes a shaped step, so the caller is to loop over the function that was traced.

    That is faster than a loop over the graph, which spells out convolutions and torch's cells.
    """


def run(call: Call, key: Hashable = None) -> Results:
    """The outputs and the final states. ``key`` is for ``floor.repeats``."""
    keep_for_recomputation()
    operands, x = [*call.inputs, *call.states, *call.params], call.inputs[0]
    route = _decide(call, operands, True)
    if route.name == TORCH:
        if found := floor.run(route.step, operands, call.dtypes, call.has_state):
            routing.note(route, call.walk)
            repeats.remember(key, x)
            return found[:1], found[1:]
        route = _decide(call, operands, False)
    if route.name == DEFERRED:
        return _deferred(call, operands)
    if call.count_levels() > 1:
        return by_levels(call, run)
    if len(call.walk.reverse) > 1 and route.step and _is_shaped(route.step.graph):
        return _by_directions(call)
    if route.name == PLAIN and route.step and _may_decline(call):
        raise Declined(route.why)
    routing.note(route, call.walk)
    if route.name == PLAIN:
        return _plainly(call)
    return as_promised(_by_kernel(call, route), x, call.dtypes)


def is_captured_and_shaped(equations: Equations) -> bool:
    """Whether ``run`` may raise ``Declined`` for these equations."""
    return equations[0] is stored_step and _is_shaped(equations[1])


def _may_decline(call: Call) -> bool:
    return is_captured_and_shaped(call.equations) and call.walk.steps > 0 and not is_observed()


def by_levels(call: Call, run_level: Callable[[Call], Results]) -> Results:
    """A layer's results, one level at a time, with dropout on the way from each to the next."""
    levels, inputs, finals = call.count_levels(), call.inputs, []
    count = len(call.params) // levels
    sizes = [len(call.walk.reverse)] * levels  # `chunk` becomes an invalid ONNX node at opset 17
    for i, states in enumerate(zip(*[h.split(sizes) for h in call.states], strict=True)):
        if i and call.dropout:
            inputs = [_dropout(inputs[0], call.dropout, call.walk.batch_first)]
        params = call.params[i * count : (i + 1) * count]
        inputs, last = run_level(
            call._replace(params=params, inputs=inputs, states=states, dropout=0)
        )
        finals.append(last)
    return inputs, [torch.cat(h) for h in zip(*finals, strict=True)]


def _dropout(x: Tensor, rate: float, batch_first: bool) -> Tensor:
    """The mask is drawn time-major, so under one seed it is the mask that torch draws on a CPU."""
    if batch_first:
        return _dropout(x.transpose(0, 1), rate, False).transpose(0, 1)
    return torch.nn.functional.dropout(x.contiguous(), rate)


def _decide(call: Call, operands: Tensors, may_use_torch: bool) -> Route:
    refusal, is_layer = call.refusal, call.mode is not None
    if refusal is None:  # a layer has compared its tensors with its input
        others = () if is_layer else operands[len(call.inputs) :]
        refusal = mismatch(call.inputs, others, call.dtypes is not None)
    is_offered = may_use_torch and not (
        call.refusal or call.fresh or call.equations[0] is stored_step
    )
    return routing.decide(
        operands,
        (lambda: _as_stock(call, operands)) if is_offered else None,
        lambda by_operator: _traced(call, by_operator),
        refusal,
        _request(call, operands) if card.holds(operands[0]) else None,
        has_state=call.has_state,
    )


def _request(call: Call, operands: Tensors) -> Request:
    x, params, step = operands[0], call.params, None
    autocast = autocast_dtype(x)
    if call.mode:  # a layer's graph follows from these, which are quicker to get than its trace
        step = (call.equations, x.shape[-1], params[1].shape, call.resets is None, autocast)
    operands = [*operands, *call.fresh] if call.fresh else operands
    narrows_state = autocast is not None and not call.has_state
    return Request(step, call.walk, operands, lambda: _as_loop(call), narrows_state)


def _as_loop(call: Call) -> tuple[fused.Loop, Tensors, tuple[torch.dtype, ...]] | str:
    if isinstance(step := _traced(call, False), str):
        return step
    rows = _as_rows(call)[: len(step.dtypes)]
    loop = fused.Loop(stored.loads(step.graph), call.walk, "auto", None)
    needed = [torch.is_grad_enabled() and x.requires_grad for x in rows]
    return loop.for_gradients(needed), rows, step.dtypes


def _deferred(call: Call, operands: Tensors) -> Results:
    """Puts a stock step into a compiled program as an operator that makes the eager call."""
    x, given = operands[0], call.dtypes
    if given is None:
        results = (result_dtype(x), *[state_dtype(x)] * len(call.states))
    else:
        results = (*given.outputs, *given.states)
    autocast = autocast_dtype(x)
    options = (call.equations, call.mode, call.has_state, autocast, given and given.products)
    job = (_eager_call, _results_like, results, options)
    y, *finals = opaque.run(job, operands, call.walk, call.resets)
    return [y], finals


def _eager_call(
    results: tuple[torch.dtype, ...],
    options: tuple[Any, ...],
    operands: Tensors,
    walk: Walk,
    resets: Tensor | None,
) -> Tensors:
    equations, mode, has_state, autocast, products = options
    x, states, params = operands[0], operands[1 : len(results)], operands[len(results) :]
    dtypes = products and Dtypes(products, results[:1], results[1:])
    call = Call(equations, params, [x], states, walk, resets, None, None, dtypes, mode, has_state)
    with torch.autocast(x.device.type, autocast) if autocast else without_autocast(x):
        outputs, finals = run(call)
    return [*outputs, *finals]


def _results_like(
    results: tuple[torch.dtype, ...], options: tuple[Any, ...], operands: Tensors, directions: int
) -> Tensors:
    x, states = operands[0], operands[1 : len(results)]
    shapes = [(*x.shape[:-1], directions * states[0].shape[2]), *(h.shape for h in states)]
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, results, strict=True)]


def _as_stock(call: Call, operands: Tensors) -> Stock | None:
    mode = call.mode or mode_of(call.equations)
    stock = Stock(mode, call.walk, call.resets, call.dropout) if mode else None
    return stock if stock and floor.fits(stock, operands) else None


def _plainly(call: Call) -> Results:
    equations, params, inputs, states, walk, resets, fresh, refusal, dtypes, *_ = call
    step, x = functools.partial(equations[0], *equations[1:]), inputs[0]
    if refusal or (dtypes is None and mismatch(inputs, [*states, *params], False)):
        return plain.over_lists(step, params, inputs, states, walk, resets, fresh)
    # The state and the sums stay in float32, as on the other back ends.
    params, inputs, states, fresh = (
        widened(part) for part in (params, inputs, states, fresh or ())
    )
    if torch.is_grad_enabled() and not is_observed():  # aliases, for the reason in derivatives.py
        params = [p[...] if type(p) is not Int8Weight else p for p in params]
    with without_autocast(x):
        results = plain.over_lists(step, params, inputs, states, walk, resets, fresh or None)
    return as_promised(results, x, dtypes)


def _by_kernel(call: Call, route: Route) -> Results:
    """The results of a back end, which is called now or through an operator."""
    walk, (text, output_shapes, dtypes) = call.walk, route.step
    operands = _as_rows(call)
    if route.name != OPERATOR:  # casting a weight reads it, before any back end has checked it
        pairs = zip(call.params, dtypes[len(dtypes) - len(call.params) :], strict=True)
        check_storage([p for p, dtype in pairs if p.dtype != dtype and type(p) is not Int8Weight])
    operands = cast_each(operands, dtypes)
    if route.name == OPERATOR:
        results = operators.run(text, walk, operands)
    else:
        results = _on_back_end(text, walk, route.name, operands)
    outputs = [
        y if len(shape) == 1 else _unflatten(y, shape, len(walk.reverse))
        for y, shape in zip(results, output_shapes, strict=False)
    ]
    finals = zip(results[len(outputs) :], call.states, strict=True)
    return outputs, [h if like.dim() == 3 else h.view(like.shape) for h, like in finals]


def _on_back_end(text: str, walk: Walk, backend: str, operands: Tensors) -> Tensors:
    """The results of a stored graph, for operands that have its shapes and dtypes."""
    operands = [x.resolve_neg() if x.is_neg() else x for x in operands]  # kernels read memory
    loop = fused.Loop(stored.loads(text), walk, setting.name, backend)
    by_heads = backend == "cpu" and heads.pay(loop.graph, walk)
    return heads.run(loop, operands) if by_heads else fused.run(loop, operands)


@constant
def _is_shaped(text: str) -> bool:
    return stored.loads(text).is_shaped


def _by_directions(call: Call) -> Results:
    """``run`` for a shaped graph, whose kernels take one direction at a time."""
    count, outputs, finals = len(call.params) // len(call.walk.reverse), [], []
    for i, reverse in enumerate(call.walk.reverse):
        own = call._replace(
            params=call.params[i * count : (i + 1) * count],
            states=[h[i : i + 1] for h in call.states],
            walk=call.walk._replace(reverse=(reverse,)),
        )
        ys, last = run(own)
        outputs.append(ys)
        finals.append(last)
    joined = [torch.cat(ys, 2) for ys in zip(*outputs, strict=True)]
    return joined, [torch.cat(h) for h in zip(*finals, strict=True)]


def _as_rows(call: Call) -> list[Tensor]:
    """The operands of the call's graph, in which every value has one feature axis."""
    walk = call.walk
    sequences = [feature_rows(x, 2 if walk.batch_sizes is None else 1) for x in call.inputs]
    if call.resets is not None:  # the inputs that ``plan.with_resets`` adds
        fresh = [feature_rows(h, 1).expand(walk.steps, -1, -1) for h in call.fresh or ()]
        sequences += [reset_flags(call.resets, walk), *map(walk.time_major, fresh)]
    states = [feature_rows(h, 2) for h in call.states]
    return [*sequences, *states, *[as_matrix(p) for p in call.params]]


def _unflatten(y: Tensor, shape: tuple[int, ...], directions: int) -> Tensor:
    return y.unflatten(-1, (directions * shape[0], *shape[1:])) if shape else y.squeeze(-1)


def _traced(call: Call, by_operator: bool) -> Traced | str:
    """The step of the call's lowest level, or why it cannot be traced."""
    walk, params = call.walk, call.params[: len(call.params) // call.count_levels()]
    signature: tuple[Shapes, ...] = ((), (), ())  # a stored step needs none, and one may hold B
    if call.equations[0] is not stored_step:
        signature = (
            _shapes(call.inputs, 2 if walk.batch_sizes is None else 1),
            _shapes(call.states, 2),
            _shapes(params[: len(params) // len(walk.reverse)], 0),
        )
    to_zero = None if call.resets is None else call.fresh is None
    found = _stored_trace(call.equations, signature, to_zero, call.mode is not None)
    if isinstance(found, str):
        return found
    (text, output_shapes), x, dtypes = found, call.inputs[0], call.dtypes
    for_resets = [] if call.resets is None else [call.resets, *(call.fresh or ())]
    operands = [*call.inputs, *for_resets, *call.states, *params]
    products = result_dtype(x) if dtypes is None else dtypes.products
    on_engine = x.is_cpu and setting.name not in ("triton", "cuda")
    if products in HALVES and (not on_engine or _engine_narrows(products, params, by_operator)):
        given = tuple([operand.dtype for operand in operands])
        float_outputs = dtypes is not None and any(y != products for y in dtypes.outputs)
        float_states = dtypes is not None or is_autocast(x)
        if mixed := narrowed(text, products, given, float_outputs, float_states, not on_engine):
            return Traced(mixed[0], output_shapes, mixed[1])
    return Traced(text, output_shapes, (precise(products),) * len(operands))


def _engine_narrows(products: torch.dtype, params: Tensors, by_operator: bool) -> bool:
    """Whether the CPU multiplies in this 16-bit dtype. What is exported must run on any CPU."""
    is_portable = by_operator and (not is_dynamo_compiling() or dynamo.is_exporting())
    is_int8 = any(type(p) is Int8Weight for p in params)
    return not (is_portable or is_int8 or setting.name == "reference") and cpu.multiplies_in(
        products
    )


def _shapes(tensors: Tensors, skipped: int) -> Shapes:
    if not is_observed():
        return tuple([tuple(x.shape)[skipped:] for x in tensors])
    return tuple(tuple(operator.index(size) for size in x.shape[skipped:]) for x in tensors)


@constant
def _stored_trace(
    equations: Equations, signature: tuple[Shapes, ...], to_zero: bool | None, is_layer: bool
) -> tuple[str, Shapes] | str:
    try:
        graph, output_shapes = graph_of(equations, signature, to_zero, is_layer)
        return stored.dumps(graph), output_shapes
    except Unfusable as reason:
        return str(reason)


@functools.lru_cache(CACHE_SIZE)
def graph_of(
    equations: Equations, signature: tuple[Shapes, ...], to_zero: bool | None, is_layer: bool
) -> tuple[Graph, Shapes]:
    """The graph that runs, and its outputs' shapes. ``to_zero`` is None without resets."""
    graph, output_shapes, *_ = trace(equations, *signature)
    graph = graph if to_zero is None else plan.with_resets(graph, to_zero)
    return dataclasses.replace(graph, is_layer=True) if is_layer else graph, output_shapes
