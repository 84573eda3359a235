"""The launch code, through the real ``cuda.bindings`` and a ``libcuda.so.1`` that takes notes."""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint, c_void_p
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("cuda.bindings")

import rnncells
from bench import stub_driver
from helpers.isolated import isolated, linux_only
from helpers.paths import ROOT
from rnncells.backends import cuda
from rnncells.backends.cuda import driver
from rnncells.compat import streams

pytestmark = linux_only
LIBRARY = """
extern "C" {
void* (*find)(const char*);
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long, void*) {
  *function = find(name);
  return 0;
}
}
"""
ATTRIBUTES = {75: 9, 76: 0, 16: 132, 97: 232448}  # by their numbers in cuda.h
OUT, NUMBER = POINTER(c_void_p), POINTER(c_int)
LAUNCH = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(POINTER(c_int64)))


def fake_driver(notes):
    """Maps each function's name to its argument types and its body, which returns a status."""

    def give(out, value):
        out[0] = value

    def load(out, image):
        notes.append(["load", ctypes.string_at(image, 4).decode()])
        out[0] = 22

    def clusters(out, function, config):
        """A configuration starts with the grid, the block and the shared bytes."""
        notes.append(["clusters", function, *config[:7]])
        out[0] = 7
        return 912 if config[0] > 12 else 0

    def launch(kind):
        def run(function, *args):
            notes.append([kind, function, *args[:8], args[8][0][:3], *args[9:]])
            notes.append([args[8][i][0] for i in range(3)])  # as separate parameters
            return 720 if args[0] > 264 else 0

        return run

    return {
        "cuInit": ((c_uint,), lambda flags: 0),
        "cuDeviceGet": ((NUMBER, c_int), give),
        "cuDeviceGetAttribute": ((NUMBER, c_int, c_int), lambda x, k, _: give(x, ATTRIBUTES[k])),
        "cuDevicePrimaryCtxRetain": ((OUT, c_int), lambda out, device: give(out, 10 + device)),
        "cuCtxPushCurrent": ((c_void_p,), lambda context: notes.append(["push", context])),
        "cuCtxPopCurrent": ((OUT,), lambda out: notes.append(["pop"])),
        "cuModuleLoadData": ((OUT, c_void_p), load),
        "cuModuleGetFunction": (
            (OUT, c_void_p, c_char_p),
            lambda out, module, name: give(out, 33) or notes.append([module, name.decode()]),
        ),
        "cuFuncSetAttribute": ((c_void_p, c_int, c_int), lambda *a: notes.append(["set", *a])),
        "cuOccupancyMaxActiveBlocksPerMultiprocessor": (
            (NUMBER, c_void_p, c_int, c_size_t),
            lambda out, *args: give(out, 2) or notes.append(["occupancy", *args]),
        ),
        "cuOccupancyMaxActiveClusters": ((NUMBER, c_void_p, POINTER(c_uint)), clusters),
        "cuLaunchKernel": ((*LAUNCH, c_void_p), launch("plain")),
        "cuLaunchCooperativeKernel": (LAUNCH, launch("cooperative")),
    }


def drive(path):
    notes = []
    callbacks = {
        name.encode(): ctypes.CFUNCTYPE(c_int, *types)(lambda *args, f=f: f(*args) or 0)
        for name, (types, f) in fake_driver(notes).items()
    }
    find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
        lambda name: ctypes.cast(callbacks.get(name), c_void_p).value
    )
    c_void_p.in_dll(ctypes.CDLL(path), "find").value = ctypes.cast(find, c_void_p).value
    device = torch.device("cuda", 1)
    with mock.patch.object(driver.nvrtc, "cubin", lambda text, sm: f"sm{sm}".encode()):
        function = driver.load("text", device, 256, 70_000)
    notes.append([*driver.card(device), function.resident_blocks])
    notes.append([function.resident_clusters(blocks) for blocks in (12, 16)])
    for stream, blocks, cooperative in [(0, 5, False), (2**40, 6, True), (0, 265, True)]:
        with (
            mock.patch.object(streams, "_raw_stream", None),
            mock.patch("torch.cuda.current_stream") as current,
        ):
            current.return_value = SimpleNamespace(cuda_stream=stream)
            try:
                function.launch((blocks, 1, 1), [7, -1, 2**47], cooperative)
            except RuntimeError as error:
                notes.append(str(error))
    return notes


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_the_driver_is_given_what_a_launch_needs(tmp_path):
    path, compiler = tmp_path / "fake.so", os.environ.get("CXX", "c++")
    build = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, "-xc++", "-"]
    subprocess.run(build, input=LIBRARY.encode(), check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, path]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    push, pop, shape = ["push", 11], ["pop"], [1, 1, 256, 1, 1, 70_000]
    given = [7, -1, 2**47]
    assert json.loads(done.stdout) == [
        *(push, ["load", "sm90"], pop, push, [22, "rnncells_loop"], pop),
        *(push, ["set", 33, 8, 70_000], pop, push, ["occupancy", 33, 256, 70_000], pop),
        [90, 132, 232448, 264],
        *(push, ["set", 33, 14, 1], pop, push, ["clusters", 33, 12, *shape], pop),
        *(push, ["set", 33, 14, 1], pop, push, ["clusters", 33, 16, *shape], pop),
        [7, 0],
        *(push, ["plain", 33, 5, *shape, None, given, None], given, pop),
        *(push, ["cooperative", 33, 6, *shape, 2**40, given], given, pop),
        *(push, ["cooperative", 33, 265, *shape, None, given], given, pop),
        "cuLaunchCooperativeKernel failed with CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
    ]


def train_with_no_compiler(library, folder):
    """Why a card is refused, if it is, and the launches of a training call on each back end."""
    for name in ("TRITON_INTERPRET", "CC", "CXX"):
        os.environ.pop(name, None)
    os.environ.update(dict.fromkeys(("PATH", "TRITON_CACHE_DIR", "RNNCELLS_CACHE_DIR"), folder))
    ctypes.CDLL(library)
    with mock.patch("torch.cuda.get_device_capability", lambda device: (9, 0)):
        found = [cuda._obstacle(torch.device("cuda", 0))]
    launches = stub_driver.install(library)
    for backend in ("cuda", "triton"):
        with rnncells.use_backend(backend):
            rnncells.RNN(4, 8)(torch.randn(3, 2, 4))[0].sum().backward()
        found.append(launches.value)
        launches.value = 0
    return found


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_neither_back_end_needs_a_c_compiler(tmp_path):
    """The caches are empty. Triton multiplies around both loops, as torch's default flags ask."""
    library, empty = stub_driver.build(tmp_path), tmp_path / "empty"
    assert isolated(train_with_no_compiler, library, str(empty)) == [None, 5, 5]
    assert list(empty.rglob("*.cubin")) and not list(empty.rglob("*.so"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is loaded")
def test_the_hosts_work_does_not_grow_with_the_steps():
    """In the two regimes whose blocks wait for each other, by the benchmark's counts."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    rows = ["cuda cooperative", "triton stepped"]
    command = [sys.executable, "-m", "bench.host", "--seconds", "0", "--rows", *rows]
    table = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    cells = [[x.strip() for x in line.split("|")[1:-1]] for line in table.splitlines()[4:]]
    counts = {(row, call): [int(n) for n in rest] for row, call, _, *rest in cells}
    for row in rows:
        for mode, kernels in [("inference", 1), ("training", 2)]:
            found = counts[row, f"{mode}, T=100"]
            assert found == counts[row, f"{mode}, T=2"] and found[0] == kernels


if __name__ == "__main__":
    print(json.dumps(drive(sys.argv[1])))
