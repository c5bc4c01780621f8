"""A bad argument raises before anything is sent, touches no buffer and leaves `comm` usable.

Only rank 0 makes the bad call. Had it sent anything, the good call after it would go wrong.
"""

import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.problems import maker

kinds = pytest.mark.parametrize("kind", ["numpy", "Array"])
pytestmark = pytest.mark.worlds(sizes=(2,))


def last_call(comm):
    return [record.sequence for record in comm.history()[-1:]]


def refused(comm, error, pattern, name, *arguments, **options):
    if comm.rank == 0:
        given = [*arguments, *options.values()]
        buffers = [each for each in given if isinstance(each, np.ndarray | pynccl.Array)]
        before = [np.array(buffer).tobytes() for buffer in buffers], last_call(comm)
        with pytest.raises(error, match=f"^{name} on rank 0: .*{pattern}"):
            getattr(comm, name)(*arguments, **options)
        after = [np.array(buffer).tobytes() for buffer in buffers], last_call(comm)
        assert after == before
    assert comm.all_reduce(comm.rank + 1) == 3


def cold_and_warm(comm, name, *arguments, **options):
    """Yields before a good call has been made, and again once its plan is known."""
    yield
    for _ in range(4):
        getattr(comm, name)(*arguments, **options)
    yield


OUT_SHAPES = {
    **dict.fromkeys(["all_reduce", "reduce", "broadcast", "all_to_all", "scan"], (2, 11)),
    **dict.fromkeys(["all_gather", "gather"], (2, 2, 11)),
    **dict.fromkeys(["reduce_scatter", "scatter"], (11,)),
}
calls = pytest.mark.parametrize("name", OUT_SHAPES)


@kinds
@calls
def test_an_out_of_the_wrong_shape_or_dtype(comm, name, kind):
    make, shape = maker(kind), OUT_SHAPES[name]
    x, out = make(np.ones((2, 11), "f4")), make(np.zeros(shape, "f4"))
    for _ in cold_and_warm(comm, name, x, out=out):
        refused(comm, ValueError, r"out has shape \(1, .*; pass", name, x, out=out.reshape(1, -1))
        refused(comm, ValueError, r"out has shape \(3,\)", name, x, out=make(np.zeros(3, "f4")))
        refused(comm, TypeError, "int32.*float32; convert", name, x, out=out.view("i4"))


@calls
def test_an_out_that_cannot_be_written(comm, name):
    x, out = np.ones((2, 11), "u4"), np.zeros(OUT_SHAPES[name], "u4")
    frozen = out.copy()
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(out, strides=(0,) * out.ndim)
    for _ in cold_and_warm(comm, name, x, out=out):
        refused(comm, ValueError, "out is read-only; pass", name, x, out=frozen)
        refused(comm, ValueError, "elements overlap one another", name, x, out=repeating)
        refused(comm, TypeError, "out is a list", name, x, out=out.tolist())


@kinds
@calls
def test_buffers_that_overlap_without_being_in_place(comm, name, kind):
    memory, shape = maker(kind)(np.arange(100)), OUT_SHAPES[name]
    x, count = memory[:22].reshape(2, 11), int(np.prod(shape))
    apart, shifted = (memory[start : start + count].reshape(shape) for start in (50, 1))
    for _ in cold_and_warm(comm, name, x, out=apart):
        refused(comm, ValueError, "x and out overlap.*pass a copy", name, x, out=shifted)


def test_a_transposed_or_reversed_view_of_the_input_as_out(comm):
    x = np.arange(9).reshape(3, 3)
    for _ in cold_and_warm(comm, "all_reduce", x, out=x):
        for out in (x.T, x[::-1]):
            refused(comm, ValueError, "x and out overlap", "all_reduce", x, out=out)


@kinds
@pytest.mark.parametrize("name", ["reduce", "broadcast", "gather", "scatter"])
def test_a_bad_root(comm, name, kind):
    x, out = maker(kind)(np.ones((2, 11))), maker(kind)(np.ones(OUT_SHAPES[name]))
    for _ in cold_and_warm(comm, name, x, out=out, root=0):
        for root in (2, -1, 2**32):
            refused(comm, ValueError, f"root is {root}; .* 0 to 1", name, x, out=out, root=root)
        for root in (None, "0", [0], 0.0, False):
            refused(comm, TypeError, "root is .* 0 to 1", name, x, out=out, root=root)
    getattr(comm, name)(x, out=out, root=np.int8(1))


