"""Devices, and which one is meant when none is named."""

from __future__ import annotations

import numbers
import os
import re
import threading
from typing import Any, TypeAlias

from . import cuda_driver
from .base import Runtime
from .cpu import CpuRuntime
from .cuda import CudaRuntime
from .cuda_driver import device_count as device_count
from .cuda_driver import driver_version as driver_version

DeviceLike: TypeAlias = "Device | str | int"

_runtimes: dict[str, CpuRuntime | CudaRuntime] = {}
_runtimes_lock = threading.Lock()
_process_default: Device | None = None


class _Chosen(threading.local):
    device: Device | None = None  # by `init`, on this thread


chosen_here = _Chosen()


class Device:
    """Where arrays live and streams run: `Device("cpu")`, `Device("cuda:0")` or `Device(0)`."""

    __module__ = "pynccl"
    __slots__ = ("_index", "_text")
    _index: int
    _text: str

    def __init__(self, device: DeviceLike) -> None:
        if isinstance(device, Device):
            self._text, self._index = device._text, device._index
            return
        if isinstance(device, bool) or not isinstance(device, str | numbers.Integral):
            raise TypeError(f"device is {device!r}; pass 'cpu', 'cuda:N' or a GPU's number")
        if device == "cpu":
            self._text, self._index = "cpu", 0
            return
        text = device if isinstance(device, str) else f"cuda:{device}"
        if not re.fullmatch(r"cuda(:[0-9]+)?", text):
            raise ValueError(f"there is no device {device!r}; pass 'cpu' or 'cuda:N'")
        chosen = chosen_here.device or _process_default
        index = int(text[5:]) if text[5:] else chosen.index if chosen else 0
        if f"cuda:{index}" not in _runtimes and index >= (count := device_count()):
            seen = f"only cuda:0 to cuda:{count - 1} are visible" if count else "no GPU is visible"
            raise ValueError(f"there is no device cuda:{index}: {seen}; see `pynccl doctor`")
        self._text, self._index = f"cuda:{index}", index

    @property
    def kind(self) -> str:
        """Either "cuda" or "cpu"."""
        return self._text.partition(":")[0]

    @property
    def index(self) -> int:
        """The GPU's number in this process; 0 for the CPU."""
        return self._index

    @property
    def name(self) -> str:
        """The GPU's product name, or "CPU"."""
        return str(self._fact("name", "CPU"))

    @property
    def uuid(self) -> str:
        """What identifies the GPU across processes; empty for the CPU."""
        return str(self._fact("uuid", ""))

    @property
    def compute_capability(self) -> int:
        """90 for sm_90; 0 for the CPU."""
        return int(self._fact("compute_capability", 0))

    @property
    def memory(self) -> int:
        """Its memory, in bytes."""
        return int(self._fact("memory", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")))

    @property
    def priority_range(self) -> tuple[int, int]:
        """The least and the most urgent stream priority. As in CUDA, lower is more urgent."""
        return runtime_of(self).priority_range

    def _fact(self, name: str, on_cpu: object) -> Any:
        return on_cpu if self._text == "cpu" else cuda_driver.describe(self._index)[name]

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Device({self._text!r})"

    def __reduce__(self) -> tuple[type[Device], tuple[str]]:
        return Device, (self._text,)


def runtime_of(device: DeviceLike | None) -> Runtime:
    """The runtime of `device`, or of the default device."""
    device = default_device() if device is None else Device(device)
    runtime = _runtimes.get(device._text)
    if runtime is None:
        with _runtimes_lock:
            runtime = _runtimes.get(device._text)
            if runtime is None:
                runtime = CpuRuntime() if device.kind == "cpu" else CudaRuntime(device.index)
                _runtimes[device._text] = runtime
    return runtime


def default_device() -> Device:
    """The device that `init` chose. Before any `init`, a guess that follows PYNCCL_BACKEND."""
    chosen: Device | None = chosen_here.device or _process_default
    if chosen is not None:
        return chosen
    on_cpu = os.environ.get("PYNCCL_BACKEND") in ("host", "mpi") or not device_count()
    return Device("cpu" if on_cpu else 0)


def set_default_device(device: Device) -> None:
    """Make it this thread's default, and that of threads that choose none."""
    global _process_default
    chosen_here.device = device
    if _process_default is None or threading.current_thread() is threading.main_thread():
        _process_default = device


def _disown_runtimes() -> None:
    global _runtimes_lock
    _runtimes_lock = threading.Lock()
    for runtime in _runtimes.values():
        runtime.disown()
    _runtimes.pop("cpu", None)  # a child may start afresh on the CPU, but never on a GPU


os.register_at_fork(after_in_child=_disown_runtimes)
