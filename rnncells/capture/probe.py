"""Shows one call of a step to Dynamo, and has the compiler trace the graph that comes back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnncells.backends.precision import HALVES, is_autocast
from rnncells.capture import guards, questions, reasons, validation
from rnncells.capture.division import SYMBOLS, Division, divide, find_batch_sized
from rnncells.capture.einsum import lay_out_einsum_weights
from rnncells.capture.functions import is_function_call, traced_call
from rnncells.capture.layers import write_out_lstms
from rnncells.compat import dynamo, guarded
from rnncells.compat.probes import constant
from rnncells.compat.trees import tree_flatten, tree_leaves, tree_unflatten
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.graph import Unfusable
from rnncells.compiler.tracing.draws import Draw
from rnncells.compiler.tracing.rows import MixesRows
from rnncells.compiler.tracing.strided import Part
from rnncells.compiler.tracing.trace import BATCH, Options, Shapes, Tensors, number_type, record
from rnncells.compiler.tracing.tracer import UnknownOperation
from rnncells.runtime import recording
from rnncells.runtime.dtypes import FLOATS, first_float
from rnncells.runtime.places import users_line
from rnncells.runtime.plain import StepCallable
from rnncells.runtime.routing import is_for_engine
from rnncells.runtime.states import checked

# Two operators mark the ends of the step in Dynamo's graph. They only ever see fake tensors.
_library = torch.library.Library("rnncells", "FRAGMENT")
_library.define("step_begins(Tensor[] inputs, Tensor[] states) -> Tensor[]")
_library.define(
    "step_ends(Tensor token, Tensor[] outputs, Tensor[] states, str refusal) -> Tensor[]"
)


@torch.library.impl(_library, "step_begins", "CompositeImplicitAutograd")
def _step_begins(inputs: list[Tensor], states: list[Tensor]) -> list[Tensor]:
    """Gives tensors that need gradients, or Dynamo would not show an ``autograd.Function``."""
    new = [x.new_empty(x.shape).detach() for x in (*inputs, *states)]
    return [x.requires_grad_(x.is_floating_point() or x.is_complex()).clone() for x in new]


@torch.library.impl(_library, "step_ends", "CompositeImplicitAutograd")
def _step_ends(
    token: Tensor, outputs: list[Tensor], states: list[Tensor], refusal: str
) -> list[Tensor]:
    return [y.clone() for y in (token, *outputs)]


def probe(function: StepCallable, x: Any, state: Any) -> tuple[Any, Any] | None:
    """The function that Dynamo traces to see one call of the step; it is never run.

    It returns a placeholder, so that the graph is never empty, and tensors like the output.
    """
    if not torch.compiler.is_dynamo_compiling():
        return None
    start, draws = dynamo.mark()
    if validation.is_asserting():
        function = functools.partial(validation.with_assertions, function)
    result = marked_call(function, x, state, start)
    if dynamo.mark()[1] > draws:  # the graph would hold one number for all steps
        dynamo.break_graph(reasons.RANDOM)
    guards.guard_code(start)
    guarded.finish_trace()
    return result


def marked_call(
    function: StepCallable, x: Any, state: Any, start: int | None = None
) -> tuple[Any, Any]:
    """Calls the step between the two operators that mark its ends. ``start`` is Dynamo's mark."""
    leaves, spec = tree_flatten((x, state))
    count = len(tree_leaves(x))
    fresh = torch.ops.rnncells.step_begins(leaves[:count], leaves[count:])
    x, state = tree_unflatten(fresh, spec)
    y, new = checked(function(x, state), state)
    outputs, spec = tree_flatten(y)
    refusal = "" if start is None else questions.asks_how_it_runs(start)
    token, *outputs = torch.ops.rnncells.step_ends(fresh[0], outputs, tree_leaves(new), refusal)
    return token, tree_unflatten(outputs, spec)


@constant
def is_in_step() -> bool:
    """Whether the code that asks is being read as a part of a user's step."""
    return recording.thread.is_recording or dynamo.is_tracing(marked_call.__code__)


Like = tuple[tuple[Any, ...], torch.dtype, torch.device]  # in the shape, None stands for B


class Recipe(NamedTuple):
    """How to run a traced step; ``Trace`` says more of most fields."""

    graph: str
    output_shapes: Shapes
    params: tuple[int, ...]  # which of the prologue's results they are
    per_row: tuple[tuple[int, int], ...]
    output_dtypes: tuple[torch.dtype, ...]  # this and the next two are as in the plain loop
    state_dtypes: tuple[torch.dtype, ...]
    rounds_products: bool  # to 16 bits
    draws: tuple[Draw, ...]
    parts: tuple[Part, ...]
    is_flat: bool
    is_one_row: bool
    coded_as: torch.dtype | None  # the graph's dtype, if the loop needs a ``Coding``