def test_a_bad_peer(comm):
    x = np.ones(3)
    for _ in cold_and_warm(comm, ["send", "recv"][comm.rank], x, 1 - comm.rank):
        for name in ("send", "recv"):
            refused(comm, ValueError, "peer is 2", name, x, 2)
            refused(comm, ValueError, "peer is -1", name, x, -1)
            refused(comm, TypeError, "peer is 1.0", name, x, 1.0)
        refused(comm, ValueError, "dest is 2", "send_recv", x, dest=2, source=1)
        refused(comm, ValueError, "source is 2", "send_recv", x, dest=1, source=2)
    with pytest.raises(ValueError, match="a send to this same rank needs a recv"):
        comm.send(x, comm.rank)


def test_a_recv_into_something_that_cannot_be_written(comm):
    frozen = np.frombuffer(bytes(24))
    for _ in cold_and_warm(comm, ["recv", "send"][comm.rank], np.ones(3), 1 - comm.rank):
        refused(comm, ValueError, "read-only", "recv", frozen, 1)
        refused(comm, TypeError, "out is a list", "recv", [0.0] * 3, 1)


@pytest.mark.parametrize("name", ["reduce_scatter", "scatter", "all_to_all"])
@pytest.mark.worlds(sizes=(4,))
def test_ten_elements_do_not_divide_among_four_ranks(comm, name):
    options = {} if name == "all_to_all" else {"tiled": True}
    with pytest.raises(ValueError, match="10 rows do not divide among 4 ranks; pad it"):
        getattr(comm, name)(np.arange(10), **options)


def test_shapes_that_have_no_blocks(comm):
    refused(comm, ValueError, "pass tiled=True", "reduce_scatter", np.ones(4))
    refused(comm, ValueError, "x is a scalar", "all_to_all", 1)
    refused(comm, ValueError, "x is a scalar", "all_gather", 1, tiled=True)
    refused(comm, ValueError, "x is a scalar", "all_gather_v", 1)
    refused(comm, TypeError, "tiled is 'yes'", "all_gather", [1], tiled="yes")
    refused(comm, TypeError, "exclusive is", "scan", [1], exclusive=np.ones(2))


@pytest.mark.parametrize("name", ["all_reduce", "broadcast", "all_gather_v"])
def test_things_that_are_not_plain_arrays(comm, name):
    for x in (np.array([None]), {"a"}, [2**70], np.zeros(1, "i4,O"), np.array(["a"], "T")):
        refused(comm, TypeError, "holds Python objects.*broadcast_object", name, x)
    refused(comm, TypeError, "x is None", name, None)
    refused(comm, ValueError, "items differ in shape", name, [[1], [1, 2]])


def test_a_masked_array(comm):
    masked = np.ma.array([1, 2], mask=[True, False])
    for _ in cold_and_warm(comm, "all_reduce", masked.data, out=np.zeros(2, int)):
        refused(comm, TypeError, "mask would be lost", "all_reduce", masked)
        refused(comm, TypeError, "mask would be lost", "all_reduce", [masked, masked])
        refused(comm, TypeError, "mask would be lost", "all_reduce", masked.data.copy(), out=masked)


def test_a_bad_op(comm):
    x = np.ones(3, "f4")
    for _ in cold_and_warm(comm, "all_reduce", x):
        refused(comm, ValueError, "no op 'mean'; float32 takes 'sum', ", "all_reduce", x, "mean")
        for op in ("xor", np.subtract, np.logical_or, np.sum, max, 0, None, ["sum"]):
            refused(comm, TypeError, "no meaning for float32, which takes", "all_reduce", x, op)
    refused(comm, TypeError, "moved but not reduced", "all_reduce", np.array(["a"]))
    refused(comm, ValueError, "average of nothing", "scan", x, "avg", exclusive=True)
    tiny = pynccl.premul_sum(1e-9)
    refused(comm, ValueError, "is 0.0 as a float16", "all_reduce", x.astype("f2"), tiny)


@pytest.mark.parametrize("name", ["all_to_all_v", "scatter_v", "reduce_scatter_v"])
def test_bad_counts(comm, name):
    x = np.ones(4)
    for counts in ([4], [1, 1, 2], [5, -1]):
        refused(comm, ValueError, "pass 2 numbers of rows", name, x, counts)
    for counts in (4, None, [2.0, 2.0], np.ones(2, bool), [[2], [2]], {1, 3}, {1: 0, 3: 0}):
        refused(comm, TypeError, "a number of rows for each rank", name, x, counts)
    refused(comm, ValueError, "add up to 3, but x has 4 rows", name, x, [1, 2])
    if name == "all_to_all_v":
        refused(comm, ValueError, "no in-place form", name, x, [4, 0], out=x)
    else:
        refused(comm, ValueError, "without being in place", name, x, [2, 2], out=x[1:3])


