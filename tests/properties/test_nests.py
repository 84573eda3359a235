"""Random loop nests, against the addresses that they visit one by one."""

import collections
import itertools
import math
import os
import random

from rnncells.compiler.ir import nests
from rnncells.compiler.ir.nests import Nest

EXAMPLES = 10 * int(os.environ.get("RNNCELLS_EXAMPLES", "60"))


def visits(nest):
    """The address in each place, at each visit."""
    return [
        tuple(
            at + sum(i * n for i, n in zip(index, nest.strides(place), strict=True))
            for place, at in enumerate(nest.offsets)
        )
        for index in itertools.product(*map(range, nest.sizes))
    ]


def addresses(nest, place):
    return [visit[place] for visit in visits(nest)]


def random_view(rng, width, is_plain=False):
    """Slices and turns some shape of ``width`` numbers. Unless plain, it may repeat and flip."""
    shape = []
    while (rest := width // math.prod(shape)) > 1:
        shape.append(rng.choice([n for n in range(2, rest + 1) if rest % n == 0]))
    axes, offset = [], 0
    for size, unit in zip(shape, nests.dense(shape), strict=True):
        kept = range(size)
        if rng.random() < 0.5:
            kept = kept[rng.randrange(size) :][: rng.randint(1, size) : rng.choice([1, 1, 1, 2])]
        kept = kept[::-1] if not is_plain and rng.random() < 0.15 else kept
        if not is_plain and len(kept) > 2 and rng.random() < 0.15:  # windows that overlap
            axes.append((2, unit * kept.step))
            kept = kept[:-1]
        axes.append((len(kept), unit * kept.step))
        offset += kept[0] * unit
    axes += [(2, 0)] * (not is_plain and rng.random() < 0.2)
    if rng.random() < 0.5:
        rng.shuffle(axes)
    return Nest.reading([size for size, _ in axes], [stride for _, stride in axes], offset)


def random_views():
    for seed in range(EXAMPLES):
        rng = random.Random(seed)
        width = rng.choice([1, 7, 12, 24, 36, 60])
        view = random_view(rng, width)
        yield rng, width, view.merged() if rng.random() < 0.5 else view


def test_what_a_nest_says_of_itself():
    for _, _, view in random_views():
        reached = addresses(view, 1)
        assert visits(view.merged()) == visits(view)
        assert sorted(visits(view.ordered(1))) == visits(view)
        assert view.span(1) == (min(reached), max(reached))
        if not any(view.merged().overlaps(1)):
            assert view.places(1).written() == len({*reached})
            assert view.repeats(1) == (len({*reached}) < len(reached))


def test_a_view_of_a_view():
    found = 0
    for rng, _, inner in random_views():
        outer, reached = random_view(rng, inner.count), addresses(inner, 1)
        if direct := nests.through(outer, 1, inner):
            assert visits(direct) == [(to, reached[at]) for to, at in visits(outer)]
            found += 1
    assert found > EXAMPLES / 2


def test_a_view_of_a_part():
    kinds = collections.Counter()
    for rng, width, view in random_views():
        part = random_view(rng, width, is_plain=True).places(1, 0).merged()
        source, found = dict(visits(part)), nests.within(view, part, width)
        wanted = [(to, source[at]) for to, at in visits(view) if at in source]
        if found is not None:
            assert wanted == ([] if found == "nothing" else sorted(visits(found))), (view, part)
        kinds[type(found)] += 1
    assert min(kinds[Nest], kinds[str]) > EXAMPLES / 50


def test_a_box_and_what_lies_around_it_cover_the_array_once():
    found = 0
    for _, width, view in random_views():
        if box := nests.as_box(view, 1, width):
            rest = [at for nest in nests.around(box) for at in addresses(nest, 0)]
            assert sorted([*{*addresses(view, 1)}, *rest]) == [*range(width)], view
            found += 1
    assert found > EXAMPLES / 4
