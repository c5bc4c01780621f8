"""Grids and their halo exchange, against NumPy's padding of the whole array."""

import itertools
import math
import pickle

import numpy as np
import pytest
from conformance.layouts import LAYOUTS, lay_out
from shapes.support import DTYPES, GpuView, assert_same, cases, given, nothing_sent, values

import pynccl
from pynccl._comm.grid import fitted_shape


def shapes_of(size):
    lengths = [n for n in range(1, size + 1) if size % n == 0]
    shapes = (s for ndim in (1, 2, 3) for s in itertools.product(lengths, repeat=ndim))
    return [shape for shape in shapes if math.prod(shape) == size]


def halo_case(comm, grid, periodic, widths, axes, shared, own):
    """A padded block of some kind, with its axes moved to `axes`, and its result."""
    least = [
        parts * w if parts > 1 else min(w, 1) for parts, w in zip(grid.shape, widths, strict=True)
    ]
    shape = [each + int(shared.integers(6) * shared.integers(2)) for each in least]
    extra = int(shared.integers(2)) if axes is None else len(axes) - len(widths)
    shape += shared.integers(1, 4, extra).tolist()
    dtype = DTYPES[shared.integers(len(DTYPES))]
    whole, block = values(shared, shape, dtype), grid.block(shape)
    # Where in the whole each cell of the padded block lies, and whether that is past an edge.
    spans = [np.arange(s.start - w, s.stop + w) for s, w in zip(block, widths, strict=False)]
    cells = np.ix_(*[span % max(1, n) for span, n in zip(spans, shape, strict=False)])
    u = values(own, whole[cells].shape, dtype)
    inside = [
        wraps | ((s >= 0) & (s < n)) for wraps, s, n in zip(periodic, spans, shape, strict=False)
    ]
    expected = u.copy()
    expected[np.ix_(*inside)] = whole[cells][np.ix_(*inside)]
    u[tuple(slice(w, n - w) for w, n in zip(widths, u.shape, strict=False))] = whole[block]

    if axes is not None:
        u, expected = (np.moveaxis(each, range(len(axes)), axes).copy() for each in (u, expected))
    return given(comm, own, u), expected


def check_halo(comm, grid, periodic, shared, own):
    ndim = len(grid.shape)
    widths = shared.integers(0, 3 + (ndim < 3), ndim).tolist() if shared.integers(2) else [1] * ndim
    axes, options = None, {}
    if shared.integers(2):
        count = ndim + shared.integers(3)
        axes = (shared.permutation(count) - count * shared.integers(0, 2, count)).tolist()
        options["axes"] = axes[:ndim]
    fields = shared.choice([1, 1, 1, 1, 0, 2])
    made = [halo_case(comm, grid, periodic, widths, axes, shared, own) for _ in range(fields)]
    u = {f"field {n}": made[n][0] for n in own.permutation(fields).tolist()}
    u = made[0][0] if fields == 1 and shared.integers(4) else u

    how, width = own.choice(["plain", "group", "prepared"]), 1 if set(widths) == {1} else widths
    if how == "group":
        with pynccl.group():
            grid.exchange(u, width, **options)
    elif how == "plain":
        assert grid.exchange(u, width=width, **options) is None
    else:
        grid.prepare("exchange", u, width, **options)()
    for found, expected in made:
        assert_same(found, expected)


@pytest.mark.worlds(sizes=(2,))
def test_halos_hold_what_lies_beside_the_block(comm):
    for number, shape in enumerate(shapes_of(comm.size)):
        random = np.random.default_rng(number)
        for periodic in ([True] * len(shape), (random.random(len(shape)) < 0.3).tolist()):
            with comm.grid(shape, periodic=periodic) as grid:
                for _, own in cases(comm, 3):
                    check_halo(comm, grid, periodic, random, own)


@pytest.mark.slow
@pytest.mark.worlds(sizes=(1, 3, 4))
def test_the_same_with_other_numbers_of_ranks(comm):
    test_halos_hold_what_lies_beside_the_block(comm)


@pytest.mark.worlds(sizes=(2,))
def test_the_interior_may_be_updated_meanwhile_in_any_layout(comm):
    whole, gaps = np.arange(96.0).reshape(12, 8), np.zeros((8, 10), "f8,f8")
    with comm.grid((-1, 1), periodic=True) as grid:
        expected = np.pad(whole, 1, "wrap")[6 * comm.rank :][:8].copy()
        block = np.pad(expected[1:-1, 1:-1], 1)
        expected[2:-2, 2:-2] = -1
        gaps["f0"] = block
        for u in [block.copy(), *[lay_out(block, each) for each in LAYOUTS], gaps[["f0"]]]:
            with pynccl.group(wait=False) as work:
                grid.exchange(u)
            u[2:-2, 2:-2] = gaps["f1"] = -1
            work.wait()
            assert_same(u["f0"] if u.dtype.names else u, expected)
        assert (gaps["f1"] == -1).all()


