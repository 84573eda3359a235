"""The dispatch mode that turns each of torch's operations into nodes as a step runs.

Its nodes are for the whole batch; ``rows.py`` then finds what each row computes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compat import dispatch
from rnncells.compat.trees import tree_leaves, tree_map_only
from rnncells.compiler.ir.checks import ERRORS, BadArgument, LargeInteger
from rnncells.compiler.ir.graph import Block, Node, Unfusable, apply, const, node
from rnncells.compiler.ir.operations import has, trunc
from rnncells.compiler.tracing import complex as complex_numbers
from rnncells.compiler.tracing.decompositions import COMPOSITES
from rnncells.compiler.tracing.draws import FILLS, SAMPLERS
from rnncells.compiler.tracing.elementwise import ELEMENTWISE_RULES
from rnncells.compiler.tracing.memory import Memory, order_of, without_repeats
from rnncells.compiler.tracing.primitives import PRIMITIVES
from rnncells.compiler.tracing.rows import MixesRows

_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_CONSTANTS = ("empty", "empty_strided", "zeros", "zero", "ones", "full", "scalar_tensor")
# On integers, these can give a result that is larger than their arguments.
_GROWING = ("add", "sub", "rsub", "mul", "pow", "addcmul", "sum", "mm", "bmm", "deposit")


class UnknownOperation(Unfusable):
    """The step calls an operation that does not fuse at any size."""


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


class Tracer(dispatch.DispatchMode):
    """``dtype`` is that of the graph. ``narrow`` is autocast's, which is traced as float32."""

    def __init__(self, batch: int, dtype: torch.dtype, narrow: torch.dtype | None) -> None:
        super().__init__()
        self.memory = Memory()
        self.draws: list[tuple[str, tuple[float, ...], torch.Size]] = []  # draw i is array -1 - i
        self.assertions: list[Tensor] = []  # each is true unless the loop is to raise
        self.batch, self.dtype, self._narrow = batch, dtype, narrow
        self._made: set[Tensor] = set()
        self._tested: dict[Tensor, Tensor] = {}  # by its ``all()``

    def declare(self, x: Tensor, op: str, array: int) -> None:
        """Makes ``x`` an input, a state or a parameter of the step."""
        value = node(op, x.numel() * (1 + x.is_complex()), blocks=[Block(array)])
        if is_integer(x.dtype) and x.dtype.itemsize > 2:
            value = self._exact(apply("copy", value), torch.int64)
        self.memory.hold(x, value, is_read_only=True)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For tensors that are bookkeeping, and not the step's operations."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
        if self._narrow and kwargs.get("dtype") == self._narrow:
            kwargs["dtype"] = torch.float32
        if dispatch.is_in_custom_function():
            raise UnknownOperation("it calls an autograd.Function, whose backward pass is its own")
        if func.namespace not in ("aten", "rnncells_trace") or "out" in kwargs:
            raise UnknownOperation(f"it calls {func}")
        if dispatch.is_composite(func):
            with self:  # a rule of ours called it, so the dispatcher has not decomposed it
                return dispatch.decompose(func, *args, **kwargs)
        try:
            return self._record(func, func.overloadpacket.__name__, args, kwargs)
        except NotImplementedError as reason:
            raise UnknownOperation(f"it calls {func}, and {reason}") from None
        except Unfusable as reason:
            if str(reason).startswith("it calls") or isinstance(reason, MixesRows):
                raise
            raise Unfusable(f"it calls {func}, and {reason}") from None

    def _record(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_view = func.is_view or name in _UNMARKED_VIEWS or torch.Tag.inplace_view in func.tags
        is_in_place = dispatch.is_in_place(func) and name.endswith("_")
        if is_in_place and not self.memory.may_change(args[0]):
            raise Unfusable("changes a tensor that it does not own")
        if is_view and name not in ("_conj", "_neg_view"):
            return self._view(func, name, args, kwargs)
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.pop("generator", None):
            raise NotImplementedError("has a generator of its own")
        result = self._compute(func, name.removesuffix("_") if is_in_place else name, args, kwargs)
        if is_view:  # it is a copy here, so a change to either would miss the other
            self.memory.protect(result), self.memory.protect(args[0])  # type: ignore[func-returns-value]
        if is_in_place:
            self.memory.write(args[0], self._cast(result, args[0].dtype).expand(args[0].shape))
            return args[0]
        count = dispatch.count_results(func)  # the others are for torch's own backward pass
        return (
            (result, *[torch.empty(0)] * (count - 1))
            if count > 1 and torch.is_tensor(result)
            else result
        )

    def _view(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if dispatch.overload_of(func) == "dtype":
            raise Unfusable("it reads one dtype's bits as another's")
        if name.startswith("as_strided") or name in ("set_", "resize_", "resize_as_"):
            raise NotImplementedError("depends on how a tensor lies in memory")
        named = dispatch.defaults_of(func)
        named |= dict(zip(named, args, strict=False)) | kwargs
        # A bound past the end leaves no trace in the graph, but would cut a larger batch.
        bounds = [abs(named.get(key) or 0) for key in ("start", "end", "split_size")]
        if (
            any(self.batch < n < 2**62 for n in bounds)
            and args[0].shape[named["dim"]] == self.batch
        ):
            raise MixesRows("it picks among the rows of the batch")
        result, x = func(*args, **kwargs), args[0]
        is_cut = name == "detach" and x not in self._made  # torch detaches a factory's result
        self._made.discard(x)
        if is_cut or x in self.memory.detached or not torch.is_grad_enabled():
            self.memory.detached.update(y for y in tree_leaves(result) if y is not x)
        return result

    def _compute(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of the operation, or of its twin that does not work in place."""
        if name.removeprefix("new_").removesuffix("_like") in _CONSTANTS:
            return self._constant(func, name, args, kwargs)
        if name in ("_to_copy", "copy", "fill"):
            is_cast = name == "_to_copy"
            source = (
                args[0] if is_cast else torch.as_tensor(args[1], dtype=_dtype_of(args[1], args[0]))
            )
            return self._cast(source, kwargs.get("dtype") or args[0].dtype, copies=is_cast)
        if name in FILLS and dispatch.is_in_place(func) and not any(map(torch.is_tensor, args[1:])):
            return self._draw(func, name, args)
        if name == "_assert_async":
            return self.assertions.append(self._tested.get(args[0], args[0]))
        is_complex = any(map(_is_complex, tree_leaves(args)))
        if is_complex and name in complex_numbers.BY_PARTS:
            with self:
                return complex_numbers.by_parts(func, args, kwargs)
        rule = complex_numbers.COMPLEX_RULES.get(name) if is_complex else None
        if rule := rule or COMPOSITES.get(name) or SAMPLERS.get(name):
            if dispatch.overload_of(func).endswith("reduce"):
                raise UnknownOperation(f"it calls {func}")
            with self:
                result = rule(*args, **kwargs)
            self._tested |= {result: args[0]} if name == "all" and not result.dim() else {}
            return result
        if name in PRIMITIVES and not is_complex:
            if dtype := kwargs.pop("dtype", None):
                args = [self._cast(args[0], dtype), *args[1:]]
            return self._fitted(name, PRIMITIVES[name](self.memory, *args, **kwargs))
        if (
            name in ELEMENTWISE_RULES
            and not is_complex
            and dispatch.overload_of(func) != "decimals"
        ):
            return self._fitted(name, self._elementwise(func, name, args, kwargs))
        raise UnknownOperation(f"it calls {func}")

    def _constant(self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        kind = name.removeprefix("new_").removesuffix("_like")
        value = {"ones": 1, "full": args[-1], "scalar_tensor": args[0]}.get(kind, 0)
        like = args[0] if kind == "zero" else func(*args, **kwargs)
        if like.is_complex():
            parts = [const(n, 1) for n in (complex(value).real, complex(value).imag)]
            real, imaginary = (self.memory.new(x, (), like.dtype.to_real()) for x in parts)
            with self:
                result = complex_numbers.join(real.expand(like.shape), imaginary)
        else:
            value = (
                torch.tensor(value, dtype=like.dtype).item() if is_integer(like.dtype) else value
            )
            number = const(bool(value) if like.dtype == torch.bool else value, like.numel())
            number = self._exact(number, like.dtype) if is_integer(like.dtype) else number
            result = self.memory.new(number, like.shape, like.dtype, order_of(like))
        self._made.add(result)
        return self._fitted(name, result)

    def _elementwise(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Tensor:
        small = tree_map_only(Tensor, lambda x: x.new_ones([1] * x.dim()), (args, kwargs))
        dtype = tree_leaves(func(*small[0], **small[1]))[0].dtype
        if name.startswith("bitwise") and dtype != torch.bool:
            raise NotImplementedError(f"gives {dtype}")
        if name == "nan_to_num":  # its defaults depend on the dtype
            most, given = torch.finfo(dtype).max, [*args[1:], None, None, None]
            defaults = zip((0, most, -most), given, strict=False)
            args = [args[0], *(a if b is None else b for a, b in defaults)]
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        whole = torch.broadcast_tensors(*tensors)
        order = order_of(max(whole, key=lambda x: without_repeats(x, x).numel()))
        nodes = {}
        for x, operand in zip(tensors, whole, strict=True):
            shrunk = self.memory.like(x, without_repeats(operand, *whole))
            nodes[x] = self.memory.read(shrunk, order)
        args, kwargs = tree_map_only(Tensor, nodes.__getitem__, (args, kwargs))
        value = ELEMENTWISE_RULES[name](*args, **kwargs)
        if is_integer(dtype) and name in ("div", "floor_divide", "remainder", "fmod"):
            value = _checked(value, apply("lt", apply("abs", value), math.inf), BadArgument)
        value = _truth(value) if dtype == torch.bool and name == "add" else value
        result = self.memory.new(value, shrunk.shape, dtype, order)
        if shrunk.shape == whole[0].shape:
            return result
        value = self.memory.read(result.expand(whole[0].shape), order)
        return self.memory.new(value, whole[0].shape, dtype, order)

    def _fitted(self, name: str, result: Tensor) -> Tensor:
        """The result, if the graph's one type can stand for its dtype."""
        dtype = result.dtype
        if dtype.to_real() == torch.float64 != self.dtype and result.dim():
            raise Unfusable(f"it gives {dtype} from {self.dtype} inputs")
        if is_integer(dtype) and (
            name in _GROWING or (name in ("neg", "abs") and dtype.itemsize < 4)
        ):
            self.memory.hold(result, self._exact(self.memory.read(result, order_of(result)), dtype))
        return result

    def _exact(self, x: Node, dtype: torch.dtype) -> Node:
        """An integer, checked to lie within its dtype and to be exact in the graph's."""
        most, own = (
            2 / torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps - 1,
            torch.iinfo(dtype),
        )
        low, high = max(own.min, -most), min(own.max, most)
        if x.op == "const" and low <= x.value <= high:
            return x
        if low == -high:
            return _checked(x, apply("le", apply("abs", x), high), LargeInteger)
        return _checked(x, apply("le", low, x) * apply("le", x, high), LargeInteger)

    def _cast(self, x: Tensor, dtype: torch.dtype, copies: bool = False) -> Tensor:
        """A graph computes in one precision: that of the step's input, or float32 if higher."""
        if x.dtype == dtype and not copies:
            return x
        if dtype.is_complex or x.is_complex():
            with self:
                real, imaginary = (x.real, x.imag) if x.is_complex() else (x, torch.zeros_like(x))
                parts = [part.to(dtype.to_real(), copy=True) for part in (real, imaginary)]
                if dtype == torch.bool:
                    return parts[0] | parts[1]
                return complex_numbers.join(*parts) if dtype.is_complex else parts[0]
        value = self.memory.read(x, order := order_of(x))
        if dtype.is_floating_point:
            if x.dtype not in (dtype, torch.bool) and dtype not in (self.dtype, torch.float32):
                raise Unfusable(f"it converts to {dtype}")
        elif x.dtype not in (dtype, torch.bool):
            whole = trunc(value) + 0 if x.is_floating_point() else value  # the sum makes -0 into 0
            value = _truth(value) if dtype == torch.bool else self._exact(whole, dtype)
        return self.memory.new(value, x.shape, dtype, order)

    def _draw(self, func: Any, name: str, args: Sequence[Any]) -> Tensor:
        x = args[0]
        if x.is_complex() or (name == "random" and (len(args) < 2 or args[-1] is None)):
            raise NotImplementedError(f"draws {x.dtype}")
        numbers = tuple(args[1:]) or ((0.5,) if name == "bernoulli" else ())
        func(x.new_empty(0), *numbers)  # torch checks the numbers
        self.draws.append((f"{name}_", numbers, x.shape))
        value = node("load", x.numel(), blocks=[Block(-len(self.draws))])
        return self.memory.new(value, x.shape, x.dtype)


def _is_complex(x: Any) -> bool:
    return x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex)


def _dtype_of(source: Any, target: Tensor) -> torch.dtype:
    return source.dtype if isinstance(source, Tensor) else target.dtype


def _truth(x: Node) -> Node:
    return x if has(x, "truth") else apply("eq", apply("eq", x, 0), 0)


def _checked(x: Node, ok: Node, error: type) -> Node:
    return node("check", x.width, [x, ok], value=ERRORS.index(error))
