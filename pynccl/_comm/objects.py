"""The calls that send Python objects, as pickles."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np

from .._errors import name_ranks
from .._glue import Call
from .._plans.arguments import rank_argument
from .._plans.signature import Signature
from .._streams.scope import current_scope
from .call import begin, blame, submit
from .envelopes import Envelopes
from .group import refuse_in_group
from .member import Member
from .uneven import uneven_plan


class _Unpicklable(str):
    """Travels in place of an object that cannot be pickled, so that all ranks raise."""


def _pickle(obj: object) -> bytes:
    try:
        return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps(_Unpicklable(repr(error)))


def share(member: Member, name: str, obj: object, root: Any) -> list[Any]:
    """broadcast_object and all_gather_object. Returns a copy of each sender's object."""
    scope, plans, rooted = current_scope(), member.plans, name == "broadcast_object"
    try:
        queue = begin(member, name, None, scope, member.half_done is not None)
        if scope.group is not None:
            refuse_in_group("it must know the sizes of the objects before it can return")
        root = rank_argument("root", root, member.size) if rooted else None
        collective = "broadcast" if rooted else "all_gather"
        envelopes = plans.known.get((name, root)) or plans.remember(
            (name, root), Envelopes(member, collective, root, Signature(name, peer=root))
        )
        data = _pickle(obj) if not rooted or root == member.rank else b""
        sent = [len(data)]
        inbox, told, total, enclosed = envelopes.exchange(member, queue, scope, sent, 1, data)
    except (TypeError, ValueError) as error:
        blame(error, name, member)
        raise
    issued, sizes = member.issued, told.tolist()
    try:
        pickles = np.empty(total, np.uint8)
        if enclosed:
            envelopes.open(inbox, 1, pickles)
        else:
            shown = Signature(name, peer=root, continues=True)
            x = np.frombuffer(data, np.uint8)
            if rooted:
                plan = plans.fixed(collective, None, root, False, (total,), x.dtype, shown=shown)
            else:
                plan = uneven_plan(member, "all_gather_v", None, None, x, sent, sizes, shown)
            submit(member, queue, (Call(plan, x if plan.reads else None, pickles),), scope)
    except BaseException as error:
        envelopes.break_off(member, error, sent, inbox, issued)
        raise

    found, start, whole = [], 0, pickles.data
    try:
        for size in sizes:
            found.append(pickle.loads(whole[start : start + size]))
            start += size
    except MemoryError as error:  # the others have gone on, so making the call again is no use
        member.give_up(error)
        member.failure.reported = True
        raise
    if _Unpicklable in map(type, found):
        failed = [index for index, each in enumerate(found) if type(each) is _Unpicklable]
        who = name_ranks([root] if rooted else failed)
        raise TypeError(
            f"{name} on rank {member.rank}: the object of {who} cannot be pickled: "
            + found[failed[0]]
        )
    return found
