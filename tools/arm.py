"""Cross-compiles the engine for aarch64 and runs its tests under QEMU, with real Python and torch.

Needs Debian's qemu-user, g++-aarch64-linux-gnu, llvm-19 and mmdebstrap. Any arguments go to
pytest, which then runs once: on Clang's build, and on the processor that QEMU_CPU may name.
"""

from __future__ import annotations

import os
import shlex
import sys
from pathlib import Path

from tools import arm_loops, variant

FOLDER = variant.ROOT / "build" / "arm"
SYSTEM, PACKAGES = FOLDER / "root", FOLDER / "site"
DEBIAN, PYTHON = "bookworm", "3.11"  # the second is the first's
REQUIREMENTS = ("torch==2.13.0", "numpy", "networkx", "pytest", "pytest-xdist", "hypothesis")
# With sdot and bfdot, and with neither. The options only spare QEMU slow work.
NEW_CORE, OLD_CORE = "max,sve=off,sme=off,pauth=off", "cortex-a72"

# Clang's build, which wheels have, gets TESTS. GCC's gets TILE_TESTS, on both cores.
TILE_TESTS = [
    "tests/backends/test_cpu_tiles.py",
    "tests/backends/test_cpu_engine.py::test_elementwise_operations_over_their_whole_range",
]
TESTS = [
    "tests/backends/test_cpu_tiles.py",
    "tests/backends/test_cpu_engine.py",
    "tests/backends/test_bfloat16_and_int8.py",
    "tests/backends/test_shaped_engine.py::test_float32_with_more_rows_than_lanes",
]
# The largest layers, each size's unmasked run, and a long call that has a time limit.
TOO_SLOW = "tanh-sizes3 or (every_size and False) or daemon_thread"


def download() -> None:
    if not SYSTEM.exists():
        include = "--include=python3,libpython3-dev,libgomp1,libstdc++6"
        variant.run("mmdebstrap", "--variant=extract", "--arch=arm64", include, DEBIAN, SYSTEM)
    variant.run(
        *(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", PACKAGES),
        *("--python-platform=aarch64-manylinux_2_28", f"--python-version={PYTHON}", *REQUIREMENTS),
    )


def describe_the_processor() -> None:
    """torch crashes on the host's description, so QEMU's root gets that of an old Arm core."""
    core = (
        "Features\t: fp asimd cpuid\n"
        "CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
        "CPU part\t: 0xd08\nCPU revision\t: 3\n\n"
    )
    files = {
        "proc/cpuinfo": "".join(f"processor\t: {i}\n{core}" for i in range(os.cpu_count() or 1)),
        "sys/devices/system/cpu/cpu0/regs/identification/midr_el1": "0x00000000410fd083\n",
    }
    for name, text in files.items():
        (SYSTEM / name).parent.mkdir(parents=True, exist_ok=True)
        (SYSTEM / name).write_text(text)


def write_launcher() -> str:
    """A script that Python takes for ``sys.executable``, so that child processes are emulated."""
    system, launcher = shlex.quote(str(SYSTEM)), FOLDER / "python"
    launcher.write_text(
        "#!/bin/sh\n"
        "unset PYTHONDONTWRITEBYTECODE\n"  # compiling torch's modules takes minutes under QEMU
        f'export PYTHONHOME={system}/usr PYTHONPATH="$PYTHONPATH":{shlex.quote(str(PACKAGES))}\n'
        f'export QEMU_CPU="${{QEMU_CPU:-{NEW_CORE}}}"\n'
        f'exec qemu-aarch64 -L {system} -0 "$0" {system}/usr/bin/python3 "$@"\n'
    )
    launcher.chmod(0o755)
    return str(launcher)


def prepare() -> str:
    """Gives a script that runs Arm's Python."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    download()
    describe_the_processor()
    return write_launcher()


def build(name: str, compiler: str) -> Path:
    headers = shlex.quote(str(SYSTEM / "usr" / "include"))
    return variant.build(
        f"arm/{name}",
        RNNCELLS_BUILDS="portable",
        _PYTHON_HOST_PLATFORM="linux-aarch64",
        CXX=compiler,
        CXXFLAGS=f"-I{headers}/python{PYTHON} -idirafter {headers}",
    )


def main() -> None:
    python, by_clang = prepare(), build("clang", "ziglang")
    if sys.argv[1:]:
        return variant.test(by_clang, python, sys.argv[1:])
    arm_loops.main()
    options = ["-n", "0", "-k", f"not ({variant.NOT_THE_ENGINE} or {TOO_SLOW})"]
    variant.test(by_clang, python, [*options, *TESTS], QEMU_CPU=NEW_CORE)
    by_gcc = build("gcc", "aarch64-linux-gnu-g++")
    for core in (NEW_CORE, OLD_CORE):
        variant.test(by_gcc, python, [*options, *TILE_TESTS], QEMU_CPU=core)


if __name__ == "__main__":
    main()
