"""Builds the engine for Windows and tests it under Wine, with Windows' own Python and torch.

Needs micromamba, and Debian's wine and wine64. Arguments go to pytest, and then nothing else runs.
"""

from __future__ import annotations

import shlex
import sys
from pathlib import PureWindowsPath

from tools import variant

FOLDER = variant.ROOT / "build" / "windows"
SYSTEM, PREFIX = FOLDER / "root", FOLDER / "wine"
PYTHON = "3.11"
REQUIREMENTS = ("torch==2.13.0", "numpy<2.3", "--requirements=pyproject.toml", "--extra=dev")
# Zig runs on Linux, since under Wine it cannot lock the files of its cache.
BUILD = variant.with_zig("win-amd64") | {
    "CXXFLAGS": shlex.quote(f"-I{SYSTEM / 'include'}"),
    "LDFLAGS": shlex.quote(f"-L{SYSTEM / 'libs'}"),
}
WINE = {
    "WINEPREFIX": str(PREFIX),
    "WINEDEBUG": "-all",
    "WINEPATH": str(PureWindowsPath("Z:", SYSTEM, "Library", "bin")),
    "WINEDLLOVERRIDES": "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",  # Microsoft's own
    "KMP_AFFINITY": "disabled",  # else torch's OpenMP aborts
}
TIMED_ROWS = ("vad-step", "denoise", "forecast", "classifier")


def download() -> None:
    if not SYSTEM.exists():
        variant.run(
            *("micromamba", "create", "--quiet", "--yes", "--prefix", SYSTEM, "--platform=win-64"),
            *("--channel=conda-forge", f"python={PYTHON}", "vc14_runtime"),
        )
    variant.run(
        *(sys.executable, "-m", "uv", "pip", "install", "--quiet"),
        *("--target", SYSTEM / "Lib" / "site-packages", "--python-platform=windows"),
        *(f"--python-version={PYTHON}", *REQUIREMENTS),
    )


def prepare() -> str:
    """Gives a script that runs Windows' Python."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    download()
    if not PREFIX.exists():
        variant.run("wine", "winecfg", "-v", "win10", **WINE)
    settings = [f"{name}={value}" for name, value in WINE.items()]
    command = shlex.join(
        ["env", "-u", "PYTHONDONTWRITEBYTECODE", *settings, "wine", str(SYSTEM / "python.exe")]
    )
    launcher = FOLDER / "python"
    # Under Wine, Python does not start if one of its streams is a file.
    launcher.write_text(f'#!/bin/bash\nexec {command} "$@" </dev/null > >(cat) 2> >(cat >&2)\n')
    launcher.chmod(0o755)
    return str(launcher)


def main() -> None:
    python, tree = prepare(), variant.build("windows", **BUILD)
    variant.test(tree, python, sys.argv[1:] or variant.ENGINE_TESTS)
    if not sys.argv[1:]:
        variant.self_test(tree, python)
        race = ("-m", "bench.cpu", *TIMED_ROWS, "--seconds=0.5")
        variant.run(python, *race, cwd=tree, PYTHONIOENCODING="utf-8")


if __name__ == "__main__":
    main()
