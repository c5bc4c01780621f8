"""The mpi backend on two machines, against plain mpi4py in the same processes, on each MPI.

The machines are network namespaces joined by a virtual cable, so MPI speaks TCP between them. For
the times, each has one rank on a core of its own. For the `bytes` rows each has four ranks, and the
figure is what crosses the cable in one call, both ways together and with TCP's headers.
"""

import os
import sys
import tempfile
from pathlib import Path

import pynccl

from . import cpu, cpu_rank, hosts, jobs, small_calls, timing
from .cases import KIB, MIB, OTHERS, Case
from .report import Row, Run

SMALL = {"scalar": 0.7, "barrier": 0.5, "send_and_recv": 0.5}  # of small_calls.py, with targets
UNEVEN = "all_gather_v", "gather_v", "reduce_scatter_v", "scatter_v", "all_to_all_v"
RANKS_EACH = 4  # on one machine, in the `bytes` rows
COUNTED_CALLS = 10


def _cases(part: str) -> list[Case]:
    return [
        *(Case(part, call, KIB, 0.7) for call in ("all_reduce", "broadcast", "send_recv")),
        *(Case(part, call, KIB, target) for call, target in SMALL.items()),
        *(
            Case(part, call, nbytes, 0.9)
            for call in ("all_reduce", *OTHERS, *UNEVEN)
            for nbytes in (MIB, 16 * MIB)
        ),
        *(
            Case(f"{part}/bytes", call, MIB, 1.1, ranks=2 * RANKS_EACH)
            for call in ("all_reduce", "broadcast")
        ),
    ]


CASES = {"Open MPI": _cases("network/openmpi"), "MPICH": _cases("network/mpich")}
BY_KEY = {case.key: case for cases in CASES.values() for case in cases}
KEYS = list(BY_KEY)


def measure(run: Run) -> None:
    if why := hosts.obstacle():
        run.leave_out(f"the rows on two machines: {why}")
        return
    with tempfile.TemporaryDirectory() as folder, hosts.two_hosts(Path(folder)) as pair:
        shell = hosts.remote_shell(Path(folder), pair)
        for library, cases in CASES.items():
            for each in (1, RANKS_EACH):
                wanted = [case for case in cases if case.ranks == 2 * each and run.wants(case.key)]
                if wanted and not jobs.installed(library):
                    run.leave_out(f"{library}, which `make bench` installs")
                elif wanted:
                    _run_job(run, library, pair[0], shell, wanted)


def _run_job(run: Run, library: str, first: hosts.Host, shell: Path, cases: list[Case]) -> None:
    each = cases[0].ranks // 2
    flags, variables = hosts.mpi_across(library, shell, dict.fromkeys(hosts.ADDRESSES, each))
    flags += jobs.YIELDING[library] if each > 1 else []
    program = [jobs.python(library), "-m", __name__, run.effort, *(case.key for case in cases)]
    command = first.command(jobs.FOLDERS[library] / "mpiexec", *flags, *program, folder=jobs.ROOT)
    answers = jobs.answers(command, variables | {"NCCL_SOCKET_IFNAME": hosts.INTERFACE})
    for case, answer in zip(cases, answers, strict=True):
        run.versions |= answer.pop("versions")
        if each == 1:
            run.rows.append(cpu.row(case, {library: answer}))
            continue
        ours, theirs = answer["crossed"]
        figures = ours, {library: theirs}, ours / theirs, case.target
        run.rows.append(Row(case.key, *figures, lower_is_better=True, unit="B", details=answer))


def _crossed() -> int:
    """The bytes that have passed this machine's end of the cable, in either direction."""
    counters = Path("/sys/class/net", hosts.INTERFACE, "statistics")
    return sum(int((counters / name).read_text()) for name in ("rx_bytes", "tx_bytes"))


def _count_bytes(case: Case, comm: pynccl.Communicator, mpi: cpu_rank.Mpi) -> None:
    x, y, expected = cpu_rank.buffers(case, comm.rank, comm.size)
    names = {"comm": comm, "x": x, "y": y, "world": mpi.world, "op": mpi.MPI.SUM}
    crossed = []
    for statement in cpu_rank.CALLS[case.call]:
        for calls in (1, COUNTED_CALLS):  # the first makes the connections
            y[:] = x
            before = _crossed()
            mpi.team.barrier()
            for _ in range(calls):
                exec(statement, names)
            mpi.team.barrier()
        crossed.append((_crossed() - before) / COUNTED_CALLS)
        if (y != expected).any():
            raise SystemExit(f"{case.key}: `{statement}` gave rank {comm.rank} a wrong result")
    if comm.rank == 0:
        timing.answer(crossed=crossed, statements=cpu_rank.CALLS[case.call], versions=mpi.versions)


def one_rank(effort: str, *keys: str) -> None:
    cases = [BY_KEY[key] for key in keys]
    if cases[0].ranks == 2:  # a launcher would give both the first core of their "own" machine
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cpus[0 if os.uname().nodename == "alpha" else -1]])
    mpi = cpu_rank.Mpi(cases[0]._replace(part="mpi"))
    with pynccl.init(backend="mpi") as comm:
        for case in cases:
            if case.ranks > 2:
                _count_bytes(case, comm, mpi)
            elif case.call in SMALL:
                small_calls.time_calls(comm, mpi, getattr(timing, effort), case.call)
            else:
                before = _crossed()
                cpu_rank.measure(case, comm, mpi, getattr(timing, effort))
                if _crossed() - before < case.nbytes:
                    raise SystemExit(f"{case.key}: MPI has found a way around the cable")


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
