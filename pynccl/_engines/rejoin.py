"""Shrinking on NCCL without NCCL's help, for survivors that are all on one machine.

`ncclCommShrink` is missing before 2.27, and refuses a communicator on which the network has
reported a lost rank, which is when it is needed most. A new init needs only a new unique id, and
ranks of one machine can pass that through the host engine.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence

from .. import nccl
from .._devices.base import Runtime
from .._errors import Error, NcclError, PeerLostError
from .host import HostEngine, never_joined
from .nccl import NcclEngine

_ID_BYTES = ctypes.sizeof(nccl.ncclUniqueId)
_REASON_BYTES = 1024


def _offer(library: nccl.Library) -> bytes:
    """A new unique id, followed by the reason if there is none."""
    identifier, reason = nccl.ncclUniqueId(), b""
    try:
        library.ncclGetUniqueId(ctypes.byref(identifier))
    except NcclError as error:
        reason = str(error).encode()[:_REASON_BYTES]
    return bytes(identifier) + reason


def rejoin(
    old: NcclEngine,
    members: Sequence[int],
    meeting_id: bytes,
    cpu: Runtime,
    config: Mapping[str, object],
) -> NcclEngine:
    """A new communicator of `members`, which all call this with the same `meeting_id`."""
    rank, size, call = members.index(old.rank), len(members), f"shrink on rank {old.rank}"
    meeting = HostEngine(cpu, rank, size, old.timeout)
    meeting.join(meeting_id, "shrink", members, old.stop_if_cancelled)
    try:
        offer = b"" if rank else _offer(old.library)
        answer = meeting.share(offer.ljust(_ID_BYTES + _REASON_BYTES, b"\0"))
    except Error as error:
        if isinstance(error, PeerLostError):
            error = never_joined([members[each] for each in error.ranks])
        error.args = (f"{call}: {error}",)
        raise error from None
    finally:
        meeting.close(clean=True)
    if reason := answer[_ID_BYTES:].rstrip(b"\0").decode(errors="replace"):
        raise Error(f"{call}: rank {members[0]} could not make a unique id. {reason}")
    engine = NcclEngine(old.runtime, rank, size, old.timeout)
    NcclEngine.join([engine], answer[:_ID_BYTES], config, "shrink", old.stop_if_cancelled)
    return engine
