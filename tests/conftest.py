import gc
import os
import shutil
import sys

# Idle OpenMP threads would spin, on the core that another worker needs. Torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Inductor would spend 15 s of each process on checking the compiler's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

from helpers import overheads, sampling
from helpers.support import IS_FULL, TARGETS, on_target
from rnncells.backends import cpu
from rnncells.backends.cpu import recycle
from rnncells.backends.gpu.call import GpuCall
from rnncells.capture import graphs
from rnncells.compat.imports import after_import
from rnncells.compat.probes import constant
from rnncells.runtime import fused, matrix_units
from rnncells.runtime.floor import repeats


def poisoned(allocate):
    return lambda *args: allocate(*args).fill_(torch.nan)


# Results and scratch start as NaN, so an element that a back end leaves unwritten shows. This is
# no fixture because the engine keeps the functions that it is given when it is loaded.
cpu.empty, recycle.empty = poisoned(cpu.empty), poisoned(recycle.empty)
fused._allocate, GpuCall.allocate = poisoned(fused._allocate), poisoned(GpuCall.allocate)

# Large calls are to test the engine, also on a processor where they would go to torch.
matrix_units.dtype = constant(lambda: None)

after_import("torch._dynamo.guards", overheads.skip_timing_of_guards)
after_import("torch.onnx._internal.exporter._registration", overheads.share_onnx_registry)
after_import("triton.runtime.interpreter", overheads.trim_interpreter)


@pytest.hookimpl(trylast=True)  # after -k, so that the sample is of the cases that it selects
def pytest_collection_modifyitems(config, items):
    if not (IS_FULL or torch.cuda.is_available()):
        left_out = sampling.left_out(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]
    # The longest tests start first, so that no worker waits for one at the end.
    items.sort(key=lambda item: item.path.parent.name != "system")


@pytest.fixture(autouse=True, scope="module")
def short_garbage_collections():
    """Tracing makes objects by the million, and collecting them took a tenth of its time."""
    gc.set_threshold(50_000)
    gc.collect()
    gc.freeze()  # what earlier files have imported and cached


@pytest.fixture(autouse=True, scope="session")
def own_compile_cache(tmp_path_factory):
    """Inductor's cache would keep graphs from before a change to the planner."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True)
def compiler_for_inductor(request):
    if "inductor" in request.node.name and sys.platform == "win32" and not shutil.which("cl"):
        pytest.skip("on Windows, Inductor needs MSVC")


@pytest.fixture(autouse=True)
def no_remembered_floor():
    """An earlier test may have taken the engine away."""
    repeats.known.clear()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def saved_values_on_the_heap(request, monkeypatch):
    """AddressSanitizer does not know where a tensor in a recycled block ends."""
    if "RNNCELLS_SANITIZED" in os.environ and "recycled" not in request.node.name:
        monkeypatch.setattr(recycle, "LEAST_BYTES", 1 << 62)


@pytest.fixture
def fresh_dynamo():
    """Forgets the steps that earlier tests captured or compiled."""
    torch.compiler.reset()
    graphs._shared.cache_clear()


@pytest.fixture(params=TARGETS)
def target(request):
    """Forces each back end, and each build of the CPU engine, in turn; gives its device."""
    with on_target(request.param) as device:
        yield device
