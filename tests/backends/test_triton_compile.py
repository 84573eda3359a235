"""Compiles the kernels for real cards, with no card. Run as a script, it prints what they use."""

import json
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import triton
from torch.torch_version import TorchVersion

from helpers import graphs as steps
from helpers.gpu_checks import template_of
from helpers.kernel_limits import DTYPES, MAX_SPILL, SHARED_MEMORY, usage, usual_variant
from helpers.support import IS_FULL
from rnncells.backends.gpu.call import FULL, LENGTHS, PACKED
from rnncells.backends.gpu.shaped import recurrence_of
from rnncells.backends.triton import for_task, launch, shaped
from rnncells.compiler.ir.graph import add_all, node
from rnncells.compiler.ir.operations import ELEMENTWISE
from rnncells.compiler.planning import plan

INSTRUCTIONS = {
    "multiplies tf32": r"mma\S*\.tf32",
    "rounds to tf32": r"cvt\.rna\.tf32\.f32",
    "flushes denormals": r"(setp|mul|fma|div\.rn)\S*\.ftz",
    "divides exactly": r"div\.rn\.f32",
}
LARGEST_RESIDENT = {"fp16": 128, "bf16": 100, "tf32": 64, "fp32": 64, "fp64": 32}
# Every dtype, template and way for rows to end. The third card's test adds two stepped kernels.
SAMPLE = {
    80: [
        "lstm 100 bf16",
        "lstm 32 fp64",
        "gru 128 tf32",
        "weightless fp16",
        "operations fp32",
        "odd heads fp64",
    ],
    90: [
        "lstm 128 fp16",
        "lstm 64 fp32",
        "gru 128 tf32",
        "large layer norm",
        "small narrow",
        "heads fp32",
    ],
}


def every_operation():
    step = steps.Step((4,) * 3, ())
    values = [node(name, 4, step.leaves[: op.arity]) for name, op in ELEMENTWISE.items()]
    return step.graph((add_all(values) + torch.inf,), ())


def cases(architecture):
    """Maps a name to the graph, dtype, directions, how rows end, and the expected template."""
    found = {}
    for i, (dtype, size) in enumerate(LARGEST_RESIDENT.items()):
        crashes = dtype == "fp32" and TorchVersion(triton.__version__) >= "3.9"  # if resident
        small = "stepped" if crashes else "all_steps"
        for j, (hidden, template) in enumerate([(size, small), (1150, "stepped")]):
            walk = 1 + i % 2, (FULL, LENGTHS, PACKED)[(i + j) % 3]
            found[f"lstm {hidden} {dtype}"] = steps.stock("LSTM", hidden), dtype, *walk, template
        found[f"weightless {dtype}"] = steps.elementwise(300), dtype, 2, LENGTHS, "all_steps"
    with_resets = plan.with_resets(steps.stock("GRU", 384), True)
    hopper_only = "all_steps" if architecture == 90 else "stepped"
    return found | {
        "gru 128 tf32": (steps.stock("GRU", 128), "tf32", 1, FULL, hopper_only),
        "gru with resets": (with_resets, "bf16", 2, LENGTHS, "stepped"),
        "projection": (steps.stock("LSTM", 512, 200), "fp16", 1, FULL, "stepped"),
        "odd width": (steps.stock("LSTM", 301), "fp16", 1, FULL, "stepped"),
        "elman": (steps.stock("RNN_RELU", 128), "tf32", 1, FULL, "all_steps"),
        "small layer norm": (steps.layer_norm(64), "fp16", 1, LENGTHS, "all_steps"),
        "large layer norm": (steps.layer_norm(512), "bf16", 1, FULL, "stepped"),
        "widest layer norm": (steps.layer_norm(2048), "bf16", 1, FULL, "stepped"),
        "small narrow": (steps.narrow(19), "tf32", 1, FULL, "all_steps"),
        "large narrow": (steps.narrow(300), "fp16", 1, FULL, "stepped"),
        "no parameter": (steps.no_parameter(7), "fp32", 1, FULL, "all_steps"),
        "heads fp32": (steps.delta_rule(4, 64, 64), "fp32", 1, FULL, "one_row"),
        "odd heads fp64": (steps.delta_rule(3, 30, 20), "fp64", 1, FULL, "one_row"),
        "operations fp32": (every_operation(), "fp32", 1, FULL, "all_tokens"),
        "operations fp64": (every_operation(), "fp64", 1, FULL, "all_tokens"),
    }


