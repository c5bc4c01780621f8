/* NCCL's calls over the shared-memory engine, so that one Python binding drives both libraries.
 *
 * The differences from NCCL:
 *   - a NULL stream means "now, on this thread";
 *   - types and operations are those of fold/job.h, of which NCCL's are the first few;
 *   - a reduction is always the fold in rank order;
 *   - the calls of one communicator in a group go to the stream of the first;
 *   - registering involves no other rank, and only ncclMemAlloc's memory gains from it;
 *   - the pyncclHost... calls add deadlines, labels and diagnosis. */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "../fold/fold.h"
#include "engine.h"
#include "stream.h"

#define NCCL_VERSION_SPOKEN 22807 /* the first with all the calls below */

typedef struct handle {
    struct comm *comm;
    int rank, size;
    struct patience patience; /* for work on the caller's thread; a stream's waiter keeps the time */
    struct label label;       /* of the calls that follow */
    uint64_t sequence;
    struct source *sources; /* of the next batch on a stream */
    bool occupied;          /* a call is running on the caller's thread */
    _Atomic int references; /* the user, and each batch on a stream */
} *ncclComm_t;

/* A call of another communicator, whose result a batch is to send on. */
struct source {
    struct source *next;
    ncclComm_t handle;
    uint64_t sequence;
};

static int (*_Atomic interrupted)(void);

static ncclResult_t result_of(enum failure failure)
{
    switch (failure) {
    case FAILURE_NONE: return ncclSuccess;
    case FAILURE_LOST: return ncclRemoteError;
    case FAILURE_TIMEOUT: return ncclTimeout;
    case FAILURE_SYSTEM: return ncclSystemError;
    default: return ncclInvalidUsage;
    }
}

EXPORT ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION_SPOKEN;
    return ncclSuccess;
}

EXPORT const char *ncclGetErrorString(ncclResult_t result)
{
    static const char *const texts[] = {
        "no error", "no GPU is involved", "out of memory, threads or descriptors", "internal error",
        "invalid argument", "invalid usage", "a rank was lost", "in progress", "timed out",
    };
    return result <= ncclTimeout ? texts[result] : "unknown result code";
}

EXPORT const char *ncclGetLastError(ncclComm_t handle)
{
    (void)handle;
    return ""; /* pyncclHostReportFailure says more */
}

/* ---- Communicators ---- */

EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return engine_unique_id(id); }

/* `hook` is asked now and then by a thread that waits. If it returns non-zero, the wait fails. */
EXPORT void pyncclHostOnWait(int (*hook)(void)) { interrupted = hook; }

static ncclResult_t join(ncclComm_t *handle, int size, const ncclUniqueId *id, int rank,
                         struct patience patience)
{
    if (!handle || rank < 0 || rank >= size)
        return ncclInvalidArgument;
    struct handle *made = calloc(1, sizeof *made);
    if (!made || !(made->comm = engine_create(id, size, rank))) {
        free(made);
        return ncclSystemError;
    }
    made->size = size;
    made->rank = rank;
    made->patience = patience;
    made->references = 1;
    *handle = made;
    return result_of(engine_join(made->comm, &made->patience));
}

/* Sets *handle even if the join fails, so that the caller can ask why before destroying it. */
EXPORT ncclResult_t pyncclHostCommInit(ncclComm_t *handle, int size, const ncclUniqueId *id,
                                       int rank, double seconds)
{
    return join(handle, size, id, rank, (struct patience){seconds, interrupted});
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t handle);

/* As in NCCL, neither this nor the communicator's calls have a deadline or hear Ctrl-C. */
EXPORT ncclResult_t ncclCommInitRank(ncclComm_t *handle, int size, ncclUniqueId id, int rank)
{
    if (!handle)
        return ncclInvalidArgument;
    *handle = NULL;
    ncclResult_t result = join(handle, size, &id, rank, (struct patience){INFINITY, NULL});
    if (result) {
        ncclCommDestroy(*handle);
        *handle = NULL;
    }
    return result;
}

