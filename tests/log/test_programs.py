"""Failures that PyTorch, libfabric, pynccl and the launchers print, with no line of NCCL's."""

import json
import subprocess
import sys

import pytest
from log.support import (
    cause_of,
    findings_of,
    init,
    nccl_error,
    report_of,
    run,
    text_of,
    timeout,
    torch,
    warn,
    warn_at,
)


def in_group(group, rank, member):
    prefix = f"[PG ID 1 PG GUID {group}(tp) Rank {member}]"
    return torch(rank, f"{prefix}  failure detected by watchdog at work sequence id: 17 PG status:")


def dumped(rank, last):
    return torch(
        rank,
        f"[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective "
        f"timeout from  rank 0. Last enqueued NCCL work: {last}, last completed NCCL work: {last}.",
    )


PLAIN = "A call timed out in PyTorch"


@pytest.mark.parametrize(
    ("log", "title"),
    [
        ([timeout(0), timeout(1, "BROADCAST"), timeout(2)], "Rank 1 was in another call"),
        ([timeout(0, elements=8), timeout(1), timeout(2)], "Rank 0 was in another call"),
        ([timeout(0), timeout(1, "BROADCAST")], "The ranks were in different calls"),
        ([timeout(0), timeout(1)], PLAIN),
        ([timeout(0, "SEND"), timeout(1, "RECV")], PLAIN),
        ([timeout(0, "ALLTOALL_BASE", 8), timeout(1, "ALLTOALL_BASE", 9)], PLAIN),
        ([timeout(0), timeout(1, "BROADCAST", number=18)], PLAIN),
        ([timeout(0), timeout(0, "BROADCAST", number=18), timeout(1)], PLAIN),
        ([timeout(0), timeout(2, "BROADCAST", member=0)], PLAIN),
        ([timeout(0), in_group(4, 0, 0), timeout(1, "BROADCAST"), in_group(5, 1, 1)], PLAIN),
        ([timeout(0), in_group(0, 0, 0), dumped(1, 16)], "Rank 1 never made the call"),
        ([timeout(0), in_group(4, 0, 0), dumped(1, 16)], PLAIN),
        ([timeout(0), in_group(0, 0, 0), dumped(1, 17)], PLAIN),
    ],
)
def test_a_rank_is_blamed_only_where_the_watchdogs_lines_show_it(log, title):
    assert cause_of(log)["title"].startswith(title)


def test_the_calls_are_set_side_by_side():
    log = [init("COMPLETE", 0, 6), timeout(0), timeout(1), timeout(3, "BROADCAST", 8)]
    log += [in_group(0, 3, 3), f"  what():  {timeout(3, 'BROADCAST', 8).partition('] ')[2]}"]
    assert cause_of(log)["evidence"][1:] == [
        "ranks 0, 1: ALLREDUCE of 64 elements, call 17 of process group 0",
        "rank 3: BROADCAST of 8 elements, call 17 of process group 0",
        "no timeout is shown for ranks 2, 4-5",
    ]


def test_ranks_of_a_subgroup_are_named_by_their_number_in_the_job():
    log = []
    for member, name in enumerate(["ALLREDUCE", "ALLREDUCE", "REDUCE"]):
        log += [timeout(8 + member, name, member=member), in_group(4, 8 + member, member)]
    report = report_of(log)
    assert report["cause"]["title"].startswith("Rank 10 was")
    assert report["timeouts"][0]["calls"][0] == {
        "number": 17,
        "name": "ALLREDUCE",
        "elements": 64,
        "ranks": [8, 9],
    }
    assert report["summary"].startswith("At least 11 ranks")


def test_an_old_watchdog_has_no_prefix_or_sizes():
    line = "[E ProcessGroupNCCL.cpp:5] [Rank {}] Watchdog caught collective operation timeout: "
    line += "WorkNCCL(OpType={}, Timeout(ms)=1000) ran for 1002 milliseconds"
    cause = cause_of([line.format(0, "ALLREDUCE"), line.format(1, "ALLGATHER")])
    assert cause["evidence"][1:3] == ["rank 0: ALLREDUCE", "rank 1: ALLGATHER"]
    assert "names no process group" in cause["evidence"][3]


def test_timeouts_without_the_jobs_ranks_may_be_of_several_groups():
    log = [timeout(0), timeout(0, "BROADCAST"), timeout(1, "BROADCAST")]
    assert cause_of([line.partition(":")[2] for line in log])["title"] == PLAIN


FABRIC = "libfabric:7:1900000000::efa:mr:register():12<warn> "


