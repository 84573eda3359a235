"""What a step tests while it runs, and the errors for a test that fails."""

from __future__ import annotations

from collections.abc import Sequence


class CheckFailed(Exception):
    """The plain loop would raise here, or would compute with integers that a graph cannot hold."""


class BadIndex(CheckFailed, IndexError):
    def __str__(self) -> str:
        return "an index in the step is out of range"


class BadArgument(CheckFailed, RuntimeError):
    def __str__(self) -> str:
        return (
            "an operation in the step got a value that it does not take, such as a negative "
            "probability or a singular matrix; call the step in a Python loop to see which"
        )


class LargeInteger(CheckFailed, OverflowError):
    def __str__(self) -> str:
        return (
            "an integer in the step leaves its dtype's range, or that of a compiled or exported "
            "loop, which is 2**24 in float32 and 2**53 in float64"
        )


ERRORS = (BadIndex, BadArgument, LargeInteger)  # the ``value`` of a check is its place here


def raise_first(failures: Sequence[float]) -> None:
    """Takes a count for each kind. A large integer comes first, since it may cause the others."""
    for error, count in zip(ERRORS[::-1], failures[::-1], strict=True):
        if count:
            raise error
