"""The loop as a ``torch.library`` operator, for compile, export, fake tensors and tracing.

Exported programs hold only ``rnncells::loop`` and its stored step graph, so they outlive changes
to the planner. When it runs it decides what to save, and calls ``forward`` and ``backward``.
``infer`` is for compiled inference on the CPU: it skips autograd, and takes int8 weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends import cpu
from rnncells.backends.int8 import Int8Weight, refuse_int8_in_trace
from rnncells.backends.precision import is_autocast, precise, widened
from rnncells.backends.walk import Walk
from rnncells.compat import dynamo
from rnncells.compat.imports import after_import
from rnncells.compat.modes import has_values, is_eager, is_jit_tracing
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import CACHE_SIZE, PER_ROW, Graph
from rnncells.runtime import admission, derivatives, floor, fused, profiling, recording, routing
from rnncells.runtime.admission import Request, card
from rnncells.runtime.dtypes import Dtypes, cast, cast_each
from rnncells.runtime.floor.stock import Stock
from rnncells.runtime.fused import Loop, Tensors
from rnncells.runtime.masks import whole_lengths
from rnncells.runtime.prepared import Prepared, of_rows
from rnncells.runtime.setting import setting

_LOOP = (
    "Tensor[] operands, str graph, str backend, str directions, bool batch_first, "
    "Tensor? lengths, Tensor? batch_sizes"
)
_library = torch.library.Library("rnncells", "DEF")
_library.define(f"loop({_LOOP}) -> Tensor[]")
_library.define(f"infer({_LOOP}, Tensor[] scales) -> Tensor[]")
_library.define(f"forward({_LOOP}, bool[]? wanted) -> Tensor[]")
_library.define(f"backward({_LOOP}, bool[] wanted, Tensor saved, Tensor?[] grads) -> Tensor[]")

_WRITER = "back end"  # attached to the saved values, which only that back end can read

# Each gives a loop's results from a node of ONNX's own, or None. Other loops become a Scan.
onnx_nodes: list[Callable[[Loop, Tensors], Tensors | None]] = []
# Each says whether that node takes constants, which only an export's first trace can add.
onnx_takes_constants: list[Callable[[Loop, Tensors], bool]] = []


def run(graph: str, walk: Walk, operands: Tensors) -> Tensors:
    """As ``fused.run``, for a stored graph."""
    if not torch.compiler.is_dynamo_compiling() and is_jit_tracing():
        _check_traceable(operands)
    directions = "".join("b" if reverse else "f" for reverse in walk.reverse)
    description = graph, setting.name, directions, walk.batch_first, walk.lengths, walk.batch_sizes
    if recording.is_exported(operands[0]) and recording.is_onnx():
        loop = _parse(operands, *description)
        if any(test(loop, operands) for test in onnx_takes_constants):
            return _loop(operands, *description)
    is_compiled = torch.compiler.is_dynamo_compiling() and not dynamo.is_exporting()
    on_engine = operands[0].is_cpu and setting.name in ("auto", "cpu")
    if not (is_compiled and on_engine and fused.is_inference(operands)):
        return torch.ops.rnncells.loop(list(operands), *description)
    codes = [x.codes if type(x) is Int8Weight else x for x in operands]
    scales = [x.scales for x in operands if type(x) is Int8Weight]
    return torch.ops.rnncells.infer(codes, *description, scales)


def _check_traceable(operands: Tensors) -> None:
    refuse_int8_in_trace(operands)
    if torch.onnx.is_in_onnx_export():
        raise RuntimeError(
            "torch.onnx.export(dynamo=False) takes only a layer's call with no masks; "
            "pass dynamo=True to export this loop"
        )


def _parse(
    operands: Tensors,
    text: str,
    name: str,
    directions: str,
    batch_first: bool,
    lengths: Tensor | None,
    batch_sizes: Tensor | None,
    wanted: Sequence[bool] | None = None,
) -> Loop:
    """The loop that an operator's arguments describe, with no back end yet."""
    graph = stored.loads(text)
    if batch_sizes is not None:
        steps, batch = batch_sizes.shape[0], operands[len(graph.inputs)].shape[1]
    else:
        steps, batch = operands[0].shape[int(batch_first)], operands[0].shape[1 - batch_first]
    walk = Walk(
        steps, batch, tuple(d == "b" for d in directions), batch_first, lengths, batch_sizes
    )
    return Loop(graph, walk, name, None, None if wanted is None else tuple(wanted))


