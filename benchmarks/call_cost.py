"""What Python adds to a call on the GPU path, on libraries that do nothing.

nccl4py is timed on every kind of array at hand, and the cheapest stands for it. It has no barrier
and takes no NumPy array, so those rows are against its all-reduce. CuPy takes part
where it is installed, here or in .venv-cupy. In the rows of foreign arrays both get the same
objects. No data moves, so there is no result to check.
"""

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from . import jobs, null_gpu, timing
from .report import Row, Run

COUNT = 1024
GROUP = "with pynccl.group():\n for a, b in pairs: comm.all_reduce(a, out=b)"
PAIR = "with pynccl.group():\n comm.send(x, 1); comm.recv(y, 1)"
# Each row's statement, its target, nccl4py's call, and the arrays that it must use, if any.
ROWS = {
    "call/arrays": ("comm.all_reduce(x, out=y)", 0.07, "all_reduce", None),
    "call/prepared": ("prepared()", 0.05, "all_reduce", None),
    "call/max": ("comm.all_reduce(x, 'max', out=y)", 1 / 8, "all_reduce", None),
    "call/bool": ("comm.all_reduce(flags, out=found)", 0.07, "all_reduce", None),
    "call/send_recv": ("comm.send_recv(x, dest=1, source=1, out=y)", 1 / 5, "send_recv", None),
    "call/send_and_recv": (PAIR, 0.15, "send_recv", None),
    "call/group_of_16": (GROUP, 1 / 5, "group", None),
    "call/dict": ("comm.all_reduce(tree, out=tree)", 1 / 10, "group_of_100", None),
    "call/new_result": ("comm.all_reduce(x)", 1 / 3, "all_reduce", None),
    "call/exported": ("comm.all_reduce(shown, out=shown)", 1 / 3, "all_reduce", None),
    "call/xor": ("comm.all_reduce(bits, 'xor', out=mixed)", 1 / 3, "all_reduce", None),
    "call/foreign/dlpack": (
        "comm.all_reduce(bx, out=by, stream=stream)",
        *(0.25, "all_reduce", "cuda.core buffers"),
    ),
    "call/foreign/interface": (
        "comm.all_reduce(ix, out=iy, stream=stream)",
        *(0.25, "all_reduce", "array interface"),
    ),
    "call/new_count": ("a = next(views); comm.all_reduce(a, out=a)", 0.25, "all_reduce", None),
    "call/numpy": ("comm.all_reduce(nx, out=ny)", 0.4, "all_reduce", None),
    "call/barrier": ("comm.barrier()", 1, "all_reduce", None),
    "call/stream": ("comm.all_reduce(x, out=y, stream=own_stream)", None, "all_reduce", None),
}
KEYS = list(ROWS)
ARRAYS = {
    "cuda.core buffers": {"x": "bx", "y": "by", "stream": "stream"},
    "array interface": {"x": "ix", "y": "iy", "stream": "stream"},
    "CuPy arrays": {"x": "cx", "y": "cy", "stream": "handle"},
}
NCCL4PY = {
    "all_reduce": "theirs.allreduce({x}, {y}, op, stream={stream})",
    "send_recv": "with nccl4py.group():\n"
    " theirs.send({x}, 1, stream={stream}); theirs.recv({y}, 1, stream={stream})",
    "group": "with nccl4py.group():\n"
    " for _ in pairs: theirs.allreduce({x}, {y}, op, stream={stream})",
    "group_of_100": "with nccl4py.group():\n"
    " for _ in tree: theirs.allreduce({x}, {y}, op, stream={stream})",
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
    for key in keys:
        _, target, call, arrays = ROWS[key]
        theirs = {kind: times[name] for kind in ARRAYS if (name := f"{call} on {kind}") in times}
        against = arrays or timing.fastest(theirs)
        peers = {"nccl4py": median(theirs[against])}
        if key == KEYS[0]:
            peers |= {f"nccl4py on {k}": median(t) for k, t in theirs.items() if k != against}
            others = {"CuPy unchecked", "bare ctypes"} & set(times)
            peers |= {name: median(times[name]) for name in sorted(others)}
        row = Row(key, median(times[key]), peers, timing.median_ratio(times[key], theirs[against]))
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


def own_names(comm: Any) -> dict[str, Any]:
    import pynccl

    from .programs import small_arrays

    def pair(dtype: str) -> list[Any]:
        return [pynccl.empty(COUNT, dtype) for _ in range(2)]

    names: dict[str, Any] = {"pynccl": pynccl, "comm": comm, "own_stream": pynccl.Stream()}
    names["x"], names["y"] = x, y = pair("float32")
    names["flags"], names["found"] = pair("bool")
    names["bits"], names["mixed"] = pair("int32")
    names["nx"], names["ny"] = np.ones((2, COUNT), "float32")
    names["pairs"] = [pair("float32") for _ in range(16)]
    names["tree"] = small_arrays(pynccl.empty)
    names["prepared"] = comm.prepare("all_reduce", x, out=y)
    names["shown"] = shown = pynccl.empty(COUNT, "float32")
    shown.__dlpack__()
    # So many counts that each has been forgotten before it comes again.
    whole = pynccl.empty(1 << 20, "float32")
    counts = np.random.default_rng(0).permutation(len(whole))[:50_000].tolist()
    names["views"] = itertools.cycle([whole[:count] for count in counts])
    return names


@contextlib.contextmanager
def contestants() -> Iterator[dict[str, Any]]:
    """The names that the statements use, with pynccl and nccl4py each as rank 0 of two."""
    ctypes.CDLL(os.environ["PYNCCL_NCCL_LIBRARY"])
    from cuda.core import Device

    import pynccl

    from . import bare

    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    with pynccl.init(rank=0, size=2, unique_id=pynccl.unique_id("nccl")) as comm:
        others = [pynccl.empty(COUNT, "float32") for _ in range(2)]
        addresses = [each.__cuda_array_interface__["data"][0] for each in others]
        names = cupy_names(addresses) | own_names(comm)
        import nccl.core as nccl4py  # it looks for CuPy as it loads

        names |= bare.connect(2, 0, bare.unique_id())
        names.update(source=addresses[0], target=addresses[1], count=COUNT)
        names.update(stream=stream, handle=int(stream.handle), nccl4py=nccl4py)
        names.update(ix=Interface(addresses[0]), iy=Interface(addresses[1]), op=nccl4py.SUM)
        names.update(bx=nccl4py.mem_alloc(4 * COUNT), by=nccl4py.mem_alloc(4 * COUNT))
        names["theirs"] = nccl4py.Communicator.init(2, 0, nccl4py.get_unique_id())
        yield names


def one_process(effort: str, *keys: str) -> None:
    from . import bare

    with contestants() as names:
        statements = {key: ROWS[key][0] for key in keys} | {
            f"{call} on {kind}": NCCL4PY[call].format(**arrays)
            for call in {ROWS[key][2] for key in keys}
            for kind, arrays in ARRAYS.items()
            if arrays["x"] in names
        }
        versions = {"nccl4py": importlib.metadata.version("nccl4py")}
        if "cupy" in names:
            statements["CuPy unchecked"], versions["CuPy"] = CUPY, names["cupy"].__version__
        statements["bare ctypes"] = bare.STATEMENT
        times = timing.turn_about(statements, names, timing.Team(), getattr(timing, effort))
    timing.answer(times=times, statements=statements, versions=versions)


if __name__ == "__main__":
    one_process(*sys.argv[1:])
