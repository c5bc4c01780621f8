"""A way to run `pynccl log`, and logs written after NCCL's format strings."""

import contextlib
import io
import json
import tempfile
from pathlib import Path

from pynccl._cli import main


def run(*arguments):
    """The exit code, standard output and standard error of `pynccl log ARGUMENTS`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(["log", *map(str, arguments)])
    return code, out.getvalue(), err.getvalue()


def text_of(log, *flags):
    """What is printed for a log given as bytes, as text or as a list of lines."""
    if isinstance(log, list):
        log = "".join(f"{line}\n" for line in log)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("job.log").write_bytes(log.encode() if isinstance(log, str) else log)
        code, out, err = run("job.log", *flags)
    assert code == 0, err
    return out


def report_of(log):
    return json.loads(text_of(log, "--json"))


def findings_of(log):
    return {finding["id"]: finding for finding in report_of(log)["findings"]}


def info(text, host="ash", pid=700, tid=701):
    return f"{host}:{pid}:{tid} [0] NCCL INFO {text}"


def warn(text, host="ash", pid=700, tid=701):
    return f"{host}:{pid}:{tid} [0] init.cc:321 NCCL WARN {text}"


def init(event, rank, size, identity="commId 0xfeed ", pointer="0x5a0", **thread):
    return info(
        f"comm {pointer} rank {rank} nranks {size} cudaDev 0 nvmlDev 0 busId 3b000 "
        f"{identity}- Init {event}",
        **thread,
    )


def four_ranks():
    """Two nodes with two GPUs each, as NCCL 2.27 logs them, with the ranks' lines interleaved."""
    trees = [
        "[0] 1/2/-1->0->-1 [1] 1/-1/-1->0->2",
        "[0] -1/-1/-1->1->0 [1] -1/-1/-1->1->0",
        "[0] 3/-1/-1->2->0 [1] 3/0/-1->2->-1",
        "[0] -1/-1/-1->3->2 [1] -1/-1/-1->3->2",
    ]
    logs = []
    for rank in range(4):
        comm = f"comm 0x5a{rank}0 rank {rank}"
        identity = f"ncclCommInitRank {comm} nranks 4 cudaDev 0 nvmlDev 0 busId 3b000 commId 0xfeed"
        link = f"Channel 00/0 : {rank}[0] -> {(rank + 1) % 4}[1]"
        texts = [
            "NCCL version 2.27.5+cuda12.4",
            "NCCL_IB_HCA set by environment to mlx5",
            "Using network IB",
            f"{identity} - Init START",
            f"{comm} nRanks 4 nNodes 2 localRanks 2 localRank {rank % 2} MNNVL 0",
            *(["Channel 00/02 : 0 1 2 3", "Channel 01/02 : 0 3 2 1"] if rank == 0 else ["a", "b"]),
            f"Trees {trees[rank]}",
            f"{identity} - Init COMPLETE",
            f"{link} [send] via NET/IB/1/GDRDMA" if rank % 2 else f"{link} via P2P/CUMEM/read",
        ]
        logs.append([info(text, ("ash", "elm")[rank // 2], 700 + rank, 800) for text in texts])
    return [
        *(line for turn in zip(*logs, strict=True) for line in turn),
        info("AllReduce: 4096 Bytes -> Algo TREE proto LL channel{Lo..Hi}={0..1}"),
        warn("NET/IB : mlx5_1:1 Got async event : port error", "elm", 703),
    ]


def warn_at(place, text, **thread):
    return warn(text, **thread).replace("init.cc:321", place)


def cause_of(log):
    """The finding that the report leads with, or None if nothing was fatal."""
    report = report_of(log)
    return report["cause"] and report["findings"][0]


def torch(rank, text, level="E203 04:05:06.123456789"):
    return f"[rank{rank}]:[{level} ProcessGroupNCCL.cpp:600] {text}"


def timeout(rank, name="ALLREDUCE", elements=64, number=17, member=None):
    work = f"WorkNCCL(SeqNum={number}, OpType={name}, NumelIn={elements}, NumelOut={elements}, "
    return torch(
        rank,
        f"[Rank {rank if member is None else member}] Watchdog caught collective operation "
        f"timeout: {work}Timeout(ms)=1000) ran for 1002 milliseconds before timing out.",
    )


def nccl_error(last, prefix="[rank1]: "):
    lines = [
        "torch.distributed.DistBackendError: NCCL error in: a.cpp:9, unhandled system error (run "
        "with NCCL_DEBUG=INFO for details), NCCL version 2.21.5",
        "ncclSystemError: System call failed.",
        "Last error:",
        last,
    ]
    return [prefix.format(number) + line for number, line in enumerate(lines)]
