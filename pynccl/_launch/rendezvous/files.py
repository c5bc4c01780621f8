"""A meeting in a folder that all ranks share. Rank 0 is the chair.

Nothing here trusts a file for being there, since a crashed job may have left it. The chair
posts a fresh random word, which cards must bear in their names. Each card holds a fresh word of
its own, which the verdict must quote.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os

from ..._errors import Error
from ..._stopwatch import pauses, poll_until
from .meeting import (
    GRACE,
    LARGEST_CARD,
    LARGEST_VERDICT,
    MOST_OTHER_JOBS,
    TWO_JOBS,
    Card,
    Judge,
    Seat,
    accept,
    claimed_twice,
    decode,
    encode,
    judged,
    refusal,
)


class FileMeeting:
    def __init__(self, seat: Seat, folder: str) -> None:
        self._seat = seat
        self._folder = folder
        self._prefix = f"pynccl-{seat.token('files')}."
        self._word = os.urandom(8).hex()
        self._round = 0
        self._lock: int | None = None  # the chair's hold on the meeting
        self._guests: set[str] = set()  # chair: the files whose writers await the last verdict
        self._keep_until = 0.0  # chair: how long that verdict is kept for them
        self._card: str | None = None  # guest: the file that it has handed in
        self._visited: set[str] = set()  # guest: the other jobs with which it left a calling card

    def settle(self, card: Card, judge: Judge) -> Card:
        self._round += 1
        try:
            return accept(self._chair(card, judge) if self._seat.rank == 0 else self._attend(card))
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise Error(
                f"init: cannot use the rendezvous folder {self._folder!r}: {error}. "
                "rendezvous= or PYNCCL_RENDEZVOUS must name a folder that all ranks can write to."
            ) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._withdraw()
            for prefix in self._visited:
                self._remove(f"visitor.{self._word}", prefix)
            if self._lock is not None:
                # A guest takes its card back once it has read the verdict.
                left = self._keep_until - self._seat.now()
                poll_until(lambda: self._guests.isdisjoint(self._list()), left, longest_pause=0.05)
        if self._lock is not None:
            with contextlib.suppress(OSError):
                for name in self._list():
                    self._remove(name)
            os.close(self._lock)
            self._lock = None

    def _chair(self, own: Card, judge: Judge) -> Card:
        if self._lock is None:
            self._open()
        self._guests = set()
        try:
            verdict = judged(judge, self._collect(own))
        except BaseException as error:
            cause = error if isinstance(error, Error) else Error("init: rank 0 gave up")
            self._publish(refusal(cause))
            raise
        self._publish(verdict)
        return verdict

    def _open(self) -> None:
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        lock = os.open(self._path("lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno == errno.EWOULDBLOCK:  # anything else: a file system without locks
                os.close(lock)
                raise Error(
                    f"init: another rank 0 is waiting in {self._folder!r}. {TWO_JOBS}"
                ) from None
        self._lock = lock
        for name in set(self._list()) - {"lock"}:
            self._remove(name)
        self._write("chair", {"word": self._word} | self._seat.calling_card())

    def _collect(self, own: Card) -> list[Card]:
        seat, cards, pause = self._seat, {0: own}, pauses(0.1)
        start = f"card.{self._word}.{self._round}."
        visitors: set[str] = set()
        while True:
            for name in self._list():
                if name.startswith("visitor.") and name not in visitors:
                    visitors.add(name)
                    seat.notice(self._read(name, LARGEST_CARD) or {})
                if not name.startswith(start) or name in self._guests:
                    continue
                if (card := self._read(name, LARGEST_CARD)) is None:
                    continue
                self._guests.add(name)
                if (rank := seat.admit(card)) in cards:
                    raise claimed_twice(rank)
                if rank is not None:
                    cards[rank] = card
            if len(cards) == seat.size:
                return [cards[rank] for rank in range(seat.size)]
            if seat.remaining() <= 0:
                raise seat.timed_out(cards)
            pause()

    def _publish(self, verdict: Card) -> None:
        words = " ".join(name.rpartition(".")[2] for name in self._guests)
        self._write(f"verdict.{self._word}.{self._round}", verdict | {"for": words})
        # After a failure, a guest that does not take its card back may well be dead.
        failed = "error" in verdict
        self._keep_until = self._seat.now() + 0.5 if failed else self._seat.deadline + GRACE

    def _attend(self, card: Card) -> Card:
        seat, chair, pause = self._seat, None, pauses(0.1)
        while seat.remaining() > (0 if chair is None else -GRACE):
            names = self._list()  # listing also refreshes what NFS has cached about the folder
            word = (self._read("chair", LARGEST_CARD) or {}).get("word", "")
            if word.isalnum() and word != chair:
                self._withdraw()
                chair, self._card = word, f"card.{word}.{self._round}.{self._word}"
                self._write(self._card, card | seat.label())
            if (name := f"verdict.{chair}.{self._round}") in names:
                verdict = self._read(name, LARGEST_VERDICT) or {}
                if self._word in verdict.get("for", "").split():
                    self._withdraw()
                    return verdict
            if chair is None:
                self._visit_other_jobs()
            pause()
        if chair is not None:
            seat.other_jobs.clear()
        raise seat.found_no_chair(
            f"rank 0 did not answer in {self._folder!r}. Check that it called init(), and that "
            "all ranks see the same folder."
        )

    def _visit_other_jobs(self) -> None:
        """Trade calling cards with the chairs that are here, in case one is waiting for us."""
        for name in self._list("pynccl-"):
            token, _, kind = name.partition(".")
            prefix = f"pynccl-{token}."
            is_new = prefix != self._prefix and prefix not in self._visited
            if kind == "chair" and is_new and len(self._visited) < MOST_OTHER_JOBS:
                self._visited.add(prefix)
                self._seat.notice(self._read("chair", LARGEST_CARD, prefix) or {})
                self._write(f"visitor.{self._word}", self._seat.calling_card(), prefix)

    def _withdraw(self) -> None:
        if self._card is not None:
            self._remove(self._card)
            self._card = None

    # The files of this meeting, or of the one with another `prefix`

    def _path(self, name: str, prefix: str = "") -> str:
        return os.path.join(self._folder, (prefix or self._prefix) + name)

    def _list(self, prefix: str = "") -> list[str]:
        prefix = prefix or self._prefix
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def _read(self, name: str, largest: int, prefix: str = "") -> Card | None:
        try:
            descriptor = os.open(
                self._path(name, prefix), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            )
            with open(descriptor, "rb") as file:
                ours = os.fstat(descriptor).st_uid == os.geteuid()
                return decode(file.read(largest) or b"") if ours else None
        except OSError:
            return None

    def _write(self, name: str, card: Card, prefix: str = "") -> None:
        draft = self._path(f"draft.{self._word}")
        # A new chair may sweep a guest's draft away. The guest then sees its word and writes again.
        with contextlib.suppress(FileNotFoundError):
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(encode(card))
            os.replace(draft, self._path(name, prefix))

    def _remove(self, name: str, prefix: str = "") -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(name, prefix))
