"""Runs a PTX kernel on the CPU. See translator.py and machine.h."""

import ctypes
import functools
import hashlib
import mmap
from ctypes import c_uint64, c_void_p
from pathlib import Path

import numpy as np
from ptx.translator import Translator
from standin import compiler

HERE = Path(__file__).resolve().parent
READ, WRITE = 1, 2
FAULTS = [None, "a misaligned access", "a forbidden access", "a race between threads"]
MAP_NORESERVE = 0x4000


class Fault(Exception):
    """The kernel has misused memory."""


class State(ctypes.Structure):
    """`struct machine` of machine.h."""

    _fields_ = (
        ("size", c_uint64),
        *((name, c_void_p) for name in ("bytes", "rights", "users", "argument")),
        ("argument_size", c_uint64),
        ("loads", c_uint64 * 17),
        ("stores", c_uint64 * 17),
        ("fault_address", c_uint64),
    )


class Pair(ctypes.Structure):
    _fields_ = (("x", c_uint64), ("y", c_uint64))


def untouched(count, dtype):
    """Zeros that take no memory until they are used."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags), dtype)


class Memory:
    """The memory of one launch. A kernel may touch only the bytes of its arrays."""

    def __init__(self, size):
        self.bytes, self.rights = untouched(size, np.uint8), untouched(size, np.uint8)
        self.users = untouched(size, np.uint16)

    def array(self, rights, address, shape, dtype, strides=None):
        array = np.ndarray(shape, dtype, self.bytes, address, strides)
        layout = (*array.shape, array.itemsize), np.uint8, self.rights, address, (*array.strides, 1)
        np.ndarray(*layout)[...] |= rights
        return array


class Kernel:
    def __init__(self, ptx):
        translator = Translator(ptx)
        code, self.argument_bytes = translator.to_c(), translator.argument_bytes
        source = compiler.OUTPUT / f"ptx-{hashlib.sha256(code.encode()).hexdigest()[:16]}.c"
        # Optimizing one function of ten thousand statements takes longer than all the tests.
        flags = ["-O0", "-shared", f"-I{HERE}", "-Wno-unused-label"]
        with compiler.build_lock():
            source.write_text(code)
            library = compiler.make(
                source.with_suffix(".so"), [*flags, source], [HERE / "machine.h"]
            )
        self._launch = ctypes.CDLL(library).launch

    def launch(self, memory, argument, blocks, threads, *, rows=1):
        """Runs `rows` rows of `blocks` blocks. Returns the `State`, with its counts of accesses."""
        assert len(argument) == self.argument_bytes
        arrays = memory.bytes, memory.rights, memory.users, np.frombuffer(argument, np.uint8)
        state = State(memory.bytes.size, *(array.ctypes.data for array in arrays), len(argument))
        if fault := self._launch(ctypes.byref(state), Pair(blocks, rows), Pair(threads, 1)):
            raise Fault(f"{FAULTS[fault]} at address {state.fault_address}")
        return state


@functools.cache
def shipped(name):
    return Kernel((compiler.ROOT / "pynccl" / "_devices" / f"{name}.ptx").read_text())
