"""``use_backend``, and the calls that only the reference loop can take."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

import rnncells
from helpers.engine_calls import prepared_calls
from helpers.support import assert_close, twins
from rnncells.runtime.setting import setting


def test_an_unknown_name_raises():
    with pytest.raises(ValueError, match=r"one of auto, .* got 'gpu'"), rnncells.use_backend("gpu"):
        pass


def test_the_setting_is_per_thread_and_is_restored():
    with rnncells.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), rnncells.use_backend("cpu"):
            raise KeyError
        assert setting.name == "reference"
        assert pool.submit(lambda: setting.name).result() == "auto"


def test_backward_runs_where_forward_did():
    y, _ = rnncells.GRU(4, 6)(torch.randn(3, 2, 4))
    with prepared_calls() as taken, rnncells.use_backend("reference"):
        y.sum().backward()
    assert taken.count(True) == 1


def complex_input(layer, x):
    return layer.to(torch.complex128)(x.to(torch.complex128))[0].abs()


def functional_gradient(layer, x):
    return torch.func.grad(lambda x: layer(x)[0].sin().sum())(x)


def forward_mode(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))[0]).tangent


def gradient_penalty(layer, x):
    (slope,) = torch.autograd.grad(layer(x.requires_grad_())[0].sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])


def batched_gradients(layer, x):
    return torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (complex_input, "complex128"),
        (functional_gradient, "torch.func"),
        (forward_mode, "forward-mode"),
        (gradient_penalty, "create_graph"),
        (batched_gradients, "batched"),
    ],
)
def test_auto_takes_the_plain_loop_and_a_named_back_end_raises(use, reason):
    ours, theirs = (layer.double() for layer in twins("tanh", 3, 4, 2, bidirectional=True))
    x = torch.randn(3, 2, 3).double()
    assert_close(use(ours, x), use(theirs, x))
    with rnncells.use_backend("cpu"), pytest.raises(RuntimeError, match=f"cpu back end .*{reason}"):
        use(ours, x)


def test_second_derivatives_with_masks():
    layer = rnncells.LSTM(2, 3, bidirectional=True, batch_first=True).double()
    masks = {"lengths": [3, 2], "resets": [[0, 0, 1], [0, 1, 0]]}
    args = [torch.randn(shape).double().requires_grad_() for shape in [(2, 3, 2), (2, 2, 3)]]
    assert torch.autograd.gradgradcheck(lambda x, h: layer(x, (h, h), **masks)[0], args)
