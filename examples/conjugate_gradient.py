"""Solve Poisson's equation on a square grid by conjugate gradients, with the rows split over ranks.

    python conjugate_gradient.py
    pynccl run -n 4 conjugate_gradient.py        (or mpirun, srun, torchrun)

Each iteration needs the two patterns that most grid codes are made of: a halo exchange, because
the stencil reads one row of each neighbour, and an all-reduce for each dot product. At the end,
rank 0 solves the whole problem by itself and compares.
"""

import argparse
import sys

import numpy as np

import pynccl


def laplacian(rows, above, below):
    """The five-point stencil on a band of rows, with zeros left and right of the grid."""
    padded = np.pad(np.vstack([above, rows, below]), ((0, 0), (1, 1)))
    return 4 * rows - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def exchange_halo(comm, rows):
    """Return the row above this rank's band and the row below it."""
    up = comm.rank - 1 if comm.rank > 0 else None
    down = comm.rank + 1 if comm.rank < comm.size - 1 else None
    # A peer of None does nothing, which leaves the zeros of the boundary in place.
    above, below = np.zeros_like(rows[0]), np.zeros_like(rows[0])
    with pynccl.group():  # all four at once, so that no rank waits for another to go first
        comm.send(rows[0], up)
        comm.send(rows[-1], down)
        comm.recv(above, up)
        comm.recv(below, down)
    return above, below


def conjugate_gradient(apply, dot, source, tolerance=1e-10, most_iterations=10_000):
    """Solve apply(x) = source. Only `apply` and `dot` know whether the vectors are split."""
    x = np.zeros_like(source)
    residual, direction = source.copy(), source.copy()
    squared = first = dot(residual, residual)
    for iteration in range(most_iterations):
        # Every rank gets the same bits from an all-reduce, so all leave the loop together.
        if squared <= tolerance**2 * first:
            return x, iteration
        applied = apply(direction)
        step = squared / dot(direction, applied)
        x += step * direction
        residual -= step * applied
        squared, previous = dot(residual, residual), squared
        direction = residual + (squared / previous) * direction
    raise RuntimeError(f"no convergence in {most_iterations} iterations")


def heat_source(row_numbers, points):
    """A hot spot off the centre."""
    y, x = (row_numbers[:, None] + 1) / (points + 1), (np.arange(points) + 1) / (points + 1)
    return np.exp(-40 * ((x - 0.3) ** 2 + (y - 0.6) ** 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=64, help="grid points along each side")
    points = parser.parse_args().points

    with pynccl.init() as comm:
        if points < comm.size:
            parser.error(f"--points must be at least {comm.size}, so that each rank has a row")
        mine = np.array_split(np.arange(points), comm.size)[comm.rank]
        band, iterations = conjugate_gradient(
            apply=lambda rows: laplacian(rows, *exchange_halo(comm, rows)),
            dot=lambda a, b: comm.all_reduce(np.vdot(a, b)),
            source=heat_source(mine, points),
        )
        solution, _ = comm.all_gather_v(band)  # the bands may differ in height
        if comm.rank != 0:
            return
        print(
            f"{points} x {points} grid, {comm.size} {comm.backend} ranks: {iterations} iterations"
        )

    edge = np.zeros(points)
    serial, _ = conjugate_gradient(
        apply=lambda rows: laplacian(rows, edge, edge),
        dot=np.vdot,
        source=heat_source(np.arange(points), points),
    )
    difference = np.abs(solution - serial).max() / np.abs(serial).max()
    print(f"relative difference from the serial solution: {difference:.1e}")
    if not difference < 1e-8:
        sys.exit("the two solutions do not agree")


if __name__ == "__main__":
    main()
