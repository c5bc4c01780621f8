"""What the pickles of release 0.2.0 name in three modules that are gone.

`pynccl/__init__.py` registers this module under their names. It is loaded by every
`import pynccl`, so it imports nothing until a pickle asks.
"""

from __future__ import annotations

MODULE_NAMES = ("pynccl._array", "pynccl._ops", "pynccl._signature")


def _unpickle(values: object, on_gpu: bool) -> object:
    from . import asarray  # by its public name, which sets C's hooks first

    return asarray(values, device=None if on_gpu else "cpu")


def __getattr__(name: str) -> type:
    if name == "PremulSum":
        from ._plans.ops import PremulSum

        return PremulSum
    if name == "Record":
        from ._plans.signature import Record

        return Record
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
