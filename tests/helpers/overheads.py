"""Switches off work that torch and Triton's interpreter do for nobody, in the tests' process."""

import dataclasses
import functools


def skip_timing_of_guards(guards):
    """For a line in its log, Dynamo flushes the processor's caches after each compilation."""
    guards.profile_guard_manager = lambda *args: 0.0


def share_onnx_registry(registration):
    """Each export would list ONNX's operators anew, which takes half a second."""
    registry = registration.ONNXRegistry
    registry.from_torchlib = staticmethod(functools.cache(registry.from_torchlib))


def trim_interpreter(interpreter):
    """It makes each test for an overflow, and then ignores the result."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)


def _by_name(function):
    """A cache for a function of one of Triton's types, not all of which can be hashed."""
    known = {}

    @functools.wraps(function)
    def cached(kind):
        return (
            known[kind.name] if kind.name in known else known.setdefault(kind.name, function(kind))
        )

    return cached
