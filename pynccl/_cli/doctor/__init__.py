"""`pynccl doctor`: what was found, which backend would be chosen and why, and a self-test."""

from __future__ import annotations

import argparse
import dataclasses
import json
import socket
import sys

from ... import __version__
from .findings import Finding, examine
from .selftest import self_test


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as one line of JSON")
    parser.add_argument("--no-test", action="store_true", help="skip the self-test")


def main(args: argparse.Namespace) -> int:
    """Exit with 1 if there is a problem. Under a launcher, the self-test spans the whole job."""
    job, findings = examine()
    if not args.no_test:
        findings["self_test"] = self_test(job, findings["backend"])
    healthy = all(finding.status != "problem" for finding in findings.values())
    host = socket.gethostname()
    if args.json:
        report = {"version": __version__, "host": host, "rank": job.rank, "ok": healthy}
        report |= {name: dataclasses.asdict(finding) for name, finding in findings.items()}
        text = json.dumps(report) + "\n"
    elif job.rank == 0:
        text = _table(f"pynccl {__version__} on {host}", list(findings.values()))
    else:  # the other ranks of a job speak only if something is wrong
        troubles = [finding for finding in findings.values() if finding.status != "ok"]
        text = _table(f"rank {job.rank} on {host}", troubles) if troubles else ""
    sys.stdout.write(text)
    return 0 if healthy else 1


def _table(heading: str, findings: list[Finding]) -> str:
    lines = [heading]
    for finding in findings:
        body = finding.summary.splitlines()
        if finding.status != "ok":
            body[0] = f"{finding.status.upper()}: {body[0]}"
        if finding.remedy:
            body.append(f"Remedy: {finding.remedy}")
        lines += [f"  {'' if n else finding.title:<11}{line}" for n, line in enumerate(body)]
    # Paths and variables may hold anything, and none of it should steer the terminal.
    return "".join(
        "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) + "\n"
        for line in lines
    )
