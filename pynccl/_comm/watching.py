"""Setting up the watch of _watch/. The ranks of a job all end up with the same kind."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from .._plans.dtypes import NDArray
from .._plans.signature import Signature
from .._watch.hall import Hall, new_file
from .._watch.watcher import Patience, Watcher
from .call import gather_own
from .member import Member

_OFFER = np.dtype([("pid", np.int64), ("file", np.int64), ("key", np.uint8, 32)])
_ADDRESS = np.dtype([("host", "S16"), ("port", np.int64)])
_WITHOUT = (
    "The job runs all the same, but only its deadline ends a wait for such a rank if it is lost or "
    "in another call. PYNCCL_WATCH=0 turns the watch off, and this warning with it."
)
_FAR, _ALL = 1, 2  # which ranks cannot be watched: those of other machines, or any


def _share(member: Member, mine: object, dtype: DTypeLike) -> NDArray:
    table: NDArray = gather_own(member, np.array(mine, dtype), Signature("init", internal=True))
    return table


@contextlib.contextmanager
def _file() -> Iterator[int]:
    descriptor = new_file()
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _watcher(member: Member, hall: Hall) -> Watcher:
    origin = repr((int(member.facts["job"][0]), member.lineage))
    key = int.from_bytes(hashlib.blake2b(origin.encode(), digest_size=8).digest())
    patience = Patience(member.options.warn_after, member.timeout)
    return Watcher(hall, key, member.rank, member.facts["space"], member.names, patience)


def _warn(member: Member, reason: object, unseen: int = _ALL) -> None:
    others = "the other ranks" + " across machines" * (unseen == _FAR)
    text = f"{member.names.own(member.rank)} cannot watch {others}: {reason}. {_WITHOUT}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def watch_job(member: Member) -> None:
    """The ranks of a new job exchange what they need. Whatever fails, they stay in step."""
    facts = member.facts
    troubles: dict[int, str] = {}
    if member.size == 1 or not member.options.handshake or not facts["watch"].all():
        return

    @contextlib.contextmanager
    def attempt(or_unseen: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            troubles.setdefault(or_unseen, str(error))

    here, file = facts["space"] == facts["space"][member.rank], -1
    hall = watcher = None
    with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_agreed:
        with attempt(_ALL):
            file = always.enter_context(_file())
        offers = _share(member, (os.getpid(), file, list(secrets.token_bytes(32))), _OFFER)
        pid, file, _ = offers[here][0].tolist()
        with attempt(_ALL):
            hall = Hall(pid, file, member.size, int(here.sum()))
            unless_agreed.callback(hall.leave)
        if not here.all():
            address, one_network = ("", 0), len(set(facts["reach"].tolist())) == 1
            with attempt(_FAR):
                if hall is not None:
                    address = hall.listen(offers["key"][0].tobytes(), on_loopback=one_network)
            addresses = _share(member, address, _ADDRESS).tolist()
            if hall is not None and all(port for _, port in addresses):
                hall.addresses = [(host.decode(), port) for host, port in addresses]
            elif hall is not None:
                hall.stop_listening()
        with attempt(_ALL):
            if hall is not None:
                watcher = _watcher(member, hall)
                unless_agreed.callback(watcher.leave, warn_of_groups=False)
        with attempt(_FAR):
            if watcher is not None:
                watcher.reach_all()
        unseen = _share(member, max(troubles, default=0), np.int8)
        if watcher is not None and unseen.max() < _ALL:
            if unseen.any():
                watcher.keep_to_this_machine()
            member.keep_watch(watcher)
            unless_agreed.pop_all()
    if troubles and unseen.argmax() == member.rank:
        _warn(member, troubles[max(troubles)], max(troubles))


def watch_together(members: Sequence[Member]) -> None:
    """The same for ranks that are all in this process."""
    if len(members) == 1 or not members[0].options.watch:
        return
    try:
        with _file() as file:
            for member in members:
                _join(member, Hall(os.getpid(), file, len(members), len(members)))
    except OSError as error:
        _warn(members[0], error)


def watch_part(member: Member, parent: Member) -> None:
    """The same for a communicator that was split or shrunk. It needs no exchange."""
    if parent.watcher is not None and member.size > 1:
        try:
            _join(member, parent.watcher.hall)
        except OSError as error:  # to the others it is a rank of which nothing is known
            _warn(member, error)


def _join(member: Member, hall: Hall) -> None:
    try:
        member.keep_watch(_watcher(member, hall))
    except OSError:
        hall.leave()
        raise
