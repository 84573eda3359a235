"""The checks that both GPU back ends must pass, on whichever is in use."""

import itertools
import math
from unittest import mock

import torch

import rnncells
from helpers.graphs import Step, sigmoid, tanh
from helpers.support import assert_close, tf32
from rnncells.backends import interpreter
from rnncells.backends.gpu import regimes
from rnncells.backends.walk import Walk
from rnncells.compiler.ir.graph import apply, node
from rnncells.compiler.ir.operations import ELEMENTWISE
from rnncells.compiler.planning import plan
from rnncells.runtime import fused, routing
from rnncells.runtime.setting import setting

DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


def only(name):
    """Leaves one regime in the table, for loops of any size."""
    (regime,) = [regime for regime in regimes.REGIMES if regime.name == name]
    unlimited = regime._replace(limits=regimes.REGIMES[-1].limits)
    return mock.patch.object(regimes, "REGIMES", (unlimited,))


def clear_caches(*modules):
    for module in modules:
        for value in vars(module).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()


def forget_programs():
    """A program keeps its kernels, so a test that changes how they are made needs new ones."""
    clear_caches(plan, fused)


def forced(graph, walk):
    """The loop on the back end in use."""
    return fused.Loop(graph, walk, setting.name, setting.name)


def loop_results(graph, walk, device, dtype, run):
    """Results with and without gradients, and the gradients. Padding is NaN on the way in."""
    generator, count = torch.Generator().manual_seed(0), len(walk.reverse)
    valid = walk.valid(torch.device("cpu"))

    def random(*shape, is_sequence=False):
        x = torch.randn(shape, generator=generator)
        if is_sequence and walk.lengths is not None:
            x[~walk.time_major(valid)] = torch.nan
        return x.to(device, dtype)

    tokens = (walk.batch, walk.steps) if walk.batch_first else (walk.steps, walk.batch)
    tokens = tokens if walk.batch_sizes is None else (int(valid.sum()),)
    operands = [random(*tokens, width, is_sequence=True) for width in graph.inputs]
    operands += [random(count, walk.batch, width) for width in graph.states]
    operands += [random(*shape) / max(shape) ** 0.5 for shape in graph.params * count]
    loop = forced(graph, walk)
    inferred = run(loop, operands)
    results = run(loop, [x.requires_grad_() for x in operands])
    outputs = len(graph.outputs)
    seeds = [random(*y.shape, is_sequence=i < outputs) for i, y in enumerate(results)]
    pairs = [(y, g) for y, g in zip(results, seeds, strict=True) if y.requires_grad]
    ys, seeds = zip(*pairs, strict=True)
    return inferred, results, torch.autograd.grad(ys, operands, seeds, materialize_grads=True)


def check_graph(graph, walk, device, dtype=torch.float32):
    expected = loop_results(graph, walk, "cpu", torch.float64, fused.plainly)
    assert_close(loop_results(graph, walk, device, dtype, fused.run), expected, dtype)


def check_in(name, graph, walk, device):
    """TF32 is held to float16's tolerance, since both have ten bits of mantissa."""
    expected = loop_results(graph, walk, "cpu", torch.float64, fused.plainly)
    with tf32(name == "tf32"):
        found = loop_results(graph, walk, device, DTYPES[name], fused.run)
    assert_close(found, expected, torch.float16 if name == "tf32" else DTYPES[name])


def assert_state_is_float32(device):
    step = Step((1,), (1,))
    x, h = step.leaves
    graph = step.graph((), (h + x * step.vector(1),))
    values = [((8, 1, 1), 0.5), ((1, 1, 1), 2048.0), ((1,), 1.0)]  # float16 has no 2048.5
    operands = [torch.full(s, v, dtype=torch.float16, device=device) for s, v in values]
    (final,) = fused.run(forced(graph, Walk(8, 1)), operands)
    assert final.item() == 2052


def assert_tf32_rounds_both_operands(device):
    """If either operand were truncated or not rounded at all, the state would stay under 1."""
    step = Step((1,), (20,))
    graph = step.graph((), (step.linear(step.leaves[1], 20),))
    nearly_one = 1 - 2**-13
    operands = [torch.ones(2, 3, 1), torch.ones(1, 3, 20), torch.eye(20)]
    with tf32(True):
        (final,) = fused.run(
            forced(graph, Walk(2, 3)), [x.to(device) * nearly_one for x in operands]
        )
    assert final.unique().tolist() == [1]


def assert_denormals_are_kept(device):
    step = Step((1,), (1, 1))
    _, p, z = step.leaves
    graph = step.graph((), (apply("log", p + 1e-38), apply("log", sigmoid(z))))
    operands = [torch.full((1, 1, 1), value, device=device) for value in (0.0, 0.0, -88.0)]
    found = torch.cat(fused.run(forced(graph, Walk(1, 1)), operands)).flatten().cpu()
    torch.testing.assert_close(found, torch.tensor([math.log(1e-38), -88]))


