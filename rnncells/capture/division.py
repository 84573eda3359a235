"""Divides Dynamo's graph of one step into the step proper and its prologue.

Whatever does not depend on the input, the state or chance, such as a weight computed from
parameters, is the prologue: PyTorch runs it once per unroll, and its results are the parameters of
the step graph.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from rnncells.capture import reasons
from rnncells.capture.functions import allow_second_derivatives, bodies_of, is_function_call
from rnncells.compat import dispatch, dynamo
from rnncells.compat.trees import tree_leaves

_MOST_COEFFICIENTS = 64
SYMBOLS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
# These take the batch size B only to shape a tensor, so one trace can still serve every B.
_SIZED = (
    *("view", "reshape", "unflatten", "expand", "new_empty", "new_zeros", "new_ones"),
    *(torch.reshape, torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn),
    *("repeat", "new_full", torch.full, torch.normal, torch.randint, torch.arange),
)
_SUBSCRIPTS = (operator.getitem, operator.setitem)


class Division(NamedTuple):
    """A graph with the two nodes that mark the ends of its step."""

    module: fx.GraphModule
    begin: Any
    end: Any
    step: list[fx.Node]
    frontier: list[fx.Node]  # the prologue's results


def divide(
    module: fx.GraphModule, begin: fx.Node, end: fx.Node
) -> tuple[list[fx.Node], dict[fx.Node, None]]:
    """The nodes of the step, and those of the prologue, each in the graph's order."""
    step: dict[fx.Node, None] = {}
    fixed: dict[fx.Node, None] = {}
    # Unlike other changes in place, assignments leave a fake tensor's version as it was.
    assignments = module.graph.find_nodes(op="call_function", target=operator.setitem)
    assigned = {dispatch.memory_of(dynamo.example(x.args[0])) for x in assignments}
    for call in filter(is_function_call, module.graph.nodes):
        allow_second_derivatives(call)
    for x in module.graph.nodes:
        if x is end:
            break
        if x.op == "placeholder":
            fixed[x] = None
        elif x.target is dispatch.set_grad_enabled:
            step[x] = fixed[x] = None
        elif is_function_call(x) and _is_fixed_call(module, x, fixed):
            fixed |= dict.fromkeys((*x.all_input_nodes[:2], x))
        elif x is not begin:
            varies = any(arg not in fixed for arg in x.all_input_nodes)
            # The tracer must see what `rows` is in `x[rows, i]`, to tell that the rows stay apart.
            varies = varies or (x.target is torch.arange and _is_only_an_index(x))
            (step if varies or not _is_pure(module, x, assigned) else fixed)[x] = None
    coefficients = [x for x in fixed if _is_coefficient(x) and step.keys() >= x.users.keys()]
    return [*coefficients, *step], {x: None for x in fixed if x not in coefficients}


def _is_coefficient(x: fx.Node) -> bool:
    """Whether it is one number of a short vector, such as a filter's ``a[0]``.

    The graph reads that for nothing, but in the prologue each would cost autograd several nodes.
    """
    if x.target is not operator.getitem or type(x.args[1]) is not int:
        return False
    vector = dynamo.example(x.all_input_nodes[0])
    shape = vector.shape if isinstance(vector, Tensor) else ()
    return len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= _MOST_COEFFICIENTS


def _is_fixed_call(module: fx.GraphModule, x: fx.Node, fixed: Collection[fx.Node]) -> bool:
    """Whether an ``autograd.Function`` is of weights alone, as one that rounds them is."""
    if torch.compiler.is_exporting():  # which would drop its backward pass outside the loop
        return False
    forward, _, *args = x.all_input_nodes
    body = getattr(module, str(forward.target))
    calls = [y for y in body.graph.nodes if y.op.startswith("call")]
    is_plain = not (reasons.for_node(x) or x.kwargs.get("dirty_idx"))
    return is_plain and all(y in fixed for y in args) and all(is_repeatable(body, y) for y in calls)


def _is_only_an_index(x: fx.Node) -> bool:
    """Whether the tensor, or a view of it, only ever stands in a subscript with several axes."""

    def is_index_in(user: fx.Node) -> bool:
        if user.args and user.args[0] is x:
            is_view = user.target in ("unsqueeze", "view", "reshape", "expand", operator.getitem)
            return is_view and _is_only_an_index(user)
        is_subscript = user.target in _SUBSCRIPTS and isinstance(user.args[1], tuple)
        return is_subscript and x not in user.args[2:]

    return bool(x.users) and all(map(is_index_in, x.users))


