"""A large state's heads become rows when the batch has fewer rows than there are threads."""

import functools

import pytest
import torch

import rnncells
from bench import loops, passes
from rnncells.runtime import fused


@pytest.mark.parametrize(
    ("name", "sizes", "rows"),
    [("deltanet", {"N": 3}, 6), ("mlstm", {"N": 2}, 4), ("mamba", {"D": 768}, 6)],
)
def test_heads_give_the_plain_loops_results(name, sizes, rows, monkeypatch):
    case, batches, run = loops.CASES[name](torch.float64, T=19, B=2, **sizes), [], fused.run
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(fused, "run", lambda x, y: batches.append(x.walk.batch) or run(x, y))
    resets = torch.arange(38).view(19, 2) % 11 == 7
    scan = functools.partial(rnncells.scan, lengths=[17, 19], resets=resets, reverse=True)
    found = []
    for backend in ("cpu", "reference"):
        with rnncells.use_backend(backend):
            found.append(passes.run(scan, case, True, probe=True))
    assert batches == [rows]
    assert max(map(passes.error, *found)) < 1e-12
