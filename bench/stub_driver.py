"""A ``libcuda.so.1`` that runs nothing, under which both GPU back ends take CPU tensors.

Kernels are really compiled, and loaded and launched through the real ``cuda.bindings``.
"""

import ctypes
import os
import subprocess
from pathlib import Path

from rnncells.backends import cuda, triton
from rnncells.compat import streams

# An H100, by the attributes' numbers in cuda.h. Every other function does nothing and succeeds.
_SOURCE = """
#include <string.h>
long launches;
static int launch() { ++launches; return 0; }
static int attribute(int* value, int key) {
  *value = key == 75 ? 9 : key == 16 ? 132 : key == 97 ? 232448 : 0;
  return 0;
}
static int occupancy(int* blocks) { *blocks = 1; return 0; }
static int succeed() { return 0; }
extern "C" int cuGetProcAddress_v2(const char* name, void** function) {
  *function = strstr(name, "cuLaunch")               ? (void*)launch
              : strstr(name, "cuDeviceGetAttribute") ? (void*)attribute
              : strstr(name, "cuOccupancy")          ? (void*)occupancy
                                                     : (void*)succeed;
  return 0;
}
"""


def build(folder: Path) -> Path:
    path, compiler = folder / "stub.so", os.environ.get("CXX", "c++")
    command = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc++", "-"]
    subprocess.run(command, input=_SOURCE.encode(), check=True)
    return path


def install(path: Path) -> ctypes.c_long:
    """For the rest of the process, which must not have used CUDA. Gives the count of launches."""
    launches = ctypes.c_long.in_dll(ctypes.CDLL(path), "launches")

    from rnncells.backends.cuda import driver

    driver._handle = lambda device: 0  # a CPU device has no index
    streams._raw_stream = lambda index: 0
    triton.obstacle = cuda._obstacle = lambda device: None
    return launches