@pytest.mark.parametrize(
    ("line", "origin", "topic"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried", "PyTorch", "out-of-memory"),
        ("RuntimeError: CUDA error: device-side assert triggered", "PyTorch", "kernel-fault"),
        ("[rank3]: KeyError: 'label'", "PyTorch", "rank-raised"),
        ("RuntimeError: DDP expects same model across all ranks, but", "PyTorch", "mismatch"),
        ("[ERROR] stopped: Detected mismatch between collectives on", "PyTorch", "mismatch"),
        (
            "Test CUDA failure a.cu:9 'CUDA driver is a stub library'",
            "nccl-tests",
            "driver-too-old",
        ),
        ("RuntimeError: Socket Timeout", "PyTorch", "store-timeout"),
        ("RuntimeError: Connection reset by peer", "PyTorch", "peer-closed"),
        ("RuntimeError: NCCL operation timed out", "PyTorch", "watchdog-timeout"),
        ("  what():  CUDA error: misaligned address", "PyTorch", "kernel-fault"),
        ("RuntimeError: Distributed package doesn't have NCCL built in", "PyTorch", "no-nccl"),
        ("XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while", "XLA", "out-of-memory"),
        ("RuntimeError: NCCL Error 1: unhandled cuda error", "PyTorch", "nccl-error"),
        ("torch.distributed.DistStoreError: Timed out after 9 seconds", "PyTorch", "store-timeout"),
        ("torch.distributed.DistNetworkError: Broken pipe", "PyTorch", "store-lost"),
        (torch(0, "ProcessGroupNCCL's watchdog got stuck for 9 s"), "PyTorch", "watchdog-stuck"),
        ("api.py:9] failed (exitcode: -9) local_rank: 0 (pid: 7)", "PyTorch", "killed"),
        ("api.py:9] failed (exitcode: -11) local_rank: 0 (pid: 7)", "PyTorch", "crashed"),
        ("api.py:9] failed (exitcode: 1) local_rank: 0 (pid: 7)", "PyTorch", "rank-exited"),
        ("Libfabric error: (-12) Cannot allocate memory", "libfabric", "ofi-memory"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.", "Slurm", "killed"),
        ("error: *** JOB 1 ON ash CANCELLED AT 2031 DUE TO TIME LIMIT ***", "Slurm", "cancelled"),
        ("ash: Test NCCL failure common.cu:9 'invalid usage'", "nccl-tests", "nccl-error"),
        ("pynccl: init timed out after 5 s on rank 0 of 2", "pynccl", "pynccl-timeout"),
        ("pynccl.CudaError: cuMemAlloc failed: out of memory", "pynccl", "out-of-memory"),
        ("pynccl.Error: mpi4py cannot be loaded", "pynccl", "pynccl-error"),
    ],
)
def test_a_failure_is_read_with_no_line_of_nccls(line, origin, topic):
    cause = report_of(["step 1", f"2: {line}"])["cause"]
    assert (cause["origin"], cause["finding"], cause["line"]) == (origin, topic, 2)


def test_the_table_under_an_error_of_a_split_communicator_is_kept():
    rows = [
        "rank 2 of the job (0 here): f() at a.py:3",
        "ranks 4, 6 of the job (1, 2 here): x",
    ]
    title = "pynccl.MismatchError: call 1 on rank 0 of 'rows': the ranks made different calls"
    text = text_of([title, *(f"  {row}" for row in rows)])
    assert all(row in text for row in rows)


def test_libfabrics_warnings_are_shown_but_not_called_fatal():
    report = report_of([FABRIC + "fi_getinfo: provider efa output empty list", FABRIC + "odd"])
    assert report["cause"] is None
    assert [warning["origin"] for warning in report["warnings"]] == ["libfabric"] * 2
    assert [finding["id"] for finding in report["findings"]] == ["no-provider"]


@pytest.mark.parametrize(
    "line",
    [
        torch(0, "Warning: destroy_process_group() was not called", "W203 04:05:06.123"),
        torch(0, "ProcessGroupNCCL initialization options", "I203 04:05:06.123"),
        FABRIC.replace("warn", "info") + "Cannot allocate memory",
        "[rank0]: UserWarning: an Error: may follow",
        "[rank0]:     except pynccl.PeerLostError as error:",
        "    except pynccl.PeerLostError: pass",
        "ValueError: caught and logged",
        "Last error: 0.25",
        "[pynccl 0] call 1: all_reduce(count=1)",
    ],
)
def test_ordinary_output_is_no_failure(line):
    report = report_of([init("COMPLETE", 0, 1), line])
    assert (report["cause"], report["warnings"]) == (None, [])


@pytest.mark.parametrize(
    "prefix", ["", "[rank1]: ", "3: ", "{} [rank1]: [rank1]: ", "(worker) 04:05:0{} ERROR "]
)
def test_the_warning_that_pytorch_quotes_is_the_cause(prefix):
    log = nccl_error("Bootstrap : no socket interface found", prefix)
    report = report_of(log)
    assert (report["cause"]["finding"], report["cause"]["line"]) == ("no-interface", 4)
    assert report["versions"]["nccl"] == ["2.21.5"]
    assert cause_of(["\\\\n".join(log)])["id"] == "no-interface"


def test_a_quote_is_taken_from_its_own_rank():
    *start, last = nccl_error("Something new")
    assert report_of([*start, "[rank2]: step 9", last])["cause"]["message"] == "Something new"
    assert cause_of(nccl_error("step 9", prefix=""))["id"] == "nccl-error"


@pytest.mark.parametrize(
    "line",
    [
        "pynccl.NcclError: ncclCommInitRank failed: invalid usage (code 5). Last warning, which "
        "may be from an earlier call: {}. Run with NCCL_DEBUG=WARN for details.",
        "NCCL operation ncclGroupEnd() failed: invalid usage. Last NCCL warning(error) log entry "
        "(may be unrelated) '{}'.",
    ],
)
def test_a_quote_within_the_line_is_read(line):
    cause = report_of([line.format("Duplicate GPU detected")])["cause"]
    assert (cause["finding"], cause["message"]) == ("duplicate-gpu", "Duplicate GPU detected")


def test_a_quote_yields_to_the_original_in_a_later_file(tmp_path):
    text = "Cuda failure 1 'invalid argument'"
    (tmp_path / "err").write_text("\n".join(nccl_error(text)))
    (tmp_path / "out").write_text(warn_at("transport/nvls.cc:9", text))
    report = json.loads(run(tmp_path / "err", tmp_path / "out", "--json")[1])
    assert [finding["id"] for finding in report["findings"]] == ["nvls-failed"]


def test_a_quote_shows_that_an_unknown_warning_was_fatal():
    cause = report_of([warn("Something new"), *nccl_error("Something new")])["cause"]
    assert (cause["origin"], cause["line"]) == ("NCCL", 1)


def test_a_rank_that_raised_leads_the_timeouts_that_it_caused():
    log = ["[rank2]: ZeroDivisionError: division by zero", timeout(0), timeout(1)]
    assert list(findings_of(log)) == ["rank-raised", "watchdog-timeout"]
    assert "at job.log:1, from PyTorch, on rank 2" in text_of(log)


def test_the_newer_backends_timeouts_name_the_ranks_and_the_group():
    log = [
        f"[rank{rank}]:[E203 04:05:06.1 WorkNCCL.cpp:9] [TC][rank={rank - 4}][name=tp] "
        "Operation timed out after 1002 ms"
        for rank in (4, 6)
    ]
    assert cause_of(log)["evidence"][1:] == ["ranks 4, 6: timed out in process group tp"]


def test_the_newer_backend_quotes_nccls_warning():
    log = [
        "RuntimeError: NCCL Async Error: invalid usage ",
        "NCCL Last Error: Duplicate GPU detected",
    ]
    assert cause_of(log)["id"] == "duplicate-gpu"


def test_the_rank_that_a_message_names_counts_and_not_its_printer():
    log = [dumped(2, 16).replace("rank 0", "rank 11")]
    report = report_of(log)
    assert (report["cause"]["rank"], report["cause"]["printed_by"]) == (11, 2)
    assert report["summary"].startswith("At least 12 ranks")
    assert "about rank 11" in text_of(log)


def test_both_sides_of_a_mismatch_are_shown():
    one, other = (
        f"Rank {rank} is running collective: CollectiveFingerPrint(SequenceNumber=3, OpType={name})"
        for rank, name in ((2, "BARRIER"), (0, "GATHER"))
    )
    line = f"RuntimeError: Detected mismatch between collectives on ranks. {one}, but {other}."
    assert cause_of([line])["evidence"][1:] == [
        "rank 2: SequenceNumber=3, OpType=BARRIER",
        "rank 0: SequenceNumber=3, OpType=GATHER",
    ]


@pytest.mark.parametrize(("code", "topic", "line"), [(1, "rank-raised", 2), (-9, "killed", 3)])
def test_an_exception_with_no_prefix_counts_if_its_process_then_exits(code, topic, line):
    log = ["OSError: caught", "KeyError: 'label'", f"failed (exitcode: {code}) local_rank: 0"]
    cause = report_of(log)["cause"]
    assert (cause["finding"], cause["line"]) == (topic, line)


SCRIPT = """
import os, time, numpy, pynccl
with pynccl.init(backend="host", timeout={timeout}) as comm:
    comm.barrier()
    if comm.rank == 1:
        {fault}
    comm.all_reduce(numpy.ones(4))
"""


@pytest.mark.parametrize(
    ("fault", "seconds", "topic", "words"),
    [
        ("comm.all_reduce(numpy.ones(5))", 30, "pynccl-mismatch", "- rank 1: all_reduce(count=5"),
        ("os.kill(os.getpid(), 9)", 30, "killed", "rank 1 was killed by signal SIGKILL"),
        ("time.sleep(30)", 2, "pynccl-timeout", ": rank 1"),
    ],
)
@pytest.mark.slow
def test_the_output_of_a_real_failed_job_is_read(tmp_path, fault, seconds, topic, words):
    script = tmp_path / "job.py"
    script.write_text(SCRIPT.format(fault=fault, timeout=seconds))
    command = [sys.executable, "-m", "pynccl", "run", "-n", "2", "--prefix", script]
    output = subprocess.run(command, capture_output=True, check=False).stderr
    assert cause_of(output)["id"] == topic
    assert words in text_of(output).split("\n\n")[0]
    assert "NCCL_DEBUG" not in text_of(output)
