"""`Array`'s arithmetic on the CPU against NumPy's, on 16 MiB.

In-place operators are queued one behind another, and the wait for the last is timed with them. The
other rows wait after each statement, and so pay for waking the stream's thread and then the caller.
"""

import sys
from statistics import median
from typing import Any

import numpy as np

import pynccl
from pynccl._plans.dtypes import plain

from . import jobs, timing
from .cases import MIB
from .report import Row, Run

NBYTES, TARGET = 16 * MIB, 0.9
ROWS = {  # the dtype, and a statement that leaves its result in z
    "arithmetic/add": ("float32", "z = x; z += y"),
    "arithmetic/add/waited": ("float32", "z = x; z += y"),
    "arithmetic/add/bfloat16": ("bfloat16", "z = x; z += y"),
    "arithmetic/scale": ("float32", "z = x; z *= -1.0"),
    "arithmetic/astype/float32/float16": ("float32", "z = x.astype('float16')"),
    "arithmetic/astype/float32/bfloat16": ("float32", "z = x.astype('bfloat16')"),
    "arithmetic/astype/bfloat16/float32": ("bfloat16", "z = x.astype('float32')"),
    "arithmetic/astype/float64/float32": ("float64", "z = x.astype('float32')"),
    "arithmetic/astype/int32/float32": ("int32", "z = x.astype('float32')"),
}
KEYS = list(ROWS)


def measure(run: Run) -> None:
    command = [*jobs.launcher("pynccl", 1), "-m", __name__, run.effort, *filter(run.wants, KEYS)]
    for answer in jobs.answers(command):
        ours, theirs = answer["times"].values()
        figures = median(ours), {"NumPy": median(theirs)}, timing.median_ratio(theirs, ours)
        target = None if "waited" in answer["key"] else TARGET
        run.rows.append(Row(answer["key"], *figures, target, details=answer))


def one_rank(effort: str, *keys: str) -> None:
    plain("bfloat16")  # which teaches NumPy the name
    for key in keys:
        dtype, statement = plain(ROWS[key][0]), ROWS[key][1]
        values = (100 * np.random.default_rng(0).random((2, NBYTES // dtype.itemsize))).astype(
            dtype
        )
        names: dict[str, Any] = {
            "ours": [pynccl.asarray(each, device="cpu") for each in values],
            "theirs": [each.copy() for each in values],
        }
        statements = {
            "pynccl": f"x, y = ours; {statement}"
            + "; z.wait()" * ("astype" in key or "waited" in key),
            "NumPy": f"x, y = theirs; {statement}",
        }
        results = set()
        for each in statements.values():
            exec(each, names)
            results.add(np.asarray(names.pop("z")).tobytes())
        if len(results) > 1:
            raise SystemExit(f"{key}: the two results differ")
        times = timing.turn_about(
            statements, names, timing.Team(), getattr(timing, effort), finish=names["ours"][0].wait
        )
        timing.answer(key=key, times=times, statements=statements)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
