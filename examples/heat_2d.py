"""Find the steady temperature of a plate whose top edge is hot, by Jacobi iteration on a grid.

    python heat_2d.py
    pynccl run -n 4 heat_2d.py        (or mpirun, srun, torchrun)

Each rank has one block of the plate, in a frame of ghost cells. Before each step, `grid.exchange`
copies the neighbours' edges into that frame. Ghosts at the plate's own edges are left alone, so
they hold the boundary values. At the end, rank 0 solves the whole plate by itself and compares.
"""

import argparse
import sys

import numpy as np

import pynccl


def relax(u):
    """One step on the inside of `u`. Returns the largest change."""
    new = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    change = np.abs(new - u[1:-1, 1:-1]).max()
    u[1:-1, 1:-1] = new
    return change


def solve(comm, shape, tolerance, most_steps):
    """Return the whole plate on rank 0, and the number of steps."""
    with comm.grid((-1, -1)) as grid:
        block = grid.block(shape)
        u = np.zeros([part.stop - part.start + 2 for part in block])
        u[0] = grid.coords[0] == 0
        steps, change = 0, np.inf
        while steps < most_steps and change > tolerance:
            grid.exchange(u)
            change = comm.all_reduce(relax(u), "max")
            steps += 1
    want = ... if comm.rank == 0 else None
    return comm.redistribute(u[1:-1, 1:-1], shape, have=block, want=want), steps


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--shape", type=int, nargs=2, default=(45, 62))
    parser.add_argument("--tolerance", type=float, default=1e-3)
    args = parser.parse_args()

    with pynccl.init() as comm:
        plate, steps = solve(comm, args.shape, args.tolerance, most_steps=100_000)
    if plate is None:
        return
    serial = np.zeros(np.add(args.shape, 2))
    serial[0] = 1
    for _ in range(steps):
        relax(serial)
    if not np.array_equal(plate, serial[1:-1, 1:-1]):
        sys.exit("the result differs from the serial run")
    print(f"{steps} steps, mean temperature {plate.mean():.6f}, which agrees with the serial run")


if __name__ == "__main__":
    main()
