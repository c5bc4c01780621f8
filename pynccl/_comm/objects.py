"""The calls that send Python objects, as pickles.

A first exchange tells the lengths, and brings short pickles along. Longer ones follow a window at
a time, so that neither pynccl nor the staging for a GPU holds a second copy of them.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any

import numpy as np

from .._errors import name_ranks
from .._glue import Call
from .._plans.arguments import rank_argument
from .._plans.dtypes import NDArray
from .._plans.plan import Plan
from .._plans.signature import Signature
from .._streams.queue import Queue
from .._streams.scope import PLAIN, current_scope, inherited_scope
from .call import begin, blame, submit
from .envelopes import Envelopes
from .group import refuse_in_group
from .member import Member
from .pickles import LONG_BYTES, Incoming, Outgoing, dump

_WINDOW_BYTES = 4 << 20  # of all the streams that one rank sends or receives at a time
_LETTER_BYTES = 1280  # the first message between two ranks: a length, and a short pickle
_BYTE = np.dtype(np.uint8)


class _Unpicklable(str):
    """Travels in place of an object that cannot be pickled, so that all ranks raise."""


def _begin(member: Member, name: str, resuming: bool = False) -> Queue:
    scope = current_scope()
    try:
        queue = begin(member, name, None, scope, resuming)
        if scope.group is not None:
            refuse_in_group("it must know the sizes of the objects before it can return")
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    return queue


def _rank(member: Member, name: str, word: str, value: Any) -> int:
    try:
        rank = rank_argument(word, value, member.size)
        if word == "peer" and rank == member.rank:
            raise ValueError(f"peer is {rank}, which is this rank, so it would wait for itself")
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    return rank


def _cannot_pickle(member: Member, name: str, ranks: list[int], why: object) -> TypeError:
    who = name_ranks(ranks)
    return TypeError(f"{name} on rank {member.rank}: the object of {who} cannot be pickled: {why}")


@contextlib.contextmanager
def final(member: Member, kind: type[BaseException] = BaseException) -> Iterator[None]:
    """The other ranks go on, so after such an error it is no use to make the call again."""
    try:
        yield
    except kind as error:
        if member.ready:
            member.give_up(error)
            member.failure.reported = True
        raise


def _stream(
    member: Member,
    queue: Queue,
    lengths: Sequence[int],
    plan_for: Callable[[list[int]], Plan],
    sent: Mapping[int, bytes | Outgoing],
    received: Sequence[int],
) -> list[Incoming]:
    """Move streams of these lengths. `sent` and `received` name this rank's, by their index."""
    if (total := sum(lengths[index] for index in received)) >= LONG_BYTES:
        np.empty(total, _BYTE)  # a MemoryError now, before anything is sent, allows another try
    arrivals = [Incoming(lengths[index]) for index in received]
    leaving = {at: Outgoing(each) if isinstance(each, bytes) else each for at, each in sent.items()}
    window, scope = max(LONG_BYTES, _WINDOW_BYTES // len(lengths)), current_scope()
    inbox = np.empty(sum(min(window, lengths[index]) for index in received), _BYTE)
    for done in range(0, max(lengths), window):
        counts = [max(0, min(window, length - done)) for length in lengths]
        parts = [part for index, stream in leaving.items() for part in stream.read(counts[index])]
        x = parts[0] if len(parts) == 1 else np.concatenate(parts) if parts else inbox[:0]
        plan = plan_for(counts)
        direct = arrivals[0].room(plan.out_bytes) if len(arrivals) == 1 else None
        out = inbox[: plan.out_bytes] if direct is None else direct
        call = Call(plan, x if plan.reads else None, out if plan.writes else None)
        submit(member, queue, (call,), scope)
        for arrival, index in zip(arrivals, received, strict=True) if direct is None else ():
            arrival.write(out[: counts[index]])
            out = out[counts[index] :]
    return arrivals


def _planner(
    member: Member, collective: str, peer: int | None, shown: Signature
) -> Callable[[list[int]], Plan]:
    """The plans that move a window of each stream, as a part of the call `shown`."""
    plans, shown = member.plans, shown._replace(continues=True)

    def make(counts: list[int]) -> Plan:
        if not collective.endswith("_v"):
            return plans.fixed(collective, None, peer, False, (counts[0],), _BYTE, shown=shown)
        rows = sum(counts) if collective == "scatter_v" else counts[member.rank]
        return plans.uneven(collective, None, peer, (rows,), _BYTE, counts, counts, shown)

    def plan_for(counts: list[int]) -> Plan:
        key = collective, shown, *counts
        plan: Plan = plans.known.get(key) or plans.remember(key, make(counts))
        return plan

    return plan_for


def _first_exchange(member: Member, collective: str, root: int | None, name: str) -> Envelopes:
    shown = Signature(name, peer=root)
    if collective == "broadcast":
        return Envelopes(member, collective, root, shown)
    return Envelopes(member, "all_gather", None, shown)


def collect(member: Member, name: str, collective: str, root: Any, obj: object) -> list[Any]:
    """A broadcast, all_gather_v or gather_v of objects. Returns those that this rank receives."""
    scope, queue, rooted = inherited_scope(), member.queue, collective == "broadcast"
    if scope is not PLAIN or not member.open:
        scope, queue = current_scope(), _begin(member, name, member.half_done is not None)
    if collective != "all_gather_v":
        root = _rank(member, name, "root", root)
    key, plans = (collective, root, name), member.plans
    envelopes = plans.known.get(key) or plans.remember(key, _first_exchange(member, *key))
    mine: bytes | Outgoing = b""
    why = "that rank's error says why"
    try:
        if root == member.rank or not rooted:
            mine = dump(obj)
    except Exception as error:
        why = repr(error)
        if collective != "gather_v":  # where most ranks see only the lengths, so 0 is the sign
            mine = dump(_Unpicklable(why))
    sent, short = [len(mine)], mine if type(mine) is bytes else None
    try:
        inbox, told, total, enclosed, _ = envelopes.exchange(member, queue, scope, sent, 1, short)
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    lengths, issued = told.tolist(), member.issued
    if 0 in lengths:
        raise _cannot_pickle(member, name, np.flatnonzero(told == 0).tolist(), why)
    wanted = lengths if collective != "gather_v" or root == member.rank else []
    try:
        if enclosed:
            pickles = bytearray(total)
            envelopes.open(inbox, 1, pickles)
        else:
            streams = {0 if rooted else member.rank: mine} if sent[0] else {}
            plan_for = _planner(member, collective, root, envelopes.plan.signature)
            arrivals = _stream(member, queue, lengths, plan_for, streams, range(len(wanted)))
    except BaseException as error:
        envelopes.break_off(member, error, sent, inbox, issued)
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
        with final(member):
            raise
    if failed:
        ranks = [index for index, each in enumerate(objects) if type(each) is _Unpicklable]
        raise _cannot_pickle(member, name, [root] if rooted else ranks, objects[ranks[0]])
    return objects


def scatter(member: Member, objs: Any, root: Any) -> Any:
    name, size, rank = "scatter_object", member.size, member.rank
    queue, root = (
        _begin(member, name, member.half_done is not None),
        _rank(member, name, "root", root),
    )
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
            short = sum(map(len, streams.values())) < _LETTER_BYTES
            notice = [stream if short else len(stream) for stream in streams.values()]
        except Exception as error:
            notice = _Unpicklable(repr(error))
    (told,) = collect(member, name, "broadcast", root, notice)
    if type(told[rank]) is bytes:
        return pickle.loads(told[rank])
    with final(member):
        plan_for = _planner(member, "scatter_v", root, Signature(name, peer=root))
        (arrival,) = _stream(member, queue, told, plan_for, streams, [rank])
    with final(member, MemoryError):
        return arrival.load()


def _letter(member: Member, queue: Queue, side: str, peer: int, letter: NDArray) -> Signature:
    """Send or receive the first message of an object."""
    key, plans = ("letter", side, peer), member.plans
    plan = plans.known.get(key)
    if plan is None:
        shown = Signature(f"{side}_object", peer=peer, transfer=side, detail="a pickle")
        plan = plans.fixed(side, None, peer, False, letter.shape, _BYTE, shown=shown)
        plans.remember(key, plan)
    try:
        submit(member, queue, (Call(plan, letter, letter),), current_scope())
    except (TypeError, ValueError) as error:
        blame(error, f"{side}_object", member)
        raise
    signature: Signature = plan.signature
    return signature


def send(member: Member, obj: object, peer: Any) -> None:
    if peer is None:
        return member.ensure_ready("send_object")
    queue, peer = _begin(member, "send_object"), _rank(member, "send_object", "peer", peer)
    try:
        stream = dump(obj)
    except Exception as error:
        raise _cannot_pickle(member, "send_object", [member.rank], repr(error)) from error
    enclosed = stream if isinstance(stream, bytes) and len(stream) <= _LETTER_BYTES - 8 else None
    letter = (len(stream).to_bytes(8) + (enclosed or b"")).ljust(_LETTER_BYTES, b"\0")
    shown = _letter(member, queue, "send", peer, np.frombuffer(bytearray(letter), _BYTE))
    if enclosed is None:
        with final(member):
            plan_for = _planner(member, "send", peer, shown)
            _stream(member, queue, [len(stream)], plan_for, {0: stream}, [])


def recv(member: Member, peer: Any) -> Any:
    if peer is None:
        return member.ensure_ready("recv_object")
    queue, peer = _begin(member, "recv_object"), _rank(member, "recv_object", "peer", peer)
    letter = np.empty(_LETTER_BYTES, _BYTE)
    shown = _letter(member, queue, "recv", peer, letter)
    nbytes = int.from_bytes(letter.data[:8])
    if nbytes <= _LETTER_BYTES - 8:
        return pickle.loads(letter.data[8 : 8 + nbytes])
    with final(member):
        (arrival,) = _stream(
            member, queue, [nbytes], _planner(member, "recv", peer, shown), {}, [0]
        )
    with final(member, MemoryError):
        return arrival.load()
