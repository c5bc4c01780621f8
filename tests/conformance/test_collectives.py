"""Every call, on every backend, with NumPy arrays and with `Array`s."""

import time

import numpy as np
import pytest

import pynccl
from conformance import oracle
from conformance.problems import CALLS, COUNTED, FIXED, Problem, maker, smaller_scratch

REPEATS = 4  # the first call plans and connects; later ones find that done
SHAPES = [(5, 3), (0,), ()]
kinds = pytest.mark.parametrize("kind", ["numpy", "Array"])


@kinds
@pytest.mark.parametrize("call", CALLS)
def test_returns_a_new_array_and_leaves_the_input(comm, call, kind):
    for seed, shape in enumerate([*SHAPES, (2, 0), (1031,)]):
        problem = Problem(comm, call, "int32", shape, seed=seed)
        x = maker(kind)(problem.x)
        result = problem.run(x)
        problem.check(result)
        if result is not None:
            assert type(result) is type(x)
            result.fill(7)
        oracle.assert_same(x, problem.x)


@kinds
@pytest.mark.parametrize("call", FIXED)
@pytest.mark.parametrize("form", ["new", "out", "in_place"])
@pytest.mark.worlds(sizes=(1, 2, 3))
def test_repeats_give_each_call_its_own_result(comm, call, kind, form):
    make, out = maker(kind), None
    for seed in range(REPEATS + 1):
        # The root stays, so that it is the same call, until the last time.
        problem = Problem(comm, call, "float32", (7,), seed=seed, root=int(seed == REPEATS))
        x = make(problem.x)
        if form == "in_place":
            x, out = problem.in_place(make)
        elif form == "out" and out is None:
            out = make(np.zeros(problem.out_shape, "float32"))
        before = None if out is None else np.array(out)
        result = problem.run(x, out=out)
        problem.check(result)
        if out is not None and result is None:
            oracle.assert_same(out, before)
        elif out is not None:
            assert result is out


@kinds
@pytest.mark.parametrize("call", FIXED)
@pytest.mark.worlds(sizes=(2, 4))
def test_in_place(comm, call, kind):
    for shape in SHAPES:
        problem = Problem(comm, call, "int64", shape)
        x, out = problem.in_place(maker(kind))
        problem.check(problem.run(x, out=out))


@pytest.mark.parametrize("call", [call for call in FIXED if "tiled" not in call])
@pytest.mark.worlds(sizes=(2, 4))
def test_ranks_may_differ_in_kind_and_in_working_in_place(comm, call):
    """The length is one at which Open MPI picks its algorithm by MPI_IN_PLACE."""
    problem = Problem(comm, call, "int32", (20_001,))
    make = maker("Array" if comm.rank in (1, 2) else "numpy")
    x, out = problem.in_place(make) if comm.rank % 2 else (make(problem.x), None)
    problem.check(problem.run(x, out=out))


@pytest.mark.parametrize("call", ["all_reduce", "reduce_scatter", "all_gather", "send_recv"])
@pytest.mark.worlds("host", "nccl", sizes=(2, 3))
def test_lengths_around_each_power_of_two(comm, call):
    """They include the host engine's limits for inline data, for one meeting and for one slot."""
    for power in (4, 6, 11, 12, 13, 16, 17, 18):
        problem = Problem(comm, call, "uint8", (2**power + power % 3 - 1,), seed=power)
        problem.check(problem.run(problem.x))


@pytest.mark.parametrize("call", [call for call in CALLS if "tiled" not in call])
@pytest.mark.worlds(sizes=(2, 3))
def test_messages_longer_than_any_slot(comm, call):
    problem = Problem(comm, call, "int64", (100_003,), seed=1)
    problem.check(problem.run(problem.x))


@pytest.mark.parametrize("call", ["all_reduce", "broadcast", "all_to_all", "send_recv"])
@pytest.mark.worlds("host", sizes=(2, 3))
def test_both_kinds_of_store_deliver_every_byte(comm, call):
    """Whichever kind the engine prefers here, it tries the other once in 256 copies."""
    problems = [Problem(comm, call, "uint8", (20_011,), seed=seed, root=0) for seed in range(5)]
    for problem in problems * 60:
        problem.check(problem.run(problem.x))


@pytest.mark.parametrize("call", ["all_reduce", "reduce", "reduce_scatter", "scan-exclusive"])
@pytest.mark.worlds(sizes=(2, 3))
def test_ordered_reductions_of_several_chunks(comm, call):
    with smaller_scratch(comm, 64 << 10), pynccl.deterministic():
        problem = Problem(comm, call, "float32", (40_001,), "premul_sum", ordered=True)
        x, out = problem.in_place(pynccl.asarray)
        problem.check(problem.run(x, out=out))


