"""Divides a shaped program's nodes among the sections. ``schedule.py`` does that for a flat one."""

from __future__ import annotations

from collections.abc import Sequence

from rnncells.compiler.ir.graph import Node, ancestors, descendants
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.program import SECTIONS

NARROW = 64  # a step spends more on starting an operation this wide than on doing it


def sections(effects: Sequence[Node], narrow: float = NARROW) -> dict[str, list[Node]]:
    """The nodes of each section, in order.

    Products with weights, and work on values up to ``narrow``, leave the loop if they can, to run
    over many steps at once. Wider work stays beside its readers, which spares a trip through
    memory.
    """
    nodes = ancestors(effects)
    varying = descendants(nodes, lambda x: has(x, "varies"))
    recurrent = descendants(nodes, lambda x: has(x, "state") or x.op == "replayed")

    def uses_weight(x: Node) -> bool:
        return x.op == "contract_total" or (x.op == "contract" and not varying.issuperset(x.args))

    def reads_wide(x: Node) -> bool:
        sources = [arg.args[0] if arg.op == "view" else arg for arg in x.args]
        return x.op != "view" and any(y in recurrent and y.width > narrow for y in sources)

    awaited = set(ancestors(x for x in nodes if x.op == "next"))
    deferred = descendants(nodes, lambda x: x in recurrent and x not in awaited and uses_weight(x))
    in_loop = awaited.union(ancestors(x for x in nodes if x not in deferred and reads_wide(x)))
    early = (
        x for x in in_loop - recurrent if x.op != "view" and (uses_weight(x) or x.width <= narrow)
    )
    hoisted = set(ancestors(early))
    found: dict[str, list[Node]] = {name: [] for name in SECTIONS}
    for x in nodes:
        name = "before" if x in hoisted else "loop" if x in in_loop else "after"
        if x.op not in ("state", "replayed"):
            found[name if x in varying else "once"].append(x)
    return found
