"""Stacks of cells, and two cells that run in opposite directions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.scan import scan
from rnncells.backends.walk import Walk
from rnncells.cells import stepwise
from rnncells.cells.base import Cell, check_cell, first_step, zero_padding
from rnncells.cells.compose import assembler, call, chain, identity, split_off
from rnncells.cells.composite import Composite, entries
from rnncells.cells.equations import Results, Tensors
from rnncells.cells.reading import blind
from rnncells.cells.step import Step
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_map, tree_unflatten
from rnncells.compiler.trace import Equations

_PER_CELL, _PER_SIDE = "one entry per cell", "the left cell's and the right cell's"


class SequentialRNNCell(Composite):
    """A stack: each cell's output is the next one's input. The state has one entry per cell."""

    def __init__(self, *cells: Cell) -> None:
        super().__init__()
        for cell in cells:
            self.append(cell)

    def append(self, cell: Cell) -> SequentialRNNCell:
        """Puts a cell on top of the stack, and returns the stack."""
        self.add_module(str(len(self)), check_cell(f"cell {len(self)}", cell))
        return self

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Cell]:
        return iter(self._parts())

    def __getitem__(self, index: int | slice) -> Any:
        found = self._parts()[index]
        return SequentialRNNCell(*found) if isinstance(found, list) else found

    def initial_state(self, x: Any) -> tuple[Any, ...]:
        return tuple(
            blind(cell, below, "above another cell in a stack") if i else cell.initial_state(x)
            for i, (cell, below) in enumerate(self._with_inputs(x))
        )

    def forward(self, x: Any, state: Any) -> tuple[Any, tuple[Any, ...]]:
        new = []
        for cell, own in zip(self._parts(), entries(state, len(self), _PER_CELL), strict=True):
            x, own = cell(x, own)
            new.append(own)
        return x, tuple(new)

    def _parts(self) -> list[Cell]:
        return list(self._modules.values())  # type: ignore[arg-type]

    def _with_inputs(self, x: Any) -> list[tuple[Cell, Any]]:
        """Each cell with tensors like its input."""
        pairs: list[tuple[Cell, Any]] = []
        for cell in self._parts():
            if pairs:
                x = tree_map(torch.zeros_like, pairs[-1][0]._output_like(x))
            pairs.append((cell, x))
        return pairs

    def _output_of_parts(self, x: Any) -> Any:
        for cell, below in self._with_inputs(x)[-1:]:
            return cell._output_like(below)
        return x

    def _is_one_loop(self) -> bool:
        return len(self) == 1 and self._parts()[0]._is_one_loop()

    def _hidden(self, state: Any) -> list[bool]:
        pairs = zip(self._parts(), state, strict=True)
        return [mark for cell, own in pairs for mark in cell._hidden(own)]

    def _batch_axes(self, state: Any) -> list[int]:
        pairs = zip(self._parts(), state, strict=True)
        return [axis for cell, own in pairs for axis in cell._batch_axes(own)]

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        links: list[tuple[Step, int]] = []
        for (cell, below), own in zip(self._with_inputs(x), state, strict=True):
            step = cell._step(below, own, walk, None if links else inputs)
            links.append((step, len(tree_leaves(own))))
        return chain(links) if links else Step((identity,), (), (), assembler(x))

    def _by_parts(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        if not len(self):
            inputs = tree_map(lambda x: zero_padding(x, walk), inputs)
        states, restarts = (entries(tree, len(self), _PER_CELL) for tree in (state, fresh))
        finals = []
        for cell, own, restart in zip(self._parts(), states, restarts, strict=True):
            inputs, final = cell._unroll(inputs, own, walk, resets, restart)
            finals.append(final)
        return inputs, tuple(finals)


class BidirectionalCell(Composite):
    """Runs ``l_cell`` forward in time and ``r_cell`` backward, and joins their outputs.

    They are joined on the feature or channel axis, and the state is ``(left, right)``. The cell
    can be unrolled, by itself or in a stack or a residual, but has no single step.
    """

    def __init__(self, l_cell: Cell, r_cell: Cell) -> None:
        super().__init__()
        self.l_cell, self.r_cell = check_cell("l_cell", l_cell), check_cell("r_cell", r_cell)

    def initial_state(self, x: Any) -> tuple[Any, Any]:
        return self.l_cell.initial_state(x), self.r_cell.initial_state(x)

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        raise TypeError(f"{self._why_no_step()}; call unroll, or use rnncells.Recurrent")

    def _parts(self) -> list[Cell]:
        return [self.l_cell, self.r_cell]

    def _why_no_step(self) -> str | None:
        return "a BidirectionalCell needs the whole sequence"

    def _is_one_loop(self) -> bool:
        return False

    def _output_of_parts(self, x: Any) -> Any:
        return _join([cell._output_like(x) for cell in self._parts()], 1)

    def _by_parts(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        states, restarts = (entries(tree, 2, _PER_SIDE) for tree in (state, fresh))
        sides = list(zip(self._parts(), states, restarts, (walk, walk.turned()), strict=True))
        if all(cell._is_one_loop() for cell in self._parts()):
            loops = [_prepare(inputs, resets, *side) for side in sides]
            if _are_alike(*loops):
                return _run_together(inputs, resets, *loops)
            results = [stepwise.run(s, inputs, h, way, resets, new) for s, h, new, way in loops]
        else:
            results = [cell._unroll(inputs, h, way, resets, new) for cell, h, new, way in sides]
        return _join([y for y, _ in results], 2), tuple(final for _, final in results)


Side = tuple[Step, Any, Any, Walk]  # with its state, and the state that resets go to


def _prepare(inputs: Any, resets: Any, cell: Cell, state: Any, fresh: Any, walk: Walk) -> Side:
    x = first_step(inputs, walk)
    state, fresh = cell._start(x, state, resets, fresh)
    return cell._step(x, state, walk, inputs), state, fresh, walk


def _join(outputs: Sequence[Any], axis: int) -> Any:
    (left, spec), (right, other) = (tree_flatten(y) for y in outputs)
    pairs = list(zip(left, right, strict=False))
    if spec != other or any(
        a.dim() <= axis or a.dim() != b.dim() or a.shape[axis + 1 :] != b.shape[axis + 1 :]
        for a, b in pairs
    ):
        found = ([tuple(y.shape[axis:]) for y in side] for side in (left, right))
        raise ValueError(
            "the outputs of l_cell and r_cell must be alike but for their features, "
            "got shapes {} and {} for each row".format(*found)
        )
    return tree_unflatten([torch.cat(pair, axis) for pair in pairs], spec)


def _are_alike(left: Side, right: Side) -> bool:
    """Whether one loop with two directions can run both."""
    if any(step.refusal is not None or fresh is not None for step, _, fresh, _ in (left, right)):
        return False
    ours, theirs = (
        [
            (x.shape, x.dtype)
            for x in (*step.params, *step.extras, *tree_leaves(state))
            if isinstance(x, Tensor)
        ]
        for step, state, _, _ in (left, right)
    )
    return left[0].equations == right[0].equations and ours == theirs


def _run_together(inputs: Any, resets: Tensor | None, left: Side, right: Side) -> tuple[Any, Any]:
    (step, l_state, _, walk), (other, r_state, _, turned) = left, right
    equations, params = step.equations, [*step.params, *other.params]
    extras = [*step.sequences((), walk), *other.sequences((), turned)]
    if extras:
        equations = (_with_own_extras, equations, len(step.extras))
        sides = torch.arange(2, dtype=extras[0].dtype, device=extras[0].device)
        params = [*step.params, sides[:1], *other.params, sides[1:]]
    outputs, finals = scan(
        equations,
        params,
        [*tree_leaves(inputs), *extras],
        [torch.stack(h) for h in zip(tree_leaves(l_state), tree_leaves(r_state), strict=True)],
        walk._replace(reverse=walk.reverse + turned.reverse),
        resets,
    )
    states = (assembler(like)([h[d] for h in finals]) for d, like in enumerate((l_state, r_state)))
    return step.assemble(outputs), tuple(states)


def _with_own_extras(
    equations: Equations, count: int, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """Both directions get both sides' masks; a last parameter, 0 or 1, picks theirs.

    Joining the masks instead would copy them, and spell out those that are fixed over time.
    """
    xs, both = split_off(inputs, 2 * count)
    is_right = params[-1] > 0
    own = [torch.where(is_right, b, a) for a, b in zip(both[:count], both[count:], strict=True)]
    return call(equations, params[:-1], [*xs, *own], states)
