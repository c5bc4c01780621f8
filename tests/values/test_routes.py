"""What reaches NCCL and the GPU, by the stand-in's counters, and the table in docs/types.md."""

import re
from pathlib import Path

import numpy as np
import pytest
from conformance import oracle
from conformance.problems import Problem, smaller_scratch

import pynccl
from pynccl import nccl
from pynccl._engines import host, mpi
from pynccl._plans import planner
from pynccl._plans.ops import resolve

PAGE = Path(__file__).resolve().parents[2] / "docs" / "types.md"
OPS = [*oracle.UFUNCS]
DATA_CALLS = [*planner.FUNCTIONS.values()]
standin = pytest.mark.worlds("standin", sizes=(2,))


def documented():
    """The table's word for each dtype and op."""
    lines = PAGE.read_text().split("\n| dtype |")[1].split("\n\n")[0].splitlines()
    columns = [re.findall(r"`(?:np\.)?(\w+)`", cell) for cell in lines[0].split("|")[:-1]]
    table = {}
    for line in lines[2:]:
        dtypes, *cells = line.split("|")[1:-1]
        for ops, cell in zip(columns, cells, strict=True):
            names = re.findall(r"`(\w+)`", dtypes)
            table |= {(dtype, op): re.findall("[a-z]+", cell)[0] for dtype in names for op in ops}
    return table


def controls():
    from standin import Controls

    return Controls()


def work_of(function):
    """The NCCL calls that move data, the kernels, and the bytes copied to or from the host."""
    gpu = controls()
    before = gpu.usage()
    with gpu.counting() as calls:
        function().wait()
    after = gpu.usage()
    staged = sum(after[-4:-2]) - sum(before[-4:-2])
    return (
        {name: calls[name] for name in DATA_CALLS if calls[name]},
        calls["cuLaunchKernel"],
        staged,
    )


def observed(comm, dtype, op):
    x = pynccl.zeros(6, dtype)
    try:
        calls, kernels, staged = work_of(lambda: comm.all_reduce(x, oracle.spell(op), out=x))
    except TypeError as error:
        assert "which takes 'sum', 'prod'" in str(error)
        return "refused"
    assert staged == 0
    if calls == {"ncclAllReduce": 1}:
        return "substituted" if kernels else "native"
    assert "ncclAllReduce" not in calls
    assert kernels
    return "ordered"


@standin
def test_the_table_of_dtypes_and_ops_is_true(comm):
    pairs = [(dtype, op) for dtype in oracle.REDUCIBLE for op in OPS]
    assert documented() == {pair: observed(comm, *pair) for pair in pairs}


def test_what_the_page_says_of_the_cpu_backends_is_true():
    def routes(can, **options):
        found = {}
        for (dtype, op), word in documented().items():
            if word != "refused":
                reduction = resolve(oracle.spell(op), np.dtype(dtype))
                found[dtype, op] = planner.route("all_reduce", reduction, can, 2, **options)
        return found

    on_host = routes(host.CAPABILITIES, deterministic=True)
    assert {op for (_, op), word in on_host.items() if word == "ordered"} == {"premul_sum"}
    narrow = {name for name in oracle.FLOATS if name not in ("float32", "float64")}
    ordered = {pair for pair in on_host if pair[0] in narrow or pair[1] in ("avg", "premul_sum")}
    ordered.add(("bool", "xor"))
    on_mpi = routes(mpi.CAPABILITIES, deterministic=False)
    assert {pair for pair, word in on_mpi.items() if word == "ordered"} == ordered


ONE_CALL = {name: function for name, function in planner.FUNCTIONS.items() if "_" in name}
ONE_CALL |= {name: planner.FUNCTIONS[name] for name in ("reduce", "broadcast", "gather", "scatter")}


@pytest.mark.parametrize("name", ONE_CALL)
@standin
def test_what_nccl_has_is_one_call_and_nothing_else(comm, name):
    problem = Problem(comm, name, "float32", (100,))
    x, out = pynccl.asarray(problem.x), pynccl.empty(problem.out_shape, "float32")
    for _ in range(4):
        copied = controls().usage().bytes_within_device
        assert work_of(lambda: (problem.run(x, out=out), out)[1]) == ({ONE_CALL[name]: 1}, 0, 0)
        assert controls().usage().bytes_within_device == copied


