"""A meeting over stream sockets. One rank is the chair, and the others connect to it.

The chair speaks first, so a guest sends nothing to a program that merely holds the port.
Each message is a four-byte length and that much JSON.
"""

from __future__ import annotations

import contextlib
import selectors
import socket

from ..._errors import CommTimeoutError, Error, PeerLostError, name_ranks
from ..._stopwatch import pauses
from ..processes import allow_descriptors
from .meeting import (
    GRACE,
    LARGEST_CARD,
    LARGEST_VERDICT,
    TICK,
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
from .places import Place

_MOST_STRANGERS = 64  # connections beyond the job's size that may wait without having spoken


class _Link:
    """A connection that carries cards."""

    def __init__(self, connection: socket.socket, largest: int) -> None:
        self.socket = connection
        self.rank: int | None = None
        self._largest = largest
        self._data = bytearray()

    def send(self, card: Card) -> None:
        """A failure is left for the next read to find."""
        data = encode(card)
        self.socket.settimeout(GRACE)
        with contextlib.suppress(OSError):
            self.socket.sendall(len(data).to_bytes(4, "big") + data)

    def read(self, timeout: float) -> Card | None:
        """The next card, if it comes in time. Raises EOFError after a hang-up or nonsense."""
        self.socket.settimeout(timeout)
        while True:
            length = int.from_bytes(self._data[:4], "big") if len(self._data) >= 4 else 0
            if length > self._largest:
                raise EOFError
            if len(self._data) == 4 + length:
                card, self._data = decode(self._data[4:]), bytearray()
                if card is None:
                    raise EOFError
                return card
            try:
                more = self.socket.recv(4 + length - len(self._data))
            except (BlockingIOError, TimeoutError):
                return None
            except OSError:
                more = b""
            if not more:
                raise EOFError
            self._data += more
            self.socket.settimeout(0)  # a slow drip must not stretch the wait

    def wait(self, seat: Seat, deadline: float) -> Card | None:
        while True:
            remaining = deadline - seat.now()
            card = self.read(min(max(remaining, 0), TICK))
            if card is not None or remaining <= 0:
                return card


class SocketMeeting:
    def __init__(self, seat: Seat, place: Place) -> None:
        self._seat = seat
        self._place = place
        self._role: _Chair | _Guest | None = None

    def settle(self, card: Card, judge: Judge) -> Card:
        if self._role is None:
            self._role = self._arrive()
        return accept(self._role.settle(card, judge))

    def close(self) -> None:
        if self._role is not None:
            self._role.close()

    def _arrive(self) -> _Chair | _Guest:
        seat, place, pause = self._seat, self._place, pauses(0.1)
        while True:
            if listener := place.listen(seat):
                return _Chair(seat, place, listener)
            for connection in place.connections(seat):
                link = _Link(connection, LARGEST_VERDICT)
                with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError):
                    cleanup.callback(connection.close)
                    limit = min(seat.deadline + GRACE, seat.now() + place.patience)
                    greeting = link.wait(seat, limit) or {}
                    chair = greeting.get("rank", "")
                    if greeting.get("token") == seat.token("chair") and chair.isdecimal():
                        cleanup.pop_all()
                        return _Guest(seat, link, int(chair))
                    if "title" in greeting:  # a chair, but of another job
                        link.send(seat.calling_card())
                        seat.notice(greeting, warn=place.exclusive)
            if seat.remaining() <= 0:
                raise seat.found_no_chair(place.no_chair(seat))
            pause()


class _Guest:
    def __init__(self, seat: Seat, link: _Link, chair: int) -> None:
        self._seat = seat
        self._link = link
        self._chair = chair

    def settle(self, card: Card, judge: Judge) -> Card:
        self._link.send(card | self._seat.label())
        try:
            verdict = self._link.wait(self._seat, self._seat.deadline + GRACE)
        except EOFError:
            raise _left([self._chair]) from None
        if verdict is None:
            raise CommTimeoutError(
                f"init timed out after {self._seat.timeout:g} s: rank {self._chair} arrived, "
                "but then stopped answering"
            )
        return verdict

    def close(self) -> None:
        self._link.socket.close()


class _Chair:
    def __init__(self, seat: Seat, place: Place, listener: socket.socket) -> None:
        allow_descriptors(seat.size + _MOST_STRANGERS)
        self._seat = seat
        self._place = place
        self._listener = listener
        self._guests: dict[int, _Link] = {}
        self._strangers: dict[socket.socket, _Link] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        listener.setblocking(False)

    def settle(self, card: Card, judge: Judge) -> Card:
        try:
            verdict = judged(judge, self._collect(card))
        except Error as error:
            verdict = refusal(error)
        # Free the address first: a guest with its verdict may be back at once for the next init.
        if self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()
        for link in self._guests.values():
            link.send(verdict)
        for link in list(self._strangers.values()):
            if "error" in verdict:  # it may be a rank whose card is still on its way
                link.send(verdict)
            self._drop(link)
        return verdict

    def close(self) -> None:
        self._selector.close()
        self._listener.close()
        for link in [*self._guests.values(), *self._strangers.values()]:
            link.socket.close()

    def _collect(self, own: Card) -> list[Card]:
        seat = self._seat
        cards = {seat.rank: own}
        while len(cards) < seat.size:
            overdue = seat.remaining() <= 0
            ready = self._selector.select(min(max(seat.remaining(), 0), TICK))
            for key, _ in ready:
                if key.data is None:
                    self._greet()
                elif key.data.socket.fileno() >= 0:  # unless _greet has just dropped it
                    self._hear(key.data, cards)
            if overdue and len(cards) < seat.size:
                raise seat.timed_out(cards)
            if not ready and (gone := self._place.departed(set(range(seat.size)) - set(cards))):
                raise PeerLostError(
                    f"init: {name_ranks(gone)} exited without joining; every rank must call init()",
                    gone,
                )
        return [cards[rank] for rank in range(seat.size)]

    def _greet(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            raise Error(
                f"init: rank {self._seat.rank} cannot accept {self._seat.size} ranks: {error}. "
                "Raise the limit on open files (`ulimit -n`)."
            ) from error
        if not self._place.trusts(connection):
            connection.close()
            return
        if len(self._strangers) + len(self._guests) >= self._seat.size + _MOST_STRANGERS:
            self._drop(next(iter(self._strangers.values())))
        link = self._strangers[connection] = _Link(connection, LARGEST_CARD)
        self._selector.register(connection, selectors.EVENT_READ, link)
        link.send({"token": self._seat.token("chair")} | self._seat.calling_card())

    def _hear(self, link: _Link, cards: dict[int, Card]) -> None:
        try:
            card = link.read(0)
        except EOFError:
            if link.rank is not None:
                raise _left([link.rank]) from None
            self._drop(link)
            return
        if card is None:
            return
        if link.rank is None:
            rank = self._seat.admit(card)
            if rank is None:
                self._drop(link)
                self._seat.notice(card, warn=self._place.exclusive)
                return
            if rank in cards:
                raise claimed_twice(rank)
            link.rank = rank
            self._guests[rank] = self._strangers.pop(link.socket)
        cards[link.rank] = card

    def _drop(self, link: _Link) -> None:
        self._selector.unregister(link.socket)
        del self._strangers[link.socket]
        link.socket.close()


def _left(ranks: list[int]) -> PeerLostError:
    return PeerLostError(
        f"init: {name_ranks(ranks)} arrived, but died or gave up before the job had started", ranks
    )
