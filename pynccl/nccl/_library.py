"""A loaded NCCL library: its functions, bound on first use, and its errors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from .._errors import Error, NcclError
from ._config import make_config
from ._constants import ncclInProgress, ncclSuccess
from ._prototypes import ARGUMENTS, OTHER_RESULTS
from ._types import ncclConfig_t, ncclResult_t
from ._versions import release_text, since, version_text


class MissingFunctionError(Error, AttributeError):
    """The loaded library lacks a function of nccl.h. `hasattr` gives False for it."""


class Library:
    """Every host function of nccl.h, as in `lib.ncclAllReduce(...)`. `load()` makes one.

    A call releases the GIL. It returns `ncclSuccess` or `ncclInProgress`, and raises `NcclError`
    for any other result. `path` is the library's file, `version` its integer version code and
    `cdll` the bare `ctypes.CDLL`.
    """

    def __init__(self, cdll: ctypes.CDLL, path: str, version: int) -> None:
        self.cdll = cdll
        self.path = path
        self.version = version

    def has(self, name: str) -> bool:
        """Whether the library is new enough for this function of nccl.h, and exports it."""
        return name in ARGUMENTS and since(name) <= self.version and hasattr(self.cdll, name)

    def address(self, name: str) -> int:
        """The C function pointer of a function of nccl.h."""
        return ctypes.cast(self._bind(name), ctypes.c_void_p).value or 0

    def config(self, /, **fields: object) -> ncclConfig_t:
        """A `ncclConfig_t` with these fields set. The others, and any given as None, stay unset.

        A field that is unknown, or newer than this library, is a `ValueError`.
        """
        return make_config(self.version, fields)

    def error(self, name: str, code: int) -> NcclError:
        """The exception for the function `name` having given the result `code`."""
        meaning = self._text("ncclGetErrorString", code) or "unknown result"
        message = f"{name} failed: {meaning} (code {code})."
        # NCCL keeps one such text for the whole process, and never clears it.
        if warning := self._text("ncclGetLastError", None).rstrip("."):
            message += f" Last warning, which may be from an earlier call: {warning}."
        if "NCCL_DEBUG" not in message:
            message += " Run with NCCL_DEBUG=WARN for details."
        return NcclError(message, code)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function: Callable[..., Any] = self._bind(name)
        setattr(self, name, function)  # from now on an ordinary attribute
        return function

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *filter(self.has, ARGUMENTS)})

    def __repr__(self) -> str:
        return f"<NCCL {version_text(self.version)} at {self.path!r}>"

    def _bind(self, name: str) -> Any:
        if name not in ARGUMENTS:
            raise AttributeError(f"nccl.h has no function {name!r}", name=name, obj=self)
        if not self.has(name):
            raise MissingFunctionError(self._why_missing(name))

        def check(result: int, function: object, arguments: object) -> int:
            if result != ncclSuccess and result != ncclInProgress:
                raise self.error(name, result)
            return result

        function: Any = self.cdll[name]  # indexing makes a new object, so `cdll` itself stays bare
        function.argtypes = ARGUMENTS[name]
        function.restype = OTHER_RESULTS.get(name, ncclResult_t)
        if name not in OTHER_RESULTS:
            function.errcheck = check
        return function

    def _why_missing(self, name: str) -> str:
        loaded = f"{self.path} (NCCL {version_text(self.version)})"
        release = release_text(since(name))
        if since(name) > self.version:
            return (
                f"{name} needs NCCL {release} or later, but {loaded} is loaded; upgrade the "
                "nvidia-nccl wheel, or name a newer library in PYNCCL_NCCL_LIBRARY"
            )
        return f"{loaded} does not export {name}, though NVIDIA's NCCL {release} and later do"

    def _text(self, name: str, argument: int | None) -> str:
        data: bytes | None = getattr(self, name)(argument) if self.has(name) else None
        return (data or b"").decode(errors="replace").strip()
