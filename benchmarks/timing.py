"""Timing statements turn about, so that whatever else the machine does hits them all alike."""

import json
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

MARK = "measured: "  # starts the lines in which a measuring process answers


class Effort(NamedTuple):
    rounds: int
    seconds: float  # of one contestant's turn


THOROUGH, QUICK = Effort(11, 0.015), Effort(3, 0.004)


class Team(NamedTuple):
    """How the ranks keep in step. The default suits one process."""

    barrier: Callable[[], object] = lambda: None
    slowest: Callable[[float], float] = lambda seconds: seconds


def turn_about(
    statements: dict[str, str],
    names: dict[str, Any],
    team: Team,
    effort: Effort,
    *,
    finish: Callable[[], object] | None = None,
    launches: int | None = None,
) -> dict[str, list[float]]:
    """Each statement's seconds per run in each round, on the slowest rank.

    Statements are compiled into the loop, so that no wrapper is timed with them. `finish` waits
    for work that they only queued, and counts as part of the turn. With `launches`, a turn is that
    many runs, too few to fill a queue, and the wait does not count.
    """
    timers = {  # timeit would turn the collector off, and users leave it on
        name: timeit.Timer(statement, "import gc; gc.enable()", globals=names)
        for name, statement in statements.items()
    }

    def turn(name: str, runs: int) -> float:
        team.barrier()
        seconds = timers[name].timeit(runs)
        if finish is not None:
            waited = timeit.timeit(finish, number=1)
            seconds += 0 if launches else waited
        return team.slowest(seconds) / runs

    runs = {}
    for name in timers:
        turn(name, 2)  # connections, caches and page faults
        if launches:
            runs[name] = launches
            continue
        count = 1
        while (each := turn(name, count)) * count < effort.seconds / 4:
            count *= 4
        runs[name] = max(2, round(effort.seconds / each))
    times: dict[str, list[float]] = {name: [] for name in timers}
    order = list(timers)
    for _ in range(effort.rounds):
        for name in order:
            times[name].append(turn(name, runs[name]))
        order.reverse()
    return times


def median_ratio(above: list[float], below: list[float]) -> float:
    """The median over rounds of one contestant's time over another's in the same round."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def fastest(times: dict[str, list[float]]) -> str:
    return min(times, key=lambda name: statistics.median(times[name]))


def answer(**fields: Any) -> None:
    print(MARK + json.dumps(fields), flush=True)
