"""The wrappers that draw no masks: residual, state history and device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rnncells.backends.precision import is_autocast
from rnncells.backends.walk import Walk
from rnncells.capture import capture, output_like
from rnncells.capture.step import Step
from rnncells.cells.base import Cell, as_cell, first_step, zero_padding
from rnncells.cells.compose import assembler, call, chain, split_off, wrap
from rnncells.cells.composite import Wrapper
from rnncells.cells.equations import Results, Tensors
from rnncells.cells.fused_base import FusedBase, is_fused_layer
from rnncells.compat.trees import tree_leaves, tree_map, tree_map_only
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.trace import Equations
from rnncells.runtime.states import has_gaps


class ResidualCell(Wrapper):
    """Gives ``output + x``, or ``residual_fn(x, output)``. The state is the base's.

    ``base_cell`` may also be an ``rnncells.RNN``, ``GRU`` or ``LSTM``, with the layer's own state.
    The arguments of ``unroll``, not the layer's ``batch_first``, give the layout.
    """

    def __init__(
        self, base_cell: Any, residual_fn: Callable[[Any, Any], Any] | None = None
    ) -> None:
        if residual_fn is not None and not callable(residual_fn):
            raise TypeError(f"residual_fn must be a callable or None, got {residual_fn!r}")
        super().__init__(base_cell)
        self.residual_fn = residual_fn

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        y, state = self._base()(x, state)
        if self.residual_fn is not None:
            return _joined(self.residual_fn, (x, y), state)
        return assembler(y)(_add(tree_leaves(x), tree_leaves(y))), state

    def _check_base(self, base_cell: Any) -> Any:
        return base_cell if is_fused_layer(base_cell) else as_cell("base_cell", base_cell)

    def _base(self) -> Any:
        return self.base_cell if isinstance(self.base_cell, Cell) else FusedBase(self.base_cell)

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        y = self._base()._output_like(x, state)
        if self.residual_fn is None:
            return y
        return output_like(functools.partial(_joined, self.residual_fn), (x, y), ())

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        y = None if self.residual_fn is None else self.base_cell._output_like(x, state)
        step = self.base_cell._step(x, state, walk, inputs)
        count = len(tree_leaves(x))
        dtypes = None if step.dtypes is None else step.dtypes._replace(states=())
        join = Step((_sum, count), (), (), step.assemble, None, dtypes)
        links = [(wrap(step, _with_inputs, count), len(tree_leaves(state)))]
        return chain([*links, (join if y is None else self._join(x, y, walk), 0)])

    def _join(self, x: Any, y: Any, walk: Walk) -> Step:
        """``residual_fn`` as a step with no state."""
        return capture(functools.partial(_joined, self.residual_fn), (x, y), (), walk)

    def _by_parts(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        outputs, state = self._base()._unroll(inputs, state, walk, resets, fresh)
        if self.residual_fn is not None:
            x, y = first_step((inputs, outputs), walk)
            return self._join(x, y, walk).run((inputs, outputs), (), walk, None, None)[0], state
        xs, ys = [zero_padding(x, walk) for x in tree_leaves(inputs)], tree_leaves(outputs)
        return assembler(outputs)(_add(xs, ys, 2)), state


def _add(xs: Tensors, ys: Tensors, leading: int = 1) -> list[Tensor]:
    given, made = ([tuple(x.shape[leading:]) for x in side] for side in (xs, ys))
    if given != made:
        raise ValueError(
            f"a residual needs an output shaped like its input, got {made} for {given} in each "
            "row; change the base's size, or pass a residual_fn"
        )
    sums = [
        y + (x if x.device == y.device else x.to(y.device)) for x, y in zip(xs, ys, strict=True)
    ]
    return [s.to(y.dtype) if is_autocast(y) else s for s, y in zip(sums, ys, strict=True)]


def _with_inputs(
    base: Equations, count: int, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    ys, new = call(base, params, inputs, states)
    return [*inputs[:count], *ys], new


def _sum(count: int, params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    return _add(inputs[:count], inputs[count:]), states


def _joined(residual_fn: Any, pair: tuple[Any, Any], state: Any) -> tuple[Any, Any]:
    """The output is copied: it is often the state too, and the function may work in place."""
    return residual_fn(pair[0], tree_map(Tensor.clone, pair[1])), state


class StateHistoryCell(Wrapper):
    """Gives ``(output, state)`` as its output, so an unroll yields the state after every step."""

    def __init__(self, base_cell: Cell) -> None:
        super().__init__(base_cell)
        self._require_step("StateHistoryCell")

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        y, state = self.base_cell(x, state)
        return (y, state), state

    def _is_one_loop(self) -> bool:
        return True

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        y = self.base_cell._output_like(x, state)
        if has_gaps(state):
            raise Unfusable("a part of its initial state is known only in its first step")
        return y, tree_map(torch.zeros_like, state)

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        step = self.base_cell._step(x, state, walk, inputs)
        assemble = functools.partial(_assemble_pair, step.assemble, state)
        dtypes = step.dtypes
        if dtypes is not None:
            dtypes = dtypes._replace(outputs=dtypes.outputs + dtypes.states)
        return wrap(step, _with_states)._replace(assemble=assemble, dtypes=dtypes)


def _with_states(base: Equations, params: Tensors, inputs: Tensors, states: Tensors) -> Results:
    ys, new = call(base, params, inputs, states)
    return [*ys, *new], new


def _assemble_pair(assemble: Any, state: Any, leaves: Tensors) -> tuple[Any, Any]:
    ys, hs = split_off(leaves, len(tree_leaves(state)))
    return assemble(ys), assembler(state)(hs)


class DeviceCell(Wrapper):
    """Moves ``base_cell`` to ``device`` and runs it there; the output and the state stay there."""

    def __init__(self, base_cell: Cell, device: Any) -> None:
        try:
            device = torch.device(device)
        except RuntimeError as error:
            raise ValueError(f"device must name a device, got {device!r}: {error}") from None
        super().__init__(base_cell)
        self.device = device
        base_cell.to(device)

    def forward(self, x: Any, state: Any) -> tuple[Any, Any]:
        return self.base_cell(*self._moved((x, state)))

    def extra_repr(self) -> str:
        return f"device={self.device}"

    def _moved(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(self.device), tree)

    def _is_one_loop(self) -> bool:
        return False

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        return self.base_cell._filled(self._moved(x), self._moved(state), is_real, rows)

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return self.base_cell._output_like(*self._moved((x, state)))

    def _compose(self, x: Any, state: Any, walk: Walk, inputs: Any) -> Step:
        moved = self._moved(x)
        if all(a.device == b.device for a, b in zip(*map(tree_leaves, (x, moved)), strict=True)):
            return self.base_cell._step(x, state, walk, inputs)
        step = self.base_cell._step(moved, state, walk)
        refusal = "each step's input is moved to another device"
        return wrap(step, _on_device, self.device)._replace(refusal=refusal)

    def _by_parts(
        self, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        inputs, state, resets, fresh = self._moved((inputs, state, resets, fresh))
        if walk.lengths is not None and not walk.lengths.is_cpu:
            walk = walk._replace(lengths=walk.lengths.to(self.device))
        return self.base_cell._unroll(inputs, state, walk, resets, fresh)


def _on_device(
    base: Equations, device: torch.device, params: Tensors, inputs: Tensors, states: Tensors
) -> Results:
    return call(base, params, [x.to(device) for x in inputs], states)
