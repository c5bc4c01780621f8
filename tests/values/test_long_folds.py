"""Long ordered reductions are cut so that a GPU can fold them in whole packets."""

import numpy as np
import pytest
from conformance.problems import Problem

from pynccl._engines import nccl
from pynccl._plans.collectives import Plans
from pynccl._plans.steps import Fold


@pytest.mark.parametrize("name", ["all_reduce", "reduce", "scan"])
@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize(("dtype", "count"), [("u1", 10**8 + 7), ("i2", 5 * 10**7 - 1)])
def test_nearly_all_bytes_are_folded_from_aligned_rows(name, size, dtype, count):
    rank = size - 1
    plan = Plans(nccl.capabilities(22807, 90), rank, size).fixed(
        name, "xor", rank, False, (count,), np.dtype(dtype), deterministic=False
    )
    folds = [step for step in plan.steps.flat if isinstance(step, Fold)]
    slow = [f for f in folds if (f.stride | f.source.offset | f.target.offset) % 16]
    assert sum(f.elements for f in slow) < 0.1 * sum(f.elements for f in folds)


@pytest.mark.worlds("nccl", "mpi", sizes=(2, 3))
@pytest.mark.parametrize("name", ["all_reduce", "reduce", "scan", "reduce_scatter"])
@pytest.mark.thorough
def test_the_chunk_that_is_left_over_is_reduced_too(comm, name):
    shape = (comm.size, 550_001) if name == "reduce_scatter" else (1_700_027,)
    problem = Problem(comm, name, "int16", shape, "sum")
    problem.check(problem.run(problem.x))
