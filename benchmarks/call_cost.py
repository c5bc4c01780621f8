"""What Python adds to an all-reduce on the GPU path, on libraries that do nothing.

nccl4py is timed on every kind of array at hand, and the cheapest stands for it. CuPy takes part
where it is installed, here or in .venv-cupy. In the rows of foreign arrays both get the same
objects. No data moves, so there is no result to check.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import sys
from statistics import median
from typing import Any

from . import jobs, null_gpu, timing
from .report import Row, Run

COUNT = 1024
# Each row's statement, its target, and the arrays that nccl4py must use, if any.
ROWS = {
    "call/arrays": ("comm.all_reduce(x, out=y)", 1 / 4, None),
    "call/prepared": ("prepared()", 1 / 10, None),
    "call/foreign/dlpack": ("comm.all_reduce(bx, out=by, stream=stream)", 1, "cuda.core buffers"),
    "call/foreign/interface": ("comm.all_reduce(ix, out=iy, stream=stream)", 1, "array interface"),
    "call/arrays/stream": ("comm.all_reduce(x, out=y, stream=own_stream)", None, None),
    "call/arrays/new_result": ("comm.all_reduce(x)", None, None),
}
KEYS = list(ROWS)
NCCL4PY = {
    "cuda.core buffers": "theirs.allreduce(bx, by, op, stream=stream)",
    "array interface": "theirs.allreduce(ix, iy, op, stream=stream)",
    "CuPy arrays": "theirs.allreduce(cx, cy, op, stream=handle)",
}
CUPY = "cupy_comm.allReduce(cx.data.ptr, cy.data.ptr, cx.size, FLOAT32, SUM, handle)"


def measure(run: Run) -> None:
    keys = list(filter(run.wants, KEYS))
    command = [sys.executable, "-m", "benchmarks.call_cost", run.effort, *keys]
    (answer,) = jobs.answers(command, null_gpu.environment())
    times = answer["times"]
    run.versions |= answer["versions"]
    if "CuPy unchecked" not in times:
        run.leave_out("CuPy, which is neither here nor in .venv-cupy")
    cheapest = timing.fastest({name: times[name] for name in NCCL4PY if name in times})
    for key in keys:
        _, target, arrays = ROWS[key]
        against = arrays or cheapest
        peers = {"nccl4py": median(times[against])}
        if key == keys[0]:
            others = [name for name in times if name not in ROWS and name != against]
            peers |= {
                "nccl4py on " * (name in NCCL4PY) + name: median(times[name]) for name in others
            }
        row = Row(key, median(times[key]), peers, timing.median_ratio(times[key], times[against]))
        row.target, row.lower_is_better, row.note = target, True, f"nccl4py: {against}"
        row.details = answer if key == keys[0] else {}
        run.rows.append(row)


class Interface:
    """A GPU array that has only `__cuda_array_interface__`, as Numba's do."""

    def __init__(self, address: int) -> None:
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (COUNT,),
            "typestr": "<f4",
            "data": (address, False),
            "strides": None,
            "stream": None,
        }


def cupy_names(addresses: list[int]) -> dict[str, Any]:
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    sys.path.append(str(jobs.ROOT / ".venv-cupy" / "lib" / version / "site-packages"))
    if importlib.util.find_spec("cupy") is None:
        return {}
    import cupy
    from cupy.cuda import MemoryPointer, UnownedMemory, nccl

    # Whatever allocates or exports needs the CUDA runtime, which the null driver cannot carry.
    memories = [MemoryPointer(UnownedMemory(each, 4 * COUNT, None, 0), 0) for each in addresses]
    cx, cy = (cupy.ndarray((COUNT,), "float32", memory) for memory in memories)
    comm = nccl.NcclCommunicator(2, nccl.get_unique_id(), 0)
    return {"cx": cx, "cy": cy, "cupy_comm": comm, "cupy": cupy}


def one_process(effort: str, *keys: str) -> None:
    ctypes.CDLL(os.environ["PYNCCL_NCCL_LIBRARY"])
    from cuda.core import Device

    import pynccl

    from . import bare

    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    with pynccl.init(rank=0, size=2, unique_id=pynccl.unique_id("nccl")) as comm:
        x, y, *others = (pynccl.empty(COUNT, "float32") for _ in range(4))
        addresses = [each.__cuda_array_interface__["data"][0] for each in others]
        names = cupy_names(addresses)
        import nccl.core as nccl4py  # it looks for CuPy as it loads

        names |= bare.connect(2, 0, bare.unique_id())
        names.update(source=addresses[0], target=addresses[1], count=COUNT)
        names.update(comm=comm, x=x, y=y, prepared=comm.prepare("all_reduce", x, out=y))
        names.update(stream=stream, handle=int(stream.handle), own_stream=pynccl.Stream())
        names.update(ix=Interface(addresses[0]), iy=Interface(addresses[1]), op=nccl4py.SUM)
        names.update(bx=nccl4py.mem_alloc(4 * COUNT), by=nccl4py.mem_alloc(4 * COUNT))
        names["theirs"] = nccl4py.Communicator.init(2, 0, nccl4py.get_unique_id())
        statements = {key: ROWS[key][0] for key in keys} | NCCL4PY
        versions = {"nccl4py": importlib.metadata.version("nccl4py")}
        if "cupy" in names:
            statements["CuPy unchecked"], versions["CuPy"] = CUPY, names["cupy"].__version__
        else:
            del statements["CuPy arrays"]
        statements["bare ctypes"] = bare.STATEMENT
        times = timing.turn_about(statements, names, timing.Team(), getattr(timing, effort))
    timing.answer(times=times, statements=statements, versions=versions)


if __name__ == "__main__":
    one_process(*sys.argv[1:])
