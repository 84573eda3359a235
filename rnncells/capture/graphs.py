"""Keeps Dynamo's graphs of users' steps, and decides when a new capture is worth its 0.2 s.

Steps of one kind share their graphs, so a second instance of a cell costs nothing. Whatever goes
wrong, such as a refusal or too many graphs, is held against that model alone and slows no other.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import weakref
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn.parameter import is_lazy

from rnncells.capture import reasons, validation
from rnncells.capture.probe import Probed, probe
from rnncells.compat import checkpoints
from rnncells.compat.forks import cached_property
from rnncells.compat.guarded import SWITCHED_OFF, CannotCapture, Guarded, Guards
from rnncells.compiler.ir.graph import CACHE_SIZE, Unfusable
from rnncells.runtime.places import is_users
from rnncells.runtime.reach import CONTAINERS, SCALARS, Named, Reach
from rnncells.runtime.setting import setting

# After so many refusals in a row, of steps that differ only in their numbers or of any steps, a
# model's step is captured again only once it has stopped changing.
_REFUSALS_ALIKE, _REFUSALS = 2, 8
_RETRIES = (16, 256)  # calls at which a refusal is tried again; an outline can miss a change
_MOST_ITEMS = 16  # of a container, that are read to tell one step from another


class NotReady(Unfusable):
    """The step may fuse from its next call on, so there is nothing to warn of."""


@dataclasses.dataclass
class Captured:
    """What the compiled ``probe`` returns in place of each tensor: the graph and its arguments."""

    probed: Probed
    prologue: Callable[..., Sequence[Any]]
    args: Sequence[Any]
    known: dict[Any, Any]  # for what is found out about this graph
    guards: Guards

    @cached_property
    def values(self) -> Sequence[Any]:
        """The prologue's results. It runs once, since a checkpoint counts what it saves."""
        return self.prologue(*self.args)

    def reader(self, function: Any, samples: Any) -> Callable[[Any], Sequence[Any] | None] | None:
        """The quickest way to ``values`` for a later step, which gives None if the guards fail.

        It is None itself if Dynamo offers no such way. The arguments are those of this call.
        """
        x, state = samples
        used = [bool(node.users) for node in self.probed.prologue.find_nodes(op="placeholder")]
        given = {"function": function, "x": x, "state": state}
        if (fetch := self.guards.fetcher(given, self.args, used)) is None:
            return None
        prologue = self.prologue

        def read(function: Any) -> Sequence[Any] | None:
            args = fetch({"function": function, "x": x, "state": state})
            return None if args is None else prologue(*args)

        return read


def _backend(module: fx.GraphModule, guards: Guards) -> Callable[..., Any]:
    probed = Probed(module)
    prologue = fx.GraphModule(module, probed.prologue).forward
    count = len(module.graph.output_node().args[0])  # type: ignore[arg-type]
    known: dict[Any, Any] = {}
    return lambda *args: [Captured(probed, prologue, args, known, guards)] * count


@functools.lru_cache(CACHE_SIZE)
def _shared(kind: Any, signature: Any) -> Guarded:
    return Guarded(probe, _backend)


def owner_of(function: Any) -> Any:
    """The module or the code behind a step, which lasts even if its closure is made anew."""
    while not isinstance(function, torch.nn.Module) and hasattr(function, "func"):  # a partial
        code = getattr(function.func, "__code__", None)
        is_adapter = code is not None and not is_users(code.co_filename)  # ours, around the step
        parts = [x for x in getattr(function, "args", ()) if is_adapter and callable(x)]
        function = parts[0] if parts else function.func
    if isinstance(function, torch.nn.Module):
        return function
    return getattr(function, "__code__", type(function))


class _Outline(NamedTuple):
    """What can be seen of a step without running it. Equal steps are probably refused alike."""

    structure: frozenset[Any]  # classes, code, flags and strings
    numbers: tuple[Any, ...]  # and shapes and lengths


@dataclasses.dataclass
class _Model:
    """What the steps of one model have cost."""

    graphs: dict[Any, Guarded] = dataclasses.field(default_factory=dict)  # by signature
    refusals: list[tuple[Any, str]] = dataclasses.field(default_factory=list)  # since it last fused
    recent: dict[_Outline, int] = dataclasses.field(default_factory=dict)  # with how often it came
    tried: dict[_Outline, str | None] = dataclasses.field(default_factory=dict)  # with the refusal


_models: weakref.WeakKeyDictionary[Any, dict[Any, _Model]] = weakref.WeakKeyDictionary()
_refused: dict[_Outline, str] = {}  # for all models, since some code makes one for each call


def _kind_of(function: Any) -> Any:
    owner = owner_of(function)
    return type(owner) if isinstance(owner, torch.nn.Module) else owner


