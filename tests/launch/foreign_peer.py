"""Two programs that share a communicator: rank 0 uses pynccl, and rank 1 only nccl4py.

python foreign_peer.py pynccl SCENE     prints the unique id, and then runs
python foreign_peer.py nccl4py SCENE    reads that id, and then runs
"""

import os
import signal
import sys
import threading

import numpy as np
import standin

GPU = standin.Controls()  # first, so that nccl4py finds the stand-in's NCCL loaded

ROWS = np.array([[1, 2, 3, 4], [10, 20, 30, 40]], "f4")
FLAGS = np.array([[1, 1, 0, 0], [1, 0, 1, 0]], bool)
TOTAL, BLOCKS = ROWS.sum(axis=0), ROWS.reshape(2, 2, 2)

# pynccl's call and options, nccl4py's, the input of each rank, and its result.
CALLS = [
    ("all_reduce", {}, "allreduce", {"op": "SUM"}, ROWS, [TOTAL] * 2),
    ("all_reduce", {"op": "avg"}, "allreduce", {"op": "AVG"}, ROWS, [TOTAL / 2] * 2),
    ("all_reduce", {"op": "max"}, "allreduce", {"op": "MAX"}, ROWS, [ROWS.max(axis=0)] * 2),
    ("all_reduce", {}, "allreduce", {"op": "MAX"}, FLAGS, [FLAGS.any(axis=0)] * 2),
    ("all_reduce", {"op": "and"}, "allreduce", {"op": "MIN"}, FLAGS, [FLAGS.all(axis=0)] * 2),
    ("reduce", {"root": 0}, "reduce", {"op": "SUM", "root": 0}, ROWS, [TOTAL, None]),
    ("reduce", {"root": 1}, "reduce", {"op": "SUM", "root": 1}, ROWS, [None, TOTAL]),
    ("reduce_scatter", {}, "reduce_scatter", {"op": "SUM"}, BLOCKS, TOTAL.reshape(2, 2)),
    ("broadcast", {"root": 0}, "broadcast", {"root": 0}, ROWS, [ROWS[0]] * 2),
    ("broadcast", {"root": 1}, "broadcast", {"root": 1}, FLAGS, [FLAGS[1]] * 2),
    ("all_gather", {}, "allgather", {}, ROWS, [ROWS] * 2),
    ("gather", {"root": 0}, "gather", {"root": 0}, ROWS, [ROWS, None]),
    ("gather", {"root": 1}, "gather", {"root": 1}, ROWS, [None, ROWS]),
    ("scatter", {"root": 0}, "scatter", {"root": 0}, BLOCKS, BLOCKS[0]),
    ("scatter", {"root": 1}, "scatter", {"root": 1}, BLOCKS, BLOCKS[1]),
    ("all_to_all", {}, "alltoall", {}, BLOCKS, BLOCKS.swapaxes(0, 1)),
    ("send", {"peer": 1}, "recv", {"peer": 0}, ROWS, [None, ROWS[0]]),
    ("recv", {"peer": 1}, "send", {"peer": 0}, ROWS, [ROWS[1], None]),
    ("send_recv", {"dest": 1, "source": 1}, "exchange", {"peer": 0}, ROWS, ROWS[::-1]),
]


def refused_calls(pynccl, comm):
    x = ROWS[0]

    def in_rank_order():
        with pynccl.deterministic():
            comm.all_reduce(x)

    return {
        "no barrier; call all_reduce": comm.barrier,
        "no scan; build it": lambda: comm.scan(x),
        "NCCL has no broadcast_object": lambda: comm.broadcast_object(1),
        "NCCL has no all_gather_v": lambda: comm.all_gather_v(x),
        "NCCL has no all_to_all_v": lambda: comm.all_to_all_v(x, [2, 2], recv_counts=[2, 2]),
        "asks the other ranks": lambda: comm.split(0),
        "op 'xor' on int32": lambda: comm.all_reduce(x.astype("i4"), "xor"),
        "op 'max' on float32": lambda: comm.all_reduce(x.astype("f4"), np.maximum),
        "op 'sum' on int16": lambda: comm.reduce(x.astype("i2")),
        "only along axis 0": lambda: comm.all_gather(ROWS, axis=1),
        "rank order": in_rank_order,
        "a tree's leaves": lambda: comm.broadcast({"x": x}),
        "send.*a tree's leaves": lambda: comm.send({"x": x, "y": x}, 1),
        "NCCL has no send_object": lambda: comm.send_object(1, 1),
        "NCCL has no recv_object": lambda: comm.recv_object(1),
        "NCCL has no gather_object": lambda: comm.gather_object(1),
        "NCCL has no scatter_object": lambda: comm.scatter_object([1, 2]),
        "NCCL has no redistribute": lambda: comm.redistribute(x, (4,), have=np.s_[:], want=None),
        "NCCL has no grid": lambda: comm.grid((2,)),
    }


