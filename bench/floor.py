"""Calls that no kernel of rnncells runs, beside what the user had. The goal is 0.95x or better."""

import argparse
import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnncells
from bench import floor_loops
from bench.floor_loops import no_engine
from bench.report import machine
from bench.timing import race
from rnncells.compat.trees import tree_leaves

GOAL = 0.95
KINDS = ("LSTM", "GRU", "RNN")
SIZES = {"one step": (1, 1, 64), "short": (8, 4, 32), "long": (100, 16, 128)}  # steps, rows, units
FORMS = ("plain", "lengths", "packed", "unroll", "compiled", "compiled whole")


class Row(NamedTuple):
    """Two calls that give the same tensors. ``setting`` is in force while they run."""

    name: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext


@contextlib.contextmanager
def inference_with_no_engine() -> Iterator[None]:
    with no_engine(), torch.no_grad():
        yield


def twins(kind: str, units: int) -> tuple[torch.nn.Module, torch.nn.Module]:
    ours, theirs = (getattr(package, kind)(units, units) for package in (rnncells, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def forward_passes(form: str, ours: Any, theirs: Any, x: torch.Tensor) -> list[Callable[[], Any]]:
    """Each gives the output. With lengths, torch's user packs and unpacks."""
    steps, batch, _ = x.shape
    lengths = torch.linspace(steps, steps // 2 + 1, batch).long()[torch.randperm(batch)]

    def pack() -> Any:
        return pack_padded_sequence(x, lengths, enforce_sorted=False)

    if form == "lengths":
        return [
            lambda: ours(x, lengths=lengths)[0],
            lambda: pad_packed_sequence(theirs(pack())[0])[0],
        ]
    if form == "packed":
        packed = pack()
        return [lambda: ours(packed)[0].data, lambda: theirs(packed)[0].data]
    if form == "unroll":
        cell = ours.unfuse()[0]
        return [lambda: cell.unroll(x)[0], functools.partial(looped(theirs), x)]
    if "compiled" in form:  # Dynamo leaves torch's layer to run eagerly, or else raises
        ours, theirs = torch.compile(ours, fullgraph="whole" in form), torch.compile(theirs)
    return [lambda: ours(x)[0], lambda: theirs(x)[0]]


def looped(layer: torch.nn.Module) -> Callable[[torch.Tensor], torch.Tensor]:
    """A Python loop over torch's cell, which has the layer's Parameters."""
    cell = getattr(torch.nn, f"{type(layer).__name__}Cell")(layer.input_size, layer.hidden_size)
    for name, weight in layer.named_parameters():
        setattr(cell, name.removesuffix("_l0"), weight)

    def loop(x: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for step in x:
            state = cell(step, state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(outputs)

    return loop


def trained(forward: Callable[[], Any], layer: torch.nn.Module) -> Callable[[], Any]:
    weights = list(layer.parameters())
    return lambda: torch.autograd.grad(forward().square().sum(), weights)


def penalized(layer: torch.nn.Module, x: torch.Tensor) -> Callable[[], Any]:
    x = x.clone().requires_grad_()
    return trained(lambda: torch.autograd.grad(layer(x)[0].sum(), x, create_graph=True)[0], layer)


def functional(layer: torch.nn.Module, x: torch.Tensor) -> Callable[[], Any]:
    weights = {name: weight.detach() for name, weight in layer.named_parameters()}
    gradient = torch.func.grad(lambda w: torch.func.functional_call(layer, w, x)[0].square().sum())
    return lambda: gradient(weights)


def mapped(call: Callable[[torch.Tensor], Any], x: torch.Tensor) -> Callable[[], Any]:
    each_row = torch.func.vmap(call, 1, 1)
    return lambda: each_row(x)


def rows() -> Iterator[Row]:
    for kind, (size, (steps, batch, units)) in itertools.product(KINDS, SIZES.items()):
        layers, x, name = twins(kind, units), torch.randn(steps, batch, units), f"{kind}, {size}"
        for form in FORMS:
            torch.compiler.reset()
            passes = forward_passes(form, *layers, x)
            yield Row(f"{name}, no engine, {form}, inference", *passes, inference_with_no_engine)
            training = map(trained, passes, layers)
            yield Row(f"{name}, no engine, {form}, training", *training, no_engine)
        yield Row(f"{name}, second derivative", *(penalized(layer, x) for layer in layers))
        yield Row(f"{name}, torch.func.grad", *(functional(layer, x) for layer in layers))
        if kind != "LSTM":  # of torch's, vmap takes only the other two cells
            calls = (lambda x, layer=layers[0]: layer(x)[0], looped(layers[1]))
            yield Row(f"{name}, torch.func.vmap", *(mapped(call, x) for call in calls))


def ratio(row: Row, seconds: float) -> float:
    """Their time over ours, once the results agree."""
    with row.setting():
        for found, expected in zip(*map(tree_leaves, (row.ours(), row.theirs())), strict=True):
            scale = max(1.0, expected.abs().max().item())
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * scale)
        times = race({"ours": row.ours, "theirs": row.theirs}, seconds)
    return times["theirs"].median / times["ours"].median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5, help="per contender and row")
    parser.add_argument("--only", default="", help="runs the rows whose names contain this")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # slow loops are what is measured
    print(f"{machine()}\n\n| Call | Speed over plain PyTorch | Goal met |\n|---|--:|---|")
    for row in itertools.chain(rows(), itertools.starmap(Row, floor_loops.calls())):
        if options.only in row.name:
            found = ratio(row, options.seconds)
            print(f"| {row.name} | {found:.2f}x | {'yes' if found >= GOAL else 'no'} |", flush=True)


if __name__ == "__main__":
    main()
