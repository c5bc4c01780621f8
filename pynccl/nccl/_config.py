"""Filling in a `ncclConfig_t`, with the checks that neither ctypes nor NCCL makes."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Mapping
from typing import SupportsIndex

from ._constants import NCCL_VERSION_CODE
from ._types import _PREAMBLE, NCCL_CONFIG_INITIALIZER, ncclConfig_t
from ._versions import release_text, since, version_text

_OPTIONS = {field[0]: field[1] for field in ncclConfig_t._fields_[len(_PREAMBLE) :]}
# NCCL keeps the pointer to commName, and hands it on to every split. So no text is ever freed.
_texts: dict[bytes, bytes] = {}


def make_config(version: int, fields: Mapping[str, object]) -> ncclConfig_t:
    """A config for a library of this version. NCCL would silently drop a field it lacks."""
    config = NCCL_CONFIG_INITIALIZER()
    # Never claim a newer header than ours: NCCL would read our padding as a field of its own.
    config.version = min(version, NCCL_VERSION_CODE)
    for name, value in fields.items():
        if name not in _OPTIONS:
            known = ", ".join(option for option in _OPTIONS if since(option) <= version)
            raise ValueError(f"config: ncclConfig_t has no option {name!r}; choose from {known}")
        if since(name) > version:
            raise ValueError(
                f"config: {name} needs NCCL {release_text(since(name))} or later, but "
                f"{version_text(version)} is loaded; leave it out or upgrade NCCL"
            )
        convert = _text if _OPTIONS[name] is ctypes.c_char_p else _integer
        if value is not None:
            setattr(config, name, convert(name, value))
    if fields.get("minCTAs") is not None:
        if fields.get("maxCTAs") is None:
            config.maxCTAs = 2**31 - 1  # NCCL refuses minCTAs alone, and lowers this to its limit
        elif config.minCTAs > config.maxCTAs:
            raise ValueError(
                f"config: minCTAs is {config.minCTAs}, which is more than maxCTAs, {config.maxCTAs}"
            )
    return config


def _text(name: str, value: object) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    if not isinstance(data, bytes):
        raise TypeError(f"config: {name} must be a str or bytes, not {value!r}")
    if b"\0" in data:
        raise ValueError(f"config: {name} is a C string, so it cannot hold a NUL: {value!r}")
    return _texts.setdefault(data, data)


def _integer(name: str, value: object) -> int:
    if not isinstance(value, SupportsIndex):
        raise TypeError(f"config: {name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not -(2**31) <= number < 2**31:
        raise ValueError(f"config: {name} must fit a 32-bit int, and {number} does not")
    return number
