"""Builds the CPU engine with ninja: one shared library for each instruction set.

They are separate because a linker may merge an AVX-512 inline function into baseline code. No
torch header is used, so one wheel serves every version of torch and of Python.

CXX, CXXFLAGS and LDFLAGS are honoured. RNNCELLS_BUILDS="avx2 portable" makes only those libraries,
and "all" makes each that the platform has; with either, a failure to build is an error.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("rnncells/csrc/cpu")
BUILDS = {"portable": ""}
if platform.machine() in ("x86_64", "AMD64"):
    BUILDS["avx2"] = "-mavx2 -mfma"
    BUILDS["avx512"] = "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"
VECTOR_BYTES = {"portable": 16, "avx2": 32, "avx512": 64}
REQUIRED = os.environ.get("RNNCELLS_BUILDS", "").split()
if REQUIRED not in ([], ["all"]):
    if not BUILDS.keys() >= {*REQUIRED}:
        sys.exit(f"RNNCELLS_BUILDS must be all or some of {[*BUILDS]}, got {REQUIRED}")
    BUILDS = {build: BUILDS[build] for build in REQUIRED}

FORMATS = {
    "float": "-DRNNCELLS_REAL=float",
    "double": "-DRNNCELLS_REAL=double",
    "int8": "-DRNNCELLS_REAL=float -DRNNCELLS_INT8",
}
AVX512_FORMATS = {  # the binding asks the processor before it calls these
    "vnni": FORMATS["int8"] + " -mavx512vnni",
    "bfloat16": FORMATS["float"] + " -DRNNCELLS_BFLOAT16 -mavx512bf16",
}

FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -fno-math-errno -ffp-contract=fast -Wall"
# On Linux this binds to the libgomp that torch has loaded. Apple's compiler has no OpenMP.
OPENMP = "-fopenmp" if sys.platform == "linux" else "-Wno-unknown-pragmas"
LINK = "-undefined dynamic_lookup" if sys.platform == "darwin" else ""

# Written into the rules, so that ninja builds again when they change.
CXX, CXXFLAGS, LDFLAGS = (
    os.environ.get(name, "").replace("$", "$$") for name in ("CXX", "CXXFLAGS", "LDFLAGS")
)

RULES = f"""
rule compile
  command = {CXX or "c++"} {FLAGS} {OPENMP} $flags {CXXFLAGS} -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $out
rule link
  command = {CXX or "c++"} -shared {OPENMP} {LINK} {LDFLAGS} $in -o $out
  description = linking $out
"""


def escape(path: object) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class NinjaBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        build = extension.name.rpartition("._")[2]
        folder = Path("build/engine", build)  # not build_temp, which pip makes anew each time
        include = escape(shlex.quote(sysconfig.get_path("include")))
        formats = FORMATS | (AVX512_FORMATS if build == "avx512" else {})
        units = {
            name: ("engine.cpp", f"-DRNNCELLS_RUN=run_{name} {flags} {BUILDS[build]}")
            for name, flags in formats.items()
        }
        for name in ("float", "double"):
            units[f"shaped_{name}"] = ("shaped/engine.cpp", units[name][1])
        defines = f"-DRNNCELLS_BUILD={build} -DRNNCELLS_{build.upper()}"
        defines += f" -DRNNCELLS_VECTOR_BYTES={VECTOR_BYTES[build]}"
        units["module"] = ("module.cpp", f"{defines} -I{include}")
        lines = [RULES]
        for name, (source, flags) in units.items():
            lines += [f"build {name}.o: compile {escape((SOURCES / source).resolve())}"]
            lines += [f"  flags = {flags}"]
        library = escape(Path(self.get_ext_fullpath(extension.name)).resolve())
        lines += [f"build {library}: link {' '.join(f'{name}.o' for name in units)}\n"]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines))
        if subprocess.call([Path(ninja.BIN_DIR, "ninja"), "-C", folder]):
            raise CompileError(f"the {build} engine did not build")


setup(
    # Optional: with no compiler the package still installs, and runs on torch's own operations.
    ext_modules=[
        Extension(f"rnncells.backends.cpu._{build}", [], optional=not REQUIRED, py_limited_api=True)
        for build in BUILDS
    ],
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
