"""What real cards allow a kernel, and what a compiled kernel uses."""

import re
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from rnncells.backends.gpu.call import Variant

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}  # for one block


MAX_SPILL = 64  # bytes for each thread


DTYPES = {
    "fp16": (torch.float16, "half"),
    "bf16": (torch.bfloat16, "half"),
    "tf32": (torch.float32, "tf32"),
    "fp32": (torch.float32, "single"),
    "fp64": (torch.float64, "double"),
}


def usual_variant(program, dtype, directions, ends, shared):
    """A 16-bit call has its states and saved values in float32, as under autocast.

    Where torch's flags can rule cuBLAS out, they do, so that those kernels are compiled too.
    """
    by_cublas = dtype in ("bf16", "fp64")
    variant = Variant(torch.device("cuda"), *DTYPES[dtype], directions, ends, shared, by_cublas)
    if variant.precision != "half":
        return variant
    arrays = [i for i, a in enumerate(program.arrays) if a.kind not in ("input", "output")]
    vectors = [i for i, shape in enumerate(program.params) if len(shape) == 1]
    return variant._replace(precise_arrays=frozenset(arrays), precise_params=frozenset(vectors))


def usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spill = map(int, re.search(r"REG:(\d+) STACK:(\d+)", text).groups())
    return {"registers": registers, "spill": spill}
