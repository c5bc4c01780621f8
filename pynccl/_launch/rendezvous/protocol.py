"""What every kind of rendezvous shares.

It goes in rounds. In each, one rank, the server, collects a message from all the others, its
clients, and sends them all the same reply. Both are flat JSON objects of strings.
"""

from __future__ import annotations

import hashlib
import hmac
import json
import warnings
from collections.abc import Callable, Iterable
from typing import Protocol

from ..._errors import CommTimeoutError, Error, MismatchError, PeerLostError, name_ranks
from ..._stopwatch import Stopwatch
from .secret import REMEDY

Message = dict[str, str]
Decide = Callable[[list[Message]], Message]  # from all ranks' messages to the reply

LARGEST_MESSAGE = 32 * 1024
LARGEST_REPLY = 4 * 1024 * 1024
GRACE = 2.0  # how long after its deadline a rank still listens for the list of missing ranks
TICK = 0.2  # the longest sleep, so that a signal which another thread caught is handled soon
MOST_OTHER_JOBS = 4  # that an error names

# What the two tokens are derived from. These strings are the same in every release, so that ranks
# of different releases get far enough to be told that they differ.
SERVER_TOKEN, _CLIENT_TOKEN = "chair", "guest"

_ERRORS = {kind.__name__: kind for kind in (Error, MismatchError, CommTimeoutError, PeerLostError)}


class Rendezvous(Protocol):
    def exchange(self, message: Message, decide: Decide) -> Message:
        """Send `message`. One rank calls `decide` with all messages, in rank order.

        Every rank returns what that returned, or raises the pynccl.Error that it raised.
        """

    def close(self) -> None: ...


class SingleRank:
    """The rendezvous of a job with one rank."""

    def exchange(self, message: Message, decide: Decide) -> Message:
        return decide([message])

    def close(self) -> None:
        pass


class Participant:
    """One rank's part in one rendezvous. The deadline covers all of its rounds.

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
        self.secret = b""  # set where the ranks meet over TCP
        self.other_jobs: list[str] = []  # who else was seen at the same endpoint or folder
        self.refused = False  # someone has come with this name, but another secret
        self._stopwatch = Stopwatch()
        self.deadline = timeout  # as `now` tells the time

    def now(self) -> float:
        """Seconds since the rendezvous began. A wait must ask at least once a TICK."""
        return self._stopwatch.read()

    def remaining(self) -> float:
        return self.deadline - self.now()

    def job_info(self) -> Message:
        """What a rank tells one of another job, so that both can say why they do not meet."""
        return {"title": self.title, "rank": str(self.rank), "size": str(self.size)}

    def note_other_job(self, message: Message, *, warn: bool = False) -> None:
        """Remember the `job_info` of another job's rank, which may have a right to be here."""
        if not all(name in message for name in ("title", "rank", "size")):
            return
        who = f"rank {message['rank'][:10]} of {message['size'][:10]} with {message['title'][:300]}"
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

    def found_no_server(self, why: str, server: str = "rank 0") -> CommTimeoutError:
        why = f"{server} of this job did not arrive. {self.clash()}" if self.other_jobs else why
        return CommTimeoutError(
            f"init timed out after {self.timeout:g} s on rank {self.rank} of {self.size}: {why}"
        )

    def token(self, purpose: str) -> str:
        """Known to the ranks of this init of this job, and different for any other.

        A job's name can be guessed. So that a proof which was passed on to another of the user's
        jobs admits nobody there, the token too takes the secret to work out.
        """
        text = ascii((purpose, self.name)).encode()
        digest = hmac.new(self.secret, text, "sha256") if self.secret else hashlib.sha256(text)
        return digest.hexdigest()[:32]

    def header(self) -> Message:
        """The entries that tell the server whose message this is."""
        return {
            "token": self.token(_CLIENT_TOKEN),
            "rank": str(self.rank),
            "size": str(self.size),
            "timeout": str(self.timeout),
            "remaining": str(self.remaining()),
        }

    def identify(self, message: Message) -> int | None:
        """Server: a message's rank, or None for a stray. The earliest deadline becomes ours."""
        try:
            rank, size = int(message["rank"]), int(message["size"])
            timeout, remaining = float(message["timeout"]), float(message["remaining"])
        except (KeyError, ValueError):
            return None
        if message.get("token") != self.token(_CLIENT_TOKEN) or not 0 <= rank < size:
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
        if self.refused:
            clash += f"A process of this job's name was refused, for another secret. {REMEDY} "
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


def encode(message: Message) -> bytes:
    return json.dumps(message).encode()


def decode(data: bytes | bytearray) -> Message | None:
    """The message in `data`, or None if it is anything but a flat JSON object of strings."""
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(message, dict) or not all(isinstance(each, str) for each in message.values()):
        return None
    return message


def reply_to(decide: Decide, messages: list[Message]) -> Message:
    """The reply to send, which may stand for an error."""
    try:
        return decide(messages)
    except Error as error:
        return error_reply(error)
    except KeyError as error:
        return error_reply(Error(f"init: a rank did not send {error}; is pynccl the same on all?"))


def error_reply(error: Error) -> Message:
    lost = error.ranks if isinstance(error, PeerLostError) else []
    return {"error": type(error).__name__, "text": str(error), "lost": " ".join(map(str, lost))}


def printable(text: str) -> str:
    """For text that quotes other machines, and is about to be shown on a terminal."""
    return "".join(
        each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text
    )


def check_reply(reply: Message) -> Message:
    """Return the reply, or raise the error that it stands for."""
    if "error" not in reply:
        return reply
    text = printable(reply.get("text", ""))
    kind = _ERRORS.get(reply["error"], Error)
    if kind is PeerLostError:
        lost = [int(word) for word in reply.get("lost", "").split() if word.isdecimal()]
        raise PeerLostError(text, lost)
    raise kind(text)
