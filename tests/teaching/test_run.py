"""Schedules executed over real sends and receives."""

import functools

import ml_dtypes
import numpy as np
import pytest
from teaching.cases import BUILT_IN, last_root

import pynccl
from pynccl.algorithms import Recv, Schedule, Send, check, run, schedule


def on_threads(fn, size, *args):
    return pynccl.spawn(fn, size, args=args, threads=True, backend="host", timeout=20)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if expected is not None:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        got, expected = np.asarray(got), np.asarray(expected)
        if got.dtype.type.__module__ == "ml_dtypes":  # NumPy's testing does not know their NaNs
            got, expected = got.astype(np.float32), expected.astype(np.float32)
        np.testing.assert_array_equal(got, expected)


def numpy_result(collective, inputs, rank, root):
    total = inputs.sum(axis=0)
    if collective == "reduce_scatter":
        return total[rank]
    if collective == "all_to_all":
        return inputs[:, rank]
    if collective == "reduce":
        return total if rank == root else None
    return {"all_reduce": total, "all_gather": inputs, "broadcast": inputs[root]}[collective]


def equals_numpy(comm, collective, algorithm, nodes=1, channels=1):
    root = last_root(collective, comm.size)
    steps = schedule(collective, algorithm, comm.size, root=root, nodes=nodes, channels=channels)
    for shape in [(0,), (1,), (11, 3)]:  # no elements, fewer than chunks, and an uneven cut
        shape = (comm.size, *shape) if collective in ("reduce_scatter", "all_to_all") else shape
        inputs = np.random.default_rng(8).integers(-(2**40), 2**40, (comm.size, *shape))
        x = inputs[comm.rank].copy()
        result = run(comm, steps, x)
        assert_same(result, numpy_result(collective, inputs, comm.rank, root))
        assert_same(x, inputs[comm.rank])
        assert not np.shares_memory(result, x)


@pytest.mark.parametrize("size", range(1, 10))
@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
@pytest.mark.thorough
def test_every_schedule_equals_numpy(collective, algorithm, size):
    on_threads(equals_numpy, size, collective, algorithm)


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(3,))
@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_schedules_run_on_every_backend(comm, collective, algorithm):
    equals_numpy(comm, collective, algorithm)


@pytest.mark.parametrize(("size", "nodes", "channels"), [(6, 2, 1), (6, 3, 4), (3, 1, 2)])
@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
@pytest.mark.slow
def test_nodes_and_channels_leave_the_result_alone(collective, algorithm, size, nodes, channels):
    on_threads(equals_numpy, size, collective, algorithm, nodes, channels)


@pytest.mark.slow
@pytest.mark.worlds("host", "nccl", "mpi", sizes=(4,))
def test_nodes_and_channels_run_on_every_backend(comm):
    for collective, algorithm in BUILT_IN:
        equals_numpy(comm, collective, algorithm, nodes=2, channels=2)


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(3,))
def test_an_array_gives_an_array(comm):
    x = pynccl.arange(100_003, dtype="float32")
    result = run(comm, schedule("all_reduce", "tree", comm.size), x)
    assert_same(result, comm.all_reduce(x))
    assert result.device == x.device
    assert_same(x.numpy(), np.arange(100_003, dtype="float32"))


