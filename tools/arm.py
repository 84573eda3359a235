"""Cross-compiles the engine for aarch64 and runs its tests under QEMU, with real Python and torch.

Needs Debian's qemu-user, g++-aarch64-linux-gnu and mmdebstrap. Arguments go to pytest.
"""

from __future__ import annotations

import os
import shlex
import sys

from tools import variant

FOLDER = variant.ROOT / "build" / "arm"
SYSTEM, PACKAGES = FOLDER / "root", FOLDER / "site"
DEBIAN, PYTHON = "bookworm", "3.11"  # the second is the first's
REQUIREMENTS = ("torch==2.13.0", "numpy", "networkx", "pytest", "pytest-xdist", "hypothesis")
# With sdot and bfdot, and with neither. The options only spare QEMU slow work.
NEW_CORE, OLD_CORE = "max,sve=off,sme=off,pauth=off", "cortex-a72"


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


def main() -> None:
    python, headers = prepare(), shlex.quote(str(SYSTEM / "usr" / "include"))
    tree = variant.build(
        "arm",
        RNNCELLS_BUILDS="portable",
        _PYTHON_HOST_PLATFORM="linux-aarch64",
        # Part of the compiler's name, so that Arm's Python.h is found before this machine's.
        CXX=f"aarch64-linux-gnu-g++ -I{headers}/python{PYTHON} -idirafter {headers}",
    )
    variant.test(tree, python, sys.argv[1:] or variant.ENGINE_TESTS)


if __name__ == "__main__":
    main()
