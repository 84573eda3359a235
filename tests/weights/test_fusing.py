"""``unfuse`` turns a layer into a stack of cells with the same weights; ``fuse`` turns it back."""

import pytest
import torch
from torch.nn.utils import prune

import rnncells
from helpers.support import KINDS, MASKS, assert_close, check, evaluate, on_target, twins
from rnncells import BidirectionalCell as Bi
from rnncells import DropoutCell, GRUCell, LSTMCell
from rnncells import SequentialRNNCell as Stack


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_and_its_cells_agree_in_training(kind, bidirectional):
    def by_cells(layer, x, **masks):
        y, states = layer.unfuse().unroll(x, **masks)
        states = [h for level in states[::2] for h in (level if bidirectional else [level])]
        parts = zip(*states, strict=True) if layer.mode == "LSTM" else [states]
        return y, [torch.stack(list(part)) for part in parts]

    layer = twins(kind, 4, 5, 3, dropout=0.3, bidirectional=bidirectional)[0]
    args = (torch.randn(4, 3, 4),)
    with on_target("reference"):
        expected = evaluate(layer, args, **MASKS)
    with on_target("cpu"):
        check(layer, args, expected, "cpu", call=by_cells, **MASKS)


@pytest.mark.parametrize("kind", KINDS)
def test_fuse_is_the_way_back(kind):
    layer = twins(kind, 4, 5, 3, dropout=0.3, bidirectional=True, batch_first=True)[0].eval()
    before = torch.get_rng_state()
    stack = layer.unfuse()
    again = rnncells.fuse(stack, batch_first=True)
    assert torch.equal(torch.get_rng_state(), before)
    for module in (stack, again):
        assert not module.training
        assert all(a is b for a, b in zip(module.parameters(), layer.parameters(), strict=True))
    x = torch.randn(2, 3, 4)
    assert (type(again), repr(again)) == (type(layer), repr(layer))
    assert_close(again(x), layer(x))


def pruned():
    return prune.identity(GRUCell(4, 4), "h2h_weight")


@pytest.mark.parametrize(
    ("upper", "message"),
    [
        (lambda: [LSTMCell(4, 4)], "cell 1 .* mode is LSTM, not GRU"),
        (lambda: [GRUCell(4, 5)], "cell 1 .* hidden_size is 5, not 4"),
        (lambda: [GRUCell(3, 4)], "cell 1 .* input_size is 3, not 4"),
        (lambda: [GRUCell(4, 4, reset_after=False)], "cell 1 .*reset_after=False"),
        (lambda: [Bi(GRUCell(4, 4), GRUCell(4, 4))], "cell 1.l_cell .* bidirectional is True"),
        (lambda: [rnncells.ResidualCell(GRUCell(4, 4))], "cell 1 .*ResidualCell"),
        (lambda: [DropoutCell(0.1)], "cell 1 .* dropout between all"),
        (lambda: [GRUCell(4, 4), DropoutCell(0.1), GRUCell(4, 4)], "cell 2 .* dropout between"),
        (lambda: [pruned()], "cell 1 .* hooks"),
        (lambda: [GRUCell(None, 4)], "not known yet"),
    ],
)
def test_fuse_names_the_cell_that_does_not_fit(upper, message):
    with pytest.raises(ValueError, match=message):
        rnncells.fuse(Stack(GRUCell(4, 4), *upper()))


def test_unfuse_refuses_a_weight_that_it_cannot_share():
    with pytest.raises(ValueError, match="weight_hh_l0 must be a Parameter"):
        prune.identity(rnncells.GRU(4, 4), "weight_hh_l0").unfuse()
