/* NCCL's kernel: one piece of stream work, which runs a communicator's share of a group. */
#include <math.h>

#include "fold/fold.h"
#include "library.h"

#define ARGUMENT_BYTES 4096 /* work that fits travels with the kernel */
#define OPERATION_BYTES 104
#define FIFO_BYTES (7 << 17) /* 1 MiB, but NCCL learns only by eighths what is free again */

struct launch {
    struct work work;
    struct communicator *comm;
    atomic_int *tally; /* the communicator's count of such launches */
    struct turn turn;
    int work_bytes; /* in the FIFO, or in a graph's own memory */
    size_t count;
    struct call calls[];
};

/* A call's memory, as the engine sees it. */
struct buffers {
    struct view in, out;
    char *premultiplied;
};

static bool open_view(struct view *view, const struct call *call, const void *address, size_t bytes)
{
    return !bytes ||
           standin_open_view(view, call->comm->device, address, bytes, name_of(call->kind));
}

/* A float average is a sum of inputs that were each multiplied by 1/n. */
static bool premultiply_input(const struct call *call, struct buffers *buffers)
{
    struct user_op factor = call->premultiplier;
    size_t width = fold_type_size(call->type);
    if (call->op == ncclAvg && is_float(call->type)) {
        reciprocal(call->type, call->comm->size, factor.scalar);
    } else if (!factor.exists) {
        return true;
    } else if (factor.device_scalar) {
        struct view view;
        if (!open_view(&view, call, factor.device_scalar, width))
            return false;
        memcpy(factor.scalar, view.host, width);
        standin_close_view(&view);
    }
    buffers->premultiplied = standin_calloc(call->in_bytes, 1);
    premultiply(call->type, buffers->premultiplied, buffers->in.host, factor.scalar,
                call->in_bytes / width);
    return true;
}

static bool translate(const struct call *call, struct buffers *buffers, struct op *op)
{
    if (!open_view(&buffers->in, call, call->in, call->in_bytes) ||
        !open_view(&buffers->out, call, call->out, call->out_bytes) ||
        !premultiply_input(call, buffers))
        return false;
    *op = (struct op){
        .kind = call->kind,
        .in = buffers->premultiplied ? buffers->premultiplied : buffers->in.host,
        .out = buffers->out.host,
        .count = call->count,
        .type = call->type,
        .sequence = call->premultiplier.exists ? FOLD_SCALE : (int)call->op,
        .peer = call->peer,
        .fold = fold_like_nccl,
    };
    return true;
}

/* An aborted kernel stops waiting, but still marks each of its steps as sent. So a peer's kernel
 * ends with garbage and no error, then or later, and passes that on. Over sockets it gets an error
 * instead. The engine's excuses carry the mark. */
enum { SENT_GARBAGE = 1 };

static bool receives_garbage(struct communicator *comm, const struct op *ops, size_t count)
{
    for (int rank = 0; rank < comm->size && !reports_remote_errors(); rank++) {
        struct rank_report report;
        engine_report_rank(comm->data, rank, &report);
        for (size_t i = 0; i < count && report.excuse_for == SENT_GARBAGE; i++)
            if (!is_transfer(ops[i].kind) || ops[i].peer == rank)
                return true;
    }
    return false;
}

/* Returns false if the results are garbage. It hangs while a peer is missing or disagrees. */
static bool communicate(struct communicator *comm, const struct op *ops, size_t count)
{
    static const struct patience endless = {.seconds = INFINITY};
    pthread_mutex_lock(&comm->data_lock);
    if (receives_garbage(comm, ops, count)) /* the engine might still find the peer's good data */
        engine_abort(comm->data);
    enum failure failure = engine_run(comm->data, ops, count, &endless);
    pthread_mutex_unlock(&comm->data_lock);
    if (!failure)
        return true;
    if (reports_remote_errors() && !comm->halted)
        comm->error = refuse(ncclRemoteError, "a peer is gone or disagrees");
    while (!comm->halted && !receives_garbage(comm, ops, count))
        standin_sleep(2e-3);
    engine_excuse(comm->data, SENT_GARBAGE, "");
    return false;
}

