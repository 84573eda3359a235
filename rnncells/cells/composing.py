"""Builds one step from a tree of cells, so that the tree runs as a single loop.

The step is a list of links: a part's equations, or a wrapper's arithmetic. Each link adds two
groups of tensors, its outputs and its new states, which later links read. All of that is written as
nested tuples of functions and constants, so it can be the key of a cache and a constant to Dynamo.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells import capture
from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture import noise
from rnncells.capture.step import Step, plain_step
from rnncells.cells.runners import Function, OverWalk, moved
from rnncells.compat.trees import Leaf, arranged_like, map_leaves, tree_leaves, tree_structure
from rnncells.compiler.tracing.trace import Equations, Results, Tensors, call
from rnncells.runtime.dtypes import Dtypes

Places = tuple[tuple[int, int | None], ...]  # each a group, and a position in it or None for all
Link = tuple[Equations, tuple[Places, ...]]  # and where each of their operands is

_PARAMS, _INPUTS, _EXTRAS, _STATES, _FIRST_LINK = range(5)  # the groups that are there at the start
_CODED = (
    "inside a wrapper that draws masks, a step does not fuse if it mixes rows or has integer or "
    "complex tensors"
)


class _Member:
    """A cell among the links, with tensors like its input and state."""

    def __init__(self, cell: Any, x: Any, state: Any) -> None:
        self.cell, self.x, self.state = cell, x, state
        self.step: Any = None  # it is made once the whole tree is connected
        self._output: Any = None

    def output_like(self) -> Any:
        """It is found only when needed, since that takes a look at a user's cell, and may fail."""
        if self._output is None:
            self._output = self.cell._output_like(self.x, self.state)
        return self._output


class _Value(Leaf):
    """Stands for one tensor, which is ``like`` the given one, or for all of a ``part``'s output."""

    def __init__(self, group: int, position: int | None, like: Any, part: Any = None) -> None:
        self.place, self.like, self.part = (group, position), like, part


class _Planned(NamedTuple):
    what: Any  # a _Member, or a wrapper's function with its options
    operands: tuple[Places, ...]


