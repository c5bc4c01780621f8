/* The objects that a launch works on. docs/architecture.md follows one call through them.
 *
 * Python resolves a call once, into a program, and C runs it. Python makes most of these objects;
 * several are base classes, which the Python class of the same name completes. Until a task is
 * noted, C only reports what stands in its way, and Python deals with that. From then on C keeps
 * control, so that Ctrl-C cannot strand the task, and reaches Python through `hooks`.
 *
 * No other thread or signal handler runs while C holds the GIL and calls no Python, so these
 * objects need no lock.
 *
 * In each struct the references to Python objects come first. They are None when unset. */
#ifndef PYNCCL_CORE_H
#define PYNCCL_CORE_H

#include "../elementwise/job.h"
#include "../fold/job.h"
#include "../strided/job.h"
#include "glue.h"

typedef struct Task Task;

/* A short list of tasks. */
struct tasks {
    Task **at, *few[2];
    int count, capacity;
};

/* Why a communicator stopped, or a launch broke off. */
typedef struct {
    PyObject_HEAD
    PyObject *error;
    double acknowledged; /* the serial of the last task before the user moved on */
} Failure;

/* One device. The CPU's library has functions of the same form as CUDA's. */
typedef struct {
    PyObject_HEAD
    PyObject *busy;              /* the set of its queues that have tasks in flight */
    void *context, *fold_kernel; /* NULL on the CPU */
    void *strided_kernel, *elementwise_kernel;
    char forked;
    void **spare_events;
    size_t spare_count, event_count;
    int (*cuCtxGetCurrent)(void **context);
    int (*cuCtxPushCurrent)(void *context);
    int (*cuCtxPopCurrent)(void **context);
    int (*cuThreadExchangeStreamCaptureMode)(int *mode);
    int (*cuStreamIsCapturing)(void *stream, int *status);
    int (*cuPointerGetAttribute)(void *answer, int attribute, void *address);
    int (*cuStreamWaitEvent)(void *stream, void *event, unsigned flags);
    int (*cuEventCreate)(void **event, unsigned flags);
    int (*cuEventRecord)(void *event, void *stream);
    int (*cuEventQuery)(void *event);
    int (*cuMemcpyAsync)(void *to, const void *from, size_t bytes, void *stream);
    int (*cuMemsetD8Async)(void *to, unsigned char value, size_t count, void *stream);
    int (*cuMemsetD16Async)(void *to, unsigned short value, size_t count, void *stream);
    int (*cuMemsetD32Async)(void *to, unsigned value, size_t count, void *stream);
    int (*cuLaunchKernel)(void *kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned shared_bytes, void *stream, void **arguments, void **extra);
    int (*pyncclHostEventWait)(void *event, double seconds);
    int (*pyncclHostFold)(const struct fold_job *job, void *stream);
    int (*pyncclHostStridedCopy)(const struct strided_job *job, unsigned boxes, void *stream);
    int (*pyncclHostElementwise)(const struct elementwise_job *job, void *stream);
} Runtime;

/* One rank's end of a communicator in a library. MPI has none of the functions: see mpi.h. */
#define BUFFERS const void *in, void *out, size_t count, int type
#define WHERE void *comm, void *stream
typedef struct {
    PyObject_HEAD
    PyObject *connected; /* the kinds of task that cannot block in the library; None: all */
    PyObject *brackets;  /* by Steps: a dict of (least, most, kind, thread), counts as safe as kind */
    void *comm;          /* NULL once it is destroyed */
    char troubled;       /* only Python can tell whether it has failed */
    char blocking;       /* a call has reached its stream when it returns */
    char main_only;      /* it must be called on the user's own thread */
    char stepwise;       /* each kernel is launched only once it can start: see _engines/gpus.py */
    int (*ncclAllReduce)(BUFFERS, int op, WHERE);
    int (*ncclReduce)(BUFFERS, int op, int root, WHERE);
    int (*ncclReduceScatter)(BUFFERS, int op, WHERE);
    int (*ncclBroadcast)(BUFFERS, int root, WHERE);
    int (*ncclAllGather)(BUFFERS, WHERE);
    int (*ncclGather)(BUFFERS, int root, WHERE);
    int (*ncclScatter)(BUFFERS, int root, WHERE);
    int (*ncclAlltoAll)(BUFFERS, WHERE);
    int (*ncclSend)(const void *in, size_t count, int type, int peer, WHERE);
    int (*ncclRecv)(void *out, size_t count, int type, int peer, WHERE);
    int (*ncclGroupStart)(void);
    int (*ncclGroupEnd)(void);
    int (*ncclRedOpCreatePreMulSum)(int *op, const void *scalar, int type, int where, void *comm);
    int (*ncclRedOpDestroy)(int op, void *comm);
    int (*ncclCommGetAsyncError)(void *comm, int *error);
    void (*pyncclHostLabel)(void *comm, const void *label, uint64_t sequence);
    void (*pyncclHostDependOn)(void *comm, void *source, uint64_t sequence);
} Engine;