def find(
    function: Any, signature: Any, samples: Any, check: Callable[[Any], Any] | None = None
) -> tuple[Captured, Any]:
    """The results of ``probe(function, *samples)``. Raises ``Unfusable``.

    ``check`` tells whether a new graph is of use, by raising that too.
    """
    kind = _kind_of(function)
    shared = _shared(kind, signature)
    if found := shared.cached(function, *samples):
        return found
    reached = Reach([function], _MOST_ITEMS).found
    model = _model_of(kind, reached)
    own = model.graphs.get(signature)
    if own and (found := own.cached(function, *samples)):
        return found
    outline = _outline(reached, signature, samples)
    if setting.name in ("auto", "reference"):  # a named back end always gets a true answer
        _spare_a_capture(model, outline, own, check is not None)
    if shared.is_full and (own is None or own.is_full):
        own = model.graphs[signature] = Guarded(probe, _backend)
    try:
        found = _compile(own if own and shared.is_full else shared, function, samples)
    except CannotCapture as failure:
        reason = reasons.for_failure(failure, reached)
        if failure.message == SWITCHED_OFF:  # which says nothing of the step
            raise Unfusable(reason) from None
        for table in (_refused, model.tried):
            _remember(table, outline, reason, CACHE_SIZE)
        model.refusals.append((outline.structure, reason))
        raise Unfusable(reason) from None
    _remember(model.tried, outline, None, CACHE_SIZE)
    if check is not None:
        try:
            check(found)
        except Unfusable as reason:
            model.refusals.append(((outline.structure, "traced"), str(reason)))
            raise
        model.refusals.clear()
    return found


def _compile(guarded: Guarded, function: Any, samples: Any) -> Any:
    try:
        return guarded.compile(function, *samples)
    except CannotCapture as failure:
        if not reasons.is_in_distributions(failure):
            raise
    with validation.asserting():
        return guarded.compile(function, *samples)


def find_despite_effects(
    function: Any, signature: Any, samples: Any
) -> tuple[Captured, Any] | None:
    """As ``find``, with the step's side effects left out. Such a graph tells only of shapes."""
    guarded = _without_effects(signature)
    if guarded.is_full:
        _without_effects.cache_clear()
    try:
        return guarded.cached(function, *samples) or guarded.compile(function, *samples)
    except CannotCapture:
        return None


@functools.lru_cache(8)
def _without_effects(signature: Any) -> Guarded:
    return Guarded(probe, _backend, drops_effects=True)


def _spare_a_capture(model: _Model, outline: _Outline, own: Guarded | None, to_fuse: bool) -> None:
    """Raises ``Unfusable`` if a new capture would probably fail, or serve just this call."""
    del model.refusals[:-_REFUSALS]
    kinds = [outline.structure, *[(outline.structure, "traced")] * to_fuse]
    alike = [reason for structure, reason in model.refusals if structure in kinds]
    last, count = [outline, *model.recent][-1], model.recent.pop(outline, 0) + 1
    _remember(model.recent, outline, count, 4)
    # A step that has stopped changing gets another try, after twice as many calls for each refusal.
    # Not in a checkpoint, whose recomputation must take the same route as its forward pass.
    is_steady = count >= 2 ** max(1, len(alike) - 1) and checkpoints.innermost() is None
    if is_steady and (outline not in model.tried or (model.tried[outline] and count in _RETRIES)):
        return
    if reason := model.tried.get(outline, _refused.get(outline)):
        raise Unfusable(reason)
    if len(alike) >= _REFUSALS_ALIKE or (to_fuse and len(model.refusals) >= _REFUSALS):
        raise Unfusable(alike[-1] if alike else model.refusals[-1][1])
    if own is not None and own.is_full:
        pairs = zip(outline.numbers[1:], last.numbers[1:], strict=False)
        name = next((new[0] for new, old in pairs if new != old), "something that it reads")
        raise Unfusable(f"{name} keeps changing, and each value needs a trace; make it a tensor")


def _remember(table: dict[_Outline, Any], outline: _Outline, value: Any, most: int) -> None:
    table[outline] = value
    for old in list(table)[:-most]:
        table.pop(old, None)


def _model_of(kind: Any, reached: Sequence[Named]) -> _Model:
    """The record of the model that has these modules; with none, of the step's code."""
    modules = [x for _, x in reached if isinstance(x, torch.nn.Module) and _has_identity(x)]
    found = _models.setdefault(modules[0] if modules else kind, {})
    key = (weakref.ref(kind), *map(weakref.ref, modules))
    if key not in found:
        for dead in [old for old in list(found) if any(ref() is None for ref in old)]:
            found.pop(dead, None)
    return found.get(key) or found.setdefault(key, _Model())


def _has_identity(module: torch.nn.Module) -> bool:
    """False for one like ``nn.Tanh()``, which some code makes anew for each call."""
    code = getattr(type(module).forward, "__code__", None)
    is_theirs = code is not None and is_users(code.co_filename)
    return type(module).__hash__ is not None and (
        is_theirs or any(True for _ in module.parameters(False))
    )


def _outline(reached: Sequence[Named], signature: Any, samples: Any) -> _Outline:
    structure: set[Any] = set()
    numbers: list[Any] = [(signature, torch.is_grad_enabled())]
    for name, value in reached:
        kind = type(value)
        if kind is int or kind is float:
            numbers.append((name, value))
        elif kind in SCALARS:
            structure.add((name, value))
        elif issubclass(kind, Tensor):
            if is_lazy(value):
                raise NotReady("its lazy modules get their sizes from this first call")
            numbers.append((name, (value.shape, value.dtype, value.device)))
        elif issubclass(kind, CONTAINERS):
            numbers.append((name, len(value)))
        else:
            structure.add((name, _label(value)))
    return _Outline(frozenset(structure), tuple(numbers))


def _label(value: Any) -> Any:
    """What tells an object from others, and stays the same if it is made anew for each call."""
    kind = type(value)
    if kind in (BuiltinFunctionType, MethodDescriptorType):
        return value.__qualname__
    if kind is FunctionType:
        return value.__code__
    return value if issubclass(kind, type | enum.Enum) else kind
