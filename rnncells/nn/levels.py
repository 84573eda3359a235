"""A layer's levels as the engine takes them."""

from __future__ import annotations

from rnncells.compiler.ir.graph import Graph
from rnncells.nn.config import Config
from rnncells.runtime import entrance, shortcut


def graphs_of(config: Config, has_resets: bool) -> list[Graph]:
    """The step of each level."""
    equations, states = config.equations(), tuple((width,) for width in config.state_widths())
    return [
        entrance.graph_of(equations, ((shapes[0][1:],), states, shapes), has_resets or None, True)[
            0
        ]
        for shapes in map(config.weight_shapes, range(config.num_layers))
    ]


def levels_for(config: Config, batch_first: bool, has_resets: bool) -> shortcut.Levels:
    graphs, names = graphs_of(config, has_resets), config.all_names()
    return shortcut.Levels(graphs, names, "layer", config.reverse(), bool(batch_first))
