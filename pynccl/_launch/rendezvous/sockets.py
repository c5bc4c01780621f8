"""A rendezvous over stream sockets. One rank is the server, and the others connect to it.

The server speaks first, so a client sends nothing to a program that merely holds the port. Over
TCP, neither says anything of the job before the other has passed the challenge of challenge.py.
Each message is a four-byte length and that much JSON.
"""

from __future__ import annotations

import contextlib
import errno
import math
import selectors
import socket

from ..._errors import CommTimeoutError, Error, PeerLostError, name_ranks
from ..._stopwatch import pauses
from ..processes import allow_descriptors
from . import secret
from .challenge import Challenge
from .endpoints import Endpoint
from .protocol import (
    GRACE,
    LARGEST_MESSAGE,
    LARGEST_REPLY,
    SERVER_TOKEN,
    TICK,
    Decide,
    Message,
    Participant,
    check_reply,
    claimed_twice,
    decode,
    encode,
    error_reply,
    reply_to,
)

# Connections beyond the job's size that may wait without having spoken. A rank has until this many
# newer ones have come to answer its challenge.
_MOST_UNIDENTIFIED = 512
_OUT_OF_RESOURCES = errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM


class _Link:
    """A connection that carries messages."""

    def __init__(self, connection: socket.socket, largest: int) -> None:
        self.socket = connection
        self.rank: int | None = None
        self.challenge: Challenge | None = None  # until the other end has passed it
        self._largest = largest
        self._data = bytearray()

    def send(self, message: Message) -> None:
        """A failure is left for the next read to find."""
        data = encode(message)
        self.socket.settimeout(GRACE)
        with contextlib.suppress(OSError):
            self.socket.sendall(len(data).to_bytes(4, "big") + data)

    def read(self, timeout: float) -> Message | None:
        """The next message, if it comes in time. Raises EOFError after a hang-up or nonsense."""
        self.socket.settimeout(timeout)
        while True:
            length = int.from_bytes(self._data[:4], "big") if len(self._data) >= 4 else 0
            if length > self._largest:
                raise EOFError
            if len(self._data) == 4 + length:
                message, self._data = decode(self._data[4:]), bytearray()
                if message is None:
                    raise EOFError
                return message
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

    def wait(self, participant: Participant, deadline: float) -> Message | None:
        while True:
            remaining = deadline - participant.now()
            message = self.read(min(max(remaining, 0), TICK))
            if message is not None or remaining <= 0:
                return message


class SocketRendezvous:
    def __init__(self, participant: Participant, endpoint: Endpoint) -> None:
        self._participant = participant
        self._endpoint = endpoint
        self._role: _Server | _Client | None = None

    def exchange(self, message: Message, decide: Decide) -> Message:
        if self._role is None:
            self._role = self._listen_or_connect()
        return check_reply(self._role.exchange(message, decide))

    def close(self) -> None:
        if self._role is not None:
            self._role.close()

    def _listen_or_connect(self) -> _Server | _Client:
        participant, endpoint, pause = self._participant, self._endpoint, pauses(0.1)
        # Among several ports, the one that refuses may be another user's, with ours yet to open.
        patience, give_up = 0 if endpoint.exclusive else GRACE, math.inf
        while True:
            if listener := endpoint.listen(participant):
                return _Server(participant, endpoint, listener)
            for connection, port in endpoint.connections(participant):
                link = _Link(connection, LARGEST_REPLY)
                with contextlib.ExitStack() as cleanup, contextlib.suppress(EOFError):
                    cleanup.callback(connection.close)
                    greeting = self._await_server(link)
                    if challenge := endpoint.challenge(participant, port):
                        if "challenge" not in greeting:
                            continue
                        link.send(challenge.response(greeting))
                        greeting = self._await_server(link)
                        if challenge.is_refusal(greeting):
                            give_up = min(give_up, participant.now() + patience)
                        if not challenge.is_proof(greeting):
                            continue
                    token, server_rank = greeting.get("token"), greeting.get("rank", "")
                    if token == participant.token(SERVER_TOKEN) and server_rank.isdecimal():
                        cleanup.pop_all()
                        return _Client(participant, link, int(server_rank))
                    if "title" in greeting:  # a server, but of another job
                        link.send(participant.job_info())
                        participant.note_other_job(greeting, warn=endpoint.exclusive)
            is_overdue = participant.remaining() <= 0
            if participant.now() >= give_up or (is_overdue and give_up < math.inf):
                raise Error(
                    f"init: rank {participant.rank} was refused at {endpoint}, because its secret, "
                    f"from {secret.source()}, is not that of {endpoint.server}. {secret.REMEDY}"
                )
            if is_overdue:
                raise participant.found_no_server(endpoint.no_server(participant), endpoint.server)
            pause()

    def _await_server(self, link: _Link) -> Message:
        """Empty if whatever listens there stays silent."""
        participant = self._participant
        limit = participant.now() + self._endpoint.greeting_timeout
        return link.wait(participant, min(limit, participant.deadline + GRACE)) or {}


