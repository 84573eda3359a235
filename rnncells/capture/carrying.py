"""Carries the tensors that a step keeps on its modules, as further states of its loop.

Spiking neurons and attention modules often do that, and set the attribute up in their first call.
So the first steps run as in the user's own loop, which shows what they change. The rest is captured
as a step that takes those tensors and gives them back. Dynamo refuses it if it changes anything
else, and at the end the tensors are put where the plain loop would have left them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.backends.walk import Walk, select
from rnncells.capture import refusals
from rnncells.capture.looking import tensors_read
from rnncells.capture.step import Step, run_plainly
from rnncells.compat import dispatch, dynamo, effects
from rnncells.compat.trees import (
    map_leaves,
    replaced,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_unflatten,
)
from rnncells.runtime import plain, routing
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.reach import SCALARS, Reach
from rnncells.runtime.rows import Repeats
from rnncells.runtime.states import checked

_MOST_PLAIN_STEPS = 4  # that may pass before a step leaves its tensors as it found them


class _Slot(NamedTuple):
    """A place for a tensor, and what a step does to it."""

    owner: Any  # a module, or a dict among its attributes, such as that of its buffers
    key: str
    is_replaced: bool
    is_changed: bool  # in place
    is_scalar: bool

    def table(self) -> dict[str, Any]:
        return self.owner if isinstance(self.owner, dict) else self.owner.__dict__

    def is_weight(self) -> bool:
        """Whether it is shaped like a parameter of its module, as the one that pruning makes is."""
        own = () if isinstance(self.owner, dict) else self.owner.parameters(recurse=False)
        return any(p.dim() and p.shape == self.table()[self.key].shape for p in own)


class Carrier:
    """The ``Step.outer`` of a step that was refused for changing something, for this ``reason``.

    ``attempt`` and ``warn`` are the package's functions of those names.
    """

    def __init__(
        self,
        function: StepCallable,
        walk: Walk,
        reason: str,
        attempt: Callable[..., Step | str],
        warn: Callable[[StepCallable, str], str],
    ) -> None:
        self._function, self._walk, self._reason = function, walk, reason
        self._attempt, self._warn = attempt, functools.partial(warn, function)

    def as_part(self, step: Step, inputs: Any, is_read: bool) -> Step:
        self._warn(self._reason)
        return replaced(step, outer=None)

    @dynamo.untraced
    def run(
        self, step: Step, inputs: Any, state: Any, resets: Tensor | None, fresh: Any
    ) -> tuple[Any, Any]:
        walk, record = self._walk, refusals.on(functools.partial(_carrying, self._function), inputs)
        if reason := record.recall():
            return run_plainly(self._function, inputs, state, walk, resets, fresh, reason)
        function, inputs, valid = _unmasked(self._function, inputs, state, walk, resets, fresh)
        outputs, state = self._unrolled(function, inputs, state, record)
        if valid is not None:
            outputs = map_leaves(lambda y: select(valid, y, None), outputs)
        return map_leaves(walk.restore, outputs), state

    def _unrolled(
        self, function: StepCallable, inputs: Any, state: Any, record: refusals.Record
    ) -> tuple[Any, Any]:
        """The results for time-major inputs, with no masks."""
        steps, batch, (is_reverse,), *_ = self._walk
        first, order = _FirstSteps(self._function, function, state), -1 if is_reverse else 1
        for t in range(steps)[::order][:_MOST_PLAIN_STEPS]:
            if first.take(map_leaves(operator.itemgetter(t), inputs)):
                break
        outputs, left = plain.stacked(first.outputs[::order]), steps - len(first.outputs)
        if left:
            span, walk = slice(left) if is_reverse else slice(-left, None), Walk(left, batch)
            inputs = map_leaves(operator.itemgetter(span), inputs)
            rest = self._rest(first, inputs, walk._replace(reverse=(is_reverse,)), record)
            outputs = tree_map(lambda *ys: torch.cat(ys[::order]), outputs, rest)
        elif steps > 1 and first.changed_scalars:  # no flag that is set once, but a counter
            reason = self._warn(record.note(self._reason))
            routing.note(routing.decide((), refusal=reason), self._walk)
        return outputs, map_leaves(Tensor.clone, first.state())

    def _rest(self, first: _FirstSteps, inputs: Any, walk: Walk, record: refusals.Record) -> Any:
        """The outputs of the steps after the first ones."""
        found = self._fused(first, inputs, walk) if first.can_be_carried else self._reason
        if isinstance(record.note(found), str):
            return run_plainly(first.step, inputs, (), walk, None, None, self._warn(found))[0]
        return found[0]

    def _fused(self, first: _FirstSteps, inputs: Any, walk: Walk) -> Any:
        """A tuple of the outputs, or why the steps do not fuse."""
        slots, x = tuple(first.slots), map_leaves(operator.itemgetter(0), inputs)
        held = [slot.table()[slot.key] for slot in slots]
        if any(slot.is_weight() for slot in slots):  # the loop would copy it at each step
            return self._reason
        kept = [id(h) for slot, h in zip(slots, held, strict=True) if not first.is_state(slot)]
        if len(set(kept)) < len(kept):  # two names for one tensor would become two tensors
            return self._reason
        function, state = functools.partial(_carrying, first.step, slots), _as_states(held)
        if isinstance(step := self._attempt(function, x, state, walk), str):
            return step
        changed = [h for slot, h in zip(slots, held, strict=True) if slot.is_changed]
        if step.refusal or (
            changed and not _stand_alone(changed, tensors_read(function, x, state))
        ):
            return self._reason
        step = step._replace(function=functools.partial(_on_own_tensors, first.step, slots))
        outputs, state = step.run(inputs, _copies(slots, state), walk, None, None)
        for slot, old, new in zip(slots, held, state, strict=True):
            new = (new if old.requires_grad else new.detach()).reshape(old.shape)
            slot.table()[slot.key] = new.clone() if slot.is_replaced else old.copy_(new)
        return (outputs,)


def _unmasked(
    function: StepCallable, inputs: Any, state: Any, walk: Walk, resets: Tensor | None, fresh: Any
) -> tuple[StepCallable, Any, Tensor | None]:
    """The plain loop's own step and time-major inputs, and the marks of the real steps.

    Neither lengths nor resets act on what a module keeps, so they cannot be left to a back end.
    """
    device, inputs = tree_leaves(inputs)[0].device, map_leaves(walk.time_major, inputs)
    valid = walk.valid(device)
    if resets is not None:
        function, inputs = plain.with_resets(function, inputs, walk, resets, fresh, valid)
    if valid is not None:
        repeats = Repeats(walk, device)
        inputs = map_leaves(repeats.without_padding, inputs)
        if tree_leaves(state):
            function = functools.partial(plain.masked, function)
            inputs = (inputs, valid.unsqueeze(2), repeats.sources)
    return function, inputs, valid


class _Held(NamedTuple):
    """A tensor on a module, as it was at one time."""

    owner: Any
    tensor: Tensor
    version: int
    kind: Any


class _FirstSteps:
    """Calls a step, and watches what it does to its state and to the modules that ``root`` holds.

    The state's tensors lie in a dict, as slots like any other, since a step may change them too.
    """

    def __init__(self, root: Any, function: StepCallable, state: Any) -> None:
        found = Reach([root], 16).found
        reached = [x for _, x in found if isinstance(x, torch.nn.Module)]
        self._root, self._scalars = root, _scalars(found)
        self._modules = list({id(m): m for x in reached for m in x.modules()}.values())
        leaves, spec = tree_flatten(state)
        self._box = {str(i): h for i, h in enumerate(leaves)}
        self.state = functools.partial(_unboxed, self._box, spec)
        self.step = functools.partial(_boxed, function, self._box, spec)
        self._held, self._has_effects = self._look(), False
        self.outputs: list[Any] = []
        self.slots: list[_Slot] = []  # the state's, and those that the last step changed
        self.can_be_carried = self.changed_scalars = False  # as of the last step

    def take(self, x: Any) -> bool:
        """Runs one step. True if the next will start from values like those that this one did."""
        before, scalars = self._held, self._scalars
        changed: list[Tensor] = []  # in place
        self.outputs.append(self.step(x, ())[0])
        self._scalars = _scalars(Reach([self._root], 16).found)
        self.changed_scalars = scalars != self._scalars
        is_steady = not self.changed_scalars  # after a flag has changed, the next step may differ
        self._held, self.slots, others = self._look(), [], [*tree_leaves(self.outputs[-1])]
        for place, new in self._held.items():
            old, is_state = before.get(place), new.owner is self._box
            is_replaced = old is None or old.tensor is not new.tensor
            is_changed = old is not None and _version(old.tensor) != old.version
            if is_replaced or is_changed or is_state:
                flags = is_replaced or not is_changed, is_changed, not new.tensor.dim()
                self.slots.append(_Slot(new.owner, place[1], *flags))
                is_steady &= old is not None and old.kind == new.kind
                self._has_effects |= is_changed or not is_state
            (changed if is_changed else others).append(new.tensor)
        self.can_be_carried = is_steady and self._has_effects and _stand_alone(changed, others)
        return is_steady

    def is_state(self, slot: _Slot) -> bool:
        return slot.owner is self._box

    def _look(self) -> dict[tuple[int, str], _Held]:
        tables: list[tuple[Any, Any]] = [(module, vars(module)) for module in self._modules]
        tables += [(x, x) for _, own in tables for x in own.values() if type(x) is dict and x]
        return {
            (id(owner), key): _Held(owner, x, _version(x), _kind(x))
            for owner, table in [(self._box, self._box), *tables]
            for key, x in table.items()
            if (type(x) is Tensor and type(key) is str) or table is self._box
        }


def _scalars(found: Sequence[tuple[str, Any]]) -> list[Any]:
    return [x for _, x in found if type(x) in SCALARS]


def _kind(x: Tensor) -> Any:
    return x.shape, x.dtype, x.device, x.requires_grad


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else dispatch.version_of(x)


def _stand_alone(changed: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    """Whether no change in place shows through another tensor, which a carried copy's would not."""
    memories = set(map(dispatch.memory_of, changed))
    shared = changed and any(dispatch.memory_of(x) in memories for x in others)
    return len(memories) == len(changed) and not shared


