"""Dispatch modes, operators and fake tensors: what the tracer and export need of torch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rnncells.compat.probes import optional, required
from rnncells.compat.trees import tree_leaves

_Mode = required("torch.utils._python_dispatch:TorchDispatchMode", object)
_push_mode = required("torch._C:_push_on_torch_dispatch_stack")
_pop_mode = required("torch._C:_pop_torch_dispatch_stack")
_has_kernel = required("torch._C:_dispatch_has_kernel_for_dispatch_key")
_COMPOSITE = required("torch._C:DispatchKey.CompositeImplicitAutograd")
_is_forward_grad_enabled = required("torch._C:_is_fwd_grad_enabled", lambda: False)
_HigherOrderOperator = required("torch._ops:HigherOrderOperator")
_OPERATORS = (required("torch._ops:OpOverload"), required("torch._ops:OpOverloadPacket"))
set_grad_enabled = required("torch._C:_set_grad_enabled")

# torch.distributions tests its arguments with the first. Without these, such a step does not fuse.
IS_ALL_TRUE = "_is_all_true"
assert_later = optional("torch:_assert_async")

assume = optional("torch:_check", lambda fact: None)  # tells Dynamo a fact about a symbol

# Attributes that the functions below read.
required("torch:ops.aten.add.Tensor._op_dk")
required("torch:ops.aten.add.Tensor._schema")
required("torch:ops.aten.add.Tensor._overloadname")
required("torch:Tensor._version")
required("torch:UntypedStorage._cdata")

_FakeTensor = optional("torch._subclasses.fake_tensor:FakeTensor", ())
_FakeTensorMode = required("torch._subclasses.fake_tensor:FakeTensorMode")
_python_dispatcher = required("torch._C:_EnablePythonDispatcher")  # it takes symbolic sizes
_is_fake = required("torch._subclasses.fake_tensor:is_fake", lambda x: False)
_active_fake_mode = required("torch._guards:active_fake_mode")
_count_function_modes = required("torch._C:_len_torch_function_stack")
_push_function_mode = required("torch._C:_push_on_torch_function_stack")
_pop_function_mode = required("torch._C:_pop_torch_function_stack")


class DispatchMode(_Mode):  # type: ignore[misc, valid-type]
    """A dispatch mode for one thread.

    torch's own also sets a flag for the whole process, which two threads would leave set.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo

    def __enter__(self) -> Any:
        _push_mode(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _pop_mode(None)


def is_composite(operator: Any) -> bool:
    """Whether torch defines the operator in terms of others."""
    return bool(_has_kernel(operator.name(), _COMPOSITE))


def decompose(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a composite operator's definition."""
    return operator._op_dk(_COMPOSITE, *args, **kwargs)


def is_in_place(operator: Any) -> bool:
    return hasattr(operator, "_schema") and bool(operator._schema.is_mutable)


def defaults_of(operator: Any) -> dict[str, Any]:
    """Each argument's name and default, in order."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def count_results(operator: Any) -> int:
    return len(operator._schema.returns)


def overload_of(operator: Any) -> str:
    return str(operator._overloadname)


def is_operator(target: Any) -> bool:
    return isinstance(target, _OPERATORS)


def is_higher_order(target: Any) -> bool:
    return isinstance(target, _HigherOrderOperator)


def is_in_custom_function() -> bool:
    """Whether the ``forward`` of an ``autograd.Function`` is running."""
    return not _is_forward_grad_enabled()


def count_function_results(call: Any) -> int:
    """Of the ``autograd.Function`` that has this ``grad_fn``; zero if torch does not say."""
    return len(getattr(call, "_input_metadata", ()))


def version_of(x: Tensor) -> int:
    """Counts the tensor's changes in place."""
    return x._version


def memory_of(x: Tensor) -> int:
    """The same for all views of a tensor, even of a fake one."""
    return x.untyped_storage()._cdata


def is_fake(x: Any) -> bool:
    return isinstance(x, _FakeTensor) or bool(_is_fake(x))


@contextlib.contextmanager
def on_fakes(examples: Any) -> Iterator[None]:
    """For a trial of operations on these fake tensors, which leaves no guard and saves nothing."""
    modes = [x.fake_mode for x in tree_leaves(examples) if isinstance(x, _FakeTensor)]
    mode = modes[0] if modes else _FakeTensorMode()
    with contextlib.ExitStack() as stack, torch.no_grad(), mode, _python_dispatcher():
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.suppress_guards())
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        yield


@contextlib.contextmanager
def new_fakes(size: int) -> Iterator[Any]:
    """New tensors are fake, and unknown to any compilation. Gives a symbol that has this value."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    symbols = ShapeEnv()
    symbol = symbols.create_symbol(size, torch._dynamo.source.ConstantSource("size"))
    with torch.no_grad(), _FakeTensorMode(shape_env=symbols), _python_dispatcher():
        yield symbols.create_symintnode(symbol, hint=size)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides work on fake tensors from the export that is under way."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    modes = [_pop_function_mode() for _ in range(_count_function_modes())]
    try:
        with disable_proxy_modes_tracing(), contextlib.ExitStack() as stack:
            fake_mode = _active_fake_mode()
            if fake_mode is not None and fake_mode.shape_env is not None:
                stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
            yield
    finally:
        for mode in reversed(modes):
            _push_function_mode(mode)
