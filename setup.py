"""Builds the CPU engine with ninja: one shared library for each instruction set.

They are separate because a linker may merge an AVX-512 inline function into baseline code. No
torch header is used, so one wheel serves every version of torch and of Python.

CXX, CXXFLAGS and LDFLAGS are honoured. RNNCELLS_BUILDS="avx2 portable" makes only those libraries,
and "all" makes each that the platform has; with either, a failure to build is an error.
CXX=ziglang, the default on Windows, is the Clang in that package. It can build for any platform in
ZIG_TARGETS, which Python's own variable _PYTHON_HOST_PLATFORM then names.
"""

import os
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
PLATFORM = sysconfig.get_platform()
IS_WINDOWS, IS_MACOS = PLATFORM.startswith("win"), PLATFORM.startswith("macosx")
BUILDS = {"portable": ""}
if PLATFORM.endswith(("x86_64", "amd64")):
    BUILDS["avx2"] = "-mavx2 -mfma -mf16c"
    BUILDS["avx512"] = "-mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma"
VECTOR_BYTES = {"portable": 16, "avx2": 32, "avx512": 64}
REQUIRED = os.environ.get("RNNCELLS_BUILDS", "").split()
if REQUIRED not in ([], ["all"]):
    if not BUILDS.keys() >= {*REQUIRED}:
        sys.exit(f"RNNCELLS_BUILDS must be all or some of {[*BUILDS]}, got {REQUIRED}")
    BUILDS = {build: BUILDS[build] for build in REQUIRED}

FORMATS = {
    "float": "-DRNNCELLS_REAL=float -DRNNCELLS_TAKES_HALVES",
    "double": "-DRNNCELLS_REAL=double",
    "int8": "-DRNNCELLS_REAL=float -DRNNCELLS_INT8",
}
# The binding asks the processor before it calls these.
AVX512_FORMATS = {
    "vnni": FORMATS["int8"] + " -mavx512vnni",
    "bfloat16": "-DRNNCELLS_REAL=float -DRNNCELLS_BFLOAT16 -mavx512bf16",
}
if PLATFORM.endswith(("aarch64", "arm64", "universal2")):
    FORMATS["sdot"] = FORMATS["int8"] + " -DRNNCELLS_SDOT"
    if PLATFORM.startswith("linux"):  # see has_fast_bfdot in platform.h
        FORMATS["bfloat16"] = "-DRNNCELLS_REAL=float -DRNNCELLS_BFLOAT16"

FLAGS = "-std=c++17 -O3 -fPIC -fvisibility=hidden -fno-math-errno -ffp-contract=fast"
WARNINGS = "-Wall -Wno-parentheses"  # Clang would ask for them in `a & b ? c : d`

ZIG_TARGETS = {  # the oldest systems that torch's own wheels serve
    "linux-x86_64": "x86_64-linux-gnu.2.28",
    "linux-aarch64": "aarch64-linux-gnu.2.28",
    "macosx-11.0-arm64": "aarch64-macos.11.0",
    "win-amd64": "x86_64-windows-gnu",
    "win-arm64": "aarch64-windows-gnu",
}
# Zig's own choices are debug information, frame pointers, and -O2 in place of -O3.
ZIG_FLAGS = "-g0 -s -fomit-frame-pointer -Xclang -O3"


def shell(*words: object) -> str:
    """Part of a command line, quoted for this machine."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(map(str, words))


def compiler() -> str:
    """MSVC lacks the vector extensions that the engine is written in."""
    name = os.environ.get("CXX") or ("ziglang" if IS_WINDOWS else "c++")
    if name != "ziglang":
        return name
    if PLATFORM not in ZIG_TARGETS:
        raise CompileError(f"ziglang builds the engine for {[*ZIG_TARGETS]}, not for {PLATFORM}")
    return f"{shell(sys.executable)} -m ziglang c++ -target {ZIG_TARGETS[PLATFORM]} {ZIG_FLAGS}"


def python_library() -> str:
    """The linker's flags for it. Only Windows links to one: the stable ABI's python3.dll."""
    if IS_WINDOWS:
        folder = Path(sys.base_prefix, "libs")  # in a build from Linux, LDFLAGS names it
        return f"{shell(f'-L{folder}') if os.name == 'nt' else ''} -lpython3"
    return "-undefined dynamic_lookup" if IS_MACOS else ""


def rules() -> str:
    """They spell out the variables' values, so that ninja builds again when those change."""
    given = (os.environ.get(name, "") for name in ("CXXFLAGS", "LDFLAGS"))
    cxx, python, cxxflags, ldflags = (
        text.replace("$", "$$") for text in (compiler(), python_library(), *given)
    )
    return f"""
rule compile
  command = {cxx} {FLAGS} {WARNINGS} $flags {cxxflags} -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = compiling $out
rule link
  command = {cxx} -shared -pthread {ldflags} $in {python} -o $out
  description = linking $out
"""


def escape(path: object) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class NinjaBuild(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """The target's suffix, where setuptools would take this machine's."""
        return os.path.join(*fullname.split(".")) + (".pyd" if IS_WINDOWS else ".abi3.so")

    def build_extension(self, extension: Extension) -> None:
        build = extension.name.rpartition("._")[2]
        folder = Path("build/engine", build)  # not build_temp, which pip makes anew each time
        include = escape(shell(sysconfig.get_path("include")))
        formats = FORMATS | (AVX512_FORMATS if build == "avx512" else {})
        units = {
            name: ("engine.cpp", f"-DRNNCELLS_RUN=run_{name} {flags} {BUILDS[build]}")
            for name, flags in formats.items()
        }
        for name in ("float", "double"):
            units[f"shaped_{name}"] = ("shaped/engine.cpp", units[name][1])
        defines = f"-DRNNCELLS_BUILD={build} -DRNNCELLS_{build.upper()}"
        defines += f" -DRNNCELLS_VECTOR_BYTES={VECTOR_BYTES[build]}"
        units["module"] = ("module.cpp", f"{defines} -isystem {include}")  # after any -I
        lines = [rules()]
        for name, (source, flags) in units.items():
            lines += [f"build {name}.o: compile {escape((SOURCES / source).resolve())}"]
            lines += [f"  flags = {flags}"]
        library = Path(self.get_ext_fullpath(extension.name))
        lines += [f"build {library.name}: link {' '.join(f'{name}.o' for name in units)}\n"]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join(lines), encoding="utf-8")
        if subprocess.call([Path(ninja.BIN_DIR, "ninja"), "-C", folder]):
            raise CompileError(f"the {build} engine did not build")
        self.mkpath(str(library.parent))
        self.copy_file(folder / library.name, library)  # without the linker's other files


setup(
    # Optional: with no compiler the package still installs, and runs on torch's own operations.
    ext_modules=[
        Extension(f"rnncells.backends.cpu._{build}", [], optional=not REQUIRED, py_limited_api=True)
        for build in BUILDS
    ],
    cmdclass={"build_ext": NinjaBuild},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