def _prepare(operands: Tensors, *description: Any) -> Loop:
    """As ``_parse``, for real tensors: checked, and with a back end."""
    loop = _parse(operands, *description)
    _check(loop, operands)
    return _placed(loop, operands)


def _placed(loop: Loop, operands: Tensors) -> Loop:
    (graph, walk, name, _, wanted, *_), x = _with_whole_lengths(loop), operands[0]
    if name == "auto" and card.holds(x):  # not torch's operation, which saves other values
        request = _request(loop, operands)
        backend = admission.choose(request, request.step, False).backend or routing.PLAIN
    else:
        backend = routing.kernel_for(name, graph, x.device, x.dtype)[0]
    return Loop(graph, walk, name, backend, wanted)


def _with_whole_lengths(loop: Loop) -> Loop:
    walk = loop.walk
    if walk.lengths is None:
        return loop
    return loop._replace(walk=walk._replace(lengths=whole_lengths(walk.lengths, walk.steps)))


def _request(loop: Loop, operands: Tensors) -> Request:
    widths = tuple([x.shape[-1] for x in loop.split(operands)[0]])
    found = loop, operands, tuple([x.dtype for x in operands])
    return Request((loop.graph, loop.wanted, widths), loop.walk, operands, lambda: found)


def _check(loop: Loop, operands: Tensors) -> None:
    """A loaded program may be damaged or be given other tensors, and kernels trust their sizes."""
    graph, walk, x = loop.graph, loop.walk, operands[0]
    directions = len(walk.reverse)
    leading = x.shape[:2] if walk.batch_sizes is None else (int(walk.batch_sizes.sum()),)
    expected = [{(*leading, width), (*leading, directions * width)} for width in graph.inputs]
    expected += [{(directions, walk.batch, width)} for width in graph.states]
    params = [tuple(walk.batch if n == PER_ROW else n for n in shape) for shape in graph.params]
    expected += [{shape} for shape in params * directions]
    if directions not in (1, 2 - graph.is_shaped) or len(operands) != len(expected):
        raise ValueError(f"expected {len(expected)} tensors for the loop, got {len(operands)}")
    if walk.lengths is not None and walk.lengths.shape != (walk.batch,):
        raise ValueError(f"expected {walk.batch} lengths, got shape {tuple(walk.lengths.shape)}")
    dtypes = (x.dtype, precise(x.dtype))
    for i, (tensor, shapes) in enumerate(zip(operands, expected, strict=True)):
        if (
            tuple(tensor.shape) not in shapes
            or tensor.dtype not in dtypes
            or tensor.device != x.device
        ):
            raise ValueError(
                f"expected the loop's tensor {i} to be {min(shapes)} {x.dtype} on {x.device}, "
                f"got {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
            )


def _loop(operands: Tensors, graph: str, name: str, *rest: Any) -> Tensors:
    name = setting.name if name == "auto" else name
    loop = _parse(operands, graph, name, *rest)
    if is_autocast(operands[0]):
        operands = _under_autocast(loop, operands)
    if recording.is_exported(operands[0]) and recording.is_onnx():
        return _for_onnx(loop, operands)
    if torch.is_grad_enabled():
        loop = loop.for_gradients([x.requires_grad for x in operands])
    stock, request = None, None
    if _is_real(operands):
        stock = functools.partial(_as_stock, loop, operands)
        request = _request(loop, operands) if card.holds(operands[0]) else None
    route = routing.decide(operands, stock, None, None, request, name)
    routing.note(route, loop.walk)
    if route.name == routing.TORCH:
        (call, tensors), dtypes = route.step, loop.result_dtypes(operands)
        if results := floor.run(call, tensors, Dtypes(dtypes[0], dtypes[:1], dtypes[1:])):
            return results
    if route.name in admission.BACKENDS:
        return fused.run(_with_whole_lengths(loop)._replace(backend=route.name), operands)
    if route.name != routing.OPERATOR:
        return fused.plainly(loop, operands)
    if loop.wanted is not None and _is_real(operands):
        operands = derivatives.steady(operands)
    results = torch.ops.rnncells.forward(operands, graph, name, *rest, loop.wanted)
    return results if loop.wanted is None else results[:-1]


def _under_autocast(loop: Loop, operands: Tensors) -> Tensors:
    """Under autocast, a program exported in float32 may get some operands in 16 bits."""
    inputs, states, params = loop.split(operands)
    if inputs[0].dtype == torch.float32:
        return widened(operands)
    return [*inputs, *widened(states), *params]


