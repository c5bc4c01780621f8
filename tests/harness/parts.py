"""The parts of `make test-gpu`, and the pytest plugin that runs one of them.

Time on a GPU is short, and a test that hangs is costly. So the first case of every test function
runs before the second of any, and whatever resembles a test that has hung goes to the back. The
plugin writes a journal, from which a new process carries on when one has died or was stopped.
"""

import collections
import json
import os
import re
import time
from pathlib import Path

import pytest

# The riskiest first. A test is in the first part that has its folder, but see `part_of`.
PARTS = {
    "start": ("tests/gpu/test_start.py", "1, 2 and 4 ranks start, and each kernel runs"),
    "streams": ("tests/streams", "ordering, lifetimes, exchange protocols, CUDA graphs"),
    "faults": ("tests/faults", "deadlines, Ctrl-C, lost ranks, mismatches, teardown"),
    "libraries": ("tests/gpu", "CuPy, JAX, Numba and PyTorch"),
    "collectives": ("tests/conformance", "every call, op and dtype on 1 and 2 ranks"),
    "ranks": ("tests/conformance", "the same on 3 and 4 ranks, and deterministic sums"),
    "rest": ("tests", "the binding, and every other test that has GPU ranks"),
    "slow": ("tests", "the tests marked slow"),
}
WITHOUT_RANKS = ("tests/streams", "tests/gpu", "tests/binding")  # their other tests run too
HAS_RANKS = re.compile(r"^def test\w*\(\s*(comm|job)\b", re.MULTILINE)
HANG_SECONDS = 15  # a failure that took this long counts as a hang
LONGEST_TEST = 120


def place_of(item):
    """Where a test with ranks runs, or None."""
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters.get("comm", parameters.get("job"))


def part_of(item):
    place = place_of(item)
    if place is None and not item.nodeid.startswith(WITHOUT_RANKS):
        return None
    if place is not None and not hasattr(place, "backend"):  # it runs only on the CPU
        return None
    name = next(name for name, (path, _) in PARTS.items() if item.nodeid.startswith(path))
    if item.get_closest_marker("slow") and not item.get_closest_marker("hardware"):
        return "slow" if place else None
    return "ranks" if name == "collectives" and place.size > 2 else name


class Journal:
    """What has become of a part's tests, as lines of JSON that only ever grow."""

    def __init__(self, path):
        self.path = Path(path)

    def write(self, **entry):
        with open(self.path, "a") as file:
            file.write(json.dumps(entry) + "\n")
        return entry

    def entries(self):
        text = self.path.read_text() if self.path.exists() else ""
        return [json.loads(line) for line in text.split("\n")[:-1]]

    def results(self):
        return {entry["test"]: entry for entry in self.entries() if "outcome" in entry}

    def selected(self):
        """The part's tests; None if they were never collected."""
        return next((entry["selected"] for entry in self.entries() if "selected" in entry), None)


def function_of(test):
    return test.partition("[")[0]


def next_test(waiting, results):
    """Of `waiting`, which maps tests to their numbers of ranks, the one to run now."""
    runs, hangs, streaks = (collections.Counter() for _ in range(3))
    for test, result in results.items():
        if result["outcome"] == "skipped":
            continue
        hung = result["outcome"] == "failed" and result["seconds"] >= HANG_SECONDS
        runs[function_of(test)] += 1
        hangs[function_of(test)] += hung
        ranks = result.get("ranks")  # so many ranks may be unable to work at all
        streaks[ranks] = streaks[ranks] + 1 if hung else 0

    def cost(test):
        return hangs[function_of(test)] + streaks[waiting[test]] // 2, runs[function_of(test)]

    return min(waiting, key=cost)


class Plugin:
    def __init__(self, part, journal):
        self.part, self.journal = part, journal
        self.reports = []

    def pytest_ignore_collect(self, collection_path, config):
        """Modules without a test for the GPU may need packages that are not here."""
        path = os.path.relpath(collection_path, config.rootpath)
        if collection_path.match("test_*.py") and not path.startswith(WITHOUT_RANKS):
            return not HAS_RANKS.search(collection_path.read_text()) or None
        return None

    def pytest_collectreport(self, report):
        owner = next((name for name in PARTS if report.nodeid.startswith(PARTS[name][0])), None)
        if owner == self.part and not report.passed:
            self.record(report.nodeid, [report], 0, None)

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    def record(self, test, reports, seconds, ranks):
        worst = min(reports, key=lambda each: ["failed", "skipped", "passed"].index(each.outcome))
        detail = worst.longreprtext
        if worst.skipped:
            reason = worst.longrepr[-1] if isinstance(worst.longrepr, tuple) else "expected to fail"
            detail = reason.removeprefix("Skipped: ")
        output = reports[-1].capstdout[-4000:] if worst.failed else ""
        return self.journal.write(
            test=test,
            outcome=worst.outcome,
            detail=detail,
            output=output,
            seconds=seconds,
            ranks=ranks,
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items if part_of(item) == self.part}
        self.journal.write(selected=list(items))
        results = self.journal.results()
        waiting = {
            test: getattr(place_of(item), "size", None)
            for test, item in items.items()
            if test not in results
        }
        # These take no time, and should not count as not run if the time runs out.
        skipped = [test for test in waiting if waiting[test] and place_of(items[test]).why_not()]
        while waiting:
            test = skipped.pop() if skipped else next_test(waiting, results)
            item, ranks, began = items[test], waiting.pop(test), time.monotonic()
            marker = item.get_closest_marker("deadline")
            seconds = min(marker.args[0], LONGEST_TEST) if marker else 45
            item.add_marker(pytest.mark.deadline(seconds), append=False)
            self.journal.write(began=test, deadline=seconds, ranks=ranks)
            self.reports.clear()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            results[test] = self.record(test, self.reports, time.monotonic() - began, ranks)
        return True


def pytest_addoption(parser):
    parser.addoption("--part", choices=PARTS)
    parser.addoption("--journal")


def pytest_configure(config):
    journal = Journal(config.getoption("journal"))
    config.pluginmanager.register(Plugin(config.getoption("part"), journal))
