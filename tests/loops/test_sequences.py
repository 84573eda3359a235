"""``sequence_mask``, ``sequence_reverse`` and ``sequence_last`` on padded sequences."""

import pytest
import torch

import rnncells


@pytest.mark.parametrize("batch_first", [False, True])
def test_sequence_operations(batch_first):
    rows = torch.tensor([[1.0, 2, 3, 9], [9, 9, 9, 9], [4, 5, 6, 7]], requires_grad=True)
    lengths, turn = [3, 0, 4], (lambda x: x if batch_first else x.transpose(0, 1))
    x = turn(rows.where(rows != 9, torch.nan))[..., None]
    masked = rnncells.sequence_mask(x, lengths, -1, batch_first)
    assert turn(masked)[..., 0].tolist() == [[1, 2, 3, -1], [-1] * 4, [4, 5, 6, 7]]
    flipped = rnncells.sequence_reverse(masked, lengths, batch_first=batch_first)
    assert turn(flipped)[..., 0].tolist() == [[3, 2, 1, -1], [-1] * 4, [7, 6, 5, 4]]
    last = rnncells.sequence_last(x, lengths, batch_first=batch_first)
    assert last.tolist() == [[3], [0], [7]]
    assert torch.autograd.grad(last.sum(), rows)[0].tolist() == [
        [0, 0, 1, 0],
        [0] * 4,
        [0, 0, 0, 1],
    ]
    with pytest.raises(ValueError, match="from 0 to 4, got 5"):
        rnncells.sequence_last(x, [1, 5, 1], batch_first=batch_first)
