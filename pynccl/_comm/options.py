"""The settings of a communicator, once `init` has checked them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    timeout: float = 600.0  # may be math.inf
    check: bool = False
    deterministic: bool = False
    high_priority: bool = False
    config: Mapping[str, object] = field(default_factory=dict)
    name: str | None = None
    handshake: bool = True  # false if the peers are not pynccl: send only the user's own calls
