"""How ranks on different machines ask each other: short messages over TCP, on a thread of its own.

A message is its length, a signature of that, and then JSON with a signature of its own. The key
has travelled through the communicator itself, so only the job's ranks get an answer.

A rank also keeps one idle connection, to its *witness* on another machine, and sends a last byte on
it when it leaves. The kernel closes it without that byte only if the process has died. No trouble
with the network looks like that.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import fcntl
import hmac
import ipaddress
import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, TypeAlias, TypeVar

Address: TypeAlias = tuple[str, int]
Message: TypeAlias = dict[str, Any]
_T = TypeVar("_T")

MOST_BYTES = 16 << 20  # of one message
PATIENCE = 2.0  # seconds for one question and its answer
_LONGEST_JOB = 15.0
_MOST_CLIENTS = 32  # each takes a descriptor
_SIGNATURE_BYTES = 32
_SIOCGIFADDR = 0x8915
_LAST_RESORT = ("docker", "lo", "virbr")


class Contact(NamedTuple):
    address: Address
    witness: Address  # of the rank that would know if this one had died


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _interfaces() -> list[tuple[str, str]]:
    """Names and addresses. IPv4 comes first, and an IPv6 address must be valid beyond its link."""
    found = []
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found.append((name, socket.inet_ntoa(answer[20:24])))
    with contextlib.suppress(FileNotFoundError), open("/proc/net/if_inet6") as table:
        for digits, *_, name in map(str.split, table):
            if not (address := ipaddress.IPv6Address(int(digits, 16))).is_link_local:
                found.append((name, str(address)))
    return found


def own_address() -> str:
    """This machine's address, on the interface that NCCL would take to start."""
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    names, exact = setting.lstrip("^=").split(","), "=" in setting[:2]
    found: dict[str, str] = {}
    for name, address in _interfaces():
        named = name in names if exact else name.startswith(tuple(names))
        if named != setting.startswith("^"):
            found.setdefault(name, address)
    if not found:
        raise OSError(f"no interface has an address and fits NCCL_SOCKET_IFNAME={setting}")
    return found[
        min(found, key=lambda name: (name.startswith(_LAST_RESORT), name == "lo", name[:2] != "ib"))
    ]


class Relay:
    def __init__(self, host: str, key: bytes, answer: Callable[[Message], Message]) -> None:
        self._key, self._answer = key, answer
        self._clients: dict[asyncio.StreamWriter, None] = {}  # the oldest first
        self._dead: set[Address] = set()  # of the ranks that this one is the witness of
        self._to_witness: socket.socket | None = None
        self._listener = socket.create_server((host, 0), family=_family(host), backlog=1024)
        self.address: Address = self._listener.getsockname()[:2]
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="pynccl-watch", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        async def serve() -> None:
            server = await asyncio.start_server(self._serve, sock=self._listener, backlog=8)
            self._listener.listen(1024)  # asyncio accepts as many at once as its own backlog
            await self._stop.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    def close(self) -> None:
        if self._to_witness is not None:
            with self._to_witness, contextlib.suppress(OSError):
                self._to_witness.send(b"\0", socket.MSG_NOSIGNAL)
        self._loop.call_soon_threadsafe(self._stop.set)
        if not self._is_here():
            self._thread.join(PATIENCE)

    def disown(self) -> None:
        """In a forked child, whose copies of the sockets would hide its parent's death."""
        self._listener.close()
        if self._to_witness is not None:
            self._to_witness.close()

    def start(self, job: Coroutine[Any, Any, object]) -> Callable[[], object]:
        """Run it on the relay's thread. Returns the function that cancels it."""
        return asyncio.run_coroutine_threadsafe(job, self._loop).cancel

    def run(self, job: Coroutine[Any, Any, _T], otherwise: _T) -> _T:
        """The same, and wait for it, unless it takes too long or the relay is closed."""
        try:
            future = asyncio.run_coroutine_threadsafe(job, self._loop)
        except RuntimeError:
            job.close()
            return otherwise
        try:
            return future.result(0 if self._is_here() else _LONGEST_JOB)
        except (TimeoutError, concurrent.futures.CancelledError):
            return otherwise

    def _is_here(self) -> bool:
        """The collector can run a user's finalizer on any thread, and that can close."""
        return threading.get_ident() == self._thread.ident

    def _sign(self, data: bytes) -> bytes:
        return hmac.digest(self._key, data, "sha256")

    def _encode(self, message: Message) -> bytes:
        body = json.dumps(message, separators=(",", ":")).encode()
        length = len(body).to_bytes(4)
        return length + self._sign(length) + body + self._sign(body)

    async def _signed(self, reader: asyncio.StreamReader, length: int) -> bytes:
        data = await reader.readexactly(length)
        if not hmac.compare_digest(await reader.readexactly(_SIGNATURE_BYTES), self._sign(data)):
            raise ConnectionAbortedError("it is not of this job")
        return data

    async def _receive(self, reader: asyncio.StreamReader) -> Message:
        length = int.from_bytes(await self._signed(reader, 4))
        if length > MOST_BYTES:
            raise ConnectionAbortedError("the message is too long")
        return dict(json.loads(await self._signed(reader, length)))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python before 3.12 prints a traceback for a handler that ends by being cancelled.
        ends = OSError, EOFError, asyncio.CancelledError
        if len(self._clients) >= _MOST_CLIENTS:  # a rank asks at once, so the oldest is idle
            self._clients.pop(oldest := next(iter(self._clients)))
            oldest.close()
        self._clients[writer] = None
        with contextlib.closing(writer), contextlib.suppress(*ends):
            async with asyncio.timeout(PATIENCE):
                question = await self._receive(reader)
                if "witness" not in question:
                    writer.write(self._encode(self._reply(question)))
                    await writer.drain()
            self._clients.pop(writer, None)
            # The end of a connection that was closed here, to make room, says nothing.
            if "witness" in question and not await reader.read(1) and not writer.is_closing():
                self._dead.add(tuple(question["witness"]))
        self._clients.pop(writer, None)

    def _reply(self, question: Message) -> Message:
        if "has_died" in question:
            return {"has_died": tuple(question["has_died"]) in self._dead}
        return self._answer(question)

    async def call_witness(self, address: Address) -> None:
        self._to_witness = connection = socket.socket(_family(address[0]))
        connection.setblocking(False)
        async with asyncio.timeout(2 * PATIENCE):
            await self._loop.sock_connect(connection, address)
            await self._loop.sock_sendall(connection, self._encode({"witness": self.address}))

    async def ask(self, address: Address, question: Message, seconds: float = PATIENCE) -> Message:
        """Raises ConnectionRefusedError if nobody listens, and OSError for any other trouble."""
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection(*address)
            with contextlib.closing(writer):
                writer.write(self._encode(question))
                try:
                    return await self._receive(reader)
                except EOFError:
                    raise ConnectionResetError("it closed the connection") from None
