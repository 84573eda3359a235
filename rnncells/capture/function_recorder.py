"""Records an ``autograd.Function`` under non-strict export, in the form in which Dynamo shows one.

Torch does not tell a mode that such a function is called. Its forward pass is recorded like any
other code, and its backward pass is found through the ``grad_fn`` of a result that is used.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction

from rnncells.compat.dispatch import count_function_results, is_in_custom_function
from rnncells.runtime.recording import CUSTOM_FUNCTION, Recorder


def autograd_function_apply(forward: fx.GraphModule, backward: fx.GraphModule, *args: Any) -> Any:
    """The node's target. It runs only if the step does not fuse; otherwise it is traced."""
    return forward(*args)[0]


class FunctionRecorder(Recorder):
    def __init__(self) -> None:
        super().__init__()
        self.saw_function = False
        self._inside: set[int] = set()  # the ids of tensors that a forward pass has made
        self._joined: list[BackwardCFunction] = []

    def refuses_function(self) -> bool:
        self.saw_function = True
        return torch.is_inference_mode_enabled()  # which leaves no ``grad_fn``

    def define(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor) and node.op != "placeholder" and is_in_custom_function():
            self._inside.add(id(value))
        super().define(node, value)

    def node_of(self, value: Any) -> Any:
        node = super().node_of(value)
        if not isinstance(value, Tensor) or node.op == "placeholder" or is_in_custom_function():
            return node
        if isinstance(value.grad_fn, BackwardCFunction):
            if value.grad_fn not in self._joined:
                self._join(value.grad_fn)
        elif id(value) in self._inside:  # it has no gradient
            self._redefine(self.graph.call_method("detach", (node,)), value)
        return self.nodes[id(value)]

    def _redefine(self, node: fx.Node, value: Any) -> None:
        for x in value if isinstance(value, tuple) else (value,):
            del self.nodes[id(x)]
            self._inside.discard(id(x))
        super().define(node, value)

    def _made_by(self, maker: Any) -> dict[int, Tensor]:
        """The known results of a node of autograd's, by their numbers."""
        if hasattr(maker, "variable"):
            return {0: maker.variable}
        values = (node.meta["example_value"] for node in self.nodes.values())
        return {y.output_nr: y for y in values if isinstance(y, Tensor) and y.grad_fn is maker}

    def _join(self, call: Any) -> None:
        """Gives the call's results new nodes, through which gradients go to its inputs."""
        self._joined.append(call)
        self.saw_function, results = True, self._made_by(call)
        inputs = [self._made_by(maker).get(i) for maker, i in call.next_functions if maker]
        outputs = [results[i] for i in sorted(results)]
        if any(x is None for x in inputs) or not (found := _backward(call, results)):
            self.refusal = self.refusal or CUSTOM_FUNCTION
            return
        backward, saved = found
        args = [self.node_of(x) for x in (*inputs, *outputs, *saved)]
        bodies = [_forward(len(inputs), len(outputs), len(saved)), backward]
        node = self.graph.call_function(autograd_function_apply, (*map(self._hold, bodies), *args))
        self._redefine(node, tuple(outputs))

    def _hold(self, graph: fx.Graph) -> fx.Node:
        self.modules[name := f"body{len(self.modules)}"] = fx.GraphModule({}, graph)
        return self.graph.get_attr(name)


def _forward(inputs: int, outputs: int, saved: int) -> fx.Graph:
    """It only hands on values that have been computed already."""
    graph = fx.Graph()
    args = [graph.placeholder(f"given{i}") for i in range(inputs + outputs + saved)][inputs:]
    graph.output((args[:outputs], args[outputs:]))
    return graph


class _Context:
    """The ``ctx`` of a backward pass, in which a saved result is that tensor and not a new one."""

    def __init__(self, call: Any, results: dict[int, Tensor]) -> None:
        self._call = call
        self.saved_tensors = tuple(
            results[x.output_nr] if x is not None and x.grad_fn is call else x
            for x in call.saved_tensors
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)


def _backward(call: Any, results: dict[int, Tensor]) -> tuple[fx.Graph, list[Any]] | None:
    """The graph from the results' gradients and other values to the inputs'; and those values."""
    recorder, incoming = Recorder(), {i: torch.zeros_like(results[i]) for i in sorted(results)}
    for g in incoming.values():
        recorder.node_of(g)
    try:
        context, count = _Context(call, results), count_function_results(call)
        with torch.no_grad(), recorder:
            found = type(call).apply(context, *map(incoming.get, range(count)))
    except (RuntimeError, TypeError):  # it has none, or reads a gradient that a result lacks
        return None
    found = found if isinstance(found, tuple) else (found,)
    recorder.graph.output(
        [recorder.node_of(g) for g in itertools.compress(found, call.needs_input_grad)]
    )
    return None if recorder.refusal else (recorder.graph, recorder.args[len(incoming) :])
