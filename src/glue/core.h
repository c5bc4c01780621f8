/* The objects that a launch works on. docs/architecture.md follows one call through them.
 *
 * Python decides, and C commits. Python makes these objects and fills in their fields; several are
 * base classes, which the Python class of the same name completes. Whenever a launch has to wait,
 * or something has gone wrong, the C calls a method of that class.
 *
 * The books are kept in C for two reasons. It is fast enough for a call of one microsecond. And no
 * other thread or signal handler runs while C holds the GIL and calls no Python, so the books need
 * no lock.
 *
 * In each struct the references to Python objects come first. They are None when unset. */
#ifndef PYNCCL_CORE_H
#define PYNCCL_CORE_H

#include "../fold/job.h"
#include "../strided/job.h"
#include "glue.h"

typedef struct Task Task;

/* A short list of tasks. */
struct tasks {
    Task **at, *few[2];
    int count, capacity;
};

/* One device. The CPU's library has functions of the same form as CUDA's. */
typedef struct {
    PyObject_HEAD
    PyObject *busy;              /* the set of its queues that have tasks in flight */
    void *context, *fold_kernel; /* NULL on the CPU */
    void *strided_kernel;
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
    int (*pyncclHostFold)(const struct fold_job *job, void *stream);
    int (*pyncclHostStridedCopy)(const struct strided_job *job, unsigned boxes, void *stream);
} Runtime;

/* One rank's end of a communicator in a library. MPI has none of the functions. */
#define BUFFERS const void *in, void *out, size_t count, int type
#define WHERE void *comm, void *stream
typedef struct {
    PyObject_HEAD
    PyObject *connected; /* the kinds of task that cannot block in the library; None: all */
    PyObject *brackets;  /* by Steps: a dict of (least, most, kind, thread), counts as safe as kind */
    void *comm;          /* NULL once it is destroyed */
    char troubled;       /* only Python can tell whether it has failed */
    char blocking;       /* a call has reached its stream when it returns */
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
    char exposed;  /* other libraries know the stream, and may capture it into a CUDA graph */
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
} Buffer;

/* One NCCL call, copy, memset, fold or strided copy. pynccl/_plans/steps.py packs these. */
enum step_kind {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL,
    SEND, RECV, COPY, MEMSET, FOLD, BOXES,
};
enum { NOWHERE, X, OUT, SCRATCH, LEAVES }; /* from LEAVES on: the x and the out of each leaf */
enum { BEFORE, TOGETHER, AFTER, PHASES }; /* of a round: local steps, NCCL's calls, local steps */
struct step {
    int64_t kind, stage; /* stage = round * PHASES + phase */
    struct place { int64_t buffer, offset; } target, source, second;
    int64_t count, type, op, peer;
    int64_t width; /* of `value`: a memset's pattern, or the scalar of a pre-multiplied sum */
    uint64_t value;
    int64_t rows, stride, prefixes; /* of BOXES: how many, and where in `packed` they begin */
    double scale;
};

typedef struct {
    PyObject_HEAD
    PyObject *packed; /* bytes: an array of struct step */
    PyObject *flat;   /* the same steps as Python objects */
    Py_ssize_t round_count, cost, scratch_bytes;
    char fusable; /* one collective, which may share an NCCL group with others */
} Steps;

/* A checked call without buffers. */
typedef struct {
    PyObject_HEAD
    Steps *steps;
    PyObject *runtime, *shape, *out_shape, *dtype; /* all None in a local copy or fill */
    PyObject *label;                               /* a digest and a text, for other ranks */
    Py_ssize_t repeats;                            /* multiplies the count of every step */
    Py_ssize_t in_bytes, out_bytes;
    Py_ssize_t in_place; /* the one value of out - x at which they may overlap */
    Py_ssize_t serial;
    char reads, writes; /* whether this rank uses x, and out */
    char transfer;      /* a send or recv of the user's */
    char to_self, blocks, has_gaps;
    char hidden; /* a part of another call, with no number of its own */
    /* A call that packs a tree's leaves is followed by a call for each of them. Such a leaf only
     * stands for its buffers: it has no steps, and is not even numbered as a part. */
    char leaf;
    Py_ssize_t leaves;
} Plan;

