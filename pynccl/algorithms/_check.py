"""Says what is wrong with a schedule, without running it."""

from __future__ import annotations

import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ._replay import Message, Replay, Route, members, origins, owners, routes
from ._schedule import COLLECTIVES, REDUCING, Recv, Schedule, Send, block_count, is_whole
from ._words import name_ranks

LONGEST_CYCLE_SHOWN = 4
PROBLEMS_SHOWN = 8


class Unmatched(NamedTuple):
    """An action that meets no partner, or one for another chunk."""

    step: int
    action: Send | Recv
    problem: str


def check(schedule: Schedule) -> list[str]:
    """What is wrong with `schedule`, one message per problem; an empty list if it is right.

    Each message starts with its kind. Kinds are looked for in this order, and the search ends with
    the first line that finds any, because a later one would only show their consequences:

    1. "malformed"
    2. "unmatched send", "unmatched receive", "wrong chunk"
    3. "deadlock"
    4. "missed", "counted twice"

    Steps count from 0, like `schedule.steps`. Nothing is sent, so no communicator is needed.
    """
    if problems := check_actions(schedule):
        return problems
    replay = Replay(schedule)
    for _ in replay.rounds():
        pass
    return check_outcome(replay)


def check_actions(schedule: Schedule) -> list[str]:
    """The problems that rule out even a dry run."""
    return check_form(schedule) or [each.problem for each in unmatched(schedule)]


def check_form(schedule: Schedule) -> list[str]:
    """The problems of kind "malformed"."""
    return list(_malformed_fields(schedule)) or list(_malformed_steps(schedule))


def unmatched(schedule: Schedule) -> list[Unmatched]:
    """The unmatched actions of a well-formed schedule."""
    return [each for route in routes(schedule).values() for each in _unmatched(route)]


def check_outcome(replay: Replay) -> list[str]:
    """The problems that a dry run has ended with."""
    return check_deadlock(replay) or list(_wrong_results(replay))


def check_deadlock(replay: Replay) -> list[str]:
    """The deadlock that a dry run has ended in, if it has."""
    return [_deadlock(replay)] if replay.unfinished() else []


def refuse(headline: str, problems: list[str]) -> None:
    """Raise ValueError if there are any problems."""
    if problems:
        raise ValueError("\n  ".join([f"{headline}:", *first_few(problems)]))


def first_few(problems: list[str]) -> list[str]:
    """A list short enough to read: one mistake in a loop makes a problem for every rank."""
    hidden = len(problems) - PROBLEMS_SHOWN
    return problems if hidden <= 1 else [*problems[:PROBLEMS_SHOWN], f"... and {hidden} more"]


def _malformed_fields(schedule: Schedule) -> Iterator[str]:
    if not isinstance(schedule, Schedule):
        yield (
            f"malformed: {reprlib.repr(schedule)} is not a Schedule. "
            "Make one with Schedule(collective, size, chunks, steps)."
        )
        return
    collective, size, chunks = schedule.collective, schedule.size, schedule.chunks
    if not isinstance(collective, str) or collective not in COLLECTIVES:
        yield f"malformed: collective is {collective!r}. Use one of {', '.join(COLLECTIVES)}."
    elif not is_whole(size) or size < 1:
        yield f"malformed: size is {size!r}. It is the number of ranks, an integer from 1 up."
    elif not is_whole(chunks) or chunks < 1:
        yield f"malformed: chunks is {chunks!r}. It is the number of chunks, an integer from 1 up."
    elif chunks % (blocks := block_count(collective, size)):
        unit = "pair of ranks" if collective == "all_to_all" else "rank"
        yield (
            f"malformed: chunks is {chunks}, but {collective} needs one per {unit}, so {blocks}, "
            "or a multiple of that."
        )
    elif not is_whole(schedule.nodes) or schedule.nodes < 1 or size % schedule.nodes:
        yield f"malformed: nodes is {schedule.nodes!r}. It must divide the {size} ranks evenly."
    elif not is_whole(schedule.root) or not 0 <= schedule.root < size:
        yield f"malformed: root is {schedule.root!r}, but ranks go from 0 to {size - 1}."
    if not isinstance(schedule.steps, list | tuple):
        yield f"malformed: steps is {reprlib.repr(schedule.steps)}. It must be a list of steps."


def _malformed_steps(schedule: Schedule) -> Iterator[str]:
    for number, step in enumerate(schedule.steps):
        if not isinstance(step, list | tuple):
            yield (
                f"malformed: step {number} is of type {type(step).__name__}. "
                "Each step must be a list of Send and Recv actions."
            )
            continue
        for action in step:
            if not isinstance(action, Send | Recv):
                yield f"malformed: step {number} holds {reprlib.repr(action)}, not a Send or Recv."
            elif fault := _fault(schedule, action):
                yield f"malformed: step {number} holds {action}, but {fault}."


