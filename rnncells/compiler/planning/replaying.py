"""Keeps training's memory from growing with a large state at every step.

Such a state, a matrix for each head say, is quicker to step forward again than to fetch from
memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rnncells.compiler.ir.graph import Block, Graph, Node, ancestors, descendants, node
from rnncells.compiler.ir.operations import has
from rnncells.compiler.ir.split import whole_arrays

_LEAST_WIDTH = 512


def large_states(graph: Graph) -> tuple[int, ...]:
    """The arrays of the states that far outweigh each of a step's inputs and outputs."""
    least = max(_LEAST_WIDTH, 4 * max((*graph.inputs, *(y.width for y in graph.outputs))))
    states = enumerate(graph.states, len(graph.inputs))
    return tuple(array for array, width in states if graph.is_shaped and width >= least)


def replay_effects(graph: Graph, large: Sequence[int]) -> list[Node]:
    pairs = [(graph.updates[array - len(graph.inputs)], Block(array)) for array in large]
    return [node("replay", x.width, [x], [block]) for x, block in pairs]


def replayed_states(graph: Graph, large: Sequence[int]) -> dict[Node, Node]:
    """What the backward pass reads in place of each large state."""
    states = [x for x in whole_arrays(graph)[1] if x.blocks[0].array in large]
    return {x: node("replayed", x.width, (), x.blocks) for x in states}


def costly_to_recompute(
    graph: Graph, backward: Sequence[Node], large: Sequence[int]
) -> Callable[[Node], bool]:
    """Tells the forward values that the backward pass must get from saved ones that follow them."""
    if not graph.is_shaped:
        return lambda x: has(x, "not_recomputed")
    varying = descendants(ancestors(backward), lambda x: has(x, "varies"))
    least = min((graph.states[array - len(graph.inputs)] for array in large), default=None)

    def is_costly(x: Node) -> bool:
        sums = x.op in ("contract", "deposit") or any(nest.repeats(0) for nest in x.nests)
        is_small = least is None or x.width < least
        return (x.op == "state" and x.blocks[0].array not in large) or (
            sums and x.op != "gather" and is_small and x in varying
        )

    return is_costly