/* A stream, and its tasks in flight, oldest first. */
typedef struct {
    PyObject_HEAD
    Runtime *runtime;
    PyObject *failure; /* of a task that it has passed */
    void *stream;
    char exposed;  /* the user can put other libraries' work on the stream */
    char asked;    /* a DLPack producer was given the stream, and may capture it into a graph */
    char implicit; /* pynccl chose it, so the user will not order anything after it */
    Task *oldest, *newest;
    Py_ssize_t load; /* the sum of their costs */
} Queue;

/* What a queue may have in flight. The driver blocks at about 1,000 entries on a stream, and NCCL at
 * about 10,000 operations, where no deadline reaches. A launch costs 16, which leaves room for its
 * event and two waits. NCCL surrounds each of its kernels with up to four entries of its own. Each
 * further operation inside an NCCL group costs 1. */
enum { LAUNCH_COST = 16, NCCL_LAUNCH_COST = 24, BUDGET = 256 * LAUNCH_COST };

/* Memory, and the last tasks on it. */
typedef struct {
    PyObject_HEAD
    PyObject *damage;   /* (start, stop, failure) for each range that holds garbage */
    PyObject *followed; /* the queues on which other libraries may use it */
    char *address;
    Py_ssize_t nbytes;
    char lent;            /* CPU memory that another library can see */
    struct tasks uses;    /* the last read or write on each queue */
    struct tasks writers; /* those of the last launch that wrote to it */
} Allocation;

/* An array in a device's memory. */
typedef struct {
    PyObject_HEAD
    PyObject *runtime, *shape, *dtype;
    PyObject *owner;        /* keeps the memory alive: a Lease, or the lender's object */
    Allocation *allocation; /* None if it is borrowed for one call only */
    PyObject *strides;      /* None, unless it is borrowed for one call and is not contiguous */
    PyObject *producer;     /* the queue that its library works on, if pynccl must order that */
    char *address;
    Py_ssize_t nbytes;
    char readonly, blocks;
    char producer_waits; /* for the call in turn */
} Buffer;

/* One NCCL call, copy, memset, fold, elementwise job or strided copy. pynccl/_plans/steps.py packs these. */
enum step_kind {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL,
    SEND, RECV, COPY, MEMSET, FOLD, ELEMENTWISE, BOXES,
};
enum { NOWHERE, X, OUT, SCRATCH, PINNED, LEAVES }; /* from LEAVES on: the x and the out of each leaf */
enum { BEFORE, TOGETHER, AFTER, PHASES }; /* of a round: local steps, NCCL's calls, local steps */
struct step {
    int64_t kind, stage; /* stage = round * PHASES + phase */
    struct place { int64_t buffer, offset; } target, source, second;
    int64_t count, type, op, peer; /* ELEMENTWISE has the type of its source as `peer` */
    int64_t width; /* of `value`: a memset's pattern, or the scalar of a pre-multiplied sum or ELEMENTWISE */
    uint64_t value;
    int64_t rows, stride, prefixes; /* of BOXES: how many, and where in `packed` they begin */
    double scale;
};

