"""The module that src/glue builds. core.h there describes the classes and their fields."""

from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, Literal, Protocol, Self, TypeAlias, TypeVar

from numpy.typing import NDArray

_H = TypeVar("_H", bound=Handle)

SIGNAL_HOOK: int
SIGNATURE_BYTES: int
LAUNCH_COST: int
BUDGET: int
ENTRIES: int
TEXTS: int
LAUNCHED: int
DROPPED: int
UNHEALTHY: int
CHANGED: int
TO_SELF: int
CAPTURING: int
PENDING: int
SPOILT: int
FOLLOWED: int
CACHE_FULL: int
QUEUE_FULL: int
NO_MEMORY: int
NESTED: int
GARBAGE: int

deferred: list[tuple[Task, ...]]
pending_reads: Spans
pending_writes: Spans

class Hooks(Protocol):
    """All that C calls in Python. _comm/hooks.py has them. Whatever one raises is raised on."""

    def raise_error(self, library: Any, function: str, code: int, /) -> None:
        """A function of a runtime or an engine has failed."""
    def review(self, state: Any, /) -> None:
        """A task of it has ended, and something may have failed in the background."""
    def verify(self, task: Task, /) -> None:
        """Raise if another rank has made another call, or the communicator has stopped."""
    def await_turn(self, task: Task, /) -> None:
        """Wait until what must come before it has been launched, verified or delivered."""
    def run_guarded(self, tasks: tuple[Task, ...], /) -> None:
        """Call `run` under a tracer, or under a deadline because NCCL may block in it."""
    def run_checked(self, tasks: tuple[Task, ...], /) -> None:
        """Issue their plans with `run_batches`, each once the other ranks have the same call."""
    def start_launcher(self, task: Task, /) -> bool:
        """Start the thread that calls `resume` for this deferred task, or return False."""
    def break_off(self, task: Task, error: BaseException, /) -> BaseException:
        """Its launch cannot be finished, so fail what it touches. Returns what to raise."""
    def catch_up(self, task: Task, /) -> None:
        """Wait for the steps that it has issued so far."""
    def look_around(self, tasks: tuple[Task, ...], /) -> None:
        """This thread has been inside an engine for a while. Find out if that is in vain."""
    def await_signatures(self, task: Task, /) -> None:
        """Wait until it is known to match the other ranks' calls, or raise."""
    def settle(self, engine: Any, /) -> None:
        """Wait until a non-blocking communicator has launched a round."""
    def exchange(self, engine: Any, operations: list[Any], begun: object, /) -> None:
        """Put a round of MPI's on its streams, or wait for one that has begun, or explain it."""
    def give_up_round(self, engine: Any, operations: list[Any], round: object, /) -> None:
        """`exchange` has raised for a round that had begun. Keep what MPI may still use."""
    def site_of(self, frame: FrameType, /) -> bytes | None:
        """The user's line, or None for a frame of pynccl's own."""
    def running_task(self) -> object:
        """The current asyncio task, or None."""
    def leave_group(self, work: Any, /) -> None:
        """A `with group()` block has ended, and C has not launched it or not finished with it."""

class Failure:
    error: Any
    acknowledged: float

class Runtime:
    busy: set[Any]
    context: int
    fold_kernel: int
    forked: bool
    strided_kernel: int
    elementwise_kernel: int
    def wait_event(self, event: int, seconds: float, waited: float, /) -> bool:
        """Whether it fires in time. A wait that has `waited` for long may wake a little late."""
    def gpu_of(self, address: int, /) -> int | None: ...

class Engine:
    connected: set[int] | None
    brackets: Any
    comm: int
    troubled: bool
    blocking: bool
    stepwise: bool
    main_only: bool
    pyncclHostLabel: int
    pyncclHostDependOn: int
    def address_of_comm(self) -> int: ...

class Queue:
    runtime: Any
    failure: Any
    stream: int
    exposed: bool
    asked: bool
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
    def note_failed_writes(self) -> None: ...
    def free_for(self, queue: Queue | None, /) -> bool: ...
    def lease(
        self, runtime: Runtime, nbytes: int, shape: Any, dtype: Any, free: deque[Self], /
    ) -> Buffer: ...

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
    producer_waits: bool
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
    transfer_count: int
    fusable: bool
    among_neighbours: bool

class Plan:
    steps: Any
    label: bytes
    repeats: int
    serial: int
    reads: bool
    writes: bool
    transfer: bool
    to_self: bool
    blocks: bool
    hidden: bool
    leaf: bool
    leaves: int

class Staging:
    steps: Steps | None
    cpu_steps: Steps | None
    x_at: int
    out_at: int
    nbytes: int
    downloads: bool

class Program:
    hash: int | None
    objects: tuple[object, ...]
    collective: object
    parts: Any
    returns: bool
    results: tuple[Any, ...]

class Call:
    plan: Any
    staging: Any
    comm: Any
    queue: Any
    site: bytes | None
    source: Any
    target: Any
    captured: bool
    def __init__(self, plan: Plan, x: object, out: object, /) -> None: ...

class Work:
    calls: Any
    reads: Any
    writes: Any
    tasks: tuple[Task, ...]
    deliveries: Any
    claims: Any
    comms: Any
    lock: Any
    outer: Any
    first: int
    state: int
    waits: bool
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

class Scope:
    queues: tuple[Any, ...]
    deterministic: bool | None
    group: Any

class RankLog:
    memory: object
    progress: int
    lanes: int
    entries: int
    texts: int
    slots: int
    alarm: int
    local_ranks: int
    local_rank: int
    local_size: int
    pair_length: int
    disputed_lane: int
    disputed_number: int
    compares: bool
    like_nccl: bool

