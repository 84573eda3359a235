"""Bad input raises, with torch's exception type where torch has one, and says what is wrong."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

import rnncells

X, H = torch.zeros(5, 3, 4), torch.zeros(2, 3, 6)
PACKED = pack_sequence([X[:, 0], X[:2, 1], X[:1, 2]])


@pytest.fixture(params=[True, False], ids=["training", "inference"], autouse=True)
def grad_mode(request):
    with torch.set_grad_enabled(request.param):
        yield


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((X[0, 0],), "2D .* or 3D, got 1D"),
        ((X[None],), "2D .* or 3D, got 4D"),
        ((X[..., :3],), "Expected 4, got 3"),
        ((X.double(),), r"\(torch.float64\) does not match .* \(torch.float32\) of weight_ih_l0"),
        ((X.long(),), r"input\.to\(torch.float32\), or convert model: model\.to\(torch.int64\)"),
        ((X, (H[:1], H[:1])), r"\(2, 3, 6\) for hx\[0\], got \[1, 3, 6\]"),
        ((X, (H.repeat(2, 1, 1),) * 2), r"got \[4, 3, 6\]"),
        ((X, (H, H[:, :2])), r"hx\[1\], got \[2, 2, 6\]"),
        ((X, (H[:, 0], H[:, 0])), r"got \[2, 6\]"),
        ((X[:, 0], (H, H)), r"\(2, 6\) for hx\[0\]"),
        ((X, (H, H, H)), "a pair .*, got a tuple of 3"),
        ((X, H), r"got \[3, 6\]"),
        ((X, (H, H.double())), r"hx\[1\] is torch.float64"),
    ],
)
def test_mistakes_that_torch_rejects(args, message):
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        torch.nn.LSTM(4, 6, 2)(*args)
    with pytest.raises(theirs.type, match=message):
        rnncells.LSTM(4, 6, 2)(*args)


@pytest.mark.parametrize(
    ("args", "kwargs", "error", "message"),
    [
        ((X.tolist(),), {}, TypeError, "input must be a tensor .* got list"),
        ((X, (H, H)), {}, TypeError, "hx must be a tensor, got tuple"),
        ((X.to("meta"),), {}, RuntimeError, "input is on meta but weight_ih_l0 is on cpu"),
        ((X, H.to("meta")), {}, RuntimeError, "input is on cpu but hx is on meta"),
        ((X,), {"lengths": [1, 2]}, ValueError, r"shape \(2,\) but the batch has 3 rows"),
        ((X,), {"lengths": [1, 2, 6]}, ValueError, "from 0 to 5, got 6"),
        ((X,), {"lengths": [1, -1, 2]}, ValueError, "from 0 to 5, got -1"),
        ((X,), {"lengths": [1, 2.5, 2]}, ValueError, "whole numbers .* got 2.5"),
        ((X,), {"lengths": [1, float("nan"), 2]}, ValueError, "got nan"),
        ((X,), {"lengths": [True, False, True]}, TypeError, "got torch.bool"),
        ((X,), {"lengths": "abc"}, TypeError, "lengths must be a list, array or tensor"),
        ((X,), {"resets": X[:, :, 0].t()}, ValueError, r"shape \(5, 3\), got \(3, 5\)"),
        ((X,), {"resets": X[:, :, 0] + 2}, ValueError, "only 0 and 1, got 2"),
        ((PACKED,), {"lengths": [5, 2, 1]}, ValueError, "lengths cannot be given"),
        ((PACKED,), {"resets": X[:, :, 0]}, ValueError, "resets cannot be given"),
        ((PACKED, H[:, :2]), {}, RuntimeError, r"\(2, 3, 6\) for hx"),
        ((PackedSequence(X[0], torch.tensor([1, 2])),), {}, ValueError, "never rise"),
        ((PackedSequence(X[0], torch.tensor([2, 2])),), {}, ValueError, "add up to its 3 rows"),
    ],
)
def test_other_mistakes(args, kwargs, error, message):
    with pytest.raises(error, match=message):
        rnncells.GRU(4, 6, 2)(*args, **kwargs)


def test_a_resized_weight():
    layer = rnncells.GRU(4, 6, 2)
    layer.weight_hh_l1.data = torch.zeros(18, 5)
    with pytest.raises(
        RuntimeError, match=r"weight_hh_l1 must have shape \(18, 6\), got \(18, 5\)"
    ):
        layer(X)


def test_forget_bias_needs_a_number_and_a_bias():
    with pytest.raises(ValueError, match="needs bias=True"):
        rnncells.LSTM(4, 6, bias=False, forget_bias=1)
    with pytest.raises(TypeError, match="must be a number"):
        rnncells.LSTM(4, 6, forget_bias="1")
