"""`suspended`: giving NCCL's GPU buffers back for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._engines.base import Stalled
from .._errors import Error
from .call import blaming
from .group import refuse_in_group
from .state import CommState


@contextlib.contextmanager
def suspended(state: CommState) -> Iterator[None]:
    def suspend() -> None:
        state.engine.suspend()
        state.suspended, state.open, state.scratch = True, False, None

    state.ensure_ready("suspended")
    with blaming(state, "suspended"):
        refuse_in_group("it takes effect at once")
        state.engine.check_suspendable()
    try:
        state.alone("suspended", suspend)
        yield
    except Exception:
        with contextlib.suppress(Error):  # the next call raises that
            _resume(state)
        raise
    except BaseException as error:  # Ctrl-C or an exit, which must not wait for the other ranks
        if state.suspended:
            state.give_up(error)
        raise
    else:
        _resume(state)


def _resume(state: CommState) -> None:
    if not (state.suspended and state.ready):
        return
    try:
        state.engine.resume()
    except BaseException as error:
        state.give_up(error)
        failure = state.failure.exception()
        if isinstance(error, Error | Stalled):
            raise failure from None
        raise
    state.suspended, state.open = False, True
    if not state.ready:  # another thread has just aborted it
        state.open = False
