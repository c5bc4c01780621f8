"""GPU arrays of a library that pynccl has never heard of, one for each protocol."""

import contextlib
import ctypes

import pytest
from streams.support import cuda, peek, raw_stream

from pynccl import _glue

LEGACY = 1
_TABLE, _USED, _tables = b"dlpack_exchange_api", b"used_dltensor_versioned", []


def _python(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_object, _address, _text = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
_new_capsule = _python("PyCapsule_New", _object, _address, _text, _address)
_pointer_in = _python("PyCapsule_GetPointer", _address, _object, _text)
_rename = _python("PyCapsule_SetName", ctypes.c_int, _object, _text)


class Memory:
    """Four int32 of another library, which works on `stream`."""

    def __init__(self, stream, *, readonly=False):
        self.stream, self.readonly = stream, readonly
        self.address, self.shape = int(cuda("cuMemAlloc", 16)), (4,)
        self.device = int(cuda("cuCtxGetDevice"))

    def fill(self, value):
        cuda("cuMemsetD32Async", self.address, value, 4, self.stream)

    def read(self):
        return peek(self.address, 4, self.stream).tolist()


class Versioned(Memory):
    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, *, stream=None, max_version=None):
        assert int(cuda("cuCtxGetDevice")) == self.device  # PyTorch insists on it
        if stream != -1:
            event = cuda("cuEventCreate", 0)
            cuda("cuEventRecord", event, self.stream)
            cuda("cuStreamWaitEvent", stream or LEGACY, event, 0)
            cuda("cuEventDestroy", event)
        return self.capsule(versioned=bool(max_version))

    def capsule(self, *, versioned):
        layout = self.address, self.shape, 0, 32, 2, self.device
        return _glue.export_dlpack(self, *layout, versioned, self.readonly)


class Described(Memory):
    changes = ()

    @property
    def __cuda_array_interface__(self):
        data = self.address, self.readonly
        fields = {"shape": self.shape, "typestr": "<i4", "data": data, "stream": self.stream}
        return {"version": 3, **fields, **dict(self.changes)}


class Old(Versioned, Described):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(ctypes.c_void_p))
def _export(x, out):
    Exchanged.current = x.stream
    capsule = x.capsule(versioned=True)
    out[0] = _pointer_in(capsule, b"dltensor_versioned")
    return _rename(capsule, _USED)


@ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.POINTER(ctypes.c_void_p))
def _current_stream(device_type, device, out):
    out[0] = Exchanged.current
    return 0


def exchange_table(major, older=None):
    """A DLPackExchangeAPI, in words: its version, an older table, and five functions."""
    export, stream = (ctypes.cast(each, ctypes.c_void_p) for each in (_export, _current_stream))
    words = (ctypes.c_void_p * 7)(
        major, older and _pointer_in(older, _TABLE), 0, export, 0, 0, stream
    )
    _tables.append(words)
    return _new_capsule(words, _TABLE, None)


class Exchanged(Versioned):
    """It also has DLPack's table of C functions, as PyTorch's tensors do."""

    __dlpack_c_exchange_api__ = exchange_table(1)


@contextlib.contextmanager
def foreign(protocol, value, **options):
    with raw_stream() as stream:
        x = globals()[protocol](stream, **options)
        x.fill(value)
        yield x
    cuda("cuMemFree", x.address)


protocols = pytest.mark.parametrize("protocol", ["Versioned", "Old", "Described", "Exchanged"])
