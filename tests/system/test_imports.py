"""The package's parts import each other in one direction; only ``compat`` uses private names."""

import ast
import re

import torch

from helpers.paths import PACKAGE

# Lowest first. A part may import those of earlier rows, and none of its own row.
PACKAGE_ORDER = [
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
COMPILER_ORDER = ["ir", "tracing planning", "__init__"]


def imported_names(path):
    """The dotted name of all that the file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def imports_between_parts(package):
    """``(importer, imported, file name)``. A part is a module or a folder right in the package."""
    folder = PACKAGE.parent.joinpath(*package.split("."))
    files = {p: p.relative_to(folder).parts[0].removesuffix(".py") for p in folder.rglob("*.py")}
    for path, importer in files.items():
        for name in imported_names(path):
            if f"{name}.".startswith(f"{package}."):
                part = name.removeprefix(f"{package}.").partition(".")[0]
                yield importer, part if part in files.values() else "__init__", path.name


def against_the_order(imports, order):
    rank = {part: i for i, row in enumerate(order) for part in row.split()}
    return sorted((a, b, file) for a, b, file in imports if a != b and rank[a] <= rank[b])


def test_the_packages_import_each_other_in_one_direction():
    imports = set(imports_between_parts("rnncells"))
    assert ("backends", "compiler", "interpreter.py") in imports
    assert against_the_order(imports, PACKAGE_ORDER) == []


def test_tracing_and_planning_import_the_ir_and_not_each_other():
    imports = set(imports_between_parts("rnncells.compiler"))
    assert ("planning", "ir", "plan.py") in imports
    assert against_the_order(imports, COMPILER_ORDER) == []


def test_only_compat_reads_private_attributes_of_torchs_objects():
    objects = (torch.nn.LSTM(1, 1), torch.ones(1), torch.ones(1).untyped_storage())
    private = {name for x in objects for name in dir(x) if re.match("_[^_]", name)}
    private -= {"_apply", "_save_to_state_dict", "_load_from_state_dict"}  # made to be overridden
    private -= {"_conj", "_conj_physical", "_neg_view"}  # also operators, which the tracer lists
    found = []
    for file in PACKAGE.rglob("*.py"):
        text = file.read_text(encoding="utf-8")
        ours = re.findall(r"(?:def |self\.)(_\w+)(?=\(self|[:,].* = | = )", text)
        used = re.findall(r"""[."](_\w+)\b""", text) if file.parent.name != "compat" else []
        found += [(file.name, name) for name in used if name in private and name not in ours]
    assert found == []


def test_only_compat_names_private_parts_of_torch_and_triton():
    private = re.compile(r"\b(torch|triton)(\.\w+)*\._[a-zA-Z]|from (torch|triton)\S* import _")
    files = [file for file in PACKAGE.rglob("*.py") if file.parent.name != "compat"]
    assert [file.name for file in files if private.search(file.read_text("utf-8"))] == []
