"""`ncclAllReduce` through ctypes and nothing else: the least that Python can pay for the call."""

import ctypes
from ctypes import c_int, c_size_t, c_void_p

from pynccl import nccl

STATEMENT = "bare(source, target, count, FLOAT32, SUM, bare_comm, handle)"


def connect(size: int, rank: int, identity: bytes) -> dict[str, object]:
    """Join a communicator, and return the names in `STATEMENT` that belong to no buffer."""
    lib, comm = nccl.load(), c_void_p()
    lib.ncclCommInitRank(comm, size, nccl.ncclUniqueId.from_buffer_copy(identity), rank)
    kind = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p)
    bare = kind(lib.address("ncclAllReduce"))
    return {"bare": bare, "bare_comm": comm.value, "FLOAT32": nccl.ncclFloat32, "SUM": nccl.ncclSum}


def unique_id() -> bytes:
    identity = nccl.ncclUniqueId()
    nccl.load().ncclGetUniqueId(identity)
    return bytes(identity)