class Probed:
    """Dynamo's graph of ``probe``, split into a prologue and a step.

    It must be made during the compilation, while the graph's fake tensors are alive.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        write_out_lstms(module.graph)
        self._begin, self._end = (
            next(x for x in module.graph.nodes if x.target is op)
            for op in (torch.ops.rnncells.step_begins, torch.ops.rnncells.step_ends)
        )
        self._step, fixed = divide(module, self._begin, self._end)
        if lay_out_einsum_weights(module.graph, fixed):
            self._step, fixed = divide(module, self._begin, self._end)
        read = [x for user in (*self._step, self._end) for x in user.all_input_nodes]
        self._frontier = [x for x in dict.fromkeys(read) if x in fixed]
        self.prologue = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for x in fixed:
            copies[x] = self.prologue.node_copy(x, copies.__getitem__)
        self.prologue.output([copies[x] for x in self._frontier])
        found = [self._end.args[3], *map(reasons.for_node, module.graph.nodes)]
        self.refusal: Any = next(filter(None, found), None)  # why it fuses at no size
        self._batch_sized = find_batch_sized(self._begin, self._frontier, self._step)
        self._dtypes = self._find_dtypes()
        self._recipes: dict[Any, Recipe | Unfusable] = {}
        self._general: dict[Any, Recipe | None] = {}

    def division(self) -> Division:
        return Division(self._module, self._begin, self._end, self._step, self._frontier)

    def _find_dtypes(self) -> tuple[tuple[torch.dtype, ...], tuple[torch.dtype, ...], bool]:
        outputs, states = fx.map_arg(self._end.args[1:3], lambda x: dynamo.example(x).dtype)
        rounds = any(getattr(dynamo.example(x), "dtype", None) in HALVES for x in self._step)
        is_exact = any(
            reasons.name_of(x) in ("mv", "addmv") for x in self._step
        )  # autocast may skip these
        return tuple(outputs), tuple(states), rounds and not is_exact

    def outputs(self, evaluate: Callable[[Any], Any]) -> tuple[Like, ...]:
        """What the outputs are like. ``evaluate`` gives the value of a size that is a symbol."""
        batches = {str(x.shape[0]) for x in dynamo.example(self._begin)}
        found = []
        for y in fx.map_arg(self._end.args[1], dynamo.example):
            if torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(y):
                raise Unfusable("the size of its output depends on the values of tensors")
            is_batched = y.dim() > 0 and str(y.shape[0]) in batches
            sizes = [n if isinstance(n, int) else evaluate(n) for n in y.shape[is_batched:]]
            found.append(((*[None] * is_batched, *sizes), y.dtype, y.device))
        return tuple(found)

    def sizes_for(self, args: Sequence[Any]) -> Callable[[Any], int]:
        """For ``outputs``: the symbols have the values that they have among these arguments."""
        examples = map(dynamo.example, self._module.graph.find_nodes(op="placeholder"))
        pairs = zip(examples, args, strict=True)
        known = {n.node.expr: value for n, value in pairs if isinstance(n, torch.SymInt)}
        return lambda size: int(size.node.expr.subs(known))

    def replay(self, args: Sequence[Any], leaves: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs and new states of the whole graph, on real inputs and states."""
        interpreter, graph = fx.Interpreter(self._module), self._module.graph
        interpreter.env = dict(zip(graph.find_nodes(op="placeholder"), args, strict=True))
        interpreter.env[self._begin] = list(leaves)
        for x in itertools.takewhile(lambda x: x is not self._end, graph.nodes):
            if x not in interpreter.env:
                interpreter.env[x] = interpreter.run_node(x)
        return interpreter.fetch_args_kwargs_from_env(self._end)[0][1:3]

    def examples(self) -> tuple[list[Any], Tensors, Tensors]:
        """Dynamo's fake results of the prologue, inputs and states."""
        leaves, count = dynamo.example(self._begin), len(tree_leaves(self._begin.args[0]))
        return [dynamo.example(x) for x in self._frontier], leaves[:count], leaves[count:]

    def recipe(self, values: Sequence[Any], xs: Tensors, hs: Tensors) -> Recipe:
        """For these results of the prologue, inputs and states. Raises ``Unfusable``."""
        general = self._for_every_batch(values, xs, hs)
        return general or self._recipe(self._key(values, xs, hs, None, set()))

    def general_recipe(self) -> Recipe:
        """``recipe`` for the examples, without fixing B if that is a symbol."""
        values, xs, hs = self.examples()
        if general := self._for_every_batch(values, xs, hs):
            return general
        if isinstance(xs[0].shape[0], torch.SymInt) and xs[0].shape[0].node.expr.free_symbols:
            raise Unfusable("it computes with the batch size")
        return self.recipe(values, xs, hs)

    def _for_every_batch(self, values: Sequence[Any], xs: Tensors, hs: Tensors) -> Recipe | None:
        """The recipe, unless it depends on B, as a sum over a vector repeated for each row does.

        It is checked at a second B, since any size in the step may equal the first by chance.
        """
        sized = self._batch_sized
        if sized is None or not all(h.shape[0] == xs[0].shape[0] for h in (*xs, *hs)):
            return None
        key = self._key(values, xs, hs, BATCH, sized)
        if key not in self._general:
            recipes: list[Recipe] = []
            try:
                recipes.append(self._recipe(key))
                recipes.append(self._recipe(self._key(values, xs, hs, BATCH + 2, sized)))
            except Unfusable as reason:  # a size may equal B by accident
                if not (recipes or sized or isinstance(reason, MixesRows)):
                    raise
            self._general[key] = recipes[0] if recipes[1:] and recipes[0] == recipes[1] else None
        return self._general[key]

    def _key(
        self,
        values: Sequence[Any],
        xs: Tensors,
        hs: Tensors,
        batch: int | None,
        batch_sized: set[int],
    ) -> Any:
        """What a trace depends on. It is for this B alone if ``batch`` is None."""
        mixed = is_autocast(first_float([*xs, *hs]))
        if self.refusal:
            raise Unfusable(self.refusal)
        return (
            tuple(
                _describe(v, batch if i in batch_sized else None, mixed)
                for i, v in enumerate(values)
            ),
            tuple(_describe(x, batch, mixed) for x in xs),
            tuple(_describe(h, batch, mixed) for h in hs),
            tuple(i for i in sorted(batch_sized) if isinstance(values[i], Tensor)),
            torch.get_autocast_dtype(xs[0].device.type) if mixed else None,
            is_for_engine(xs[0]),
            batch is None,
        )

    def _recipe(self, key: Any) -> Recipe:
        if key not in self._recipes:
            try:
                self._recipes[key] = self._trace(*key)
            except Unfusable as reason:
                self._recipes[key] = type(reason)(str(reason))  # without the frames that it holds
        found = self._recipes[key]
        if isinstance(found, Unfusable):
            raise type(found)(str(found))
        return found

    def _trace(
        self,
        values: Any,
        xs: Any,
        hs: Any,
        sized: tuple[int, ...],
        narrow: Any,
        for_engine: bool,
        may_be_one_row: bool,
    ) -> Recipe:
        params = tuple(i for i, value in enumerate(values) if isinstance(value, _Example))

        def step(given: Tensors, inputs: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
            known = dict(enumerate(values)) | dict(zip(params, given, strict=True))
            return self._run(list(known.values()), [*inputs, *states])

        examples = [values[i] for i in params], xs, hs
        options = Options(narrow, for_engine, False, tuple(map(params.index, sized)))
        try:
            found = record(step, *examples, options=options)
        except MixesRows:
            if not may_be_one_row:
                raise
            found = record(step, *examples, options=(options := options._replace(is_one_row=True)))
        # Truth values need no coding as parameters, or as inputs after the first.
        given = [x.dtype for x in (*xs[1:], *examples[0]) if x.dtype != torch.bool]
        given += [*(x.dtype for x in (xs[0], *hs)), *self._dtypes[0]]
        is_coded = options.is_one_row or not {*given} <= {*FLOATS}
        return Recipe(
            stored.dumps(found.graph),
            found.output_shapes,
            params,
            found.per_row,
            *self._dtypes,
            found.draws,
            found.parts,
            not found.graph.is_shaped,
            options.is_one_row,
            number_type([x.dtype for x in (*xs, *hs, *examples[0])]) if is_coded else None,
        )

    def _run(self, values: list[Any], leaves: list[Tensor]) -> tuple[Tensors, Tensors]:
        interpreter = fx.Interpreter(self._module)
        interpreter.env = dict(zip([self._begin, *self._frontier], [leaves, *values], strict=True))
        for x in self._step:
            try:
                if is_function_call(x):
                    args, kwargs = interpreter.fetch_args_kwargs_from_env(x)
                    interpreter.env[x] = traced_call(*args, **kwargs)
                else:
                    interpreter.env[x] = interpreter.run_node(x)
            except MixesRows:
                raise
            except (Unfusable, RuntimeError, IndexError, ValueError) as reason:
                why = reasons.for_operation(reasons.name_of(x), str(reason)) + users_line(
                    x.stack_trace or ""
                )
                self.refusal = why if isinstance(reason, UnknownOperation) else self.refusal
                raise Unfusable(why) from None
        return interpreter.fetch_args_kwargs_from_env(self._end)[0][1:3]


class _Example(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def _describe(value: Any, batch: int | None, mixed: bool) -> Any:
    """What a trace depends on; ``batch`` replaces B. Symbolic sizes become guarded constants."""
    if isinstance(value, Tensor):
        sizes = value.shape if batch is None else (batch, *value.shape[1:])
        dtype = torch.float32 if mixed and value.is_floating_point() else value.dtype
        return _Example(tuple(map(int, sizes)), dtype)
    if batch is not None:
        return batch
    if isinstance(value, tuple | list):
        if any(isinstance(item, Tensor) for item in value):
            raise Unfusable("it passes several fixed tensors as one value")
        return tuple(_describe(item, None, mixed) for item in value)
    return SYMBOLS[type(value)](value) if type(value) in SYMBOLS else value


class Seen(NamedTuple):
    """What Dynamo has shown of one call of a step."""

    spec: Any  # of the output
    outputs: Sequence[Like] = ()  # if no recipe was asked for
    recipe: Any = None
    values: Sequence[Any] = ()  # the results of the prologue
    edges: Any = None  # if the recipe is for a part of the step; see choice.py
    origin: Any = None  # in an eager call, the ``Captured`` and the samples that it was found for
