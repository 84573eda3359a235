"""The engine stops a graph that ``ends_early`` once the flags of the rows in a pass are all set."""

import pytest
import torch

import rnncells
from helpers.support import assert_close, run_step
from rnncells.backends.cpu import division
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import stored
from rnncells.compiler.tracing.trace import stored_step, trace


def counting(params, inputs, states):
    """It breaks the graph's promise, by counting on, so that the steps taken show."""
    count = states[1] + 1
    return [count], [(count[:, :1] >= inputs[0]).to(count.dtype), count]


@pytest.mark.parametrize(
    ("in_lanes", "parts", "members", "rows", "taken"),
    [
        (False, 1, 1, 4, [7] * 4),
        (True, 1, 1, 4, [7] * 4),
        (False, 1, 2, 4, [7] * 4),
        (False, 2, 1, 2, [3, 3, 7, 7]),
        (False, 1, 1, 1, [3, 1, 7, 2]),
    ],
)
def test_a_pass_stops_at_its_last_flag(in_lanes, parts, members, rows, taken, monkeypatch):
    choice = in_lanes, division.Division(parts, members, rows, 5)
    monkeypatch.setattr(division.Costs, "_choose", lambda *args: choice)
    width = 4000 + 8 * parts + 4 * members + rows + in_lanes  # a new program, shared by a team
    text = stored.dumps(trace((counting,), ((1,),), ((1,), (width,)), ()).graph)
    equations = stored_step, stored.ending_early(text), ((width,),)
    ends = torch.tensor([3.0, 1, 7, 2]).expand(12, 4)[..., None]
    states = [torch.zeros(1, 4, 1), torch.zeros(1, 4, width)]
    with rnncells.use_backend("cpu"):
        (counts,), (_, last) = run_step(equations, [], [ends], states, Walk(12, 4))
    steps, taken = torch.arange(1.0, 13)[:, None], torch.tensor(taken)
    assert_close(counts, (steps * (steps <= taken))[..., None].expand(-1, -1, width))
    assert_close(last[0], taken.float()[:, None].expand(-1, width))