EXPORT ncclResult_t ncclCommCount(ncclComm_t handle, int *count)
{
    if (!handle || !count)
        return ncclInvalidArgument;
    *count = handle->size;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommUserRank(ncclComm_t handle, int *rank)
{
    if (!handle || !rank)
        return ncclInvalidArgument;
    *rank = handle->rank;
    return ncclSuccess;
}

/* Frees the list, and returns whether one of those calls has failed. */
static bool drop_sources(struct source *source)
{
    bool spoilt = false;
    for (struct source *next; source; source = next) {
        struct failure_report report = {0};
        engine_report_failure(source->handle->comm, &report);
        spoilt |= report.failure && report.sequence <= source->sequence;
        next = source->next;
        ncclCommDestroy(source->handle);
        free(source);
    }
    return spoilt;
}

EXPORT ncclResult_t ncclCommDestroy(ncclComm_t handle)
{
    if (handle && atomic_fetch_sub(&handle->references, 1) == 1) {
        drop_sources(handle->sources);
        engine_destroy(handle->comm);
        free(handle);
    }
    return ncclSuccess;
}

/* Halts all work and keeps the handle. */
EXPORT ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags)
{
    (void)flags;
    if (handle)
        engine_abort(handle->comm);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *result)
{
    if (!handle || !result)
        return ncclInvalidArgument;
    *result = result_of(engine_failure(handle->comm));
    return ncclSuccess;
}

EXPORT void pyncclHostLabel(ncclComm_t handle, const struct label *label, uint64_t sequence)
{
    handle->label = *label;
    handle->sequence = sequence;
}

/* If that call fails, this communicator aborts rather than send what it left. */
EXPORT void pyncclHostDependOn(ncclComm_t handle, ncclComm_t other, uint64_t sequence)
{
    struct source *source = malloc(sizeof *source);
    if (!source) {
        engine_abort(handle->comm);
        return;
    }
    other->references++;
    *source = (struct source){handle->sources, other, sequence};
    handle->sources = source;
}

EXPORT void pyncclHostNoteLoss(ncclComm_t handle, int rank) { engine_note_loss(handle->comm, rank); }

EXPORT void pyncclHostExcuse(ncclComm_t handle, uint64_t occasion, const char *reason)
{
    engine_excuse(handle->comm, occasion, reason);
}

EXPORT void pyncclHostReportFailure(ncclComm_t handle, struct failure_report *report)
{
    engine_report_failure(handle->comm, report);
}

EXPORT void pyncclHostReportRank(ncclComm_t handle, int rank, struct rank_report *report)
{
    engine_report_rank(handle->comm, rank, report);
}

/* ---- Registered memory. No call may be in flight while it is registered or deregistered. ---- */

EXPORT ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    if (!memory)
        return ncclInvalidArgument;
    return (*memory = engine_allocate(bytes)) ? ncclSuccess : ncclSystemError;
}

EXPORT ncclResult_t ncclMemFree(void *memory)
{
    engine_free(memory);
    return ncclSuccess;
}

EXPORT ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void *memory, size_t bytes,
                                           struct window **window, int flags)
{
    (void)bytes, (void)flags;
    if (!handle || !window)
        return ncclInvalidArgument;
    return engine_register(handle->comm, memory, window) ? ncclSuccess : ncclSystemError;
}

EXPORT ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, struct window *window)
{
    if (!handle)
        return ncclInvalidArgument;
    engine_deregister(handle->comm, window);
    return ncclSuccess;
}

/* ---- Batches: the calls of one communicator that run together ---- */

struct batch {
    struct task task;
    struct batch *next_in_group;
    ncclComm_t handle;
    struct stream *stream;
    struct source *sources;
    size_t count, capacity;
    struct op ops[];
};

static _Thread_local struct {
    int depth;
    ncclResult_t error;
    struct batch *batches;
} group;

static void run_batch(struct task *task)
{
    static const struct patience endless = {INFINITY, NULL};
    struct batch *batch = (struct batch *)task;
    if (drop_sources(batch->sources))
        engine_abort(batch->handle->comm);
    engine_run(batch->handle->comm, batch->ops, batch->count, &endless);
    ncclCommDestroy(batch->handle);
}

/* A signal handler can run while this waits. `occupied` keeps it from starting a second call. */
static ncclResult_t run_now(ncclComm_t handle, const struct op *ops, size_t count)
{
    handle->occupied = true;
    enum failure failure = engine_run(handle->comm, ops, count, &handle->patience);
    handle->occupied = false;
    return result_of(failure);
}

