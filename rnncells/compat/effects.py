"""Dynamo's record of the code that it is tracing: its side effects, and what it relies on."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.distributions.utils import lazy_property

from rnncells.compat import dynamo
from rnncells.compat.probes import constant

_LAZY = ("probs", "logits", "scale_tril", "covariance_matrix", "precision_matrix")


def forget_assignments(places: list[tuple[Any, str]]) -> None:
    """Takes these assignments off the record; each is to a key of an object or of a dict.

    A set that holds what it held before is taken off too. If Dynamo is not as expected the record
    stays, and the code is refused for its side effects.
    """
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_forget)


@constant
def forget_modes() -> bool:
    """After a ``with`` block of a function mode, which counts as a change of torch's stack."""
    with contextlib.suppress(AttributeError):
        for variable in dynamo.translator().output.side_effects._get_modified_vars():
            if type(variable).__name__ == "TorchFunctionModeStackVariable":
                variable.mutation_type.is_modified = False
    return True


@constant
def forget_lazy_properties() -> bool:
    """Drops the guards on a ``lazy_property`` of a distribution's class, which could never hold.

    The class gives a new object each time that it is asked for one.
    """
    output = dynamo.translator().output
    with contextlib.suppress(AttributeError):
        for guard in list(output.guards):
            twin = getattr(guard.create_fn, "keywords", {}).get("source_b")  # of the same object
            if any(_is_lazy_property(output, x) for x in (guard.originating_source, twin)):
                output.guards.inner.discard(guard)
    return True


def _is_lazy_property(output: Any, source: Any) -> bool:
    """Whether the source is such a property of a class, or is reached through one."""
    base = getattr(source, "base", None)
    if base is None or _is_lazy_property(output, base):
        return base is not None
    if getattr(source, "member", "") not in _LAZY:
        return False
    owner = base.get_value({"G": output.root_tx.f_globals, "L": output.root_tx.f_locals}, {}, {})
    is_class = isinstance(owner, type) and issubclass(owner, torch.distributions.Distribution)
    return is_class and isinstance(getattr(owner, source.member), lazy_property)


def _forget(context: Any) -> None:
    record = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    places = context.get_local("places")._i_will_not_complain_if_bc_breaks_VariableTracker()
    with contextlib.suppress(AttributeError):
        keys: dict[int, set[str]] = {}
        for owner, key in (pair.items for pair in places.items):
            keys.setdefault(id(owner.realize()), set()).add(key.as_python_constant())
        for variable in record._get_modified_vars():
            own = keys.get(id(variable), set())
            if variable in record.store_attr_mutations:
                if record.store_attr_mutations[variable].keys() <= own:
                    del record.store_attr_mutations[variable]
            elif _differs_only_at(variable, own):
                variable.mutation_type.is_modified = False


def _differs_only_at(variable: Any, keys: set[str]) -> bool:
    """For a dict or a set."""
    before = getattr(variable, "original_items", None)
    if not isinstance(before, dict) or len(before) != len(variable.items):
        return False
    if variable.python_type() is set:
        # Torch 2.11 keeps the first members without the wrappers that compare them.
        members = zip(before, variable.items, strict=True)
        return before.keys() == variable.items.keys() or all(old is new.vt for old, new in members)
    pairs = zip(before.items(), variable.items.items(), strict=True)
    return all(
        key is new_key.vt and (value is new or key.as_python_constant() in keys)
        for (key, value), (new_key, new) in pairs
    )
