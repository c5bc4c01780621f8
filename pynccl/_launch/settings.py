"""The options that init, init_all and spawn share: checked, and filled from the environment."""

from __future__ import annotations

import contextlib
import numbers
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._comm.connect import Options
from .._comm.options import read_name as read_name
from .._devices.device import Device
from .._errors import Error
from .._timeout import read_timeout
from .launchers import MOST_RANKS

BACKENDS = ("nccl", "host", "mpi")
_NAMES = (
    "backend",
    "device",
    "timeout",
    "check",
    "deterministic",
    "high_priority",
    "config",
    "name",
)
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


@dataclass(frozen=True)
class Settings:
    backend: str | None  # None leaves the choice to us
    backend_source: str  # how the backend was asked for, for messages
    device: Device | None
    device_failure: Error | None  # kept for later, when the other ranks can be told
    share_gpu: bool
    options: Options


def read_settings(call: str, given: Mapping[str, Any]) -> Settings:
    """Check the options of `call`. One that is missing or None comes from the environment."""
    for name in given:
        if name not in _NAMES:
            raise TypeError(f"{call}() has no option {name!r}; it takes {', '.join(_NAMES)}")
    device, device_failure = None, None
    try:
        device = None if given.get("device") is None else Device(given["device"])
    except Error as error:
        device_failure = error
    backend, source = read_backend(call, given.get("backend"))
    if backend and device and (backend == "nccl") != (device.kind == "cuda"):
        memory = "a GPU" if backend == "nccl" else "the CPU"
        raise ValueError(
            f"{call}: {source} works on {memory}, not on device '{device}'; leave one of them out"
        )
    options = Options(
        timeout=read_timeout(call, given.get("timeout")),
        check=read_flag(call, "check", given.get("check"), "PYNCCL_CHECK"),
        deterministic=read_flag(
            call, "deterministic", given.get("deterministic"), "PYNCCL_DETERMINISTIC"
        ),
        high_priority=read_flag(call, "high_priority", given.get("high_priority")),
        config=_config(call, given.get("config")),
        name=read_name(call, "name", given.get("name")),
        watch=not os.environ.get("PYNCCL_WATCH") or _environment_flag("PYNCCL_WATCH"),
        warn_after=_warn_after(call),
    )
    share_gpu = _environment_flag("PYNCCL_SHARE_GPU")
    return Settings(backend, source, device, device_failure, share_gpu, options)


def read_backend(call: str, backend: object) -> tuple[str | None, str]:
    """The backend that was asked for, if any, and how."""
    source = f"backend={backend!r}"
    if backend is None:
        backend = os.environ.get("PYNCCL_BACKEND")
        if not backend:
            return None, ""
        source = f"PYNCCL_BACKEND={backend!r}"
    if not isinstance(backend, str) or backend not in BACKENDS:
        kind = ValueError if isinstance(backend, str) else TypeError
        raise kind(f"{call}: {source} is not a backend; choose 'nccl', 'host' or 'mpi'")
    return backend, source


def whole_number(call: str, name: str, value: Any, *, least: int, most: int = MOST_RANKS) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{call}: {name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        shown = number if number.bit_length() <= 64 else f"a number of {number.bit_length()} bits"
        raise ValueError(f"{call}: {name} must be from {least} to {most}, not {shown}")
    return number


def _environment_flag(name: str) -> bool:
    text = os.environ.get(name, "")
    if text and text.strip().lower() not in _TRUE + _FALSE:
        raise ValueError(f"{name}={text!r} must be 1 or 0 (or true, false, yes, no, on, off)")
    return text.strip().lower() in _TRUE


def read_flag(call: str, name: str, value: object, variable: str | None = None) -> bool:
    if value is None:
        return variable is not None and _environment_flag(variable)
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{call}: {name} must be True or False, not {value!r}")
    return bool(value)


def _warn_after(call: str) -> float:
    text = os.environ.get("PYNCCL_WARN_AFTER")
    with contextlib.suppress(ValueError):
        if (seconds := float(text or Options.warn_after)) >= 0:
            return seconds
    raise ValueError(f"{call}: PYNCCL_WARN_AFTER={text!r} must be a number of seconds, or 0")


def _config(call: str, config: object) -> dict[str, object]:
    if config is None:
        return {}
    if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
        raise TypeError(
            f"{call}: config must map ncclConfig_t field names to values, "
            f"as in {{'blocking': 0}}, not {config!r}"
        )
    return dict(config)
