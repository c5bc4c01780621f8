/* The collectives, send and receive: checking their arguments and handing them to the group. */
#include "fold/fold.h"
#include "library.h"

const char *name_of(enum kind kind)
{
    static const char *const names[] = {
        [ALL_REDUCE] = "ncclAllReduce", [REDUCE] = "ncclReduce",
        [REDUCE_SCATTER] = "ncclReduceScatter", [BROADCAST] = "ncclBroadcast",
        [ALL_GATHER] = "ncclAllGather", [GATHER] = "ncclGather", [SCATTER] = "ncclScatter",
        [ALL_TO_ALL] = "ncclAlltoAll", [SEND] = "ncclSend", [RECV] = "ncclRecv",
    };
    return names[kind];
}

/* ---- The latest calls, as the program made them. controls.py reads them. ---- */

#define LOGGED_CALLS 1024

struct logged_call {
    const char *name;
    const void *in, *out;
    size_t count;
    int type, op, peer;
    const void *comm, *stream;
};

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static struct logged_call call_log[LOGGED_CALLS];
static size_t logged;

static void log_call(const struct call *call, ncclComm_t comm, cudaStream_t stream)
{
    pthread_mutex_lock(&log_lock);
    call_log[logged++ % LOGGED_CALLS] = (struct logged_call){
        name_of(call->kind), call->in, call->out, call->count, call->type,
        reduces(call->kind) ? (int)call->op : -1, call->peer, comm, stream};
    pthread_mutex_unlock(&log_lock);
}

/* Age 0 is the latest. */
__attribute__((visibility("default"))) bool standin_logged_call(size_t age,
                                                                struct logged_call *call)
{
    pthread_mutex_lock(&log_lock);
    bool known = age < logged && age < LOGGED_CALLS;
    if (known)
        *call = call_log[(logged - 1 - age) % LOGGED_CALLS];
    pthread_mutex_unlock(&log_lock);
    return known;
}

/* ---- One call ---- */

ncclResult_t check_type(ncclDataType_t type)
{
    unsigned known = library_version >= 22400 ? ncclNumTypes : ncclFloat8e4m3;
    return (unsigned)type < known ? ncclSuccess
                                  : refuse(ncclInvalidArgument, "invalid type %d", type);
}

/* Also copies the scalar of a user's operator, which may be destroyed once the call returns. */
static ncclResult_t check_reduction(struct call *call)
{
    unsigned index = (unsigned)call->op - ncclNumOps;
    if ((unsigned)call->op >= ncclNumOps) {
        if (index >= MAX_USER_OPS || !call->comm->user_ops[index].exists)
            return refuse(ncclInvalidArgument, "%s: unknown operator %d", name_of(call->kind),
                          call->op);
        call->premultiplier = call->comm->user_ops[index];
        if (call->premultiplier.type != call->type)
            return refuse(ncclInvalidArgument, "the operator was made for another type");
    }
    if (call->type >= ncclFloat8e4m3 && call->comm->least_compute_capability < 90)
        return refuse(ncclInvalidArgument, "reducing fp8 needs sm90 on every rank");
    return ncclSuccess;
}

static void measure_buffers(struct call *call)
{
    size_t one = call->count * fold_type_size(call->type), all = one * (size_t)call->comm->size;
    size_t one_at_root = call->comm->rank == call->peer ? one : 0;
    size_t all_at_root = call->comm->rank == call->peer ? all : 0;
    const size_t sizes[][2] = {
        [ALL_REDUCE] = {one, one},     [REDUCE] = {one, one_at_root},
        [REDUCE_SCATTER] = {all, one}, [BROADCAST] = {one_at_root, one},
        [ALL_GATHER] = {one, all},     [GATHER] = {one, all_at_root},
        [SCATTER] = {all_at_root, one}, [ALL_TO_ALL] = {all, all},
        [SEND] = {one, 0},             [RECV] = {0, one},
    };
    call->in_bytes = sizes[call->kind][0];
    call->out_bytes = sizes[call->kind][1];
}

