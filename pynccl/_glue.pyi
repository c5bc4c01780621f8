from collections.abc import Callable
from typing import Any

SIGNAL_HOOK: int

class Counters:
    issued: int
    good: int
    retired: int
    ready: bool

class Pooled:
    def __del__(self) -> None: ...

class Launch:
    def __init__(
        self,
        keep: object,
        port: int,
        label: int,
        function: int,
        count: int,
        in_bytes: int,
        out_bytes: int,
        alignment: int,
        in_place: int,
        buffers: int,
        type: int,
        /,
        *extras: int,
    ) -> None: ...
    @staticmethod
    def addresses(x: object, out: object, /, *layout: int) -> tuple[int, int] | None: ...
    def on_stream(self, x: int, out: int, stream: int, event: int, sequence: int, /) -> int: ...

def address(buffer: object, /) -> int: ...
def swap_watcher(function: Callable[[], None] | None, /) -> Callable[[], None] | None: ...
def raise_interruption() -> None: ...
def fail_at_exit() -> None: ...
def make_inline(*fields: object) -> Callable[[object, object], bool]: ...
def make_prepared(*fields: object) -> Callable[[], Any]: ...
def convert_pointer(
    for_int: Callable[[int], Any], otherwise: Callable[[Any], Any], value: object, /
) -> Any: ...
def export_dlpack(
    owner: object,
    address: int,
    shape: tuple[int, ...],
    code: int,
    bits: int,
    device_type: int,
    device_id: int,
    versioned: bool,
    flags: int,
    /,
) -> object: ...
def import_dlpack(
    capsule: object, /
) -> tuple[
    object, int, tuple[int, ...], tuple[int, ...] | None, tuple[int, int, int], int, int, int
]: ...
