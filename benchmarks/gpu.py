"""pynccl on real GPUs, beside bare ctypes calls and, where installed, PyTorch and CuPy.

All make an all-reduce of float32 in place, which is the only kind that torch.distributed has,
in the same processes and on the same libnccl. Ratios are against the bare call.
"""

import argparse
import sys
from pathlib import Path
from statistics import median

import pynccl

from . import jobs, kernels, report, timing
from .cases import KIB, MIB

SIZES = (8, 64 * KIB, MIB, 16 * MIB, 256 * MIB)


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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--ranks", type=int, help="default: one for each GPU, and at least 2")
    parser.add_argument("--quick", action="store_true", help="small sizes and few rounds")
    parser.add_argument("--json", type=Path, default=jobs.ROOT / "build" / "benchmarks-gpu.json")
    args = parser.parse_args()
    if args.ranks is not None and args.ranks < 1:
        parser.error(f"--ranks is {args.ranks}; pass 1 or more")
    try:
        gpus = pynccl.device_count()
        if not gpus:
            raise jobs.Failed("no GPU is visible; `pynccl doctor` says why")
        ranks = args.ranks or max(2, gpus)
        run = report.Run([], args.quick)
        command = [*jobs.launcher("pynccl", ranks), *["--share-gpu"] * (ranks > gpus)]
        sizes = map(str, SIZES[:2] if args.quick else SIZES)
        found, *answers = jobs.answers([*command, "-m", "benchmarks.gpu_rank", run.effort, *sizes])
        kernel_rows = list(kernels.rows(run, command))
    except (jobs.Failed, pynccl.Error) as error:
        print(f"benchmarks.gpu: {error}", file=sys.stderr)
        return 1
    run.versions, run.left_out = found["versions"], found["left_out"]
    run.versions["ranks"] = f"{ranks} on {min(ranks, gpus)} x {found['gpu']}"
    run.rows = [row for answer in answers for row in rows(answer)] + kernel_rows
    report.publish(run, args.json)
    print("launch: the CPU's time to queue a call. complete: calls back to back, to their end.")
    if ranks > gpus:
        print("Ranks take turns on a shared GPU, so `complete` times that and not the libraries.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
