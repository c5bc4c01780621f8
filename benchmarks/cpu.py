"""pynccl on CPUs against mpi4py on Open MPI and on MPICH, with Gloo for comparison.

Under each MPI's launcher, the same processes take turns with pynccl and with that MPI. The row
shows the job in which pynccl came off worse, so its ratio is against the better MPI.
"""

import contextlib
import sys
import tempfile
from statistics import median
from typing import Any

from . import jobs, timing
from .cases import ASIDE, CASES, Case
from .report import Row, Run

KEYS = [case.key for case in CASES]
# In the `busy` rows two of these compete with the two ranks for two cores.
HOG = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


def libraries(case: Case) -> tuple[str, ...]:
    if case.part == "deterministic":
        return ("pynccl",)
    if case.part == "open_mpi":
        return ("Open MPI",)
    return (*jobs.MPIS, "Gloo") if case.part == "curve" else jobs.MPIS


def measure(run: Run) -> None:
    cases = [case for case in CASES if run.wants(case.key)]
    batches: dict[tuple[str, int, str], list[str]] = {}
    for case in cases:
        for library in libraries(case):
            if jobs.installed(library):
                setting = case.part if case.part in ("mpi", "busy") else ""
                batches.setdefault((library, case.ranks, setting), []).append(case.key)
            else:
                run.leave_out(f"{library}, which `make bench` installs")
    found: dict[str, dict[str, Any]] = {case.key: {} for case in cases}
    for (library, ranks, setting), keys in batches.items():
        command = jobs.launcher(library, ranks, crowded=ranks > 2)
        peer = "mpi4py" if library in jobs.MPIS else library
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as others:
            for _ in range(ranks if setting == "busy" else 0):
                others.enter_context(jobs.started([sys.executable, "-c", HOG], cores=2))
            for answer in jobs.answers(
                [*command, "-m", "benchmarks.cpu_rank", peer, run.effort, *keys],
                {"BENCHMARK_STORE": f"{folder}/store"},
                cores=2 if ranks > 2 or setting == "busy" else None,
            ):
                run.versions |= answer.pop("versions")
                found[answer.pop("key")]["default mode" if peer == "pynccl" else library] = answer
    run.rows += [row(case, found[case.key]) for case in cases if found[case.key]]


def row(case: Case, answers: dict[str, Any]) -> Row:
    peers, ratios, notes = {}, {}, []
    for library, answer in answers.items():
        theirs = dict(answer["times"])
        ours = theirs.pop("pynccl")
        asides = {way: theirs.pop(way) for way in list(theirs) if way.startswith(ASIDE)}
        way = timing.fastest(theirs)
        peers[library] = median(theirs[way])
        for aside, times in asides.items():
            peers[f"{library} {aside.removeprefix(ASIDE)}"] = median(times)
        ratios[library] = timing.median_ratio(theirs[way], ours)
        notes += [f"{library}: {way}"] if way else []
    better = min(ratios, key=lambda library: (library == "Gloo", ratios[library]))
    figure = median(answers[better]["times"]["pynccl"])
    details = {"against": better, "ratios": ratios, "jobs": answers}
    note = "; ".join(notes)
    return Row(
        case.key,
        figure,
        peers,
        ratios[better],
        case.target,
        note=note,
        nbytes=case.nbytes,
        details=details,
    )
