"""Arranges a step's effects, and the values that they need, into sections and stages."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from rnncells.compiler.ir.graph import Node, add_all, ancestors, descendants, node, users
from rnncells.compiler.ir.operations import has, whole_row_args
from rnncells.compiler.ir.program import SECTIONS, Stage


def schedule(effects: Sequence[Node], hoist: bool, bare: bool = False) -> list[tuple[Stage, ...]]:
    """The stages of each section. Without ``hoist``, all products stay in the loop.

    A ``bare`` loop holds only what leads from one state to the next, and no loads or stores.
    """
    nodes = ancestors(_merge_products(effects, hoist))
    sections = _separate(_choose_sections(nodes, hoist, bare), bare)
    return [_stages(sections[name]) for name in SECTIONS]


def _dependence(nodes: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that differ from row to row, and those that depend on the state."""
    varying = descendants(nodes, lambda x: has(x, "varies"))
    return varying, descendants(nodes, lambda x: has(x, "state"))


def _merge_products(effects: Sequence[Node], hoist: bool) -> list[Node]:
    """Regroups each sum that holds products: biases, then input products, then state products.

    Regrouping changes rounding. So a sum with two other terms, which may be huge and cancel, or
    with no product, is not merged into a larger one.
    """
    nodes = ancestors(effects)
    readers = users(nodes)
    varying, recurrent = _dependence(nodes)
    new: dict[Node, Node] = {}
    terms: dict[Node, list[Node]] = {}
    for x in nodes:
        new[x] = x.with_args([new[arg] for arg in x.args])
        if x.op != "add":
            continue
        found = [t for a in x.args for t in (terms.get(a, [a]) if len(readers[a]) == 1 else [a])]
        dots = [t for t in found if t.op == "dot" and len(readers[t]) == 1]
        if dots:
            if sum(t.op != "vector" for t in found) <= len(dots) + 1:
                terms[x] = found
            early = [t for t in dots if hoist and t not in recurrent]
            new[x] = _chain(
                fixed=[new[t] for t in found if t not in varying],
                early=[new[t] for t in early],
                late=[new[t] for t in dots if t not in early],
                rest=[new[t] for t in found if t in varying and t not in dots],
            )
    return [new[x] for x in effects]


def _chain(fixed: list[Node], early: list[Node], late: list[Node], rest: list[Node]) -> Node:
    """Sums the groups in this order. Each group of products becomes one dot with an addend."""
    if not fixed and not early:
        fixed, rest = rest[:1], rest[1:]
    carried = [add_all(fixed)] if fixed else []
    for dots in filter(None, (early, late)):
        dots.sort(key=lambda x: x.blocks)
        factors, blocks = [x.args[0] for x in dots], [x.blocks[0] for x in dots]
        carried = [node("dot", dots[0].width, factors + carried, blocks)]
    return add_all(carried + rest)


def _choose_sections(nodes: Sequence[Node], hoist: bool, bare: bool) -> dict[Node, str]:
    varying, recurrent = _dependence(nodes)
    awaited = set(ancestors(x for x in nodes if x.op == "next"))
    # Elementwise work on inputs stays with its reader, which spares a trip through memory.
    early = awaited - recurrent if hoist else ()
    hoisted = set(ancestors(x for x in early if bare or x.op == "dot" or x.width == 1))
    section: dict[Node, str] = {}
    for x in nodes:
        sources = {section[arg] for arg in x.args if arg.op != "load"}
        if x not in varying:
            section[x] = "once"
        elif x in hoisted:
            section[x] = "before"
        elif x.op == "outer" or "after" in sources:
            section[x] = "after"
        elif x in awaited or x.op == "state" or not hoist:
            section[x] = "loop"
        elif bare or has(x, "whole_row"):
            section[x] = "after"
        else:
            section[x] = next((name for name in ("loop", "before") if name in sources), "after")
    return section


def _separate(section: dict[Node, str], bare: bool) -> dict[str, list[Node]]:
    """The nodes of each section. Each gets its own loads, and copies of what it cannot read."""
    members: dict[str, list[Node]] = {name: [] for name in SECTIONS}
    new: dict[Node, Node] = {}
    stand_ins: dict[tuple[Node, str], Node] = {}

    def is_own_load(x: Node) -> bool:
        return x.op == "load" and ((x.width > 1 and not bare) or section[x] != "before")

    def stand_in(arg: Node, name: str) -> Node:
        if (arg, name) not in stand_ins:
            is_load = arg.op == "load"
            made = dataclasses.replace(arg) if is_load else Node("copy", arg.width, (new[arg],))
            stand_ins[arg, name] = made
            members[name].append(made)
        return stand_ins[arg, name]

    def argument(x: Node, i: int) -> Node:
        arg, name = x.args[i], section[x]
        is_factor = i < len(whole_row_args(x))
        if is_own_load(arg) or (is_factor and section[arg] == "once"):
            return stand_in(arg, name)
        return stand_in(arg, "loop") if arg.op == "state" and name != "loop" else new[arg]

    for x, name in section.items():
        new[x] = dataclasses.replace(x, args=tuple(argument(x, i) for i in range(len(x.args))))
        if x.op != "state" and not is_own_load(x):
            members[name].append(new[x])
    return members


def _levels(nodes: Sequence[Node]) -> dict[Node, int]:
    """Orders nodes in as few levels as possible: even ones elementwise, odd ones whole-row."""
    level: dict[Node, int] = {}
    for x in nodes:
        ready = max((level.get(arg, -1) for arg in x.args), default=-1)
        level[x] = (ready + 1) | 1 if has(x, "whole_row") else (ready + 1) & ~1
    # Delay each elementwise value until its first reader, so that it need not go through memory.
    readers = users(nodes)
    for x in reversed(nodes):
        later = [level[r] & ~1 for r in readers[x] if has(r, "whole_row") or not has(r, "effect")]
        if later and not has(x, "whole_row"):
            level[x] = min(later)
    for x in nodes:
        if not has(x, "whole_row"):
            level[x] = max([level[x], *((level.get(arg, -1) + 1) & ~1 for arg in x.args)])
    return level


def _stages(nodes: Sequence[Node]) -> tuple[Stage, ...]:
    level = _levels(nodes)
    groups: dict[tuple[int, int, str, tuple[Node, ...]], list[Node]] = defaultdict(list)
    for x in sorted(nodes, key=lambda x: x.blocks if has(x, "whole_row") else ()):
        kind = x.op if has(x, "whole_row") else "map"
        groups[level[x], x.width, kind, x.factors if x.op == "dot" else ()].append(x)
    # Within a level narrow stages go first, so a spread finds its argument.
    ordered = sorted(groups.items(), key=lambda item: item[0][:2])
    return tuple(Stage(key[2], tuple(members)) for key, members in ordered)
