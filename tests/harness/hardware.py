"""`make test-gpu`: run the tests on real GPUs, part by part, and end with a report.

Each part runs in a pytest process that this one watches. A part ends on time whatever its tests
do, and after a crash or a hang a new process takes the tests that are left.
"""

import argparse
import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import hardware
from harness import summary
from harness.parts import PARTS, Journal
from harness.worlds import PATIENCE, ROOT

PART_SECONDS = 7 * 60
GRACE = 15  # past a test's own deadline, for pytest to fail it and stop its ranks
COLLECTING = 90
VARIABLES = {
    "PYNCCL_TEST_GPU": "1",
    "PYNCCL_TIMEOUT": str(25 * PATIENCE),
    "NCCL_DEBUG": "WARN",
    "PYTHONUNBUFFERED": "1",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
}


def fingerprint(facts):
    """Results that were stored earlier count only for the same code on the same machine."""
    digest = hashlib.sha256(repr(facts).encode())
    for folder in ("pynccl", "src", "tests"):
        for path in sorted((ROOT / folder).rglob("*")):
            if path.suffix in (".py", ".c", ".h", ".ptx"):
                digest.update(path.read_bytes())
    return digest.hexdigest()


def stop(process):
    """End pytest and its launchers, which take their ranks with them."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)


def watch(process, journal, end):
    """Wait until pytest ends, is stuck, or it is `end`. Fails the test that it died or stuck in."""
    seen, size = len(journal.entries()), None
    running, began, allowed = None, time.monotonic(), COLLECTING
    while True:
        status, now = process.poll(), time.monotonic()
        if size != (size := journal.path.stat().st_size):
            for entry in journal.entries()[seen:]:
                seen += 1
                running = entry if "began" in entry else None
                began, allowed = now, entry.get("deadline", 0) * PATIENCE + GRACE
                if entry.get("outcome") == "failed":
                    print(summary.failure(entry), flush=True)
        if status is not None or now > began + allowed or now > end:
            break
        time.sleep(0.1)
    if running and (status is not None or now <= end):
        why = "it hung past its deadline" if status is None else f"pytest died with status {status}"
        test, ranks = running["began"], running["ranks"]
        entry = journal.write(
            test=test, outcome="failed", detail=why, output="", seconds=now - began, ranks=ranks
        )
        print(summary.failure(entry), flush=True)


def run_part(name, journal, seconds, arguments):
    began, log = time.monotonic(), journal.path.with_suffix(".log")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    command += ["-p", "harness.parts", f"--part={name}", f"--journal={journal.path}"]
    try:
        with open(log, "w") as output:
            while time.monotonic() < began + seconds:
                before = len(journal.results())
                process = subprocess.Popen(
                    [*command, PARTS[name][0], *arguments],
                    env=VARIABLES | os.environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
                try:
                    watch(process, journal, began + seconds)
                finally:
                    stop(process)
                results, selected = journal.results(), journal.selected()
                if selected is None or len(results) == before or set(selected) <= set(results):
                    break
    finally:
        journal.write(took=time.monotonic() - began)
    if journal.selected() is None:
        said = log.read_text(errors="replace")[-2000:]
        print(f"The tests of {name} could not be collected:\n{said}", flush=True)


def parse():
    listing = "\n".join(f"  {name:12} {about}" for name, (_, about) in PARTS.items())
    parser = argparse.ArgumentParser(
        prog="make test-gpu",
        description=__doc__,
        epilog=f"parts:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all, in this order")
    parser.add_argument("--minutes", type=float, help="for all the parts together")
    parser.add_argument("--output", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    parser.add_argument("-k", metavar="WORDS", default="", help="only these tests, as in pytest")
    args = parser.parse_args()
    for name in args.parts:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}; the parts are {', '.join(PARTS)}")
    if args.minutes is not None and not args.minutes > 0:
        parser.error(f"--minutes is {args.minutes}; pass more than 0")
    return args


def main():
    args, began = parse(), time.monotonic()
    names = list(dict.fromkeys(args.parts or PARTS))
    try:
        facts = hardware.examine()
    except hardware.NoGpu as error:
        print(f"make test-gpu: {error}", file=sys.stderr)
        return 1
    args.output.mkdir(parents=True, exist_ok=True)
    code = fingerprint((facts, args.k))
    journals = {name: Journal(args.output.resolve() / f"{name}.jsonl") for name in PARTS}
    for name in names:
        journals[name].path.unlink(missing_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):  # the report comes all the same
        for done, name in enumerate(names):
            seconds = PART_SECONDS
            if args.minutes:  # what one part leaves goes to the next ones
                left = began + 60 * args.minutes - time.monotonic()
                seconds = min(seconds, left / (len(names) - done))
            print(f"{name}: {PARTS[name][1]} (at most {seconds:.0f} s)", flush=True)
            journals[name].write(code=code)
            run_part(name, journals[name], seconds, ["-k", args.k])
    current = {name: each for name, each in journals.items() if {"code": code} in each.entries()}
    text = summary.report(facts, current, args.k)
    (args.output / "report.md").write_text(text)
    print(f"\nThis report and the full output are in {args.output}\n\n{text}", end="")
    return 0 if all(name in current and summary.passed(current[name]) for name in names) else 1


if __name__ == "__main__":
    sys.exit(main())
