"""The module that src/glue builds. core.h there describes the classes and their fields."""

from collections import deque
from collections.abc import Callable
from typing import Any, Self, TypeAlias, TypeVar

_T = TypeVar("_T")
_H = TypeVar("_H", bound=Handle)

SIGNAL_HOOK: int
LAUNCH_COST: int
BUDGET: int
ENTRIES: int
TEXTS: int
OTHER_DEVICE: int
OTHER_SHAPE: int
OTHER_DTYPE: int
READ_ONLY: int
STRIDED: int
OVERLAP: int
STAGED: int

class Runtime:
    busy: set[Any]
    context: int
    fold_kernel: int
    forked: bool
    pyncclHostFold: int
    strided_kernel: int
    pyncclHostStridedCopy: int
    def await_event(self, event: int, seconds: float, waited: float, /) -> bool: ...
    def gpu_of(self, address: int, /) -> int | None: ...

class Engine:
    connected: set[int] | None
    brackets: Any
    comm: int
    troubled: bool
    blocking: bool
    stepwise: bool
    pyncclHostLabel: int
    pyncclHostDependOn: int
    def address_of_comm(self) -> int: ...

class Queue:
    runtime: Any
    failure: Any
    stream: int
    exposed: bool
    implicit: bool
    load: int
    oldest: Task | None
    tasks: list[Task]
    def poll(self) -> bool: ...
    def capturing(self) -> bool: ...

class Allocation:
    damage: tuple[tuple[int, int, Any], ...] | None
    followed: tuple[Any, ...] | None
    address: int
    nbytes: int
    lent: bool
    uses: tuple[Task, ...]
    writers: tuple[Task, ...]
    def review(self) -> None: ...
    def free_for(self, queue: Queue | None, /) -> bool: ...
    def lease(self, nbytes: int, shelf: deque[Self], cached: bool, /) -> object: ...

class Buffer:
    runtime: Any
    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: Any
    owner: object
    allocation: Any
    readonly: bool
    strides: tuple[int, ...] | None
    producer: Any
    blocks: bool
    def __init__(
        self,
        runtime: Runtime,
        address: int,
        nbytes: int,
        shape: tuple[int, ...] | None,
        dtype: Any,
        owner: object,
        allocation: Allocation | None,
        readonly: bool,
        /,
    ) -> None: ...

class Handle:
    _buffer: Buffer

class Steps:
    packed: bytes
    flat: list[Any]
    round_count: int
    cost: int
    scratch_bytes: int
    fusable: bool

class Plan:
    steps: Any
    runtime: Any
    shape: tuple[int, ...]
    out_shape: tuple[int, ...]
    dtype: Any
    label: bytes
    repeats: int
    in_bytes: int
    out_bytes: int
    in_place: int
    serial: int
    reads: bool
    writes: bool
    transfer: bool
    to_self: bool
    blocks: bool
    has_gaps: bool
    hidden: bool
    leaf: bool
    leaves: int

class Call:
    plan: Any
    site: bytes | None
    source: Any
    target: Any
    source_doubts: int
    target_doubts: int
    blocks: bool
    snapshot: bool
    def __init__(self, plan: Plan, x: object, out: object, /) -> None: ...

class Group:
    entries: list[Any]
    reads: Spans
    writes: Spans
    open: bool

class Scope:
    queues: tuple[Any, ...]
    deterministic: bool | None
    outside: Any
    group: Any
    thread: int

class Desk:
    memory: object
    progress: int
    lanes: int
    entries: int
    texts: int
    slots: int
    alarm: int
    seats: int
    seat: int
    seat_count: int
    pair_length: int
    disputed_lane: int
    disputed_number: int
    compares: bool
    like_nccl: bool

class Member:
    engine: Any
    queue: Any
    recalled: dict[int, object]
    log: list[Any]
    sites: list[bytes | None]
    desk: Desk | None
    exchanges_checks: bool
    failure: Any
    tracer: Any
    scratch: Buffer | None
    holder: Task | None
    last: Task | None
    issued: int
    good: int
    hidden: int
    inside: int
    open: bool

class Task:
    member: Any
    queue: Any
    calls: tuple[Call, ...]
    failure: Any
    behind: Any
    waits: tuple[Task, ...]
    inputs: tuple[Task, ...]
    event: int
    serial: int
    ticket: int
    sequence: int
    cost: int
    kind: int
    thread: int
    here: bool
    capturing: bool
    blocks: bool
    chores: bool
    launching: bool
    done: bool
    is_shared: bool
    def __init__(self, member: Member | None, queue: Queue, calls: tuple[Call, ...], /) -> None: ...
    def poll(self) -> bool: ...
    def capture(self, scratch: Buffer | None, /) -> None: ...
    def spoil(self, failure: object, /) -> None: ...

