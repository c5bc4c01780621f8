"""NVIDIA's own Python libraries, unmodified, take the stand-in for a GPU and get right results."""

import numpy as np
from cuda.bindings import driver as cu

from standin.children import in_children
from standin.toolkit import ok


@in_children(2)
def test_nccl4py_gets_right_results_on_two_ranks(gpu):
    import nccl.core as nccl  # only now, so that it finds the stand-in already loaded
    from cuda.core import Device

    device = Device(gpu.rank)
    device.set_current()
    stream = device.create_stream()
    comm = nccl.Communicator.init(nranks=2, rank=gpu.rank, unique_id=nccl.get_unique_id())
    rows = np.array([[1, 2, 3, 4], [10, 20, 30, 40]], "i1")  # it takes a cuda.core Buffer for int8
    me, total, blocks = gpu.rank, rows.sum(axis=0), rows.reshape(2, 2, 2)
    source = device.allocate(4, stream=stream)
    ok(cu.cuMemcpyHtoDAsync(source.handle, rows[me], 4, stream.handle))

    def exchange(source, result, stream):
        with nccl.group():
            comm.send(source, 1 - me, stream=stream)
            comm.recv(result, 1 - me, stream=stream)

    for call, options, expected, ranks in [
        (comm.allreduce, {"op": nccl.SUM}, total, [0, 1]),
        (comm.reduce, {"op": nccl.SUM, "root": 1}, total, [1]),
        (comm.reduce_scatter, {"op": nccl.SUM}, total.reshape(2, 2)[me], [0, 1]),
        (comm.broadcast, {"root": 1}, rows[1], [0, 1]),
        (comm.allgather, {}, rows, [0, 1]),
        (comm.gather, {"root": 0}, rows, [0]),
        (comm.scatter, {"root": 1}, blocks[1, me], [0, 1]),
        (comm.alltoall, {}, blocks[:, me], [0, 1]),
        (exchange, {}, rows[1 - me], [0, 1]),
    ]:
        result, seen = nccl.mem_alloc(expected.size), np.zeros(expected.size, "i1")
        call(source, result, stream=stream, **options)
        stream.sync()
        ok(cu.cuMemcpyDtoH(seen, result.handle, seen.size))
        if me in ranks:
            assert seen.tolist() == expected.ravel().tolist(), call
        nccl.mem_free(result)

    comm.finalize()
    comm.destroy()
    source.close(stream)
    assert (gpu.usage().communicators, gpu.usage().device_bytes) == (0, 0)