@pytest.mark.slow
@pytest.mark.worlds("nccl", library="wheel", sizes=(2,))
def test_the_same_on_nvidias_library(comm):
    test_the_interior_may_be_updated_meanwhile_in_any_layout(comm)


@pytest.mark.worlds("nccl", sizes=(2,))
def test_of_a_strided_gpu_array_only_faces_and_ghosts_are_copied(comm):
    u = GpuView(lay_out(np.ones((30, 30)), LAYOUTS[1]))
    with comm.grid((-1, 1), periodic=True) as grid, pynccl.group() as work:
        grid.exchange(u)
        (call,) = work.calls
    packed, _, _, unpacked = call.plan.steps.flat  # the columns stay on this rank
    assert (packed.nbytes, unpacked.nbytes, call.staging) == (8 * 116, 8 * 60, None)


@pytest.mark.worlds(sizes=(2,))
def test_a_tree_of_fields_is_one_message_and_a_thin_axis_wraps(comm):
    whole = np.arange(16.0).reshape(8, 2)
    expected = np.pad(whole, 3, "wrap")[4 * comm.rank :][:10]
    u = np.pad(expected[3:-3, 3:-3], 3)
    fields = {"density": u.astype("i2"), "flow": [np.stack([u, -u]), np.asfortranarray(u)]}
    fields["tied"] = fields["flow"][1] if comm.rank else u  # on one rank only
    with comm.grid((-1, 1), periodic=True) as grid, pynccl.group() as work:
        grid.exchange(fields, 3, axes=(-2, -1))
        natives = [
            each for call in work.calls for step in call.plan.steps.rounds for each in step.natives
        ]
    assert [each.function for each in natives] == ["ncclSend", "ncclRecv"]
    for found in fields["density"], fields["flow"][0][0], -fields["flow"][0][1], fields["flow"][1]:
        assert (found == expected).all()
    assert (fields["tied"] == expected).all()


@pytest.mark.worlds("host", sizes=(1,))
def test_a_grid_with_three_distinct_ranks_on_each_axis(comm):
    def main(comm):
        with comm.grid((3, -1), periodic=(True, False)) as grid:
            shared, own = np.random.default_rng(0), np.random.default_rng(comm.rank)
            for _ in range(8):
                check_halo(comm, grid, (True, False), shared, own)
            return grid.neighbors(0), grid.neighbors(-1)

    neighbours = pynccl.spawn(main, 9, threads=True, backend="host")
    assert (neighbours[0], neighbours[4]) == (((6, 3), (None, 1)), ((1, 7), (3, 5)))


@pytest.mark.worlds(sizes=(4,))
def test_coordinates_lines_and_blocks(comm):
    with comm.grid((-1, -1)) as grid:
        row, column = grid.coords
        assert (grid.shape, grid.coords) == ((2, 2), divmod(comm.rank, 2))
        assert grid.along(1).all_gather(comm.rank).tolist() == [2 * row, 2 * row + 1]
        if column == 0:  # the others need not ask for theirs
            assert grid.along(0).all_gather(comm.rank).tolist() == [0, 2]
        assert grid.along(-1) is grid.along(1)
        assert grid.block((5, 1, 3)) == np.s_[3 * row : 3 + 2 * row, column:1, 0:3]
        assert repr(grid) == f"<Grid: rank {comm.rank} at {grid.coords} of (2, 2)>"
    with pytest.raises(ValueError, match="communicator is closed"):
        grid.along(0).barrier()
    with nothing_sent(comm), pytest.raises(ValueError, match="grid is closed"):
        grid.exchange(np.zeros((3, 3)))
    grid.close()


@pytest.mark.parametrize(
    ("shape", "size", "expected"),
    [
        (-1, 7, (7,)),
        ((-1, -1), 12, (4, 3)),
        ((-1, -1), 72, (9, 8)),
        ((-1, -1, -1), 16, (4, 2, 2)),
        ((-1, -1, -1), 360, (9, 8, 5)),
        ((-1, 2, -1), 14, (7, 2, 1)),
        ((-1,) * 8, 1 << 17, (8, *[4] * 7)),
    ],
)
def test_missing_lengths_are_as_even_as_can_be(shape, size, expected):
    assert fitted_shape(shape, size) == expected


