/* NCCL connects on first use, and the host waits for the peers meanwhile. It picks algorithms by
 * size, so a collective that has run before can still be a first use. And some calls wait for the
 * peers every time. */
#include "fold/fold.h"
#include "library.h"

#define SIZE_CLASSES 3

static int size_class(size_t bytes) { return (bytes >= 64 << 10) + (bytes >= 4 << 20); }

struct connection {
    struct job job;
    size_t barriers, transfer_count;
    char byte;
    struct op transfers[];
};

static ncclResult_t run_connection(struct job *job)
{
    struct connection *connection = (struct connection *)job;
    enum failure failure = engine_run(job->comm->side, connection->transfers,
                                      connection->transfer_count, &job_patience);
    /* One for each new kind, so that it does not matter how other ranks group their calls. */
    for (size_t i = 0; i < connection->barriers && !failure; i++)
        failure = side_barrier(job->comm);
    return job_outcome(job, failure);
}

/* Whether all its memory is registered; and if so, whether as windows. */
static bool is_registered(const struct call *call, bool as_window)
{
    const struct registration *in = registration_of(call->comm, call->in, call->in_bytes),
                              *out = registration_of(call->comm, call->out, call->out_bytes);
    return in && out && (!as_window || (in->window && out->window));
}

static bool may_multicast(enum kind kind)
{
    return kind == ALL_REDUCE || kind == REDUCE_SCATTER || kind == ALL_GATHER;
}

/* Such a call has a kernel of its own, which uses none of the ordinary connections. */
static bool is_symmetric(const struct call *call)
{
    return may_multicast(call->kind) && is_registered(call, true) &&
           (call->kind == ALL_GATHER || (call->op == ncclSum && is_float(call->type)));
}

/* With NVLS, the ranks compare their registrations. A capture registers its buffers by itself. */
static bool always_meets(const struct call *call)
{
    const struct communicator *comm = call->comm;
    if (comm->settings.checks_globally && !is_transfer(call->kind))
        return true;
    if (!comm->settings.multicast || comm->least_compute_capability < 90 ||
        !may_multicast(call->kind) || is_symmetric(call))
        return false;
    bool even_unregistered = library_version >= 21900 && library_version < 22400;
    return standin_is_capturing(call->stream) ||
           (standin_setting("NCCL_LOCAL_REGISTER", 1) &&
            (even_unregistered || is_registered(call, false)));
}

/* Says whether the call needs a connection that is not there, and counts it as there. */
static bool claim_connection(const struct call *call)
{
    struct communicator *comm = call->comm;
    if (is_transfer(call->kind)) {
        unsigned char direction = call->kind == SEND ? 1 : 2;
        bool first = call->peer != comm->rank && !(comm->connected_peers[call->peer] & direction);
        comm->connected_peers[call->peer] |= direction;
        return first;
    }
    size_t bytes = call->count * fold_type_size(call->type);
    int index = is_symmetric(call) ? 63 : (int)call->kind * SIZE_CLASSES + size_class(bytes);
    uint64_t bit = (uint64_t)1 << index;
    bool first = !(comm->connected_collectives & bit);
    comm->connected_collectives |= bit;
    return first;
}

struct job *connection_job(struct communicator *comm, const struct call *calls, size_t count)
{
    struct connection *connection = NULL;
    for (const struct call *call = calls; call < calls + count; call++) {
        if (call->comm != comm || !(claim_connection(call) || always_meets(call)))
            continue;
        if (!connection)
            connection = job_new(sizeof *connection + count * sizeof(struct op), run_connection,
                                 comm, &comm->halted);
        if (is_transfer(call->kind))
            connection->transfers[connection->transfer_count++] = (struct op){
                .kind = call->kind, .in = &connection->byte, .out = &connection->byte, .count = 1,
                .type = ncclUint8, .peer = call->peer};
        else
            connection->barriers++;
    }
    return (struct job *)connection;
}
