"""`pynccl log`: why a job failed and what NCCL chose, read from the job's output.

The stages, each a module: `reader` makes lines of bytes. `records` finds NCCL's messages in them,
and `programs` the failures of PyTorch and others. `grammar` turns INFO messages into `facts`, and
`known` recognizes warnings. `job` adds them up in bounded memory, with `communicators`, `trouble`
and `watchdog`. `report` and `advice` draw the conclusions, and `text` prints them.
"""

from __future__ import annotations

import argparse
import json
import sys

from ..._errors import Error
from .advice import HOW_TO_LOG
from .job import Job
from .reader import Source
from .report import build_report
from .text import render
from .wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="the logs of one job, plain or compressed; '-' or no file reads standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument("--all", action="store_true", help="do not shorten long lists")


def main(args: argparse.Namespace) -> int:
    if not args.files and (sys.stdin is None or sys.stdin.isatty()):
        args.parser.error("name a log file, or pipe one in")
    job = Job()
    sources = [Source(name) for name in dict.fromkeys(args.files or ["-"])]
    try:
        for source in sources:
            job.read(source)
            for problem in source.problems:
                _warn(f"{source.name}: {problem}")
    except OSError as error:
        remedy = "; name the files in it" if isinstance(error, IsADirectoryError) else ""
        reason = error.strerror or error
        raise Error(printable(f"cannot read {source.name}: {reason}{remedy}")) from None

    if empty := [source.name for source in sources if not source.messages]:
        others = f" and {len(empty) - 3} more" if len(empty) > 3 else ""
        message = printable(f"no NCCL lines in {', '.join(empty[:3])}{others}.")
        if len(empty) == len(sources):
            raise Error(f"{message} {HOW_TO_LOG}")
        _warn(message)

    report = build_report(job, sources)
    output = json.dumps(report, indent=2) if args.json else render(report, everything=args.all)
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _warn(message: str) -> None:
    print(f"pynccl log: warning: {printable(message)}", file=sys.stderr)