typedef struct {
    PyObject_HEAD
    PyObject *packed; /* bytes: an array of struct step */
    PyObject *flat;   /* the same steps as Python objects */
    Py_ssize_t round_count, cost, scratch_bytes;
    Py_ssize_t transfer_count; /* of its sends and recvs */
    char fusable;              /* one collective, which may share an NCCL group with others */
    char among_neighbours;     /* a halo exchange, in which no rank waits for a far one */
} Steps;

/* A checked call without buffers: what all ranks agree on. */
typedef struct {
    PyObject_HEAD
    Steps *steps;
    PyObject *label;    /* a digest and a text, for other ranks; None in a local copy or fill */
    Py_ssize_t repeats; /* multiplies the count of every step */
    Py_ssize_t serial;
    char reads, writes; /* whether this rank uses x, and out */
    char transfer;      /* a send or recv of the user's */
    char to_self, blocks;
    char hidden; /* a part of another call, with no number of its own */
    /* A call that packs a tree's leaves is followed by a call for each of them. Such a leaf only
     * stands for its buffers: it has no steps, and is not even numbered as a part. */
    char leaf;
    Py_ssize_t leaves;
} Plan;

/* The copies around a plan, for arrays that the engine cannot use as they are (_plans/staging.py).
 * Each Steps is one round without NCCL calls, or None. */
typedef struct {
    PyObject_HEAD
    Steps *steps;            /* on the stream: pack or upload, and unpack or download */
    Steps *cpu_steps;        /* into pinned memory before the launch, and out of it after the end */
    Py_ssize_t x_at, out_at; /* where the plan finds them in the call's scratch; -1: not staged */
    Py_ssize_t nbytes;       /* of that scratch, and with `cpu_steps` also of pinned memory */
    char downloads;
} Staging;

/* All that a call does on this rank, for arrays of certain kinds and layouts (_comm/program.py). */
typedef struct {
    PyObject_HEAD
    PyObject *hash, *words, *objects; /* its key (key.c). Without a hash it cannot be cached. */
    PyObject *collective;
    PyObject *parts;   /* for each call: its plan, its staging, and which operands are its x and out */
    PyObject *returns; /* whether this rank gets a result */
    PyObject *results; /* for each leaf, the plan that writes its result; empty if none does */
} Program;

/* A plan with buffers. Each is a Buffer, a NumPy array or None. */
typedef struct {
    PyObject_HEAD
    Plan *plan;
    Staging *staging;
    struct CommState *comm; /* this and the queue are set while it is recorded */
    Queue *queue;
    PyObject *site;            /* the user's line, as a struct text */
    PyObject *source, *target; /* None where this rank does not use it */
    struct side {
        char *address;          /* of the first element */
        char *start, *stop;     /* it lies between these */
        Allocation *allocation; /* or NULL */
        uint64_t layout;        /* a hash, of a NumPy array */
    } in, out;
    Py_ssize_t index, sequence;       /* in its task, and on its communicator; 0 until it has them */
    Py_ssize_t scratch_at, pinned_at; /* of its staging, within that of its task */
    char blocks;                      /* the caller is to wait for it */
    char captured;                    /* it was made during a CUDA graph capture */
} Call;

/* A group: the calls that its `with` block records, and then their tasks (group.c). */
enum { UNUSED, RECORDING, LAUNCHED, DROPPED };
typedef struct Work {
    PyObject_HEAD
    PyObject *calls;          /* a list. This and the next two are shared with an outer group. */
    PyObject *reads, *writes; /* Spans of those calls */
    PyObject *tasks;
    PyObject *deliveries; /* a list of functions that complete its NumPy results */
    PyObject *claims;     /* a closer look at the memory of its calls, once one is needed */
    PyObject *comms;      /* that have it among their unfinished groups */
    PyObject *lock;       /* held while it is delivered */
    struct Work *outer;
    struct Scope *before, *inside; /* while its block is open */
    Py_ssize_t first;              /* the index of its first call */
    int state;
    char open, waits;
} Work;

