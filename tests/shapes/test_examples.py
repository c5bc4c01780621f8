"""The heat solver and the 3-D FFT, against serial answers worked out here."""

import ast
import runpy

import numpy as np
import pytest
from harness import worlds

EXAMPLES = worlds.ROOT / "examples"


@pytest.mark.worlds(sizes=(1, 4))
def test_heat_solver(comm):
    plate, steps = runpy.run_path(EXAMPLES / "heat_2d.py")["solve"](comm, (7, 5), 0.01, 100)
    u = np.zeros((9, 7))
    u[0] = 1
    for step in range(1, steps + 1):
        new = sum(np.roll(u, way, axis) for axis in (0, 1) for way in (1, -1))[1:-1, 1:-1] / 4
        assert (abs(new - u[1:-1, 1:-1]).max() <= 0.01) == (step == steps)
        u[1:-1, 1:-1] = new
    assert plate is None if comm.rank else np.allclose(plate, u[1:-1, 1:-1], 1e-12, 0)


@pytest.mark.parametrize("shape", [(8, 4, 3), (7, 3, 2)])
@pytest.mark.worlds(sizes=(1, 4))
def test_fft(comm, shape):
    example, whole = runpy.run_path(EXAMPLES / "fft_3d.py"), np.random.default_rng(0).random(shape)
    rows, columns = (example["slab"](length, comm.rank, comm.size) for length in shape[:2])
    assert np.allclose(example["fft"](comm, whole[rows], shape), np.fft.fftn(whole)[:, columns])


@pytest.mark.parametrize(("script", "name"), [("heat_2d.py", "solve"), ("fft_3d.py", "transpose")])
def test_it_is_shorter_than_its_mpi4py_form(script, name):
    def length(path):
        (found,) = (f for f in ast.parse(path.read_text()).body if getattr(f, "name", "") == name)
        return len(list(ast.walk(found)))

    assert length(EXAMPLES / script) < 0.7 * length(worlds.ROOT / "benchmarks" / "by_hand.py")
