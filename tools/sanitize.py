"""Runs the engine's tests under AddressSanitizer and UBSan. Needs Linux and GCC."""

from __future__ import annotations

import argparse
import os
import shlex
import subprocess
import sys

from rnncells.backends import cpu
from tools import variant

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
SHORT_TESTS = [
    "tests/nn/test_layers.py",
    "tests/runtime/test_masks.py",
    "tests/runtime/test_skipped_steps.py",
    "tests/runtime/test_stepping.py",
    "tests/backends/test_bfloat16_and_int8.py",
    "tests/backends/test_shaped_engine.py",
]
OPTIONS = {
    "detect_leaks": 0,  # Python and torch leave much behind at exit
    "allocator_may_return_null": 1,
    "malloc_fill_byte": 0xFF,  # NaN in every floating-point type, for all of torch's tensors
    "max_malloc_fill_size": 1 << 28,
    "malloc_context_size": 2,
    "max_redzone": 2048,
}


def library(name: str) -> str:
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    return subprocess.check_output(command, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--short", action="store_true", help="one instruction set, fewer tests")
    options, arguments = parser.parse_known_args()
    builds, tests, optimization = "all", variant.ENGINE_TESTS, "-O1"
    if options.short:
        builds, optimization = cpu.builds()[0], "-O0"  # these tests are quicker than the build
        tests = [*SHORT_TESTS, "-k", f"cpu-{builds} or starts_as_nan"]
    header = variant.ROOT / "rnncells/csrc/cpu/sanitizer.h"
    tree = variant.build(
        "sanitize",
        RNNCELLS_BUILDS=builds,
        CXXFLAGS=f"{optimization} -g1 -w {SANITIZERS} -include {shlex.quote(str(header))}",
        LDFLAGS=SANITIZERS,
    )
    variant.test(
        tree,
        sys.executable,
        # A report goes to the process's stderr, where pytest's usual capture would lose it.
        ["--capture=sys", *(arguments or ["tests/system/test_sanitizer.py", *tests])],
        # Python itself is not sanitized. libstdc++ must be there for ASan to intercept `throw`.
        LD_PRELOAD=f"{library('libasan.so')} {library('libstdc++.so')}",
        ASAN_OPTIONS=":".join(f"{name}={value}" for name, value in OPTIONS.items()),
        UBSAN_OPTIONS="print_stacktrace=1",
        RNNCELLS_SANITIZED="1",
    )


if __name__ == "__main__":
    main()
