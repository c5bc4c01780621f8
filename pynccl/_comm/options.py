"""The settings of a communicator, once `init` has checked them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Options:
    timeout: float = 600.0
    check: bool = False
    deterministic: bool = False
    high_priority: bool = False
    config: Mapping[str, object] = field(default_factory=dict)
