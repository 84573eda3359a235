"""Decides whether a step runs whole, or with its edges cut off and left to PyTorch.

An *edge* is the work before or after the loop. The whole step is preferred, since values that stay
in the loop never go through memory. It is cut only if that lets it fuse, gives it better kernels,
or keeps a huge output layer out of the loop.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from rnncells.capture import batching, reasons
from rnncells.capture.cutting import Cut, Cutter
from rnncells.capture.probe import Probed, Recipe
from rnncells.compat import dynamo
from rnncells.compat.forks import cached_property
from rnncells.compiler.ir.graph import Unfusable

# What a look at a step is for: its outputs' shapes, a recipe for all of it, or the best recipe.
SHAPES, WHOLE, BEST = "shapes", "whole", "best"

# How a loop runs, from worst to best. One row for the whole batch takes no masks.
_UNFUSED, _ONE_ROW, _SHAPED, _FLAT = range(4)

# Elements. Such a weight fits no core's cache, so one product for all steps is the fastest way.
HUGE = 1 << 22

# Gives the recipe of a step, or of its loop, which reads these of the prologue's results.
Tracing = Callable[[Probed, Sequence[int]], Recipe]


class Edges(NamedTuple):
    """The parts of a ``Cut`` that PyTorch runs, as functions of time-major sequences."""

    before: Callable[..., list[Tensor]]
    after: Callable[..., list[Tensor]]
    fixed: tuple[int, ...]
    shared: int
    keeps_inputs: bool
    keeps_outputs: bool


class _Option(NamedTuple):
    cut: Cut
    loop: Probed
    reads: tuple[int, ...]  # the loop's arguments among the prologue's results


def choose(probed: Probed, trace: Tracing, aim: str, is_eager: bool) -> tuple[Recipe, Edges | None]:
    """The recipe of what is to run in the loop, and the edges if any. Raises ``Unfusable``."""
    cuts, everything = _Cuts(probed, trace, is_eager), range(len(probed.division().frontier))
    if aim == WHOLE or _is_refused_outright(probed):
        return trace(probed, everything), None
    if any(map(_is_huge, probed.examples()[0])) and (found := cuts.without_huge_layer()):
        return found
    whole = _attempt(trace, probed, everything)
    if found := cuts.better_than(_grade(whole)):
        return found
    if isinstance(whole, Recipe):
        return whole, None
    raise cuts.refusal() or whole


class _Cuts:
    """The three ways to cut one step: after the loop, before it, and both."""

    def __init__(self, probed: Probed, trace: Tracing, is_eager: bool) -> None:
        self._probed, self._trace, self._is_eager = probed, trace, is_eager
        self._option = functools.cache(self._find_option)

    def without_huge_layer(self) -> tuple[Recipe, Edges] | None:
        option, fixed = self._option(False, True), self._probed.examples()[0]
        if not (option and any(_is_huge(fixed[i]) for i in {*option.cut.fixed} - {*option.reads})):
            return None
        return self.better_than(_grade(self._recipe(option))) or self._chosen(option, False)

    def better_than(self, grade: int) -> tuple[Recipe, Edges] | None:
        """The least of the cuts that leave the best loop, if that is above this grade."""
        greatest = None if grade == _FLAT else self._option(True, True)
        best = _grade(self._recipe(greatest)) if greatest else grade
        for wanted in range(_FLAT if grade == _UNFUSED else best, grade, -1):
            for option in self._options():
                if _grade(self._recipe(option)) != wanted:
                    continue
                # A flat graph is not worth matrices that go through memory, nor a Python loop.
                if wanted == _FLAT and not self._is_light(option) and self._fuses_shaped(grade):
                    continue
                if found := self._chosen(option, self._is_eager and grade < _SHAPED):
                    return found
        return None

    def refusal(self) -> Unfusable | None:
        """That of the greatest cut, which names an operation on the recurrent path."""
        found = [self._recipe(option) for option in self._options()]
        return found[-1] if found and isinstance(found[-1], Unfusable) else None

    def _fuses_shaped(self, grade: int) -> bool:
        return _SHAPED in (grade, *[_grade(self._recipe(option)) for option in self._options()])

    def _options(self) -> Iterator[_Option]:
        sides = ((False, True), (True, False), (True, True))
        return filter(None, (self._option(*side) for side in sides))

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter(self._probed.division())

    def _find_option(self, moves_early: bool, moves_late: bool) -> _Option | None:
        cut = self._cutter.cut(moves_early, moves_late)
        is_idle = cut and batching.is_idle(cut.before) and batching.is_idle(cut.after)
        if cut is None or (is_idle and cut.keeps_inputs):
            return None
        loop, arguments = Probed(cut.loop), cut.loop.graph.find_nodes(op="placeholder")
        return _Option(cut, loop, tuple(map(arguments.index, loop.division().frontier)))

    def _recipe(self, option: _Option) -> Recipe | Unfusable:
        return _attempt(self._trace, option.loop, option.reads)

    def _is_light(self, option: _Option) -> bool:
        """False if a matrix for each row and step would go through memory, which is now spared."""
        own = max(map(_row_size, _passed(self._probed)))
        return all(
            _row_size(x) <= max([own, *map(dynamo.hint, x.shape[1:])]) for x in _passed(option.loop)
        )

    def _chosen(self, option: _Option, may_loop: bool) -> tuple[Recipe, Edges] | None:
        cut, recipe = option.cut, self._recipe(option)
        if not isinstance(recipe, Recipe):
            return None
        before, after = (
            batching.over_time(edge, len(cut.fixed), self._is_eager, may_loop)
            for edge in (cut.before, cut.after)
        )
        if before is None or after is None:
            return None
        for x in (*cut.before.graph.nodes, *cut.after.graph.nodes):
            x.meta = {}  # or the fake tensors would live as long as a compiled model does
        params = tuple(option.reads[i] for i in recipe.params)
        return recipe._replace(params=params), Edges(before, after, *cut[3:])


def _attempt(trace: Tracing, probed: Probed, reads: Sequence[int]) -> Recipe | Unfusable:
    try:
        return trace(probed, reads)
    except Unfusable as reason:
        return Unfusable(str(reason))  # without the frames that it holds


def _grade(recipe: Recipe | Unfusable) -> int:
    if isinstance(recipe, Unfusable):
        return _UNFUSED
    return _ONE_ROW if recipe.is_one_row else _FLAT if recipe.is_flat else _SHAPED


def _is_refused_outright(probed: Probed) -> bool:
    """For a reason that no cut removes, such as a mode that the step enters."""
    division = probed.division()
    return bool(division.end.args[3]) or any(map(reasons.for_node, division.module.graph.nodes))


def _is_huge(value: Any) -> bool:
    is_matrix = isinstance(value, Tensor) and value.dim() == 2
    return is_matrix and math.prod(map(dynamo.hint, value.shape)) >= HUGE


def _passed(probed: Probed) -> list[Tensor]:
    """Examples of a step's inputs and outputs."""
    return [*probed.examples()[1], *map(dynamo.example, probed.division().end.args[1])]


def _row_size(x: Tensor) -> int:
    return math.prod(map(dynamo.hint, x.shape[1:]))
