"""Random steps, written in PyTorch as a user would write them, against their plain loop."""

import functools
import math
import re

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import rnncells
from helpers.expressions import ELEMENTWISE, expressions
from helpers.literature import divided
from helpers.properties import HOST_TARGETS, Call, cases, compare, plain_loop, values
from helpers.support import CPU_TARGETS, EMULATED_TARGETS, GPU_TARGETS, run_step
from rnncells.backends.walk import Walk
from rnncells.runtime.setting import Refused

pytestmark = pytest.mark.filterwarnings("ignore:var.* degrees")  # the oracle's steps with no row

# Of rows x and y and a vector v. Those that fix or change a shape, or have a pole, are left out.
LEFT_OUT = r"\[|12|glu|unsqueeze|\.tan\(|atan2|hypot"
FORMULAS = [text for text in expressions(ELEMENTWISE) if not re.search(LEFT_OUT, text)]
GATES = ["x + y", "x * y", "x - y", "x * v + y", "x.sigmoid() * y", "torch.lerp(x, y, v.sigmoid())"]
# Of a row x of width n, which has g groups of k columns, and vectors v and u.
ALONG_A_ROW = """
x - x.mean(1, keepdim=True); x * x.sum(-1)[:, None] / n; x / (x.norm(dim=1, keepdim=True) + 1)
x * (x.var(1, correction=0, keepdim=True) + 0.1).rsqrt(); F.normalize(x + v, eps=0.1)
F.layer_norm(x, (n,), v, u, 0.1); F.layer_norm(x, (n,), eps=0.1); F.rms_norm(x, (n,), v, 0.5)
F.layer_norm(x.reshape(-1, g, k), (k,), eps=0.1).flatten(1); x.roll(k, 1); x[:, :1].expand(-1, n)
F.layer_norm(x.unflatten(1, (g, k)), (g, k), v.reshape(g, k), eps=0.1).flatten(1)
(x.reshape(-1, g, k) * x.reshape(-1, g, k).mean(2, keepdim=True)).reshape(-1, n)
(x.reshape(-1, g, k) + x.reshape(-1, g, k).sum(1, keepdim=True) / g).flatten(1)
(x.reshape(-1, g, k) * v[:g, None] + u[:k]).flatten(1); x.reshape(-1, g, k).flip(1).flatten(1)
torch.cat(x.chunk(g, 1)[::-1], -1); torch.stack(x.split(k, 1)).transpose(0, 1).flatten(1)
x[:, :k].repeat(1, g); x + F.pad(x[:, k:], (0, k), value=0.5); (x.t() * v[:, None]).t()
x.unsqueeze(1).mul(v).squeeze(1); torch.stack([x, x * v], 1).mean(1); x * v[0] + u.mean()
(x[:, :g, None] * x[:, None, :k]).flatten(1); assigned(x, k, x[:, -k:] * 2); x * (x @ v)[:, None]
"""
# These need a shaped graph. ``m`` is x as a matrix for each row.
WITH_AXES = """
x.softmax(1); x.log_softmax(1) / n; m.softmax(1).flatten(1); x - x.logsumexp(1, keepdim=True) / n
(m - m.amax(2, True)).flatten(1); (m * m.amin(1, True)).flatten(1); x.cumsum(1) / n; x.flip(1)
m.transpose(1, 2).flatten(1); m.cumsum(1).flatten(1); m.roll(1, 2).flatten(1); m.tril().flatten(1)
(m @ m.transpose(1, 2) @ m).flatten(1) / n; (m.transpose(1, 2) @ m).sum(1).repeat(1, g) / n
torch.einsum('bij,bl->bjl', m, y[:, :g]).flatten(1) / g
(m @ v[:k])[..., None].mul(m).flatten(1) / k
(x[:, :, None] * y[:, None] + v).tanh().mean(1); x * F.cosine_similarity(x + v, y + u)[:, None]
x.masked_fill(v > 0, 0.5); x + y.gather(1, (x + v).argmax(1, True))
x * u[(y + v).argmin(1)][:, None]
x * F.one_hot((y + v).argmax(1), n); x.scatter_add(1, (x + v).argmax(1, True), y[:, :1])
F.conv1d(x[:, None], v[:1].expand(1, 1, 3) * u[0], padding=1)[:, 0]; F.pad(m, (1, -1)).flatten(1)
F.conv1d(F.pad(m, (0, k - 1)), v.reshape(g, 1, k), groups=g).flatten(1) / k
(torch.complex(x, y) * torch.complex(v, u)).imag; torch.complex(x, y).exp().real / 9
"""
WITH_AXES = re.sub(r"\bm\b", "x.reshape(-1, g, k)", WITH_AXES)
# With weights that PyTorch computes before the loop, and with chance; only Dynamo takes these.
CAPTURED = """
x * v.softmax(0); x + v.cumsum(0) / n; x @ torch.outer(v, u).tanh() / n; x + torch.zeros(len(x), n)
x.reshape(x.shape[0], g, k).flatten(1); x * torch.linspace(0, 1, n, dtype=x.dtype, device=x.device)
"""
# Torch draws in the order of memory, so x is made contiguous for these.
CHANCE = """
F.dropout(x, 0.3); x + 0.1 * torch.randn_like(x); x * torch.rand_like(x[:, :1])
F.dropout(x.reshape(-1, g, k), 0.5).flatten(1); F.dropout1d(x.reshape(-1, g, k), 0.3).flatten(1)
x * torch.empty_like(x).bernoulli_(0.7); x * torch.bernoulli(torch.full_like(x, 0.6))
x + torch.empty_like(x).uniform_(-1, 1)
""".replace("(x", "(x.contiguous()")


