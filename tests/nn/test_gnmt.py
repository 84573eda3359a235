"""``GNMTEncoder`` against its rules, written with torch's layers on each row alone."""

import pytest
import torch

import rnncells
from helpers.support import assert_close, check, evaluate

LENGTHS = [4, 1, 3]


def by_the_rules(encoder, x, lengths):
    rows, finals = [], []
    for row, length in zip(x, lengths, strict=True):
        y, states = row[:length], []
        for level, cell in enumerate(encoder.rnn_cells):
            both = level < encoder.num_bi_layers
            layer = torch.nn.GRU(y.shape[1], 5, bidirectional=both).double()
            weights = dict(zip(layer._flat_weights_names, cell.parameters(), strict=True))
            output, h = torch.func.functional_call(layer, weights, y)
            y = output + y if encoder.use_residual and level > encoder.num_bi_layers else output
            states.append(h[-1])
        rows.append(torch.nn.functional.pad(y, (0, 0, 0, x.shape[1] - length)))
        finals.append(states)
    return torch.stack(rows), [torch.stack(h) for h in zip(*finals, strict=True)]


@pytest.mark.parametrize(
    ("layers", "both", "residual"), [(4, 1, True), (3, 0, True), (2, 2, True), (3, 1, False)]
)
def test_outputs_states_and_gradients(layers, both, residual):
    encoder = rnncells.GNMTEncoder(4, 5, layers, both, "gru", use_residual=residual)
    x = torch.randn(3, 4, 4)
    x[1, 1:] = torch.nan
    expected = evaluate(encoder, (x,), call=by_the_rules, lengths=LENGTHS)
    with rnncells.use_backend("cpu"):
        check(encoder, (x,), expected, "cpu", lengths=LENGTHS)


def test_initial_states_and_dropout_after_the_last_layer():
    encoder, x = rnncells.GNMTEncoder(4, 5, 1, 1, dropout=0.5), torch.randn(3, 40, 4)
    pair = tuple((torch.randn(3, 5), torch.randn(3, 5)) for _ in range(2))
    expected, (_, backward) = encoder.rnn_cells[0].unroll(x, pair, batch_first=True)
    outputs, (state,) = encoder(x, [pair])
    assert 0.4 < (outputs == 0).float().mean() < 0.6
    assert_close((outputs, state), (2 * expected * (outputs != 0), backward))


def test_bad_arguments():
    with pytest.raises(ValueError, match="from 0 to 2, got 3"):
        rnncells.GNMTEncoder(4, 5, num_bi_layers=3)
    with pytest.raises(ValueError, match="got 'rnn'"):
        rnncells.GNMTEncoder(4, 5, cell_type="rnn")
    with pytest.raises(ValueError, match="each of 2 layers, got a list of 1"):
        rnncells.GNMTEncoder(4, 5)(torch.randn(3, 4, 4), [None])
