"""What a communicator does about the signatures that its calls carry on NCCL.

src/glue/signatures.c sends and compares them.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import NamedTuple

from .._errors import SAME_ORDER, MismatchError, Names
from .._glue import Task
from .._watch.watcher import Watcher

_SETTLE_SECONDS = 0.02  # a GPU may be in the middle of writing a word


class Unverified(NamedTuple):
    """A signature that has not passed."""

    first: int  # the sequences of the calls that it covers
    last: int
    sender: int  # -1 for a sum
    word: int  # 0 if it has not arrived


def first_wrong(tasks: Iterable[Task], *, may_be_cut_off: bool) -> Unverified | None:
    """Among these tasks in flight. After a failure of NCCL's, a word may never have been sent."""
    for task in tasks:
        if task.unverified_signature is None:
            continue
        event, queue = task.event, task.queue
        has_ended = bool(queue and event and task.ticket and queue.runtime.wait_event(event, 0, 0))
        if (found := task.unverified_signature) is None:  # read anew, since it may have just come
            continue
        wrong = Unverified(*found)
        if has_ended:
            return wrong if wrong.word or not may_be_cut_off else None
        if not wrong.word:  # the later tasks have not begun
            return None
        time.sleep(_SETTLE_SECONDS)
        return wrong if task.unverified_signature == found else None
    return None


def explain(wrong: Unverified, watcher: Watcher | None, names: Names) -> tuple[MismatchError, int]:
    """The error, and the sequence of the call that it is about."""
    if watcher is not None and (found := watcher.compare(wrong.first, wrong.last, wrong.sender)):
        return found
    what, advice = "the ranks made different calls", SAME_ORDER
    if wrong.sender >= 0:
        what = f"a send and its recv differ: {names([wrong.sender])} sent something else"
        advice = "They need the same shape and dtype, and the counts of a _v call must fit."
    text = f"{what}.\n{advice} The other ranks cannot be asked; init(check=True) shows their calls."
    return MismatchError(text), wrong.first
