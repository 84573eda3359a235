"""The planner's programs for the stock cells are the recorded ones.

A change to them changes the layers' speed. After measuring that, record them anew by running this
file as a script, with ``PYTHONPATH=.:tests``.
"""

import pytest

from helpers.paths import DATA
from rnncells import GRUCell, LSTMCell, LSTMPCell, RNNCell
from rnncells.compiler.planning import plan
from rnncells.compiler.tracing.trace import trace

RECORDED = DATA / "programs"
CELLS = {
    "rnn_tanh": lambda: RNNCell(3, 5),
    "rnn_relu": lambda: RNNCell(3, 5, activation="relu", bias=False),
    "gru": lambda: GRUCell(3, 5),
    "gru_reset_before": lambda: GRUCell(3, 5, reset_after=False),
    "lstm": lambda: LSTMCell(3, 5),
    "lstm_projected": lambda: LSTMPCell(3, 5, 2),
    "lstm_peepholes_norm": lambda: LSTMCell(3, 5, peepholes=True, layer_norm=True),
}


def programs(cell):
    states = ((cell.projection_size or 5,), (5,))[: 2 if cell.gates == 4 else 1]
    shapes = tuple(tuple(p.shape) for p in cell.parameters())
    graph = trace(cell._equations(), ((3,),), states, shapes).graph
    forward, backward = plan.training(graph, (True,) * (1 + len(shapes)))
    found = {
        "inference": plan.inference(graph),
        "one step": plan.inference(graph, False),
        "with resets": plan.inference(plan.with_resets(graph, True)),
        "forward": forward,
        "backward": backward,
    }
    return "\n".join(f"# {name}\n{program}\n" for name, program in found.items())


@pytest.mark.parametrize("name", CELLS)
def test_programs_are_the_recorded_ones(name):
    assert programs(CELLS[name]()) == (RECORDED / f"{name}.txt").read_text()


if __name__ == "__main__":
    for name, make in CELLS.items():
        (RECORDED / f"{name}.txt").write_text(programs(make()))