static ncclResult_t launch(struct batch *batch)
{
    ncclComm_t handle = batch->handle;
    ncclResult_t result = ncclSystemError;
    if (batch->stream) {
        handle->references++;
        batch->sources = handle->sources;
        handle->sources = NULL;
        if (stream_submit(batch->stream, &batch->task))
            return ncclSuccess;
        handle->sources = batch->sources;
        handle->references--;
    } else {
        result = run_now(handle, batch->ops, batch->count);
    }
    free(batch);
    return result;
}

static ncclResult_t add_to_group(ncclComm_t handle, struct stream *stream, const struct op *op)
{
    struct batch **link = &group.batches;
    while (*link && (*link)->handle != handle)
        link = &(*link)->next_in_group;
    struct batch *batch = *link;
    if (!batch || batch->count == batch->capacity) {
        size_t capacity = batch ? 2 * batch->capacity : 2;
        struct batch *grown = realloc(batch, sizeof *grown + capacity * sizeof *op);
        if (!grown)
            return ncclSystemError;
        if (!*link)
            *grown = (struct batch){.task.run = run_batch, .handle = handle, .stream = stream};
        grown->capacity = capacity;
        batch = *link = grown;
    }
    batch->ops[batch->count++] = *op;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupStart(void)
{
    group.depth++;
    return ncclSuccess;
}

EXPORT ncclResult_t ncclGroupEnd(void)
{
    if (!group.depth)
        return ncclInvalidUsage;
    if (--group.depth)
        return ncclSuccess;
    ncclResult_t result = group.error;
    struct batch *batch = group.batches;
    group.error = ncclSuccess;
    group.batches = NULL;
    while (batch) {
        struct batch *next = batch->next_in_group;
        if (result)
            free(batch);
        else
            result = launch(batch);
        batch = next;
    }
    return result;
}

static ncclResult_t call(enum kind kind, const void *in, void *out, size_t count, int type,
                         int reduction, int peer, ncclComm_t handle, struct stream *stream)
{
    ncclResult_t result = ncclInvalidArgument;
    if (handle && handle->occupied) {
        result = ncclInvalidUsage;
    } else if (handle && peer >= 0 && peer < handle->size && type >= 0 && type < FOLD_TYPES &&
        (!reduces(kind) || fold_supports(type, reduction))) {
        struct op op = {kind, in, out, count, type, reduction, peer, NULL, handle->sequence,
                        handle->label};
        if (!stream && !group.depth)
            return run_now(handle, &op, 1);
        result = add_to_group(handle, stream, &op);
    }
    if (!group.error)
        group.error = result;
    if (group.depth)
        return result;
    ncclGroupStart(); /* a lone call is a group of one */
    return ncclGroupEnd();
}

/* ---- The calls ---- */

#define BUFFERS const void *in, void *out, size_t count, int type
#define WHERE ncclComm_t handle, struct stream *stream

EXPORT ncclResult_t ncclAllReduce(BUFFERS, int op, WHERE)
{
    return call(ALL_REDUCE, in, out, count, type, op, 0, handle, stream);
}

EXPORT ncclResult_t ncclReduce(BUFFERS, int op, int root, WHERE)
{
    return call(REDUCE, in, out, count, type, op, root, handle, stream);
}

EXPORT ncclResult_t ncclReduceScatter(BUFFERS, int op, WHERE)
{
    return call(REDUCE_SCATTER, in, out, count, type, op, 0, handle, stream);
}

EXPORT ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE)
{
    return call(BROADCAST, in, out, count, type, 0, root, handle, stream);
}

EXPORT ncclResult_t ncclAllGather(BUFFERS, WHERE)
{
    return call(ALL_GATHER, in, out, count, type, 0, 0, handle, stream);
}

EXPORT ncclResult_t ncclGather(BUFFERS, int root, WHERE)
{
    return call(GATHER, in, out, count, type, 0, root, handle, stream);
}

EXPORT ncclResult_t ncclScatter(BUFFERS, int root, WHERE)
{
    return call(SCATTER, in, out, count, type, 0, root, handle, stream);
}

EXPORT ncclResult_t ncclAlltoAll(BUFFERS, WHERE)
{
    return call(ALL_TO_ALL, in, out, count, type, 0, 0, handle, stream);
}

EXPORT ncclResult_t ncclSend(const void *in, size_t count, int type, int peer, WHERE)
{
    return call(SEND, in, NULL, count, type, 0, peer, handle, stream);
}

EXPORT ncclResult_t ncclRecv(void *out, size_t count, int type, int peer, WHERE)
{
    return call(RECV, NULL, out, count, type, 0, peer, handle, stream);
}