def barriers_in_loop(ptx):
    """Those between the first label that a later branch goes back to, and that branch."""
    loop = re.search(r"(?s)(\$L__BB\w+):.*?bra(\.uni)?\s+\1;", ptx)
    return loop[0].count("bar.sync") if loop else 0


def compile_case(case, architecture):
    """Each kernel that the back end would launch for training on such a card."""
    graph, dtype, directions, ends, _ = case
    found = {}

    def loaded(source, device):
        kernel = launch.compile_for(source, architecture)
        if kernel.metadata.shared > SHARED_MEMORY[architecture] and "all_steps" in source.text:
            return None
        return found.setdefault(source, kernel)

    with mock.patch.object(launch, "_loaded", loaded):
        wanted = (True,) * (len(graph.inputs) + len(graph.params))
        for program in plan.training(graph, wanted):
            if program.is_shaped:
                loaded(shaped.source_for(recurrence_of(program), DTYPES[dtype][0]).source, None)
                continue
            shared = tuple(i == 0 and directions == 2 for i in range(len(program.arrays)))
            variant = usual_variant(program, dtype, directions, ends, shared)
            tasks = variant.list_tasks(program)
            for task in tasks.tasks:
                for_task(task, program, variant, tasks)
    return [
        {"template": template_of(source), "cache key": kernel.hash}
        | {"shared": kernel.metadata.shared, "barriers": barriers_in_loop(kernel.asm["ptx"])}
        | {name: bool(re.search(text, kernel.asm["ptx"])) for name, text in INSTRUCTIONS.items()}
        | usage(kernel.asm["cubin"])
        for source, kernel in found.items()
    ]


def in_subprocess(cache, architecture, *names, seed="0"):
    """Triton cannot compile in a process that imported it as an interpreter."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(cache), "PYTHONHASHSEED": seed}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, str(architecture), *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(json.loads(line) for line in done.stdout.splitlines())


def assert_within_limits(report, architecture):
    for name, found in report.items():
        for kernel in found:
            assert kernel["shared"] <= SHARED_MEMORY[architecture], (name, kernel)
            assert kernel["spill"] <= MAX_SPILL, (name, kernel)
            assert kernel["rounds to tf32"] == kernel["multiplies tf32"], (name, kernel)
            assert not kernel["flushes denormals"], (name, kernel)


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_within_the_cards_limits(tmp_path, architecture):
    every_case = cases(architecture)
    names = list(every_case) if IS_FULL else SAMPLE[architecture]
    report = in_subprocess(tmp_path, architecture, *names)
    for name in names:
        kernels, template = report[name], every_case[name][-1]
        templates = {kernel["template"] for kernel in kernels}
        assert template in templates and (template != "all_steps" or "stepped" not in templates)
        if name == "operations fp32":
            assert all(kernel["divides exactly"] for kernel in kernels)
        if name in ("lstm 128 fp16", "lstm 100 bf16"):  # in TF32, Triton 3.6 keeps a few more
            assert [x["barriers"] for x in kernels if x["template"] == "all_steps"] == [2, 2], name
    spills = TorchVersion(triton.__version__) < "3.7" and report.pop("odd heads fp64", None)
    assert_within_limits(report, architecture)
    if spills:
        pytest.xfail("Triton 3.6 spills 280 bytes for a thread in 'odd heads fp64'")


def test_a_card_with_less_shared_memory_steps_and_a_second_process_finds_the_cache(tmp_path):
    names = ("lstm 128 fp16", "gru with resets", *["lstm 1150 bf16"] * IS_FULL)
    report = in_subprocess(tmp_path, 86, *names)
    assert_within_limits(report, 86)
    assert "all_steps" not in [kernel["template"] for kernel in report[names[0]]]
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")}
    assert in_subprocess(tmp_path, 86, *names, seed="1") == report
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")} == files != {}


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    every_case = cases(architecture)
    for name in sys.argv[2:] or every_case:
        print(json.dumps([name, compile_case(every_case[name], architecture)]), flush=True)
