"""`pynccl explain`: an algorithm step by step, in the terminal or as a page."""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace

from ... import algorithms
from ...algorithms._check import check_actions, first_few
from ...algorithms._explain import costs, page
from ...algorithms._explain.story import Explanation, tell
from ...algorithms._explain.subject import Subject
from ...algorithms._outline import Ranks
from ...algorithms._simulate import traffic_of
from . import flags, terminal
from .flags import MOST_RANKS_STEPPED, add_arguments
from .own import OwnFile

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    """Explain the schedule. The exit code is 1 if the checker finds it wrong."""
    subject = flags.subject(args)
    if subject.ranks.size > costs.MOST_RANKS_SIMULATED:
        print(*terminal.model_only(subject), sep="\n")
        return 0
    most = page.MOST_RANKS_DRAWN if args.html else MOST_RANKS_STEPPED // subject.channels
    stepped = subject.ranks.size <= most
    return _report((_built_in if subject.built_in else _own)(args, subject, stepped))


def _built_in(args: argparse.Namespace, subject: Subject, stepped: bool) -> list[str]:
    (size, nodes, root), story = subject.ranks, None
    if stepped:
        options = {"root": root, "nodes": nodes, "channels": subject.channels}
        schedule = algorithms.schedule(subject.collective, subject.algorithm, size, **options)
        story = tell(subject, schedule)
    traffic = costs.built_in_traffic(subject, subject.algorithm, subject.ranks)
    _show(args, Explanation(subject, story, {subject.ranks: traffic}, []))
    return []


def _own(args: argparse.Namespace, subject: Subject, stepped: bool) -> list[str]:
    file = OwnFile(args)
    schedule = file.build(subject.ranks)
    if problems := check_actions(schedule):
        return problems
    if (schedule.collective, schedule.size) != (args.collective, args.ranks):
        args.parser.error(
            f"build({args.ranks}) returned {schedule.collective} on {schedule.size} ranks, "
            f"but {args.collective} on {args.ranks} was asked for"
        )
    nodes = schedule.nodes if args.nodes is None and schedule.nodes > 1 else subject.ranks.nodes
    subject = replace(subject, ranks=Ranks(args.ranks, int(nodes), int(schedule.root)))

    story = tell(subject, schedule) if stepped else None
    problems = story.problems if story else algorithms.check(schedule)
    traffic = {}
    if not problems:
        traffic = file.traffic_elsewhere(subject) if args.html else {}
        traffic[subject.ranks] = traffic_of(schedule, subject.ranks.nodes)
    _show(args, Explanation(subject, story, traffic, problems))
    return problems


def _show(args: argparse.Namespace, explanation: Explanation) -> None:
    if not args.html:
        print(*terminal.lines(explanation, follow=args.follow), sep="\n")
        return
    text = page.render(explanation)
    try:
        args.html.write_text(text, encoding="utf-8")
    except OSError as error:
        args.parser.error(f"--html: cannot write {str(args.html)!r}: {error.strerror}")
    print(f"Wrote {str(args.html)!r}. Open it in a browser.")


def _report(problems: list[str]) -> int:
    if not problems:
        return 0
    sys.stdout.flush()  # keeps the verdict below the steps when both go to one pipe
    print("The schedule is wrong:", file=sys.stderr)
    for problem in first_few(problems):
        print(terminal.paragraph(problem, bullet="- "), file=sys.stderr)
    return 1
