"""`grid.exchange` of five fields on 98³ cells on `host`, in other layouts against C order.

In C order the five values of a cell lie together. With the fields first, and in Fortran order, each
field is an array of its own. The grid is periodic, and its two ranks cut the first axis.
"""

import sys
from statistics import median
from typing import Any

import numpy as np

import pynccl

from . import jobs, timing
from .report import Row, Run

CELLS, FIELDS, TARGET = 96, 5, 0.5
ROWS = {
    "halos/fields_first": "grid.exchange(first, axes=(1, 2, 3))",
    "halos/fortran": "grid.exchange(fortran)",
    "halos/tree": "grid.exchange(tree)",
}
KEYS = list(ROWS)


def measure(run: Run) -> None:
    command = [*jobs.launcher("pynccl", 2), "-m", __name__, run.effort, *filter(run.wants, KEYS)]
    for answer in jobs.answers(command):
        key, (ours, usual) = answer["key"], answer["times"].values()
        figures = median(ours), {"C order": median(usual)}, timing.median_ratio(usual, ours)
        run.rows.append(Row(key, *figures, None if "tree" in key else TARGET, details=answer))


def one_rank(effort: str, *keys: str) -> None:
    with pynccl.init(backend="host") as comm, comm.grid((2, 1, 1), periodic=True) as grid:
        team = timing.Team(comm.barrier, lambda seconds: float(comm.all_reduce(seconds, "max")))
        whole = np.random.default_rng(0).random((2 * CELLS, CELLS, CELLS, FIELDS))
        widths = [(1, 1)] * 3 + [(0, 0)]
        expected = np.pad(whole, widths, "wrap")[comm.rank * CELLS :][: CELLS + 2]
        u = np.pad(whole[grid.block(whole.shape)], widths)
        first, fortran = np.moveaxis(u, -1, 0).copy(), np.asfortranarray(u)
        tree = {field: each.copy() for field, each in enumerate(first)}
        names: dict[str, Any] = {"grid": grid, "u": u}
        names.update(first=first, fortran=fortran, tree=tree)
        for statement in "grid.exchange(u)", *ROWS.values():
            exec(statement, names)
        for found in u, np.moveaxis(first, 0, -1), fortran, np.stack([*tree.values()], -1):
            if not np.array_equal(found, expected):
                raise SystemExit(f"a halo exchange gave rank {comm.rank} a wrong result")
        for key in keys:
            statements = {"pynccl": ROWS[key], "C order": "grid.exchange(u)"}
            times = timing.turn_about(statements, names, team, getattr(timing, effort))
            if comm.rank == 0:
                timing.answer(key=key, times=times, statements=statements)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
