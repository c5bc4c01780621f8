"""What the examples' calls stand for, written with mpi4py and packing by hand."""

import numpy as np
from mpi4py import MPI

from examples.fft_3d import slab
from examples.heat_2d import relax


def exchange(cart, u, neighbours, column, ghost):
    """Rows first and then columns, which carry the corners along."""
    (up, down), (left, right) = neighbours
    cart.Sendrecv(u[1], up, 0, u[-1], down)
    cart.Sendrecv(u[-2], down, 0, u[0], up)
    for edge, to, far_side, origin in ((1, left, -1, right), (-2, right, 0, left)):
        if to != MPI.PROC_NULL:
            column[:] = u[:, edge]
        cart.Sendrecv(column, to, 0, ghost, origin)
        if origin != MPI.PROC_NULL:
            u[:, far_side] = ghost


def solve(world, shape, tolerance, most_steps):
    """As in examples/heat_2d.py."""
    cart = world.Create_cart(MPI.Compute_dims(world.size, 2))
    block = tuple(map(slab, shape, cart.coords, cart.dims))
    u = np.zeros([part.stop - part.start + 2 for part in block])
    u[0] = cart.coords[0] == 0
    neighbours, (column, ghost) = [cart.Shift(0, 1), cart.Shift(1, 1)], np.empty((2, len(u)))
    steps, mine, change = 0, np.empty(1), np.full(1, np.inf)
    while steps < most_steps and change[0] > tolerance:
        exchange(cart, u, neighbours, column, ghost)
        mine[0] = relax(u)
        cart.Allreduce(mine, change, MPI.MAX)
        steps += 1
    parts = cart.gather((block, u[1:-1, 1:-1]))
    cart.Free()
    if parts is None:
        return None, steps
    plate = np.empty(shape)
    for its_block, values in parts:
        plate[its_block] = values
    return plate, steps


def transpose(world, x, shape, packed, out):
    """As in examples/fft_3d.py, into buffers that are used again."""
    rows, columns = ([slab(n, r, world.size) for r in range(world.size)] for n in shape[:2])
    sent, start = [x[:, part].size for part in columns], 0
    for part, count in zip(columns, sent, strict=True):
        packed[start : start + count].reshape(x[:, part].shape)[...] = x[:, part]
        start += count
    if shape[0] % world.size == shape[1] % world.size == 0:
        world.Alltoall(packed, out)
    else:
        world.Alltoallv([packed, sent], [out, [out[part].size for part in rows]])
    return out


class Buckets:
    """A dict of arrays, with a flat buffer for each dtype. `sum_in_place` reduces one of those."""

    def __init__(self, tree, sum_in_place):
        self.sum_in_place, self.buckets = sum_in_place, []
        for dtype in dict.fromkeys(leaf.dtype for leaf in tree.values()):
            keys = [key for key in tree if tree[key].dtype == dtype]
            ends = np.cumsum([tree[key].size for key in keys]).tolist()
            slices = list(map(slice, [0, *ends], ends))
            self.buckets.append((keys, slices, np.empty(ends[-1], dtype)))

    def all_reduce(self, tree):
        for keys, slices, flat in self.buckets:
            np.concatenate([tree[key].ravel() for key in keys], out=flat)
            self.sum_in_place(flat)
            for key, part in zip(keys, slices, strict=True):
                leaf = tree[key]
                leaf[...] = flat[part].reshape(leaf.shape)
