"""A rendezvous in a folder that all ranks share. Rank 0 is the server.

Nothing here trusts a file for being there, since a crashed job may have left it. The server
writes a fresh nonce, which the names of the messages' files must contain. Each name also has the
client's own nonce, which the reply must quote.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os

from ..._errors import Error
from ..._stopwatch import pauses, poll_until
from .protocol import (
    GRACE,
    LARGEST_MESSAGE,
    LARGEST_REPLY,
    MOST_OTHER_JOBS,
    TWO_JOBS,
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

# How the names of the files begin. Like the tokens, they are the same in every release.
_SERVER_FILE = "chair"
_MESSAGE_FILE = "card."
_REPLY_FILE = "verdict."
_OTHER_JOB_FILE = "visitor."


class FileRendezvous:
    def __init__(self, participant: Participant, folder: str) -> None:
        self._participant = participant
        self._folder = folder
        self._prefix = f"pynccl-{participant.token('files')}."
        self._nonce = os.urandom(8).hex()
        self._round = 0
        self._lock: int | None = None  # server: the descriptor of the lock file
        self._clients: set[str] = set()  # server: the files whose writers await the last reply
        self._keep_until = 0.0  # server: how long that reply is kept for them
        self._message_file: str | None = None  # client: the file that it has written
        self._contacted: set[str] = set()  # client: the other jobs that have its `job_info`

    def exchange(self, message: Message, decide: Decide) -> Message:
        self._round += 1
        try:
            if self._participant.rank == 0:
                return check_reply(self._serve(message, decide))
            return check_reply(self._request(message))
        except OSError as error:
            if isinstance(error, Error):
                raise
            raise Error(
                f"init: cannot use the rendezvous folder {self._folder!r}: {error}. "
                "rendezvous= or PYNCCL_RENDEZVOUS must name a folder that all ranks can write to."
            ) from error

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._remove_message()
            for prefix in self._contacted:
                self._remove(_OTHER_JOB_FILE + self._nonce, prefix)
            if self._lock is not None:
                # A client removes its message once it has read the reply.
                left = self._keep_until - self._participant.now()
                poll_until(lambda: self._clients.isdisjoint(self._list()), left, longest_pause=0.05)
        if self._lock is not None:
            with contextlib.suppress(OSError):
                for name in self._list():
                    self._remove(name)
            os.close(self._lock)
            self._lock = None

    def _serve(self, own: Message, decide: Decide) -> Message:
        if self._lock is None:
            self._open()
        self._clients = set()
        try:
            reply = reply_to(decide, self._collect(own))
        except BaseException as error:
            cause = error if isinstance(error, Error) else Error("init: rank 0 gave up")
            self._publish(error_reply(cause))
            raise
        self._publish(reply)
        return reply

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
        self._write(_SERVER_FILE, {"word": self._nonce} | self._participant.job_info())

    def _collect(self, own: Message) -> list[Message]:
        participant, messages, pause = self._participant, {0: own}, pauses(0.1)
        start = f"{_MESSAGE_FILE}{self._nonce}.{self._round}."
        other_jobs: set[str] = set()
        while True:
            for name in self._list():
                if name.startswith(_OTHER_JOB_FILE) and name not in other_jobs:
                    other_jobs.add(name)
                    participant.note_other_job(self._read(name, LARGEST_MESSAGE) or {})
                if not name.startswith(start) or name in self._clients:
                    continue
                if (message := self._read(name, LARGEST_MESSAGE)) is None:
                    continue
                self._clients.add(name)
                if (rank := participant.identify(message)) in messages:
                    raise claimed_twice(rank)
                if rank is not None:
                    messages[rank] = message
            if len(messages) == participant.size:
                return [messages[rank] for rank in range(participant.size)]
            if participant.remaining() <= 0:
                raise participant.timed_out(messages)
            pause()

    def _publish(self, reply: Message) -> None:
        nonces = " ".join(name.rpartition(".")[2] for name in self._clients)
        self._write(f"{_REPLY_FILE}{self._nonce}.{self._round}", reply | {"for": nonces})
        # After a failure, a client that does not remove its message may well be dead.
        now, deadline = self._participant.now(), self._participant.deadline
        self._keep_until = now + 0.5 if "error" in reply else deadline + GRACE

    def _request(self, message: Message) -> Message:
        participant, server_nonce, pause = self._participant, None, pauses(0.1)
        while participant.remaining() > (0 if server_nonce is None else -GRACE):
            names = self._list()  # listing also refreshes what NFS has cached about the folder
            nonce = (self._read(_SERVER_FILE, LARGEST_MESSAGE) or {}).get("word", "")
            if nonce.isalnum() and nonce != server_nonce:
                self._remove_message()
                server_nonce = nonce
                self._message_file = f"{_MESSAGE_FILE}{nonce}.{self._round}.{self._nonce}"
                self._write(self._message_file, message | participant.header())
            if (name := f"{_REPLY_FILE}{server_nonce}.{self._round}") in names:
                reply = self._read(name, LARGEST_REPLY) or {}
                if self._nonce in reply.get("for", "").split():
                    self._remove_message()
                    return reply
            if server_nonce is None:
                self._contact_other_jobs()
            pause()
        if server_nonce is not None:
            participant.other_jobs.clear()
        raise participant.found_no_server(
            f"rank 0 did not answer in {self._folder!r}. Check that it called init(), and that "
            "all ranks see the same folder."
        )

    def _contact_other_jobs(self) -> None:
        """Exchange `job_info` with the servers that are here, in case one is waiting for us."""
        for name in self._list("pynccl-"):
            token, _, kind = name.partition(".")
            prefix = f"pynccl-{token}."
            is_new = prefix != self._prefix and prefix not in self._contacted
            if kind == _SERVER_FILE and is_new and len(self._contacted) < MOST_OTHER_JOBS:
                self._contacted.add(prefix)
                theirs = self._read(_SERVER_FILE, LARGEST_MESSAGE, prefix)
                self._participant.note_other_job(theirs or {})
                self._write(_OTHER_JOB_FILE + self._nonce, self._participant.job_info(), prefix)

    def _remove_message(self) -> None:
        if self._message_file is not None:
            self._remove(self._message_file)
            self._message_file = None

    # The files of this rendezvous, or of the one with another `prefix`

    def _path(self, name: str, prefix: str = "") -> str:
        return os.path.join(self._folder, (prefix or self._prefix) + name)

    def _list(self, prefix: str = "") -> list[str]:
        prefix = prefix or self._prefix
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    def _read(self, name: str, largest: int, prefix: str = "") -> Message | None:
        try:
            descriptor = os.open(
                self._path(name, prefix), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            )
            with open(descriptor, "rb") as file:
                ours = os.fstat(descriptor).st_uid == os.geteuid()
                return decode(file.read(largest) or b"") if ours else None
        except OSError:
            return None

    def _write(self, name: str, message: Message, prefix: str = "") -> None:
        draft = self._path(f"draft.{self._nonce}")
        # A new server may remove a client's draft. The client then sees its nonce and writes again.
        with contextlib.suppress(FileNotFoundError):
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(encode(message))
            os.replace(draft, self._path(name, prefix))

    def _remove(self, name: str, prefix: str = "") -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(name, prefix))