def _copies(slots: Sequence[_Slot], tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors, with a copy of each that is to be changed in place."""
    return [h.clone() if slot.is_changed else h for slot, h in zip(slots, tensors, strict=True)]


def _unboxed(box: dict[str, Tensor], spec: Any) -> Any:
    return tree_unflatten(list(box.values()), spec)


def _boxed(function: StepCallable, box: dict[str, Tensor], spec: Any, x: Any, nothing: Any) -> Any:
    """The step, with its state in the ``box``."""
    state = _unboxed(box, spec)
    y, state = checked(function(x, state), state)
    for key, h in zip(list(box), tree_leaves(state), strict=True):
        box[key] = h
    return y, nothing


def _carrying(function: StepCallable, slots: Sequence[_Slot], x: Any, state: Any) -> Any:
    """A step that keeps everything in slots, as one whose state has a tensor for each of them."""
    given = _copies(slots, [h[0] if s.is_scalar else h for s, h in zip(slots, state, strict=True)])
    for slot, h in zip(slots, given, strict=True):
        slot.table()[slot.key] = h
    y, _ = function(x, ())
    left = [slot.table()[slot.key] for slot in slots]
    if all(s.is_replaced or old is new for s, old, new in zip(slots, given, left, strict=True)):
        effects.forget_assignments([(slot.owner, slot.key) for slot in slots])  # else it is refused
    return y, _as_states(left)


def _on_own_tensors(function: StepCallable, slots: Sequence[_Slot], x: Any, state: Any) -> Any:
    """For the plain loop after a failed check, which must leave no copy in a slot if it raises."""
    y, _ = function(x, ())
    return y, _as_states([slot.table()[slot.key] for slot in slots])


def _as_states(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [h if h.dim() else h[None] for h in tensors]
