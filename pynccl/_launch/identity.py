"""The unique id, for users who bring their own way of passing it to the ranks."""

from __future__ import annotations

import hashlib

from .._comm.connect import id_backend, make_id
from .._devices.device import device_count
from .settings import read_backend

_ID_BYTES = 128


class UniqueId:
    """Names one communicator that is about to be made. `bytes(uid)` gives its 128 bytes.

    Whoever holds them can join the communicator, so pass them as you would a password.
    """

    __module__ = "pynccl"
    __slots__ = ("_data",)
    _data: bytes

    def __init__(self, data: bytes | bytearray | memoryview | UniqueId) -> None:
        try:
            self._data = data._data if isinstance(data, UniqueId) else memoryview(data).tobytes()
        except TypeError:
            raise TypeError(
                f"a unique id is the {_ID_BYTES} bytes from pynccl.unique_id(), "
                f"not {type(data).__name__}"
            ) from None
        if len(self._data) != _ID_BYTES:
            raise ValueError(
                f"a unique id has {_ID_BYTES} bytes, not {len(self._data)}; "
                "pass bytes(uid) whole, its zero bytes too"
            )

    def __bytes__(self) -> bytes:
        return self._data

    def __eq__(self, other: object) -> bool:
        return self._data == other._data if isinstance(other, UniqueId) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._data)

    def __reduce__(self) -> tuple[type[UniqueId], tuple[bytes]]:
        return UniqueId, (self._data,)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self._data).hexdigest()[:12]
        return f"<UniqueId {digest} for {id_backend(self._data)}>"


def unique_id(backend: str | None = None) -> UniqueId:
    """Make an id for `init(rank=, size=, unique_id=)`. One rank makes it, and all pass it.

    An id serves one communicator. On the `nccl` backend, the process that made it must
    live until every rank's `init` has returned.
    """
    chosen, source = read_backend("unique_id", backend)
    if chosen == "mpi":
        raise ValueError(f"unique_id: {source} uses no id; pass mpi_comm= to init instead")
    return UniqueId(make_id(chosen or ("nccl" if device_count() else "host")))
