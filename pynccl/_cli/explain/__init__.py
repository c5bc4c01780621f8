"""`pynccl explain`: an algorithm step by step, in the terminal or as a page."""

from __future__ import annotations

import argparse
import os
import sys
from dataclasses import replace

from ... import algorithms
from ...algorithms._check import check_form, first_few
from ...algorithms._explain import costs, page
from ...algorithms._explain.story import Explanation, tell
from ...algorithms._explain.subject import Subject
from ...algorithms._outline import Ranks
from ...algorithms._simulate import traffic_of
from ...algorithms._words import printable
from . import flags, terminal
from .flags import MOST_RANKS_STEPPED, add_arguments
from .own import FileFailedError, OwnFile, WrongBuildError

__all__ = ["add_arguments", "main"]


def main(args: argparse.Namespace) -> int:
    """Explain the schedule. The exit code is 1 if the checker finds it wrong."""
    subject = flags.subject(args)
    if subject.ranks.size > costs.MOST_RANKS_SIMULATED:
        print(*terminal.model_only(subject), sep="\n")
        return 0
    most = page.MOST_RANKS_DRAWN if args.html else MOST_RANKS_STEPPED // subject.channels
    stepped = subject.ranks.size <= most
    if subject.built_in:
        _show(args, _built_in(subject, stepped))
        return 0
    if not os.path.isfile(args.algorithm):
        args.parser.error(f"--algorithm: there is no file {args.algorithm!r}")
    try:
        explanation = _own(args, subject, stepped)
    except FileFailedError as failure:
        explanation = Explanation(subject, None, {}, [str(failure)])
    except WrongBuildError as mistake:
        _show(args, Explanation(subject, None, {}, [str(mistake)]))
        args.parser.error(str(mistake))
    _show(args, explanation)  # also of a mistake, or an earlier page would stay and look right
    return _report(explanation.problems)


def _built_in(subject: Subject, stepped: bool) -> Explanation:
    (size, nodes, root), story = subject.ranks, None
    if stepped:
        options = {"root": root, "nodes": nodes, "channels": subject.channels}
        schedule = algorithms.schedule(subject.collective, subject.algorithm, size, **options)
        story = tell(subject, schedule)
    traffic = costs.built_in_traffic(subject, subject.algorithm, subject.ranks)
    return Explanation(subject, story, {subject.ranks: traffic}, [])


def _own(args: argparse.Namespace, subject: Subject, stepped: bool) -> Explanation:
    file = OwnFile(args.algorithm, nodes_given=args.nodes is not None)
    schedule = file.build(subject.ranks)
    if problems := check_form(schedule):
        return Explanation(subject, None, {}, problems)
    if (schedule.collective, schedule.size) != (args.collective, args.ranks):
        raise WrongBuildError(
            f"build({args.ranks}) returned {schedule.collective} on {schedule.size} ranks, "
            f"but {args.collective} on {args.ranks} was asked for"
        )
    nodes = schedule.nodes if args.nodes is None and schedule.nodes > 1 else subject.ranks.nodes
    subject = replace(subject, ranks=Ranks(args.ranks, int(nodes), int(schedule.root)))

    story = tell(subject, schedule) if stepped else None
    problems = (story.problems if story else algorithms.check(schedule)) or file.failed_assertions
    traffic = {}
    if not problems:
        traffic = file.traffic_elsewhere(subject) if args.html else {}
        traffic[subject.ranks] = traffic_of(schedule, subject.ranks.nodes)
    return Explanation(subject, story, traffic, problems)


def _show(args: argparse.Namespace, explanation: Explanation) -> None:
    if not args.html:
        if explanation.story or not explanation.problems:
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
        if "\n" in problem:  # a traceback, whose lines must stay as they are
            print(*map(printable, problem.split("\n")), sep="\n", file=sys.stderr)
        else:
            print(terminal.paragraph(problem, bullet="- "), file=sys.stderr)
    return 1
