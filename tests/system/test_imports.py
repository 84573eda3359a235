"""The parts of the package import each other in one direction only."""

import ast

from helpers.paths import PACKAGE

# Lowest first. A part may import those of earlier rows.
ORDER = [
    "version",
    "compat",
    "compiler",
    "backends",
    "runtime",
    "capture",
    "cells",
    "nn loops inspection",
    "weights testing",
    "interop",
    "__init__",
    "__main__",
]
RANK = {part: rank for rank, row in enumerate(ORDER) for part in row.split()}


def imported_parts(path):
    """Of every import in the file, those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                root, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if root == "rnncells":
                    yield part if part in RANK else "__init__"


def test_imports_point_one_way():
    edges = {
        (path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part, path.name)
        for path in PACKAGE.rglob("*.py")
        for part in imported_parts(path)
    }
    assert ("backends", "compiler", "interpreter.py") in edges
    assert [(a, b, file) for a, b, file in edges if a != b and RANK[a] <= RANK[b]] == []
