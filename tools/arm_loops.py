"""Checks the NEON inner loops that GCC and Clang make, on llvm-mca's models of Arm cores.

No tile's loop may touch the stack, and the tiles that do most of a large product must keep the
multiply-add pipes busy. Needs Debian's g++-aarch64-linux-gnu and llvm-19, or a later llvm-mca
that LLVM_MCA names.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools import variant

LEAST_SHARE = 0.85
COMPILERS = {
    "gcc": ["aarch64-linux-gnu-g++"],
    "clang": [
        sys.executable,
        "-m",
        "ziglang",
        "c++",
        "-target",
        "aarch64-linux-gnu",
        "-Xclang",
        "-O3",
        "-w",
    ],
}
FLAGS = ["-std=c++17", "-O3", "-g0", "-fPIC", "-fomit-frame-pointer", "-ffp-contract=fast", "-S"]
CORES = ("neoverse-v2", "apple-m1")
REAL_TILES = ("ProductTile", "UnpackedTile", "OuterTile", "shaped::GeneralTile")
# The definitions, the tiles that run in that format, and the cores that take it.
FORMATS = {
    "float": ("REAL=float", REAL_TILES, CORES),
    "double": ("REAL=double", REAL_TILES, CORES),
    "sdot": ("REAL=float INT8 SDOT", ("ProductTile",), CORES),
    "bfloat16": ("REAL=float BFLOAT16", ("ProductTile", "OuterTile"), ("neoverse-v2",)),
}
MAIN_SHAPES = ((4, 4), (5, 4), (6, 4), (7, 3))  # the rows and vectors of large products' tiles
MULTIPLY_ADD = re.compile(r"(fmla|sdot|bfdot)\s")

Loop = list[str]


def assembly(compiler: str, definitions: str, tiles: tuple[str, ...]) -> str:
    """Every shape of these tiles."""
    header = "shaped/product.h" if tiles is REAL_TILES else "tiles.h"
    lines = [f'#include "{header}"', "using namespace rnncells;"]
    for i, tile in enumerate(tiles):
        lines += [f"void use{i}(void* x, int r, int v) {{ run_tile(*({tile}*)x, 0, r, v); }}"]
    options = [f"-DRNNCELLS_{name}" for name in definitions.split()]
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "tiles.cpp"), Path(folder, "tiles.s")
        source.write_text("\n".join(lines))
        include = f"-I{variant.ROOT / 'rnncells/csrc/cpu'}"
        variant.run(*COMPILERS[compiler], *FLAGS, *options, include, source, "-o", result)
        return result.read_text()


def main_loops(text: str) -> Iterator[tuple[str, tuple[int, int], Loop]]:
    """Each tile's name, its shape, and its innermost loop with the most multiply-adds."""
    function = r"^_Z\w*\d([A-Za-z]+Tile)3runILi(\d)ELi(\d)E\w*:(.*?)\.cfi_endproc"
    for name, rows, vectors, body in re.findall(function, text, re.MULTILINE | re.DOTALL):
        lines = [line.partition("//")[0].strip() for line in body.splitlines()]
        yield name, (int(rows), int(vectors)), max(straight_loops(lines), key=multiply_adds)


def straight_loops(lines: list[str]) -> Iterator[Loop]:
    """The instructions from each label to a branch back to it, if no other branch lies between."""
    starts: dict[str, int] = {}
    for i, line in enumerate(lines):
        if line.endswith(":"):
            starts[line[:-1]] = i
        elif branch := re.match(r"(?:b|cb|tb).*\s(\.L\w+)$", line):
            if branch[1] in starts:
                yield [x for x in lines[starts[branch[1]] : i + 1] if x[:1].isalpha()]
            starts.clear()


def multiply_adds(loop: Loop) -> int:
    return sum(bool(MULTIPLY_ADD.match(line)) for line in loop)


def cycles(loop: Loop, core: str) -> float:
    """Of one pass, once the loop is under way."""
    passes, text = 200, "\n".join(re.sub(r"\.L\w+$", ".", line) for line in loop)
    options = ("-mtriple=aarch64", f"-mcpu={core}", f"-iterations={passes}", "--all-views=false")
    command = [os.environ.get("LLVM_MCA", "llvm-mca-19"), *options, "--summary-view"]
    report = subprocess.check_output(command, input=text, text=True)
    return int(re.findall(r"Total Cycles:\s+(\d+)", report)[0]) / passes


def share_of_peak(loop: Loop, core: str) -> float:
    """The peak is the rate of the loop's own multiply-add on 28 sums, with nothing else to do."""
    instruction = next(filter(MULTIPLY_ADD.match, loop))
    alone = [re.sub(r"v\d+(.*)v\d+(.*)v\d+", rf"v{i}\1v30\2v31", instruction) for i in range(28)]
    return multiply_adds(loop) / cycles(loop, core) / (len(alone) / cycles(alone, core))


def faults(compiler: str, form: str) -> Iterator[str]:
    """Prints the least share of the peak for each tile and core."""
    definitions, tiles, cores = FORMATS[form]
    loops = list(main_loops(assembly(compiler, definitions, tiles)))
    for name, shape, loop in loops:
        if any(re.search(r"\bsp\b", line) for line in loop):
            yield f"{compiler} {form} {name} {shape} spills"
    for tile in (name.rpartition(":")[2] for name in tiles):
        own = {shape: loop for name, shape, loop in loops if name == tile}
        shares = {core: min(share_of_peak(own[x], core) for x in MAIN_SHAPES) for core in cores}
        print(
            f"{compiler:6}{form:9}{tile:13}", *(f"{core} {x:4.0%} " for core, x in shares.items())
        )
        for core, share in shares.items():
            if share < LEAST_SHARE:
                yield f"{compiler} {form} {tile} fills {share:.0%} of {core}'s multiply-add slots"


def main() -> None:
    if found := [fault for name in COMPILERS for form in FORMATS for fault in faults(name, form)]:
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
