"""The endpoints of a socket rendezvous: a name on this machine, and a TCP address."""

from __future__ import annotations

import errno
import ipaddress
import math
import os
import select
import socket
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from ..._errors import Error
from .. import notices, slurm
from ..launchers import LOOPBACK, Job
from .challenge import Challenge
from .protocol import TICK, TWO_JOBS, Participant

_BACKLOG = 65535  # the kernel lowers it to its own limit
_CONNECT_SECONDS = 3.0
_SLURM_SECONDS = 15.0  # for its controller to answer, and again before it is asked anew

Address = tuple[Any, ...]  # as the socket module gives one: host, port and, for IPv6, two more


class Endpoint(Protocol):
    greeting_timeout: float  # a listener that is silent for longer is someone else's
    exclusive: bool  # whether it is strange to find another job there
    server: str  # who listens, for messages

    def listen(self, participant: Participant) -> socket.socket | None:
        """A listening socket, if this rank is to be the server."""

    def connections(self, participant: Participant) -> Iterator[tuple[socket.socket, int]]:
        """Connections to whatever listens where the server might, each with its port."""

    def trusts(self, connection: socket.socket) -> bool:
        """Whether the other end may be spoken to at all."""

    def challenge(self, participant: Participant, port: int) -> Challenge | None:
        """How the two ends of a connection to the server's `port` must prove themselves."""

    def departed(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that are known to have exited."""

    def no_server(self, participant: Participant) -> str:
        """Why this rank found nobody, for the timeout's error."""


class LocalEndpoint:
    """The first rank to arrive is the server, so it can name the missing even if rank 0 is one."""

    greeting_timeout = float("inf")
    exclusive = True
    server = "the first rank to arrive"

    def __init__(self, job: Job) -> None:
        self._job = job

    def _name(self, participant: Participant) -> bytes:
        return notices.local_name(participant.name, self._job.starter)

    def listen(self, participant: Participant) -> socket.socket | None:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(self._name(participant))
        except OSError as error:
            listener.close()
            if error.errno == errno.EADDRINUSE:
                return None
            raise Error(f"init: cannot open a local socket to meet the others: {error}") from error
        listener.listen(_BACKLOG)
        return listener

    def connections(self, participant: Participant) -> Iterator[tuple[socket.socket, int]]:
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        if connection.connect_ex(self._name(participant)) == 0 and self.trusts(connection):
            yield connection, 0
        else:
            connection.close()

    def trusts(self, connection: socket.socket) -> bool:
        return notices.is_our_user(connection)

    def challenge(self, participant: Participant, port: int) -> None:
        """The kernel has said who the other end is."""

    def departed(self, ranks: Iterable[int]) -> list[int]:
        if self._job.launcher != "pynccl run":
            return []
        return [rank for rank in ranks if notices.has_departed(self._job.key, rank)]

    def no_server(self, participant: Participant) -> str:
        return "the process that holds this job's local socket is stopped, or is another user's."


class TcpEndpoint:
    """Rank 0 is the server, on the first of `ports` that is free.

    With `everywhere` it listens on all its interfaces, since others may know it by another name.
    """

    server = "rank 0"

    def __init__(self, host: str, ports: range, *, everywhere: bool = False) -> None:
        self.host = host
        self.ports = ports
        self.exclusive = len(ports) == 1
        self.greeting_timeout = float("inf") if self.exclusive else 1.0
        self._everywhere = everywhere
        self._problem = "no answer"
        self._addresses: list[Address] = []

    def __str__(self) -> str:
        more = f"-{self.ports[-1]}" if len(self.ports) > 1 else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{host}:{self.ports[0]}{more}"

    def _is_server(self, participant: Participant) -> bool:
        return participant.rank == 0

    def listen(self, participant: Participant) -> socket.socket | None:
        if not self._is_server(participant):
            return None
        for port in self.ports:
            try:
                return self._listen_on(port)
            except OSError as error:
                problem = error
                if error.errno != errno.EADDRINUSE:
                    break
        remedy = "Name rank 0's own machine, in rendezvous= or PYNCCL_RENDEZVOUS."
        if problem.errno == errno.EADDRINUSE:
            remedy = f"Choose a free port with rendezvous= or PYNCCL_RENDEZVOUS. {TWO_JOBS}"
        raise Error(f"init: {self.server} cannot listen on {self}: {problem.strerror}. {remedy}")

    def _listen_on(self, port: int) -> socket.socket:
        try:
            address = ipaddress.ip_address("127.0.0.1" if self.host == "localhost" else self.host)
        except ValueError:
            address = None
        if address is None or self._everywhere:
            # A machine often resolves its own name to an address that the others cannot reach.
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            return socket.create_server(
                ("", port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
            )
        # This reads the interface in an address such as fe80::1%eth0, which bind() alone does not.
        family, *_, where = socket.getaddrinfo(str(address), port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(where, family=family, backlog=_BACKLOG)

    def connections(self, participant: Participant) -> Iterator[tuple[socket.socket, int]]:
        if not self._addresses:  # asked again and again, since a scheduler may register it late
            self._addresses = self._resolve(participant, self.host)
        if not self._addresses:
            self._note_unreachable(participant)
        for host, _, *scope in self._addresses:
            for port in self.ports:
                try:
                    connection = _connect(participant, (host, port, *scope))
                except OSError as error:
                    self._problem = error.strerror or str(error)
                    if error.errno == errno.ECONNREFUSED:
                        continue
                    self._note_unreachable(participant)
                    if len(self._addresses) > 1:  # each of its ports might take seconds to fail
                        break
                    continue
                # With no listener yet, the kernel can connect a socket to itself.
                if connection.getsockname()[:2] == (host, port):
                    connection.close()
                    continue
                self._problem = "another program or job answers there"
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                yield connection, port

    def _note_unreachable(self, participant: Participant) -> None:
        """The name does not resolve, or nothing answers at one of its addresses."""

    def _resolve(self, participant: Participant, host: str) -> list[Address]:
        addresses: list[Address] = []

        def ask() -> None:
            try:
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                addresses.extend(each[4] for each in found)
            except (OSError, UnicodeError) as error:
                self._problem = f"the name does not resolve: {error}"

        # On a thread, because a name server can take minutes.
        asker = threading.Thread(target=ask, name="pynccl-resolver", daemon=True)
        asker.start()
        asker.join(TICK)
        while asker.is_alive() and participant.remaining() > 0:
            asker.join(TICK)
        return list(addresses)

    def trusts(self, connection: socket.socket) -> bool:
        return True

    def challenge(self, participant: Participant, port: int) -> Challenge:
        return Challenge(participant.secret, participant.name, self.ports.index(port))

    def departed(self, ranks: Iterable[int]) -> list[int]:
        return []

    def no_server(self, participant: Participant) -> str:
        advice = "that this is its address, and that no firewall is in the way."
        if self.host in LOOPBACK:
            advice = f"and that it is on this machine, which is what {self.host} means."
        elif not self.exclusive:
            advice += " If rank 0 has MASTER_ADDR=localhost, give it this name instead."
        return (
            f"rank 0 did not arrive at {self} ({self._problem}). Check that it called init(), "
            + advice
        )


class SlurmEndpoint(TcpEndpoint):
    """The first task on a Slurm node is the server, whichever rank that is."""

    def __init__(self, node: str, ports: range, is_first_task: bool) -> None:
        super().__init__(node, ports, everywhere=True)
        self.server = f"the first task on {node}"
        self._is_first_task = is_first_task
        self._next_question = 0.0  # when Slurm may be asked for the node's address

    def _is_server(self, participant: Participant) -> bool:
        return self._is_first_task

    def _note_unreachable(self, participant: Participant) -> None:
        if participant.now() < self._next_question:
            return
        host = slurm.node_address(self.host, min(participant.remaining(), _SLURM_SECONDS))
        self._next_question = math.inf if host else participant.now() + _SLURM_SECONDS
        if host:
            found = self._resolve(participant, host)
            self._addresses = list(dict.fromkeys(found + self._addresses))

    def no_server(self, participant: Participant) -> str:
        return (
            f"{self.server} did not arrive at {self} ({self._problem}). Check that it called "
            "init(), and that no firewall is in the way. To meet elsewhere, set PYNCCL_RENDEZVOUS "
            "to tcp://HOST:PORT (rank 0's host) or file:///SHARED/FOLDER."
        )


def _connect(participant: Participant, address: Address) -> socket.socket:
    """In short waits, between which the stopwatch is read. A firewall may never answer."""
    connection = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
    try:
        connection.setblocking(False)
        code, poller = connection.connect_ex(address), select.poll()
        poller.register(connection, select.POLLOUT)
        limit = min(participant.deadline, participant.now() + _CONNECT_SECONDS)
        while code == errno.EINPROGRESS:
            if poller.poll(1000 * min(max(limit - participant.now(), 0.01), TICK)):
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            elif participant.now() >= limit:
                code = errno.ETIMEDOUT
        if code:
            raise OSError(code, os.strerror(code))
    except BaseException:
        connection.close()
        raise
    return connection