class _Client:
    def __init__(self, participant: Participant, link: _Link, server_rank: int) -> None:
        self._participant = participant
        self._link = link
        self._server_rank = server_rank

    def exchange(self, message: Message, decide: Decide) -> Message:
        self._link.send(message | self._participant.header())
        try:
            reply = self._link.wait(self._participant, self._participant.deadline + GRACE)
        except EOFError:
            raise _left([self._server_rank]) from None
        if reply is None:
            raise CommTimeoutError(
                f"init timed out after {self._participant.timeout:g} s: rank {self._server_rank} "
                "arrived, but then stopped answering"
            )
        return reply

    def close(self) -> None:
        self._link.socket.close()


class _Server:
    def __init__(
        self, participant: Participant, endpoint: Endpoint, listener: socket.socket
    ) -> None:
        allow_descriptors(participant.size + _MOST_UNIDENTIFIED)
        self._participant = participant
        self._endpoint = endpoint
        self._listener = listener
        self._clients: dict[int, _Link] = {}
        self._unidentified: dict[socket.socket, _Link] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        listener.setblocking(False)

    def exchange(self, message: Message, decide: Decide) -> Message:
        try:
            reply = reply_to(decide, self._collect(message))
        except Error as error:
            reply = error_reply(error)
        # Free the address first: a client with its reply may be back at once for the next init.
        if self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()
        for link in self._clients.values():
            link.send(reply)
        for link in list(self._unidentified.values()):
            if "error" in reply and not link.challenge:  # a rank whose message is on its way
                link.send(reply)
            self._drop(link)
        return reply

    def close(self) -> None:
        self._selector.close()
        self._listener.close()
        for link in [*self._clients.values(), *self._unidentified.values()]:
            link.socket.close()

    def _collect(self, own: Message) -> list[Message]:
        participant = self._participant
        messages = {participant.rank: own}
        while len(messages) < participant.size:
            overdue = participant.remaining() <= 0
            ready = self._selector.select(min(max(participant.remaining(), 0), TICK))
            for key, _ in ready:
                if key.data is None:
                    self._greet()
                elif key.data.socket.fileno() >= 0:  # unless _greet has just dropped it
                    self._receive(key.data, messages)
            if overdue and len(messages) < participant.size:
                raise participant.timed_out(messages)
            if ready:
                continue
            if gone := self._endpoint.departed(set(range(participant.size)) - set(messages)):
                raise PeerLostError(
                    f"init: {name_ranks(gone)} exited without joining; every rank must call init()",
                    gone,
                )
        return [messages[rank] for rank in range(participant.size)]

    def _greet(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError as error:
            # Linux also reports here what went wrong with the new connection itself.
            if error.errno not in _OUT_OF_RESOURCES or self._drop_oldest_stranger():
                return
            raise Error(
                f"init: rank {self._participant.rank} cannot accept {self._participant.size} "
                f"ranks: {error}. Raise the limit on open files (`ulimit -n`)."
            ) from error
        if not self._endpoint.trusts(connection):
            connection.close()
            return
        most = self._participant.size + _MOST_UNIDENTIFIED
        is_full = len(self._unidentified) + len(self._clients) >= most
        if is_full and not self._drop_oldest_stranger():
            self._drop(next(iter(self._unidentified.values())))
        link = self._unidentified[connection] = _Link(connection, LARGEST_MESSAGE)
        self._selector.register(connection, selectors.EVENT_READ, link)
        port = 0 if connection.family == socket.AF_UNIX else self._listener.getsockname()[1]
        link.challenge = self._endpoint.challenge(self._participant, port)
        link.send(link.challenge.opening() if link.challenge else self._greeting())

    def _drop_oldest_stranger(self) -> bool:
        """Drop one that has not passed the challenge, if any. If that is a rank, it comes again."""
        link = next((each for each in self._unidentified.values() if each.challenge), None)
        if link is not None:
            self._drop(link)
        return link is not None

    def _greeting(self) -> Message:
        return {"token": self._participant.token(SERVER_TOKEN)} | self._participant.job_info()

    def _judge(self, link: _Link, answer: Message | None) -> None:
        if answer is not None and "proof" in answer:
            link.challenge = None
            link.send(answer | self._greeting())
            return
        if answer is not None:
            self._participant.refused = True
            link.send(answer)
        self._drop(link)

    def _receive(self, link: _Link, messages: dict[int, Message]) -> None:
        try:
            message = link.read(0)
        except EOFError:
            if link.rank is not None:
                raise _left([link.rank]) from None
            self._drop(link)
            return
        if message is None:
            return
        if link.challenge is not None:
            self._judge(link, link.challenge.judge(message))
            return
        if link.rank is None:
            rank = self._participant.identify(message)
            if rank is None:
                self._drop(link)
                self._participant.note_other_job(message, warn=self._endpoint.exclusive)
                return
            if rank in messages:
                raise claimed_twice(rank)
            link.rank = rank
            self._clients[rank] = self._unidentified.pop(link.socket)
        messages[link.rank] = message

    def _drop(self, link: _Link) -> None:
        self._selector.unregister(link.socket)
        del self._unidentified[link.socket]
        link.socket.close()


def _left(ranks: list[int]) -> PeerLostError:
    return PeerLostError(
        f"init: {name_ranks(ranks)} arrived, but died or gave up before the job had started", ranks
    )
