"""`pynccl log`: why a job failed and what NCCL chose, read from the job's output.

The stages, each a module: `reader`, `exports` and `terminal` make plain lines of bytes. `records`
finds NCCL's messages in them, `programs` the failures of PyTorch and others, and `hangs` reports.
`grammar` turns INFO messages into `facts`, and `known` recognizes warnings. `job` adds them up in
bounded memory, with `communicators`, `trouble` and `watchdog`. `report` and `advice` draw the
conclusions, and `text` prints them.
"""

from __future__ import annotations

import argparse
import json
import os
import sys

from ..._errors import Error
from .advice import HOW_TO_LOG
from .job import Job
from .reader import Source, files_in
from .report import build_report
from .text import render
from .wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = "the logs of one job, or folders of them; '-' or no file reads standard input"
    parser.add_argument("files", nargs="*", metavar="FILE", help=files)
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument("--all", action="store_true", help="do not shorten long lists")


def main(args: argparse.Namespace) -> int:
    if not args.files and (sys.stdin is None or sys.stdin.isatty()):
        args.parser.error("name a log file, or pipe one in")
    job = Job()
    named = dict.fromkeys(args.files or ["-"])
    sources: dict[str, Source] = {}
    for name in named:
        for path in files_in(name) if name != "-" and os.path.isdir(name) else [name]:
            sources.setdefault(os.path.abspath(path), Source(path))
    for source in sources.values():
        try:
            job.read(source)
        except OSError as error:
            problem = f"cannot read {source.name}: {error.strerror or error}"
            if source.path in named:
                raise Error(printable(problem)) from None
            _warn(problem)  # a folder may hold checkpoints and the like
        for problem in source.problems:
            _warn(f"{source.name}: {problem}")

    if not job.origins:
        raise Error(f"{_no_lines([Source(name) for name in named])} {HOW_TO_LOG}")
    if empty := [each for each in sources.values() if not each.messages]:
        _warn(_no_lines(empty))

    report = build_report(job, [*sources.values()])
    output = json.dumps(report, indent=2) if args.json else render(report, everything=args.all)
    encoding = sys.stdout.encoding or "utf-8"
    print(output.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _no_lines(sources: list[Source]) -> str:
    others = f" and {len(sources) - 3} more" if len(sources) > 3 else ""
    return printable(f"no NCCL lines in {', '.join(each.name for each in sources[:3])}{others}.")


def _warn(message: str) -> None:
    print(f"pynccl log: warning: {printable(message)}", file=sys.stderr)