/* What the open `with` blocks have chosen (scope.c). It never changes. */
typedef struct Scope {
    PyObject_HEAD
    PyObject *queues;        /* of the current streams, innermost last */
    PyObject *deterministic; /* None: as the communicator says */
    PyObject *task;          /* the asyncio task that it belongs to, if any */
    struct Scope *outside;   /* and then what the thread had before */
    Work *group;
    unsigned long thread; /* that it belongs to */
} Scope;

/* A rank's part of the memory through which the ranks of a machine watch each other (watch.c). */
enum { ENTRIES = 8192, TEXTS = 1024 };
#define CHANGING UINT64_MAX
typedef struct {
    PyObject_HEAD
    PyObject *memory; /* keeps what follows mapped */
    struct progress { uint64_t issued, good, grouping, captured; } *progress;
    struct lane { uint64_t count, digest; } *lanes;
    struct entry { uint64_t sequence, lane, number, digest, fused, call, site; } *entries; /* a ring */
    struct text { uint64_t name; char words[120]; } *texts; /* what `call` and `site` name */
    uint64_t *slots;          /* shared: a ring for the collectives, and one for each pair */
    struct alarm {
        _Atomic uint64_t fault;   /* not 0 once a rank has found one that concerns all */
        _Atomic uint64_t notices; /* how many ranks are about to abort kernels (_watch/halts.py) */
    } *alarm;                 /* shared */
    int64_t *local_ranks;     /* each rank's place among those of this machine, or -1 */
    Py_ssize_t local_rank, local_size, pair_length;
    Py_ssize_t disputed_lane, disputed_number; /* the first call that differed, or 0 */
    char compares;                             /* the engine does not */
    char like_nccl;
} RankLog;

/* One rank's state in a communicator. Its calls are numbered from 1. */
typedef struct CommState {
    PyObject_HEAD
    Engine *engine;
    PyObject *queue;       /* of calls that name no stream */
    PyObject *programs;    /* a dict (key.c) */
    PyObject *log, *sites; /* rings of the latest calls' plans and sites */
    RankLog *rank_log;
    PyObject *failure; /* once set, the calls after `good` never will be */
    PyObject *tracer;
    Buffer *scratch; /* one will do, because its tasks run one after another */
    Buffer *pinned;  /* for small NumPy arrays; it is free while no task refers to it */
    Buffer *signatures; /* pinned too (signatures.c) */
    Task *holder;    /* the latest task to take its turn */
    Task *last;      /* the latest task to reach a stream */
    Py_ssize_t issued, good, hidden;
    Py_ssize_t inside; /* how many threads are launching on it */
    Py_ssize_t signers; /* how many ranks it has, if its calls carry signatures; else 0 */
    Py_ssize_t signatures_used;
    uint64_t digest;   /* of the collectives that it has signed */
    Py_ssize_t last_summed; /* the sequence of the latest of those */
    char open;         /* it takes calls */
    char exchanges_checks;
} CommState;

/* What can stand in the way of a launch. _streams/launch.py and _comm/launch.py deal with each. */
#define OBSTACLES(X) \
    X(UNHEALTHY)  /* the communicator has stopped, or may have failed */               \
    X(CHANGED)    /* a NumPy array has another layout than when its call was made */   \
    X(TO_SELF)    /* a send to this rank needs its recv */                             \
    X(CAPTURING)  /* a CUDA graph is involved */                                       \
    X(PENDING)    /* a group that was not waited for may use the same memory */        \
    X(SPOILT)     /* a failed call has left garbage in one of its allocations */       \
    X(FOLLOWED)   /* other libraries use one, on streams that they may have closed */  \
    X(CACHE_FULL) /* it is time to look at the size of the memory cache */             \
    X(QUEUE_FULL)                                                                      \
    X(NO_MEMORY)  /* it has no scratch, or no pinned memory */                         \
    X(NESTED)     /* a signal handler would wait for the launch that it interrupted */ \
    X(GARBAGE)    /* another thread has just found its input to be garbage */
#define AS_BIT(name) name##_BIT,
#define AS_FLAG(name) name = 1 << name##_BIT,
enum { OBSTACLES(AS_BIT) };
enum { OBSTACLES(AS_FLAG) };

