"""The host library through the plain binding."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pynccl
from pynccl import nccl


def test_ranks_reduce_through_nccls_own_calls():
    library, identifier = nccl.load_host(), nccl.ncclUniqueId()
    library.ncclGetUniqueId(identifier)

    def work(rank):
        comm, size, number = nccl.ncclComm_t(), ctypes.c_int(), ctypes.c_int()
        library.ncclCommInitRank(comm, 3, identifier, rank)
        library.ncclCommCount(comm, size)
        library.ncclCommUserRank(comm, number)
        x = np.full(2, rank + 1, np.float32)
        address = x.ctypes.data
        library.ncclAllReduce(address, address, 2, nccl.ncclFloat32, nccl.ncclSum, comm, None)
        library.ncclCommDestroy(comm)
        return number.value, size.value, x.tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(work, range(3))) == [(rank, 3, [6, 6]) for rank in range(3)]


def test_a_rank_outside_the_communicator_is_an_invalid_argument():
    comm = nccl.ncclComm_t()
    with pytest.raises(pynccl.NcclError) as caught:
        nccl.load_host().ncclCommInitRank(comm, 2, nccl.ncclUniqueId(), 2)
    assert (caught.value.code, comm.value) == (nccl.ncclInvalidArgument, None)
