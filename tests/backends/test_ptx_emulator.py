"""The emulator on small kernels written in PTX, for what the back ends' own kernels do not show."""

import math
from fractions import Fraction

import numpy as np
import pytest

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from helpers.ptx import Fault, Launch, Unsupported, scheduler

START = 1 << 20
KERNEL = """
.extern .shared .align 16 .b8 board[];
.visible .entry kernel(.param .u64 pointer) {
  .reg .pred p, q; .reg .b32 thread, block, a, b, c; .reg .b64 data, own, x, y, z;
  ld.param.u64 data, [pointer];
  mov.u32 thread, %tid.x;
  mov.u32 block, %ctaid.x;
  mad.wide.u32 own, thread, 4, data;
  BODY
}
"""


def run(body, data=None, blocks=1, threads=64, cooperative=False):
    """``data`` points to the array, and ``own`` to the thread's word of it."""
    data = np.zeros(64, np.uint32) if data is None else data
    shape = (blocks, 1, 1), (threads, 1, 1), 256
    launch = Launch(KERNEL.replace("BODY", body), *shape, START.to_bytes(8, "little"), cooperative)
    scheduler.run(launch, {START: data.view(np.uint8).ravel()})
    return data


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("div.s32 a, -7, 2", -3),
        ("rem.s32 a, -7, 2", -1),
        ("shr.s32 a, -8, 40", -1),
        ("shl.b32 a, 1, 32", 0),
        ("mul.hi.s32 a, -1, 5", -1),
        ("mul.hi.u32 a, -1, 5", 4),
        ("bfe.s32 a, 0xF00, 8, 4", -1),
        ("bfe.u32 a, -1, 28, 8", 15),
        ("bfi.b32 a, 0xAB, -1, 8, 4", -0x401),
        ("prmt.b32 a, 0x03028100, 0x07060504, 0x7940", 0x07FF0400),
        ("shf.l.wrap.b32 a, 0x80000000, 1, 33", 3),
        ("cvt.rzi.s32.f32 a, 0f7F800000", 2**31 - 1),
        ("cvt.rni.s32.f32 a, 0f40200000", 2),  # 2.5
        ("cvt.rn.bf16x2.f32 a, 0f3F808000, 0f3F818000", 0x3F803F82),  # ties go to even
        ("cvt.rna.tf32.f32 a, 0f3F801000", 0x3F802000),  # and here away from zero
        ("add.rz.f32 a, 0f3F800000, 0f80000001", 0x3F7FFFFF),
        ("fma.rp.f32 a, 0f3F800000, 0f3F800000, 0f00000001", 0x3F800001),
        ("sub.bf16x2 a, 0x40403F80, 0x3F803F80", 0x40000000),  # (3, 1) - (1, 1)
        ("mul.f32 a, 0f00000001, 0f40000000", 2),
        ("mul.ftz.f32 a, 0f00000001, 0f40000000", 0),
    ],
)
def test_corners_of_arithmetic(instruction, expected):
    assert run(f"{instruction}; st.global.b32 [own], a;").view(np.int32)[0] == expected


def test_a_float64_product_is_not_rounded_before_its_sum():
    x, y = np.random.default_rng(0).normal(size=(2, 32))
    data = np.stack([x, y, -x * y], 1)
    expected = [float(Fraction(a) * Fraction(b) + Fraction(c)) for a, b, c in data]
    body = """mad.wide.u32 own, thread, 24, data;
        ld.global.f64 x, [own]; ld.global.f64 y, [own+8]; ld.global.f64 z, [own+16];
        fma.rn.f64 x, x, y, z; st.global.f64 [own], x;"""
    assert run(body, data, threads=32)[:, 0].tolist() == expected


def test_threads_that_part_come_together_for_a_shuffle():
    """The loop lies after the shuffle, and no two threads go round it as often."""
    body = """mov.u32 a, 0; mov.u32 b, thread; bra test;
        done: shfl.sync.bfly.b32 a, a, 1, 31, -1; st.global.b32 [own], a; ret;
        again: add.u32 a, a, b; sub.u32 b, b, 1;
        test: setp.eq.u32 p, b, 0; @p bra done; bra again;"""
    assert run(body).tolist() == [math.comb((i ^ 1) + 1, 2) for i in range(64)]


