"""Faults planted in the back ends' real PTX. Each must fail a check that passes without it."""

import contextlib
import re
from unittest import mock

import pytest
import torch

import rnncells
from helpers import gpu_checks
from helpers.graphs import Step, stock
from rnncells.backends.gpu import call, regimes
from rnncells.backends.walk import Walk

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from helpers import ptx
from rnncells.backends import cuda
from rnncells.backends.cuda import nvrtc

BACKENDS = {regime.name: regime.backend for regime in regimes.REGIMES}
BARRIER = r"bar\.sync\s+0;"
VOTE = r"bar\.red\.or\.pred\s+(%\w+), 0, %\w+;"


@contextlib.contextmanager
def planted(regime, edit):
    """``edit`` gets each launch of a kernel that multiplies."""
    with ptx.emulated() as card, rnncells.use_backend(BACKENDS[regime]), gpu_checks.only(regime):
        card.edit = lambda launch: edit(launch) if "mma" in launch.ptx else launch
        yield


def check(regime, edit, hidden=32):
    with planted(regime, edit):
        gpu_checks.check_in("fp16", stock("RNN_TANH", hidden), Walk(3, 5), "cpu")


def replacing(pattern, replacement, which=None):
    """Changes every match in the PTX, or the one with this index."""

    def edit(launch):
        matches, text = list(re.finditer(pattern, launch.ptx)), launch.ptx
        if not matches:
            pytest.fail(f"the kernel has no {pattern}")
        for match in reversed(matches) if which is None else [matches[which]]:
            text = text[: match.start()] + match.expand(replacement) + text[match.end() :]
        return launch._replace(ptx=text)

    return edit


@pytest.mark.parametrize("regime", ["single-block", "cluster", "cooperative", "resident"])
def test_with_no_fault_the_check_passes(regime):
    check(regime, lambda launch: launch)


@pytest.mark.parametrize(
    ("regime", "which", "space"),
    [
        ("single-block", 0, "shared"),  # after the boards are cleared
        ("single-block", 1, "shared"),  # the meeting
        ("cluster", 0, "shared"),  # before the warps' sums are added
        ("cooperative", 0, "global"),  # before the release
        ("cooperative", 1, "shared"),  # before the warps' sums are added
        ("resident", 0, "shared"),
        ("resident", -1, "shared"),
    ],
)
def test_a_removed_barrier(regime, which, space):
    with pytest.raises(ptx.Fault, match=f"race: .* {space} memory"):
        check(regime, replacing(BARRIER, "", which))


@pytest.mark.parametrize(
    ("regime", "start"),
    [("single-block", r"cvt\.rn\.f16x2\.f32\s+%\w+, "), ("resident", r"mov\.b32\s+%\w+, \{")],
    ids=["cuda", "triton"],
)
def test_two_halves_packed_the_wrong_way_round(regime, start):
    with pytest.raises(AssertionError, match="not close"):
        check(regime, replacing(rf"({start})(%\w+), (%\w+)", r"\1\3, \2"))


@pytest.mark.parametrize("regime", ["single-block", "resident"])
@pytest.mark.parametrize(("offset", "fault"), [(16, "out of bounds"), (1, "misaligned|bounds")])
def test_a_store_beside_its_place(regime, offset, fault):
    with pytest.raises(ptx.Fault, match=fault):
        check(regime, replacing(r"(st\.global\S+\s+\[ ?%\w+)( \+ 0 )?\]", rf"\1+{offset}]"))


@pytest.mark.parametrize("regime", ["single-block", "resident"])
def test_too_little_shared_memory(regime):
    with pytest.raises(ptx.Fault, match=r"out of bounds: .* shared"):
        check(regime, lambda launch: launch._replace(shared_bytes=launch.shared_bytes - 16))


