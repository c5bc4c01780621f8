"""What every kind of meeting shares: cards, verdicts, and how they are written down."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable
from typing import Protocol

from ..._errors import CommTimeoutError, Error, MismatchError, PeerLostError, name_ranks
from ..._stopwatch import Stopwatch

Card = dict[str, str]
Judge = Callable[[list[Card]], Card]

LARGEST_CARD = 32 * 1024
LARGEST_VERDICT = 4 * 1024 * 1024
GRACE = 2.0  # how long after its deadline a rank still listens for the list of missing ranks
TICK = 0.2  # the longest sleep, so that a signal which another thread caught is handled soon
MOST_OTHER_JOBS = 4  # that a message names

_ERRORS = {kind.__name__: kind for kind in (Error, MismatchError, CommTimeoutError, PeerLostError)}


class Meeting(Protocol):
    def settle(self, card: Card, judge: Judge) -> Card:
        """Hand in `card`. One rank calls `judge` with all cards, in rank order.

        Every rank returns what the judge returned, or raises the pynccl.Error that it raised.
        """

    def close(self) -> None: ...


class Alone:
    """The meeting of a job with one rank."""

    def settle(self, card: Card, judge: Judge) -> Card:
        return judge([card])

    def close(self) -> None:
        pass


class Seat:
    """One rank's part in one meeting. The deadline covers all of its rounds.

    Only ranks with the same `name` meet. `title` describes it to anyone, without giving it away.
    """

    def __init__(
        self, rank: int, size: int, timeout: float, name: str = "", title: str = ""
    ) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.name = name
        self.title = title
        self.other_jobs: list[str] = []  # who else was seen at the meeting's place
        self._stopwatch = Stopwatch()
        self.deadline = timeout  # as `now` tells the time

    def now(self) -> float:
        """Seconds since the meeting began. A wait must ask at least once a TICK."""
        return self._stopwatch.read()

    def remaining(self) -> float:
        return self.deadline - self.now()

    def calling_card(self) -> Card:
        """What a rank tells one of another job, so that both can say why they do not meet."""
        return {"title": self.title, "rank": str(self.rank), "size": str(self.size)}

    def notice(self, card: Card, *, warn: bool = False) -> None:
        """Remember the calling card of another job's rank, which may have a right to be here."""
        if not all(name in card for name in ("title", "rank", "size")):
            return
        who = f"rank {card['rank'][:10]} of {card['size'][:10]} with {card['title'][:300]}"
        who = printable(who.replace("\n", " "))
        if who not in self.other_jobs and len(self.other_jobs) < MOST_OTHER_JOBS:
            self.other_jobs.append(who)
            if warn and len(self.other_jobs) == 1:
                warnings.warn(f"init goes on waiting. {self.clash()}", RuntimeWarning, stacklevel=2)

    def clash(self) -> str:
        return (
            f"Rank {self.rank} of {self.size} came with {self.title}, and found "
            f"{'; '.join(self.other_jobs)}. Ranks meet only if these are the same. To join "
            "ranks that were started apart, pass rank=, size=, rendezvous= and one job= to all."
        )

    def found_no_chair(self, why: str) -> CommTimeoutError:
        why = f"rank 0 of this job did not arrive. {self.clash()}" if self.other_jobs else why
        return CommTimeoutError(
            f"init timed out after {self.timeout:g} s on rank {self.rank} of {self.size}: {why}"
        )

    def token(self, purpose: str) -> str:
        """Known to the ranks of this init of this job, and different for any other."""
        return hashlib.sha256(ascii((purpose, self.name)).encode()).hexdigest()[:32]

    def label(self) -> Card:
        """What a card carries so that the chair, who collects them, knows whose it is."""
        return {
            "token": self.token("guest"),
            "rank": str(self.rank),
            "size": str(self.size),
            "timeout": str(self.timeout),
            "remaining": str(self.remaining()),
        }

    def admit(self, card: Card) -> int | None:
        """Chair: the rank on a card, or None for a stray. The earliest deadline becomes ours."""
        try:
            rank, size = int(card["rank"]), int(card["size"])
            timeout, remaining = float(card["timeout"]), float(card["remaining"])
        except (KeyError, ValueError):
            return None
        if card.get("token") != self.token("guest") or not 0 <= rank < size:
            return None
        if size != self.size:
            raise MismatchError(
                f"init: rank {self.rank} expects {self.size} ranks, but rank {rank} expects "
                f"{size}. {TWO_JOBS}"
            )
        if remaining < self.remaining():
            self.deadline, self.timeout = self.now() + remaining, timeout
        return rank

    def timed_out(self, present: Iterable[int]) -> CommTimeoutError:
        came = set(present)
        missing = set(range(self.size)) - came
        clash = f"{self.clash()} " if self.other_jobs else ""
        return CommTimeoutError(
            f"init timed out after {self.timeout:g} s: {name_ranks(missing)} of {self.size} did "
            f"not arrive ({name_ranks(came)} did). {clash}Every rank must call init(); if they are "
            "only slow to start, raise timeout= or PYNCCL_TIMEOUT."
        )


TWO_JOBS = (
    "If two jobs use one rendezvous address, give each its own, or its own job= or PYNCCL_JOB."
)


def claimed_twice(rank: int) -> Error:
    return Error(f"init: two processes both say that they are rank {rank}. {TWO_JOBS}")


def encode(card: Card) -> bytes:
    return json.dumps(card).encode()


def decode(data: bytes | bytearray) -> Card | None:
    """The card in `data`, or None if it is anything but a flat JSON object of strings."""
    try:
        card = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(card, dict) or not all(isinstance(each, str) for each in card.values()):
        return None
    return card


def judged(judge: Judge, cards: list[Card]) -> Card:
    """The verdict to send, which may stand for an error."""
    try:
        return judge(cards)
    except Error as error:
        return refusal(error)
    except KeyError as error:
        return refusal(Error(f"init: a rank did not send {error}; is pynccl the same on all?"))


def refusal(error: Error) -> Card:
    lost = error.ranks if isinstance(error, PeerLostError) else []
    return {"error": type(error).__name__, "text": str(error), "lost": " ".join(map(str, lost))}


def printable(text: str) -> str:
    """For text that quotes other machines, and is about to be shown on a terminal."""
    return "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text
    )


def accept(verdict: Card) -> Card:
    """Return the verdict, or raise the error that it stands for."""
    if "error" not in verdict:
        return verdict
    text = printable(verdict.get("text", ""))
    kind = _ERRORS.get(verdict["error"], Error)
    if kind is PeerLostError:
        lost = [int(word) for word in verdict.get("lost", "").split() if word.isdecimal()]
        raise PeerLostError(text, lost)
    raise kind(text)
