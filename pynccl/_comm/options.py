"""The settings of a communicator, once `init` has checked them."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from .._timeout import DEFAULT_TIMEOUT

_LONGEST_NAME = 200


@dataclass(frozen=True)
class Options:
    timeout: float = DEFAULT_TIMEOUT  # may be math.inf
    check: bool = False
    deterministic: bool = False
    high_priority: bool = False
    config: Mapping[str, object] = field(default_factory=dict)
    name: str | None = None
    watch: bool = True
    warn_after: float = 60.0  # 0 for never
    handshake: bool = True  # false if the peers are not pynccl: send only the user's own calls


def read_name(call: str, option: str, value: object) -> str | None:
    """Check a name, which will be shown in messages."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"{call}: {option} must be a string, not {value!r}")
    if not 0 < len(value) <= _LONGEST_NAME or not value.isprintable():
        raise ValueError(
            f"{call}: {option} must be 1 to {_LONGEST_NAME} printable characters, "
            f"not {reprlib.repr(value)}"
        )
    return str(value)