def _is_real(operands: Tensors) -> bool:
    return all(type(x) in (Tensor, torch.nn.Parameter) for x in operands)


def _as_stock(loop: Loop, operands: Tensors) -> tuple[Stock, Tensors] | None:
    _check(loop, operands)
    walk = loop.walk
    if walk.lengths is not None and has_values(walk.lengths):
        walk = walk._replace(lengths=whole_lengths(walk.lengths, walk.steps))
    found = floor.as_stock(loop.graph, walk, operands)
    return found if found and floor.fits(*found) else None


def _for_onnx(loop: Loop, operands: Tensors) -> Tensors:
    dtypes, first = loop.result_dtypes(operands), operands[0].dtype
    if any(dtype != first for dtype in (*dtypes, *(x.dtype for x in operands))):
        operands = cast(operands, precise(first))  # ONNX's nodes take one dtype
    native = (node(loop, operands) for node in onnx_nodes)
    results = next(filter(None, native), None) or fused.plainly(loop, operands)
    return cast_each(results, dtypes)


def decompositions() -> dict[Any, Callable[..., Tensors]]:
    """The operators that an exported program may hold, in terms of torch's own."""
    ops = torch.ops.rnncells
    return {ops.loop.default: _by_torch, ops.forward.default: _forward_by_torch}


def _by_torch(operands: Tensors, *description: Any) -> Tensors:
    return fused.plainly(_parse(operands, *description), operands)


def _forward_by_torch(operands: Tensors, *description: Any) -> Tensors:
    """Autograd derives the plain loop itself, so nothing is saved."""
    saved = [] if description[-1] is None else [operands[0].new_empty(0)]
    return [*_by_torch(operands, *description[:-1]), *saved]


def _prepared(loop: Loop, operands: Tensors) -> Prepared | None:
    """For a call that the engine can take with no work in Python, and check by itself."""
    graph, walk, x = loop.graph, loop.walk, operands[0]
    is_plain = walk.lengths is None and walk.batch_sizes is None and len(walk.reverse) == 1
    if not (is_plain and x.is_cpu and x.dtype in (torch.float32, torch.float64) and x.numel()):
        return None
    if loop.setting not in ("auto", "cpu") or not (routing.is_plain_cpu_call() and cpu.engine()):
        return None
    count = len(graph.inputs) + len(graph.states) + len(graph.params)
    return None if graph.is_shaped or len(operands) != count else _rows_of(graph)


@functools.lru_cache(CACHE_SIZE)
def _rows_of(graph: Graph) -> Prepared:
    return of_rows([graph], 1)


def _infer(operands: Tensors, *description: Any) -> Tensors:
    """It skips ``_check``, since Dynamo's guards and the engine cover that."""
    loop, scales = _parse(operands, *description[:-1]), description[-1]
    prepared = None if scales else _prepared(loop, operands)
    if results := prepared and prepared.forward(loop.walk, operands, None):
        return results
    loop = _placed(loop, operands)
    if not scales:
        return fused.forward(loop, operands)
    dtype, rest = operands[0].dtype, iter(scales)
    return fused.run(
        loop, [Int8Weight(x, next(rest), dtype) if x.dtype == torch.int8 else x for x in operands]
    )


def _fake_infer(operands: Tensors, *description: Any) -> Tensors:
    return fused.forward(_parse(operands, *description[:-1]), operands)


def _forward(describe: Any, operands: Tensors, *description: Any) -> Tensors:
    _, name, *_, wanted = description
    is_auto = describe is _prepare and name == "auto" and card.holds(operands[0])
    if is_auto and wanted is None and is_eager():  # with nothing to save, any route will do
        with torch.no_grad():
            return _loop(operands, *description[:-1])
    loop = _parse(operands, *description)
    prepared = _prepared(loop, operands) if describe is _prepare else None
    if results := prepared and prepared.forward(loop.walk, operands, loop.wanted):
        loop = loop._replace(backend="cpu")
    else:
        loop = describe(operands, *description)
        results = fused.forward(loop, operands)
    if loop.backend and loop.wanted is not None:
        derivatives.attach_aliases(results[-1], operands)
        derivatives.attached(results[-1])[_WRITER] = loop.backend
        if loop.walk.lengths is not None and not loop.graph.is_shaped:  # its back end does that
            _clear_padding(results[-1].flatten(0, 1), loop)
    return results


