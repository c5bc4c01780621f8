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
from .._watch.watch_file import WatchFile, new_file
from .._watch.watcher import Patience, Watcher
from .call import gather_own
from .state import CommState

_OFFER = np.dtype([("pid", np.int64), ("file", np.int64), ("key", np.uint8, 32)])
_ADDRESS = np.dtype([("host", "S64"), ("port", np.int64)])
_WITHOUT = (
    "The job runs all the same, but only its deadline ends a wait for such a rank if it is lost or "
    "has skipped a call. PYNCCL_WATCH=0 turns the watch off, and this warning with it."
)
_FAR, _ALL = 1, 2  # which ranks cannot be watched: those of other machines, or any


def _share(state: CommState, mine: object, dtype: DTypeLike) -> NDArray:
    table: NDArray = gather_own(state, np.array(mine, dtype), Signature("init", internal=True))
    return table


@contextlib.contextmanager
def _file() -> Iterator[int]:
    descriptor = new_file()
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _watcher(state: CommState, watch_file: WatchFile) -> Watcher:
    origin = repr((int(state.facts["job"][0]), state.lineage))
    key = int.from_bytes(hashlib.blake2b(origin.encode(), digest_size=8).digest())
    patience = Patience(state.options.warn_after, state.timeout)
    return Watcher(watch_file, key, state.rank, state.facts["space"], state.names, patience)


def _warn(state: CommState, reason: object, unseen: int = _ALL) -> None:
    others = "the other ranks" + " across machines" * (unseen == _FAR)
    text = f"{state.names.own(state.rank)} cannot watch {others}: {reason}. {_WITHOUT}"
    warnings.warn(text, RuntimeWarning, stacklevel=2)


def _sign_unless_compared(state: CommState) -> None:
    """This goes only by what all ranks know, since all must sign or none."""
    if state.lacks_watch or len(set(state.facts["space"].tolist())) > 1:
        state.sign_calls()


def watch_job(state: CommState) -> None:
    """The ranks of a new job exchange what they need. Whatever fails, they stay in step."""
    facts = state.facts
    troubles: dict[int, str] = {}
    if state.size == 1 or not state.options.handshake or not facts["watch"].all():
        return

    @contextlib.contextmanager
    def attempt(or_unseen: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            troubles.setdefault(or_unseen, str(error))

    here, file = facts["space"] == facts["space"][state.rank], -1
    watch_file = watcher = None
    with contextlib.ExitStack() as always, contextlib.ExitStack() as unless_agreed:
        with attempt(_ALL):
            file = always.enter_context(_file())
        offers = _share(state, (os.getpid(), file, list(secrets.token_bytes(32))), _OFFER)
        pid, file, _ = offers[here][0].tolist()
        with attempt(_ALL):
            watch_file = WatchFile(pid, file, state.size, int(here.sum()))
            unless_agreed.callback(watch_file.leave)
        if not here.all():
            address, one_network = ("", 0), len(set(facts["reach"].tolist())) == 1
            with attempt(_FAR):
                if watch_file is not None:
                    address = watch_file.listen(offers["key"][0].tobytes(), on_loopback=one_network)
            addresses = _share(state, address, _ADDRESS).tolist()
            if watch_file is not None and all(port for _, port in addresses):
                everyone = [(host.decode(), port) for host, port in addresses]
                watch_file.introduce(everyone, facts["space"].tolist())
            elif watch_file is not None:
                watch_file.stop_listening()
        with attempt(_ALL):
            if watch_file is not None:
                watcher = _watcher(state, watch_file)
                unless_agreed.callback(watcher.leave, warn_of_groups=False)
        with attempt(_FAR):
            if watcher is not None:
                watcher.reach_all()
        unseen = _share(state, max(troubles, default=0), np.int8)
        if watcher is not None and unseen.max() < _ALL:
            if unseen.any():
                watcher.keep_to_this_machine()
            state.keep_watch(watcher)
            unless_agreed.pop_all()
    state.lacks_watch = bool(unseen.max() == _ALL)
    _sign_unless_compared(state)
    if troubles and unseen.argmax() == state.rank:
        _warn(state, troubles[max(troubles)], max(troubles))


def watch_together(states: Sequence[CommState]) -> None:
    """The same for ranks that are all in this process."""
    if len(states) == 1 or not states[0].options.watch:
        return
    try:
        with _file() as file:
            for state in states:
                _join(state, WatchFile(os.getpid(), file, len(states), len(states)))
    except OSError as error:
        _warn(states[0], error)


def watch_part(state: CommState, parent: CommState) -> None:
    """The same for a communicator that was split or shrunk. It needs no exchange."""
    state.lacks_watch = parent.lacks_watch
    if parent.signers:
        _sign_unless_compared(state)
    if parent.watcher is not None and state.size > 1:
        try:
            _join(state, parent.watcher.watch_file)
        except OSError as error:  # to the others it is a rank of which nothing is known
            _warn(state, error)


def _join(state: CommState, watch_file: WatchFile) -> None:
    try:
        state.keep_watch(_watcher(state, watch_file))
    except OSError:
        watch_file.leave()
        raise
