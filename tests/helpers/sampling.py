"""Takes a sample of a test's cases, where they repeat much of each other's work."""

import collections
import itertools
import math

import pytest

# ``one_in(2)`` runs half of a test's cases, and ``one_in(2, compiled=True)`` half of those that
# have this value, with all the others. With RNNCELLS_FULL, or with a card, every case runs.
one_in = pytest.mark.one_in


def left_out(items):
    """The cases that a short run does without."""
    tests = collections.defaultdict(list)
    for item in items:
        mark = item.get_closest_marker("one_in")
        if mark and all(item.callspec.params[name] == x for name, x in mark.kwargs.items()):
            tests[item.function, mark.args[0]].append(item)
    return {item for (_, n), cases in tests.items() for item in _all_but_a_sample(cases, n)}


def _all_but_a_sample(cases, n):
    """Each pick is the case whose values, and then whose pairs of values, have run least."""
    spread = [case for start in range(n) for case in cases[start::n]]
    values = {x: [(name, id(value)) for name, value in x.callspec.params.items()] for x in spread}
    runs = collections.Counter()

    def groups(case):
        return [list(itertools.combinations(values[case], size)) for size in (1, 2)]

    for _ in range(math.ceil(len(cases) / n)):
        pick = min(values, key=lambda x: [sum(runs[g] for g in sized) for sized in groups(x)])
        runs.update(itertools.chain(*groups(pick)))
        del values[pick]
    return values.keys()
