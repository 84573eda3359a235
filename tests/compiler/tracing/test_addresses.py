"""Turning views of address tensors back into nodes."""

import pytest
import torch

from helpers.graphs import Step
from rnncells.compiler.ir.graph import Block, Unfusable, cat, columns, node, spread
from rnncells.compiler.tracing.addresses import AddressSpace, DiffersByRow, Rows, tags_of

BATCH = 3
(X,) = Step((6,), ()).leaves


@pytest.fixture
def space():
    return AddressSpace([(4, 6)], None)


@pytest.fixture
def x(space):
    return space.place(X, Rows.batch_first((BATCH, 6), BATCH))


def read(space, addresses):
    return space.read(addresses, Rows.batch_first(addresses.shape, BATCH))


def test_views_that_keep_the_order_give_the_node_back(space, x):
    assert read(space, x.view(BATCH, 2, 3)) is X
    assert space.read(x.t(), Rows(tags_of(x.t()), BATCH)) is X


def test_joined_parts_become_a_cat_of_slices(space, x):
    assert read(space, x.roll(2, 1)) is cat([columns(X, 4, 6), columns(X, 0, 4)])


def test_a_repeated_column_becomes_a_spread(space, x):
    assert read(space, x[:, 2:3].expand(BATCH, 5)) is spread(columns(X, 2, 3), 5)


def test_part_of_a_parameters_row_becomes_a_vector(space):
    row = space.param(0).view(4, 6)[2, 1:4].expand(BATCH, 3)
    assert read(space, row) is node("vector", 3, blocks=[Block(0, 1, 2)])


def test_a_weights_block_is_found_either_way_round(space):
    block = space.param(0).view(4, 6)[1:3, 2:]
    assert space.block(block.t()) == Block(0, 2, 1)
    assert space.block(block) == Block(0, 2, 1, transposed=True)
    with pytest.raises(Unfusable, match="fixed weight"):
        space.block(block.flip(0))


def test_rows_of_the_batch_may_not_mix_or_differ(space, x):
    with pytest.raises(Unfusable, match="mixes different rows"):
        read(space, x.flip(0))
    with pytest.raises(Unfusable, match="rows of the batch differently"):
        read(space, x.gather(1, torch.arange(BATCH)[:, None]))


def test_a_parameter_with_a_row_for_each_batch_row_is_named(space):
    with pytest.raises(DiffersByRow) as raised:
        read(space, space.param(0).view(4, 6)[:BATCH])
    assert raised.value.param == 0
