"""`suspended`: giving NCCL's GPU buffers back for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._engines.base import Stalled
from .._errors import Error
from .call import blaming
from .group import refuse_in_group
from .member import Member


@contextlib.contextmanager
def suspended(member: Member) -> Iterator[None]:
    def suspend() -> None:
        member.engine.suspend()
        member.suspended, member.open, member.scratch = True, False, None

    member.ensure_ready("suspended")
    with blaming(member, "suspended"):
        refuse_in_group("it takes effect at once")
        member.engine.check_suspendable()
    try:
        member.alone("suspended", suspend)
        yield
    except Exception:
        with contextlib.suppress(Error):  # the next call raises that
            _resume(member)
        raise
    except BaseException as error:  # Ctrl-C or an exit, which must not wait for the other ranks
        if member.suspended:
            member.give_up(error)
        raise
    else:
        _resume(member)


def _resume(member: Member) -> None:
    if not (member.suspended and member.ready):
        return
    try:
        member.engine.resume()
    except BaseException as error:
        member.give_up(error)
        failure = member.failure.exception()
        if isinstance(error, Error | Stalled):
            raise failure from None
        raise
    member.suspended, member.open = False, True
    if not member.ready:  # another thread has just aborted it
        member.open = False
