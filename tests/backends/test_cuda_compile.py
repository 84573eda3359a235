"""Compiles the CUDA kernels for real cards, with no card. As a script, it prints what they use."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from helpers import graphs
from helpers.graphs import stock
from helpers.kernel_limits import DTYPES, MAX_SPILL, SHARED_MEMORY, usage, usual_variant
from helpers.support import IS_FULL
from rnncells.backends.gpu.call import FULL, LENGTHS, PACKED
from rnncells.backends.gpu.printing import parts_of
from rnncells.backends.gpu.tasks import LoopTask
from rnncells.compiler.ir.graph import add_all, node
from rnncells.compiler.ir.operations import ELEMENTWISE
from rnncells.compiler.planning import plan

pytest.importorskip("cuda.bindings")

from rnncells.backends.cuda import kernel, nvrtc
from rnncells.backends.cuda.placement import Card
from rnncells.backends.cuda.source import Printer
from tools import sass

PROCESSORS = {80: 108, 86: 82, 90: 132}
SINGLE, CLUSTER, COOPERATIVE = "single-block", "cluster", "cooperative"
# Every dtype, regime and way for rows to end.
SAMPLE = {
    80: ["lstm 128 tf32", "lstm 1150 fp16", "lstm 128 fp32", "lstm 200 fp64", "operations"],
    90: ["lstm 128 fp32", "lstm 512 bf16", "gru resets", "large layer norm", "odd gru"],
}


def every_operation():
    step = graphs.Step((4,), (4,))
    x, h = step.leaves
    values = [node(name, 4, [h, x, h][: op.arity]) for name, op in ELEMENTWISE.items()]
    return step.graph((), (add_all(values) + torch.inf,))


def cases(architecture):
    """Maps a name to the graph, dtype, directions, how rows end, and the expected regime."""
    found = {}
    for i, dtype in enumerate(DTYPES):
        sizes = {"fp64": (48, 200), "fp32": (100, 768)}.get(dtype, (128, 1024))
        for j, (hidden, regime) in enumerate(zip(sizes, (SINGLE, COOPERATIVE), strict=True)):
            walk = 1 + (i + j) % 2, (FULL, LENGTHS, PACKED)[(i + j) % 3]
            found[f"lstm {hidden} {dtype}"] = stock("LSTM", hidden), dtype, *walk, regime
    hopper_only = SINGLE if architecture == 90 else COOPERATIVE
    medium = CLUSTER if architecture == 90 else COOPERATIVE
    return found | {
        "lstm 512 bf16": (stock("LSTM", 512), "bf16", 2, PACKED, medium),
        "gru 384 tf32": (stock("GRU", 384), "tf32", 1, FULL, medium),
        "lstm 128 fp32": (stock("LSTM", 128), "fp32", 1, FULL, hopper_only),
        "lstm 1150 fp16": (stock("LSTM", 1150), "fp16", 1, FULL, COOPERATIVE),
        "gru resets": (plan.with_resets(stock("GRU", 384), True), "bf16", 2, LENGTHS, medium),
        "odd gru": (stock("GRU", 101), "fp16", 2, PACKED, SINGLE),
        "small projection": (stock("LSTM", 128, 64), "bf16", 1, FULL, SINGLE),
        "large projection": (stock("LSTM", 1024, 512), "fp16", 1, FULL, COOPERATIVE),
        "elman": (stock("RNN_RELU", 256), "fp16", 1, FULL, SINGLE),
        "small layer norm": (graphs.layer_norm(128), "tf32", 1, LENGTHS, SINGLE),
        "large layer norm": (graphs.layer_norm(512), "fp16", 1, FULL, medium),
        "narrow": (graphs.narrow(300), "fp16", 1, FULL, medium),
        "weightless": (graphs.elementwise(300), "fp32", 2, LENGTHS, medium),
        "operations": (every_operation(), "fp32", 1, FULL, SINGLE),
    }


def compile_case(case, architecture):
    """The kernels of training's two passes; inference takes the first with fewer stores."""
    graph, dtype, directions, ends, _ = case
    card = Card(architecture, PROCESSORS[architecture], SHARED_MEMORY[architecture])
    wanted = (True,) * (len(graph.inputs) + len(graph.params))
    for program in plan.training(graph, wanted):
        shared = (False,) * len(program.arrays)
        variant = usual_variant(program, dtype, directions, ends, shared)
        buffers, tasks = variant.list_tasks(program)
        (loop,) = [task for task in tasks if isinstance(task, LoopTask)]
        regime, placement = kernel.choose(loop, variant, card)
        source = Printer(
            parts_of(loop.effects), placement, variant, buffers, program.params
        ).source()
        found = {
            "regime": regime.name,
            "threads": 32 * placement.warps,
            "shared": placement.shared_bytes,
        }
        yield found | usage(nvrtc.cubin(source.text, architecture))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNCELLS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_within_the_cards_limits(architecture):
    every_case = cases(architecture)
    for name in every_case if IS_FULL else SAMPLE[architecture]:
        case = every_case[name]
        for found in compile_case(case, architecture):
            assert found["regime"] == case[-1], (name, found)
            assert found["registers"] * found["threads"] <= 65536, (name, found)
            assert found["shared"] <= SHARED_MEMORY[architecture], (name, found)
            assert found["spill"] <= MAX_SPILL, (name, found)