def test_shared_memory_that_is_not_cleared():
    """The board's padding is multiplied by zero, which is harmless unless it is NaN."""
    with pytest.raises(ptx.Fault, match="uninitialized"):
        check("single-block", replacing(r"st\.shared\.v[24]\.[^;]*;", ""), hidden=21)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param(r"ld\.acquire", "ld.relaxed", id="no acquire"),
        pytest.param(VOTE, r"setp.ne.u32 \1, 0, 0;", id="no barrier after the acquire"),
        pytest.param(r"red\.release", "red.relaxed", id="no release"),
        pytest.param(r"ld\.acquire\S+ (%\w+)[^;]*;", r"mov.u32 \1, 1000;", id="no wait"),
        pytest.param(r"ld\.acquire\S+ (%\w+)[^;]*;", r"\g<0> add.u32 \1, \1, 1;", id="one short"),
    ],
)
def test_a_meeting_of_blocks_that_orders_nothing(pattern, replacement):
    with pytest.raises(ptx.Fault, match=r"race: .* global memory"):
        check("cooperative", replacing(pattern, replacement))


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        pytest.param(r"acquire\.cluster", "relaxed.cluster", "unfinished copy", id="no acquire"),
        pytest.param(r"acquire\.cluster", "acquire.cta", "unfinished copy", id="narrow scope"),
        pytest.param(r"mbarrier\.try_wait[^;]*", "setp.eq.u32 p, 0, 0", "race", id="no wait"),
        pytest.param(VOTE, r"setp.ne.u32 \1, 0, 0;", "race", id="no barrier after the wait"),
        pytest.param(r"barrier\.cluster\.\w+;", "", "race|no mbarrier", id="no start together"),
        pytest.param(r"cluster\.arrive", r"\g<0>.relaxed", "race", id="no release at the start"),
        pytest.param(r"st\.async[^;]*;", "", "hang", id="nothing sent"),
        pytest.param(r"(mapa[^;]*, )%\w+;", r"\g<1>2;", "no block is running", id="wrong rank"),
    ],
)
def test_a_broken_meeting_in_a_cluster(pattern, replacement, fault):
    with pytest.raises(ptx.Fault, match=fault):
        check("cluster", replacing(pattern, replacement))


@pytest.mark.parametrize(
    ("edits", "fault"),
    [
        ({b"turn = BOARD_BYTES - turn": b"turn = 0"}, "race: .* shared memory"),
        ({b"meetings % 2 * 8": b"0", b"meetings / 2 % 2": b"meetings % 2"}, "race: .* mbarrier"),
    ],
    ids=["one board", "one mbarrier"],
)
def test_a_cluster_that_does_not_alternate(monkeypatch, edits, fault):
    headers = dict(nvrtc._headers())
    for old, new in edits.items():
        assert old in headers[b"team.cuh"]
        headers[b"team.cuh"] = headers[b"team.cuh"].replace(old, new)
    monkeypatch.setattr(nvrtc, "_headers", lambda: headers)
    with pytest.raises(ptx.Fault, match=fault):
        check("cluster", lambda launch: launch)


def without_a_block(launch):
    return launch._replace(grid=(launch.grid[0] - 1, 1, 1))


@pytest.mark.parametrize(
    "edit", [without_a_block, lambda launch: launch._replace(cooperative=False)]
)
def test_a_wait_for_a_block_that_is_not_running(edit):
    with pytest.raises(ptx.Fault, match=r"hang: .*ld\.acquire"):
        check("cooperative", edit)


