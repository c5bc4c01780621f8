/* Unique ids, and every way to make a communicator. */
#include <errno.h>
#include <signal.h>
#include <unistd.h>

#include "library.h"

/* ---- Ids. The rest of the 128 bytes is random. ---- */

struct id_header {
    char magic[8];
    pid_t listener; /* the process that made the id and has to outlive init; 0: nobody */
};

#define ID_MAGIC "standin"

uint64_t hash_text(const char *text)
{
    uint64_t hash = 0;
    while (text && *text)
        hash = standin_mix(hash ^ (unsigned char)*text++);
    return hash;
}

ncclUniqueId derive_id(ncclUniqueId id, uint64_t salt)
{
    uint64_t words[sizeof id / sizeof(uint64_t)];
    memcpy(words, &id, sizeof id);
    for (size_t i = 2; i < LENGTH(words); i++)
        words[i] = standin_mix(words[i] ^ standin_mix(salt + i));
    memcpy(&id, words, sizeof id);
    return id;
}

static ncclResult_t make_id(ncclUniqueId *id)
{
    struct id_header header = {ID_MAGIC, getpid()};
    const char *address = getenv("NCCL_COMM_ID");
    if (address) {
        *id = derive_id((ncclUniqueId){{0}}, hash_text(address));
        header.listener = 0;
    } else {
        TRY(engine_unique_id(id));
    }
    memcpy(id, &header, sizeof header);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    NCCL_CALL();
    if (!id)
        return refuse(ncclInvalidArgument, "GetUniqueId : out argument is NULL");
    return make_id(id);
}

static ncclResult_t reach_listener(ncclUniqueId id)
{
    struct id_header header;
    memcpy(&header, &id, sizeof header);
    if (memcmp(header.magic, ID_MAGIC, sizeof header.magic))
        return refuse(ncclSystemError, "the unique id did not come from ncclGetUniqueId");
    if (header.listener > 0 && kill(header.listener, 0) && errno == ESRCH)
        return refuse(ncclSystemError, "the process that made the unique id has ended");
    return ncclSuccess;
}

/* ---- Joining ---- */

static enum failure all_gather(struct comm *engine, const void *mine, void *all, size_t bytes)
{
    struct op op = {.kind = ALL_GATHER, .in = mine, .out = all, .count = bytes, .type = ncclUint8};
    return engine_run(engine, &op, 1, &job_patience);
}

struct introduction {
    uint64_t host;
    struct device_identity device;
    int version, may_share_device;
    pid_t pid;
};

static ncclResult_t compare_ranks(struct communicator *comm, const struct introduction *all)
{
    comm->least_compute_capability = INT_MAX;
    for (int rank = 0; rank < comm->size; rank++) {
        if (all[rank].version != library_version && library_version >= 22300)
            return refuse(ncclInvalidUsage, "rank %d has NCCL version %d, and rank %d has %d", rank,
                          all[rank].version, comm->rank, library_version);
        if (all[rank].device.compute_capability < comm->least_compute_capability)
            comm->least_compute_capability = all[rank].device.compute_capability;
        comm->is_neighbor[rank] = all[rank].host == all[comm->rank].host && all[rank].pid != getpid();
        for (int other = 0; other < rank; other++)
            if (all[rank].host == all[other].host &&
                all[rank].device.physical == all[other].device.physical &&
                !(all[rank].may_share_device && all[other].may_share_device))
                return refuse(ncclInvalidUsage, "Duplicate GPU detected : rank %d and rank %d both "
                              "on CUDA device %d", other, rank, all[rank].device.physical);
    }
    return ncclSuccess;
}

static ncclResult_t join(struct job *job, struct communicator *comm)
{
    TRY(job_outcome(job, engine_join(comm->side, &job_patience)));
    TRY(job_outcome(job, engine_join(comm->data, &job_patience)));
    struct introduction mine = {
        .host = hash_text(getenv("NCCL_HOSTID")),
        .device = comm->identity,
        .version = library_version,
        .pid = getpid(),
        .may_share_device =
            library_version >= 23003 && standin_setting("NCCL_MULTI_RANK_GPU_ENABLE", 0) == 1,
    };
    struct introduction *all = standin_calloc((size_t)comm->size, sizeof *all);
    ncclResult_t result = job_outcome(job, all_gather(comm->side, &mine, all, sizeof mine));
    if (!result)
        result = compare_ranks(comm, all);
    free(all);
    return result;
}

