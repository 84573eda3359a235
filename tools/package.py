"""Builds the sdist and the wheel into ``dist/``, and installs the package in every way a user can.

The argument is pip's requirement for torch. The git URL gives the last commit, not the tree.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import venv
import zipfile
from pathlib import Path

from tools.variant import ROOT, run

DIST = ROOT / "dist"
ENGINE = re.compile(r"rnncells/backends/cpu/_\w+\.abi3\.so")
METADATA = re.compile(r"rnncells[^/]*\.(dist|egg)-info/.*|PKG-INFO|setup\.cfg")
BUILD_FILES = {"CHANGELOG.md", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py"}


def require(condition: object, complaint: str) -> None:
    if not condition:
        sys.exit(complaint)


def compare(archive: Path, names: list[str], expected: set[str]) -> None:
    found = {name for name in names if not METADATA.fullmatch(name)}
    complaint = f"lacks {sorted(expected - found)} and has the strays {sorted(found - expected)}"
    require(found == expected, f"{archive.name} {complaint}")


def check_contents(sdist: Path, wheel: Path) -> None:
    listing = subprocess.check_output(["git", "ls-files", "rnncells"], cwd=ROOT, text=True)
    sources = set(listing.splitlines())
    with tarfile.open(sdist) as tar:
        compare(sdist, [x.name.partition("/")[2] for x in tar if x.isfile()], sources | BUILD_FILES)
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not ENGINE.fullmatch(name)]
    compare(wheel, names, {name for name in sources if not name.startswith("rnncells/csrc/cpu/")})
    system = re.sub(r"\W.*", "", sysconfig.get_platform())
    require(f"-cp310-abi3-{system}_" in wheel.name, f"{wheel.name} has the wrong tags")


def check_install(home: Path, source: str | Path, compiler: bool = True) -> None:
    """Installs into the environment at ``home``, runs the self-test there, and uninstalls."""
    print(f"== {source}{'' if compiler else ', with no compiler'}", flush=True)
    python = home / "bin" / "python"
    hidden = {"PYTHONPATH": ""} | ({} if compiler else {"PATH": str(python.parent), "CXX": ""})
    pip = (python, "-m", "pip", "--quiet")
    run(*pip, "install", "--no-cache-dir", source, cwd=home, **hidden)
    done = subprocess.run(
        [python, "-W", "always", "-m", "rnncells"],
        cwd=home,
        env=os.environ | hidden,
        capture_output=True,
        text=True,
    )
    print(done.stdout + done.stderr, flush=True)
    require(done.returncode == 0, "the self-test failed")
    backend = "cpu" if compiler else "reference"
    require(re.search(f"LSTM +{backend} +matches", done.stdout), f"{backend} did not run")
    said = done.stderr.count("without its CPU engine")
    require(said == (0 if compiler else 1), f"it said {said} times that the engine is missing")
    run(*pip, "uninstall", "--yes", "rnncells", cwd=home, **hidden)


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    run(sys.executable, "-m", "build", "--quiet", RNNCELLS_BUILDS="all")  # the wheel from the sdist
    (sdist,), (wheel,) = DIST.glob("*.tar.gz"), DIST.glob("*.whl")
    check_contents(sdist, wheel)
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        venv.create(home, with_pip=True)
        run(home / "bin" / "python", "-m", "pip", "install", "-q", "--no-compile", sys.argv[1])
        check_install(home, wheel)
        check_install(home, sdist, compiler=False)
        check_install(home, sdist)
        check_install(home, f"git+{ROOT.as_uri()}@{commit}")


if __name__ == "__main__":
    main()