@pytest.mark.parametrize("stage", ["forward", "backward"])
@pytest.mark.parametrize(
    ("regime", "arrival"), [("cluster", "mbarrier.arrive"), ("cooperative", "red.release")]
)
def test_a_kernel_that_gives_up_leaves_nan_and_the_next_call_raises(regime, arrival, stage):
    impatient = replacing(r"\b1677721[567]\b", "100")  # the limit of 2^24 polls
    # A block's third arrival is lost.
    forgetful = replacing(
        rf"(?s)\A(.*?\.entry[^{{]*\{{)(.*)({arrival}[^;]*;)",
        r"\1 .reg .u32 n; .reg .pred p; mov.u32 n, 0; \2"
        r" add.u32 n, n, 1; setp.ne.u32 p, n, 3; @p \3",
    )
    layer, x = rnncells.GRU(4, 32, dtype=torch.float16), torch.randn(5, 3, 4).half()
    x.requires_grad_()
    with ptx.emulated() as card, rnncells.use_backend("cuda"), gpu_checks.only(regime):
        expected, _ = layer(x)
        assert not cuda.has_timed_out(x.device)
        card.edit = lambda launch: impatient(forgetful(launch)) if arrival in launch.ptx else launch
        if stage == "forward":
            found, state = layer(x)
            assert torch.equal(found[:2], expected[:2])
            assert found[2:].isnan().all() and state.isnan().all()
        else:
            expected.sum().backward()
            assert x.grad[:2].isnan().all() and layer.weight_hh_l0.grad.isnan().all()
        assert cuda.has_timed_out(x.device)
        with pytest.raises(RuntimeError, match="gave up waiting"):
            layer(x)


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        pytest.param(r"gpu\.acquire", "gpu.relaxed", id="no acquire"),
        pytest.param(r"gpu\.release", "gpu.relaxed", id="no release"),
        pytest.param(  # Triton 3.9 adds a barrier of its own to ours
            r"(?s)(?:bar\.sync\s+0;[^;]*?){1,2}((?:(?!bar\.sync).)*?gpu\.release)",
            r"\1",
            id="early",
        ),
    ],
)
def test_a_meeting_of_stepped_blocks_that_orders_nothing(pattern, replacement):
    with pytest.raises(ptx.Fault, match=r"race: .* global memory"):
        check("stepped", replacing(pattern, replacement), hidden=40)


def test_a_stepped_kernel_that_gives_up_waiting_leaves_nan_and_the_next_call_raises():
    """The meeting after the first step lacks its arrivals."""
    impatient = replacing(r"\b1677721[567]\b", "100")
    forgetful = replacing(r"(atom|red)\.global\.gpu\.release[^;]*;", "mov.u32 %r1, %r1;", -1)
    layer, x = rnncells.GRU(4, 40, dtype=torch.float16), torch.randn(3, 2, 4).half()
    with ptx.emulated() as card, rnncells.use_backend("triton"), gpu_checks.only("stepped"):
        expected, _ = layer(x)
        assert not cuda.has_timed_out(x.device)
        card.edit = lambda launch: impatient(forgetful(launch))
        found, state = layer(x)
        assert torch.equal(found[0], expected[0])
        assert found[1:].isnan().all() and state.isnan().all()
        with pytest.raises(RuntimeError, match="gave up waiting"):
            layer(x)


@pytest.mark.parametrize(
    ("wait", "which", "fault"),
    [
        (r"cp\.async\.wait_group", None, "unfinished copy"),
        (r"wgmma\.wait_group\S*", 0, "wgmma.wait_group"),  # the one in the loop
        (r"wgmma\.wait_group\S*", None, "without having waited"),
    ],
)
def test_asynchronous_work_that_is_not_waited_for(wait, which, fault):
    step = Step((136,), ())
    graph = step.graph((step.linear(step.leaves[0], 136),), ())
    with (
        planted("stepped", replacing(rf"({wait})\s+\d+;", r"\1 99;", which)),
        mock.patch.object(call, "is_cublas_precision", lambda *args: False),
        pytest.raises(ptx.Fault, match=f"race: .*{fault}"),
    ):
        gpu_checks.check_in("fp16", graph, Walk(10, 27), "cpu")


def test_an_unknown_form_of_a_known_instruction():
    with pytest.raises(ptx.Unsupported, match=r"opcode cvt\.rz\.f16x2\.f32"):
        check("single-block", replacing(r"cvt\.rn\.f16x2", "cvt.rz.f16x2"))
