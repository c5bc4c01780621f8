"""Run with a release on the path, this writes that release's pickle for tests/project/released/."""

import pickle
import sys

import ml_dtypes
import numpy as np

import pynccl
from pynccl import algorithms


def objects():
    with pynccl.init(backend="host") as comm:
        comm.all_reduce(np.ones((2, 3), "f4"), "max")
        comm.barrier()
        history = comm.history()
        with pynccl.group():
            result = comm.all_reduce(np.arange(3))
    found = {
        "floats": pynccl.asarray([[1.5, -2], [0, 4]], "f4"),
        "flags": pynccl.asarray([True, False]),
        "bfloat16": pynccl.asarray(np.array([1, 2], ml_dtypes.bfloat16)),
        "records": pynccl.asarray(np.array([(1, 2.5)], "i2,f8")),
        "id": pynccl.UniqueId(b"pynccl-host\0" + bytes(range(116))),
        "device": pynccl.Device("cpu"),
        "op": pynccl.premul_sum(0.25),
        "history": history,
        "schedule": algorithms.schedule("all_reduce", "ring", 3),
        "errors": [
            *(
                kind("why")
                for kind in (pynccl.Error, pynccl.MismatchError, pynccl.CommTimeoutError)
            ),
            pynccl.NcclError("why", 3),
            pynccl.CudaError("why", 2),
            pynccl.PeerLostError("why", [1, 4]),
        ],
        "group result": result,
    }
    if hasattr(algorithms, "simulate"):
        found["nodes"] = algorithms.schedule("all_reduce", "ring", 4, nodes=2)
        found["link"] = algorithms.Link(0.5, 8.0)
        found["simulation"] = algorithms.simulate(found["schedule"], 24, inside=found["link"])
    return found


if __name__ == "__main__":
    sys.stdout.buffer.write(pickle.dumps(objects()))
