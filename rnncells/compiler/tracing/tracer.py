"""The dispatch mode that turns each of torch's operations into nodes as a step runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnncells.compat import dispatch
from rnncells.compat.trees import tree_leaves, tree_map_only
from rnncells.compiler.ir.graph import (
    Block,
    Graph,
    Node,
    Unfusable,
    ancestors,
    apply,
    cat,
    columns,
    node,
    row_sum,
)
from rnncells.compiler.tracing.addresses import AddressSpace, DiffersByRow, Rows, tags_of
from rnncells.compiler.tracing.decompositions import COMPOSITES
from rnncells.compiler.tracing.elementwise import ELEMENTWISE_RULES, LOGICAL_RULES
from rnncells.compiler.tracing.strided import Strider

# These only move elements, so they are run on the addresses.
_MOVES = """alias cat clone expand flip lift_fresh permute repeat roll select slice split
    split_with_sizes squeeze stack t transpose unbind unsafe_split unsafe_split_with_sizes
    unsqueeze view _unsafe_view constant_pad_nd""".split()  # noqa: SIM905
_ALONG_AN_AXIS = ("flip", "roll", "select", "slice", "split", "unsafe_split", "unbind")
_FILLS = ("empty", "zeros", "zero", "ones", "full", "scalar_tensor")
_DRAWS = {"rand": "uniform_", "randn": "normal_"}
_MOST_GROUPS = 32  # heads of a product, or groups of a norm


class Draw(NamedTuple):
    """Random numbers of shape ``(B, *shape)`` that a step takes; ``draw_into`` makes them."""

    method: str
    args: tuple[float, ...]
    shape: tuple[int, ...]


def draw_into(tensor: Tensor, method: str, args: Sequence[float]) -> None:
    getattr(tensor, method)(*args)
    if method == "fill_":  # bernoulli(tensor) uses the generator differently from bernoulli_(p)
        tensor.copy_(tensor.bernoulli())


def matrix_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape in which a graph takes a parameter."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 1 else (math.prod(shape),)


def as_matrix(param: Tensor) -> Tensor:
    """The parameter in that shape."""
    return param if 0 < param.dim() < 3 else param.reshape(matrix_shape(param.shape))


class UnknownOperation(Unfusable):
    """The step calls an operation that does not fuse at any size."""


class Tracer(dispatch.DispatchMode):
    """``narrow`` is the dtype of autocast, if the step is for that; it is traced as float32."""

    def __init__(
        self,
        params: Sequence[Tensor],
        batch: int,
        dtype: torch.dtype,
        strider: Strider | None,
        narrow: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.draws: list[Draw] = []  # the graph's loads read draw i from array -1 - i
        self._numbers = {p: i for i, p in enumerate(params)}
        self._batch, self._dtype, self._narrow = batch, dtype, narrow
        self._space = AddressSpace([matrix_shape(p.shape) for p in params], strider)
        self._addresses = {p: self._space.param(i).view(p.shape) for i, p in enumerate(params)}
        self._just_made: Tensor | None = None
        self._read_only = {_storage(p) for p in params}

    def declare(self, tensor: Tensor, op: str, array: int) -> None:
        """Makes ``tensor`` an input or a state of the step."""
        self._leaf(tensor, op, array)
        self._read_only.add(_storage(tensor))

    def result(self, tensor: Tensor) -> Node:
        """The node for a tensor whose first axis must be the batch."""
        return self._space.read(self._of(tensor), Rows.batch_first(tensor.shape, self._batch))

    def splice(
        self, graph: Graph, params: Sequence[Tensor], arrays: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs and new states of a finished graph, which becomes a part of this one.

        ``arrays`` are its inputs and states, and ``params`` are among the step's own.
        """
        self.__exit__()  # the tensors made below are bookkeeping, and not the step's operations
        new: dict[Node, Node] = {}
        for x in ancestors(graph.outputs + graph.updates):
            if x.op in ("load", "state"):
                new[x] = self.result(arrays[x.blocks[0].array])
            else:
                blocks = [b._replace(array=self._numbers[params[b.array]]) for b in x.blocks]
                new[x] = node(x.op, x.width, [new[arg] for arg in x.args], blocks, x.value)
        outputs = [self._tensor_for(new[x]) for x in graph.outputs]
        updates = [self._tensor_for(new[x]) for x in graph.updates]
        self.__enter__()
        return outputs, updates

    def _tensor_for(self, x: Node) -> Tensor:
        tensor = torch.zeros(self._batch, x.width, dtype=self._dtype)
        self._define(tensor, self._space.place(x, Rows.batch_first(tensor.shape, self._batch)))
        return tensor

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
        if self._narrow and kwargs.get("dtype") == self._narrow:
            kwargs["dtype"] = torch.float32
        if dispatch.is_in_custom_function():
            raise UnknownOperation("it calls an autograd.Function, whose backward pass is its own")
        if func.namespace != "aten" or "out" in kwargs:
            raise UnknownOperation(f"it calls {func}")
        if dispatch.is_composite(func):
            with self:  # a rule of ours called it, so the dispatcher has not decomposed it
                return dispatch.decompose(func, *args, **kwargs)
        if dispatch.is_in_place(func):
            if _storage(args[0]) in self._read_only or not torch.is_grad_enabled():
                raise Unfusable(f"it calls {func}, and changes a tensor that it does not own")
            if torch.Tag.inplace_view in func.tags:
                func(self._of(args[0]), *args[1:], **kwargs)
                return func(*args, **kwargs)
        try:
            return self._record(func, args, kwargs)
        except Unfusable as reason:
            if str(reason).startswith("it calls") or isinstance(reason, DiffersByRow):
                raise
            raise Unfusable(f"it calls {func}, and {reason}") from None

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__.removesuffix("_")
        if name == "detach" and self._just_made is args[0]:  # torch detaches a factory's result
            name = "alias"
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        result = (self._draw if is_random else self._compute)(func, name, args, kwargs)
        is_factory = name.removesuffix("_like") in (*_FILLS, *_DRAWS)
        self._just_made = result if is_factory else None
        return result

    def _compute(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        addresses = self._translate(func, name, args, kwargs)
        result = func(*args, **kwargs)
        for tensor, found in zip(tree_leaves(result), tree_leaves(addresses), strict=False):
            self._check_dtype(name, tensor)
            if name == "detach" or not torch.is_grad_enabled():
                self._read_only.add(_storage(tensor))  # it may be a view, but has new addresses
                self._define(tensor, self._detached(found))
            elif name in _MOVES:
                self._addresses[tensor] = found
            else:
                self._define(tensor, found)
        return result

    def _translate(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The addresses of the operation's results, up to broadcasting."""
        fill = name.removeprefix("new_").removesuffix("_like")
        if name in _MOVES:
            return self._move(func, name, args, kwargs)
        if name == "nan_to_num":  # its defaults depend on the dtype
            most, given = torch.finfo(args[0].dtype).max, [*args[1:], None, None, None]
            args = [
                args[0],
                *(a if b is None else b for a, b in zip((0, most, -most), given, strict=False)),
            ]
        if name in ELEMENTWISE_RULES and dispatch.overload_of(func) != "decimals":
            return self._elementwise(ELEMENTWISE_RULES[name], args, kwargs)
        if name in COMPOSITES:
            with self:
                parts = COMPOSITES[name](*args, **kwargs)
            return tree_map_only(Tensor, self._of, parts)
        if fill in _FILLS:
            value = self._space.constant(
                {"ones": 1, "full": args[-1], "scalar_tensor": args[0]}.get(fill, 0)
            )
            # ``zeros_like(x)`` keeps x's batch rows, so that a sum over the batch is still refused.
            return self._with_rows(value, args[0]) if name.endswith("_like") else value
        if name == "_to_copy":
            return self._cast(args[0], args[0].dtype, kwargs.get("dtype") or args[0].dtype)
        if name in ("copy", "fill"):
            source = torch.as_tensor(args[1], dtype=getattr(args[1], "dtype", args[0].dtype))
            return self._cast(source, source.dtype, args[0].dtype)
        if name == "detach":
            return self._of(args[0])
        if name == "sum":
            return self._sum(*args)
        if name in ("mm", "bmm"):
            return self._product(self._of(args[0]), self._of(args[1]))
        raise UnknownOperation(f"it calls {func}")

    def _of(self, tensor: Tensor) -> Tensor:
        if tensor not in self._addresses:  # torch made it from a number
            if tensor.numel() != 1:
                raise Unfusable("it uses a tensor that the step was not given")
            self._addresses[tensor] = self._space.constant(tensor.item()).view(tensor.shape)
        return self._addresses[tensor]

    def _define(self, tensor: Tensor, addresses: Tensor) -> None:
        if tensor not in self._addresses:
            new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.int64)
            self._addresses[tensor] = new
        self._addresses[tensor].copy_(addresses.clone())

    def _leaf(self, tensor: Tensor, op: str, array: int) -> None:
        rows = Rows.batch_first(tensor.shape, self._batch)
        self._define(tensor, self._space.place(node(op, rows.width, blocks=[Block(array)]), rows))

    def _check_dtype(self, name: str, result: Tensor) -> None:
        is_exact = name in _MOVES or name in LOGICAL_RULES or name in ("_to_copy", "copy", "detach")
        is_exact |= name.removeprefix("new_").startswith(("empty", "zeros", "ones"))
        if result.is_complex() or not (result.is_floating_point() or is_exact):
            raise Unfusable(f"it gives {result.dtype}")
        if result.dtype == torch.float64 != self._dtype and result.dim() and name not in _MOVES:
            raise Unfusable(f"it gives {result.dtype} from {self._dtype} inputs")
        if name.startswith("bitwise") and result.dtype != torch.bool:
            raise Unfusable(f"it gives {result.dtype}")

    def _move(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, self._of, (args, kwargs))
        named = dispatch.defaults_of(func)
        named |= dict(zip(named, args, strict=False)) | kwargs
        if dispatch.overload_of(func) == "dtype":
            raise Unfusable("it reads one dtype's bits as another's")
        # Whether an index along the batch is right cannot be told from one batch size.
        is_whole = name == "slice" and not named["start"] and named["step"] == 1
        if name.startswith(_ALONG_AN_AXIS) and not (is_whole and (named["end"] or 0) >= 2**62):
            axes = tree_leaves(named.get("dim", named.get("dims"))) or range(args[0].dim())
            if args[0].numel() and any(_spans_rows(args[0], axis) for axis in axes):
                raise Unfusable("it picks among the rows of the batch")
        if name == "constant_pad_nd":
            return func(*args[:2], int(self._space.constant(named["value"])))
        return func(*args, **kwargs)

    def _elementwise(self, rule: Callable[..., Node], args: Any, kwargs: dict[str, Any]) -> Tensor:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        operands = torch.stack(torch.broadcast_tensors(*map(self._of, tensors)))
        operands = _without_repeats(operands, range(1, operands.dim()))
        rows = Rows(tags_of(operands).amax(0), self._batch)
        nodes = {x: self._space.read(a, rows) for x, a in zip(tensors, operands, strict=True)}
        args, kwargs = tree_map_only(Tensor, nodes.__getitem__, (args, kwargs))
        return self._space.place(rule(*args, **kwargs), rows)

    def _with_rows(self, addresses: Tensor, like: Tensor) -> Tensor:
        rows = Rows(tags_of(self._of(like)), self._batch)
        if not rows.count:
            return addresses
        return self._space.place(self._space.read(addresses, rows), rows)

    def _detached(self, addresses: Tensor) -> Tensor:
        rows = Rows(tags_of(addresses), self._batch)
        if not rows.count and addresses.dim() > 1 and not torch.is_grad_enabled():
            return addresses  # a weight; the product that reads it is detached in turn
        return self._space.place(apply("copy", self._space.read(addresses, rows)), rows)

    def _cast(self, x: Tensor, source: torch.dtype, target: torch.dtype) -> Tensor:
        """A graph computes in one precision: that of the step's input, or float32 if higher."""
        if target == torch.bool and source != target:
            return self._elementwise(LOGICAL_RULES["ne"], (x, 0), {})
        if source not in (target, torch.bool) and target not in (self._dtype, torch.float32):
            raise Unfusable(f"it converts to {target}")
        return self._of(x)

    def _sum(self, x: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False) -> Tensor:
        axes = sorted(axis % x.dim() for axis in dim or range(x.dim()))
        kept = [axis for axis in range(x.dim()) if axis not in axes]
        moved = self._of(x).permute(*kept, *axes)
        grouped = moved.reshape(*moved.shape[: len(kept)], -1)
        if grouped.shape[-1] <= _MOST_GROUPS < math.prod(grouped.shape[:-1]) // self._batch:
            with self:  # many short sums, as over a stack of values, are a few additions
                terms = x.permute(*kept, *axes).reshape(grouped.shape).unbind(-1)
                total = sum(terms[1:], terms[0])
            sums = self._of(total)
        else:
            sums = self._per_group(grouped, 1, lambda part, _: row_sum(part))[..., 0]
        sums = sums.expand(grouped.shape[:-1])
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return sums.reshape(shape) if keepdim else sums

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        if tags_of(weight.max()) and not tags_of(x.max()):
            return self._product(weight.mT, x.mT).mT
        weights = weight.unsqueeze(-3).expand(*x.shape[:-1], -1, -1)

        def dot(part: Node, places: list[Any]) -> Node:
            if len({place[:-1] for place in places}) > 1 or tags_of(weight.max()):
                raise Unfusable("neither side of the product is a fixed weight")
            return node("dot", weight.shape[-1], [part], [self._space.block(weights[places[0]])])

        return self._per_group(x, weight.shape[-1], dot)

    def _per_group(self, x: Tensor, width: int, make: Callable[[Node, list[Any]], Node]) -> Tensor:
        """Turns each run along the last axis into ``width`` columns.

        ``make`` gets a run's node, and its index in ``x`` in the first and the last batch row.
        """
        x = _without_repeats(x, range(x.dim())[-2:-1])
        tags = tags_of(x).amax(-1, keepdim=True)
        groups = Rows(tags, self._batch)
        if groups.width > _MOST_GROUPS:
            raise Unfusable(f"it has more than {_MOST_GROUPS} heads or groups in a batch row")
        whole, size = self._space.read(x, Rows(tags.expand(x.shape), self._batch)), x.shape[-1]
        indices = tags[..., 0].ge(0).nonzero()
        numbers = groups.matrix(torch.arange(tags.numel()).view(tags.shape))[[0, -1]].t()
        parts = [
            make(columns(whole, i * size, (i + 1) * size), list(map(tuple, indices[ends].tolist())))
            for i, ends in enumerate(numbers)
        ]
        return self._space.place(cat(parts), Rows(tags.expand(*x.shape[:-1], width), self._batch))

    def _draw(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Random numbers become an input. None is drawn here, so tracing leaves the seed alone."""
        method = _DRAWS.get(name.removesuffix("_like"), f"{name}_")
        is_new = name in _DRAWS or name.endswith("_like")
        numbers = () if is_new else tuple(args[1:])
        if func is torch.ops.aten.bernoulli.default:
            chance = self.result(args[0])
            method, numbers = "fill_", (chance.value if chance.op == "const" else args[0],)
        fills = is_new or dispatch.is_in_place(func) or name == "bernoulli"
        is_known = fills and method in ("uniform_", "normal_", "bernoulli_", "fill_")
        if not is_known or kwargs.get("generator") or any(isinstance(x, Tensor) for x in numbers):
            raise Unfusable(f"it calls {func}, which samples")
        if dispatch.is_in_place(func):
            result = args[0]
        else:
            shape = args[0] if name in _DRAWS else args[0].shape
            result = torch.zeros(
                shape, dtype=kwargs.get("dtype") or getattr(args[0], "dtype", None)
            )
        self.draws.append(Draw(method, numbers, tuple(result.shape[1:])))
        self._leaf(result, "load", -len(self.draws))
        return result


def _without_repeats(addresses: Tensor, axes: Sequence[int]) -> Tensor:
    """Shrinks those of the axes along which nothing changes, as after an ``expand``."""
    for axis in axes:
        if addresses.numel() and (addresses == addresses.narrow(axis, 0, 1)).all():
            addresses = addresses.narrow(axis, 0, 1)
    return addresses


def _spans_rows(addresses: Tensor, axis: int) -> bool:
    tags = tags_of(addresses)
    return bool(((tags != tags.amax(axis, keepdim=True)) & (tags != 0)).any())


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()