def test_a_small_card_refuses_what_it_cannot_hold():
    with pytest.raises(kernel.TooLarge, match=r"1024 wide with 16\.0 MiB"):
        list(compile_case(cases(86)["lstm 1024 tf32"], 86))


def test_the_counts_of_a_step_are_those_of_the_time_loop():
    """In a cluster, a warp takes a quarter of each of three gates' 256 operands, 16 at a time."""
    _, regime, cubin = next(sass.kernels("GRU-256-bf16", FULL))
    step = sass.time_loop(sass.disassemble(cubin))
    instructions, mmas, barriers, stalls, on_the_path, _ = sass.counts(step)
    assert (regime, mmas, barriers) == (CLUSTER, 12, 2)
    assert instructions < on_the_path < stalls


TEXT = '#include "hardware.cuh"\nKERNEL(32) empty() {}'


def test_the_cache_serves_a_kernel_for_the_same_card_and_headers(monkeypatch):
    image = nvrtc.cubin(TEXT, 90)
    monkeypatch.setattr(nvrtc, "_compile", lambda *args: b"new")
    assert nvrtc.cubin(TEXT, 90) == image and image.startswith(b"\x7fELF")
    assert nvrtc.cubin(TEXT, 80) == b"new"
    monkeypatch.setattr(nvrtc, "_headers", dict)
    assert nvrtc.cubin(TEXT, 90) == b"new"


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: b"x" + x[1:]])
def test_a_damaged_entry_is_replaced(cache, damage):
    image = nvrtc.cubin(TEXT, 90)
    (path,) = cache.glob("*.kernel")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert nvrtc.cubin(TEXT, 90) == image and path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file, which stops root too")
    assert nvrtc.cubin(TEXT, 90).startswith(b"\x7fELF")


def test_many_may_fill_the_cache_at_once(cache):
    with ThreadPoolExecutor(4) as pool:
        images = set(pool.map(nvrtc.cubin, [TEXT] * 8, [90] * 8))
    assert len(images) == 1 and sorted(p.suffix for p in cache.iterdir()) == [".cu", ".kernel"]


def test_a_failure_gives_the_compilers_log():
    with pytest.raises(RuntimeError, match=r'identifier "missing" is undefined'):
        nvrtc.cubin(TEXT.replace("{}", "{ missing(); }"), 90)


if __name__ == "__main__":
    for name, case in cases(int(sys.argv[1])).items():
        for found in compile_case(case, int(sys.argv[1])):
            print(name, found, flush=True)