/* A plan with buffers. Each is a Buffer, a NumPy array or None. */
typedef struct {
    PyObject_HEAD
    Plan *plan;
    PyObject *site;            /* the user's line, as a struct text */
    PyObject *source, *target; /* None where this rank does not use it */
    struct side {
        PyObject *dtype;
        char *start, *stop;
        Allocation *allocation; /* or NULL */
        int doubts;
    } in, out;
    Py_ssize_t repeats;
    char blocks;   /* the caller is to wait for it */
    char snapshot; /* the source must be copied first, because the target overwrites it */
} Call;

/* What can be unusual about a call's buffer. */
enum {
    OTHER_DEVICE = 1, OTHER_SHAPE = 2, OTHER_DTYPE = 4, READ_ONLY = 8, STRIDED = 16, OVERLAP = 32,
    STAGED = 64, /* an array that the engine cannot use as it is */
};

/* The calls that a `with group()` block has recorded, and the memory that they read and write. */
typedef struct {
    PyObject_HEAD
    PyObject *entries, *reads, *writes;
    char open;
} Group;

/* What the open `with` blocks have chosen (_streams/scope.py). */
typedef struct {
    PyObject_HEAD
    PyObject *queues, *deterministic, *outside;
    Group *group;
    unsigned long thread; /* that it belongs to; 0 if nothing has been chosen */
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
    int64_t *seats;           /* each rank's place among those of this machine, or -1 */
    Py_ssize_t seat, seat_count, pair_length;
    Py_ssize_t disputed_lane, disputed_number; /* the first call that differed, or 0 */
    char compares;                             /* the engine does not */
    char like_nccl;
} Desk;

/* One rank's state in a communicator. Its calls are numbered from 1. */
typedef struct {
    PyObject_HEAD
    Engine *engine;
    PyObject *queue;       /* of calls that name no stream */
    PyObject *recalled;    /* a dict of plans (recall.c) */
    PyObject *log, *sites; /* rings of the latest calls' plans and sites */
    Desk *desk;
    PyObject *failure; /* once set, the calls after `good` never will be */
    PyObject *tracer;
    Buffer *scratch; /* one will do, because its tasks run one after another */
    Task *holder;    /* the latest task to take its turn */
    Task *last;      /* the latest task to reach a stream */
    Py_ssize_t issued, good, hidden;
    Py_ssize_t inside; /* how many threads are launching on it */
    char open;         /* it takes calls */
    char exchanges_checks;
} Member;

/* One launch on one queue: a call, a group, a copy, a fill, or just an event. */
enum state { NEW, NOTED, RUNNING, QUEUED, DONE };
struct Task {
    PyObject_HEAD
    Member *member; /* NULL for local work; this and the next three are dropped when it is done */
    Queue *queue;
    PyObject *calls; /* a tuple. It is dropped at launch, unless it keeps borrowed memory alive. */
    Buffer *scratch;
    PyObject *failure;   /* why what it wrote is garbage, or NULL */
    PyObject *behind;    /* a failure at or before it on its queue, or NULL */
    PyObject *sharers;   /* during the launch, the streams of other libraries; or NULL */
    struct tasks waits;  /* those on other queues that must come first */
    struct tasks inputs; /* those whose results its own are made of */
    Task *next;          /* in its queue */
    void *event;
    Py_ssize_t serial;   /* the order in which launches were noted */
    Py_ssize_t ticket;   /* the order in which they reached their streams */
    Py_ssize_t sequence; /* the number of its last call */
    Py_ssize_t named;    /* the latest search of `name_sources` that has passed it */
    Py_ssize_t cost;
    Py_ssize_t leaves; /* how many of its calls are leaves */
    uint64_t thread; /* that made it; unlike a thread's ident, the number is never used again */
    uint64_t kind;   /* equal for one thread's tasks with the same plans */
    int state;
    char here;      /* it runs on the caller's thread, and not on the stream */
    char capturing; /* into a CUDA graph */
    char blocks, borrows;
    char shared; /* other libraries work on its memory, on streams of their own */
    char chores; /* Python has something to do before and after the launch */
};

