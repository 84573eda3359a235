"""Under autocast a user's step has its plain loop's dtypes, and no cell rounds a float32 state."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import rnncells
from helpers.sampling import one_in
from helpers.support import assert_close
from helpers.tracing import gradients, python_loop

LINEAR, GRU = nn.Linear(4, 4), rnncells.GRUCell(4, 4)

STEPS = {
    "no product": lambda x, h: (x + 0.99 * h,) * 2,
    "a float32 state": lambda x, h: (0.999 * h + 0.001 * LINEAR(x),) * 2,
    "a 16-bit state": lambda x, h: (torch.tanh(LINEAR(x) + LINEAR(h)),) * 2,
    "a 16-bit output": lambda x, h: (LINEAR(h), h + LINEAR(x)),
    "an output that is float32 at first": lambda x, h: (h, LINEAR(x + h)),
    "an input outside the product": lambda x, h: (x - 1000 + LINEAR(h), h * 0.5),
    "a cast": lambda x, h: (LINEAR(h).float(), h + x),
    "a built-in cell inside": lambda x, h: GRU(x, h),
}


def dtypes(tree):
    return [leaf.dtype for leaf in tree_leaves(tree)]


@one_in(2)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", STEPS)
def test_a_fused_step_has_its_loops_dtypes(name, narrow):
    h = torch.randn(3, 4, requires_grad=True)
    for steps, given in [(4, torch.float32), (1, torch.float32), (4, narrow)]:
        x = torch.randn(steps, 3, 4).to(given)
        with torch.autocast("cpu", narrow):
            expected = python_loop(STEPS[name], x, h)
            with rnncells.use_backend("cpu"):
                actual = rnncells.scan(STEPS[name], x, h)
        assert dtypes(actual) == dtypes(expected)
        assert_close(actual, expected, narrow)
        sums = [sum(y.float().sum() for y in results) for results in (actual, expected)]
        assert_close(*(torch.autograd.grad(total, h) for total in sums), narrow)


@pytest.mark.parametrize("name", ["a float32 state", "a 16-bit state", "a built-in cell inside"])
def test_a_compiled_step_has_its_loops_dtypes(name):
    x, h = torch.randn(4, 3, 4), torch.randn(3, 4)
    torch.compiler.reset()
    compiled = torch.compile(rnncells.scan, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        expected = python_loop(STEPS[name], x, h)
        with rnncells.use_backend("cpu"):
            actual = compiled(STEPS[name], x, h)
    assert dtypes(actual) == dtypes(expected)
    assert_close(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
def test_what_the_loop_keeps_in_float32_is_not_rounded(target, narrow):
    rewards, zeros = torch.full((200, 4), 1000.0, device=target), torch.zeros(4, device=target)
    decay, weight = torch.full((4,), 0.999, device=target), torch.zeros(4, 4, device=target)
    with torch.autocast(target.type, narrow):
        for step, x, h in [
            (STEPS["no product"], rewards, zeros),
            (lambda x, t: (t.sin(), t + 1), rewards[:3], zeros + 1001),
            (lambda x, h: (h, h * decay + x @ weight), rewards[:9, None], zeros[None] + 1001),
        ]:
            torch.testing.assert_close(rnncells.scan(step, x, h), python_loop(step, x, h))


def long_memory(cell):
    """Its state moves by a thousandth at each step, which bfloat16 would lose."""
    for part in cell.modules():
        if hasattr(part, "i2h_bias"):
            part.i2h_bias.data.view(part.gates, -1)[1] = 7
    return cell


CELLS = {
    "lstm": lambda: rnncells.LSTMCell(4, 4),
    "gru": lambda: rnncells.GRUCell(4, 4, reset_after=False),
    "a callable activation": lambda: rnncells.LSTMCell(4, 4, activation=nn.Softsign()),
    "zoneout": lambda: rnncells.ZoneoutCell(rnncells.GRUCell(4, 4), 0.9, 0.9),
    "residual": lambda: rnncells.ResidualCell(rnncells.GRUCell(4, 4)),
    "stack": lambda: rnncells.StateHistoryCell(
        rnncells.SequentialRNNCell(rnncells.GRUCell(4, 4), rnncells.LSTMPCell(4, 5, 3))
    ),
    "conv": lambda: rnncells.Conv1DGRUCell(4, 4, 1, 1),
}


@torch.no_grad()
@pytest.mark.parametrize("name", CELLS)
def test_whole_streamed_and_by_hand_agree(name):
    cell = long_memory(CELLS[name]()).eval()
    x = torch.randn(1, 2, 4, *[3] * (name == "conv")).expand(400, -1, -1, *[-1] * (name == "conv"))
    stream, state, exact = rnncells.Stateful(rnncells.Recurrent(cell)), None, cell.unroll(x)[1]
    with torch.autocast("cpu"):
        outputs, whole = cell.unroll(x)
        for step in x:
            y, state = cell(step, state)
            stream(step[None])
    assert dtypes(y) == dtypes(outputs) and dtypes(y)[0] == torch.bfloat16
    for found in (whole, stream.state, state):
        assert set(dtypes(found)) == {torch.float32}
        torch.testing.assert_close(found, exact, rtol=0.05, atol=0.02)


def test_a_compiled_convolutional_cell():
    layer, x = rnncells.Recurrent(CELLS["conv"]()), torch.randn(3, 2, 4, 3, requires_grad=True)
    with torch.autocast("cpu"):
        actual, expected = torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x)
    assert dtypes(actual) == [torch.bfloat16, torch.float32]
    assert_close(gradients(actual, x), gradients(expected, x), torch.bfloat16)