@standin
def test_bools_and_complex_numbers_reach_nccl_as_types_that_it_has(comm):
    for dtype, op, expected in [
        *((bool, op, (6, nccl.ncclUint8, nccl.ncclMax)) for op in ("sum", "max", "or")),
        *((bool, op, (6, nccl.ncclUint8, nccl.ncclMin)) for op in ("prod", "min", "and")),
        ("complex64", "sum", (12, nccl.ncclFloat32, nccl.ncclSum)),
        ("complex128", "avg", (12, nccl.ncclFloat64, nccl.ncclAvg)),
    ]:
        comm.all_reduce(np.ones(6, dtype), op)
        call = controls().last_nccl_call()
        assert (call.count, call.datatype, call.op) == expected


@standin
def test_a_maximum_of_wide_floats_is_one_call_on_integers(comm):
    for dtype, op, expected in [
        ("float32", "max", (6, nccl.ncclUint32, nccl.ncclMax)),
        ("float64", "min", (6, nccl.ncclUint64, nccl.ncclMin)),
    ]:
        comm.all_reduce(np.ones(6, dtype), op)
        call = controls().last_nccl_call()
        assert (call.count, call.datatype, call.op) == expected


@standin
def test_a_native_op_is_one_call_and_nothing_else(comm):
    for dtype in oracle.FLOATS:
        for op in ("sum", "prod", "max", "min", "avg", pynccl.premul_sum(2)):
            assert observed(comm, dtype, pynccl.native(op)) == "native"


@standin
def test_a_long_fold_stays_on_the_gpu_in_bounded_scratch(comm):
    x = pynccl.full(4_000_003, comm.rank + 1, "int16")
    before = controls().usage().device_bytes
    with smaller_scratch(comm, 1 << 20):
        calls, kernels, staged = work_of(lambda: comm.all_reduce(x, out=x))
    assert controls().usage().device_bytes - before <= 1.2 * (1 << 20)
    assert kernels == calls["ncclAllGather"] > 8
    assert staged == 0
    assert (x.numpy() == 3).all()


@pytest.mark.worlds("nccl", sizes=(2,))
def test_native_fp8_saturates_and_the_fold_overflows(comm):
    if comm.device.compute_capability < 90 or pynccl.nccl.load().version < 22400:
        pytest.skip("needs sm_90 and NCCL 2.24")
    for dtype, largest, beyond in [("float8_e4m3fn", 448, np.nan), ("float8_e5m2", 57344, np.inf)]:
        x = np.array([largest], dtype)
        oracle.assert_same(comm.all_reduce(x, pynccl.native("sum")), x)
        oracle.assert_same(comm.all_reduce(x), np.array([beyond], dtype))
        with pynccl.deterministic():
            oracle.assert_same(comm.all_reduce(x, pynccl.native("sum")), np.array([beyond], dtype))


def check_older_nccl(comm):
    for name in ("all_to_all", "gather", "scatter"):
        problem = Problem(comm, name, "float32", (5,))
        with controls().counting() as calls:
            problem.check(problem.run(problem.x))
        assert {call for call in DATA_CALLS if calls[call]} <= {"ncclSend", "ncclRecv"}
        assert calls["ncclGroupEnd"] == (calls["ncclSend"] + calls["ncclRecv"] > 1)


def check_ordered_fp8(comm):
    for dtype in ("float8_e4m3fn", "float8_e5m2"):
        assert observed(comm, dtype, pynccl.native("sum")) == "ordered"
        for op in oracle.ops_of(dtype):
            problem = Problem(comm, "all_reduce", dtype, (300,), op, ordered=True)
            problem.check(problem.run(problem.x))
    assert observed(comm, "bfloat16", "sum") == "native"


@pytest.mark.worlds("standin", sizes=(3,), nccl_version=21803)
def test_nccl_2_18_gets_grouped_transfers_and_ordered_fp8(comm):
    check_older_nccl(comm)
    check_ordered_fp8(comm)


@pytest.mark.worlds("standin", sizes=(2,), nccl_version=22707)
def test_nccl_2_27_gets_grouped_transfers_and_native_fp8(comm):
    check_older_nccl(comm)
    assert observed(comm, "float8_e4m3fn", pynccl.native("sum")) == "native"


@pytest.mark.worlds("standin", sizes=(2,), compute_capability=80)
def test_a_gpu_before_sm90_gets_ordered_fp8(comm):
    check_ordered_fp8(comm)


@pytest.mark.parametrize("scale", ["1", 1j, None, np.ones(2), np.complex64(1)], ids=repr)
def test_premul_sum_takes_only_a_real_number(scale):
    with pytest.raises(TypeError, match="pass a real number"):
        pynccl.premul_sum(scale)
