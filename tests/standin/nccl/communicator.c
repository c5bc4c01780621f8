/* A communicator's life after init: who is using it, its state, and the ways to end it. */
#include "library.h"

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct communicator *registry;

/* The one reference that it starts with is the handle's. */
ncclResult_t communicator_new(struct communicator **result, ncclUniqueId id, int size, int rank,
                              int device, struct settings settings)
{
    struct device_identity identity;
    CUresult error = standin_adopt_device(device, &identity);
    if (error)
        return refuse(ncclUnhandledCudaError, "Cuda failure %d on device %d", error, device);

    struct communicator *comm = *result = standin_calloc(1, sizeof *comm);
    ncclUniqueId data_id = derive_id(id, 0);
    comm->id = id;
    comm->size = size;
    comm->rank = rank;
    comm->device = device;
    comm->identity = identity;
    comm->settings = settings;
    comm->is_neighbor = standin_calloc((size_t)size, sizeof(bool));
    comm->side = engine_create(&id, size, rank);
    comm->data = engine_create(&data_id, size, rank);
    if (!comm->side || !comm->data)
        abort();
    pthread_mutex_init(&comm->data_lock, NULL);
    comm->connected_peers = standin_calloc((size_t)size, 1);
    comm->references = 1;

    pthread_mutex_lock(&registry_lock);
    comm->handle = standin_handle_new(HANDLE_COMMUNICATOR, comm);
    comm->next = registry;
    registry = comm;
    pthread_mutex_unlock(&registry_lock);
    standin_gauge_add(COMMUNICATORS, +1);
    return ncclSuccess;
}

void communicator_retire(struct communicator *comm)
{
    pthread_mutex_lock(&registry_lock);
    struct communicator **link = &registry;
    while (*link && *link != comm)
        link = &(*link)->next;
    bool first = *link;
    if (first) {
        *link = comm->next;
        comm->gone = true;
        standin_handle_drop(comm->handle);
    }
    pthread_mutex_unlock(&registry_lock);
    if (!first)
        return;
    if (hash_text(comm->settings.name) != comm->settings.name_hash)
        standin_violation(0, "commName was freed or changed while its communicator lived");
    comm->freed = true;
    drop_resources(comm);
    standin_gauge_add(SUSPENDED_COMMUNICATORS, -comm->suspended);
    standin_gauge_add(COMMUNICATORS, -1);
    communicator_release(comm);
}

void communicator_release(struct communicator *comm)
{
    if (--comm->references > 0)
        return;
    engine_destroy(comm->data);
    engine_destroy(comm->side);
    free(comm->connected_peers);
    free(comm->is_neighbor);
    free(comm->shrinks);
    free(comm);
}

void communicator_halt(struct communicator *comm)
{
    comm->halted = true;
    engine_abort(comm->data);
    engine_abort(comm->side);
}

ncclResult_t enter(ncclComm_t handle, const char *function, struct communicator **comm)
{
    if (standin_forked())
        return misuse(ncclUnhandledCudaError, "%s in a forked child", function);
    if (!handle)
        return refuse(ncclInvalidArgument, "%s: the communicator is NULL", function);
    pthread_mutex_lock(&registry_lock);
    *comm = standin_handle_object(HANDLE_COMMUNICATOR, handle);
    if (*comm) {
        (*comm)->references++;
        (*comm)->inside++;
    }
    pthread_mutex_unlock(&registry_lock);
    if (!*comm)
        return misuse(ncclInvalidArgument, "%s: %p is not a live communicator", function,
                      (void *)handle);
    return ncclSuccess;
}

void leave(struct communicator **comm)
{
    if (*comm) {
        (*comm)->inside--;
        communicator_release(*comm);
    }
}

/* A background thread sets the error before it ends, hence the order of the two reads. */
static ncclResult_t state_of(struct communicator *comm)
{
    bool busy = comm->background;
    ncclResult_t error = comm->error;
    return error ? error : busy ? ncclInProgress : ncclSuccess;
}

ncclResult_t ensure_ready(struct communicator *comm)
{
    ncclResult_t state = state_of(comm);
    if (state == ncclInProgress)
        return misuse(ncclInvalidArgument, "a call came before the previous operation had ended");
    group_poison(state);
    return state;
}

void await_zero(atomic_int *count)
{
    while (*count)
        standin_sleep(200e-6);
}

void keep_silent(const atomic_bool *stop)
{
    while (!*stop)
        standin_sleep(2e-3);
}

static atomic_int remote_errors = -1; /* negative: as the environment says */

bool reports_remote_errors(void)
{
    int choice = remote_errors;
    return choice < 0 ? standin_setting("STANDIN_REMOTE_ERRORS", 0) : choice;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *state)
{
    ENTER(comm, handle);
    NCCL_CALL();
    if (!state)
        return refuse(ncclInvalidArgument, "%s : asyncError argument is NULL", __func__);
    *state = state_of(comm);
    return ncclSuccess;
}

