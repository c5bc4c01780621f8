"""The fold's C: its conversions by themselves, and its loops for each instruction set."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conformance import oracle
from conformance.problems import Problem
from conformance.test_conversions import every_pattern, sweep
from standin.compiler import product_flags
from values import test_arithmetic

import pynccl
from pynccl._devices.cpu import library

SOURCES = Path(__file__).resolve().parents[2] / "src" / "fold"
C_NAMES = dict(zip(oracle.NARROW, ["F16", "BF16", "E4M3", "E5M2"], strict=True))
PROBE = """
#include "arithmetic.h"
#define EXPOSE(T)                                                       \\
    void load_##T(const T##_stored *in, T##_wide *out, int count)       \\
    { while (count--) out[count] = T##_load(in[count]); }               \\
    void store_##T(const T##_wide *in, T##_stored *out, int count)      \\
    { while (count--) out[count] = T##_store(in[count]); }
EACH_FLOAT(EXPOSE)
"""


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    path = tmp_path_factory.mktemp("fold") / "probe.so"
    flags = [*product_flags("COMMON_FLAGS"), "-fvisibility=default", "-shared", f"-I{SOURCES}"]
    command = [os.environ.get("CC", "cc"), *flags, "-x", "c", "-", "-o", path]
    subprocess.run(command, input=PROBE, text=True, check=True)
    probe = ctypes.CDLL(path)

    def convert(values, dtype):
        name = (
            f"store_{C_NAMES[dtype]}" if dtype in C_NAMES else f"load_{C_NAMES[values.dtype.name]}"
        )
        out = np.empty(values.shape, dtype)
        addresses = (ctypes.c_void_p(array.ctypes.data) for array in (values, out))
        getattr(probe, name)(*addresses, values.size)
        return out

    return convert


@pytest.mark.parametrize("dtype", oracle.NARROW)
def test_every_pattern_widens_exactly(convert, dtype):
    values = every_pattern(dtype)
    with np.errstate(all="ignore"):
        oracle.assert_same(convert(values, "float32"), values.astype("float32"))


@pytest.mark.parametrize("dtype", oracle.NARROW)
def test_float32_rounds_to_the_nearest_and_ties_to_even(convert, dtype):
    """Every float32's top 20 bits, among which each tie is, with the low 12 at and around it."""
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    for lower in (0, 1, 0xFFF):
        values = (upper | np.uint32(lower)).view("float32")
        with np.errstate(all="ignore"):
            oracle.assert_same(convert(values, dtype), values.astype(dtype))


def exercise(comm):
    if comm.size == 2 and comm.rank == 0:
        test_arithmetic.test_every_cast_gives_numpys_bits(comm)
        for name in test_arithmetic.OPERATORS:
            test_arithmetic.test_every_operator_gives_numpys_bits_or_its_error(comm, name)
    for dtype in oracle.NARROW:
        sweep(comm, dtype)
    for dtype in oracle.REDUCIBLE:
        for op in oracle.ops_of(dtype):
            problem = Problem(comm, "all_reduce", dtype, (1091,), op)
            problem.check(problem.run(problem.x))


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512"])
@pytest.mark.slow
def test_each_instruction_set_gives_the_same_bits(level):
    environment = os.environ | {"PYNCCL_VECTOR": level}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    flags = Path("/proc/cpuinfo").read_text().split()
    if level != "baseline" and level.replace("512", "512vl") not in flags:
        pytest.skip(f"this processor has no {level}")
    assert done.stdout.strip() == level


if __name__ == "__main__":
    for size in (2, 3):  # two rows have loops of their own
        pynccl.spawn(exercise, size, threads=True, backend="host")
    print(ctypes.CFUNCTYPE(ctypes.c_char_p)(("pyncclHostVectorCode", library().cdll))().decode())
