"""The calls that send Python objects, as pickles.

A first exchange tells the lengths, and brings short pickles along. Longer ones follow a window at
a time, so that neither pynccl nor the staging for a GPU holds a second copy of them.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Mapping, Sequence, Set, Sized
from typing import Any, TypeAlias

import numpy as np

from .._errors import name_ranks
from .._glue import current_scope
from .._plans.arguments import rank_argument
from .._plans.calls import Collective, Request
from .._plans.plan import Plan
from .._plans.signature import Signature
from .call import blaming, call
from .group import refuse_in_group
from .pickles import LONG_BYTES, Incoming, Outgoing, dump
from .program import remember
from .sizes import SizeExchange
from .state import CommState

_WINDOW_BYTES = 4 << 20  # of all the streams that one rank sends or receives at a time
_FIRST_BYTES = 1280  # the first message between two ranks: a length, and a short pickle
_BYTE = np.dtype(np.uint8)

_Peers: TypeAlias = tuple[int | None, int | None]  # a destination and a source


class _Unpicklable(str):
    """Travels in place of an object that cannot be pickled, so that all ranks raise."""


def _begin(state: CommState, name: str, word: str = "", rank: Any = None) -> Any:
    """Raise unless the call can be made. Returns its argument `word`, which is a rank."""
    with blaming(state, name):
        if not state.open and state.half_done is None:
            state.ensure_ready(name)
        refuse_in_group("it must know the sizes of the objects before it can return")
        return rank_argument(word, rank, state.size) if word else None


def _cannot_pickle(state: CommState, name: str, ranks: list[int], why: object) -> TypeError:
    who = name_ranks(ranks)
    return TypeError(f"{name} on rank {state.rank}: the object of {who} cannot be pickled: {why}")


@contextlib.contextmanager
def final(state: CommState, kind: type[BaseException] = BaseException) -> Iterator[None]:
    """The other ranks go on, so after such an error it is no use to make the call again."""
    try:
        yield
    except kind as error:
        if state.ready:
            state.give_up(error)
        raise


def _plan_window(
    request: Request, collective: str, peer: int | None, shown: Signature, counts: list[int]
) -> Plan:
    """Moves a window of each stream, as a part of the call `shown`."""
    plans, shown = request.plans, shown._replace(continues=True)
    if not collective.endswith("_v"):
        return plans.fixed(collective, None, peer, False, (counts[0],), _BYTE, shown=shown)
    rows = sum(counts) if collective == "scatter_v" else counts[plans.rank]
    return plans.uneven(collective, None, peer, (rows,), _BYTE, counts, counts, shown)


def _plan_transfers(
    request: Request, name: str, peers: _Peers, first: bool, counts: list[int]
) -> list[Plan]:
    """Sends `counts[0]` bytes to one peer while it receives `counts[1]` from the other."""
    plans, halves = request.plans, []
    for side, peer, count in zip(("send", "recv"), peers, counts, strict=True):
        if peer is not None and count:
            shown = Signature(name, peer=peer, transfer=side, detail="a pickle")
            hidden = first and side == "send" and peers[1] is not None
            shown = shown._replace(internal=hidden, continues=not first)
            halves.append(plans.fixed(side, None, peer, False, (count,), _BYTE, shown=shown))
    return halves


_WINDOW = Collective("a call on objects", _plan_window)
_TRANSFERS = Collective("a call on objects", _plan_transfers)


def _stream(
    state: CommState,
    collective: Collective,
    how: tuple[Any, ...],
    lengths: Sequence[int],
    sent: Mapping[int, bytes | Outgoing],
    received: Sequence[int],
) -> list[Incoming]:
    """Move streams of these lengths. `sent` and `received` name this rank's, by their index."""
    if (total := sum(lengths[index] for index in received)) >= LONG_BYTES:
        np.empty(total, _BYTE)  # a MemoryError now, before anything is sent, allows another try
    arrivals = [Incoming(lengths[index]) for index in received]
    leaving = {at: Outgoing(each) if isinstance(each, bytes) else each for at, each in sent.items()}
    window = max(LONG_BYTES, _WINDOW_BYTES // len(lengths))
    inbox = np.empty(sum(min(window, lengths[index]) for index in received), _BYTE)
    for done in range(0, max(lengths), window):
        counts = [max(0, min(window, length - done)) for length in lengths]
        parts = [part for index, stream in leaving.items() for part in stream.read(counts[index])]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts) if parts else inbox[:0]
        nbytes = sum(counts[index] for index in received)
        direct = arrivals[0].room(nbytes) if len(arrivals) == 1 else None
        out = inbox[:nbytes] if direct is None else direct
        call(state, collective, (*how, counts), x, out if received else None)
        for arrival, index in zip(arrivals, received, strict=True) if direct is None else ():
            arrival.write(out[: counts[index]])
            out = out[counts[index] :]
    return arrivals


def _first_exchange(state: CommState, collective: str, root: int | None, name: str) -> SizeExchange:
    shown = Signature(name, peer=root)
    if collective == "broadcast":
        return SizeExchange(state, collective, root, shown)
    return SizeExchange(state, "all_gather", None, shown)


