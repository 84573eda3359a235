"""A card made of the CPU, for admission, in a test's process and in the helper process.

Both GPU back ends are the planner's interpreter, with the faults that the test has asked for. The
clock moves only by the seconds that the test gives each contender.
"""

import json
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import torch

from rnncells.backends import cuda, interpreter, triton
from rnncells.backends.gpu import timeouts
from rnncells.runtime import admission, routing
from rnncells.runtime.admission import card, contenders, helper, judge, trial, verdicts
from rnncells.runtime.floor import repeats

DEFAULTS = {
    "seconds": {"floor": 3, "cuda": 1, "triton": 2, "stack": 6},
    "faults": {},  # by contender
    "race values": contenders._RACE_VALUES,
    "long probe": 12,
    "name": "a fake card",
    "can open": True,
}
launches = []  # in this process: each one's back end, and "forward" or "backward"
_state = SimpleNamespace(now=0, after_launch=None)


def configure(**changes):
    """Through a file, since the helper process outlives a test."""
    changes = {name.replace("_", " "): value for name, value in changes.items()}
    Path(os.environ["FAKE_CARD"]).write_text(json.dumps(DEFAULTS | changes))


def setting(name):
    return json.loads(Path(os.environ["FAKE_CARD"]).read_text())[name]


def install(patch=setattr):
    patch(card, "holds", lambda x: True)
    patch(card, "is_capturing", lambda: False)
    patch(card, "describe", lambda device: setting("name"))
    patch(routing, "is_plain_cpu_call", lambda: False)
    patch(helper, "PROGRAM", f"from {__name__} import serve; serve()")
    for name, backend in (("cuda", cuda), ("triton", triton)):
        patch(backend, "refusal", lambda graph, device, dtype, name=name: _refusal(name, device))
        patch(backend, "run", lambda *args, name=name: _run(name, *args))


def forget():
    """As in a new process."""
    for memory in (admission._choices, admission._backward_passes, admission._without_backward):
        memory.clear()
    for memory in (verdicts._known, verdicts._warned, verdicts._troubles, repeats.known, launches):
        memory.clear()


def serve():
    install()
    torch.set_num_threads(1)
    card.open_in_new_process, card.wait = _open, _wait
    trial.time, trial.CARD_LIMIT = SimpleNamespace(perf_counter=lambda: _state.now), 1
    contenders.for_race = _on_the_clock
    trial.serve()


def time_out(device):
    """What a kernel does when it gives up at a barrier."""
    timeouts.flag_address(device)
    timeouts._flags[device][0].fill_(1)


def _open(device):
    if not setting("can open"):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    judge.LONG, contenders._RACE_VALUES = setting("long probe"), setting("race values")


def _wait(device):
    if _state.after_launch == "hang":
        signal.pause()
    if _state.after_launch == "trap":
        raise RuntimeError("CUDA error: unspecified launch failure")


def _on_the_clock(name, case, device, for_race=contenders.for_race):
    if setting("faults").get(name) == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    call, seconds = for_race(name, case, device), setting("seconds")

    def timed():
        call()
        _state.now += seconds["stack" if case.levels > 1 else name]

    return timed


def _refusal(name, device):
    refuses = timeouts.has_timed_out(device) or setting("faults").get(name) == "refusal"
    return "it refuses" if refuses else None


def _run(name, program, walk, arrays, params):
    kinds = [array.kind for array in program.arrays]
    direction = "backward" if "saved" in kinds[:-1] else "forward"
    launches.append((name, direction))
    fault, _, where = setting("faults").get(name, "").partition(" in ")
    is_only_final = direction == "backward" and not arrays[kinds.index("saved") + 1].any()
    if where not in ("", direction, is_only_final and "a final state's backward"):
        fault = None
    if fault == "compile error":
        raise RuntimeError("NVRTC cannot compile a kernel:\nstep.cu(3): error")
    if fault == "out of memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if fault == "no memory for cuBLAS":
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`")
    if fault == "bad address":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault == "timeout":
        time_out(arrays[0].device)
    if fault == "rounding bias":  # as when tensor cores cut TF32 operands off
        params = [p * (1 - 7e-4) for p in params]
    _state.after_launch, last = (
        fault,
        arrays[-1 if direction == "backward" else kinds.index("final")],
    )
    before = last.clone()
    interpreter.run(program, walk, arrays, params)
    if fault == "wrong values":
        last *= 1.05
    if fault == "unwritten row":
        last[:, -2] = before[:, -2]
    if fault == "race":
        last *= 1 + 1e-6 * len(launches)
