"""The report of `make test-gpu`, in Markdown. It names no machine, user or folder."""

import collections

from benchmarks import hardware
from harness.parts import PARTS, function_of

OUTCOMES = ("passed", "failed", "skipped", "not run")


def counts(journal):
    results = journal.results()
    found = collections.Counter(result["outcome"] for result in results.values())
    found["not run"] = len(set(journal.selected() or ()) - set(results))
    return found


def passed(journal):
    found = counts(journal)
    return journal.selected() is not None and not found["failed"] and not found["not run"]


def failure(result):
    """What is shown as soon as a test has failed."""
    lines = result["detail"].strip().splitlines()[-12:] + result["output"].splitlines()[-5:]
    shown = "".join(f"\n    {hardware.printable(line)[:200]}" for line in lines)
    return f"FAILED {result['test']} after {result['seconds']:.0f} s{shown}"


def report(facts, journals, selection):
    rows, failures, skips = [], {}, collections.Counter()
    for name in PARTS:
        journal = journals.get(name)
        if journal is None or journal.selected() is None:
            rows.append([name, "", "", "", "all", ""])
            continue
        found = counts(journal)
        took = sum(entry.get("took", 0) for entry in journal.entries())
        rows.append([name, *(found[outcome] for outcome in OUTCOMES), f"{took:.0f}"])
        for test, result in journal.results().items():
            if result["outcome"] == "failed":
                failures.setdefault(function_of(test), []).append(result)
            elif result["outcome"] == "skipped":
                skips[result["detail"]] += 1
    failed = [
        hardware.code(first["test"].removeprefix("tests/"))
        + f" and {len(others)} more of its cases" * bool(others)
        + f": {hardware.code(hardware.cause(first['detail'], first['output']))}"
        for first, *others in failures.values()
    ]
    skipped = [f"{count}: {hardware.code(reason)}" for reason, count in skips.most_common()]
    return "\n".join(
        [
            *hardware.heading("make test-gpu", facts),
            *[f"Only the tests that match {hardware.code(selection)}.", ""] * bool(selection),
            *hardware.table(["Part", *map(str.capitalize, OUTCOMES), "Seconds"], rows),
            *hardware.listing("Failed", failed),
            *hardware.listing("Skipped", skipped),
        ]
    )