def collect(state: CommState, name: str, collective: str, root: Any, obj: object) -> list[Any]:
    """A broadcast, all_gather_v or gather_v of objects. Returns those that this rank receives."""
    rooted, is_plain = collective == "broadcast", state.open and current_scope().group is None
    if collective == "all_gather_v":
        root = None if is_plain else _begin(state, name)
    elif not (is_plain and type(root) is int and 0 <= root < state.size):
        root = _begin(state, name, "root", root)
    if (sizes := state.programs.get(key := (collective, root, name))) is None:
        remember(state, key, sizes := _first_exchange(state, *key))
    mine: bytes | Outgoing = b""
    why = "that rank's error says why"
    try:
        if root == state.rank or not rooted:
            mine = dump(obj)
    except Exception as error:
        why = repr(error)
        if collective != "gather_v":  # where most ranks see only the lengths, so 0 is the sign
            mine = dump(_Unpicklable(why))
    sent, short = [len(mine)], mine if type(mine) is bytes else None
    inbox, lengths, enclosed, _ = sizes.exchange(state, None, sent, 1, short)
    issued = state.issued
    if 0 in lengths:
        raise _cannot_pickle(state, name, [r for r, n in enumerate(lengths) if not n], why)
    wanted = lengths if collective != "gather_v" or root == state.rank else []
    try:
        if enclosed:
            pickles = bytearray(sum(lengths))
            sizes.open(inbox, 1, pickles)
        else:
            streams = {0 if rooted else state.rank: mine} if sent[0] else {}
            how = collective, root, sizes.shown
            arrivals = _stream(state, _WINDOW, how, lengths, streams, range(len(wanted)))
    except BaseException as error:
        sizes.break_off(state, error, sent, inbox, issued)
        raise

    objects, failed = [], False
    try:
        for length in wanted:
            if enclosed:
                each = pickle.loads(pickles)  # which reads just the first
                del pickles[:length]
            else:
                each = arrivals.pop(0).load()
            objects.append(each)
            failed = failed or type(each) is _Unpicklable
    except MemoryError:
        with final(state):
            raise
    if failed:
        ranks = [index for index, each in enumerate(objects) if type(each) is _Unpicklable]
        raise _cannot_pickle(state, name, [root] if rooted else ranks, objects[ranks[0]])
    return objects


def scatter(state: CommState, objs: Any, root: Any) -> Any:
    name, size, rank = "scatter_object", state.size, state.rank
    root = _begin(state, name, "root", root)
    streams: dict[int, bytes | Outgoing] = {}
    notice: object = None  # the pickles if all are short, and else their lengths
    if rank == root:
        if not isinstance(objs, Sized) or isinstance(objs, Mapping | Set | str | bytes):
            given = type(objs).__name__
            raise TypeError(f"{name} on rank {rank}: objs is a {given}; pass a list of objects")
        if len(objs) != size:
            raise ValueError(
                f"{name} on rank {rank}: objs has {len(objs)} objects; pass one for each of the "
                f"{size} ranks"
            )
        try:
            streams = dict(enumerate(map(dump, objs)))  # type: ignore[call-overload]
            short = sum(map(len, streams.values())) < _FIRST_BYTES
            notice = [stream if short else len(stream) for stream in streams.values()]
        except Exception as error:
            notice = _Unpicklable(repr(error))
    (told,) = collect(state, name, "broadcast", root, notice)
    if type(told[rank]) is bytes:
        return pickle.loads(told[rank])
    with final(state):
        how = "scatter_v", root, Signature(name, peer=root)
        (arrival,) = _stream(state, _WINDOW, how, told, streams, [rank])
    with final(state, MemoryError):
        return arrival.load()


def transfer(
    state: CommState, name: str, obj: object, dest: Any, source: Any, words: tuple[str, str]
) -> Any:
    """Send `obj` to `dest` while receiving from `source`. `words` are the user's names for them."""
    state.ensure_ready(name)
    dest = None if dest is None else _begin(state, name, words[0], dest)
    source = None if source is None else _begin(state, name, words[1], source)
    if dest is None and source is None:
        return None
    if (dest == state.rank) != (source == state.rank):
        raise ValueError(
            f"{name} on rank {state.rank}: {words[source == state.rank]} is {state.rank}, which is "
            "this rank, so it would wait for itself"
        )
    try:
        stream = b"" if dest is None else dump(obj)
    except Exception as error:
        raise _cannot_pickle(state, name, [state.rank], repr(error)) from error

    room = _FIRST_BYTES - 8
    enclosed = stream if isinstance(stream, bytes) and len(stream) <= room else b""
    text = (len(stream).to_bytes(8) + enclosed).ljust(_FIRST_BYTES, b"\0")
    outbox, inbox = np.frombuffer(bytearray(text), _BYTE), np.zeros(_FIRST_BYTES, _BYTE)
    call(state, _TRANSFERS, (name, (dest, source), True, [_FIRST_BYTES] * 2), outbox, inbox)
    nbytes = int.from_bytes(inbox.data[:8])
    lengths = [length if length > room else 0 for length in (len(stream), nbytes)]
    if any(lengths):
        with final(state):
            how, received = (name, (dest, source), False), [1] if lengths[1] else []
            arrivals = _stream(state, _TRANSFERS, how, lengths, {0: stream}, received)
    if not lengths[1]:
        return None if source is None else pickle.loads(inbox.data[8 : 8 + nbytes])
    with final(state, MemoryError):
        return arrivals[0].load()