/* ---- Init ---- */

struct init_job {
    struct job job;
    ncclComm_t *handle;
};

static ncclResult_t run_init(struct job *job)
{
    TRY(reach_listener(job->comm->id));
    return join(job, job->comm);
}

/* The handle of a non-blocking communicator stays, to be asked for its error and aborted. */
static void undo_init(struct job *job)
{
    if (job->comm->settings.blocking) {
        *((struct init_job *)job)->handle = NULL;
        communicator_retire(job->comm);
    }
}

static ncclResult_t start_init(ncclComm_t *handle, int size, ncclUniqueId id, int rank, int device,
                               const ncclConfig_t *config)
{
    if (!handle)
        return refuse(ncclInvalidArgument, "CommInitRank : newcomm argument is NULL");
    *handle = NULL;
    if (size < 1 || rank < 0 || rank >= size)
        return refuse(ncclInvalidArgument, "there is no rank %d among %d", rank, size);
    struct settings settings = {.blocking = true};
    TRY(parse_config(config, &settings));
    struct communicator *comm;
    TRY(communicator_new(&comm, id, size, rank, device, settings));
    struct init_job *job = job_new(sizeof *job, run_init, comm, &comm->halted);
    job->job.undo = undo_init;
    job->job.makes_communicator = true;
    job->handle = handle;
    *handle = comm->handle;
    return group_add_job(&job->job);
}

static ncclResult_t start_cuda(void)
{
    CUresult error = standin_start();
    return error ? refuse(ncclUnhandledCudaError, "Cuda failure %d", error) : ncclSuccess;
}

static ncclResult_t init_on_current_device(ncclComm_t *handle, int size, ncclUniqueId id, int rank,
                                           const ncclConfig_t *config)
{
    TRY(start_cuda());
    int device = standin_current_device();
    if (device < 0)
        return misuse(ncclUnhandledCudaError,
                      "init without a current context: NCCL would quietly take device 0");
    return start_init(handle, size, id, rank, device, config);
}

