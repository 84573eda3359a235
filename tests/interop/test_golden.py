"""Replays runs of MXNet, TensorFlow 1 and Keras: outputs, states and gradients."""

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

import rnncells
from helpers.golden import CASES, Case

FUSED = [name for name in CASES if name.startswith("gluon_fused_")]


def close(actual, expected):
    torch.testing.assert_close(actual.detach(), torch.as_tensor(expected), rtol=2e-5, atol=2e-5)


def ours(case, array, axis):
    """A recorded array with its channels at ``axis``; Keras has them last."""
    x = torch.from_numpy(array)
    return x.movedim(-1, axis) if case.framework == "keras" else x


def their_order(case, state):
    """Swaps h and c for TF1; it is its own inverse."""
    is_pair = lambda x: isinstance(x, rnncells.LSTMState)  # noqa: E731
    swap = lambda x: rnncells.LSTMState(x.c, x.h) if is_pair(x) else x  # noqa: E731
    return tree_map(swap, state, is_leaf=is_pair) if case.framework == "tf1" else state


def replay(case, module, x):
    """The output, and the final state's leaves in the framework's order."""
    given = [ours(case, h, 1) for h in case.group("state0.").values()]
    if not isinstance(module, rnncells.Cell):
        y, state = module(x, tuple(given) if len(given) == 2 else given[0])
        return y, tree_leaves(state)
    leaves, spec = tree_flatten(module.initial_state(x[0]))
    is_zoneout = isinstance(module, rnncells.ZoneoutCell)  # it also keeps the previous output
    state = their_order(case, tree_unflatten(given + leaves[-1:] * is_zoneout, spec))
    y, state = module.unroll(x, state, lengths=case.arrays.get("lengths"))
    return y, tree_leaves(their_order(case, state[0] if is_zoneout else state))


def test_all_cases_are_here():
    assert len(CASES) == 65


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_replay(name, backend):
    case = Case(name)
    module, x = case.loaded(), ours(case, case.arrays["x"], 2).requires_grad_()
    with rnncells.use_backend(backend):
        y, states = replay(case, module, x)
    close(y, ours(case, case.arrays["y"], 2))
    for actual, expected in zip(states, case.group("state.").values(), strict=True):
        close(actual, ours(case, expected, 1))
    if "dy" not in case.arrays:
        return
    y.backward(ours(case, case.arrays["dy"], 2))
    gradients = case.group("grad.")
    close(x.grad, ours(case, gradients.pop("x"), 2))
    # A load only moves values, so it also brings their gradients into our layout.
    expected = case.load(case.build(), gradients, forget_bias=0).state_dict()
    for key, param in module.named_parameters():
        has_one_bias = case.framework != "mxnet" and name != "keras_gru_reset_after"
        close(param.grad, expected[key.replace("h2h_bias", "i2h_bias") if has_one_bias else key])


@pytest.mark.parametrize("name", FUSED)
def test_split_and_flatten(name):
    case = Case(name)
    flat, expected = torch.from_numpy(case.arrays["param.rnn_param"]), case.group("split.")
    pieces = rnncells.split_rnn_params(flat, **case.config["split_args"])
    assert list(pieces) == list(expected)
    assert all(torch.equal(pieces[key], torch.from_numpy(expected[key])) for key in pieces)
    assert torch.equal(rnncells.flatten_rnn_params(case.loaded()), flat)