#define DEFINE_GETTER(NAME, FIELD)                                                            \
    ncclResult_t NAME(const ncclComm_t handle, int *value)                                    \
    {                                                                                         \
        ENTER(comm, handle);                                                                  \
        NCCL_CALL();                                                                          \
        if (!value)                                                                           \
            return refuse(ncclInvalidArgument, "%s : " #FIELD " argument is NULL", __func__); \
        TRY(ensure_ready(comm));                                                              \
        *value = comm->FIELD;                                                                 \
        return ncclSuccess;                                                                   \
    }

DEFINE_GETTER(ncclCommCount, size)
DEFINE_GETTER(ncclCommUserRank, rank)
DEFINE_GETTER(ncclCommCuDevice, device)

/* ---- Teardown ---- */

static ncclResult_t run_finalize(struct job *job)
{
    while ((job->comm->launches || job->comm->captured) && !*job->stop)
        standin_sleep(200e-6);
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle)
{
    if (!handle)
        return ncclSuccess;
    ENTER(comm, handle);
    NCCL_CALL();
    TRY(ensure_ready(comm));
    if (comm->finalized)
        return refuse(ncclInvalidArgument, "the communicator is already finalized or revoked");
    comm->finalized = true;
    return group_add_job(job_new(sizeof(struct job), run_finalize, comm, &comm->gone));
}

static void require_solitude(struct communicator *comm, const char *function)
{
    if (comm->inside > 1)
        standin_violation(0, "%s while another thread is inside NCCL on that communicator",
                          function);
}

/* NCCL's proxy thread serves the other ranks of its machine until they have all left. */
static void await_neighbors(struct communicator *comm)
{
    engine_abort(comm->side); /* by which they see that this one has */
    for (int rank = 0; rank < comm->size && !reports_remote_errors(); rank++) {
        struct rank_report report = {.presence = PRESENT};
        while (comm->is_neighbor[rank] && report.presence == PRESENT) {
            standin_sleep(200e-6);
            engine_report_rank(comm->side, rank, &report);
        }
    }
}

ncclResult_t ncclCommDestroy(ncclComm_t handle)
{
    if (!handle)
        return ncclSuccess;
    ENTER(comm, handle);
    NCCL_CALL();
    require_solitude(comm, __func__);
    ncclResult_t state = ensure_ready(comm);
    if (state) {
        group_open(); /* NCCL forgets to close its own group on this path */
        return state;
    }
    if (!comm->finalized)
        run_finalize(&(struct job){.comm = comm, .stop = &comm->gone});
    await_neighbors(comm);
    communicator_retire(comm);
    return ncclSuccess;
}

/* Launches that are still queued keep the communicator's memory until they have had their turn. */
ncclResult_t ncclCommAbort(ncclComm_t handle)
{
    if (!handle)
        return ncclSuccess;
    ENTER(comm, handle);
    NCCL_CALL();
    require_solitude(comm, __func__);
    comm->gone = true;
    communicator_halt(comm);
    await_zero(&comm->background);
    if (!comm->finalized) /* a revocation counts as that too, though it waits for no graph */
        await_zero(&comm->captured);
    communicator_retire(comm);
    return ncclSuccess;
}

static ncclResult_t run_revoke(struct job *job)
{
    while (job->comm->launches && !*job->stop)
        standin_sleep(200e-6);
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t handle, int flags)
{
    if (!handle)
        return ncclSuccess;
    ENTER(comm, handle);
    NCCL_CALL();
    if (flags != NCCL_REVOKE_DEFAULT || comm->finalized)
        return refuse(ncclInvalidArgument, "bad flags, or already finalized or revoked");
    comm->finalized = true;
    communicator_halt(comm);
    await_zero(&comm->issuing);
    await_zero(&comm->background);
    if (comm->error != ncclRemoteError) /* NCCL's proxy thread never clears that one */
        comm->error = ncclSuccess;
    return group_add_job(job_new(sizeof(struct job), run_revoke, comm, &comm->gone));
}

/* ---- Called from controls.py. ---- */
#pragma GCC visibility push(default)

/* A NULL handle means every communicator. Returns how many there were. */
int standin_set_async_error(ncclComm_t handle, int code)
{
    int count = 0;
    pthread_mutex_lock(&registry_lock);
    for (struct communicator *comm = registry; comm; comm = comm->next) {
        if (!handle || comm->handle == handle) {
            comm->error = code;
            count++;
        }
    }
    pthread_mutex_unlock(&registry_lock);
    return count;
}

void standin_report_remote_errors(int choice) { remote_errors = choice; }

#pragma GCC visibility pop
