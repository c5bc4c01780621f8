"""One call with every rank's input and result. All ranks build the same one from a seed."""

import contextlib
import dataclasses

import ml_dtypes
import numpy as np

import pynccl

from . import oracle

REDUCING = ["all_reduce", "reduce", "reduce_scatter", "reduce_scatter-tiled"]
REDUCING += ["scan", "scan-exclusive", "reduce_scatter_v"]
MOVING = ["broadcast", "all_gather", "all_gather-tiled", "gather", "gather-tiled", "scatter"]
MOVING += ["scatter-tiled", "all_to_all", "send_recv"]
MOVING += ["all_gather_v", "gather_v", "all_to_all_v", "scatter_v"]
CALLS = REDUCING + MOVING
FIXED = [call for call in CALLS if not call.endswith("_v")]
UNEVEN = [call for call in CALLS if call.endswith("_v")]
COUNTED = ["all_gather_v", "gather_v", "all_to_all_v"]  # these also return counts


class Problem:
    """`call` is a method's name, with "-tiled" or "-exclusive" for that option.

    `shape` is that of one rank's block. In a `_v` call its first axis is the most rows.
    `ordered` says that floats must have the bits of the fold in rank order. The host backend
    always gives those; elsewhere they get values for which the order does not matter.
    """

    def __init__(
        self, comm, call, dtype="int32", shape=(3,), op="sum", *, seed=0, root=None, ordered=False
    ):
        self.comm, self.call, self.dtype, self.op = comm, call, np.dtype(dtype), op
        self.name, _, variant = call.partition("-")
        self.random, n = np.random.default_rng(seed), comm.size
        self.ordered = ordered or comm.backend == "host"
        self.root = (seed if root is None else root) % n
        self.options = {variant: True} if variant else {}
        self.arguments, self.counts, self.scales = (), None, [0.5, -0.5] * n
        if self.ordered:
            self.scales = [0.3 + rank % 4 for rank in range(n)]
        if call in REDUCING:
            self.options["op"] = oracle.spell(op, self.scales[comm.rank])
        if self.name.removesuffix("_v") in ("reduce", "broadcast", "gather", "scatter"):
            self.options["root"] = self.root
        if not shape and (variant == "tiled" or call in UNEVEN or call == "all_to_all"):
            shape = (1,)
        self.description = f"{call} of {self.dtype}{list(shape)}, op={op}, seed={seed}"
        self.xs, self.expected = self._uneven(shape) if call in UNEVEN else self._fixed(shape)
        self.x = self.xs[comm.rank]
        self.out_shape = self.expected.shape
        if self.name in ("reduce", "gather", "gather_v") and comm.rank != self.root:
            self.expected = self.counts = None

    def _values(self, shape):
        rounds = self.dtype.name in oracle.FLOATS + oracle.COMPLEX and self.call in REDUCING
        if rounds and not self.ordered:
            return oracle.tame(self.random, shape, self.dtype, self.op)
        make = oracle.wild if self.call in REDUCING else oracle.any_bits
        return make(self.random, shape, self.dtype)

    def _fold(self, xs):
        return oracle.fold(xs, self.op, self.scales)

    def _fixed(self, shape):
        name, n, rank = self.name, self.comm.size, self.comm.rank
        tiled = "tiled" in self.options or name == "all_to_all"
        whole = (n * shape[0], *shape[1:]) if tiled else (n, *shape)
        scatters = name in ("reduce_scatter", "scatter", "all_to_all")
        xs = [self._values(whole if scatters else shape) for _ in range(n)]
        blocks = [x.reshape(n, *shape)[rank, ...] for x in xs] if scatters else xs
        if name in ("all_reduce", "reduce", "reduce_scatter"):
            return xs, self._fold(blocks)
        if name in ("broadcast", "scatter"):
            return xs, blocks[self.root]
        if name == "send_recv":
            self.options |= {"dest": (rank + 1) % n, "source": (rank - 1) % n}
            return xs, xs[rank - 1]
        if name != "scan":
            return xs, np.stack(blocks).reshape(whole)
        if before := xs[: rank + ("exclusive" not in self.options)]:
            return xs, self._fold(before)
        return xs, np.full(shape, oracle.identity(self.op, self.dtype))

    def _uneven(self, shape):
        name, n, rank = self.name, self.comm.size, self.comm.rank
        table = self.random.choice([0, shape[0] // 2, shape[0], shape[0]], (n, n))  # [from, to]
        if name in ("all_gather_v", "gather_v"):
            xs = [self._values((rows, *shape[1:])) for rows in table[0]]
            self.counts = table[0]
            return xs, np.concatenate(xs)
        if name != "all_to_all_v":
            table[:] = table[0]
        self.arguments = (table[rank].tolist(),)
        xs = [self._values((counts.sum(), *shape[1:])) for counts in table]
        blocks = [np.split(x, row.cumsum())[rank] for x, row in zip(xs, table, strict=True)]
        if name == "all_to_all_v":
            self.counts = table[:, rank]
            return xs, np.concatenate(blocks)
        return xs, blocks[self.root] if name == "scatter_v" else self._fold(blocks)

    def tell_counts(self):
        """Pass `recv_counts=`, as a group needs."""
        if self.name in COUNTED:
            counts = self.counts if self.name == "all_to_all_v" else [len(x) for x in self.xs]
            self.options["recv_counts"] = counts
        return self

    def run(self, x, **options):
        method = getattr(self.comm, self.name)
        return self.unpack(method(x, *self.arguments, **self.options, **options))

    def unpack(self, returned):
        if self.name not in COUNTED:
            return returned
        result, counts = returned
        if self.counts is None:
            assert counts is None, self.description
        else:
            oracle.assert_same(counts, self.counts.astype(np.int64))
        return result

    def in_place(self, make):
        """`x` and `out` in NCCL's in-place form, within the one array that `make` returns."""
        rank, n = self.comm.rank, self.comm.size
        gathers = self.name in ("all_gather", "gather")
        whole = make(np.zeros(self.out_shape, self.dtype) if gathers else self.x)
        if not gathers and self.name not in ("scatter", "reduce_scatter"):
            return whole, whole
        rows = len(whole) // n
        mine = whole[rank * rows : (rank + 1) * rows]
        if "tiled" not in self.options:
            mine = mine.reshape(whole.shape[1:])
        if not gathers:
            return whole, mine
        mine[...] = self.x
        return mine, whole

    def check(self, result):
        compare, tolerance = "bits" if self.call in REDUCING else "bytes", 0.0
        if self.call in REDUCING and (self.op in oracle.COMPARISONS or not self.ordered):
            compare = "values"
        if self.op == "avg" and not self.ordered and self.comm.size == 3:  # NCCL rounds 1/3 first
            tolerance = 2 * float(ml_dtypes.finfo(self.dtype).eps) if compare == "values" else 0.0
        try:
            if self.expected is None:
                assert result is None, f"got {result!r} off the root"
            else:
                oracle.assert_same(result, self.expected, compare=compare, tolerance=tolerance)
        except AssertionError as error:
            error.add_note(self.description)
            raise


@contextlib.contextmanager
def smaller_scratch(comm, nbytes):
    """Makes short arrays take many chunks, in calls that have not been planned before."""
    plans = comm._state.plans
    before, plans.can = plans.can, dataclasses.replace(plans.can, scratch_bytes=nbytes)
    try:
        yield
    finally:
        plans.can = before


def maker(kind):
    """A function that copies NumPy values into a new array of this kind."""
    return pynccl.asarray if kind == "Array" else np.array
