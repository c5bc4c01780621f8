"""The command line, and the settings that it stands for."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction

from .collectives import COLLECTIVES
from .values import DTYPES, OPS, ops_for

COMPUTATIONS = ("compute", "matmul")
_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}
_LARGEST = 1 << 50
_PAIR_ONLY = ("pair_size", "priority", "pair_priority")


@dataclass(frozen=True)
class Settings:
    collective: str
    minbytes: int
    maxbytes: int
    stepbytes: int
    stepfactor: int
    iters: int
    warmup_iters: int
    kinds: tuple[tuple[str, str], ...]  # type and op
    root: int  # -1 for each in turn
    check: int
    blocking: int
    average: int
    buffers: str | None
    prepared: bool
    pair: str | None
    pair_size: int | None
    priority: int | str | None
    pair_priority: int | str | None
    json: str | None
    plot: str | None

    def sizes(self) -> Iterator[int]:
        size = self.minbytes
        while size < self.maxbytes:
            yield size
            size = size * self.stepfactor if self.stepfactor > 1 else size + self.stepbytes
        if size == self.maxbytes:
            yield size

    @property
    def rooted(self) -> bool:
        names = (self.collective, self.pair)
        return any(each.rooted for each in COLLECTIVES.values() if each.name in names)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s COLLECTIVE [--ranks N] [options]"
    add = parser.add_argument
    add("collective", type=_name(*COLLECTIVES), metavar="COLLECTIVE", help=", ".join(COLLECTIVES))
    add("--ranks", type=_whole(1), metavar="N", help="start N ranks here, with no launcher")
    add("--backend", choices=("nccl", "host", "mpi"), help="default: the one that init chooses")
    add(
        "--buffers",
        choices=("numpy", "array"),
        help="NumPy arrays or pynccl.Arrays (default: numpy on CPUs, array on GPUs)",
    )
    add("--prepared", action="store_true", help="make the calls through comm.prepare")
    add("--plot", metavar="FILE", help="draw latency and bandwidth (.png, .svg or .pdf)")

    add = parser.add_argument_group("as in nccl-tests; a SIZE may end in K, M or G").add_argument
    add("-b", "--minbytes", type=_size, default="32M", metavar="SIZE", help="first size (32M)")
    add("-e", "--maxbytes", type=_size, default="32M", metavar="SIZE", help="largest size (32M)")
    add("-i", "--stepbytes", type=_size, default="1M", metavar="SIZE", help="step (1M)")
    add(
        "-f",
        "--stepfactor",
        type=_whole(1),
        default=1,
        metavar="N",
        help="multiply, in place of -i",
    )
    add("-n", "--iters", type=_whole(1), default=20, metavar="N", help="timed calls (20)")
    add("-w", "--warmup_iters", type=_whole(0), default=1, metavar="N", help="untimed calls (1)")
    types = f"{', '.join(DTYPES)}, NumPy's names for them, or all (float)"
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
    add("-g", "--ngpus", type=int, choices=[1], help="each process is one rank")
    add("-t", "--nthreads", type=int, choices=[1], help=argparse.SUPPRESS)
    add("-J", "--output_file", dest="json", metavar="FILE", help="write the results as JSON")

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
    """Raises ValueError for flags that do not go together."""
    if args.minbytes > args.maxbytes:
        raise ValueError(f"-b is {args.minbytes} bytes, above -e's {args.maxbytes}; raise -e")
    if args.minbytes < args.maxbytes:
        if args.stepfactor > 1 and args.minbytes == 0:
            raise ValueError("-f cannot make a size of 0 grow; start -b at 1 or more")
        if args.stepfactor == 1 and args.stepbytes == 0:
            raise ValueError("-i is 0, so the size would never grow; raise it, or use -f")
    for name in _PAIR_ONLY:
        if args.pair is None and getattr(args, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} needs --pair")
    if args.ranks is not None and args.backend == "mpi":
        raise ValueError("the mpi backend needs its launcher; use `mpiexec -n N pynccl bench ...`")
    given = {name: value for name, value in vars(args).items() if name in Settings.__annotations__}
    return Settings(**given, kinds=_kinds(args))


def _kinds(args: argparse.Namespace) -> tuple[tuple[str, str], ...]:
    types = list(DTYPES) if args.datatype == "all" else [args.datatype]
    names = (args.collective, args.pair)
    if not any(each.reduces for each in COLLECTIVES.values() if each.name in names):
        return tuple((name, "sum") for name in types)
    possible = [
        (name, op)
        for name in types
        for op in ops_for(DTYPES[name])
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


def _name(*names: str) -> Callable[[str], str]:
    """Also takes the spellings of NCCL and nccl-tests: AllReduce, alltoall, sendrecv_perf."""

    def name(text: str) -> str:
        squeezed = re.sub("[-_]", "", text.lower().removesuffix("_perf"))
        for each in names:
            if each.replace("_", "") == squeezed:
                return each
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")

    return name


def _type(text: str) -> str:
    by_numpy_name = {dtype.name: name for name, dtype in DTYPES.items()}
    return by_numpy_name.get(text) or _name(*DTYPES, "all")(text)


def _root(text: str) -> int:
    return -1 if text in ("all", "-1") else _whole(0)(text)


def _priority(text: str) -> int | str:
    if text in ("high", "low"):
        return text
    if not re.fullmatch(r"-?\d{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not high, low or a whole number")
    return int(text)
