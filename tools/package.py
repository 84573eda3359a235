"""Builds packages into ``dist/``, and installs and self-tests each outside the checkout."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

from tools import arm, variant, windows
from tools.variant import ROOT, require, run

DIST = ROOT / "dist"
BUILD = (sys.executable, "-m", "build", "--quiet", "--no-isolation")
METADATA = re.compile(r"rnncells[^/]*\.(dist|egg)-info/.*|PKG-INFO|setup\.cfg")
X86_BUILDS = ("avx512", "avx2", "portable")


def tracked_files() -> set[str]:
    listing = subprocess.check_output(["git", "ls-files", "rnncells"], cwd=ROOT, text=True)
    return set(listing.splitlines())


def compare(archive: Path, names: list[str], expected: set[str]) -> None:
    found = {name for name in names if not (METADATA.fullmatch(name) or name.endswith("/"))}
    complaint = f"lacks {sorted(expected - found)} and has the strays {sorted(found - expected)}"
    require(found == expected, f"{archive.name} {complaint}")


def make_sdist() -> Path:
    for old in DIST.glob("*.tar.gz"):
        old.unlink()
    run(*BUILD, "--sdist")
    (sdist,) = DIST.glob("*.tar.gz")
    with tarfile.open(sdist) as tar:
        names = [member.name.partition("/")[2] for member in tar if member.isfile()]
    compare(sdist, names, {*tracked_files(), *variant.BUILD_FILES})
    return sdist


def make_wheel(name: str, libraries: list[str], **environment: str) -> Path:
    """Builds in the copy of the tree with this name, and compares the wheel's files with git's."""
    print(f"== {name}", flush=True)
    tree = variant.copy(name)
    for old in (*tree.glob("dist"), *tree.glob("build/lib.*")):  # it may hold files since deleted
        shutil.rmtree(old)
    run(*BUILD, "--wheel", cwd=tree, **environment)
    (wheel,) = tree.glob("dist/*-cp310-abi3-*.whl")
    expected = {file for file in tracked_files() if not file.startswith("rnncells/csrc/cpu/")}
    expected |= {f"rnncells/backends/cpu/_{library}" for library in libraries}
    with zipfile.ZipFile(wheel) as archive:
        compare(wheel, archive.namelist(), expected)
    return wheel


def audited(wheel: Path) -> Path:
    """The wheel, tagged for the oldest Linux that its libraries run on."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for patchelf
    run("auditwheel", "repair", "--wheel-dir", wheel.parent, wheel, PATH=path)
    (repaired,) = wheel.parent.glob("*manylinux*.whl")
    return repaired


def release(wheel: Path, python: str) -> None:
    """Puts the wheel into ``dist/`` once it has passed the self-test."""
    platform = wheel.stem.rpartition("-")[2].partition(".")[0]
    with tempfile.TemporaryDirectory() as folder:
        options = ("--quiet", "--no-deps", "--no-compile", f"--platform={platform}")
        run(sys.executable, "-m", "pip", "install", *options, "--target", folder, wheel)
        variant.self_test(Path(folder), python)
    for old in DIST.glob(f"*{platform}*.whl"):
        old.unlink()
    shutil.copy(wheel, DIST)


def for_linux(machine: str, system: Path, python: str, builds: tuple[str, ...]) -> None:
    # glibc ends a thread through GCC's unwinder, and Zig's own would then crash in our frames.
    unwinder = system / "lib" / f"{machine}-linux-gnu" / "libgcc_s.so.1"
    libraries = [f"{build}.abi3.so" for build in builds]
    environment = variant.with_zig(f"linux-{machine}") | {"LDFLAGS": shlex.quote(str(unwinder))}
    release(audited(make_wheel(f"manylinux_2_28_{machine}", libraries, **environment)), python)


def for_windows() -> None:
    python, libraries = windows.prepare(), [f"{build}.pyd" for build in X86_BUILDS]
    release(make_wheel("windows", libraries, **windows.BUILD), python)


def for_macos() -> None:
    """Nothing here can run it, so it is compiled and linked but makes no wheel."""
    print("== macOS", flush=True)
    variant.build("macos", **variant.with_zig("macosx-11.0-arm64"))


PLATFORMS = {
    "linux": lambda: for_linux("x86_64", Path("/"), sys.executable, X86_BUILDS),
    "arm": lambda: for_linux("aarch64", arm.SYSTEM, arm.prepare(), ("portable",)),
    "windows": for_windows,
    "macos": for_macos,
}


def check_source(home: Path, source: str | Path, compiler: bool = True) -> None:
    """Installs into the environment at ``home``, runs the self-test there, and uninstalls."""
    print(f"== {source}{'' if compiler else ', with no compiler'}", flush=True)
    python = home / "bin" / "python"
    hidden = {} if compiler else {"PATH": str(python.parent), "CXX": ""}
    pip = (python, "-m", "pip", "--quiet")
    run(*pip, "install", "--no-cache-dir", source, cwd=home, PYTHONPATH="", **hidden)
    variant.self_test(home, python, has_engine=compiler, **hidden)
    run(*pip, "uninstall", "--yes", "rnncells", cwd=home, PYTHONPATH="")


def check_sources(sdist: Path, torch: str) -> None:
    """The git URL gives the last commit, not the tree."""
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        venv.create(home, with_pip=True)
        run(home / "bin" / "python", "-m", "pip", "install", "-q", "--no-compile", torch)
        check_source(home, sdist, compiler=False)
        check_source(home, sdist)
        check_source(home, f"git+{ROOT.as_uri()}@{commit}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    wheels = commands.add_parser("wheels", help="build the wheels, on x86-64 Debian")
    wheels.add_argument("--only", nargs="+", choices=PLATFORMS, default=PLATFORMS)
    sources = commands.add_parser("sources", help="install from source in each way")
    sources.add_argument("torch", help="pip's requirement for it")
    options = parser.parse_args()
    sdist = make_sdist()
    if options.command == "sources":
        check_sources(sdist, options.torch)
    else:
        for name in options.only:
            PLATFORMS[name]()


if __name__ == "__main__":
    main()