def _fault(schedule: Schedule, action: Send | Recv) -> str | None:
    if not (is_whole(action.rank) and is_whole(action.peer) and is_whole(action.chunk)):
        return "rank, peer and chunk must be integers"
    if not (0 <= action.rank < schedule.size and 0 <= action.peer < schedule.size):
        return f"ranks go from 0 to {schedule.size - 1} (wrap around with % size)"
    if not 0 <= action.chunk < schedule.chunks:
        return f"chunks go from 0 to {schedule.chunks - 1}"
    if action.rank == action.peer:
        return "a rank already has its own chunks, so the peer must be another rank"
    if isinstance(action, Recv):
        if not isinstance(action.reduce, bool | np.bool_):
            return "reduce must be True or False (the op is an argument of run)"
        if action.reduce and schedule.collective not in REDUCING:
            return f"{schedule.collective} only copies, so it has nothing to reduce with"
    return None


def _unmatched(route: Route) -> Iterator[Unmatched]:
    if len(route.sends) == len(route.recvs):
        for (send_step, send), (recv_step, recv) in zip(route.sends, route.recvs, strict=True):
            if send.chunk != recv.chunk:
                problem = (
                    f"wrong chunk: in step {send_step} rank {send.rank} sends chunk {send.chunk} "
                    f"to rank {send.peer}, whose receive in step {recv_step} takes it for chunk "
                    f"{recv.chunk}. Messages have no tags: they arrive in the order they were sent."
                )
                yield Unmatched(send_step, send, problem)
                return
    for step, action in _without_partner(route.sends, route.recvs):
        problem = (
            f"unmatched send: in step {step} rank {action.rank} sends chunk {action.chunk} to rank "
            f"{action.peer}, which has no receive for it, so rank {action.rank} would wait for "
            f"ever. Add Recv({action.peer}, {action.rank}, {action.chunk}) or remove the send."
        )
        yield Unmatched(step, action, problem)
    for step, action in _without_partner(route.recvs, route.sends):
        problem = (
            f"unmatched receive: in step {step} rank {action.rank} waits for chunk {action.chunk} "
            f"from rank {action.peer}, which never sends it. "
            f"Add Send({action.peer}, {action.rank}, {action.chunk}) or remove the receive."
        )
        yield Unmatched(step, action, problem)


def _without_partner(
    ours: Sequence[tuple[int, Send | Recv]], theirs: Sequence[tuple[int, Send | Recv]]
) -> list[tuple[int, Send | Recv]]:
    """Those of `ours` that the author most likely forgot to match.

    At run time the last one on the route would be left over, whichever partner was forgotten.
    So blame the ones for a surplus chunk, and among them those with no partner in their own step.
    """
    surplus = Counter(action.chunk for _, action in ours)
    surplus.subtract(action.chunk for _, action in theirs)
    partners = Counter((step, action.chunk) for step, action in theirs)
    blamed = []
    for step, action in ours:
        if partners[step, action.chunk] > 0:
            partners[step, action.chunk] -= 1
        elif surplus[action.chunk] > 0:
            surplus[action.chunk] -= 1
            blamed.append((step, action))
    return blamed


def _deadlock(replay: Replay) -> str:
    # Every stuck rank waits for another stuck rank, so following the waits must lead in a circle.
    waits: dict[int, str] = {}
    rank = replay.unfinished()[0]
    while rank not in waits:
        message = replay.waiting_for(rank)[0]
        if message.source == rank:
            peer, what = message.dest, f"send chunk {message.chunk} to"
        else:
            peer, what = message.source, f"receive chunk {message.chunk} from"
        waits[rank] = f"rank {rank} waits in step {replay.position[rank]} to {what} rank {peer}"
        rank = peer
    cycle = list(waits.values())[list(waits).index(rank) :]
    if len(cycle) > LONGEST_CYCLE_SHOWN:
        cycle[2:-1] = [f"so it goes on through {len(cycle) - 3} more ranks"]
    return (
        f"deadlock: {'; '.join(cycle)}. None of them can go on, because a send and its receive "
        "must be under way at the same time. Put them in the same step."
    )


def _wrong_results(replay: Replay) -> Iterator[str]:
    schedule = replay.schedule
    for chunk in range(schedule.chunks):
        missed: dict[int, list[int]] = defaultdict(list)
        doubled: dict[tuple[int, Message], list[int]] = defaultdict(list)
        goal = origins(schedule, chunk)
        for rank in owners(schedule, chunk):
            holding = replay.held(rank, chunk)
            if goal & ~holding.ranks:
                missed[goal & ~holding.ranks].append(rank)
            if holding.culprit:
                doubled[holding.twice, holding.culprit].append(rank)
        for absent, ranks in missed.items():
            yield (
                f"missed: at the end, chunk {chunk} on {name_ranks(ranks)} lacks the contribution "
                f"of {name_ranks(members(absent))}. It never got there, or a receive "
                f"{'without reduce=True ' if schedule.collective in REDUCING else ''}overwrote it."
            )
        for (twice, culprit), ranks in doubled.items():
            yield (
                f"counted twice: at the end, chunk {chunk} on {name_ranks(ranks)} holds the "
                f"contribution of {name_ranks(members(twice))} more than once. It starts in step "
                f"{culprit.recv_step}, where rank {culprit.dest} reduces what rank "
                f"{culprit.source} sends into a copy that already has some of the same."
            )
