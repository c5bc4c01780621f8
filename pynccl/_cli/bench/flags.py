"""The command line, and the settings that it stands for."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Callable
from fractions import Fraction

from . import variables
from .collectives import COLLECTIVES
from .settings import Settings
from .values import OPS, TYPES, ops_for

COMPUTATIONS = ("compute", "matmul")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_LARGEST = 1 << 50
_PAIR_ONLY = ("pair_size", "priority", "pair_priority")

# The flags of nccl-tests that are taken only at their default, and what another value asks for.
_DEFAULT_ONLY = (
    ("-y", "--stream_null", 0, "timing on CUDA's default stream"),
    ("-C", "--report_cputime", 0, "a column of CPU time"),
    ("-S", "--report_timestamps", 0, "a column of timestamps"),
    ("-x", "--cta_policy", -1, "a choice of CTA policy (NCCL_CTA_POLICY makes one)"),
    ("-D", "--device_implementation", 0, "kernels that use NCCL's device API"),
    ("-V", "--device_cta_count", 16, "kernels that use NCCL's device API"),
    ("-M", "--memory", 0, "a report of GPU memory in use"),
    ("-u", "--unalign", 0, "misaligned buffers"),
    ("-I", "--per_iter_timing", 0, "the time of each iteration"),
    ("-K", "--per_iter_skip", 0, "the time of each iteration"),
)
_OTHER_TESTS = ("alltoallv", "hypercube", "bisection")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s COLLECTIVE [--ranks N] [options]"
    add = parser.add_argument
    add("collective", type=_collective, metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add("--ranks", type=_whole(1), metavar="N", help="start N processes, with no launcher")
    add("--backend", choices=("nccl", "host", "mpi"), help="default: the one that init chooses")
    add(
        "--buffers",
        choices=("numpy", "array"),
        help="NumPy arrays or pynccl.Arrays (default: numpy on CPUs, array on GPUs)",
    )
    add("--prepared", action="store_true", help="make the calls through comm.prepare")
    add("--plot", metavar="FILE", help="draw latency and bandwidth (.png, .svg or .pdf)")

    add = parser.add_argument_group("as in nccl-tests; a SIZE may end in K, M or G").add_argument
    add("-t", "--nthreads", type=_whole(1), default=1, metavar="N", help="threads per process (1)")
    add("-g", "--ngpus", type=_whole(1), default=1, metavar="N", help="GPUs per thread (1)")
    add("-b", "--minbytes", type=_size, default="32M", metavar="SIZE", help="first size (32M)")
    add("-e", "--maxbytes", type=_size, default="32M", metavar="SIZE", help="largest size (32M)")
    add("-i", "--stepbytes", type=_size, default="1M", metavar="SIZE", help="step (1M)")
    add(
        "-f",
        "--stepfactor",
        type=_whole(0),
        default=1,
        metavar="N",
        help="multiply, in place of -i",
    )
    add("-n", "--iters", type=_whole(1), default=20, metavar="N", help="timed iterations (20)")
    add("-w", "--warmup_iters", type=_whole(0), default=1, metavar="N", help="untimed calls (1)")
    add("-m", "--agg_iters", type=_whole(1), default=1, metavar="N", help="calls per group (1)")
    cycles = "passes over the sizes; 0 for no end (1)"
    add("-N", "--run_cycles", type=_whole(0), default=1, metavar="N", help=cycles)
    types = f"{', '.join(TYPES)}, NumPy's names for them, or all (float)"
    add("-d", "--datatype", type=_type, default="float", metavar="TYPE", help=types)
    ops = f"{', '.join(OPS)} or all (sum)"
    add("-o", "--op", type=_name(*OPS, "all"), default="sum", metavar="OP", help=ops)
    add("-r", "--root", type=_root, default=0, metavar="RANK", help="a rank, or all (0)")
    add("-c", "--check", type=_whole(0), default=1, metavar="N", help="checked calls (1)")
    add(
        "-z",
        "--blocking",
        type=int,
        choices=range(4),
        default=0,
        help="after each call: 0 nothing, 1 wait and barrier, 2 wait, 3 wait and untimed barrier",
    )
    average = "the time of: 0 rank 0, 1 the average rank (default), 2 the fastest, 3 the slowest"
    add("-a", "--average", type=int, choices=range(4), default=1, help=average)
    graph = "capture the timed calls as a CUDA graph, and launch it N times (0)"
    add("-G", "--cudagraph", type=_whole(0), default=0, metavar="N", help=graph)
    register = "register the buffers: 0 no (default), 1 yes, 2 as symmetric windows"
    add("-R", "--local_register", type=int, choices=range(3), default=0, help=register)
    timeout = "fail after waiting this long; 0 for init's timeout (0)"
    add("-T", "--timeout", type=_timeout, metavar="SECONDS", help=timeout)
    parallel = "no effect: a process's ranks always start in parallel"
    add("-p", "--parallel_init", type=int, choices=range(2), help=parallel)
    add("-J", "--output_file", dest="json", metavar="FILE", help="write the results as JSON")
    for short, long, default, lacking in _DEFAULT_ONLY:
        add(short, long, type=_only(default, lacking), metavar=str(default), help="default only")

    add = parser.add_argument_group("overlap").add_argument
    add(
        "--pair",
        type=_name(*COLLECTIVES, *COMPUTATIONS),
        metavar="WORK",
        help="also run this at the same time: a collective, compute (scales an array on the "
        "device) or matmul (NumPy's, on the CPU)",
    )
    add("--pair-size", type=_size, metavar="SIZE", help="default: the row's, and 1M for matmul")
    add(
        "--priority", type=_priority, metavar="P", help="of the first stream: high, low or a number"
    )
    add("--pair-priority", type=_priority, metavar="P", help="of the second stream")


def read(args: argparse.Namespace) -> Settings:
    """Raises ValueError for flags that do not go together, and for a bad NCCL_TESTS_ variable."""
    if args.minbytes > args.maxbytes:
        raise ValueError(f"-b is {args.minbytes} bytes, above -e's {args.maxbytes}; raise -e")
    if args.minbytes < args.maxbytes:
        if args.stepfactor > 1 and args.minbytes == 0:
            raise ValueError("-f cannot make a size of 0 grow; start -b at 1 or more")
        if args.stepfactor <= 1 and args.stepbytes == 0:
            raise ValueError("-i is 0, so the size would never grow; raise it, or use -f")
    for name in _PAIR_ONLY:
        if args.pair is None and getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --pair")
    if args.ranks is not None and args.backend == "mpi":
        raise ValueError("the mpi backend needs its launcher; use `mpiexec -n N pynccl bench ...`")
    if args.run_cycles == 0 and args.plot is not None:
        raise ValueError("-N 0 never ends, so --plot would never be drawn; pass a number of cycles")
    if args.cudagraph and args.blocking in (1, 2):
        raise ValueError(f"-z {args.blocking} waits after each call, which -G cannot capture")
    fields = {field.name for field in dataclasses.fields(Settings)}
    given = {name: value for name, value in vars(args).items() if name in fields}
    if args.cudagraph and args.blocking == 3:  # nccl-tests goes on too
        print("pynccl bench: -z 3 does not go with -G, and is ignored", file=sys.stderr)
        given["blocking"] = 0
    return Settings(**given, kinds=_kinds(args), **variables.read())


def _kinds(args: argparse.Namespace) -> tuple[tuple[str, str], ...]:
    types = list(TYPES) if args.datatype == "all" else [args.datatype]
    names = (args.collective, args.pair)
    if not any(each.reduces for each in COLLECTIVES.values() if each.name in names):
        return tuple((name, "sum") for name in types)
    possible = [
        (name, op)
        for name in types
        for op in ops_for(TYPES[name].dtype)
        if "scan" not in names or op not in ("avg", "mulsum")
    ]
    kinds = tuple((name, op) for name, op in possible if args.op in (op, "all"))
    if not kinds:
        ops = ", ".join(dict.fromkeys(op for _, op in possible))
        what = f"scan of {args.datatype}" if "scan" in names else args.datatype
        raise ValueError(f"-o {args.op} does not go with {what}; pass one of {ops}")
    return kinds


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,16}\.?\d*|\.\d+)(e\d\d?)?\s*(?:([kmg])i?)?b?", text.lower())
    size = int(Fraction(match[1] + (match[2] or "")) * _UNITS[match[3] or ""]) if match else -1
    if not 0 <= size <= _LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 8, 64K, 1.5M or 2G")
    return size


def _whole(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, {least} or more")
        return int(text)

    return number


def _timeout(text: str) -> int | None:
    return _whole(0)(text) or None


def _only(default: int, lacking: str) -> Callable[[str], int]:
    def number(text: str) -> int:
        if text != str(default):
            raise argparse.ArgumentTypeError(
                f"{text!r} asks for {lacking}, which pynccl bench lacks; only {default} is taken"
            )
        return default

    return number


def _squeezed(text: str) -> str:
    """What the spellings of a name have in common: AllReduce, all-reduce, all_reduce_perf_mpi."""
    return re.sub("_perf.*|[-_]", "", text.lower())


def _name(*names: str) -> Callable[[str], str]:
    def name(text: str) -> str:
        for each in names:
            if _squeezed(each) == _squeezed(text):
                return each
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")

    return name


def _collective(text: str) -> str:
    """Also takes the path of a program of nccl-tests, such as ./build/all_reduce_perf."""
    program = os.path.basename(text)
    if _squeezed(program) in _OTHER_TESTS:
        raise argparse.ArgumentTypeError(
            f"pynccl bench lacks the {_squeezed(program)} test; it has {', '.join(COLLECTIVES)}"
        )
    return _name(*COLLECTIVES)(program)


def _type(text: str) -> str:
    by_numpy_name = {code.name.lower(): name for name, code in TYPES.items()}
    return by_numpy_name.get(text) or _name(*TYPES, "all")(text)


def _root(text: str) -> int:
    return -1 if text in ("all", "-1") else _whole(0)(text)


def _priority(text: str) -> int | str:
    if text in ("high", "low"):
        return text
    if not re.fullmatch(r"-?\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not high, low or a whole number")
    return int(text)
