"""Which call each rank was in when PyTorch's watchdog gave up.

PyTorch numbers the collectives of each process group, so ranks that wait in the same number must
be in the same call. A timeout's line names the call but not the group; the rank's next line does.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .limits import Limits
from .records import Record
from .wording import plural, spell_gaps, spell_ranks

_CAP = "calls that timed out"
_GROUP = (
    r"\[PG (?:ID [0-9]{1,9} PG GUID )?(?P<group>\w{1,64}) ?(?:\([^)]{0,100}\))? "
    r"Rank (?P<member>[0-9]{1,9})\] "
)
_TIMEOUT = re.compile(
    r"\[Rank (?P<member>[0-9]{1,9})\] (?:Watchdog caught collective operation timeout:|Work) "
    r"WorkNCCL\((?:SeqNum=(?P<number>[0-9]{1,19}), ?)?OpType=(?P<name>\w{1,40}),"
    r"(?: ?NumelIn=(?P<elements>[0-9]{1,20}),)?"
)
# The newer backend (torchcomms, "nccl2") names the group but not the call.
_NEW_TIMEOUT = re.compile(
    r"\[TC\]\[rank=(?P<member>[0-9]{1,9})\]\[name=(?P<group>[^\]]{0,64})\] Operation timed out"
)
_NAMED = re.compile(r"(?:\b[rR]ank[ =]|devices=\[[0-9,]{0,2000},)([0-9]{1,9})\b")
_FAILED_AT = re.compile(
    _GROUP + r"(?:Timeout at NCCL work|.{0,60}by watchdog at work(?: sequence id)?): "
    r"(?P<number>[0-9]{1,19})\b"
)
_DUMPED = re.compile(
    _GROUP + r"Received a .{0,200}[lL]ast enqueued NCCL work: (?P<last>-1|[0-9]{1,19}), "
    r"last completed NCCL work: (?P=last)\b"
)
_TRANSFERS = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")  # ranks may rightly differ in these
_SAME_SIZE = re.compile(r"ALLREDUCE|BROADCAST|REDUCE|_?(?:ALLGATHER|REDUCE_SCATTER)(?:_BASE)?")

# A rank's number in the job, if its lines have that prefix, and its number in the group
_Who = tuple[int | None, int]


class _Stall(NamedTuple):
    rank: int  # in the job where known, else in the group
    member: int  # in the group
    number: int | None
    name: str  # "" if the line does not say
    elements: int | None


class Watchdog:
    """Collects the watchdog's lines."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.highest_rank = -1
        self._stalls: set[tuple[_Who, _Stall]] = set()
        self._groups: dict[tuple[_Who, int | None], str] = {}
        self._idle: dict[tuple[str, int], int] = {}  # (group, rank) to its last call, which ended

    def add(self, record: Record) -> None:
        def who(match: re.Match[str]) -> _Who:
            return record.rank, int(match["member"])

        text, entry = record.text, self._limits.entry
        named = [int(rank) for rank in _NAMED.findall(text) if record.place != "traceback"]
        named += [] if record.rank is None else [record.rank]
        self.highest_rank = max([self.highest_rank, *named])
        if match := _TIMEOUT.search(text):
            number, elements = (int(n) if n else None for n in match.group("number", "elements"))
            stall = _Stall(_rank(who(match)), int(match["member"]), number, match["name"], elements)
            self._limits.add(_CAP, self._stalls, (who(match), stall))
            if group := re.match(_GROUP, text):  # the watchdog's last words repeat the timeout
                entry(_CAP, self._groups, (who(match), number), lambda: group["group"])
        elif new := _NEW_TIMEOUT.search(text):
            stall = _Stall(_rank(who(new)), int(new["member"]), None, "", None)
            self._limits.add(_CAP, self._stalls, (who(new), stall))
            entry(_CAP, self._groups, (who(new), None), lambda: new["group"])
        elif failed := _FAILED_AT.search(text):
            entry(_CAP, self._groups, (who(failed), int(failed["number"])), lambda: failed["group"])
        elif dumped := _DUMPED.search(text):
            key = dumped["group"], _rank(who(dumped))
            entry(_CAP, self._idle, key, lambda: max(int(dumped["last"]), 0))

    def report(self) -> list[dict[str, Any]]:
        """For each process group, the first call in which each of its ranks timed out."""
        return [self._group_report(group, stalls) for group, stalls in self._by_group().items()]

    def _by_group(self) -> dict[str | None, list[_Stall]]:
        # A timeout is printed again without the job's rank, as the exception that ends the process.
        named = {stall[1:] for who, stall in self._stalls if who[0] is not None}
        groups: dict[str | None, list[_Stall]] = defaultdict(list)
        for who, stall in sorted(self._stalls, key=lambda item: _order(item[1])):
            if who[0] is not None or stall[1:] not in named:
                groups[self._groups.get((who, stall.number))].append(stall)
        if None in groups and len(groups) == 2:  # an excerpt may name the group for some ranks only
            (group,) = (name for name in groups if name is not None)
            if _is_one_group([*groups[group], *groups[None]]):
                groups[group] += groups.pop(None)
        return groups

    def _group_report(self, group: str | None, stalls: list[_Stall]) -> dict[str, Any]:
        first: dict[int, _Stall] = {}
        for stall in sorted(stalls, key=_order):
            first.setdefault(stall.rank, stall)
        calls = defaultdict(list)
        for rank, stall in first.items():
            calls[stall.number, stall.name, stall.elements].append(rank)
        numbers = [s.number for s in first.values() if s.number and s.name not in _TRANSFERS]
        behind = defaultdict(list)
        for (name, rank), last in sorted(self._idle.items()):
            if name == group and rank not in first and last < min(numbers, default=0):
                behind[last].append(rank)
        return {
            "group": group,
            "several": not _is_one_group(stalls),
            "calls": [
                {"number": number, "name": name, "elements": elements, "ranks": ranks}
                for (number, name, elements), ranks in calls.items()
            ],
            "not_arrived": [{"last_call": last, "ranks": ranks} for last, ranks in behind.items()],
        }


