"""Step graphs built by hand, in shapes that no built-in cell has."""

import functools

from rnncells.compiler.ir.graph import Block, Graph, apply, cat, columns, const, node, row_sum
from rnncells.compiler.tracing.trace import trace
from rnncells.nn.config import Config

tanh, sigmoid = functools.partial(apply, "tanh"), functools.partial(apply, "sigmoid")


class Step:
    """Builds a graph by hand."""

    def __init__(self, inputs, states):
        self.inputs, self.states, self.shapes = inputs, states, []
        ops = ["load"] * len(inputs) + ["state"] * len(states)
        pairs = enumerate(zip(ops, inputs + states, strict=True))
        self.leaves = [node(op, width, blocks=[Block(i)]) for i, (op, width) in pairs]

    def vector(self, width):
        self.shapes.append((width,))
        return node("vector", width, blocks=[Block(len(self.shapes) - 1)])

    def linear(self, x, width, transposed=False):
        self.shapes.append((x.width, width) if transposed else (width, x.width))
        return node("dot", width, [x], [Block(len(self.shapes) - 1, transposed=transposed)])

    def norm(self, x):
        x = x - row_sum(x) / x.width
        return x / apply("sqrt", row_sum(x * x) / x.width + 1e-2) * self.vector(x.width)

    def graph(self, outputs, updates):
        return Graph(self.inputs, self.states, tuple(self.shapes), outputs, updates)


def layer_norm(n):
    """Sums before and in the loop, and one product over ``cat([x, h])``."""
    step = Step((5,), (n,))
    x, h = step.leaves
    gates = step.norm(step.linear(cat([step.norm(x), h]), 2 * n))
    z = sigmoid(columns(gates, 0, n))
    h = z * h + (1 - z) * tanh(columns(gates, n, 2 * n))
    return step.graph((h,), (h,))


def chained(n):
    """A product between two elementwise stages, and a normalized head after the loop."""
    step = Step((5,), (n,))
    x, h = step.leaves
    r = sigmoid(step.linear(step.linear(x, 4), n) + step.linear(h, n) + step.vector(n))
    h = tanh(step.linear(r * h, n, transposed=True) + step.linear(x, n))
    return step.graph((step.norm(step.linear(h, 6)), step.linear(h, 3), x), (h,))


def narrow(n):
    """Width-1 inputs, states, parameters, factors, products and outputs."""
    step = Step((1, n), (n, 1))
    a, x, h, s = step.leaves
    gate = sigmoid(step.linear(h, 1) + step.vector(1) * a + s)
    h = tanh(gate * h + x + step.linear(s, n))
    return step.graph((gate, h), (h, s * 0.5 + gate))


def elementwise(n):
    step = Step((n, 1), (n, 1))
    x, a, h, s = step.leaves
    h = tanh(x + step.vector(n) * h * s)
    return step.graph((h,), (h, sigmoid(s + a)))


def no_parameter(n):
    """Its backward pass needs nothing saved."""
    step = Step((n,), (n,))
    x, h = step.leaves
    return step.graph((h + x,), (h + x,))


def no_input_read(n):
    """States that swap, stand still or become a constant."""
    step = Step((2,), (n, n, n, 3))
    _, a, b, c, _ = step.leaves
    return step.graph((step.linear(a, n), step.vector(2)), (b, a, c, const(2, 3)))


def summed_state(n):
    """The gradient of the vector is a sum of the backward state itself."""
    step = Step((n,), (n,))
    x, h = step.leaves
    return step.graph((h * x,), (x + step.vector(n),))


def no_state(n):
    step = Step((5,), ())
    hidden = tanh(step.linear(step.leaves[0], n) + step.vector(n))
    return step.graph((step.linear(step.norm(hidden), 3),), ())


def stock(mode, hidden, projection=0):
    config = Config(mode, hidden, hidden, 1, True, False, projection)
    states = tuple((width,) for width in config.state_widths())
    return trace(config.equations(), ((hidden,),), states, config.weight_shapes(0)).graph


def delta_rule(heads, keys, values):
    """A shaped step with a matrix for each head. The heads share their query and their decay."""
    inputs = (keys,), (heads, keys), (heads, values)
    graph = trace((_delta_rule,), inputs, ((heads, keys, values),), ((keys, values),)).graph
    assert graph.is_shaped
    return graph


def _delta_rule(params, inputs, states):
    (q, k, v), matrix = inputs, params[0] * states[0]
    k = k.softmax(2)[..., None]
    matrix = matrix + k * (v - (matrix * k).sum(2))[:, :, None]
    return [(matrix * q[:, None, :, None]).sum(2).tanh()], [matrix]