def _is_pure(module: fx.GraphModule, x: fx.Node, assigned: set[int]) -> bool:
    """Whether the node can run once for all steps: it is not random, and is not changed."""
    value = dynamo.example(x)
    if x.op == "get_attr" or value is None or reasons.for_node(x):
        return False
    tensors = [y for y in tree_leaves(value) if isinstance(y, Tensor)]
    if not tensors or any(dispatch.memory_of(y) in assigned for y in tensors):
        return not tensors
    # A nonzero version means a change in place, except in an argument with a storage offset:
    # its fake tensor starts with one, as do its views. Those are checked by running the node.
    changed = {dispatch.memory_of(y) for y in tensors if dispatch.version_of(y)}
    given = map(dynamo.example, x.graph.find_nodes(op="placeholder"))
    if changed and not changed <= {dispatch.memory_of(y) for y in given if isinstance(y, Tensor)}:
        return False
    args, kwargs = fx.map_arg((x.args, x.kwargs), dynamo.example)
    if (mode := getattr(tensors[0], "fake_mode", None)) is None:  # an export's constant
        return not changed
    watch = _ChanceWatch()
    watch.skips_changes = bool(changed)
    with mode, torch.no_grad(), watch:  # a checkpoint would count its saves
        getattr(fx.Interpreter(module), x.op)(x.target, args, kwargs)
    return not (watch.seen or watch.has_skipped)


def is_repeatable(module: fx.GraphModule, x: fx.Node) -> bool:
    """Whether the node may run at any time: it is not random, and keeps no running statistics."""
    args, kwargs = fx.map_arg((x.args, x.kwargs), dynamo.example)
    if not any(isinstance(y, Tensor) for y in tree_leaves((args, kwargs, dynamo.example(x)))):
        return True
    watch = _ChanceWatch()
    watch.skips_changes = True
    try:
        with dispatch.on_fakes((args, kwargs)), watch:
            getattr(fx.Interpreter(module), x.op)(x.target, args, kwargs)
    except Exception:  # such as for a change in place that was skipped, or has altered a shape
        return False
    return not watch.seen


def find_batch_sized(
    begin: fx.Node, frontier: Sequence[fx.Node], step: Sequence[fx.Node]
) -> set[int] | None:
    """The prologue's results that are B or have B rows; None if the step computes with B."""
    # Dynamo may have several symbols for B: it equates two only when an operation joins them.
    batches: list[Any] = [x.shape[0] for x in dynamo.example(begin)]
    if not all(isinstance(n, torch.SymInt) and n.node.expr.free_symbols for n in batches):
        return None
    spellings = {size.node.expr for size in batches}
    symbols = set().union(*(spelling.free_symbols for spelling in spellings))

    def involves(size: Any) -> bool:
        return type(size) in SYMBOLS and bool(size.node.expr.free_symbols & symbols)

    # An ``autograd.Function`` is handed B, and what counts is how its two passes use that.
    calls = [x for x in step if is_function_call(x)]
    inner = [y for x in calls for body in bodies_of(x) for y in body.graph.nodes]
    working = {*step, *(y for y in inner if y.op != "output")} - {*calls}
    for x in (*frontier, *step, *inner):
        value = dynamo.example(x)
        is_size = isinstance(value, tuple) and any(map(involves, value))
        allowed = (*_SIZED, operator.getitem) if is_size else _SIZED
        readers = [user.target for user in x.users if user in working and _has_effect(user)]
        if (is_size or involves(value)) and any(op not in allowed for op in readers):
            return None
    found = set()
    for i, x in enumerate(frontier):
        value = dynamo.example(x)
        sizes: Any = value.shape if isinstance(value, Tensor) else [value]
        if isinstance(value, tuple) or any(map(involves, sizes[1:])):
            return None
        if sizes and involves(sizes[0]):
            if sizes[0].node.expr not in spellings:
                return None
            found.add(i)
    return found


def _has_effect(x: fx.Node) -> bool:
    """False for an unused comparison of sizes, which Dynamo leaves behind for a shape check."""
    return bool(x.users) or type(dynamo.example(x)) not in (bool, torch.SymBool)


class _ChanceWatch(dispatch.DispatchMode):
    """Notices operations that must run at each step: random ones, and running statistics."""

    seen = False
    skips_changes = has_skipped = False  # of changes in place

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if "batch_norm" in str(func) and any(arg is True for arg in args):
            self.seen |= any(isinstance(arg, Tensor) for arg in args[3:5])
        if self.skips_changes and dispatch.is_in_place(func):
            self.has_skipped = True
            return args[0]
        return func(*args, **(kwargs or {}))