OPS = [
    *["sum", "prod", "max", "min", "avg", "and", "or", "xor", "mean", None],
    *[np.add, np.multiply, np.fmax, np.fmin, np.maximum, np.minimum, np.subtract],
    *map(pynccl.native, ["sum", "max", "min", "avg"]),
    *[np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_and, np.logical_or, np.logical_xor],
]
DTYPES = [
    *["bool", "int8", "uint16", "int64", "float16", "float32", "float64", "complex64", "S2"],
    *[ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
]


def outcome(call):
    try:
        return call()
    except (TypeError, ValueError) as error:
        return type(error)


@pytest.mark.worlds("host", sizes=(2,))  # two operands have only one order of rounding
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_ops_mean_and_refuse_what_the_communicators_do(comm, dtype):
    ring = schedule("all_reduce", "ring", 2)
    x = np.array([[0, 0, 1, 6, 12, 96], [0, 3, 0, 3, 2, 112]][comm.rank]).astype(dtype)
    if "float" in x.dtype.name:
        x[comm.rank] = np.nan
    for op in [*OPS, pynccl.premul_sum(0.3 * (comm.rank + 1)), pynccl.premul_sum(1e-30)]:
        expected = outcome(functools.partial(comm.all_reduce, x, op))
        got = outcome(functools.partial(run, comm, ring, x, op))
        if isinstance(expected, type):
            assert got is expected, op
        else:
            assert_same(got, expected)


INPUTS = {
    "float": lambda rank: rank + 0.5,
    "bool": lambda rank: rank == 1,
    "list": lambda rank: [rank, 2, 3],
    "0-d": lambda rank: np.array(rank),
    "strided": lambda rank: np.arange(12.0)[::-2] * rank,
    "fortran": lambda rank: np.asfortranarray(np.arange(12).reshape(3, 4) + rank),
    "byte-swapped": lambda rank: (np.arange(6) + rank).astype(np.dtype("i4").newbyteorder()),
    "structured": lambda rank: np.array([(rank, 1.5)] * 3, "i2,f8"),
    "no rows": lambda rank: np.zeros((0, 2)),
    "masked": lambda rank: np.ma.array([1.0, 2.0, 3.0], mask=[0, 1, 0]),
    "objects": lambda rank: np.array([None] * 3),
    "Array": lambda rank: pynccl.full((3, 2), rank),
}


@pytest.mark.worlds("host", sizes=(3,))
@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(
    ("collective", "options"),
    [
        ("all_reduce", {}),
        ("reduce", {}),
        ("broadcast", {}),
        ("all_gather", {}),
        ("all_gather", {"tiled": True}),
        ("reduce_scatter", {}),
        ("reduce_scatter", {"tiled": True}),
        ("all_to_all", {}),
    ],
)
def test_inputs_and_shapes_are_treated_as_the_communicator_does(comm, collective, options, kind):
    x = INPUTS[kind](comm.rank)
    expected = outcome(lambda: getattr(comm, collective)(x, **options))
    algorithm = "bruck" if collective == "all_to_all" else "ring"
    got = outcome(lambda: run(comm, schedule(collective, algorithm, 3), x, **options))
    if isinstance(expected, type):
        assert got is expected
    elif type(expected) in (bool, float):
        assert (type(got), got) == (type(expected), expected)
    else:
        assert_same(got, expected)


@pytest.mark.worlds("host", sizes=(3,))
def test_any_nonzero_byte_is_true(comm):
    x = np.array([1 << comm.rank, 0], np.uint8).view(bool)
    result = run(comm, schedule("all_reduce", "ring", 3), x, "and")
    assert result.view(np.uint8).tolist() == [1, 0]


@pytest.mark.worlds("host", sizes=(3,))
def test_an_average_of_narrow_floats_does_not_overflow(comm):
    x = np.full(4, 60_000, np.float16)
    assert_same(run(comm, schedule("all_reduce", "ring", 3), x, "avg"), x)


@pytest.mark.worlds("host", sizes=(3,))
def test_floats_round_at_each_hop_in_the_schedules_order(comm):
    x = np.full(3, [2048, 1, 1][comm.rank], np.float16)
    # Only chunk 0, which sets out from rank 1, adds the two ones before it meets the 2048.
    assert run(comm, schedule("all_reduce", "ring", 3), x).tolist() == [2050, 2048, 2048]


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(3,))
def test_a_students_schedule_may_send_a_chunk_while_it_receives_it(comm):
    others = [(rank, peer) for rank in range(3) for peer in range(3) if rank != peer]
    step = [Recv(*pair, 0, reduce=True) for pair in others] + [Send(*pair, 0) for pair in others]
    assert run(comm, Schedule("all_reduce", 3, 1, [step]), 10**comm.rank) == 111


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(3,))
def test_a_send_may_meet_its_receive_in_a_later_step(comm):
    steps = [[Send(0, 1, 0), Send(0, 2, 0)], [Recv(1, 0, 0)], [Recv(2, 0, 0)]]
    assert run(comm, Schedule("broadcast", 3, 1, steps), comm.rank + 7) == 7


def random_broadcast(rng, size):
    """A random tree of copies with each action put in a random step: right, stuck or too early."""
    steps = [[], [], []]
    for rank in range(1, size):
        parent = int(rng.integers(rank))
        steps[rng.integers(3)].append(Send(parent, rank, 0))
        steps[rng.integers(3)].append(Recv(rank, parent, 0))
    return Schedule("broadcast", size, 1, steps)


@pytest.mark.worlds("host", "nccl", "mpi", sizes=(3,))
def test_whatever_the_checker_accepts_gives_the_right_result(comm):
    rng = np.random.default_rng(3)
    schedules = [random_broadcast(rng, comm.size) for _ in range(30)]
    accepted = [each for each in schedules if not check(each)]
    assert 10 < len(accepted) < 30
    assert [run(comm, each, comm.rank + 7) for each in accepted] == [7] * len(accepted)


class Foreign:
    """An array of some other library, known only by DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.worlds("host", "nccl", sizes=(3,))
def test_a_foreign_array_gives_what_the_communicator_gives(comm):
    x = Foreign(pynccl.full(5, comm.rank, "int32"))
    assert_same(run(comm, schedule("all_reduce", "ring", comm.size), x), comm.all_reduce(x))


@pytest.mark.worlds("host", sizes=(3,))
def test_a_bad_call_is_refused_before_anything_is_sent(comm):
    ring, broken = schedule("all_reduce", "ring", 3), schedule("all_reduce", "ring", 3)
    broken.steps[-1].pop()
    before = comm.history()
    with pytest.raises(ValueError, match=r"nothing was sent:\s+unmatched send: in step 3"):
        run(comm, broken, 1.0)
    with pytest.raises(ValueError, match="is for 4 ranks, but the communicator has 3"):
        run(comm, schedule("all_reduce", "ring", 4), 1.0)
    with pytest.raises(TypeError, match="must be a Schedule, not list"):
        run(comm, ring.steps, 1.0)
    with pytest.raises(ValueError, match="leave out op='max'"):
        run(comm, schedule("broadcast", "ring", 3), 1.0, "max")
    with pytest.raises(ValueError, match="leave out tiled"):
        run(comm, ring, [1.0], tiled=True)
    with pytest.raises(ValueError, match=r"cannot cut shape \(4,\) into 3 blocks"):
        run(comm, schedule("all_to_all", "pairwise", 3), np.zeros(4))
    with pynccl.group(), pytest.raises(ValueError, match="outside the group"):
        run(comm, ring, 1.0)
    assert comm.history() == before
    assert run(comm, ring, 1.0) == 3.0
