"""Groups: calls are recorded, and launched together. A lone call is a group of one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence

from . import _executor
from ._array import Array
from ._call import Call
from ._check import checked
from ._claims import Claims
from ._errors import Error
from ._recipes import flag_argument
from ._signature import Signature
from ._thread import current
from ._work import Work, await_buffer, finish_all, unfinished


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    """Collect this thread's calls instead of launching them. An inner block adds to the outer."""
    outermost = current.calls is None
    calls = [] if current.calls is None else current.calls
    before, work = len(calls), Work()
    try:
        if outermost:
            current.calls, current.claims, current.work = calls, Claims(), work
            current.changed()
        yield calls
    except BaseException:
        del calls[before:]
        current.claims = Claims()
        for call in calls:
            _claim(current.claims, call)
        work._state = "dropped"
        raise
    finally:
        if outermost:
            current.calls = current.claims = current.work = None
            current.changed()


@contextlib.contextmanager
def group(wait: bool = True) -> Iterator[Work]:
    """Fuse the calls inside the `with` block, and launch them together on leaving it.

    If the block raises, nothing is launched. Leaving waits for the calls that would have blocked
    by themselves: those on NumPy or foreign buffers. With `wait=False` it returns at once, and
    those buffers must be left alone until the `Work` is done. A nested group joins the outer one.
    """
    wait = flag_argument("group: wait", wait)
    outermost = current.calls is None
    with recording() as calls:
        outer, work = current.work, current.work if outermost else Work()
        current.work = work
        try:
            yield work
        except BaseException:
            work._state = "dropped"
            raise
        finally:
            current.work = outer
    if not outermost:
        work._outer = outer
        return
    for line, capturing in {(call.line, call.capturing) for call in calls}:
        if line.capturing() != capturing:
            work._state = "dropped"
            raise ValueError(
                "group: a CUDA graph capture began or ended inside the group, which launches its "
                "calls only when it is left; put the whole group inside the capture"
            )
    dispatch(calls, work, wait=wait)


def _claim(claims: Claims, call: Call, *, arrays: bool = True) -> None:
    for buffer, writes in ((call.source, False), (call.target, True)):
        if buffer is not None and (arrays or not isinstance(buffer, Array)):
            claims.add(buffer, call.recipe.signature.name, writes=writes)


def submit(*calls: Call) -> None:
    """Record the parts of one call in the open group, or else launch them."""
    claims = current.claims
    if current.calls is None or claims is None:
        dispatch(calls, Work(), wait=True)
        return
    for call in calls:
        for buffer, writes in ((call.source, False), (call.target, True)):
            if buffer is not None:
                claims.refuse_conflict(buffer, writes=writes)
    for call in calls:
        _claim(claims, call)
        current.calls.append(call)


def _refuse_bad_groups(calls: Sequence[Call]) -> None:
    own: dict[object, dict[str, list[Signature]]] = {}
    for call in calls:
        session, signature = call.session, call.recipe.signature
        if signature.transfer is not None and signature.peer == session.rank:
            own.setdefault(session, {"send": [], "recv": []})[signature.transfer].append(signature)
        if (call.capturing or calls[0].capturing) and call.line is not calls[0].line:
            raise ValueError("group: a group that is captured into a CUDA graph needs one stream")
    for halves in own.values():
        sends, recvs = ([s.digest(with_shape=False) for s in halves[side]] for side in halves)
        if sends != recvs:
            listed = ", ".join(str(signature) for side in halves.values() for signature in side)
            raise ValueError(
                f"{listed}: a send to this same rank needs a recv of equal count and dtype in the "
                "same group; use send_recv or a group"
            )


def dispatch(calls: Sequence[Call], work: Work, *, wait: bool) -> None:
    """Launch the calls, and wait for them if both they and the caller want that."""
    blocks = wait and any(call.blocks for call in calls)
    try:
        _refuse_bad_groups(calls)
        if unfinished and calls and not calls[0].capturing:
            finish_all()
            for call in calls:
                for buffer, writes in ((call.source, False), (call.target, True)):
                    if buffer is not None and not isinstance(buffer, Array):
                        await_buffer(buffer, writes=writes)
        if any(call.session.exchanges_checks for call in calls):
            for batch in checked(calls):
                _executor.launch(batch, work, will_wait=blocks)
        elif calls:
            _executor.launch(calls, work, will_wait=blocks)
    except BaseException:
        work._state = "dropped"
        raise
    work._state = "launched"
    if blocks:
        wait_for(calls, work)
    elif not wait and calls and not calls[0].capturing:
        work._claims = Claims()
        for call in calls:
            _claim(work._claims, call, arrays=False)
        unfinished.append(work)


def wait_for(calls: Sequence[Call], work: Work) -> None:
    """The wait of a blocking call. It cannot be resumed, so an interruption is final."""
    tracer, began = calls[0].session.tracer, time.monotonic()
    try:
        work.wait()
    except BaseException as error:
        for call in calls:
            if call.session.good < work._dependencies.get(call.session, 0):
                call.session.give_up(error)
                call.session.reported = True
        if isinstance(error, Error):
            raise error from None
        raise
    if tracer is not None and work._tickets:
        tracer.waited(began)