def two_tracks(n):
    """Products read and give ``u`` and ``h``, and none touches ``r``, ``s`` or the decay."""
    step = Step((5, 4, n), (n, n))
    x, u, r, h, s = step.leaves
    s = tanh(step.vector(n) * s) + r
    h = tanh(step.linear(x, n) + step.linear(u, n) + step.linear(h, n) + step.vector(n))
    return step.graph((s, step.linear(h, 3)), (h, s))


def _train_directly(run, graph, walk, device, low, high):
    """Both programs' results. Only the first input and the weights have the dtype ``low``."""
    generator, count = torch.Generator().manual_seed(0), len(walk.reverse)
    tokens = (walk.batch, walk.steps) if walk.batch_first else (walk.steps, walk.batch)
    tokens = tokens if walk.batch_sizes is None else (int(walk.batch_sizes.sum()),)

    def random(shape, is_low=False, scale=1.0):
        x = torch.randn(shape, generator=generator) * scale
        return x.bfloat16().to(device, low) if is_low else x.to(device, high)

    def make(array, is_low=False):
        rows = tokens[::-1] if array.kind == "saved" and walk.batch_first else tokens
        is_state = array.kind in ("initial", "final")
        shape = (count, walk.batch, array.width) if is_state else (*rows, count * array.width)
        x = random(shape, is_low)
        return x if array.kind in ("input", "initial") else x.fill_(torch.nan)

    own = [[random(s, len(s) == 2, max(s) ** -0.5) for s in graph.params] for _ in range(count)]
    sums = [[torch.zeros_like(p, dtype=high) for p in params] for params in own]
    forward, backward = plan.training(graph, (True,) * (len(graph.inputs) + len(graph.params)))
    arrays = [make(array, i == 0) for i, array in enumerate(forward.arrays)]
    run(forward, walk, arrays, [p for params in own for p in params])
    given = len(graph.inputs) + len(graph.states)
    rest = [make(array) for array in backward.arrays[given + 1 :]]
    params = [p for d in range(count) for p in own[d] + sums[d]]
    run(backward, walk.turned(), [*arrays[:given], arrays[-1], *rest], params)
    return arrays[given:-1], rest[-given:], sums


def check_float32_beside(dtype, walk, device):
    """What no product touches is as exact as in a float32 call."""
    graph, run = two_tracks(19), routing.backend_module(setting.name).run
    found = _train_directly(run, graph, walk, device, dtype, torch.float32)
    expected = _train_directly(interpreter.run, graph, walk, "cpu", torch.float64, torch.float64)
    assert_close(found, expected, dtype)

    def untouched(results, gradients, sums):
        return results[0], results[3], gradients[2], gradients[4], [own[0] for own in sums]

    assert_close(untouched(*found), untouched(*expected), torch.float32)


def hard_operands(op, dtype):
    arity = ELEMENTWISE[op].arity
    values = torch.tensor([0, 1, 2, 0.5, 1e-20, 1e30, torch.inf, torch.nan])
    if op.endswith("_grad"):
        values = values[:4]
    elif arity == 1:
        values = torch.cat([values, torch.logspace(-9, 0, 40), torch.linspace(0.2, 4, 40)])
    values = torch.cat([values, -values]).to(dtype)
    return [x.reshape(1, -1, 16) for x in torch.meshgrid(*[values] * arity, indexing="ij")]


def assert_means(op, args, actual):
    expected = ELEMENTWISE[op].meaning(*[x.double() for x in args]).to(actual.dtype)
    info = torch.finfo(actual.dtype)
    torch.testing.assert_close(
        actual.cpu(), expected, rtol=8 * info.eps, atol=2 * info.tiny, equal_nan=True
    )


def assert_operations_in_a_loop(device, dtype):
    """Each operand is a state and each result a new state, which keeps them in the loop."""
    operands = {op: hard_operands(op, dtype) for op in ELEMENTWISE}
    given = [x for args in operands.values() for x in args]
    step, batch = Step((1,), (16,) * len(given)), max(x.shape[1] for x in given)
    states, updates, places = iter(step.leaves[1:]), [], {}
    for op, args in operands.items():
        own, places[op] = list(itertools.islice(states, len(args))), len(updates)
        updates += [node(op, 16, own), *own[1:]]
    padded = [torch.nn.functional.pad(x, (0, 0, 0, batch - x.shape[1])) for x in given]
    loop = forced(step.graph((), tuple(updates)), Walk(1, batch))
    finals = fused.run(loop, [x.to(device) for x in (padded[0][..., :1], *padded)])
    for op, args in operands.items():
        assert_means(op, args, finals[places[op]][:, : args[0].shape[1]])


def assert_a_graph_replays(device, place):
    layer, x = rnncells.GRU(4, 21, device=device), torch.randn(5, 3, 4, device=device)
    lengths, graph = torch.tensor([5, 0, 2], device=place), torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x, lengths=lengths)
        with torch.cuda.graph(graph):
            found = layer(x, lengths=lengths)
        x.normal_()
        graph.replay()
        torch.testing.assert_close(found, layer(x, lengths=lengths), rtol=0, atol=0)


def template_of(source):
    """The name of the loop template that a Triton kernel's source calls."""
    return source.text.splitlines()[-1].split("(")[0].strip()
