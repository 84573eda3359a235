"""Has Triton make PTX in a process of its own, since one that interprets kernels cannot compile."""

import atexit
import functools
import os
import pickle
import subprocess
import sys
import traceback
from types import SimpleNamespace


@functools.cache
def _process(cache):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", f"from {__name__} import serve; serve()"]
    process = subprocess.Popen(command, env=environment, stdin=-1, stdout=-1)
    atexit.register(process.communicate)
    return process


@functools.cache
def compile_for(source, architecture, cache):
    """Like the back end's function of this name, but the kernel's binary is its PTX."""
    process = _process(cache)
    try:
        pickle.dump((source, architecture), process.stdin)
        process.stdin.flush()
        found = pickle.load(process.stdout)
    except BaseException:  # a crash or an interrupt: its next answer would not be the next kernel's
        process.kill()
        _process.cache_clear()
        raise
    if isinstance(found, str):
        raise RuntimeError(f"Triton cannot compile a kernel:\n{found}")
    return found


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the compiler prints must not mix with the answers

    from triton.backends.nvidia.compiler import CUDABackend

    from rnncells.backends.triton import launch

    CUDABackend.make_cubin = lambda self, ptx, *rest: ptx.encode()
    while sys.stdin.buffer.peek(1):
        source, architecture = pickle.load(sys.stdin.buffer)
        try:
            kernel = launch.compile_for(source, architecture)
            metadata = SimpleNamespace(**kernel.metadata._asdict() | {"target": None})
            asm = {name: kernel.asm[name] for name in ("ptx", "cubin")}
            found = SimpleNamespace(name=kernel.name, hash=kernel.hash, metadata=metadata, asm=asm)
        except Exception:
            found = traceback.format_exc()
        pickle.dump(found, answers)
        answers.flush()
