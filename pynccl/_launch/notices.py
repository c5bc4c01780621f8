"""Local socket names, and the two notices that pass between our launchers and their ranks.

The names are in Linux's abstract namespace: they are not files, and vanish with their process.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid
_MOST_RANKS_NAMED = 64


def local_name(*parts: object) -> bytes:
    """Anyone can list these names, so they are digests that do not give the next one away."""
    digest = hashlib.sha256(ascii((os.geteuid(), *parts)).encode()).hexdigest()
    return f"\0pynccl-{digest[:32]}".encode()


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process id and user id at the other end, as the kernel knows them."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(credentials)
    return pid, user


def is_our_user(connection: socket.socket) -> bool:
    """Abstract sockets have no permissions, so each end has to check the other."""
    return peer_of(connection)[1] == os.geteuid()


def mark_departed(key: str, rank: int) -> socket.socket:
    """Launcher: while the result is open, ranks in init can see that `rank` will never come."""
    marker = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(OSError):  # without it they still have their deadline
        marker.bind(local_name(key, "departed", rank))
    return marker


def has_departed(key: str, rank: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(local_name(key, "departed", rank)) == 0


def report_follow_on(key: str, rank: int, lost: list[int]) -> None:
    """Rank: tell the launcher that this rank fails only because it lost others."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.settimeout(1)
        text = " ".join(map(str, [rank, *lost[:_MOST_RANKS_NAMED]]))
        sender.sendto(text.encode(), local_name(key, "follow-on"))


class FollowOnReceiver:
    """The launcher's end of `report_follow_on`."""

    def __init__(self, key: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.socket.setblocking(False)
        self.socket.bind(local_name(key, "follow-on"))

    def read(self) -> dict[int, list[int]]:
        """For each rank that has reported since the last call, the ranks that it lost."""
        reports: dict[int, list[int]] = {}
        while True:
            try:
                data, extras, _, _ = self.socket.recvmsg(1024, socket.CMSG_SPACE(_CREDENTIALS.size))
            except BlockingIOError:
                return reports
            words = data.split()
            ours = extras and _CREDENTIALS.unpack(extras[0][2])[1] == os.geteuid()
            if ours and words and all(word.isdigit() for word in words):
                reports[int(words[0])] = [int(word) for word in words[1:]]
