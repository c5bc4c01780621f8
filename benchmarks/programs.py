"""Trees, halos and transposes between two ranks on the host backend, against packing by hand.

The dict is packed for pynccl's own all-reduce, and the rest is against mpi4py on Open MPI. The heat
solver's row is the body of the loop in examples/heat_2d.py.
"""

import sys
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import pynccl

from . import jobs, timing
from .cases import Case
from .report import Row, Run

BLOCK = 128
EVEN, UNEVEN = (128, 128, 128), (129, 127, 128)


class Work(NamedTuple):
    ours: str
    theirs: str
    peer: str
    target: float
    result: str  # the same after either statement


def _transpose(call: str, name: str) -> Work:
    by_hand = f"by_hand.transpose(world, {name}.x, {name}.shape, {name}.packed, {name}.out)"
    return Work(call.format(name), by_hand, "Open MPI", 1, f"{name}.out")


_LEAVES = "np.concatenate([leaf.ravel() for leaf in tree.values()])"
_PACKED = "buckets.all_reduce(tree)", "packed by hand"
_REDISTRIBUTE = "comm.redistribute({0}.x, {0}.shape, have={0}.have, want={0}.want, out={0}.out)"
ROWS = {
    "programs/dict": Work("comm.all_reduce(tree, out=tree)", *_PACKED, 0.8, _LEAVES),
    "programs/dict/prepared": Work("prepared()", *_PACKED, 2, _LEAVES),
    "programs/halo/columns": Work(
        "across.exchange(u)", "by_hand.exchange(*across_by_hand)", "Open MPI", 1, "u"
    ),
    "programs/halo/rows": Work(
        "down.exchange(u)", "by_hand.exchange(*down_by_hand)", "Open MPI", 1, "u"
    ),
    "programs/heat_step": Work(
        "plate.exchange(u); change = comm.all_reduce(relax(u), np.maximum)",
        "by_hand.exchange(*plate_by_hand); mine[0] = relax(u)\n"
        "world.Allreduce(mine, most, by_hand.MPI.MAX); change = most[0]",
        *("Open MPI", 1, "np.append(u[:, 1:-1], change)"),
    ),
    "programs/transpose/all_to_all": _transpose(
        "comm.all_to_all({0}.x, split_axis=1, out={0}.out)", "even"
    ),
    "programs/transpose/even": _transpose(_REDISTRIBUTE, "even"),
    "programs/transpose/uneven": _transpose(_REDISTRIBUTE, "uneven"),
}
KEYS = list(ROWS)


def measure(run: Run) -> None:
    if not jobs.installed("Open MPI"):
        run.leave_out("Open MPI, which `make bench` installs")
        return
    command = [*jobs.launcher("Open MPI", 2), "-m", __name__, run.effort, *filter(run.wants, KEYS)]
    for answer in jobs.answers(command):
        run.versions |= answer.pop("versions")
        key, (ours, theirs) = answer["key"], answer["times"].values()
        peers, ratio = {ROWS[key].peer: median(theirs)}, timing.median_ratio(theirs, ours)
        run.rows.append(Row(key, median(ours), peers, ratio, ROWS[key].target, details=answer))


def small_arrays(make: Any) -> dict[str, Any]:
    """100 of them, with 8 to 256 elements."""
    dtypes, shapes = ["f4", "f4", "f8", "i4", "i8"], [(8,), (16, 16), (64,), (4, 8)]
    return {f"layer{n}": make(shapes[n % 4], dtypes[n % 5]) for n in range(100)}


class Slabs:
    def __init__(self, shape: tuple[int, ...], rank: int) -> None:
        from examples.fft_3d import slab

        rows, columns = (slab(length, rank, 2) for length in shape[:2])
        whole = np.arange(np.prod(shape), dtype=complex).reshape(shape)
        self.shape, self.have, self.want = shape, rows, np.s_[:, columns]
        self.x, self.out = whole[rows].copy(), whole[self.want].copy()
        self.packed = self.x.flatten()


def one_rank(effort: str, *keys: str) -> None:
    from examples import heat_2d

    from . import by_hand
    from .cpu_rank import Mpi

    mpi = Mpi(Case("host", "", 8, None))
    with (
        pynccl.init(backend="host") as comm,
        comm.grid((1, 2), periodic=True) as across,
        comm.grid((2, 1), periodic=True) as down,
        comm.grid((2, 1)) as plate,
    ):
        tree, u = small_arrays(np.zeros), np.zeros((BLOCK + 2, BLOCK + 2))
        names = globals() | {"by_hand": by_hand, "relax": heat_2d.relax, "world": mpi.world}
        names.update(comm=comm, across=across, down=down, plate=plate, tree=tree, u=u)
        names["mine"], names["most"] = np.empty((2, 1))
        names["even"], names["uneven"] = Slabs(EVEN, comm.rank), Slabs(UNEVEN, comm.rank)
        names["prepared"] = comm.prepare("all_reduce", tree, out=tree)
        names["buckets"] = by_hand.Buckets(tree, lambda flat: comm.all_reduce(flat, out=flat))
        for name in ("across", "down", "plate"):
            cart = mpi.world.Create_cart(names[name].shape, periods=[name != "plate"] * 2)
            neighbours = cart.Shift(0, 1), cart.Shift(1, 1)
            names[f"{name}_by_hand"] = cart, u, neighbours, *np.empty((2, len(u)))

        def fill(scale: int) -> None:
            for x in (*tree.values(), u, names["even"].out, names["uneven"].out):
                x.flat = scale * (np.arange(x.size) + comm.rank)

        problem = (20, 15), 1e-3, 500
        np.testing.assert_equal(heat_2d.solve(comm, *problem), by_hand.solve(mpi.world, *problem))
        for key in keys:
            statements, results = {"pynccl": ROWS[key].ours, "by hand": ROWS[key].theirs}, []
            for statement in statements.values():
                fill(1)
                exec(statement, names)
                results.append(np.copy(eval(ROWS[key].result, names)))
            if not np.array_equal(*results):
                raise SystemExit(f"{key}: the two results differ on rank {comm.rank}")
            fill(0)  # which stay finite however often they are added
            times = timing.turn_about(statements, names, mpi.team, getattr(timing, effort))
            if comm.rank == 0:
                timing.answer(key=key, times=times, statements=statements, versions=mpi.versions)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