extern PyTypeObject *RuntimeType, *EngineType, *QueueType, *AllocationType, *BufferType, *LeaseType,
    *HandleType, *StepsType, *PlanType, *CallType, *GroupType, *ScopeType, *DeskType, *MemberType, *TaskType;

typedef struct {
    PyObject_HEAD
    Buffer *buffer;
} Handle; /* the base of pynccl.Array */

static inline bool is_set(const void *object) { return object && object != Py_None; }
static inline bool launching(const Task *task) { return task->state == NOTED || task->state == RUNNING; }
static inline bool equal(PyObject *a, PyObject *b) { return a == b || PyObject_RichCompareBool(a, b, Py_EQ) > 0; }
static inline uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}
#define EACH(task, list) \
    for (Task **at_ = (list).at, *task; at_ && at_ < (list).at + (list).count && (task = *at_); at_++)
#define CALL_OF(task, index) ((Call *)PyTuple_GetItem((task)->calls, index))
#define TASK_OF(tasks, index) ((Task *)PyTuple_GetItem(tasks, index))

/* Unless it says otherwise, a function that returns false has set a Python exception. */

/* objects.c */
PyObject *new_object(PyTypeObject *type, size_t references);
#define NEW_OBJECT(type, Struct, last) \
    (Struct *)new_object(type, (offsetof(Struct, last) - sizeof(PyObject)) / sizeof(void *) + 1)
bool succeeded(PyObject *result); /* of a Python call, which it drops */
bool ask(void *object, const char *method, void *first, void *second); /* up to two arguments */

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
PyObject *await_event(PyObject *runtime, PyObject *args);

/* call.c */
PyObject *new_call(PyTypeObject *type, PyObject *args, PyObject *keywords);
PyObject *bind_buffers(PyTypeObject *type, Plan *plan, PyObject *x, PyObject *out);
PyObject *unwrap(PyObject *module, PyObject *x);
bool look_again(Call *call);
bool has_shape(const NumpyArray *array, PyObject *shape);

/* recall.c */
PyObject *recall(FAST_ARGUMENTS);
bool prepare_sites(void);
PyObject *find_site(PyObject *site_of, PyObject *depth);

/* spans.c */
int claim_spans(PyObject *reads, PyObject *writes, PyObject *calls); /* 1, 0, or -1 with an exception */

/* launch.c */
bool commit(PyObject *tasks, bool will_wait, PyObject *job);
PyObject *commit_empty(PyObject *member, PyObject *queue, PyObject *after, PyObject *job);

/* sharing.c */
bool wait_for_sharers(Task *task);
bool make_sharers_wait(Task *task);

/* watch.c */
enum { FUSED_BEFORE = 1, FUSED_AFTER = 2 };
void publish_call(Desk *desk, const Call *call, Py_ssize_t sequence, int fused);

/* task.c */
bool add_task(struct tasks *list, Task *task);
bool keep_latest(struct tasks *list, Task *task);
void drop_task(struct tasks *list, int index);
void clear_tasks(struct tasks *list);
PyObject *tasks_as_tuple(const struct tasks *list);
Task *new_task(PyObject *member, PyObject *queue, PyObject *calls);
bool is_healthy(Member *member); /* sets no exception */
bool seal(Task *task);
int poll_task(Task *task); /* whether it is done, or -1 with an exception */
bool poll_queue(Queue *queue);

/* order.c */
PyObject *garbage_in(const struct side *side);
bool wait_for(Task *task, Task *other);
bool find_predecessors(Task *task);
bool note_on_buffers(Task *task);

/* strided.c */
bool copy_boxes(const struct step *step, Task *task, Py_ssize_t index, void *stream);

/* notices.c */
extern Py_ssize_t launches_until_tidy;
extern struct ended_graph *_Atomic ended_graphs;
void note_cached(Py_ssize_t nbytes);
bool tidy_if_due(Member *member);

/* run.c */
bool run_steps(PyObject *tasks);
PyObject *steps_in_order(PyObject *module, PyObject *tasks);

#endif
