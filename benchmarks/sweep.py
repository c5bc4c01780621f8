"""Every public call of 1 KiB, over the kinds of array and the routes that dtypes take.

A slow corner shows as a multiple of a peer's plain all-reduce: nccl4py's on the GPU path, on
libraries that do nothing, and mpi4py's on two CPU ranks. The table has the median and the worst.
"""

import itertools
import sys
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

import pynccl

from . import call_cost, jobs, null_gpu, timing
from .cases import KIB, Case
from .report import Row, Run

KEYS = [f"sweep/{place}/{what}" for place in ("nccl", "host") for what in ("median", "worst")]
BRIEF = timing.Effort(3, 0.0005)

# A dtype and an op for each way that a reduction can go.
ROUTES = [
    ("float32", "'sum'"),
    ("bool", "'or'"),
    ("int16", "'sum'"),
    ("int32", "'xor'"),
    ("complex64", "'sum'"),
    ("float32", "np.maximum"),
    ("float32", "half"),
]
MOVED = [("float32", ""), ("bool", ""), ("i4,f4", "")]
# Each call, with the rows of its result. x has two.
REDUCING = {
    "all_reduce({x}, {op}": 2,
    "reduce({x}, {op}": 2,
    "reduce_scatter({x}, {op}, tiled=True": 1,
    "scan({x}, {op}": 2,
    "reduce_scatter_v({x}, [1, 1], {op}": 1,
}
MOVING = {
    "broadcast({x}": 2,
    "all_gather({x}, tiled=True": 4,
    "gather({x}, tiled=True": 4,
    "scatter({x}, tiled=True": 1,
    "all_to_all({x}": 2,
    "send_recv({x}, dest=peer, source=peer": 2,
    "all_gather_v({x}, recv_counts=[2, 2]": 4,
    "gather_v({x}, recv_counts=[2, 2]": 4,
    "all_to_all_v({x}, [1, 1], recv_counts=[1, 1]": 2,
    "scatter_v({x}, [1, 1]": 1,
}
# These need a peer that answers.
ASKING = {"all_gather_v({x}": 4, "gather_v({x}": 4, "all_to_all_v({x}, [1, 1]": 2}


class Lent(call_cost.Interface):
    def __init__(self, values: np.ndarray) -> None:
        self.array = pynccl.asarray(values)
        self.__cuda_array_interface__ = {**self.array.__cuda_array_interface__, "stream": None}


KINDS = {
    "Array": pynccl.asarray,
    "NumPy": np.array,
    "strided": lambda values: np.repeat(values, 2, axis=1)[:, ::2],
    "foreign": Lent,
}


def statements(names: dict[str, Any], *, on_gpu: bool) -> Iterator[tuple[str, str]]:
    """Each case's name and statement. Its arrays are added to `names`."""
    names.update(np=np, half=pynccl.premul_sum(0.5), peer=1 - names["comm"].rank)
    moving = MOVING if on_gpu else MOVING | ASKING
    cases = [*itertools.product(REDUCING.items(), ROUTES)]
    cases += itertools.product(moving.items(), MOVED)
    kinds = [kind for kind in KINDS if on_gpu or kind != "foreign"]
    for number, (((call, rows), (dtype, op)), kind) in enumerate(itertools.product(cases, kinds)):
        columns = KIB // 2 // np.dtype(dtype).itemsize
        for name, length in ((f"x{number}", 2), (f"y{number}", rows)):
            names[name] = KINDS[kind](np.zeros((length, columns), dtype))
        for out in ("", ", out={y}"):
            text = call + out + ", stream=stream" * (kind == "foreign") + ")"
            yield (
                f"{text.format(x='x', y='y', op=op)} on {kind} {dtype}",
                "comm." + text.format(x=f"x{number}", y=f"y{number}", op=op),
            )
    others = ["barrier()", "all_reduce(1.5)", "all_reduce([1, 2, 3])", "broadcast_object('a')"]
    yield from ((text, f"comm.{text}") for text in [*others, "all_gather_object('a')"])


def measure(run: Run) -> None:
    for place in ("nccl", "host"):
        keys = [key for key in KEYS if f"/{place}/" in key and run.wants(key)]
        if not keys:
            continue
        if place == "nccl":
            answer = jobs.answers([sys.executable, "-m", __name__, place], null_gpu.environment())
        elif jobs.installed("Open MPI"):
            answer = jobs.answers([*jobs.launcher("Open MPI", 2), "-m", __name__, place])
        else:
            run.leave_out("Open MPI, which `make bench` installs")
            continue
        times = {name: median(each) for name, each in answer[0]["times"].items()}
        unit, peer = times.pop("unit"), "nccl4py" if place == "nccl" else "Open MPI"
        ranked = sorted(times, key=times.__getitem__)
        for key in keys:
            name = ranked[-1] if key.endswith("worst") else ranked[len(ranked) // 2]
            row = Row(key, times[name], {f"{peer} all-reduce": unit}, times[name] / unit)
            row.note = name if key.endswith("worst") else f"of {len(ranked)} cases"
            row.lower_is_better, row.details = True, times if key.endswith("worst") else {}
            run.rows.append(row)


def one_rank(place: str) -> None:
    if place == "nccl":
        with call_cost.contestants() as names:
            unit = call_cost.NCCL4PY["all_reduce"].format(**call_cost.ARRAYS["array interface"])
            cases = {"unit": unit, **dict(statements(names, on_gpu=True))}
            timing.answer(times=timing.turn_about(cases, names, timing.Team(), BRIEF))
        return
    from .cpu_rank import Mpi

    mpi = Mpi(Case("host", "", KIB, None))
    with pynccl.init(backend="host") as comm:
        x, y = np.zeros((2, KIB // 4), "f4")
        names = {"comm": comm, "world": mpi.world, "x": x, "y": y}
        cases = {"unit": "world.Allreduce(x, y)", **dict(statements(names, on_gpu=False))}
        times = timing.turn_about(cases, names, mpi.team, BRIEF, finish=comm.stream.wait)
        if comm.rank == 0:
            timing.answer(times=times)


if __name__ == "__main__":
    one_rank(sys.argv[1])
