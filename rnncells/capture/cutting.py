"""Cuts the work that is off the recurrent path out of Dynamo's graph of a step.

What does not depend on the state can run before the loop, and what the next state does not need can
run after it. Only tensors with a row for each batch row can pass between the three parts. Any other
value, such as a size or a tuple of chunks, is computed again by each part that needs it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnncells.capture import reasons
from rnncells.capture.division import Division, is_repeatable
from rnncells.capture.spreading import with_rows
from rnncells.compat import dispatch, dynamo
from rnncells.compat.trees import tree_leaves

Nodes = Sequence[fx.Node]


class Cut(NamedTuple):
    """A step in three parts, each of which is written for one step."""

    before: fx.GraphModule  # (*fixed, *inputs) -> (*the loop's inputs, *shared)
    loop: fx.GraphModule  # marked like Dynamo's; its arguments start with the prologue's results
    after: fx.GraphModule  # (*fixed, *shared, *the loop's outputs) -> outputs
    fixed: tuple[int, ...]  # the prologue's results that ``before`` and ``after`` take
    shared: int  # how many values go past the loop
    keeps_inputs: bool  # whether the loop's inputs are the step's own
    keeps_outputs: bool


class Cutter:
    """Finds what may leave the loop. Whatever is random, or changes another's tensor, may not."""

    def __init__(self, division: Division) -> None:
        sizes = [x.shape[0] for x in dynamo.example(division.begin)]  # B may have several symbols
        self._batches = {str(n) for n in sizes if dynamo.hint(n) == dynamo.hint(sizes[0])}
        stateful = _reached(_leaves_of(division.begin)[1], lambda x: x.users)
        division = with_rows(division, stateful, self._has_rows)
        self._module, self._begin, self._end, self._step, self._frontier = division
        self._inputs, self._states = _leaves_of(self._begin)
        self._leaves = [*self._inputs, *self._states]
        self._switches = [x for x in self._step if x.target is dispatch.set_grad_enabled]
        self._work = {x: None for x in self._step if x not in (*self._leaves, *self._switches)}
        self._partners, self._changing = self._find_changes()
        self._is_movable = functools.cache(self._check_movable)
        late = self._following(self._states)
        self._recurrent = late & self._leading_to(self._end.args[2])
        staying = [x for x in self._work if x not in self._recurrent and not self._is_movable(x)]
        self._roots = [*self._end.args[2], *staying]
        self._early = self._work.keys() - late - self._following(staying)

    def cut(self, moves_early: bool, moves_late: bool) -> Cut | None:
        """None if a value that has to pass between the parts can neither pass nor be repeated."""
        early = self._early if moves_early else set()
        known = {*self._inputs, *filter(self._has_rows, early)}
        checks = [x for x in self._work if dynamo.example(x) is None and not x.users]
        outputs = self._end.args[1]
        ends = [*outputs, *(x for x in checks if x not in early)]
        loop, given = self._part([*self._roots, *([] if moves_late else ends)], known.__contains__)
        given = self._as_inputs(given) if moves_early else self._inputs
        after, shared, results = self._after(ends, known, loop) if moves_late else ([], [], outputs)
        starts = [*given, *shared, *(x for x in checks if x in early)]
        before, _ = self._part(starts, self._inputs.__contains__)
        if not all(map(self._is_movable, after)):
            return None
        if ((after or outputs) and not (shared or results)) or (
            loop and not (results or self._states)
        ):
            return None  # a part would have nothing to walk along, or nothing to give
        reads = {y for x in (*before, *after) for y in x.all_input_nodes}.union(outputs)
        fixed = [x for x in self._frontier if x in reads]
        return Cut(
            self._edge([*fixed, *self._inputs], before, [*given, *shared]),
            self._loop(given, loop, results),
            self._edge([*fixed, *shared, *results], after, outputs),
            tuple(map(self._frontier.index, fixed)),
            len(shared),
            given == self._inputs,
            not moves_late,
        )

    def _after(
        self, ends: Nodes, known: Collection[fx.Node], loop: Nodes
    ) -> tuple[Nodes, Nodes, Nodes]:
        """The nodes after the loop, and what they read from before it and from inside it."""
        ready = {*known, *self._states, *filter(self._may_leave, loop)}
        ends = [x for x in ends if x not in loop or dynamo.example(x) is not None]
        after, read = self._part(ends, ready.__contains__)
        return after, [x for x in read if x in known], [x for x in read if x not in known]

    def _find_changes(self) -> tuple[dict[fx.Node, Nodes], set[fx.Node]]:
        """The graph does not show that a change in place reaches later readers of the memory.

        So the nodes that make, change or read it, up to its last change, are partners, which go
        into one part together. The set has those that change memory which the step does not own.
        """
        writers: dict[int, list[fx.Node]] = {}
        changed = set()
        for x in (*self._leaves, *self._work):
            is_assignment = x.target is operator.setitem
            for tensor in _tensors(x.args[0] if is_assignment else x):
                writers.setdefault(dispatch.memory_of(tensor), []).append(x)
                if is_assignment or dispatch.version_of(tensor):
                    changed.add(dispatch.memory_of(tensor))
        given = (*self._frontier, *self._leaves)
        foreign = {dispatch.memory_of(y) for x in given for y in _tensors(x)}
        partners: dict[fx.Node, Any] = {}
        for own in (writers[memory] for memory in changed - foreign):
            group = [*own, *(y for x in own for y in x.users if y < own[-1])]
            for x in group:
                partners[x] = [*partners.get(x, ()), *group]
        return partners, {x for memory in changed & foreign for x in writers[memory]}

    def _check_movable(self, x: fx.Node) -> bool:
        is_special = x.op == "get_attr" or dispatch.is_higher_order(x.target)
        if is_special or x in self._changing or reasons.name_of(x) == "_assert_async":
            return False
        return is_repeatable(self._module, x)

    def _has_rows(self, x: fx.Node) -> bool:
        """Whether the value's first axis is the batch, and its other sizes are fixed over time."""
        value = dynamo.example(x)
        if not isinstance(value, Tensor) or not value.dim():
            return False
        others = {str(n) for n in value.shape[1:] if isinstance(n, torch.SymInt)}
        is_free = torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(value.shape)
        return str(value.shape[0]) in self._batches and not (is_free or others & self._batches)

    def _may_leave(self, x: fx.Node) -> bool:
        """As an output of the loop. A truth value is better found again: it has slower kernels."""
        return self._has_rows(x) and not (
            dynamo.example(x).dtype == torch.bool
            and x not in self._partners
            and self._is_movable(x)
        )

    def _needs(self, x: fx.Node) -> Nodes:
        return [*x.all_input_nodes, *self._partners.get(x, ())]

    def _following(self, nodes: Nodes) -> set[fx.Node]:
        return _reached(nodes, lambda x: [*x.users, *self._partners.get(x, ())])

    def _leading_to(self, nodes: Nodes) -> set[fx.Node]:
        return _reached(nodes, self._needs)

    def _part(self, roots: Nodes, is_given: Callable[[fx.Node], bool]) -> tuple[Nodes, Nodes]:
        """The nodes that lead to ``roots`` from given values, and those values, each in order."""
        found = _reached(
            roots, lambda x: self._needs(x) if x in self._work and not is_given(x) else ()
        )
        given = [x for x in (*self._leaves, *self._work) if x in found and is_given(x)]
        return [x for x in self._work if x in found and not is_given(x)], given

    def _as_inputs(self, given: Nodes) -> Nodes:
        """A loop walks along at least one sequence, and takes its dtype from the first."""
        found = sorted(given, key=lambda x: not dynamo.example(x).is_floating_point())
        if found and dynamo.example(found[0]).is_floating_point():
            return found
        floats = [x for x in self._inputs if dynamo.example(x).is_floating_point()]
        return [*floats[:1], *found] or self._inputs[:1]

    def _edge(self, args: Nodes, nodes: Nodes, results: Nodes) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {x: _argument(graph, dynamo.example(x)) for x in args}
        self._copy(nodes, graph, copies)
        graph.output([copies[x] for x in results])
        return fx.GraphModule(self._module, graph)

    def _loop(self, inputs: Nodes, nodes: Nodes, outputs: Nodes) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {x: _argument(graph, dynamo.example(x)) for x in self._frontier}
        marked = tuple(
            [_argument(graph, dynamo.example(x)) for x in part] for part in (inputs, self._states)
        )
        begin = graph.create_node("call_function", self._begin.target, marked)
        dynamo.set_example(begin, [dynamo.example(x) for x in (*inputs, *self._states)])
        for i, x in enumerate([*inputs, *self._states]):
            copies[x] = graph.call_function(operator.getitem, (begin, i))
            dynamo.set_example(copies[x], dynamo.example(x))
        self._copy(nodes, graph, copies)
        ends: Any = (inputs[0], list(outputs), *self._end.args[2:])
        graph.output(graph.call_function(self._end.target, fx.map_arg(ends, copies.__getitem__)))
        return fx.GraphModule(self._module, graph)

    def _copy(self, nodes: Collection[fx.Node], graph: fx.Graph, copies: dict[Any, Any]) -> None:
        for x in sorted([*nodes, *self._switches] if nodes else ()):
            copies[x] = graph.node_copy(x, copies.__getitem__)


def _leaves_of(begin: Any) -> tuple[list[fx.Node], list[fx.Node]]:
    """The step's inputs and states; before ``with_rows``, only those that it reads."""
    leaves, count = sorted(begin.users, key=lambda x: x.args[1]), len(tree_leaves(begin.args[0]))
    return [x for x in leaves if x.args[1] < count], [x for x in leaves if x.args[1] >= count]


def _reached(start: Nodes, neighbors: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    found, waiting = set(start), list(start)
    while waiting:
        new = set(neighbors(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _tensors(x: Any) -> list[Tensor]:
    return [y for y in tree_leaves(dynamo.example(x)) if isinstance(y, Tensor)]


def _argument(graph: fx.Graph, example: Any) -> fx.Node:
    x = graph.placeholder(f"given{len(graph.nodes)}")
    dynamo.set_example(x, example)
    return x
