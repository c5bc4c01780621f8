"""The rows of `pynccl bench`, from its flags to its printed report, on ranks that already run."""

import argparse
import contextlib
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from streams.support import controls

import pynccl
from pynccl._cli.bench import flags, measure, sweep
from pynccl._cli.bench.collectives import COLLECTIVES

FACTORS = {  # on three ranks
    "all_reduce": 4 / 3,
    **dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"], 2 / 3),
    **dict.fromkeys(["reduce", "broadcast", "scan", "send_recv"], 1),
}
THREE = pytest.mark.worlds(sizes=(3,))
HOST = pytest.mark.worlds("host", sizes=(3,))


def bench(comm, line):
    """The exit code, and rank 0's text and JSON rows, on every rank."""
    parser = argparse.ArgumentParser()
    flags.add_arguments(parser)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        path = Path(folder, "results.json")
        args = parser.parse_args(["-n", "2", "-w", "0", "-J", str(path), *line.split()])
        code = sweep.run(comm, flags.read(args))
        rows = json.loads(path.read_text())["results"] if path.exists() else None
    assert comm.rank == 0 or (out.getvalue(), rows) == ("", None)
    return code, *comm.broadcast_object((out.getvalue(), rows))


def table(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


def paired(text):
    lines = [line.split() for line in text.splitlines()]
    return [words[1:] for words in lines if {"alone", "together"} & set(words)]


@THREE
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_has_its_count_size_and_bus_factor(comm, name):
    code, text, rows = bench(comm, f"{name} -b 10 -e 10000 -f 1000 -r 1")
    in_blocks = FACTORS[name] == 2 / 3
    sizes = [["0", "0"], ["9984", "832"]] if in_blocks else [["8", "2"], ["10000", "2500"]]
    op = "sum" if "reduce" in name or name in ("scan", "send_recv") else "none"
    root = "1" if name in ("reduce", "broadcast", "gather", "scatter") else "-1"
    assert [words[:5] for words in table(text)] == [[*each, "float", op, root] for each in sizes]
    assert [words[8::4] for words in table(text)] == [["0", "0"]] * 2
    assert code == 0
    for half, column in (("out_of_place", 5), ("in_place", 9)):
        part = rows[1][half]
        assert part["alg_bw"] == pytest.approx(rows[1]["size"] / part["time"] / 1000)
        assert part["bus_bw"] == pytest.approx(part["alg_bw"] * FACTORS[name])
        printed = [float(word) for word in table(text)[1][column : column + 3]]
        wanted = [part["time"], part["alg_bw"], part["bus_bw"]]
        assert printed == pytest.approx(wanted, abs=0.006, rel=0.05)


def check_every_type_and_op(comm, name):
    code, text, rows = bench(comm, f"{name} -b 3K -e 3K -d all -o all -n 1")
    assert [words for words in table(text) if words[8::4] != ["0", "0"]] == []
    assert (code, len({row["type"] for row in rows})) == (0, 17)
    return rows


@HOST
def test_every_type_and_op_is_right(comm):
    assert len(check_every_type_and_op(comm, "all_reduce")) == 9 * 7 + 6 * 6 + 2 * 3


@pytest.mark.slow
@pytest.mark.worlds(sizes=(3,))
@pytest.mark.parametrize("name", ["reduce_scatter", "scan", "all_to_all"])
def test_every_type_and_op_is_right_on_every_backend(comm, name):
    check_every_type_and_op(comm, name)


@pytest.mark.worlds("host", "nccl", sizes=(3,))
@pytest.mark.parametrize(
    "options",
    [
        "-z 1",
        "-z 2 -a 0",
        "-z 3 -a 3",
        "--buffers array -z 1 -a 2",
        "--buffers numpy",
        "--prepared",
        "-m 3 -z 2",
        "-m 2 -R 1 --prepared",
    ],
)
def test_every_way_of_calling_gives_a_checked_row(comm, options):
    code, _, (row,) = bench(comm, f"all_gather -b 1K -e 1K -c 2 {options}")
    assert (code, row["in_place"]["nwrong"], row["out_of_place"]["nwrong"]) == (0, 0, 0)
    assert row["in_place"]["time"] > 0


@HOST
def test_buffers_longer_than_a_chunk_are_checked_to_the_end(comm):
    with spoiled(comm, "all_to_all", "last"):
        code, text, _ = bench(comm, "all_to_all -b 3300K -e 3300K -d uint8 -n 1")
    assert (code, table(text)[0][8::4]) == (1, ["1", "1"])


@HOST
def test_iteration_flags_count_the_calls(comm):
    real = pynccl.Communicator.reduce
    with mock.patch.object(pynccl.Communicator, "reduce", autospec=True, side_effect=real) as spy:
        bench(comm, "reduce -b 8 -e 8 -w 3 -n 7 -c 2")
    assert spy.call_count == 2 * (1 + 3 + 7 + 2)


@HOST
def test_cycles_repeat_the_sizes_of_each_root(comm):
    _, _, rows = bench(comm, "broadcast -b 8 -e 16 -f 2 -N 2 -r all")
    expected = [(root, size) for root in range(3) for size in (8, 16, 8, 16)]
    assert [(row["root"], row["size"]) for row in rows] == expected


@THREE
def test_split_groups_run_apart_and_are_all_checked(comm):
    with mock.patch.dict(os.environ, NCCL_TESTS_SPLIT_MASK="0x2"):
        with spoiled(comm, "all_gather", "last"):
            code, text, (row,) = bench(comm, "all_gather -b 1K -e 1K")
        assert bench(comm, "broadcast -r 1")[0] == 2  # rank 2 is alone, so its group has no rank 1
    assert [line.split()[4] for line in text.splitlines() if "Group" in line] == ["0", "0", "2"]
    assert (code, row["count"], row["in_place"]["nwrong"]) == (1, 128, 1)


STANDIN = pytest.mark.worlds("standin", sizes=(3,))


@STANDIN
def test_aggregated_calls_are_launched_in_groups(comm):
    spy = mock.patch.object(measure, "group", wraps=pynccl.group)
    with spy as group, controls().counting() as calls:
        code, _, _ = bench(comm, "reduce -b 1K -e 1K -m 3 -n 5")
    iterations = 2 * (1 + 5 + 1)  # in each half: to connect, timed, and checked
    assert (code, group.call_count, calls["ncclReduce"]) == (0, iterations, 3 * iterations)


@HOST
def test_the_time_is_that_of_one_call_and_each_call_of_a_group_is_checked(comm):
    with mock.patch.object(measure, "_timed", return_value=600.0):  # so no output is written
        code, _, (row,) = bench(comm, "all_reduce -b 8 -e 8 -m 3 -n 5")
    assert (code, row["out_of_place"]["time"]) == (1, 40)
    assert row["out_of_place"]["nwrong"] == 2 * 3 * comm.size


@STANDIN
def test_a_graph_is_captured_once_and_launched_again_and_again(comm):
    with controls().counting() as calls:
        code, _, (row,) = bench(comm, "reduce -b 1K -e 1K -n 5 -G 4 -c 2")
    assert (code, row["out_of_place"]["nwrong"], row["in_place"]["nwrong"]) == (0, 0, 0)
    # In each half: one call to connect, five in the timed graph and one in the checked graph.
    assert (calls["ncclReduce"], calls["cuGraphLaunch"]) == (2 * 7, 2 * (4 + 2))
    assert calls["cuGraphExecDestroy"] == calls["cuGraphDestroy"] == 2 * 2


@pytest.mark.worlds("nccl", sizes=(3,))
@pytest.mark.parametrize("name", COLLECTIVES)
def test_every_collective_can_be_captured(comm, name):
    code, text, _ = bench(comm, f"{name} -b 1K -e 1K -G 2 -m 2")
    assert code == 0 and "without a graph" not in text


@pytest.mark.worlds("nccl", sizes=(2,), options={"check": True})
def test_what_cannot_be_captured_is_timed_without_a_graph_and_says_so(comm):
    code, text, (row,) = bench(comm, "all_reduce -b 1K -e 1K -G 2")
    assert code == 0 and "check=True" in row["in_place"]["not_captured"]
    assert text.count("# Timed without a graph") == 2


@STANDIN
@pytest.mark.parametrize("flags", ["-d float -o max", "-d f8e5m2 -o sum", "-d f8e4m3 -o mulsum"])
def test_reductions_are_nccls_own(comm, flags):
    with controls().counting() as calls:
        code, _, _ = bench(comm, f"all_reduce -b 1K -e 1K {flags}")
    assert code == 0 and calls["ncclAllReduce"] and not calls["cuLaunchKernel"]


@STANDIN
@pytest.mark.parametrize(("mode", "buffers", "windows"), [(0, 0, 0), (1, 2, 0), (2, 0, 2)])
def test_both_buffers_are_registered_once_for_all_rows(comm, mode, buffers, windows):
    with controls().counting() as calls:
        code, _, _ = bench(comm, f"all_reduce -b 1K -e 8K -f 8 -R {mode}")
    registered = calls["ncclCommRegister"], calls["ncclCommWindowRegister"]
    assert (code, registered) == (0, (buffers, windows))


@HOST
def test_all_roots_take_turns_and_unchecked_rows_say_so(comm):
    code, text, rows = bench(comm, "broadcast -b 8 -e 8 -r all -c 0")
    assert [words[4::4] for words in table(text)] == [[root, "N/A", "N/A"] for root in "012"]
    assert (code, rows[0]["in_place"]["nwrong"]) == (0, None)


@HOST
def test_each_row_is_printed_before_the_next_is_measured(comm):
    real, seen = sweep.measure, []

    def spy(*arguments):
        seen.append(len(table(sys.stdout.getvalue())))
        return real(*arguments)

    with mock.patch.object(sweep, "measure", spy):
        bench(comm, "all_reduce -b 8 -e 32 -f 2")
    assert seen == ([0, 0, 1, 1, 2, 2] if comm.rank == 0 else [0] * 6)


def spoiled(comm, name, how):
    """Make the measured calls go wrong on rank 2. The bench's own calls pass no `out`."""
    real = getattr(pynccl.Communicator, name)

    def call(self, x, **options):
        out = options.get("out")
        if out is None or comm.rank != 2:
            return real(self, x, **options)
        before = np.array(out)
        real(self, x, **options)
        if how == "unwritten":
            out[:] = before
        else:
            values = np.array(out)
            values.view("u1")[-values.itemsize] ^= 1
            out[:] = values
        return out

    return mock.patch.object(pynccl.Communicator, name, call)


@HOST
@pytest.mark.parametrize("name", COLLECTIVES)
def test_one_wrong_bit_on_another_rank_fails_the_run(comm, name):
    with spoiled(comm, name, "last"):
        code, text, _ = bench(comm, f"{name} -b 4K -e 4K -r 2")
    assert (code, table(text)[0][8::4]) == (1, ["1", "1"])
    assert "# Out of bounds values : 2 FAILED" in text


@HOST
def test_an_output_that_was_never_written_is_wrong_in_every_element(comm):
    with spoiled(comm, "all_reduce", "unwritten"):
        code, _, rows = bench(comm, "all_reduce -b 256 -e 256 -d all -n 1")
    assert code == 1
    assert [row["out_of_place"]["nwrong"] for row in rows] == [row["count"] for row in rows]


def check_pairing(comm, first, second):
    code, text, (row,) = bench(comm, f"{first} -b 960 -e 960 --pair {second} --pair-size 4800 -r 1")
    count = {2 / 3: 80}.get(FACTORS[first], 240)
    pair_count = 34 * 34 if second == "matmul" else {2 / 3: 400}.get(FACTORS.get(second), 1200)
    assert (code, row["count"], row["pair_count"]) == (0, count, pair_count)
    *lines, both = paired(text)
    assert [[*words[1:4], words[8]] for words in lines] == [
        [str(elements), how, name, "0"]
        for how in ("alone", "together")
        for elements, name in ((count, first), (pair_count, second))
    ]
    for how in ("alone", "together"):
        for prefix, name in (("", first), ("pair_", second)):
            part = row[prefix + how]
            assert 0 < part["p50"] <= part["p95"]
            if name in FACTORS:
                rate = row[prefix + "size"] / part["p50"] / 1000
                assert part["bus_bw"] == pytest.approx(rate * FACTORS[name])
            else:
                assert part["bus_bw"] is None
    alone = row["alone"]["p50"], row["pair_alone"]["p50"]
    assert row["overlap"] == pytest.approx((sum(alone) - row["both"]["p50"]) / min(alone))
    assert both[-2:] == ["overlap", f"{row['overlap']:.0%}"]
    assert len(table(text)) == 1


SLOW = pytest.mark.slow
PAIRINGS = [  # the quick ones have each collective on each side
    pytest.param(first, second, marks=[] if (row - column) % 10 == 1 else [SLOW])
    for row, first in enumerate(COLLECTIVES)
    for column, second in enumerate([*COLLECTIVES, *flags.COMPUTATIONS])
]


@HOST
@pytest.mark.parametrize(("first", "second"), PAIRINGS)
def test_every_pairing_reaches_the_report(comm, first, second):
    check_pairing(comm, first, second)


@pytest.mark.worlds("nccl", "mpi", sizes=(3,))
@pytest.mark.parametrize("second", ["all_gather", "send_recv", *flags.COMPUTATIONS])
def test_pairs_run_on_the_other_backends(comm, second):
    check_pairing(comm, "all_reduce", second)


@pytest.mark.worlds("nccl", sizes=(3,))
def test_each_of_a_pair_gets_its_own_priority(comm):
    line = "all_reduce -b 1K -e 1K --pair broadcast --priority low --pair-priority high --prepared"
    code, _, (row,) = bench(comm, line)
    assert (code, row["priority"], row["pair_priority"]) == (0, *comm.device.priority_range)
    assert row["pair_size"] == 1024


@HOST
def test_a_wrong_result_of_the_second_collective_fails_the_run(comm):
    with spoiled(comm, "broadcast", "last"):
        code, text, _ = bench(comm, "all_reduce -b 1K -e 1K --pair broadcast")
    assert (code, [words[8] for words in paired(text)[:4]]) == (1, ["0", "1", "0", "1"])


@HOST
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-r 3", "pass a rank from 0 to 2"),
        ("-G 1", "-G needs CUDA graphs, which the host backend lacks"),
        ("-J /nowhere/results.json", "cannot write '/nowhere/results.json'"),
        ("--plot curves.txt", "end the name in one of .png"),
    ],
)
def test_what_would_fail_later_stops_all_ranks_at_the_start(comm, options, message):
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        assert bench(comm, f"reduce {options}") == (2, "", None)
    assert (message in errors.getvalue()) == (comm.rank == 0)


@SLOW
@pytest.mark.parametrize(("name", "ops"), [("f8e5m2", 6), ("bool", 7)])
def test_narrow_types_are_exact_on_many_ranks(name, ops, capsys):
    parser = argparse.ArgumentParser()
    flags.add_arguments(parser)
    args = parser.parse_args(f"all_reduce -b 1K -e 1K -n 1 -w 0 -o all -d {name}".split())
    codes = pynccl.spawn(sweep.run, 37, args=(flags.read(args),), threads=True, backend="host")
    assert codes == [0] * 37
    assert [words[8::4] for words in table(capsys.readouterr().out)] == [["0", "0"]] * ops