def assigned(x, count, part):
    x = x.clone()
    x[:, :count] = part
    return x


class Writer:
    """Writes ``step(p, xs, hs)``. Its values stay near 1, so that one tolerance fits them all."""

    def __init__(self, rng, *more):
        self.rng, self.unit = rng, rng.choice([1, 2, 3, 5, 17])
        self.along = expressions("\n".join([ALONG_A_ROW, *more * 3]))
        self.inputs, self.states = self.widths(1, 2), self.widths(0, 3)
        self.values = [(f"xs[{i}].tanh()", n) for i, n in enumerate(self.inputs)]
        self.values += [(f"hs[{i}].flatten(1).clamp(-2, 2)", n) for i, n in enumerate(self.states)]
        self.shapes, self.lines = [], []
        self.state_shapes = [rng.choice([(n,), (n,), self.groups(n)]) for n in self.states]
        for width in self.widths(1, 5):
            self.values.append((self.named(f"torch.tanh({self.formula(width)})"), width))
        outputs = [self.value(n) for n in self.widths(0 if self.states else 1, 2)]
        updates = [
            f"{self.value(n)}.reshape(-1, *{shape})"
            for n, shape in zip(self.states, self.state_shapes, strict=True)
        ]
        self.lines.append(f"return [{', '.join(outputs)}], [{', '.join(updates)}]")
        self.text = "\n    ".join(["def step(p, xs, hs):", *self.lines])

    def widths(self, least, most):
        choices = [1, self.unit, self.unit, 2 * self.unit, 3 * self.unit]
        return [self.rng.choice(choices) for _ in range(self.rng.randint(least, most))]

    def groups(self, width):
        count = self.rng.choice([g for g in (1, 2, 3) if width % g == 0])
        return count, width // count

    def named(self, text):
        self.lines.append(f"t{len(self.lines)} = {text}")
        return f"t{len(self.lines) - 1}"

    def param(self, *shape):
        """A new parameter, or all or a part of one that is in use."""
        fits = [
            i
            for i, own in enumerate(self.shapes)
            if len(own) == len(shape) and all(map(int.__ge__, own, shape))
        ]
        if not fits or self.rng.random() < 0.6:
            self.shapes.append(shape)
            return f"p[{len(self.shapes) - 1}]"
        i = self.rng.choice(fits)
        starts = [self.rng.randint(0, a - b) for a, b in zip(self.shapes[i], shape, strict=True)]
        cuts = [f"{start}:{start + size}" for start, size in zip(starts, shape, strict=True)]
        return f"p[{i}][{', '.join(cuts)}]"

    def product(self, width):
        parts = self.rng.choices(self.values, k=self.rng.choice([1, 1, 2]))
        x, size = f"torch.cat([{', '.join(x for x, _ in parts)}], 1)", sum(n for _, n in parts)
        heads, gates = math.gcd(size, width, 6), self.rng.randint(2, 4)
        linear = lambda n: f"F.linear({x}, {self.param(n, size)}, {self.param(n)})"  # noqa: E731
        forms = [
            lambda: linear(width),
            lambda: f"{x} @ {self.param(size, width)}",
            lambda: f"({self.param(width, size)} @ {x}.t()).t()",
            lambda: f"torch.addmm({self.param(width)}, {x}, {self.param(width, size)}.t())",
            lambda: f"torch.einsum('bi,oi->bo', {x}, {self.param(width, size)})",
            lambda: f"torch.mul(*{linear(gates * width)}.chunk({gates}, 1)[-2:])",
            lambda: f"{linear(gates * width)}.view(-1, {gates}, {width}).unbind(1)[1]",
            lambda: (
                f"torch.einsum('bhi,hio->bho', {x}.reshape(-1, {heads}, {size // heads}), "
                f"{self.param(heads, size // heads, width // heads)}).flatten(1)"
            ),
        ]
        return f"torch.tanh({self.rng.choice(forms)()})"

    def value(self, width):
        (x, size), kind = self.rng.choice(self.values[-3:] + self.values), self.rng.random()
        if kind < 0.6 and size >= width:
            start = self.rng.randint(0, (size - width) // self.unit) * self.unit
            return x if size == width else f"{x}[:, {start}:{start + width}]"
        if kind < 0.7 and width > self.unit:
            return f"torch.cat([{self.value(self.unit)}, {self.value(width - self.unit)}], 1)"
        return self.named(self.product(width))

    def formula(self, width):
        text = self.rng.choice(self.rng.choice([GATES, FORMULAS, self.along]))
        sizes = dict(zip("ngk", (width, *self.groups(width)), strict=True))

        @functools.cache
        def operand(name):
            if name in sizes:
                return str(sizes[name])
            return self.named(self.value(width) if name in "xy" else self.param(width))

        return re.sub(r"\b[xyvungk]\b", lambda match: operand(match[0]), text)


class Written(rnncells.Cell):
    def __init__(self, writer):
        super().__init__()
        names = {"torch": torch, "F": F, "assigned": assigned}
        exec(writer.text, names)
        self.step, self.text, self.shapes = names["step"], writer.text, writer.state_shapes
        self.p = torch.nn.ParameterList(torch.randn(s) / max(s) ** 0.5 for s in writer.shapes)
        self.start = torch.nn.ParameterList(torch.randn(s) for s in writer.state_shapes)

    def initial_state(self, xs):
        return [h.expand(len(xs[0]), *h.shape) for h in self.start]

    def forward(self, xs, hs):
        return self.step(list(self.p), xs, hs)


def traced(call, cell, xs, hs):
    """The route of the built-in cells, which is ten times cheaper than a capture."""
    lengths = call.lengths and torch.tensor(call.lengths)
    walk = Walk(call.steps, call.batch, (call.reverse,), call.batch_first, lengths)
    resets = None if call.resets is None else call.resets.to(xs[0].device)
    fresh, states = cell.initial_state([xs[0][0]]), [h[None] for h in hs]
    ys, finals = run_step((cell.step,), list(cell.p), call.swap(xs), states, walk, resets, fresh)
    return call.swap(ys), [h[0] for h in finals]


def unrolled(call, cell, xs, hs):
    return call.unroll(cell.unroll, xs, hs)


def scanned(call, cell, xs, hs):
    return call.unroll(functools.partial(rnncells.scan, cell.forward), xs, hs)


def check_step(rng, target, writer, cell, call, route, dtype=torch.float64):
    def oracle(cell, xs, hs):
        fresh = hs if route is scanned else cell.initial_state([xs[0][0]])
        return plain_loop(cell.forward, xs, hs, call, fresh)

    hypothesis.note(f"{writer.text}\n{route.__name__} on {target}: {call}")
    xs = tuple(call.sequence(rng, width) for width in writer.inputs)
    hs = tree_map(lambda h: values(rng, *h.shape), cell.initial_state([xs[0][0]]))
    try:
        compare(rng, target, call, cell, (xs, hs), functools.partial(route, call), oracle, dtype)
    except Refused as refusal:
        hypothesis.assume("more than 64 pieces" not in str(refusal))
        # A size may equal the trace's batch. Only a capture tries again with another.
        hypothesis.assume(route is not traced or "picks among the rows" not in str(refusal))
        raise


@cases()
def test_random_steps(rng):
    writer = Writer(rng, WITH_AXES * (rng.random() < 0.3))
    dtype = rng.choice([torch.float32, torch.float64, torch.float64])
    target = rng.choice(HOST_TARGETS)
    check_step(rng, target, writer, Written(writer), Call.random(rng), traced, dtype)


@cases(0.7)
def test_random_shaped_steps_in_any_division(rng):
    writer, in_lanes = Writer(rng, WITH_AXES), rng.random() < 0.4
    parts, members = rng.choice([(1, 1), (1, 1), (2, 1), (1, 1 if in_lanes else 3)])
    with divided(in_lanes, parts, members, rng.choice([1, 2, 5, 19]), rng.choice([1, 2, 4])):
        check_step(rng, rng.choice(CPU_TARGETS), writer, Written(writer), Call.random(rng), traced)


@cases(0.035)
def test_random_steps_captured(rng):
    draws = rng.random() < 0.4
    writer, route = (
        Writer(rng, CAPTURED, WITH_AXES, CHANCE * draws),
        rng.choice([unrolled, scanned]),
    )
    cell = Written(writer)
    torch.compiler.reset()
    rnncells.capture.graphs._shared.cache_clear()
    for _ in range(2):  # the second call may reuse the first one's graph
        call = Call.random(rng)
        call = call._replace(lengths=None) if draws else call  # the oracle would draw fewer
        check_step(rng, rng.choice(HOST_TARGETS[1:]), writer, cell, call, route)


@pytest.mark.parametrize("backend", GPU_TARGETS + EMULATED_TARGETS)
@cases(0.005)
def test_random_steps_on_the_gpu_back_ends(backend, rng):
    writer, call = Writer(rng), Call.random(rng, (1, 3), (1, 3, 19))
    check_step(rng, backend, writer, Written(writer), call, traced)
