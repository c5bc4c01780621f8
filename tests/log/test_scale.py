"""Huge and endlessly varied logs take bounded memory."""

import itertools
import re
import subprocess
import sys

import pytest
from log.support import four_ranks, info, init, report_of, text_of, warn

from pynccl._cli.log.limits import CAPS


def word(number):
    return str(number).translate(str.maketrans("0123456789", "ghijklmnop"))


def test_a_full_table_of_warnings_is_noted_and_hides_no_known_one():
    lines = [warn(word(n)) for n in range(CAPS["distinct warnings"])]
    lines.append(warn("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 10"))
    report = report_of(lines)
    assert len(report["warnings"]) == CAPS["distinct warnings"]
    assert [finding["id"] for finding in report["findings"]] == ["duplicate-gpu"]
    assert "more distinct warnings than" in report["notes"][-1]
    assert "and 190 more kinds" in text_of(lines)
    assert word(199) in text_of(lines, "--all")


def test_a_communicator_past_the_cap_still_counts_for_the_jobs_size():
    lines = [init("COMPLETE", 0, 2, f"commId {n:#x} ") for n in range(CAPS["communicators"])]
    report = report_of([*lines, init("COMPLETE", 0, 64)])
    assert len(report["communicators"]) == CAPS["communicators"]
    assert report["ranks"] == {"count": 64, "exact": True}


def training():
    call = (
        "AllReduce: opCount 2a sendbuff 0x7f0000200000 recvbuff 0x7f0000200000 count 1048576 "
        "datatype 7 op 0 root 0 comm 0x5a00 [nranks=4] stream 0x6b00"
    )
    yield from four_ranks()
    yield from itertools.repeat("\n".join([info(call), "step done, loss 0.25"] * 500))


def everything_distinct():
    for n in itertools.count():
        thread = {"host": f"host{n}", "pid": n, "tid": n}
        trees = " ".join(f"[{c}] {n + 1}/{n + 2}/-1->{n}->{n // 2}" for c in range(4))
        yield init("START", n, 10**8, f"commId {n // 20:#x} ", f"{n:#x}", **thread)
        yield warn(word(n), **thread)
        yield info(f"Trees {trees}", **thread)
        yield info(f"Trees {trees}", pid=n)
        yield info(f"Channel 00/0 : {n}[0] -> 0[0] [send] via NET/{word(n % 30)}/{n}", **thread)
        yield info(f"{word(n)}: 8 Bytes -> Algo RING proto LL channel", **thread)
        yield info(f"NCCL_{n} set by environment to {n}", **thread)
        yield f"NCCL INFO Trees {trees}"
        yield (
            f"#0-0 ({n // 999:x}) MISMATCH\n" * (n % 999 == 0)
            + f"Rank {n} has status {n % 99} -- a"
        )
        yield f"Communicator ranks have different {n // 999}" * (n % 999 == 0)
        yield f"[rank{n}]: Last error:\n[rank{n}]: {word(n)}"
        yield f"[Rank {n}] Watchdog caught collective operation timeout: WorkNCCL(OpType=SEND,"


def awkward_lines():
    pieces = ["1", ":1", "a.", " ", "[", "\x1b[", "\x1b]", "{", "NCCL WARN ", "comm 0x1 rank 1 "]
    pieces += ["Cuda failure ", "Error: ", "[rank1]: ", "\\", "libfabric:1:", "[PG 1 Rank 1] "]
    pieces += ['"', '{"a": ', '"a", ', "Rank 1 ", "[1, ", "(", "local GID :"]
    for start, piece in itertools.cycle(itertools.product((info, warn), pieces)):
        yield piece * (30_000 // len(piece)) + start(piece * (30_000 // len(piece)))
        yield "[rank1]: NcclError: " + piece * (30_000 // len(piece))


def one_endless_line_of_json():
    yield "["
    yield from itertools.repeat(f'{{"id": 1, "message": "{info("a b")}"}}, ' * 1000)


def one_endless_line():
    yield info("a")
    yield from itertools.repeat("x" * 2**20)


# The child reports its own peak: getrusage would count in the memory of the process that forked it.
MEASURED = "from pynccl._cli import main; main(['log']); print(open('/proc/self/status').read())"


def peak_megabytes(lines, megabytes):
    separator = b"" if "endless" in lines.__name__ else b"\n"
    command = [sys.executable, "-c", MEASURED]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        left = megabytes * 2**20 - process.stdin.write(info("a\n").encode())
        for line in lines():
            left -= process.stdin.write(line.encode() + separator)
            if left <= 0:
                break
        process.stdin.close()
        printed = process.stdout.read().decode()
    assert "\nWarnings\n" in printed
    return int(re.search(r"VmHWM:\s*(\d+) kB", printed)[1]) / 1024


@pytest.mark.slow
@pytest.mark.deadline(600)
@pytest.mark.parametrize(
    ("lines", "small", "large"),
    [
        (training, 16, 256),
        (one_endless_line, 16, 1024),
        (one_endless_line_of_json, 4, 32),
        (everything_distinct, 64, 128),
        (awkward_lines, 4, 32),
    ],
)
def test_memory_does_not_grow_with_the_log(lines, small, large):
    before, after = peak_megabytes(lines, small), peak_megabytes(lines, large)
    print(f"peak {before:.0f} MB after {small} MB of log, {after:.0f} MB after {large} MB")
    assert after < 1.1 * before + 4
    assert after < 300