/* One launch on one queue: a call, a group, a copy, a fill, or just an event. */
enum state { NEW, NOTED, RUNNING, QUEUED, DONE };
struct Task {
    PyObject_HEAD
    CommState *comm; /* NULL for local work. The references down to `after` end when it is done. */
    Queue *queue;
    PyObject *calls; /* a tuple. It is dropped at launch, unless it keeps borrowed memory alive. */
    PyObject *batch; /* with check=True, a tuple of the calls to issue next (_comm/check.py) */
    Buffer *scratch, *pinned, *signatures;
    PyObject *sharers;   /* a dict of further streams that it is ordered with (sharing.c), or NULL */
    PyObject *after;     /* a dict of the groups that must be delivered first, or NULL */
    PyObject *failure;   /* why what it wrote is garbage, or NULL */
    PyObject *behind;    /* a failure at or before it on its queue, or NULL */
    struct tasks waits;  /* those on other queues that must come first */
    struct tasks inputs; /* those whose results its own are made of */
    struct tasks turn;   /* deferred ones that must be launched first, but need not end first */
    Task *next;          /* in its queue */
    void *event;
    Py_ssize_t serial;   /* the order in which launches were noted */
    Py_ssize_t ticket;   /* the order in which they reached their streams */
    Py_ssize_t sequence; /* the number of its last call */
    Py_ssize_t named;    /* the latest search through inputs that has passed it */
    Py_ssize_t cost;
    /* Its scratch holds that of the plans, which take turns, and then each call's staging. */
    Py_ssize_t plan_bytes, staging_bytes, pinned_bytes;
    Py_ssize_t first_signature, signature_room, signature_count; /* its part of `signatures` */
    Py_ssize_t summed_before; /* the sequence of a collective whose result it may be sent, or 0 */
    uint64_t thread; /* that made it; unlike a thread's ident, the number is never used again */
    uint64_t kind;   /* equal for one thread's tasks with the same plans */
    uint64_t launcher; /* the number of the one that is to make it, if it is deferred */
    int state;
    int obstacles, cleared; /* those that were found, and those that Python has dealt with */
    char here;              /* it runs on the caller's thread, and not on the stream */
    char capturing;         /* into a CUDA graph */
    char blocks, borrows;
    char shared;    /* other libraries work on its memory, on streams of their own */
    char urgent;    /* another library relies on its being launched when the call returns */
    char may_defer; /* the caller never waits, and no task of the launch is urgent */
    char in_turn;   /* it keeps its place behind deferred launches */
    char resumed;   /* it was deferred, and a thread has taken it up */
    char awaits_room;         /* its queue was full, so its launcher is to wait for that */
    char awaits_sums;         /* of signatures, before it gives NCCL the calls that they cover */
    char receives_signatures; /* of sends, which other ranks do not see */
    char downloads; /* its calls are kept until `deliver` has copied their results */
};

/* A step with its addresses. */
struct item {
    const Steps *steps; /* of the call's plan, or of its staging */
    const struct step *step;
    Task *task;
    Call *call;
    Engine *engine; /* NULL for a local step */
    char *target, *source, *second;
    const char *label;
    void *stream;
    size_t count;
    Py_ssize_t stage, position, index, sequence; /* `index` is among `steps`, or -1 for a signature */
    int op, peer;
};

/* All that C calls in Python. `Hooks` in pynccl/_glue.pyi says what each does. */
#define HOOKS(X)                                                                                \
    X(raise_error) X(review) X(verify) X(await_turn) X(run_guarded) X(start_launcher) X(break_off) \
    X(catch_up) X(look_around) X(await_signatures) X(run_checked) \
    X(settle) X(exchange) X(give_up_round) X(site_of) X(running_task) X(leave_group)
#define AS_FIELD(name) PyObject *name;
extern struct hooks { HOOKS(AS_FIELD) } hooks;
#define HOOK(name, ...) PyObject_CallFunctionObjArgs(hooks.name, __VA_ARGS__, NULL)

