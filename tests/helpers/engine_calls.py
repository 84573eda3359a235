"""Shows which calls reach the CPU engine, and with what."""

import contextlib
import types
from unittest import mock

from rnncells.backends import cpu


@contextlib.contextmanager
def _watching(name, note):
    real, seen = cpu.engine(), []

    def watched(*args):
        result = getattr(real, name)(*args)
        seen.append(note(args, result))
        return result

    engine = types.SimpleNamespace(**vars(real) | {name: watched})
    with mock.patch.object(cpu, "engine", lambda: engine):
        yield seen


def shortcut_calls():
    """Gives a list that says, for each try of the shortcut, whether the engine took the call."""
    return _watching("run_stack", lambda args, result: result is not None)


def step_calls():
    """Gives a list that says, for each single step in either pass, whether the engine took it."""
    return _watching("run_step", lambda args, result: result is not None)


def prepared_calls():
    """Gives a list that says, for each pass of a prepared loop, whether the engine took it."""
    return _watching("run_prepared", lambda args, result: result is not None)


def operand_types():
    """Gives a list with the input's dtype and the first weight's, for each single program."""

    def note(args, result):
        x, weight = args[2][0], args[3][0]
        return x.dtype, weight.codes.dtype if hasattr(weight, "codes") else weight.dtype

    return _watching("run", note)