@pytest.mark.worlds(sizes=(2,))
def test_bad_input_is_refused_before_anything_is_sent(comm):
    u = np.zeros((6, 5))
    with comm.grid((2, 1)) as grid:
        grid.exchange(u, 1)  # so that its plan is remembered
        for error, words, attempt in [
            (ValueError, r"\(3, -1\) does not fit 2 ranks", lambda: comm.grid((3, -1))),
            (ValueError, "does not fit", lambda: comm.grid((1, 1))),
            (ValueError, "positive or -1", lambda: comm.grid((0, 2))),
            (ValueError, "1 to 8 lengths", lambda: comm.grid(())),
            (TypeError, "2.0", lambda: comm.grid(2.0)),
            (ValueError, "one for each of 1 axes", lambda: comm.grid(2, periodic=(True, True))),
            (TypeError, "periodic is 'no'", lambda: comm.grid(2, periodic="no")),
            (ValueError, "axis 0 a halo of width 2 is wider", lambda: grid.exchange(u.T, 2)),
            (ValueError, "axis 1 .* length of 7 at least", lambda: grid.exchange(u, (1, 3))),
            (
                ValueError,
                r"\(1, -1\), which names an axis twice",
                lambda: grid.exchange(u, axes=(1, -1)),
            ),
            (ValueError, "axis is 2.*-2 to 1", lambda: grid.exchange(u, axes=(0, 2))),
            (ValueError, "axes is 1; .* grid's 2 axes", lambda: grid.exchange(u, axes=1)),
            (TypeError, "axis is 0.0", lambda: grid.exchange(u, axes=(0.0, 1))),
            (ValueError, r"u\['b'\]: u has shape \(5,\)", lambda: grid.exchange({"b": u[0]})),
            (ValueError, "share memory", lambda: grid.exchange({"a": u, "b": u[1:]})),
            (ValueError, "width is -1", lambda: grid.exchange(u, -1)),
            (TypeError, "width is True", lambda: grid.exchange(u, True)),
            (ValueError, "each of 2 axes", lambda: grid.exchange(u, [1])),
            (ValueError, "2 axes at least", lambda: grid.exchange(u[0])),
            (ValueError, "read-only", lambda: grid.exchange(np.broadcast_to(u, u.shape))),
            (TypeError, "written in place", lambda: grid.exchange(u.tolist())),
            (ValueError, "axis is 2.*-2 to 1", lambda: grid.neighbors(2)),
            (ValueError, "2 axes to cut", lambda: grid.block(5)),
            (ValueError, "only 'exchange'", lambda: grid.prepare("block", 5)),
            (TypeError, "cannot be pickled", lambda: pickle.dumps(grid)),
        ]:
            with nothing_sent(comm), pytest.raises(error, match=words):
                attempt()


@pytest.mark.worlds(sizes=(2,))
def test_different_grids_are_a_mismatch(comm):
    with pytest.raises(pynccl.MismatchError, match="different grids"):
        comm.grid((2, 1), periodic=comm.rank == 0)


@pytest.mark.worlds(sizes=(2,))
def test_blocks_that_do_not_fit_together_are_a_mismatch(comm):
    with comm.grid((2, 1)) as grid, pytest.raises(pynccl.MismatchError, match=r"\(\*, 5\)"):
        grid.exchange(np.zeros((4, 4 + comm.rank)))


@pytest.mark.parametrize("what", ["axes", "keys", "dtypes"])
@pytest.mark.worlds(sizes=(2,))
def test_other_axes_or_fields_are_a_mismatch(comm, what):
    u, odd = np.zeros((4, 4)), what if comm.rank else None
    words = "axes" if what == "axes" else r"\['a'\]"
    fields = {"b" if odd == "keys" else "a": u.view("i8" if odd == "dtypes" else "f8")}
    with comm.grid(2) as grid, pytest.raises(pynccl.MismatchError, match=words):
        grid.exchange(u if what == "axes" else fields, axes=int(odd == "axes"))


@pytest.mark.worlds(sizes=(2,))
def test_a_skipped_exchange_is_a_mismatch(comm):
    with comm.grid(2) as grid, pytest.raises(pynccl.MismatchError, match="exchange"):
        if comm.rank:
            grid.exchange(np.zeros(4))
        comm.all_reduce(1.0)


@pytest.mark.worlds("host", sizes=(4,))
def test_nodes_are_numbered_by_their_lowest_ranks(comm):
    assert (comm.node, comm.local_size) == (0, 4)
    with comm.split(0) as spread:
        spread._state.facts["host"] = [90, 20, 90, 90]
        assert (spread.node, spread.local_size) == ((1, 1) if comm.rank == 1 else (0, 3))
        with spread.split(spread.node) as machine:
            assert (machine.node, machine.size) == (0, spread.local_size)
