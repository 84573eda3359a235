"""Builds the engine another way, in a copy of the tree, and runs its tests there."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD_FILES = ("CHANGELOG.md", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py")

# Pytest's arguments for the tests that run the engine in its own right.
ENGINE_TESTS = [
    "tests/backends/test_bfloat16_and_int8.py",
    "tests/backends/test_cpu_engine.py",
    "tests/backends/test_cpu_tiles.py",
    "tests/backends/test_shaped_engine.py",
    "tests/cells/test_dense.py",
    "tests/compiler/test_operations.py",
    "tests/nn/test_layers.py",
    "tests/nn/test_torch_cells.py",
    "tests/properties/test_random_programs.py",
    "tests/properties/test_random_steps.py",
    "tests/runtime/test_masks.py",
    "tests/runtime/test_resized_storage.py",
    "tests/runtime/test_shortcut.py",
]
# -k also matches the names of folders, and tests/compiler must stay in.
NOT_THE_ENGINE = "reference or interpreter or triton or cuda or (compile and not compiler)"


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def run(*command: str | Path, cwd: Path = ROOT, **environment: str) -> None:
    """Ends the script if the command fails."""
    status = subprocess.call(command, cwd=cwd, env=os.environ | environment)
    require(status == 0, f"failed with status {status}: {' '.join(map(str, command))}")


def with_zig(platform: str) -> dict[str, str]:
    """The environment in which setup.py makes every library for this platform."""
    return {"_PYTHON_HOST_PLATFORM": platform, "CXX": "ziglang", "RNNCELLS_BUILDS": "all"}


def copy(name: str) -> Path:
    """The copy, under ``build/``. Its object files are kept from one run to the next."""
    tree = ROOT / "build" / name / "tree"
    ignore = shutil.ignore_patterns("*.so", "*.pyd")
    for folder in ("rnncells", "tests", "examples", "bench"):
        shutil.rmtree(tree / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, tree / folder, ignore=ignore)
    for file in BUILD_FILES:
        shutil.copy2(ROOT / file, tree)
    return tree


def build(name: str, **environment: str) -> Path:
    """The copy, with the engine built in place."""
    tree = copy(name)
    run(sys.executable, "setup.py", "--quiet", "build_ext", "--inplace", cwd=tree, **environment)
    return tree


def test(tree: Path, python: str | Path, arguments: list[str], **environment: str) -> None:
    """Runs pytest on the copy. A ``-k`` or ``-n`` among the arguments replaces the one here."""
    options = ("-q", "-n", "2", "-k", f"not ({NOT_THE_ENGINE})")
    run(python, "-m", "pytest", *options, *arguments, cwd=tree, PYTHONPATH=str(tree), **environment)


def self_test(
    folder: Path, python: str | Path, has_engine: bool = True, **environment: str
) -> None:
    """Runs ``python -m rnncells`` in this folder, and checks which back end it ran."""
    done = subprocess.run(
        [python, "-W", "always", "-m", "rnncells"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": ""} | environment,
        capture_output=True,
        text=True,
    )
    print(done.stdout + done.stderr, flush=True)
    require(done.returncode == 0, "the self-test failed")
    backend = "cpu" if has_engine else "reference"
    require(re.search(f"LSTM +{backend} +matches", done.stdout), f"{backend} did not run")
    said = done.stderr.count("without its CPU engine")
    require(said == (0 if has_engine else 1), f"it said {said} times that the engine is missing")