class CommState:
    engine: Any
    queue: Any
    programs: dict[object, Any]
    log: list[Any]
    sites: list[bytes | None]
    rank_log: RankLog | None
    exchanges_checks: bool
    failure: Any
    tracer: Any
    scratch: Buffer | None
    pinned: Buffer | None
    signatures: Buffer | None
    signatures_used: int
    signers: int
    holder: Task | None
    last: Task | None
    issued: int
    good: int
    hidden: int
    inside: int
    open: bool

class Task:
    comm: Any
    queue: Any
    calls: tuple[Call, ...]
    batch: tuple[Call, ...]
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
    may_defer: bool
    launcher: int
    is_settled: bool
    obstacles: int
    cleared: int
    turn: tuple[Task, ...]
    after: Any
    sharers: dict[Any, bool] | None
    scratch: Buffer | None
    pinned: Buffer | None
    plan_bytes: int
    staging_bytes: int
    pinned_bytes: int
    launching: bool
    done: bool
    is_shared: bool
    signature_room: int
    awaits_room: bool
    awaits_sums: bool
    is_verified: bool
    unverified_signature: tuple[int, int, int, int] | None
    unverified_input: Task | None
    def __init__(
        self, state: CommState | None, queue: Queue, calls: tuple[Call, ...], /
    ) -> None: ...
    def poll(self) -> bool: ...
    def deliver(self) -> None: ...
    def take_signatures(self) -> bool: ...
    def join(self, queue: Queue, waits_in_turn: bool, /) -> None: ...
    def spoil(self, failure: object, /) -> None: ...

class Spans:
    def add(self, start: int, stop: int, item: object, /) -> None: ...
    def find(self, start: int, stop: int, /) -> list[Any]: ...
    def clear(self) -> None: ...
    def __bool__(self) -> bool: ...

def set_hooks(hooks: Hooks, /) -> None: ...
def find_program(
    state: CommState,
    scope: Scope,
    collective: object,
    structure: object,
    arguments: tuple[Any, ...],
    operands: tuple[Any, ...],
    /,
) -> Program: ...
def submit(
    state: CommState,
    scope: Scope,
    queue: Queue,
    parts: tuple[Any, ...],
    operands: tuple[Any, ...] | None,
    /,
) -> Task | tuple[Call, ...] | None:
    """Launch a program, or record it. Returns a task or calls if they are not done with."""

def find_and_submit(
    state: CommState, collective: Any, arguments: tuple[Any, ...], operands: tuple[Any, Any], /
) -> Task | tuple[Call, ...] | Literal[False] | None:
    """`find_program` and then `submit`. False, with nothing done, if Python has work between."""

def add_pending(work: Work, /) -> None: ...
def remove_pending(work: Work, /) -> None: ...
def current_scope() -> Scope: ...
def change_scope(old: Scope, queues: tuple[Any, ...], deterministic: bool | None, /) -> None: ...
def resume(launcher: int, /) -> bool: ...
def tidy_after(launches: int, /) -> None: ...
def bounds(operand: object, /) -> tuple[int, int]: ...
def steps_in_order(tasks: tuple[Task, ...], /) -> list[tuple[int, Call, Any]]: ...
def look_around() -> None: ...
def count_up(address: int, /) -> int: ...
def wake_all(address: int, /) -> int: ...
def sleep_on(address: int, value: int, /) -> None: ...
def commit(tasks: tuple[Task, ...], may_wait: bool, /) -> bool: ...
def run(tasks: tuple[Task, ...], /) -> None: ...
def run_batches(tasks: tuple[Task, ...], /) -> None: ...
def mark(queue: Queue, after: tuple[Task, ...], in_turn: bool, /) -> Task | None: ...
def exclusively(state: CommState, queue: Queue, job: Callable[[], None], /) -> Task | None: ...
def is_launching(what: Task | CommState, /) -> bool: ...
def latest_serial() -> int: ...
def graph_destructor() -> int: ...
def take_ended_graph() -> int: ...
def unwrap(x: object, /) -> Any: ...
def wrap(kind: type[_H], buffer: Buffer, /) -> _H: ...
def owns_padding(array: object, /) -> bool: ...
def write_sizes(
    box: object,
    digest: int,
    room: int,
    counts: list[int],
    row_bytes: int,
    data: object,
    rows: int,
    /,
) -> None: ...
def read_sizes(
    box: object, digest: int, column: int, /
) -> tuple[list[int], bool, bool, bool] | None: ...
def join_enclosed(
    box: object, columns: int, column: int, row_bytes: int, out: object, /
) -> None: ...
def use_numpy(ndarray: type, table: object, /) -> Any: ...
def numpy_view(buffer: Buffer, /) -> NDArray[Any]: ...
def unguard(array: object, /) -> None: ...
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
def cpu_views(
    table: object, arrays: tuple[Any, ...], dtypes: dict[int, Any], /
) -> list[Any] | None: ...
def hash_layouts(table: object, arrays: tuple[Any, ...], /) -> int | None: ...
def is_current(runtime: Runtime, /) -> bool: ...
def use_mpi(
    address_of: Callable[[str], int],
    fold: int,
    in_place: int,
    threaded: bool,
    collective_piece: int,
    transfer_piece: int,
    /,
) -> None: ...
def use_mpi_type(type: int, handle: int, width: int, /) -> None: ...
def use_mpi_op(type: int, op: int, handle: int, /) -> int: ...
def open_mpi_comm(engine: Engine, handle: int, rank: int, size: int, /) -> object: ...
def begin_round(packed: bytes, /) -> object: ...
def advance_round(round: object, /) -> bool: ...
def fault_of_round(round: object, /) -> tuple[int, int, int, int, int, bytes] | None: ...
def give_up_round(round: object, seconds: float, /) -> tuple[bool, bool]: ...
