"""The PTX executor catches what it is there to catch."""

import struct

import numpy as np
import pytest
from ptx.machine import READ, WRITE, Fault, Kernel, Memory
from ptx.translator import Translator, Unknown

# Each thread copies 8 bytes. The argument holds the target, the source, and the threads' spacing.
COPY = """
.version 7.0
.target sm_60
.address_size 64
.visible .entry copy(.param .align 8 .b8 job[24])
{
    .reg .b32 %r<4>;
    .reg .b64 %rd<4>;
    ld.param.v2.u64 {%rd1, %rd2}, [job];
    ld.param.u32 %r1, [job+16];
    mov.u32 %r2, %tid.x;
    mul.wide.u32 %rd3, %r1, %r2;
    add.s64 %rd1, %rd1, %rd3;
    add.s64 %rd2, %rd2, %rd3;
    ld.global.v2.u32 {%r2, %r3}, [%rd2];
    st.global.v2.u32 [%rd1], {%r2, %r3};
    ret;
}
"""


@pytest.fixture(scope="module")
def copy():
    kernel = Kernel(COPY)

    def copy(target=64, source=0, spacing=8, threads=3):
        memory = Memory(128)
        memory.array(READ, 0, 24, np.uint8)[:] = range(24)
        out = memory.array(READ | WRITE, 64, 24, np.uint8)
        kernel.launch(memory, struct.pack("3q", target, source, spacing), 1, threads)
        return out.tolist()

    return copy


def test_a_sound_kernel_runs(copy):
    assert copy() == list(range(24))


@pytest.mark.parametrize(
    ("launch", "fault"),
    [
        ({"source": 4}, "misaligned access at address 4"),
        ({"target": 68}, "misaligned access at address 68"),
        ({"threads": 4}, "forbidden access at address 24"),
        ({"target": 72}, "forbidden access at address 88"),
        ({"target": 0}, "forbidden access at address 0"),
        ({"source": -8}, "forbidden access"),
        ({"spacing": 0}, "race between threads at address 64"),
        ({"target": 72, "source": 64, "threads": 2}, "race between threads at address 72"),
        ({"target": 64, "source": 72, "threads": 2}, "race between threads at address 72"),
    ],
    ids=str,
)
def test_misused_memory_is_a_fault(copy, launch, fault):
    with pytest.raises(Fault, match=fault):
        copy(**launch)


@pytest.mark.parametrize(
    "line",
    [
        "fma.rn.f32 %r1, %r1, %r1, %r1;",
        "add.f32 %r1, %r1, %r1;",
        "add.rn.ftz.f32 %r1, %r1, %r1;",
        "mul.hi.u32 %r1, %r1, %r1;",
        "ld.global.nc.u32 %r1, [%rd1];",
        "mov.u32 %r1, %laneid;",
        ".local .b8 depot[16];",
    ],
)
def test_what_it_does_not_know_is_refused(line):
    with pytest.raises(Unknown):
        Translator(COPY.replace("ret;", line)).to_c()