extern PyTypeObject *FailureType, *RuntimeType, *EngineType, *QueueType, *AllocationType, *BufferType,
    *LeaseType, *HandleType, *StepsType, *PlanType, *StagingType, *ProgramType, *CallType, *WorkType,
    *ScopeType, *RankLogType, *CommStateType, *TaskType;

typedef struct {
    PyObject_HEAD
    Buffer *buffer;
} Handle; /* the base of pynccl.Array */

static inline bool is_set(const void *object) { return object && object != Py_None; }
static inline bool launching(const Task *task) { return task->state == NOTED || task->state == RUNNING; }
static inline bool is_settled(const Task *task) { return task->state == DONE && !task->failure && !task->downloads; }
static inline bool needs_wait(const Task *task) { return task->blocks && !is_settled(task); }
static inline bool equal(PyObject *a, PyObject *b) { return a == b || PyObject_RichCompareBool(a, b, Py_EQ) > 0; }
static inline uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}
#define LENGTH(sequence) Py_SIZE((PyObject *)(sequence)) /* of a tuple or a list */
#define EACH(task, list) \
    for (Task **at_ = (list).at, *task; at_ && at_ < (list).at + (list).count && (task = *at_); at_++)
#define EACH_TASK(task, tasks) \
    for (Py_ssize_t i_ = 0, n_ = LENGTH(tasks); i_ < n_ && (task = TASK_OF(tasks, i_)); i_++)
#define CALL_OF(task, index) ((Call *)item_of((task)->calls, index))
#define TASK_OF(tasks, index) ((Task *)item_of(tasks, index))

/* Unless it says otherwise, a function that returns false has set a Python exception. */

/* objects.c */
PyObject *new_object(PyTypeObject *type, size_t references);
#define NEW_OBJECT(type, Struct, last) \
    (Struct *)new_object(type, (offsetof(Struct, last) - sizeof(PyObject)) / sizeof(void *) + 1)
bool succeeded(PyObject *result); /* of a Python call, which it drops */

/* device.c */
enum { LEGACY_STREAM = 1, PER_THREAD_STREAM = 2, CUDA_NOT_READY = 600 };
int enter_device(Runtime *runtime, bool *pushed); /* needs no GIL, and returns a CUresult */
void leave_device(Runtime *runtime, bool pushed);
bool check(void *library, const char *function, int code); /* of a Runtime or an Engine */
bool take_event(Task *task);
bool record_event(Task *task);
bool wait_for_event(Queue *queue, Task *other);
int query_beside_captures(Runtime *runtime, void *event); /* needs no GIL */
int has_fired(Task *task);      /* 1, 0, or -1 with an exception */
int is_capturing(Queue *queue); /* the same */
PyObject *gpu_of(PyObject *runtime, PyObject *address);

/* await.c */
PyObject *wait_event(PyObject *runtime, PyObject *const *args, Py_ssize_t n);

/* call.c */
PyObject *unwrapped(PyObject *operand); /* an Array's buffer, or else the operand itself; borrowed */
bool is_buffer(PyObject *object);       /* a Buffer, a NumPy array or None */
struct side side_of(PyObject *operand);
Call *bind_buffers(Plan *plan, PyObject *x, PyObject *out);
PyObject *new_call(PyTypeObject *type, PyObject *args, PyObject *keywords);

/* numpy.c */
PyObject *new_view(PyObject *owner, char *address, PyObject *dtype, int ndim, const Py_ssize_t *shape,
                   const Py_ssize_t *strides, bool writable);

/* key.c */
Program *find_program(CommState *comm, const Scope *scope, PyObject *collective, PyObject *structure,
                      PyObject *arguments, PyObject *operands, bool or_new);

/* sites.c */
bool prepare_sites(void);
PyObject *find_site(long own_frames);

/* scope.c */
bool prepare_scopes(void);
Scope *current_scope(void);
Scope *changed_scope(Scope *old, PyObject *queues, PyObject *deterministic, void *group);
bool enter_scope(Scope *scope);
bool is_current_scope(Scope *scope); /* sets no exception */

/* group.c */
PyObject *enter_group(PyObject *work, PyObject *unused);
PyObject *exit_group(PyObject *work, PyObject *const *args, Py_ssize_t n);

