"""A user's step under non-strict ``torch.export``, which runs Python as it is, with no Dynamo.

One call of the step is recorded instead, and only its prologue enters the exported graph.
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import fx

from rnncells.capture import choice
from rnncells.capture.function_recorder import FunctionRecorder
from rnncells.capture.probe import Probed, Seen, marked_call
from rnncells.compat import dispatch
from rnncells.compat.trees import tree_leaves, tree_structure, tree_unflatten
from rnncells.compiler.ir.graph import Unfusable
from rnncells.runtime import recording
from rnncells.runtime.plain import StepCallable


def exported(function: StepCallable, x: Any, state: Any, aim: str) -> Seen:
    recorder = FunctionRecorder()
    try:
        return _exported(recorder, function, x, state, aim)
    except Unfusable as reason:
        if recorder.saw_function and not recording.is_onnx():
            warnings.warn(
                "the exported program will not have the backward pass of this step's "
                f"autograd.Function, so do not train it. The step does not fuse, because {reason}",
                stacklevel=2,
            )
        raise


def _exported(
    recorder: FunctionRecorder, function: StepCallable, x: Any, state: Any, aim: str
) -> Seen:
    call = functools.partial(marked_call, function, x, state)
    module, args, (_, output) = recording.record(call, roots=[function], recorder=recorder)
    with dispatch.unseen():
        probed = Probed(module)
        if aim == choice.SHAPES:
            return Seen(tree_structure(output), probed.outputs(lambda size: size))
        recipe, edges = choice.choose(probed, lambda p, _: p.general_recipe(), aim, False)
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # the prologue may switch it
        values = fx.GraphModule(module, probed.prologue).forward(*args)
    return Seen(tree_structure(output), (), recipe, values, edges)


class Resumed:
    """A step whose recorded call had side effects. That call is made the first of the loop."""

    def __init__(self, function: StepCallable, effects: recording.SideEffects) -> None:
        if effects.recording is None:
            raise effects.error() from None
        self.func, self._first = function, [effects.recording]

    def __call__(self, x: Any, state: Any) -> tuple[Any, Any]:
        if recording.thread.is_recording:
            raise Unfusable("it has side effects")
        if not self._first:
            return self.func(x, state)
        module, args, (_, output) = self._first.pop()
        with dispatch.unseen():
            probed = Probed(module)
        with torch.set_grad_enabled(torch.is_grad_enabled()):  # the graph may switch it
            ys, new = probed.replay(args, tree_leaves((x, state)))
        return tree_unflatten(ys, tree_structure(output)), tree_unflatten(
            new, tree_structure(state)
        )