@kinds
@pytest.mark.parametrize("call", COUNTED)
def test_known_counts_give_the_same_result(comm, call, kind):
    problem = Problem(comm, call, "float64", (4, 2), seed=5).tell_counts()
    out = maker(kind)(np.zeros(problem.out_shape))
    result = problem.run(maker(kind)(problem.x), out=out)
    problem.check(result)
    assert result is None or result is out


def test_gather_v_leaves_out_alone_off_the_root_whatever_its_shape(comm):
    out = np.full(comm.size if comm.rank == 0 else 9, -1)
    result, _ = comm.gather_v([comm.rank], out=out)
    assert out.tolist() == (list(range(comm.size)) if comm.rank == 0 else [-1] * 9)
    assert result is (out if comm.rank == 0 else None)


@kinds
@pytest.mark.parametrize("call", ["scatter", "scatter-tiled", "scatter_v"])
def test_scatter_needs_no_input_off_the_root(comm, call, kind):
    for seed in range(REPEATS):
        problem = Problem(comm, call, "int16", (4, 2), seed=seed, root=-1)
        x = maker(kind)(problem.x) if comm.rank == problem.root else None
        problem.check(problem.run(x, out=maker(kind)(np.zeros(problem.out_shape, "int16"))))


def test_scalars_and_lists(comm):
    n, rank = comm.size, comm.rank
    for _ in range(REPEATS):
        results = [
            (comm.all_reduce(rank + 1), n * (n + 1) // 2),
            (comm.all_reduce(0.5), n / 2),
            (comm.all_reduce(1j), n * 1j),
            (comm.all_reduce(rank == n - 1, "max"), True),
            (comm.scan(np.float16(1)), np.float16(rank + 1)),
            (comm.broadcast(f"rank {rank}"), np.str_("rank 0")),
            (comm.all_reduce(np.array(2, "int8")), np.array(2 * n, "int8")),
            (comm.all_gather(rank), np.arange(n)),
            (comm.all_reduce([[1, 2], (3, 4)]), n * np.array([[1, 2], [3, 4]])),
        ]
        for result, expected in results:
            assert type(result) is type(expected)
            oracle.assert_same(np.asarray(result), np.asarray(expected))


def test_a_chain_of_calls_needs_no_waiting(comm):
    x = pynccl.full(comm.size, comm.rank + 1, "int64")
    for _ in range(REPEATS):
        x = comm.all_gather(comm.reduce_scatter(comm.all_to_all(x)))
    n = comm.size
    assert x.tolist() == [n * (n + 1) // 2 * n ** (REPEATS - 1)] * n


@kinds
@pytest.mark.worlds(sizes=(2, 4))
def test_messages_arrive_in_order_for_each_peer(comm, kind):
    make, peer = maker(kind), comm.rank ^ 1
    messages = [np.arange(length) + index for index, length in enumerate([3, 3, 0, 70_001, 3, 3])]
    if comm.rank % 2:
        for message in messages:
            assert comm.send(make(message), peer) is None
        return
    outs = [make(np.zeros_like(message)) for message in messages]
    assert all(comm.recv(out, peer) is out for out in outs)
    for out, message in zip(outs, messages, strict=True):
        oracle.assert_same(out, message)


def test_a_peer_of_none_does_nothing(comm):
    left = comm.rank - 1 if comm.rank else None
    right = comm.rank + 1 if comm.rank + 1 < comm.size else None
    out = np.full(2, -1)
    assert comm.send(out, None) is None
    assert comm.recv(out, None) is out
    assert comm.send_recv([comm.rank] * 2, dest=right, source=left, out=out) is out
    assert out.tolist() == [comm.rank - 1] * 2
    assert comm.send_recv(comm.rank, dest=right, source=left) == left


@pytest.mark.worlds(sizes=(3,))
def test_no_rank_leaves_a_barrier_before_the_last_has_come(comm):
    if comm.rank == 1:
        time.sleep(0.02)
    came = time.monotonic()
    comm.barrier()
    left = time.monotonic()
    assert left >= comm.all_reduce(came, "max")


def test_objects(comm):
    def make(rank):
        return {"rank": rank, "text": "é" * 30_000 * rank, "none": None}

    assert comm.all_gather_object(make(comm.rank)) == [make(rank) for rank in range(comm.size)]
    root = comm.size - 1
    mine = make(root) if comm.rank == root else (lambda: "never pickled")
    copy = comm.broadcast_object(mine, root=root)
    assert copy == make(root)
    assert copy is not mine
    assert comm.broadcast_object(np.arange(3)).flags.writeable


@pytest.mark.parametrize("name", ["broadcast_object", "all_gather_object"])
def test_an_object_that_cannot_be_pickled_raises_on_every_rank(comm, name):
    with pytest.raises(TypeError, match=f"{name} on rank {comm.rank}: .*rank 0 cannot be pickled"):
        getattr(comm, name)((lambda: 1) if comm.rank == 0 else 1)
