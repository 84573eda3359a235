"""Stacks of cells, and two cells that run in opposite directions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.cells.base import Cell, Unroll, as_cell
from rnncells.cells.composite import Composite
from rnncells.cells.equations import Results, Tensors
from rnncells.cells.runners import ByHand, ByParts, entries
from rnncells.compat.layers import children
from rnncells.compat.trees import arranged_like, replaced, tree_flatten, tree_leaves, tree_unflatten
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import Equations, call
from rnncells.runtime import entrance

_PER_CELL, _PER_SIDE = "one entry per cell", "the left cell's and the right cell's"


class SequentialRNNCell(Composite):
    """A stack: each cell's output is the next one's input. The state has one entry per cell."""

    def __init__(self, *cells: Cell) -> None:
        super().__init__()
        for cell in cells:
            self.append(cell)

    def append(self, cell: Cell) -> SequentialRNNCell:
        """Puts a cell on top of the stack, and returns the stack."""
        self.add_module(str(len(self)), as_cell(f"cell {len(self)}", cell))
        return self

    def __len__(self) -> int:
        return len(children(self))

    def __iter__(self) -> Iterator[Cell]:
        return iter(self._parts())

    def __getitem__(self, index: int | slice) -> Any:
        found = self._parts()[index]
        return SequentialRNNCell(*found) if isinstance(found, list) else found

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        cells, new = self._parts(), []
        for cell, (runner, own) in zip(cells, run.split(state, len(cells), _PER_CELL), strict=True):
            x, own = runner.cell(cell, x, own)
            new.append(own)
        return x if cells else run.without_padding(x), tuple(new)

    def _parts(self) -> list[Cell]:
        return list(children(self).values())

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        states = entries(state, len(self), _PER_CELL)
        batch = None if x is None else tree_leaves(x)[0].shape[0]
        for i, cell in enumerate(self._parts()):
            x = cell._input_like(batch) if x is None and batch is not None else x
            states[i] = cell._filled(x, states[i], is_real and i == 0, rows)
            if x is not None and i + 1 < len(states):
                try:
                    x = cell._output_like(x, states[i])
                except Unfusable:
                    x = None
        return tuple(states)

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        for cell, own in zip(self._parts(), entries(state, len(self), _PER_CELL), strict=True):
            x = cell._output_like(x, own)
        return x

    def _is_one_loop(self) -> bool:
        return len(self) == 1 and self._parts()[0]._is_one_loop()

    def _hidden(self, state: Any) -> list[bool]:
        pairs = zip(self._parts(), state, strict=True)
        return [mark for cell, own in pairs for mark in cell._hidden(own)]

    def _batch_axes(self, state: Any) -> list[int]:
        pairs = zip(self._parts(), state, strict=True)
        return [axis for cell, own in pairs for axis in cell._batch_axes(own)]


class BidirectionalCell(Composite):
    """Runs ``l_cell`` forward in time and ``r_cell`` backward, and joins their outputs.

    They are joined on the feature or channel axis, and the state is ``(left, right)``. The cell
    can be unrolled, by itself or in a stack or a residual, but has no single step.
    """

    def __init__(self, l_cell: Cell, r_cell: Cell) -> None:
        super().__init__()
        self.l_cell, self.r_cell = as_cell("l_cell", l_cell), as_cell("r_cell", r_cell)

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        raise TypeError(f"{self._why_no_step()}; call unroll, or use rnncells.Recurrent")

    def _parts(self) -> list[Cell]:
        return [self.l_cell, self.r_cell]

    def _why_no_step(self) -> str | None:
        return "a BidirectionalCell needs the whole sequence"

    def _is_one_loop(self) -> bool:
        return False

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        sides = zip(self._parts(), entries(state, 2, _PER_SIDE), strict=True)
        return tuple([cell._filled(x, own, is_real, rows) for cell, own in sides])

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        sides = zip(self._parts(), entries(state, 2, _PER_SIDE), strict=True)
        return _join([cell._output_like(x, own) for cell, own in sides], 1)

    def _by_parts(self, run: ByParts, inputs: Any, state: Any) -> tuple[Any, Any]:
        walk, resets = run.walk, run.resets
        states, restarts = (entries(tree, 2, _PER_SIDE) for tree in (state, run.fresh))
        sides = list(zip(self._parts(), states, restarts, (walk, walk.turned()), strict=True))
        if all(cell._is_one_loop() for cell in self._parts()):
            plans = [cell._planned(inputs, h, way, resets, new) for cell, h, new, way in sides]
            if _are_alike(*plans):
                return _run_together(inputs, resets, *plans)
            results = [plan.run(inputs, resets) for plan in plans]
        else:
            results = [cell._unroll(inputs, h, way, resets, new) for cell, h, new, way in sides]
        return _join([y for y, _ in results], 2), tuple(final for _, final in results)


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


def _are_alike(left: Unroll, right: Unroll) -> bool:
    """Whether one loop with two directions can run both."""
    found = []
    for _, step, state, fresh, _ in (left, right):
        if step is None or step.refusal is not None or step.outer is not None or fresh is not None:
            return False
        if step.coding is not None or entrance.is_captured_and_shaped(step.equations):
            return False  # only the step's own `run` converts its tensors, or calls its function
        tensors = [*step.params, *step.extras, *tree_leaves(state)]
        sizes = [(x.shape, x.dtype) for x in tensors if isinstance(x, Tensor)]
        found.append((step.equations, step.dtypes, sizes))
    return found[0] == found[1]


def _run_together(
    inputs: Any, resets: Tensor | None, left: Unroll, right: Unroll
) -> tuple[Any, Any]:
    (_, step, l_state, _, walk), (_, other, r_state, _, turned) = left, right
    assert step is not None and other is not None
    equations, params = step.equations, [*step.params, *other.params]
    extras = [*step.sequences((), walk), *other.sequences((), turned)]
    if extras:
        equations = (_with_own_extras, equations, len(step.extras))
        sides = torch.arange(2, dtype=extras[0].dtype, device=extras[0].device)
        params = [*step.params, sides[:1], *other.params, sides[1:]]
    both = entrance.Call(
        equations,
        params,
        [*tree_leaves(inputs), *extras],
        [torch.stack(h) for h in zip(tree_leaves(l_state), tree_leaves(r_state), strict=True)],
        replaced(walk, reverse=walk.reverse + turned.reverse),
        resets,
        dtypes=step.dtypes,
    )
    outputs, finals = entrance.run(both)
    states = (
        arranged_like(like, [h[d] for h in finals]) for d, like in enumerate((l_state, r_state))
    )
    return step.assemble(outputs), tuple(states)


def _with_own_extras(
    equations: Equations, count: int, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    """Both directions get both sides' masks; a last parameter, 0 or 1, picks theirs.

    Joining the masks instead would copy them, and spell out those that are fixed over time.
    """
    xs, both = inputs[: -2 * count], inputs[-2 * count :]
    is_right = params[-1] > 0
    own = [torch.where(is_right, b, a) for a, b in zip(both[:count], both[count:], strict=True)]
    return call(equations, params[:-1], [*xs, *own], states)