def test_bad_recv_counts(comm):
    x = np.ones(4)
    refused(comm, ValueError, "sends itself 4 rows", "all_gather_v", x, recv_counts=[3, 4])
    refused(comm, ValueError, "pass 2 numbers", "gather_v", x, recv_counts=[4])
    refused(comm, ValueError, "out has shape", "gather_v", x, recv_counts=[4, 4], out=np.ones(7))
    refused(comm, TypeError, "out has dtype", "all_gather_v", x, out=np.ones(8, int))


def test_an_out_that_turns_out_too_short_raises_on_every_rank(comm):
    out = np.zeros(4 if comm.rank == 0 else 3)
    with pytest.raises(ValueError, match="out on rank 1 has 3 rows, but is to receive 4"):
        comm.all_gather_v(np.ones(2), out=out)
    assert not out.any()


def test_calls_that_must_ask_first_cannot_be_in_a_group(comm):
    for call in (comm.all_gather_v, comm.broadcast_object, comm.all_gather_object):
        with pytest.raises(ValueError, match="cannot be in a group"), pynccl.group():
            call([1])


@kinds
def test_a_closed_communicator(comm, kind):
    x, out = maker(kind)(np.ones(2)), maker(kind)(np.zeros(2))
    with comm.split(0) as other:
        prepared = other.prepare("all_reduce", x, out=out)
        for _ in range(4):
            prepared()
    out.fill(5)
    attempts = [prepared, other.barrier, lambda: other.all_reduce(x, out=out)]
    attempts += [lambda: other.all_gather_v(x), lambda: other.send(x, None)]
    attempts += [lambda: other.broadcast_object(1), lambda: other.split(0)]
    for attempt in attempts:
        with pytest.raises(ValueError, match="the communicator is closed; make a new one"):
            attempt()
    oracle.assert_same(out, np.full(2, 5.0))


@pytest.mark.worlds("host", "mpi", sizes=(2,))
def test_the_cpu_backends_notice_wrong_recv_counts(comm):
    recv_counts = [1, 2] if comm.rank == 0 else [2, 1]
    with pytest.raises(pynccl.MismatchError), comm.split(0) as other:
        other.all_to_all_v(np.ones(2), [1, 1], recv_counts=recv_counts)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("all_reduce", (), {}),
        ("all_reduce", ("xor",), {}),
        ("scan", (), {}),
        ("reduce_scatter_v", ([1, 1],), {}),
        ("all_gather", (), {"axis": 1}),
        ("all_to_all", (), {"split_axis": 1}),
    ],
)
def test_a_view_that_is_larger_than_any_memory_is_refused_at_once(comm, name, arguments, options):
    if comm.rank == 0:
        x = np.broadcast_to(np.uint8(1), (2, 2**61 if name == "all_reduce" else 2**59))
        with pytest.raises(ValueError, match=f"^{name} on rank 0: .* over the limit of 1 TiB"):
            getattr(comm, name)(x, *arguments, **options)
    assert comm.all_reduce(comm.rank + 1) == 3


@pytest.mark.worlds("host", sizes=(2,))
def test_habits_from_other_libraries_get_a_hint(comm):
    x, issued = np.ones(2), comm._state.issued
    for words, attempt in [
        (r"differ in shape; .* pynccl\.tree", lambda: comm.all_reduce([x, np.ones(3)])),
        (r"pynccl\.tree\(list", lambda: comm.all_reduce(each for each in [x])),
        (r"pynccl\.tree\(list", lambda: comm.all_reduce({"x": x}.values())),
        ("^broadcast on rank .* root=0", lambda: comm.broadcast(x, 0)),
        ("root=1", lambda: comm.reduce(x, "sum", 1)),
        ("root=", lambda: comm.reduce(x, 1)),
        ("root=1", lambda: comm.gather_object(x, 1)),
        ("out=", lambda: comm.all_reduce(x, x)),
        ("out=", lambda: comm.all_gather(x, x)),
        ("'dest' and 'source'", lambda: comm.send_recv(x, 0, 1)),
        (r"^Communicator\.scan\(\)", lambda: comm.scan(x, "sum", True)),
        ("op='max'", lambda: comm.all_reduce(x, max)),
        ("op='avg'", lambda: comm.all_reduce(x, "mean")),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            attempt()
    assert comm._state.issued == issued


@pytest.mark.worlds(sizes=(2,))
def test_an_uneven_all_gather_points_to_all_gather_v(comm):
    with pytest.raises(pynccl.MismatchError, match=r"use all_gather_v\.$"):
        comm.all_gather(np.ones(comm.rank + 1))
