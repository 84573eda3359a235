"""Triton's disk cache may be damaged, shared, or closed to writing."""

import multiprocessing
import os

import pytest

from helpers.isolated import isolated, linux_only
from helpers.support import GPU_TARGETS

pytestmark = [linux_only, pytest.mark.skipif("triton" not in GPU_TARGETS, reason="needs Triton")]


def compile_into(folder):
    """A small kernel's binary, and what a launch reads of its description."""
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    import torch

    from helpers.graphs import elementwise
    from rnncells.backends.gpu.call import FULL, Variant
    from rnncells.backends.triton import for_task, launch
    from rnncells.compiler.planning import plan

    launch._loaded = lambda source, _: launch.compile_for(source, 80)
    program = plan.inference(elementwise(4))
    shared = (False,) * len(program.arrays)
    variant = Variant(torch.device("cuda"), torch.float32, "single", 1, FULL, shared)
    tasks = variant.list_tasks(program)
    kernel = for_task(tasks.tasks[-1], program, variant, tasks).args[0].function
    return kernel.kernel, kernel.packed_metadata


def misuse_the_cache(root):
    (root / "file").write_text("no folder can be made under this, even by root")
    expected, folder = compile_into(root / "file" / "cache"), root / "cache"
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(compile_into, [folder] * 2, 1) == [expected] * 2
    (binary,) = folder.glob("*/*.cubin")
    description, listing = binary.with_suffix(".json"), binary.with_name("__grp__kernel.json")
    for path, damage in [
        (binary, lambda data: data[:-9] + b"x" * 9),
        (description, lambda data: data.replace(b'"num_warps": 4', b'"num_warps": 2')),
        (description, lambda data: data[:-9]),
        (listing, lambda data: b"[]"),
    ]:
        whole = path.read_bytes()
        assert damage(whole) != whole
        path.write_bytes(damage(whole))
        assert compile_into(folder) == expected and path.read_bytes() == whole
    binary.unlink()
    binary.mkdir()  # which no file can replace
    assert compile_into(folder) == expected


def test_the_kernel_is_the_same_whatever_befalls_the_cache(tmp_path):
    isolated(misuse_the_cache, tmp_path)
