"""How long a wait may go without progress: `timeout=`, else PYNCCL_TIMEOUT, else the default."""

from __future__ import annotations

import numbers
import os

DEFAULT_TIMEOUT = 600.0


def read_timeout(call: str, value: object = None) -> float:
    """Check the `timeout=` of `call`. None stands for the environment's."""
    if value is None:
        text = os.environ.get("PYNCCL_TIMEOUT")
        if not text:
            return DEFAULT_TIMEOUT
        source = f"PYNCCL_TIMEOUT={text!r}"
        try:
            seconds = float(text)
        except ValueError:
            raise ValueError(f"{call}: {source} must be a number of seconds") from None
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        source, seconds = f"timeout={value!r}", float(value)
    else:
        raise TypeError(f"{call}: timeout must be a number of seconds, not {value!r}")
    if not seconds > 0:
        raise ValueError(f"{call}: {source} must be a positive number of seconds, or inf")
    return seconds
