"""The backward step, derived from the forward one, and the choice of what to save for it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rnncells.compat.forks import delaying_forks
from rnncells.compiler.ir.graph import Node, add_all, ancestors, apply, descendants, node, row_sum
from rnncells.compiler.ir.operations import OPERATIONS, has, where
from rnncells.compiler.planning.simplify import totals


def _total(terms: Sequence[Node]) -> Node:
    """The sum. Negated terms are subtracted, which saves their negations."""
    plus = [x for x in terms if x.op != "neg"]
    minus = [x.args[0] for x in terms if x.op == "neg"]
    if not minus:
        return add_all(plus)
    return add_all(plus) - add_all(minus) if plus else -add_all(minus)


class Gradient(NamedTuple):
    """A gradient, which is present only where one of its ``signals`` is not zero, if it has any.

    Autograd skips a branch that no gradient reaches. A program runs that branch on zeros, and 0
    times NaN is NaN. So where the gradient is absent, ``value`` may be anything until cleaned.
    """

    value: Node
    signals: tuple[Node, ...] = ()
    is_clean: bool = True  # ``value`` is zero where the gradient is absent

    def cleaned(self) -> Node:
        return self.value if self.is_clean else self.select(self.value)

    def select(self, x: Node) -> Node:
        """``x`` where the gradient is present, and zero elsewhere."""
        if not self.signals:
            return x
        sizes = [apply("abs", s) if len(self.signals) > 1 else s for s in self.signals]
        return where(add_all(sizes), x, 0)

    def by_row(self) -> Gradient:
        """Present in a whole row if in any of its columns, for operations that mix columns."""
        signals = (x if x.width == 1 else row_sum(apply("abs", x)) for x in self.signals)
        return self._replace(signals=tuple(signals))


def _joined(terms: Sequence[Gradient]) -> Gradient:
    groups: dict[tuple[Node, ...], list[Gradient]] = defaultdict(list)
    for term in terms:
        groups[term.signals].append(term)
    sums = [
        Gradient(_total([g.value for g in group]), signals, all(g.is_clean for g in group))
        for signals, group in groups.items()
    ]
    if len(sums) == 1:
        return sums[0]
    signals = () if () in groups else tuple(dict.fromkeys(itertools.chain(*groups)))
    return Gradient(_total([g.cleaned() for g in sums]), signals)


def backpropagate(seeds: Sequence[tuple[Node, Gradient]]) -> dict[Node, Gradient]:
    """The gradient of each value that has one, given pairs of a result and its gradient."""
    terms: dict[Node, list[Gradient]] = defaultdict(list)
    for result, seed in seeds:
        terms[result].append(seed)
    gradients, nodes = {}, ancestors(result for result, _ in seeds)
    changing = descendants(nodes, lambda x: has(x, "array"))
    for x in reversed(nodes):
        if terms[x]:
            g = _joined(terms[x])
            if x.nests or (x.op == "custom" and any(arg.width != x.width for arg in x.args)):
                g = Gradient(g.cleaned(), g.by_row().signals)
            gradients[x] = g = g.by_row() if has(x, "fans_out") else g
            is_clean = not g.signals or (g.is_clean and has(x, "keeps_zeros"))
            derivative = OPERATIONS[x.op].derivative
            values = derivative(g.value, x, *x.args) if derivative else [None] * len(x.args)
            for i, (arg, value) in enumerate(zip(x.args, values, strict=True)):
                is_weight = x.op == "contract" and arg not in changing
                if is_weight and derivative:
                    # Cleaning a weight's gradient would take making it for each step.
                    sides = [arg if j == i else g.select(side) for j, side in enumerate(x.args)]
                    value = derivative(g.value, x, *sides)[i]
                if value is not None:
                    terms[arg].append(Gradient(value, g.signals, is_clean or is_weight))
    return gradients


def parameter_effects(gradients: dict[Node, Gradient], targets: dict[int, int]) -> list[Node]:
    """The totals and outers that sum each parameter's gradient into its array in ``targets``."""
    effects = []
    for x, g in reversed(gradients.items()):
        if has(x, "param") and x.blocks[0].array in targets:
            block = x.blocks[0]._replace(array=targets[x.blocks[0].array], transposed=False)
            if has(x, "shaped"):
                effects += totals(g.cleaned(), block, x.op == "fixed")
            elif x.op == "vector":
                effects.append(node("total", x.width, [g.cleaned()], [block]))
            else:
                sides = [g.cleaned(), g.select(x.args[0])]
                left, right = sides[::-1] if x.blocks[0].transposed else sides
                effects.append(node("outer", right.width, [left, right], [block]))
    return effects


@delaying_forks()
def choose_saved(
    backward: Sequence[Node],
    seeds: Collection[Node],
    is_costly: Callable[[Node], bool] = lambda x: has(x, "not_recomputed"),
) -> list[Node]:
    """The narrowest set of forward values from which the backward effects can be computed.

    This is a minimum cut between what cannot be recomputed (states, products, row sums) and what
    the gradients read. Inputs and parameters need no saving. Of equal cuts it takes the
    latest, which leaves the least to recompute.
    """
    import networkx  # only training needs it, and it takes 0.1 s to import

    nodes = ancestors(backward)
    # A user's own backward pass may ignore the gradient that it is given.
    late = descendants(nodes, lambda x: x in seeds or (has(x, "effect") and x.op != "replay"))
    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    number = {x: i for i, x in enumerate(nodes)}
    for x, i in number.items():
        if x not in late:
            flow.add_edge((i, "in"), (i, "out"), capacity=x.width)
            if is_costly(x):
                flow.add_edge("source", (i, "in"))
                continue
        reader = "sink" if x in late else (i, "in")
        flow.add_edges_from(((number[arg], "out"), reader) for arg in x.args if arg not in late)
    _, (near, far) = networkx.minimum_cut(flow, "source", "sink")
    return [x for x, i in number.items() if (i, "in") in near and (i, "out") in far]