ncclResult_t ncclCommInitRank(ncclComm_t *handle, int size, ncclUniqueId id, int rank)
{
    NCCL_CALL();
    return init_on_current_device(handle, size, id, rank, NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    NCCL_CALL();
    return init_on_current_device(handle, size, id, rank, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *handle, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    NCCL_CALL();
    if (!ids || id_count < 1 || id_count > size)
        return refuse(ncclInvalidArgument, "init cannot take %d ids", id_count);
    return init_on_current_device(handle, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t *handles, int size, const int *devices)
{
    NCCL_CALL();
    if (!handles || size < 0)
        return refuse(ncclInvalidArgument, "CommInitAll : invalid comms or device count %d", size);
    TRY(start_cuda());
    ncclUniqueId id;
    TRY(make_id(&id));
    group_open();
    for (int rank = 0; rank < size; rank++)
        start_init(&handles[rank], size, id, rank, devices ? devices[rank] : rank, NULL);
    return group_close();
}

/* ---- Split and shrink ---- */

struct child_job {
    struct job job; /* of the parent */
    ncclComm_t *handle;
    ncclUniqueId id;
    struct settings settings;
    bool shares_resources;
    struct choice { int color, key; } choice; /* for a split */
    int size, rank;
};

static ncclResult_t make_child(struct child_job *job)
{
    struct communicator *child;
    TRY(communicator_new(&child, job->id, job->size, job->rank, job->job.comm->device,
                         job->settings));
    if (job->shares_resources)
        child->shares_resources = job->job.comm->shares_resources = true;
    ncclResult_t result = join(&job->job, child);
    if (result)
        communicator_retire(child);
    else
        *job->handle = child->handle; /* perhaps long after the call has returned */
    return result;
}

static void find_place(struct child_job *job, const struct choice *all)
{
    struct communicator *parent = job->job.comm;
    for (int rank = 0; rank < parent->size; rank++) {
        if (all[rank].color != job->choice.color)
            continue;
        job->size++;
        job->rank += all[rank].key < job->choice.key ||
                     (all[rank].key == job->choice.key && rank < parent->rank);
    }
    job->id = derive_id(job->id, 1 + (uint64_t)(unsigned)job->choice.color);
}

/* The ranks meet afresh, because a revoked parent's own channels are closed. */
static ncclResult_t run_split(struct job *base)
{
    struct child_job *job = (struct child_job *)base;
    struct comm *meeting = engine_create(&job->id, base->comm->size, base->comm->rank);
    struct choice *all = standin_calloc((size_t)base->comm->size, sizeof *all);
    if (!meeting)
        abort();
    enum failure failure = engine_join(meeting, &job_patience);
    if (!failure)
        failure = all_gather(meeting, &job->choice, all, sizeof *all);
    find_place(job, all);
    free(all);
    engine_destroy(meeting);
    TRY(job_outcome(base, failure));
    return job->choice.color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : make_child(job);
}

static ncclResult_t run_shrink(struct job *base)
{
    while (base->comm->launches && !*base->stop)
        standin_sleep(200e-6);
    return make_child((struct child_job *)base);
}

static ncclResult_t start_child(struct communicator *parent, ncclResult_t (*run)(struct job *),
                                struct child_job plan, const ncclConfig_t *config)
{
    if (!plan.handle)
        return refuse(ncclInvalidArgument, "newcomm argument is NULL");
    *plan.handle = NULL;
    plan.settings = parent->settings;
    TRY(parse_config(config, &plan.settings));
    struct child_job *job = job_new(sizeof *job, run, parent, &parent->gone);
    plan.job = job->job;
    plan.job.makes_communicator = true;
    *job = plan;
    ncclResult_t result = group_add_job(&job->job);
    return result == ncclInProgress ? ncclSuccess : result; /* NCCL's habit, not a slip */
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t *child,
                           ncclConfig_t *config)
{
    ENTER(comm, handle);
    NCCL_CALL();
    TRY(ensure_ready(comm));
    struct child_job plan = {.handle = child, .id = derive_id(comm->id, ++comm->splits),
                             .choice = {color, key},
                             .shares_resources = comm->settings.split_share};
    return start_child(comm, run_split, plan, config);
}

/* Only the survivors call, so the id may depend only on the shrinks with these same survivors. */
static ncclUniqueId shrunk_id(struct communicator *comm, uint64_t exclusion)
{
    uint64_t repeats = 0;
    for (size_t i = 0; i < comm->shrink_count; i++)
        repeats += comm->shrinks[i] == exclusion;
    comm->shrinks = standin_resize(comm->shrinks, comm->shrink_count + 1, sizeof exclusion);
    comm->shrinks[comm->shrink_count++] = exclusion;
    return derive_id(comm->id, exclusion + repeats);
}

ncclResult_t ncclCommShrink(ncclComm_t handle, int *excluded, int count, ncclComm_t *child,
                            ncclConfig_t *config, int flags)
{
    ENTER(comm, handle);
    NCCL_CALL();
    if (!excluded || count < 1)
        return refuse(ncclInvalidArgument, "CommShrink : the list of excluded ranks is empty");
    struct child_job plan = {.handle = child, .size = comm->size - count, .rank = comm->rank};
    uint64_t exclusion = 0;
    for (int i = 0; i < count; i++) {
        bool valid = excluded[i] >= 0 && excluded[i] < comm->size && excluded[i] != comm->rank;
        for (int earlier = 0; earlier < i; earlier++)
            valid &= excluded[earlier] != excluded[i];
        if (!valid)
            return misuse(ncclInvalidArgument, "ncclCommShrink: rank %d cannot exclude rank %d",
                          comm->rank, excluded[i]);
        plan.rank -= excluded[i] < comm->rank;
        exclusion += standin_mix((uint64_t)excluded[i]);
    }
    if (flags & NCCL_SHRINK_ABORT)
        communicator_halt(comm);
    TRY(ensure_ready(comm));
    plan.id = shrunk_id(comm, exclusion);
    return start_child(comm, run_shrink, plan, config);
}
