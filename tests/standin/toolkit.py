"""Short ways for the stand-in's own tests to call CUDA and NCCL, without pynccl in between."""

import ctypes
import threading
import time
from ctypes import byref, c_int, c_size_t, c_void_p

import ml_dtypes
import numpy as np
from cuda.bindings import driver as cu

from standin import Controls

Result = cu.CUresult

SUCCESS, CUDA_ERROR, SYSTEM_ERROR, INTERNAL_ERROR = 0, 1, 2, 3
INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 4, 5, 6, 7
SUM, PROD, MAX, MIN, AVG = range(5)
BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
DTYPES = [*map(np.dtype, ["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8", BF16, E4M3, E5M2])]
UNSET = -(2**31)


def ok(returned):
    """The value that a successful cuda-bindings call returned."""
    code, *values = returned
    assert code == Result.CUDA_SUCCESS, code
    return values[0] if len(values) == 1 else values


def eventually(condition):
    while not condition():  # the process has a deadline
        time.sleep(0.001)


class Background(threading.Thread):
    """Makes a call that may block on another thread, in the same context."""

    def __init__(self, function, *arguments):
        super().__init__(daemon=True)
        self.context, self.call = ok(cu.cuCtxGetCurrent()), lambda: function(*arguments)
        self.start()

    def run(self):
        ok(cu.cuCtxSetCurrent(self.context))
        self.returned = self.call()

    def is_blocked(self):
        self.join(0.03)
        return self.is_alive()

    def result(self):
        self.join()
        return self.returned


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """The start of ncclConfig_t, as in NCCL 2.26."""

    _fields_ = (
        ("size", c_size_t),
        *((name, ctypes.c_uint) for name in ["magic", "version"]),
        *((name, c_int) for name in ["blocking", "cgaClusterSize", "minCTAs", "maxCTAs"]),
        ("netName", ctypes.c_char_p),
        *((name, c_int) for name in ["splitShare", "trafficClass"]),
    )

    def __init__(self, **fields):
        unset = {name: UNSET for name, kind in self._fields_ if kind is c_int}
        super().__init__(ctypes.sizeof(self), 0xCAFEBEEF, 22600, **unset | fields)


class Buffer:
    """Device memory that holds a copy of `values`."""

    def __init__(self, values, dtype="f4"):
        values = np.array(values, dtype)
        self.dtype, self.count, self.nbytes = values.dtype, values.size, values.nbytes
        self.address = int(ok(cu.cuMemAlloc(self.nbytes)))
        self.context = ok(cu.cuCtxGetCurrent())
        ok(cu.cuMemcpyHtoD(self.address, values, self.nbytes))
        ok(cu.cuStreamSynchronize(0))

    def read(self):
        """Does not wait for non-blocking streams."""
        values = np.empty(self.count, self.dtype)
        ok(cu.cuCtxPushCurrent(self.context))
        ok(cu.cuMemcpyDtoH(values.ctypes.data, self.address, self.nbytes))
        ok(cu.cuCtxPopCurrent())
        return values.tolist()

    def describe(self):
        return c_void_p(self.address), c_size_t(self.count), DTYPES.index(self.dtype)


class Comm:
    """A communicator and a stream for it. Its calls return NCCL's result."""

    def __init__(self, gpu, handle):
        self.nccl, self.handle, self.stream = gpu.nccl, handle, gpu.stream()

    def call(self, name, *arguments, stream=None):
        stream = c_void_p(self.stream if stream is None else stream)
        return getattr(self.nccl, name)(*arguments, self.handle, stream)

    def all_reduce(self, buffer, op=SUM, *, stream=None):
        address, count, dtype = buffer.describe()
        return self.call("ncclAllReduce", address, address, count, dtype, op, stream=stream)

    def send(self, buffer, peer):
        return self.call("ncclSend", *buffer.describe(), peer)

    def recv(self, buffer, peer):
        return self.call("ncclRecv", *buffer.describe(), peer)

    def reduced(self, values, dtype="f4", op=SUM):
        buffer = Buffer(values, dtype)
        assert self.all_reduce(buffer, op) == SUCCESS
        self.wait()
        return buffer.read()

    def ask(self, name):
        value = c_int()
        assert getattr(self.nccl, name)(self.handle, byref(value)) == SUCCESS
        return value.value

    def state(self):
        return self.ask("ncclCommGetAsyncError")

    def settle(self):
        eventually(lambda: self.state() != IN_PROGRESS)
        return self.state()

    def wait(self):
        ok(cu.cuStreamSynchronize(self.stream))

    def is_idle(self):
        return cu.cuStreamQuery(self.stream) == (Result.CUDA_SUCCESS,)


class Gpu(Controls):
    """What a test's body gets."""

    def __init__(self, rank, size):
        super().__init__()
        self.rank, self.size, self.nccl = rank, size, self._nccl

    def use(self, device=0):
        ok(cu.cuInit(0))
        context = ok(cu.cuDevicePrimaryCtxRetain(device))
        ok(cu.cuCtxSetCurrent(context))
        return context

    def stream(self, *, blocking=False):
        return int(ok(cu.cuStreamCreate(0 if blocking else 1)))

    def event(self, stream):
        event = ok(cu.cuEventCreate(0))
        ok(cu.cuEventRecord(event, stream))
        return event

    def unique_id(self):
        unique_id = UniqueId()
        assert self.nccl.ncclGetUniqueId(byref(unique_id)) == SUCCESS
        return unique_id

    def try_init(self, *, size=None, unique_id=None, **config):
        handle = c_void_p()
        unique_id = unique_id or self.unique_id()
        arguments = size or self.size, unique_id, self.rank, byref(Config(**config))
        return self.nccl.ncclCommInitRankConfig(byref(handle), *arguments), handle

    def init(self, **config):
        """One rank in each process."""
        self.use(self.rank)
        result, handle = self.try_init(**config)
        comm = Comm(self, handle)
        assert (result, comm.settle()) == (SUCCESS if config.get("blocking", 1) else IN_PROGRESS, 0)
        return comm

    def init_all(self, size=2, *, connect=True):
        """Every rank in this process, each with a buffer that holds its rank plus one."""
        handles = (c_void_p * size)()
        assert self.nccl.ncclCommInitAll(handles, size, None) == SUCCESS
        comms = []
        for rank in range(size):
            self.use(rank)
            comms.append(Comm(self, c_void_p(handles[rank])))
            comms[-1].buffer, comms[-1].spare = Buffer([rank + 1] * 4), Buffer([0] * 4)
        self.use(0)
        if connect:
            assert self.group(lambda comm: comm.all_reduce(comm.spare), comms) == SUCCESS
            for comm in comms:
                comm.wait()
        return comms

    def group(self, function, items):
        assert self.nccl.ncclGroupStart() == SUCCESS
        for item in items:
            function(item)
        return self.nccl.ncclGroupEnd()

    def expect_violation(self, words):
        violations = self.take_violations()
        assert violations and all(words in line for line in violations), violations