static void run_launch(struct work *work)
{
    struct launch *launch = (struct launch *)work;
    struct buffers *buffers = standin_calloc(launch->count, sizeof *buffers);
    struct op *ops = standin_calloc(launch->count, sizeof *ops);
    bool good = true;
    turn_await(&launch->turn);
    for (size_t i = 0; i < launch->count && good; i++)
        good = translate(&launch->calls[i], &buffers[i], &ops[i]);
    good = good && communicate(launch->comm, ops, launch->count);

    for (size_t i = 0; i < launch->count; i++) {
        if (!good && buffers[i].out.host)
            standin_scribble(buffers[i].out.host, launch->calls[i].out_bytes);
        standin_close_view(&buffers[i].in);
        standin_close_view(&buffers[i].out);
        free(buffers[i].premultiplied);
    }
    free(buffers);
    free(ops);
}

static void destroy_launch(struct work *work)
{
    struct launch *launch = (struct launch *)work;
    struct communicator *comm = launch->comm;
    turn_end(&launch->turn);
    if (launch->tally == &comm->launches)
        comm->fifo_bytes -= launch->work_bytes;
    else if (comm->freed)
        standin_violation(0, "a graph outlived its communicator, and NCCL would crash");
    else if (launch->work_bytes)
        comm->owes_free = true;
    --*launch->tally;
    communicator_release(comm);
}

/* All-to-all, gather and scatter are a send or a receive for each rank. */
static int work_bytes(const struct launch *launch)
{
    int operations = 0;
    for (const struct call *call = launch->calls; call < launch->calls + launch->count; call++)
        operations += call->kind > ALL_GATHER && !is_transfer(call->kind) ? launch->comm->size : 1;
    return operations * OPERATION_BYTES > ARGUMENT_BYTES ? operations * OPERATION_BYTES : 0;
}

void await_launches(struct communicator *comm)
{
    while (comm->fifo_bytes > FIFO_BYTES && !comm->halted)
        standin_sleep(200e-6);
    if (comm->settings.launch_blocking)
        await_zero(&comm->launches);
    if (atomic_exchange(&comm->owes_free, false))
        standin_await_device(comm->device);
}

static size_t add_once(struct stream **streams, size_t count, struct stream *stream)
{
    for (size_t i = 0; i < count; i++)
        if (streams[i] == stream)
            return count;
    streams[count] = stream;
    return count + 1;
}

/* NCCL puts a wait and an event beside each kernel, and two more for the implicit launch order.
 * Here they only take up room in the stream's queue. */
static CUresult add_entry(struct stream *stream) { return standin_launch(&stream, 1, NULL); }

static ncclResult_t submit(struct launch *launch, struct stream *const *streams, size_t count)
{
    struct communicator *comm = launch->comm;
    if (!standin_same_capture(streams, count))
        return refuse(ncclInvalidUsage, "a group's streams are not all in the same capture");
    bool captured = standin_is_capturing(streams[0]);
    if (comm->size > 1) { /* else it is a plain copy */
        launch->work_bytes = work_bytes(launch);
        if (!captured)
            turn_take(&launch->turn, comm);
    }
    comm->fifo_bytes += captured ? 0 : launch->work_bytes;
    launch->tally = captured ? &comm->captured : &comm->launches;
    ++*launch->tally;
    comm->references++;
    launch->work.destroy = destroy_launch;
    launch->work.chain = &comm->chain;
    CUresult error = standin_launch(streams, count, &launch->work);
    for (int i = 0; comm->size > 1 && i < (comm->settings.implicit_order ? 4 : 2) && !error; i++)
        error = add_entry(streams[0]);
    return error ? refuse(ncclUnhandledCudaError, "Cuda failure %d", error) : ncclSuccess;
}

ncclResult_t launch_calls(struct communicator *comm, const struct call *calls, size_t count)
{
    struct launch *launch = standin_work_new(sizeof *launch + count * sizeof *calls, run_launch);
    struct stream **streams = standin_calloc(count, sizeof *streams);
    size_t stream_count = 0;
    launch->comm = comm;
    for (size_t i = 0; i < count; i++) {
        if (calls[i].comm == comm) {
            launch->calls[launch->count++] = calls[i];
            stream_count = add_once(streams, stream_count, calls[i].stream);
        }
    }
    sort_like_nccl(launch->calls, launch->count);
    ncclResult_t result = launch->count ? submit(launch, streams, stream_count) : ncclSuccess;
    free(streams);
    standin_work_release(&launch->work);
    return result;
}