class Spans:
    def add(self, start: int, stop: int, item: object, /) -> None: ...
    def find(self, start: int, stop: int, /) -> list[Any]: ...
    def claim(self, reads: Spans, calls: tuple[Call, ...], /) -> bool: ...

def recall(maker: Callable[..., _T], member: Member, like: object, /, *arguments: object) -> _T: ...
def submit(
    member: Member, queue: Queue, calls: tuple[Call, ...], scope: object, depth: int = 0, /
) -> None:
    """Record the parts of one call in the open group, or else launch them.

    The search for the user's line begins `depth` frames up.
    """

def launch(tasks: tuple[Task, ...], results: object, will_wait: bool, joins: object, /) -> None:
    """Launch a task for each communicator, together.

    With `results`, they are added to it. With None, this waits for them if their buffers need that.
    `joins` has the further streams that a communicator's calls were given, or is None.
    """

def call(
    member: Member, name: str, op: Any, peer: Any, flag: Any, x: Any, out: Any, stream: Any, /
) -> Any:
    """Every call of fixed size on one array. `flag` is its `tiled` or `exclusive`."""

def repeat(member: Member, name: str, calls: tuple[Call, ...], stream: Any, /) -> None: ...
def locate(member: Member, name: str, stream: Any, /) -> tuple[Any, Any]:
    """The current scope, and the queue for a call. Raises if the communicator has stopped."""

def use_python(*functions: object) -> None: ...
def steps_in_order(tasks: tuple[Task, ...], /) -> list[tuple[int, Call, Any]]: ...
def look_around() -> None: ...
def count_up(address: int, /) -> int: ...
def wake_all(address: int, /) -> int: ...
def sleep_on(address: int, value: int, /) -> None: ...
def commit(tasks: tuple[Task, ...], will_wait: bool, /) -> bool: ...
def run(tasks: tuple[Task, ...], /) -> None: ...
def mark(queue: Queue, after: tuple[Task, ...], /) -> Task: ...
def exclusively(member: Member, queue: Queue, job: Callable[[], None], /) -> Task: ...
def is_launching(what: Task | Member, /) -> bool: ...
def latest_serial() -> int: ...
def graph_destructor() -> int: ...
def take_ended_graph() -> int: ...
def unwrap(x: object, /) -> Any: ...
def wrap(kind: type[_H], buffer: Buffer, /) -> _H: ...
def any_overlap(calls: list[Call], /) -> bool: ...
def owns_padding(array: object, /) -> bool: ...
def may_overlap(first: Call, second: Call, /) -> bool: ...
def fill_envelopes(
    box: object,
    digest: int,
    room: int,
    counts: list[int],
    row_bytes: int,
    data: object,
    rows: int,
    /,
) -> None: ...
def read_envelopes(
    box: object, digest: int, column: int, counts: object, /
) -> tuple[int, bool, bool, bool] | None: ...
def empty_envelopes(
    box: object, columns: int, column: int, row_bytes: int, out: object, /
) -> None: ...
def use_numpy(ndarray: type, /) -> Any: ...
def unguard(array: object, /) -> None: ...
def address(buffer: object, /) -> int: ...
def copy_bytes(array: object, address: int, into_array: bool, /) -> None: ...
def swap_watcher(function: Callable[[], None] | None, /) -> Callable[[], None] | None: ...
def raise_interruption() -> None: ...
def instantiate_system_exit() -> None: ...
def fail_at_exit() -> None: ...
def pause_at_exit(seconds: float, /) -> None: ...
def limit_exit(seconds: float, message: str, /) -> None: ...
def memfd_create(name: str, /) -> int: ...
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

_Tensor: TypeAlias = tuple[
    object, int, tuple[int, ...], tuple[int, ...] | None, tuple[int, int, int], int, int, int
]

def import_dlpack(capsule: object, /) -> _Tensor: ...
def exchange_dlpack(table: object, array: object, /) -> tuple[object, int, int, int] | None: ...
def plain_buffer(capsule: object, runtime: Runtime, dtypes: dict[int, Any], /) -> Buffer | None: ...
def is_current(runtime: Runtime, /) -> bool: ...