def _order(stall: _Stall) -> tuple[int, int, str, int]:
    return stall.number or 0, stall.rank, stall.name, stall.elements or 0


def _rank(who: _Who) -> int:
    return who[1] if who[0] is None else who[0]


def _is_one_group(stalls: list[_Stall]) -> bool:
    """False if two ranks have one place in the group, or a rank has two places or two calls."""
    pairs = {(stall.rank, stall.member) for stall in stalls}
    calls = [(s.rank, s.number) for s in stalls if s.number and s.name not in _TRANSFERS]
    ranks, members = {rank for rank, _ in pairs}, {member for _, member in pairs}
    return len(pairs) == len(ranks) == len(members) and len(calls) == len(set(calls))


def verdict(groups: list[dict[str, Any]]) -> tuple[str, str] | None:
    """A conclusion's name and subject, if the report of `Watchdog` shows whose fault it was."""
    for group in groups:
        if sides := _disagreement(group):
            most, *others = sorted(sides, key=len, reverse=True)
            if len(most) == len(others[0]):
                return "other-call", "the ranks were in different calls"
            odd = [rank for side in others for rank in side]
            verb = "was" if len(odd) == 1 else "were"
            return "other-call", f"{spell_ranks(odd)} {verb} in another call than the others"
    for group in groups:
        if late := [rank for row in group["not_arrived"] for rank in row["ranks"]]:
            return "no-call", spell_ranks(late)
    return None


def _disagreement(group: dict[str, Any]) -> list[list[int]]:
    """The ranks on each side, at the first number under which they made different collectives."""
    by_number: dict[int | None, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for call in [] if group["several"] else group["calls"]:
        if call["name"] not in _TRANSFERS:
            size = call["elements"] if _SAME_SIZE.fullmatch(call["name"]) else None
            by_number[call["number"]][call["name"], size] += call["ranks"]
    return next(([*sides.values()] for sides in by_number.values() if len(sides) > 1), [])


def evidence(groups: list[dict[str, Any]], job_size: int) -> Iterator[str]:
    """The report of `Watchdog` in words."""
    for group in groups:
        where = "" if group["group"] is None else f" of process group {group['group']}"
        for call in group["calls"]:
            size = "" if call["elements"] is None else f" of {plural(call['elements'], 'element')}"
            number = (
                f", call {call['number']}{where}"
                if call["number"]
                else where.replace("of", "in", 1)
            )
            yield f"{spell_ranks(call['ranks'])}: {call['name'] or 'timed out'}{size}{number}"
        for row in group["not_arrived"]:
            yield f"{spell_ranks(row['ranks'])}: no call after call {row['last_call']}{where}"
        if group["group"] is None and _disagreement(group):
            yield "the log names no process group, and calls of different groups may differ"
        if group["several"]:
            yield "these are of several process groups, which the log does not tell apart"
    if [group["group"] for group in groups] in (["0"], [None]):  # the default group
        rows = [*groups[0]["calls"], *groups[0]["not_arrived"]]
        if silent := spell_gaps({rank for row in rows for rank in row["ranks"]}, job_size):
            yield f"no timeout is shown for {silent}"
