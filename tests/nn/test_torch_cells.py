"""The cells of ``rnncells.nn`` against torch's."""

import pytest
import torch

import rnncells
from helpers.engine_calls import shortcut_calls
from helpers.support import assert_close, check, evaluate

every_cell = pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LSTMCell", {}),
        ("GRUCell", {}),
        ("GRUCell", {"bias": False}),
        ("RNNCell", {}),
        ("RNNCell", {"nonlinearity": "relu"}),
    ],
)


def twins(name, options):
    cells = []
    for library in (rnncells.nn, torch.nn):
        torch.manual_seed(0)
        cells.append(getattr(library, name)(5, 19, **options))
    return cells


def state(name, *batch):
    h = torch.randn(*batch, 19)
    return (h, torch.randn_like(h)) if name == "LSTMCell" else h


@every_cell
@pytest.mark.parametrize("batch", [(), (1,), (40,)])
def test_matches_torch(name, options, batch):
    ours, theirs = twins(name, options)
    assert isinstance(ours, type(theirs))
    for args in ((torch.randn(*batch, 5),), (torch.randn(*batch, 5), state(name, *batch))):
        check(ours, args, evaluate(theirs, args), "cpu")


@every_cell
def test_inference_runs_on_the_engine(name, options):
    ours, theirs = twins(name, options)
    args = (torch.randn(3, 5), state(name, 3))
    with torch.no_grad(), shortcut_calls() as accepted:
        assert_close(ours(*args), theirs(*args))
        assert_close(torch.compile(ours, fullgraph=True, backend="eager")(*args), theirs(*args))
    assert accepted == [True]


@pytest.mark.parametrize(
    "args",
    [
        (torch.zeros(3, 4),),
        (torch.zeros(2, 3, 5),),
        (torch.zeros(3, 5).double(),),
        (torch.zeros(3, 5), (torch.zeros(2, 19),) * 2),
        (torch.zeros(3, 5), (torch.zeros(3, 19), torch.zeros(3, 1))),
        (torch.zeros(3, 5), (torch.zeros(1, 3, 19),) * 2),
    ],
)
def test_mistakes_raise_as_in_torch(args):
    ours, theirs = twins("LSTMCell", {})
    with pytest.raises((RuntimeError, ValueError)) as expected:
        theirs(*args)
    with torch.no_grad(), pytest.raises(expected.type):
        ours(*args)
