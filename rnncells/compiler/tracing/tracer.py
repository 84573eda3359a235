"""The dispatch mode that turns each of torch's operations into nodes as a step runs.

Its nodes are for the whole batch; ``rows.py`` then finds what each row computes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rnncells.compat import dispatch
from rnncells.compat.trees import tree_leaves
from rnncells.compiler.ir.graph import Block, Unfusable, apply, node
from rnncells.compiler.tracing.decompositions import COMPOSITES
from rnncells.compiler.tracing.decompositions import complex as complex_numbers
from rnncells.compiler.tracing.draws import FILLS, SAMPLERS, Draw
from rnncells.compiler.tracing.memory import Memory, order_of
from rnncells.compiler.tracing.primitives import PRIMITIVES
from rnncells.compiler.tracing.rows import MixesRows
from rnncells.compiler.tracing.values import Values, is_elementwise, is_integer

Args = Sequence[Any]
Keywords = dict[str, Any]

_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_CONSTANTS = ("empty", "empty_strided", "zeros", "zero", "ones", "full", "scalar_tensor")
# These take a dtype, to which they convert their operand, and which their result has.
_REDUCTIONS = ("sum", "nansum", "mean", "prod", "cumsum", "cumprod", "norm", "linalg_vector_norm")
_NO_END = 2**62  # from here on, a slice's bound stands for none


class UnknownOperation(Unfusable):
    """The step calls an operation that does not fuse at any size."""


class Tracer(dispatch.DispatchMode):
    """``dtype`` is that of the graph. ``narrow`` is autocast's, which is traced as float32.

    While one of its methods runs, torch's operations are not traced, except inside ``with self``.
    """

    def __init__(self, batch: int, dtype: torch.dtype, narrow: torch.dtype | None) -> None:
        super().__init__()
        self.memory = Memory()
        self.draws: list[Draw] = []  # for the whole batch; draw i is array -1 - i
        self.assertions: list[Tensor] = []  # each is true unless the loop is to raise
        self.batch, self.dtype, self._narrow = batch, dtype, narrow
        self._values = Values(self.memory, dtype)
        self._new_constants: set[Tensor] = set()
        self._operands_of_all: dict[Tensor, Tensor] = {}  # ``x``, by ``x.all()``

    def declare(self, x: Tensor, op: str, array: int) -> None:
        """Makes ``x`` an input, a state or a parameter of the step."""
        value = node(op, x.numel() * (1 + x.is_complex()), blocks=[Block(array)])
        if is_integer(x.dtype) and x.dtype.itemsize > 2:
            value = self._values.exact(apply("copy", value), torch.int64)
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
        self, func: Any, types: Any, args: Args = (), kwargs: Keywords | None = None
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
        except TypeError as error:  # a rule is found by name, and may not take every overload
            raise UnknownOperation(f"it calls {func} with arguments that are not fused") from error
        except Unfusable as reason:
            if str(reason).startswith("it calls") or isinstance(reason, MixesRows):
                raise
            raise Unfusable(f"it calls {func}, and {reason}") from None

    def _record(self, func: Any, name: str, args: Args, kwargs: Keywords) -> Any:
        is_in_place = dispatch.is_in_place(func) and name.endswith("_")
        if is_in_place and not self.memory.may_change(args[0]):
            raise Unfusable("changes a tensor that it does not own")
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.pop("generator", None):
            raise NotImplementedError("has a generator of its own")
        if name == "_conj":  # torch only sets a flag on a view
            return self._copy_for_view(args[0], self._compute(func, name, args, kwargs))
        if func.is_view or name in _UNMARKED_VIEWS or torch.Tag.inplace_view in func.tags:
            return self._view(func, name, args, kwargs)
        if is_in_place:
            self._assign(args[0], self._compute(func, name.removesuffix("_"), args, kwargs))
            return args[0]
        result = self._compute(func, name, args, kwargs)
        if isinstance(result, Tensor) and (others := dispatch.count_results(func) - 1):
            return result, *[torch.empty(0)] * others  # only torch's own backward pass reads them
        return result

    def _assign(self, x: Tensor, source: Tensor) -> None:
        if source.dtype != x.dtype:
            source = self._converted(source, x.dtype)
        self.memory.write(x, self.memory.like(source, source.expand(x.shape)))

    def _copy_for_view(self, x: Tensor, copy: Tensor) -> Tensor:
        """For a copy where torch has a view: a change to either would miss the other."""
        self.memory.protect(x)
        self.memory.protect(copy)
        return copy

    def _view(self, func: Any, name: str, args: Args, kwargs: Keywords) -> Any:
        x = args[0]
        if dispatch.overload_of(func) == "dtype":
            raise Unfusable("it reads one dtype's bits as another's")
        if name.startswith(("as_strided", "resize_")) or name in ("set_", "_neg_view"):
            raise NotImplementedError("depends on how a tensor lies in memory")
        named = dispatch.defaults_of(func)
        named |= dict(zip(named, args, strict=False)) | kwargs
        for bound in filter(None, map(named.get, ("start", "end", "split_size"))):
            self._check_reach(x, named["dim"], abs(bound))
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if name != "view" or x.is_contiguous():
                raise
            with self:  # a rule's result may lie otherwise in memory than torch's own
                return self._copy_for_view(x, x.contiguous()).view(args[1])
        is_cut = name == "detach" and x not in self._new_constants  # torch detaches those itself
        self._new_constants.discard(x)
        if is_cut or x in self.memory.detached or not torch.is_grad_enabled():
            self.memory.detached.update(y for y in tree_leaves(result) if y is not x)
        return result

    def _check_reach(self, x: Tensor, dim: int, bound: int) -> None:
        """A bound past the end of the batch leaves no trace in the graph, but cuts a larger one."""
        if 1 < self.batch < bound < _NO_END and x.shape[dim] == self.batch:
            raise MixesRows("it picks among the rows of the batch")

    def _compute(self, func: Any, name: str, args: Args, kwargs: Keywords) -> Any:
        """The result of the operation, or of its twin that does not work in place."""
        kind = name.removeprefix("new_").removesuffix("_like")
        if kind in _CONSTANTS:
            return self._constant(func, kind, args, kwargs)
        if name in FILLS and dispatch.is_in_place(func) and not any(map(torch.is_tensor, args[1:])):
            return self._draw(func, name, args[0], tuple(args[1:]))
        if name in _REDUCTIONS and (dtype := kwargs.pop("dtype", None)):
            result = self._by_rule(func, name, [self._converted(args[0], dtype), *args[1:]], kwargs)
            return self._converted(result, dtype) if is_integer(dtype) else result
        match name:
            case "_to_copy":
                return self._converted(args[0], kwargs.get("dtype") or args[0].dtype)
            case "copy" | "fill":
                return self._filled(*args[:2])
            case "_assert_async":  # row by row, or the rows would seem to meet in ``all``
                test: Tensor = args[0]
                return self.assertions.append(self._operands_of_all.get(test, test))
            case "doubles":  # torch draws these in float64, whatever its operand's dtype
                return self._input(Draw("uniform_", (), args[0].shape, torch.float64), args[0])
            case "reach":
                return self._check_reach(*args)
        result = self._by_rule(func, name, args, kwargs)
        if name == "all" and not result.dim():
            self._operands_of_all[result] = args[0]
        return result

    def _by_rule(self, func: Any, name: str, args: Args, kwargs: Keywords) -> Any:
        is_complex = any(map(complex_numbers.is_complex, tree_leaves(args)))
        rule: Callable[..., Any] | None = COMPOSITES.get(name) or SAMPLERS.get(name)
        if is_complex:
            rule = complex_numbers.RULES.get(name, rule)
        if rule is not None:
            with self:
                return rule(*args, **kwargs)
        if name in PRIMITIVES and not is_complex:
            result = PRIMITIVES[name](self.memory, *args, **kwargs)
            return self._values.fitted(name, result) if isinstance(result, Tensor) else result
        if is_elementwise(name) and not is_complex:
            return self._values.elementwise(func, name, args, kwargs)
        raise UnknownOperation(f"it calls {func}" + " on complex numbers" * is_complex)

    def _constant(self, func: Any, kind: str, args: Args, kwargs: Keywords) -> Tensor:
        number = {"ones": 1, "full": args[-1], "scalar_tensor": args[0]}.get(kind, 0)
        result = self._full_like(args[0] if kind == "zero" else func(*args, **kwargs), number)
        self._new_constants.add(result)
        if kind.startswith("empty") and result.numel():
            self.memory.mark_unwritten(result)
        return result

    def _full_like(self, like: Tensor, number: Any) -> Tensor:
        if not like.numel():  # nothing can read it
            return like
        if not like.is_complex():
            return self._values.constant(number, like)
        parts = [self._values.constant(n, like.real) for n in (number.real, number.imag)]
        with self:
            return complex_numbers.join(*parts)

    def _filled(self, like: Tensor, source: Any) -> Tensor:
        """A tensor of this shape and dtype, with the numbers of ``source``."""
        if not isinstance(source, Tensor):
            return self._full_like(like, source)
        return self._converted(self.memory.like(source, source.expand(like.shape)), like.dtype)

    def _converted(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if not (dtype.is_complex or x.is_complex()):
            return self._values.converted(x, dtype)
        with self:
            return complex_numbers.converted(x, dtype)

    def _draw(self, func: Any, name: str, x: Tensor, numbers: tuple[Any, ...]) -> Tensor:
        """The numbers that fill ``x``, as an input. torch draws them in the order of its memory."""
        if x.is_complex() or (name == "normal" and not x.is_contiguous()):
            raise NotImplementedError("fills a complex or transposed tensor")
        if name == "random" and not _are_within(numbers, self._values.largest_integer):
            raise NotImplementedError("may draw an integer that is too large for the loop's dtype")
        func(x.new_empty(0), *numbers)  # torch checks the numbers
        own_dtype = x.dtype if x.is_floating_point() and x.dtype != self.dtype else None
        shape = tuple(x.shape[axis] for axis in order_of(x))
        return self._input(Draw(f"{name}_", numbers, shape, own_dtype), x)

    def _input(self, draw: Draw, like: Tensor) -> Tensor:
        self.draws.append(draw)
        value = node("load", like.numel(), blocks=[Block(-len(self.draws))])
        return self.memory.new(value, like.shape, like.dtype, order_of(like))


def _are_within(bounds: Sequence[int | None], limit: float) -> bool:
    return bool(bounds) and all(n is not None and abs(n) <= limit for n in bounds)
