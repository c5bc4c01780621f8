"""pynccl on real GPUs, beside bare ctypes calls and, where installed, PyTorch and CuPy.

All make an all-reduce of float32 in place, which is the only kind that torch.distributed has,
in the same processes and on the same libnccl. Ratios are against the bare call.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import pynccl

from . import gpu_routes, hardware, jobs, kernels, report, timing
from .cases import KIB, MIB

SIZES = (8, 64 * KIB, MIB, 16 * MIB, 256 * MIB)
JOB_SECONDS = 115  # there are at most four


def rows(answer: dict) -> list[report.Row]:
    times = answer["times"]
    peers = {name: median(each) for name, each in times.items() if not name.startswith("pynccl")}
    return [
        report.Row(
            answer["key"] + name.removeprefix("pynccl"),
            median(each),
            peers if name == "pynccl" else {},
            timing.median_ratio(each, times["bare ctypes"]),
            lower_is_better=True,
            nbytes=answer["nbytes"],
            details=answer if name == "pynccl" else {},
        )
        for name, each in times.items()
        if name not in peers
    ]


def measure(run: report.Run, ranks: int, *, shared: bool) -> list[str]:
    """Run each job, whatever became of the last. Returns a line for each one that failed."""
    command = [*jobs.launcher("pynccl", ranks), *["--share-gpu"] * shared]
    sizes = SIZES[:2] if run.quick else SIZES[:-1] if shared else SIZES
    failures = []

    def calls(peers: str) -> Iterator[report.Row]:
        arguments = "-m", "benchmarks.gpu_rank", run.effort, peers, *map(str, sizes)
        found, *answers = jobs.answers([*command, *arguments], deadline=JOB_SECONDS)
        run.versions |= found["versions"]
        run.left_out += found["left_out"]
        for answer in answers:
            yield from rows(answer)

    def attempt(name: str, job: Iterator[report.Row]) -> bool:
        try:
            run.rows += job
        except jobs.Failed as error:
            print(f"benchmarks.gpu: {error}", file=sys.stderr)
            failures.append(f"{name}: {hardware.code(hardware.cause(str(error)))}")
            return False
        return True

    if not attempt("the calls", calls("torch,cupy")):  # it may be a peer's doing
        attempt("the calls without PyTorch and CuPy", calls(""))
    attempt("the kernels", kernels.rows(run, command, JOB_SECONDS))
    attempt("the routes", gpu_routes.rows(run, command, JOB_SECONDS))
    return failures


def summary(run: report.Run, facts: dict[str, str], failures: list[str], *, shared: bool) -> str:
    cells = [
        [
            row.key,
            report.figure_text(row.figure, row.unit),
            ""
            if row.ratio is None
            else f"{row.ratio:.2f} of the {('speed', 'time')[row.lower_is_better]}",
            row.verdict and f"{row.target:g}, {row.verdict}",
            ", ".join(f"{k} {report.figure_text(v, row.unit)}" for k, v in row.peers.items()),
        ]
        for row in run.rows
    ]
    notes = [
        "`launch` is the CPU's time to queue a call, and `complete` that of calls back to back, to",
        "their end. Their ratios are to the bare ctypes call, and a kernel's is to its peer.",
        "`signed` calls carry the signature that a job on several machines adds.",
        "A `route` is against `pynccl.native` of the same op.",
        *["Ranks take turns on a shared GPU, so `complete` times that, not the libraries."]
        * shared,
        *["This was a quick run, so the figures are rough."] * run.quick,
    ]
    return "\n".join(
        [
            *hardware.heading("make bench-gpu", facts),
            *hardware.table(["Row", "pynccl", "Ratio", "Target", "Peers"], cells),
            *notes,
            "",
            *hardware.listing("Failed", failures),
            *hardware.listing("Left out", [hardware.code(what) for what in run.left_out]),
        ]
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--ranks", type=int, help="default: one for each GPU, and at least 2")
    parser.add_argument("--quick", action="store_true", help="small sizes and few rounds")
    parser.add_argument("--json", type=Path, default=jobs.ROOT / "build" / "benchmarks-gpu.json")
    args = parser.parse_args()
    if args.ranks is not None and args.ranks < 1:
        parser.error(f"--ranks is {args.ranks}; pass 1 or more")
    try:
        facts = hardware.examine()
    except hardware.NoGpu as error:
        print(f"benchmarks.gpu: {error}", file=sys.stderr)
        return 1
    gpus = pynccl.device_count()
    ranks = args.ranks or max(2, gpus)
    run = report.Run([], args.quick)
    run.versions["ranks"] = facts["Ranks"] = f"{ranks}, on {min(ranks, gpus)} of the GPUs"
    failures = measure(run, ranks, shared=ranks > gpus)
    report.publish(run, args.json)
    text = summary(run, facts, failures, shared=ranks > gpus)
    args.json.with_suffix(".md").write_text(text)
    print(f"This report is in {args.json.with_suffix('.md')}\n\n{text}", end="")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