def be_pynccl(scene):
    import pytest

    import pynccl

    uid = pynccl.unique_id("nccl")
    print(bytes(uid).hex(), flush=True)
    input()  # until the peer is about to join, so that a short timeout is enough
    timeout = 2 if scene == "deadline" else 30
    with pynccl.init(rank=0, size=2, unique_id=uid, handshake=False, timeout=timeout) as comm:
        if scene == "deadline":
            with pytest.raises(pynccl.CommTimeoutError, match="all_reduce"):
                comm.all_reduce(ROWS[0])
            return
        if scene == "interrupt":
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                comm.all_reduce(ROWS[0])
            return
        for message, call in refused_calls(pynccl, comm).items():
            with pytest.raises(ValueError, match=message):
                call()
        for make in (np.array, lambda x: pynccl.asarray(x, device=comm.device)):
            for name, options, _, _, inputs, results in CALLS:
                result = getattr(comm, name)(make(inputs[0]), **options)
                if results[0] is not None:
                    found = result if isinstance(result, np.ndarray) else result.numpy()
                    np.testing.assert_array_equal(found, results[0], name, strict=True)


def be_nccl4py(scene):
    import nccl.core as nccl
    from cuda.bindings import driver
    from cuda.core import Device
    from standin.toolkit import ok

    device = Device(1)
    device.set_current()
    stream = device.create_stream()
    uid = nccl.UniqueId.from_bytes(bytes.fromhex(input()))
    print(flush=True)
    comm = nccl.Communicator.init(nranks=2, rank=1, unique_id=uid)
    if scene != "calls":
        sys.stdin.read()  # it makes no call, and stays until the test is over
        os._exit(0)

    class OnGpu:
        """Holds bools as uint8, as PyTorch passes them to NCCL."""

        def __init__(self, values):
            self.values = np.array(values, "u1" if values.dtype == bool else None, order="C")
            self.address = int(ok(driver.cuMemAlloc(values.nbytes)))
            ok(driver.cuMemcpyHtoDAsync(self.address, self.values, values.nbytes, stream.handle))
            self.__cuda_array_interface__ = {
                "shape": (values.size,),
                "typestr": self.values.dtype.str,
                "data": (self.address, False),
                "version": 3,
            }

        def read(self):
            stream.sync()
            ok(driver.cuMemcpyDtoH(self.values, self.address, self.values.nbytes))
            return self.values

    for _, _, name, options, inputs, results in CALLS * 2:
        options = {k: getattr(nccl, v) if k == "op" else v for k, v in options.items()}
        source = OnGpu(inputs[1])
        target = OnGpu(np.zeros_like(results[0] if results[1] is None else results[1]))
        if name in ("send", "recv", "exchange"):
            with nccl.group():
                if name != "recv":
                    comm.send(source, options["peer"], stream=stream)
                if name != "send":
                    comm.recv(target, options["peer"], stream=stream)
        else:
            getattr(comm, name)(source, target, stream=stream, **options)
        found = target.read()
        if results[1] is not None:
            np.testing.assert_array_equal(found, results[1], name)
    comm.finalize()
    comm.destroy()
    assert "pynccl" not in sys.modules


if __name__ == "__main__":
    {"pynccl": be_pynccl, "nccl4py": be_nccl4py}[sys.argv[1]](sys.argv[2])
    assert not GPU.take_violations()
    for call in GPU.nccl_calls(1024):
        print(call.name, call.count, call.datatype, call.op)
