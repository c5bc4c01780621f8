"""The examples that use uneven calls and bools, against serial answers worked out here."""

import os
import runpy
import subprocess

import numpy as np
import pytest
from harness import worlds

EXAMPLES = worlds.ROOT / "examples"


@pytest.mark.parametrize("keys", ["random", "few distinct", "all on one rank", "none"])
@pytest.mark.worlds(sizes=(1, 4))
def test_sample_sort(comm, keys):
    random = np.random.default_rng(0)
    parts = [random.integers(-1000, 1000, 200 + 37 * rank) for rank in range(comm.size)]
    if keys == "few distinct":
        parts = [part % 2 for part in parts]
    elif keys != "random":
        parts = [part[:0] for part in parts[:-1]] + [parts[-1][: 0 if keys == "none" else None]]
    mine = runpy.run_path(EXAMPLES / "sample_sort.py")["sample_sort"](comm, parts[comm.rank])
    joined, counts = comm.all_gather_v(mine)
    assert joined.tolist() == sorted(np.concatenate(parts).tolist())
    if keys == "random":
        assert counts.max() < 1.5 * counts.mean()


@pytest.mark.worlds(sizes=(1, 4))
def test_breadth_first_search(comm):
    edges = np.array([(0, 1), (2, 1), (2, 3), (3, 4), (4, 0), (4, 5), (5, 5), (6, 7)])
    search = runpy.run_path(EXAMPLES / "breadth_first_search.py")["breadth_first_search"]
    distances = search(comm, edges[comm.rank :: comm.size], 9, 0)
    assert distances.tolist() == [0, 1, 2, 2, 1, 2, -1, -1, -1]


@pytest.mark.parametrize(
    "script", ["sample_sort.py", "breadth_first_search.py", "heat_2d.py", "fft_3d.py"]
)
@pytest.mark.slow
def test_the_script_agrees_with_its_serial_run(script):
    place = worlds.Place("host", 3)
    command, environment = [*place.launcher(), EXAMPLES / script], os.environ | place.environment()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "agrees with the serial" in done.stdout
