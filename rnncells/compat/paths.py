"""Follows the paths by which Dynamo says where a graph's arguments come from.

A path, such as ``L['function'].weights['a']``, holds the user's names and keys. So it is only
parsed, and never run as code.
"""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

Getter = Callable[[Any], Any]
Scope = dict[str, Any]


def reader(paths: Sequence[str | None], scope: Scope) -> Callable[[Scope], list[Any]]:
    """A function from ``L`` to the paths' values, where ``G`` is ``scope``; None stays None.

    Raises ``ValueError`` or ``SyntaxError`` for a form that is not known.
    """
    numbers = {"None": 0, "G": 1, "L": 2}  # of the values; paths share those on their common start
    steps: list[tuple[Getter, int]] = []

    def number_of(node: ast.expr) -> int:
        if (text := ast.unparse(node)) not in numbers:
            getter, base = _last_step(node)
            steps.append((getter, number_of(base)))
            numbers[text] = len(numbers)
        return numbers[text]

    ends = [number_of(ast.parse(path or "None", mode="eval").body) for path in paths]

    def read(names: Scope) -> list[Any]:
        values = [None, scope, names]
        for getter, base in steps:
            values.append(getter(values[base]))
        return [values[i] for i in ends]

    return read


def _last_step(node: ast.expr) -> tuple[Getter, ast.expr]:
    """What gives this node's value from that of a shorter path, and that path."""
    match node:
        case ast.Attribute(base, name):
            return operator.attrgetter(name), base
        case ast.Subscript(base, key):
            return operator.itemgetter(ast.literal_eval(key)), base
        case ast.Call(ast.Name("getattr"), [base, ast.Constant(str(name))], []):
            return lambda owner: getattr(owner, name), base
        case ast.Call(ast.Name("type" | "dict" as name), [base], []):
            return (type if name == "type" else dict), base
        case ast.Call(ast.Attribute(base, "size"), [], []):
            return operator.methodcaller("size"), base
    raise ValueError(f"a path of an unknown form: {ast.unparse(node)}")