/* spans.c */
PyObject *new_spans(void);
int claim_spans(PyObject *reads, PyObject *writes, PyObject *calls); /* 1, 0, or -1 with an exception */
bool meets_pending(PyObject *calls); /* sets no exception */

/* obstacles.c. Only the first sets an exception. */
bool look_for_obstacles(Task *task, bool may_run_here);
bool has_room(const Queue *queue, Py_ssize_t cost);
bool has_obstacles(PyObject *tasks);
bool may_block(Task *task);

/* deferred.c */
extern PyObject *deferred; /* a list of the launches, each a tuple of tasks, that have been put off */
enum { MOST_DEFERRED = 4096 }; /* beyond this, even a caller that never waits is held up by a full queue */
Py_ssize_t deferred_cost(const Queue *queue);
bool keep_behind_deferred(Task *task);
bool should_defer(PyObject *tasks); /* sets no exception */
int defer(PyObject *tasks);

/* launch.c */
bool must_await_turn(const Task *task); /* sets no exception */
enum { SEAL_NONE = -1 }; /* for give_up: no task is in this state */
bool give_up(PyObject *tasks, int state);
bool carry_out(PyObject *tasks, PyObject *job);
int commit(PyObject *tasks, bool may_wait); /* 1; 0 for an obstacle; -1 with an exception */
PyObject *mark(PyObject *queue, PyObject *after, bool in_turn);

/* sharing.c */
bool join(Task *task, PyObject *queue, bool waits_in_turn);
bool find_sharers(Task *task, const Buffer *buffer);
bool wait_for_sharers(Task *task);
bool make_sharers_wait(Task *task);

/* signatures.c. None of these sets an exception, but for the getters. */
struct signature {
    uint64_t sent, received, expected;
    Py_ssize_t first, last; /* the sequences of its calls */
    Py_ssize_t sender;      /* the rank that it comes from, plus 1; 0 if it is a sum or is sent */
};
extern Py_ssize_t signed_tasks; /* that are not done. On one machine there are none. */
bool take_signatures(Task *task); /* false if Python must find memory */
void drop_signatures(Task *task);
struct signature *sign_collective(struct item *item);
void sign_fused(struct signature *signature, const struct item *item);
void sign_transfer(struct item *item);
bool await_sum(const struct item *item); /* this one can raise */
const struct signature *unverified_signature(const Task *task);
Task *unverified_input(const Task *task);
PyObject *get_unverified_signature(PyObject *task, void *unused);
PyObject *get_is_verified(PyObject *task, void *unused);
PyObject *get_unverified_input(PyObject *task, void *unused);

/* watch.c */
enum { FUSED_BEFORE = 1, FUSED_AFTER = 2 };
void publish_call(const CommState *comm, const Call *call, int fused);

/* task.c */
bool add_task(struct tasks *list, Task *task);
bool keep_latest(struct tasks *list, Task *task);
void drop_task(struct tasks *list, int index);
void clear_tasks(struct tasks *list);
PyObject *tasks_as_tuple(const struct tasks *list);
Task *new_task(PyObject *comm, PyObject *queue, PyObject *calls);
bool is_healthy(CommState *comm); /* sets no exception */
bool seal(Task *task);
int poll_task(Task *task); /* whether it is done, or -1 with an exception */
bool poll_queue(Queue *queue);

/* order.c */
PyObject *garbage_in(const struct side *side);
bool wait_for(Task *task, Task *other);
bool find_predecessors(Task *task);
bool note_on_buffers(Task *task);
Py_ssize_t new_search(void); /* a number for `named` */

/* strided.c */
bool copy_boxes(const struct item *item);
void copy_pinned(Task *task, int phase);

/* notices.c */
extern Py_ssize_t launches_until_tidy;
extern struct ended_graph *_Atomic ended_graphs;
void note_cached(Py_ssize_t nbytes);

/* mpi_round.c */
bool run_on_mpi(struct item *first, struct item *end);

/* run.c */
char *address_of(int64_t buffer, const Task *task, const Call *call, bool in_staging);
bool run_steps(PyObject *tasks);

#endif