static bool overlaps_illegally(const struct call *call)
{
    uintptr_t in = (uintptr_t)call->in, out = (uintptr_t)call->out,
              rank = (uintptr_t)call->comm->rank;
    if (!call->in_bytes || !call->out_bytes || in >= out + call->out_bytes ||
        out >= in + call->in_bytes)
        return false;
    switch (call->kind) {
    case ALL_GATHER:
    case GATHER: return in != out + rank * call->in_bytes;
    case REDUCE_SCATTER:
    case SCATTER: return out != in + rank * call->out_bytes;
    case ALL_TO_ALL: return true;
    default: return in != out;
    }
}

static ncclResult_t check_buffer(const struct call *call, const void *address, size_t bytes)
{
    if (bytes == 0)
        return ncclSuccess;
    if (!standin_check_range(call->comm->device, address, bytes, name_of(call->kind)))
        return refuse(ncclInvalidArgument, "%s : %p is not a valid pointer", name_of(call->kind),
                      address);
    if (reduces(call->kind) && (uintptr_t)address % fold_type_size(call->type))
        return misuse(ncclInvalidArgument, "%s: %p is misaligned", name_of(call->kind), address);
    return ncclSuccess;
}

/* NCCL_CHECK_POINTERS also looks at buffers that are empty, and at most that are unused. */
static ncclResult_t check_pointers(const struct call *call)
{
    bool root = call->comm->rank == call->peer;
    if (!call->comm->settings.checks_pointers || is_transfer(call->kind))
        return ncclSuccess;
    if ((!call->in && (root || call->kind != BROADCAST)) ||
        (!call->out && (root || call->kind != REDUCE)))
        return refuse(ncclInvalidArgument, "%s : NULL is not a valid pointer", name_of(call->kind));
    return ncclSuccess;
}

static ncclResult_t check_call(struct call *call, cudaStream_t stream)
{
    struct communicator *comm = call->comm;
    const char *name = name_of(call->kind);
    if (comm->halted)
        return refuse(ncclInvalidUsage, "%s: communicator was revoked", name);
    TRY(ensure_ready(comm));
    if (comm->finalized)
        return misuse(ncclInvalidUsage, "%s on a finalized communicator", name);
    if (comm->suspended)
        return misuse(ncclInvalidUsage, "%s on a suspended communicator", name);
    if (call->peer < 0 || call->peer >= comm->size)
        return refuse(ncclInvalidArgument, "%s: there is no rank %d among %d",
                      name, call->peer, comm->size);
    TRY(check_type(call->type));
    if (reduces(call->kind))
        TRY(check_reduction(call));
    if (call->count >> 44)
        return misuse(ncclInvalidArgument, "%s: a count of %zu is absurd", name, call->count);
    measure_buffers(call);
    TRY(check_pointers(call));
    TRY(check_buffer(call, call->in, call->in_bytes));
    TRY(check_buffer(call, call->out, call->out_bytes));
    if (overlaps_illegally(call))
        return misuse(ncclInvalidArgument, "%s: the buffers overlap, but not in place", name);
    CUresult error = standin_find_stream(comm->device, stream, &call->stream);
    return error ? refuse(ncclUnhandledCudaError, "Cuda failure %d", error) : ncclSuccess;
}

static ncclResult_t issue(struct call call, ncclComm_t handle, cudaStream_t stream)
{
    static struct call_site *_Atomic sites[RECV + 1];
    struct communicator *comm __attribute__((cleanup(leave))) = NULL;
    TRY(enter(handle, name_of(call.kind), &comm));
    log_call(&call, handle, stream);
    call.comm = comm;
    ncclResult_t result = admit(&sites[call.kind], name_of(call.kind));
    if (!result)
        result = check_call(&call, stream);
    if (result && !comm->settings.blocking)
        comm->error = result;
    TRY(result);

    if (is_transfer(call.kind))
        return group_add_call(call);
    if (call.count == 0)
        return ncclSuccess;
    return comm->size == 1 ? launch_calls(comm, &call, 1) : group_add_call(call);
}