def _clear_padding(saved: Tensor, loop: Loop) -> None:
    """Zeroes the saved values' padding, since an operator must not return unwritten memory."""
    valid = loop.walk.valid(saved.device)
    assert valid is not None
    padding = ~(
        loop.walk.time_major(valid) if loop.backend in ("triton", "cuda") else valid
    ).flatten()
    if saved.is_cpu:  # touches only the padding; on a GPU, finding it would wait for the device
        saved.index_fill_(0, padding.nonzero()[:, 0], 0)
    else:
        saved.masked_fill_(padding[:, None], 0)


def _backward(describe: Any, operands: Tensors, *rest: Any) -> Tensors:
    *description, saved, grads = rest
    if describe is not _prepare:
        return fused.backward(describe(operands, *description), operands, [saved], grads)
    operands = derivatives.attached_aliases(saved, operands)
    loop = _parse(operands, *description)
    if loop.wanted is not None and (prepared := _prepared(loop, operands)):
        fed = tuple([g is not None for g in grads])
        return list(prepared.backward(loop.walk, operands, [saved], grads, loop.wanted, fed)[:-1])
    loop = _prepare(operands, *description)
    # On a card "auto" may choose otherwise by now, and only the writer can read the saved values.
    if loop.setting == "auto" and card.holds(saved):
        if writer := (derivatives.attached(saved) or {}).get(_WRITER):
            loop = loop._replace(backend=writer)
        else:
            saved = fused.forward(loop, operands)[-1]
    return fused.backward(loop, operands, [saved], grads)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
    operands, *ctx.description, lengths, batch_sizes, ctx.wanted = inputs
    ctx.set_materialize_grads(False)
    if _is_real(operands):
        derivatives.save(ctx, operands, output[-1], lengths, batch_sizes)
    else:  # a compiler drops aliases, so the forward operator attaches them to what it saves
        ctx.leaves = [None] * len(operands)
        ctx.save_for_backward(*operands, output[-1], lengths, batch_sizes)


def _differentiate(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
    *operands, saved, lengths, batch_sizes = ctx.saved_tensors
    description = (*ctx.description, lengths, batch_sizes)
    if ctx.wanted is None:
        raise RuntimeError(
            "this program was decomposed without gradients; export it again to train"
        )

    def run_backward(loop: Loop, operands: Tensors, kept: Tensors, grads: Any) -> Tensors:
        return torch.ops.rnncells.backward(operands, *description, loop.wanted, *kept, grads)

    loop = _parse(operands, *description)._replace(wanted=tuple(ctx.wanted))
    found = fused.gradients(loop, operands, ctx.leaves, [saved], grads[:-1], run_backward)
    return found, *[None] * (len(description) + 1)


def _forward_flops(operands: Tensors, *description: Any, out_val: Any = None) -> int:
    loop = _parse(operands, *description[:6])
    return _visits(loop, operands) * profiling.forward_flops(loop.graph)


def _backward_flops(operands: Tensors, *rest: Any, out_val: Any = None) -> int:
    loop, wanted = _parse(operands, *rest[:6]), rest[6]
    return _visits(loop, operands) * profiling.backward_flops(loop.graph, wanted)


def _visits(loop: Loop, operands: Tensors) -> int:
    """How often the step runs on a row. The padding counts, since tensors may have no values."""
    walk = loop.walk
    rows = walk.steps * walk.batch if walk.batch_sizes is None else operands[0].shape[0]
    return rows * len(walk.reverse)


def _register_flops(counter: Any) -> None:
    ops = torch.ops.rnncells
    counter.register_flop_formula([ops.forward, ops.infer], get_raw=True)(_forward_flops)
    counter.register_flop_formula(ops.backward, get_raw=True)(_backward_flops)


after_import("torch.utils.flop_counter", _register_flops)  # importing that would import Triton
_library.impl("loop", _loop, "CompositeImplicitAutograd")
_library.impl("infer", _infer, "CPU")
torch.library.register_fake("rnncells::infer", _fake_infer, lib=_library)
for _name, _function in (("forward", _forward), ("backward", _backward)):
    _library.impl(_name, functools.partial(_function, _prepare), "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"rnncells::{_name}", functools.partial(_function, _parse), lib=_library
    )
torch.library.register_autograd(
    "rnncells::forward", _differentiate, setup_context=_remember, lib=_library
)
