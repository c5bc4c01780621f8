"""The two places for a socket meeting: a name on this machine, and a TCP address."""

from __future__ import annotations

import errno
import ipaddress
import socket
from collections.abc import Iterable, Iterator
from typing import Protocol

from ..._errors import Error
from .. import notices
from ..launchers import Job
from .meeting import TWO_JOBS, Seat

_BACKLOG = 65535  # the kernel lowers it to its own limit


class Place(Protocol):
    patience: float  # seconds after which a listener that has not greeted us is someone else's

    def listen(self, seat: Seat) -> socket.socket | None:
        """A listening socket, if it falls to this rank to chair the meeting."""

    def connections(self, seat: Seat) -> Iterator[socket.socket]:
        """Connections to whatever listens where the chair might."""

    def trusts(self, connection: socket.socket) -> bool: ...

    def departed(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that are known to have exited."""

    def no_chair(self, seat: Seat) -> str:
        """Why this rank found nobody, for the timeout's message."""


class LocalPlace:
    """The first rank to arrive is the chair, so it can name the missing even if rank 0 is one."""

    patience = float("inf")

    def __init__(self, job: Job) -> None:
        self._job = job

    def _name(self, seat: Seat) -> bytes:
        return notices.local_name(seat.name, self._job.starter)

    def listen(self, seat: Seat) -> socket.socket | None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._name(seat))
        except OSError as error:
            listener.close()
            if error.errno == errno.EADDRINUSE:
                return None
            raise Error(f"init: cannot open a local socket to meet the others: {error}") from error
        listener.listen(_BACKLOG)
        return listener

    def connections(self, seat: Seat) -> Iterator[socket.socket]:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if connection.connect_ex(self._name(seat)) == 0 and self.trusts(connection):
            yield connection
        else:
            connection.close()

    def trusts(self, connection: socket.socket) -> bool:
        return notices.is_our_user(connection)

    def departed(self, ranks: Iterable[int]) -> list[int]:
        if self._job.launcher != "pynccl run":
            return []
        return [rank for rank in ranks if notices.has_departed(self._job.key, rank)]

    def no_chair(self, seat: Seat) -> str:
        return "the process that holds this job's local socket is stopped, or is another user's."


class TcpPlace:
    """Rank 0 is the chair, on the first of `ports` that is free."""

    def __init__(self, host: str, ports: range) -> None:
        self.host = host
        self.ports = ports
        self.patience = 1.0 if len(ports) > 1 else float("inf")
        self._problem = "no answer"
        self._addresses: list[str] = []

    def __str__(self) -> str:
        more = f"-{self.ports[-1]}" if len(self.ports) > 1 else ""
        return f"{self.host}:{self.ports[0]}{more}"

    def listen(self, seat: Seat) -> socket.socket | None:
        if seat.rank != 0:
            return None
        for port in self.ports:
            try:
                return self._listen_on(port)
            except OSError as error:
                problem = error
                if error.errno != errno.EADDRINUSE:
                    break
        remedy = "The address must be that of rank 0's machine; PYNCCL_RENDEZVOUS sets it."
        if problem.errno == errno.EADDRINUSE:
            remedy = f"Choose a free port with PYNCCL_RENDEZVOUS. {TWO_JOBS}"
        raise Error(f"init: rank 0 cannot listen on {self}: {problem.strerror}. {remedy}")

    def _listen_on(self, port: int) -> socket.socket:
        try:
            address = ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            # A machine often resolves its own name to an address that the others cannot reach.
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(
                ("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
            )
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        return socket.create_server((str(address), port), family=family, backlog=_BACKLOG)

    def connections(self, seat: Seat) -> Iterator[socket.socket]:
        for port in self.ports:
            for address in self._resolve():
                try:
                    limit = min(max(seat.remaining(), 0.01), 3)
                    connection = socket.create_connection((address, port), limit)
                except OSError as error:
                    self._problem = error.strerror or str(error)
                    continue
                # With no listener yet, the kernel can connect a socket to itself.
                if connection.getsockname()[:2] == (address, port):
                    connection.close()
                    continue
                self._problem = "another program or job answers there"
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                yield connection

    def _resolve(self) -> list[str]:
        """Asks until there is an answer, since a scheduler may register the name late."""
        if not self._addresses:
            try:
                found = socket.getaddrinfo(self.host, None, type=socket.SOCK_STREAM)
                self._addresses = [str(each[4][0]) for each in found]
            except (OSError, UnicodeError) as error:
                self._problem = f"the name does not resolve: {error}"
        return self._addresses

    def trusts(self, connection: socket.socket) -> bool:
        return True

    def departed(self, ranks: Iterable[int]) -> list[int]:
        return []

    def no_chair(self, seat: Seat) -> str:
        return (
            f"rank 0 did not arrive at {self} ({self._problem}). Check that it called init(), "
            "that this is its address, and that no firewall is in the way."
        )
