"""The ways to run a probe: by a back end's kernels, by the floor, and by the reference."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rnncells.compiler.ir import stored
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import Tensors
from rnncells.runtime import floor, fused
from rnncells.runtime.admission import probes
from rnncells.runtime.admission.cases import Case
from rnncells.runtime.admission.helper import FLOOR
from rnncells.runtime.admission.probes import Probe
from rnncells.runtime.dtypes import cast
from rnncells.runtime.floor.stock import Stock

_RACE_VALUES = 2**25  # in the widest sequence, since the parent needs the card's memory too


def by_kernel(backend: str, probe: Probe) -> list[Tensor]:
    loop = probe.loop._replace(setting=backend, backend=backend)
    return _with_gradients(functools.partial(fused.run, loop), probe)


def by_reference(probe: Probe, dtype: torch.dtype | None = None) -> list[Tensor]:
    """The plain loop. With a dtype, all of its operands, arithmetic and results have that."""
    if dtype is not None:
        grads = [g if g is None else g.to(dtype) for g in probe.grads]
        probe = Probe(probe.loop, cast(probe.operands, dtype), grads)
    return _with_gradients(lambda operands: fused.plainly(probe.loop, operands, dtype), probe)


def steps_for_race(case: Case) -> int:
    return min(case.steps, max(2, probes.tokens_that_fit(case, _RACE_VALUES) // case.batch))


def for_race(name: str, case: Case, device: torch.device) -> Callable[[], object]:
    """One call of a contender, at the sizes that stand for the case."""
    has_checks = plan.inference(stored.loads(case.graph)).checks  # which a negative index fails
    style: probes.Style = "positive" if has_checks else "signed"
    probe = probes.draw(case, device, style, steps_for_race(case), case.batch, 0)
    if name != FLOOR:
        return functools.partial(by_kernel, name, probe)
    return functools.partial(by_reference, probe) if case.mode is None else _by_torch(case, probe)


def floor_overhead(case: Case, backends: Sequence[str]) -> float:
    """How many times slower the race's floor is taken to be than the one that would serve.

    For a shaped step that is the user's function, which no other process has. A loop over its graph
    makes 1.6 to 9 times as many torch calls, on ``bench/loops.py``, and launches 1.1 to 3.9 times
    as many kernels. A CUDA graph competes on the calls, and a fused loop on the kernels.
    """
    return 1 if not stored.loads(case.graph).is_shaped else 6 if "cuda" in backends else 2


def _with_gradients(run: Callable[[Tensors], Tensors], probe: Probe) -> list[Tensor]:
    """The results, then in training the gradients of the wanted operands."""
    graph, walk, _, _, wanted, *_ = probe.loop
    if wanted is None:
        return list(run(probe.operands))
    inputs, params = wanted[: len(graph.inputs)], wanted[len(graph.inputs) :]
    marks = (*inputs, *[True] * len(graph.states), *params * len(walk.reverse))
    operands = [x.detach().requires_grad_(m) for x, m in zip(probe.operands, marks, strict=True)]
    results = run(operands)
    sources = list(itertools.compress(operands, marks))
    return [y.detach() for y in results] + _gradients(results, probe.grads, sources)


def _gradients(results: Tensors, grads: list[Tensor | None], sources: Tensors) -> list[Tensor]:
    pairs = [
        (y, g) for y, g in zip(results, grads, strict=True) if y.requires_grad and g is not None
    ]
    if not pairs:
        return [torch.zeros_like(x) for x in sources]
    outputs, seeds = zip(*pairs, strict=True)
    return list(torch.autograd.grad(outputs, sources, seeds, materialize_grads=True))


def _by_torch(case: Case, probe: Probe) -> Callable[[], object]:
    assert case.mode is not None
    (x, *flags), states, params = probe.loop.split(probe.operands)
    walk, is_training = probe.loop.walk, case.wanted is not None
    dtype = x.dtype if case.narrows_state else states[0].dtype
    if probe.loop.graph.is_layer:
        weights = _weights_of_layer(case, probe, dtype)
    else:
        weights = [p.to(dtype).requires_grad_() for p in params]
    resets = walk.time_major(flags[0])[..., 0] != 0 if flags else None
    x = x.to(dtype).requires_grad_(case.wanted is not None and case.wanted[0])
    states = [h.to(dtype).repeat(case.levels, 1, 1) for h in states]
    call, operands = Stock(case.mode, walk, resets), [x, *states, *weights]

    def forward() -> Tensors:
        with torch.set_grad_enabled(is_training):
            return floor.run(call, operands, None) or ()

    grads: list[Tensor | None] = [torch.ones_like(y) for y in forward()]
    sources = [operand for operand in operands if operand.requires_grad]
    return (lambda: _gradients(forward(), grads, sources)) if is_training else forward


def _weights_of_layer(case: Case, probe: Probe, dtype: torch.dtype) -> list[Tensor]:
    """For all levels, and in the one block that cuDNN need not copy."""
    assert case.mode is not None
    graph = probe.loop.graph
    output, hidden = graph.states[0], graph.states[-1]
    layer = torch.nn.RNNBase(
        case.mode,
        graph.inputs[0],
        hidden,
        case.levels,
        bias=len(graph.params) >= 4,
        bidirectional=len(case.reverse) == 2,
        proj_size=0 if output == hidden else output,
        device=probe.operands[0].device,
        dtype=dtype,
    )
    return list(layer.parameters())