def compose(cell: Any, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
    """``Cell._step`` for a cell that is made of others."""
    composer = Composer(walk)
    y, new = cell._connect(composer, _values(_INPUTS, x), _values(_STATES, state))
    return composer.finish(cell, x, state, inputs, y, new)


class Composer(OverWalk):
    """Takes note of what a wrapper asks for. Its tensors are ``_Value`` objects."""

    def __init__(self, walk: Walk) -> None:
        super().__init__(walk)
        self._planned: list[_Planned] = []
        self._masks: list[Tensor] = []
        self._refusals: list[str] = []

    def cell(self, cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
        if hasattr(cell, "_connect") and cell._is_as_written():
            return cell._connect(self, x, state)
        part = _Member(cell, self.like(x), self.like(state))
        group = self._add(part, x, state)
        return _Value(group, None, None, part), _values(group + 1, part.state)

    def cell_on(self, device: torch.device, cell: Any, x: Any, state: Any) -> tuple[Any, Any]:
        here = self.like(x)
        there = moved(here, device)
        if [a.device for a in tree_leaves(here)] != [a.device for a in tree_leaves(there)]:
            self._refusals.append("each step's input is moved to another device")
            x = _values(self._add((_to_device, device), x), there)
        return self.cell(cell, x, state)

    def apply(self, function: Function, *trees: Any) -> Any:
        group, first = self._add(function, *trees), trees[0]
        if isinstance(first, _Value) and first.part is not None:
            return _Value(group, None, None, first.part)
        return _values(group, self.like(first))

    def like(self, tree: Any) -> Any:
        return map_leaves(lambda x: x.like if x.part is None else x.part.output_like(), tree)

    def _as_input(self, masks: Tensor) -> Any:
        self._masks.append(super()._as_input(masks))
        return _Value(_EXTRAS, len(self._masks) - 1, None)

    def _add(self, what: Any, *trees: Any) -> int:
        """Gives the group of the new link's outputs; its new states are the next."""
        self._planned.append(_Planned(what, tuple([_places(tree) for tree in trees])))
        return _FIRST_LINK + 2 * (len(self._planned) - 1)

    def finish(self, cell: Any, x: Any, state: Any, inputs: Any, y: Any, new: Any) -> Step:
        """The step from ``x`` and ``state`` to the values ``y`` and ``new``.

        The parts' steps are made last, since making one may warn or draw random numbers.
        """
        own_input, steps = _span(_INPUTS, 0, len(tree_leaves(x))), []
        for part, _ in self._planned:
            if isinstance(part, _Member):
                part.step = part.cell._step(part.x, part.state, self.walk)
                steps.append(part.step)
        if len(self._planned) == len(steps) == 1 and self._planned[0].operands[0] == own_input:
            # The tree is just its one part. A plain step needs the state in the part's containers.
            is_same = not steps[0].refusal or tree_structure(part.state) == tree_structure(state)
            if is_same and isinstance(y, _Value):
                return steps[0]
        if not self._masks and any([step.coding is not None for step in steps]):  # noqa: C419
            return capture.capture(cell, x, state, self.walk)  # which codes all of the tree alike
        steps = self._as_parts(own_input, inputs, new)
        refusals = self._refusals + [step.refusal for step in steps if step.refusal]
        refusal = refusals[0] if refusals else None
        links, params, extras = self._links(refusal is not None)
        results = _places(y), _places(new)
        equations = (_composed, len(own_input), links, results)
        dtypes = None if refusal else self._dtypes(x, state, steps, results)
        return Step(equations, params, extras, functools.partial(_assemble, y), refusal, dtypes)

    def _as_parts(self, own_input: Places, inputs: Any, new: Any) -> list[Step]:
        """Makes each part's step one that takes the tree's tensors, and lies wholly in its loop."""
        read = [group for link in self._planned for places in link.operands for group, _ in places]
        read += [group for group, _ in _places(new)]
        for i, (part, operands) in enumerate(self._planned):
            if not isinstance(part, _Member):
                continue
            if part.step.outer is not None and part.step.coding is None:
                sequence = inputs if operands[0] == own_input else None
                part.step = part.step.outer.as_part(
                    part.step, sequence, _FIRST_LINK + 2 * i in read
                )
            if part.step.coding is not None:
                reason = capture.warn(part.step.function, _CODED)
                part.step = plain_step(part.step.function, part.x, part.state, reason)
        return [part.step for part, _ in self._planned if isinstance(part, _Member)]

    def _links(self, is_plain: bool) -> tuple[tuple[Link, ...], Tensors, noise.Extras]:
        """The links, and all their parameters and extras."""
        links: list[Link] = []
        params: list[Tensor] = []
        extras: list[Any] = list(self._masks)
        for what, operands in self._planned:
            if not isinstance(what, _Member):
                links.append(((_stateless, what), operands))
                continue
            step, (xs, hs) = what.step, operands
            draws = tuple([x.draw for x in step.extras if isinstance(x, noise.Pending)])
            equations = (
                (noise.on_time, step.equations, draws) if draws and is_plain else step.equations
            )
            xs += _span(_EXTRAS, len(extras), len(step.extras))
            links.append((equations, (_span(_PARAMS, len(params), len(step.params)), xs, hs)))
            params, extras = [*params, *step.params], [*extras, *step.extras]
        return tuple(links), params, extras

    def _dtypes(self, x: Any, state: Any, steps: list[Step], results: Any) -> Dtypes | None:
        """Under autocast, found by running the wrappers' arithmetic on empty tensors."""
        xs = tree_leaves(x)
        known = [step.dtypes for step in steps if step.dtypes is not None]
        if len(known) < len(steps) or not any([is_autocast(leaf) for leaf in xs]):  # noqa: C419
            return None
        links = [
            ((_empties, what.step.dtypes, xs[0].device), ())
            if isinstance(what, _Member)
            else ((_stateless, what), operands)
            for what, operands in self._planned
        ]
        inputs, states = (
            [t.new_empty(0) for t in ts] for ts in (xs + self._masks, tree_leaves(state))
        )
        ys, hs = _composed(len(xs), links, results, (), inputs, states)
        narrow = [dtypes.products for dtypes in known if dtypes.products != torch.float32]
        products = narrow[0] if narrow else torch.float32
        return Dtypes(products, tuple([y.dtype for y in ys]), tuple([h.dtype for h in hs]))


def _values(group: int, like: Any) -> Any:
    return arranged_like(like, [_Value(group, i, x) for i, x in enumerate(tree_leaves(like))])


def _places(tree: Any) -> Places:
    return tuple([value.place for value in tree_leaves(tree)])


def _span(group: int, first: int, count: int) -> Places:
    return tuple([(group, first + i) for i in range(count)])


def _assemble(output: Any, leaves: Tensors) -> Any:
    """At most one of the output's values is a part's whole output, which takes the spare leaves."""
    values, parts = tree_leaves(output), []
    size = len(leaves) - len(values) + 1
    for value in values:
        parts.append(leaves[0] if value.part is None else value.part.step.assemble(leaves[:size]))
        leaves = leaves[1 if value.part is None else size :]
    return arranged_like(output, parts)


def _composed(
    count: int,
    links: Sequence[Link],
    results: tuple[Places, Places],
    params: Tensors,
    inputs: Tensors,
    states: Tensors,
) -> Results:
    """The equations of a composed step. The first ``count`` inputs are the cell's own."""
    groups = [params, inputs[:count], inputs[count:], states]

    def read(places: Places) -> list[Tensor]:
        return [
            x for group, i in places for x in (groups[group] if i is None else [groups[group][i]])
        ]

    for equations, operands in links:
        groups.extend(call(equations, *[read(places) for places in operands]))
    return read(results[0]), read(results[1])


def _stateless(function: Function, *operands: Tensors) -> Results:
    return function[0](*function[1:], *operands), ()


def _to_device(device: torch.device, xs: Tensors) -> Tensors:
    return [x.to(device) for x in xs]


def _empties(dtypes: Dtypes, device: torch.device) -> Results:
    ys, hs = ([torch.empty(0, dtype=d, device=device) for d in part] for part in dtypes[1:])
    return ys, hs