/* ---- The calls of one group ---- */

struct span {
    uintptr_t start, end;
    bool written;
    const struct call *call;
};

static int by_start(const void *a, const void *b)
{
    uintptr_t first = ((const struct span *)a)->start, second = ((const struct span *)b)->start;
    return (first > second) - (first < second);
}

/* The calls of a group run in no promised order, so none may write what another uses. */
static ncclResult_t check_independent(const struct call *calls, size_t count)
{
    struct span *spans = standin_calloc(2 * count, sizeof *spans);
    size_t span_count = 0;
    for (const struct call *call = calls; call < calls + count; call++) {
        uintptr_t in = (uintptr_t)call->in, out = (uintptr_t)call->out;
        if (call->in_bytes)
            spans[span_count++] = (struct span){in, in + call->in_bytes, false, call};
        if (call->out_bytes)
            spans[span_count++] = (struct span){out, out + call->out_bytes, true, call};
    }
    qsort(spans, span_count, sizeof *spans, by_start);
    ncclResult_t result = ncclSuccess;
    for (size_t i = 0; i < span_count && !result; i++)
        for (size_t j = i + 1; j < span_count && spans[j].start < spans[i].end && !result; j++)
            if ((spans[i].written || spans[j].written) && spans[i].call != spans[j].call)
                result =
                    misuse(ncclInvalidUsage, "%s and %s of one group share memory that one writes",
                           name_of(spans[i].call->kind), name_of(spans[j].call->kind));
    free(spans);
    return result;
}

/* Sends to self minus receives from self. */
static long unmatched_self_sends(const struct communicator *comm, const struct call *calls,
                                 size_t count)
{
    long balance = 0;
    for (const struct call *call = calls; call < calls + count; call++)
        if (call->comm == comm && call->peer == comm->rank)
            balance += (call->kind == SEND) - (call->kind == RECV);
    return balance;
}

ncclResult_t check_together(const struct call *calls, size_t count)
{
    for (const struct call *call = calls; call < calls + count; call++)
        if (is_transfer(call->kind) && call->peer == call->comm->rank &&
            unmatched_self_sends(call->comm, calls, count))
            return refuse(ncclInvalidUsage, "a send to self needs its recv in the same group");
    return count > 1 ? check_independent(calls, count) : ncclSuccess;
}

/* ---- NCCL's names ---- */

#define CALL(KIND, IN, OUT, ...)                                                              \
    issue((struct call){KIND, IN, OUT, count, type, __VA_ARGS__}, comm, stream)

ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_REDUCE, in, out, .op = op);
}

ncclResult_t ncclReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(REDUCE, in, out, .op = op, .peer = root);
}

ncclResult_t ncclReduceScatter(const void *in, void *out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return CALL(REDUCE_SCATTER, in, out, .op = op);
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream)
{
    return CALL(BROADCAST, in, out, .peer = root);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return CALL(BROADCAST, buffer, buffer, .peer = root);
}

ncclResult_t ncclAllGather(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_GATHER, in, out, .peer = 0);
}

ncclResult_t ncclGather(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    return CALL(GATHER, in, out, .peer = root);
}

ncclResult_t ncclScatter(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream)
{
    return CALL(SCATTER, in, out, .peer = root);
}

ncclResult_t ncclAlltoAll(const void *in, void *out, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    return CALL(ALL_TO_ALL, in, out, .peer = 0);
}

ncclResult_t ncclSend(const void *in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return CALL(SEND, in, NULL, .peer = peer);
}

ncclResult_t ncclRecv(void *out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return CALL(RECV, NULL, out, .peer = peer);
}
