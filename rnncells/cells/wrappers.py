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
from rnncells.cells.base import Cell, as_cell, first_step
from rnncells.cells.composite import Wrapper
from rnncells.cells.equations import Tensors
from rnncells.cells.fused_base import FusedBase, is_fused_layer
from rnncells.cells.runners import ByHand, moved
from rnncells.compat.trees import tree_map
from rnncells.compiler.ir.graph import Unfusable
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

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        y, state = run.cell(self._base(), x, state)
        if self.residual_fn is None:
            return run.apply((_add, run.leading), y, run.without_padding(x)), state
        return run.cell(_Joining(self.residual_fn), (x, y), ())[0], state

    def _check_base(self, base_cell: Any) -> Any:
        return base_cell if is_fused_layer(base_cell) else as_cell("base_cell", base_cell)

    def _base(self) -> Any:
        return self.base_cell if isinstance(self.base_cell, Cell) else FusedBase(self.base_cell)

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        y = self._base()._output_like(x, state)
        return (
            y if self.residual_fn is None else _Joining(self.residual_fn)._output_like((x, y), ())
        )


class _Joining:
    """A ``residual_fn`` as a cell with no state, whose input is ``(x, output)``."""

    def __init__(self, residual_fn: Any) -> None:
        self.function = functools.partial(_joined, residual_fn)

    def __call__(self, pair: Any, state: Any) -> tuple[Any, Any]:
        return self.function(pair, state)

    def _output_like(self, pair: Any, state: Any) -> Any:
        return output_like(self.function, pair, state)

    def _step(self, pair: Any, state: Any, walk: Walk) -> Step:
        return capture(self.function, pair, state, walk)

    def _unroll(self, pairs: Any, state: Any, walk: Walk, *resets: Any) -> tuple[Any, Any]:
        return self._step(first_step(pairs, walk), state, walk).run(pairs, state, walk, None, None)


def _add(leading: int, ys: Tensors, xs: Tensors) -> list[Tensor]:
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


def _joined(residual_fn: Any, pair: tuple[Any, Any], state: Any) -> tuple[Any, Any]:
    """The output is copied: it is often the state too, and the function may work in place."""
    return residual_fn(pair[0], tree_map(Tensor.clone, pair[1])), state


class StateHistoryCell(Wrapper):
    """Gives ``(output, state)`` as its output, so an unroll yields the state after every step."""

    def __init__(self, base_cell: Cell) -> None:
        super().__init__(base_cell)
        self._require_step("StateHistoryCell")

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        y, state = run.cell(self.base_cell, x, state)
        return (y, state), state

    def _is_one_loop(self) -> bool:
        return True

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        y = self.base_cell._output_like(x, state)
        if has_gaps(state):
            raise Unfusable("a part of its initial state is known only in its first step")
        return y, tree_map(torch.zeros_like, state)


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

    def _connect(self, run: ByHand, x: Any, state: Any) -> tuple[Any, Any]:
        return run.cell_on(self.device, self.base_cell, x, state)

    def extra_repr(self) -> str:
        return f"device={self.device}"

    def _is_one_loop(self) -> bool:
        return False

    def _fill_parts(self, x: Any, state: Any, is_real: bool, rows: Tensor | None) -> Any:
        x, state = moved((x, state), self.device)
        return self.base_cell._filled(x, state, is_real, rows)

    def _output_of_parts(self, x: Any, state: Any) -> Any:
        return self.base_cell._output_like(*moved((x, state), self.device))
