"""Steps with per-row arrays, with values that rows share, and with integer or complex tensors."""

import pytest
import torch
from torch import nn

import rnncells
from bench import loops, passes
from helpers.isolated import isolated, linux_only
from helpers.literature import assert_same, check, expected, plain_call
from helpers.tracing import python_loop
from rnncells import scan

pytestmark = pytest.mark.filterwarnings("error:this step runs")


def numbers(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def as_case(step, inputs, state, *weights):
    return loops.Case("", nn.ParameterList(weights), step, inputs, state)


def check_fused(c, **options):
    call = plain_call(c)._replace(**options)
    with rnncells.use_backend("cpu"):
        check(c, call, expected(c, call))


def check_whole(c):
    """For a loop whose tensors share no batch axis."""
    with rnncells.use_backend("cpu"):
        actual = passes.run(scan, c, True, probe=True)
    assert_same(actual, passes.run(passes.plain_loop, c, True, probe=True))


def test_a_time_major_memory_for_each_row():
    memory = nn.Parameter(numbers(4, 3, 5))

    def step(x, h):
        weights = (memory * h).sum(2).softmax(0)
        h = (x + (weights[..., None] * memory).sum(0)).tanh()
        return h, h

    c = as_case(step, numbers(6, 3, 5), numbers(3, 5), memory)
    check_fused(c)
    check_fused(c, lengths=[2, 6, 0], reverse=True)


def test_a_memory_with_as_many_slots_as_rows_may_be_shared():
    memory = nn.Parameter(numbers(3, 5))

    def step(x, h):
        h = x + (h @ memory.T).softmax(1) @ memory
        return h, h

    check_fused(as_case(step, numbers(6, 3, 5), numbers(3, 5), memory), lengths=[2, 6, 0])


def test_a_time_step_that_all_rows_share():
    rate = nn.Parameter(numbers(5))

    def step(inputs, h):
        x, dt = inputs
        h = h + dt * (rate * h + x).tanh()
        return h, h

    check_whole(as_case(step, (numbers(6, 3, 5), numbers(6)), numbers(3, 5), rate))


@pytest.mark.parametrize("batch", [2, 3])
def test_a_state_with_its_layers_first(batch):
    weight = nn.Parameter(numbers(2, 5, 5) / 2)

    def step(x, h):
        low = (x + h[0] @ weight[0]).tanh()
        high = (low + h[1] @ weight[1]).tanh()
        return high, torch.stack([low, high])

    check_whole(as_case(step, numbers(6, batch, 5), numbers(2, batch, 5), weight))


class Centred(rnncells.Cell):
    def initial_state(self, x):
        return torch.zeros_like(x)

    def forward(self, x, h):
        h = (x + h - h.mean(0)).tanh()
        return h, h


def test_batch_statistics_fuse_only_if_every_row_has_every_step():
    cell, x = Centred(), numbers(6, 3, 5)
    with rnncells.use_backend("cpu"):
        assert_same(cell.unroll(x), python_loop(cell, x))
        y, h = cell.unroll(x.transpose(0, 1), batch_first=True, reverse=True)
        assert_same((y.transpose(0, 1).flip(0), h), python_loop(cell, x.flip(0)))
    for masks in ({"lengths": [6, 2, 4]}, {"resets": torch.rand(6, 3) < 0.3}):
        with rnncells.use_backend("reference"):
            wanted = cell.unroll(x, **masks)
        with pytest.warns(UserWarning, match="mixes different rows"):
            assert_same(Centred().unroll(x, **masks), wanted)


class Tokens(rnncells.Cell):
    """Takes tokens, and gives the likeliest next one and the count of those that came true."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 5), nn.Linear(5, 7)

    def initial_state(self, x):
        return self.head.weight.new_zeros(x.shape[0], 5), torch.zeros_like(x, dtype=torch.int32)

    def forward(self, x, state):
        h, hits = state
        guess = self.head(h).argmax(1)
        h = (h + self.embed(x)).tanh()
        return (h, guess, guess == x), (h, hits + (guess == x).int())


def test_integers_and_truth_values_keep_their_dtypes():
    cell, x = Tokens().double(), torch.randint(7, (6, 3))
    with rnncells.use_backend("cpu"):
        (y, guess, is_right), (h, hits) = cell.unroll(x)
    assert [v.dtype for v in (guess, is_right, hits)] == [torch.int64, torch.bool, torch.int32]
    c = as_case(cell, x, cell.initial_state(x[0]), cell.embed.weight)
    assert_same((y, guess, is_right, h, hits), expected(c, plain_call(c))[0])
    check_fused(c, lengths=[6, 0, 3], batch_first=True)


@pytest.mark.parametrize("token", [7, -1, 2**24 + 1, 2**40])
def test_an_index_out_of_range_raises_unless_it_is_padding(token):
    cell, x = Tokens(), torch.randint(7, (6, 3))
    wanted = cell.unroll(x, lengths=[6, 4, 1])
    x[4:, 1] = token
    assert_same(cell.unroll(x, lengths=[6, 4, 1]), wanted)
    with pytest.raises(IndexError):
        cell.unroll(x)
    with rnncells.use_backend("cpu"), pytest.raises((IndexError, OverflowError), match="step"):
        cell.unroll(x)


LARGE = torch.tensor([2**24 + 1, 3])
INTEGER_STEPS = {
    "a sum": (lambda x, n: (n, n + x), 2**23 + 1, 0),
    "an input that is handed on": (lambda x, n: (x, n), 2**24 + 1, 0),
    "a state that stands still": (lambda x, n: (x, n), 1, 2**24 + 1),
    "a difference": (lambda x, n: (x - n, n), 2**24 + 1, 2**24),
    "a comparison": (lambda x, n: (x == n, n), 2**24 + 1, 2**24),
    "a product that shrinks again": (lambda x, n: (n, (n * 16807 + x) % 1001), 7, 999),
    "a table": (lambda x, n: (LARGE[n], 1 - n), 0, 0),
    "a constant": (lambda x, n: (n, n + (x < 2**24 + 1)), 2**24, 0),
    "wrapping around": (lambda x, n: ((n + x).to(torch.uint8), n + x), 100, 0),
}


@pytest.mark.parametrize("name", INTEGER_STEPS)
def test_integers_that_float32_cannot_hold_stay_exact(name):
    step, each, first = INTEGER_STEPS[name]
    args = torch.full((4, 3), each), torch.full((3,), first)
    torch.testing.assert_close(scan(step, *args), passes.plain_loop(step, *args), rtol=0, atol=0)


def test_complex_inputs_weights_and_states():
    weight = nn.Parameter(numbers(5, 5, dtype=torch.complex128) / 3)

    def step(x, h):
        h = h @ weight + x
        h = h / (1 + h.abs())
        return (h.conj(), h.real * h.imag), h

    x, h = (numbers(*shape, dtype=torch.complex128) for shape in [(6, 3, 5), (3, 5)])
    c = as_case(step, x.conj(), h.conj(), weight)
    check_whole(c)
    check_fused(c, lengths=[6, 0, 3], resets=torch.rand(6, 3) < 0.3, batch_first=True)


def growth_while_tracing(words):
    """Of the peak memory, in a first call of no steps, which never touches the weights."""
    import resource

    head = nn.utils.skip_init(nn.Linear, 1024, words)

    def step(x, h):
        scores = head(h).softmax(1)
        return scores.argmax(1), (x + scores @ head.weight).tanh()

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with torch.no_grad(), rnncells.use_backend("cpu"):
        scan(step, torch.zeros(0, 2, 1024), torch.zeros(2, 1024))
    return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


def growth_after_a_small_step():
    return [growth_while_tracing(words) for words in (50, 50000)][1]


@linux_only
def test_tracing_takes_no_memory_in_proportion_to_a_weight():
    assert isolated(growth_after_a_small_step) < 1024 * 50000 * 4 / 10