FIRST = "setp.lt.u32 p, thread, 32;"
READ, WRITE = "ld.global.b32 a, [data];", "st.global.b32 [data], 1;"
FAULTS = {
    "past the end": ("ld.global.b32 a, [own+4];", "out of bounds: thread 63"),
    "before the start": ("ld.global.b32 a, [own+-4];", "out of bounds: thread 0"),
    "an unset pointer": ("ld.global.b32 a, [x];", "out of bounds"),
    "a vector on 8 bytes": ("ld.global.v4.b32 {a, a, b, c}, [data+8];", "misaligned"),
    "half written": ("st.shared.b16 [board], 0; bar.sync 0; ld.shared.b32 a, [board];", "uninit"),
    "two values at once": ("st.global.b32 [data], thread;", "race"),
    "write after read": (f"{FIRST} @p {READ} @!p {WRITE}", "race"),
    "first of two readers": (f"{FIRST} {READ} @p {WRITE}", "race"),
    "last of two readers": (f"{FIRST} {READ} @!p {WRITE}", "race"),
    "two barriers": (f"{FIRST} @p bar.sync 0; @!p bar.sync 0;", "divergence"),
    "half a warp": ("setp.lt.u32 p, thread, 16; @p bar.warp.sync -1;", "divergence"),
    "an endless loop": ("again: bra again;", "hang"),
}


@pytest.mark.parametrize(("body", "fault"), FAULTS.values(), ids=FAULTS)
def test_a_fault_raises_and_changes_no_memory(body, fault, monkeypatch):
    monkeypatch.setattr(scheduler, "MOST_INSTRUCTIONS", 1000)
    data = np.zeros(64, np.uint32)
    with pytest.raises(Fault, match=fault):
        run(f"st.global.b32 [own], 5; bar.sync 0; {body}", data)
    assert not data.any()


def test_a_barrier_does_not_order_two_blocks():
    body = "setp.eq.u32 p, block, 0; @p st.global.b32 [own], 1; bar.sync 0; ld.global.b32 a, [own];"
    assert run(body).all()
    with pytest.raises(Fault, match=r"race: .* block 1 .* written by warp 0 of block 0"):
        run(body, blocks=2)


def test_a_barrier_does_not_end_a_products_reading():
    """The descriptor is that of 8 columns at the board's start, with a swizzle of 32 bytes."""
    product = """mul.lo.u32 c, thread, 2; st.shared.b16 [c], 0; bar.sync 0;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
            {a, a, a, a}, {b, b, b, b}, 0xC000000000000000, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned;"""
    overwrite = "bar.sync 0; st.shared.b16 [c], 1; bar.sync 0;"
    wait = "wgmma.wait_group.sync.aligned 0;"
    run(product + wait + overwrite, threads=128)
    with pytest.raises(Fault, match="changed while a product was reading"):
        run(product + overwrite + wait, threads=128)


def handed_over(send, poll, after=""):
    """Block 1 writes a word and raises a flag. Block 0, which starts first, waits and copies it."""
    body = f"""setp.ne.u32 p, thread, 0; @p ret; setp.eq.u32 p, block, 0; @p bra wait;
        st.global.b32 [data+4], 7; {send} [data], 1; ret;
        wait: {poll}.global.u32 a, [data]; setp.eq.u32 q, a, 0; @q bra wait;
        {after} ld.global.b32 a, [data+4]; st.global.b32 [data+8], a;"""
    return run(body, blocks=2, cooperative=True)[2]


def test_what_orders_two_blocks():
    assert handed_over("st.release.gpu.global.u32", "ld.acquire.gpu") == 7
    assert handed_over("membar.gl; atom.global.add.u32 b,", "ld.volatile", "membar.gl;") == 7


@pytest.mark.parametrize(
    "ways",
    [
        ("st.global.u32", "ld.acquire.gpu"),
        ("st.relaxed.gpu.global.u32", "ld.acquire.gpu"),
        ("membar.gl; atom.global.add.u32 b,", "ld.volatile"),
        ("atom.global.add.u32 b,", "ld.volatile", "membar.gl;"),
    ],
    ids=str,
)
def test_what_does_not_order_two_blocks(ways):
    with pytest.raises(Fault, match="race"):
        handed_over(*ways)


@pytest.mark.parametrize(
    "text",
    [
        "sin.approx.f32 a, a;",
        "add.sat.s32 a, a, a;",
        "add.s32 a, a, a, a;",
        "add.s64 x, a, a;",
        "ld.acquire.cta.global.u32 a, [data];",
        "bar.sync 1, 32;",
        "mov.u32 a, %clock;",
        "mov.f32 a, 1.5;",
        "setp.eq.u32 p|q, a, a;",
        ".unknown;",
    ],
)
def test_what_it_does_not_know_raises_even_if_no_thread_gets_there(text):
    with pytest.raises(Unsupported):
        run(f"ret; {text}")
