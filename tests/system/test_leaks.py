"""Memory stays flat over many calls, and over many cells that are made and dropped.

``RNNCELLS_EXAMPLES=100000`` makes that many calls, and a hundredth as many cells.
"""

import functools
import gc
import os
import sys
import weakref

import torch

import rnncells
from helpers.isolated import isolated, linux_only, memory
from helpers.user_cells import Custom

pytestmark = linux_only
CALLS = int(os.environ.get("RNNCELLS_EXAMPLES", "200"))
CELLS = max(CALLS // 100, 8)
MB = 1 << 20


def held():
    """Python's blocks, and resident bytes."""
    gc.collect()
    sys._clear_type_cache()  # it holds thousands of attribute names
    return torch.tensor([sys.getallocatedblocks(), memory()[1]])


def train(layer, x, **masks):
    layer(x, **masks)[0].sum().backward()


def users_cell():
    return rnncells.Recurrent(Custom(lambda cell, y, h: y))


def growth_over_calls():
    x, wide, masks = torch.randn(3, 2, 4), torch.randn(8, 100, 4), {"lengths": [3, 1]}
    lstm, cell, users = rnncells.LSTM(4, 16), rnncells.LSTMCell(4, 6), users_cell()
    stateful = rnncells.Stateful(rnncells.GRU(4, 6))
    calls = {
        "inference": torch.no_grad()(lambda: (lstm(x), lstm(x, **masks))),
        "training": lambda: train(lstm, x, resets=x[..., 0] > 0, **masks),
        "training in recycled memory": lambda: train(lstm, wide),
        "step by step": torch.no_grad()(lambda: (cell(x[0]), stateful(x[:1]))),
        "a user's cell": lambda: train(users, x, **masks),
    }
    found = {}
    for name, call in calls.items():
        for count in (100, CALLS):
            before = held()
            for _ in range(count):
                call()
        found[name] = (held() - before).tolist()
    return found


def test_many_calls():
    print(found := isolated(growth_over_calls, seconds=300 + CALLS // 20))
    assert all(blocks < 50 and size < 4 * MB for blocks, size in found.values()), found


def empty_our_caches():
    """Those keyed by sizes or classes, each of which has a limit."""
    rnncells.runtime.shortcut._known.clear()
    modules = [vars(m) for name, m in sys.modules.items() if name.startswith("rnncells")]
    for cache in (x for names in modules for x in names.values()):
        if isinstance(cache, functools._lru_cache_wrapper) and cache.cache_info().maxsize:
            cache.cache_clear()


def make_and_drop(make, numbers):
    params = []
    for i in numbers:
        layer = make(i)
        for _ in range(2):  # a repeated call goes another way
            train(layer, torch.randn(3, 2, 4))
        params += [weakref.ref(p) for p in layer.parameters()]
    del layer
    gc.collect()
    assert all(p() is None for p in params)


def growth_over_cells():
    makers = {
        "layers": lambda i: rnncells.GRU(4, 1 + i),
        "cells": lambda i: rnncells.Recurrent(
            rnncells.ZoneoutCell(rnncells.RNNCell(4, 1 + i), 0.1)
        ),
        "users' cells": lambda i: users_cell(),
    }
    found = {}
    for name, make in makers.items():
        for numbers in (range(3), range(3, 3 + CELLS)):
            before = held()
            make_and_drop(make, numbers)
            rnncells.capture.repeats._known.clear()  # it is keyed by instance, and has a limit
            if name != "users' cells":
                empty_our_caches()
        found[name] = (held() - before).tolist()
    return found


def test_many_cells():
    print(found := isolated(growth_over_cells, seconds=300 + CELLS))
    assert all(blocks < 20 + CELLS for blocks, _ in found.values()), found


def growth_over_classes():
    def make(i):
        return rnncells.Recurrent(type(f"Made{i}", (Custom,), {})(lambda cell, y, h: y))

    def count_graphs():
        empty_our_caches()
        gc.collect()
        kinds = (rnncells.capture.probe.Probed, torch.fx.experimental.symbolic_shapes.ShapeEnv)
        graphs = sum(type(x) in kinds for x in gc.get_objects())
        return graphs

    make_and_drop(make, range(1))
    before = count_graphs()
    count = CALLS // 100
    for start in range(0, count, 100):
        make_and_drop(make, range(start, min(start + 100, count)))
        print(start + 100, held().tolist(), flush=True)
    return before, count_graphs()


def test_many_classes():
    """Dynamo would keep every graph and its guards for good."""
    before, after = isolated(growth_over_classes, seconds=300 + 2 * CELLS)
    assert before == after == 0
