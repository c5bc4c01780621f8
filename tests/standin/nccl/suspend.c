/* Giving a communicator's GPU buffers back for a while. */
#include "library.h"

#define SUSPENDABLE_BYTES (256 << 20)
#define PERSISTENT_BYTES (2 << 20)

static ncclResult_t run_suspend(struct job *job)
{
    if (job->comm->suspended)
        return refuse(ncclInvalidUsage, "the communicator is already suspended");
    standin_await_device(job->comm->device);
    TRY(job_outcome(job, side_barrier(job->comm)));
    job->comm->suspended = true;
    standin_gauge_add(SUSPENDED_COMMUNICATORS, +1);
    return ncclSuccess;
}

static ncclResult_t run_resume(struct job *job)
{
    if (!job->comm->suspended)
        return refuse(ncclInvalidUsage, "the communicator is not suspended");
    TRY(job_outcome(job, side_barrier(job->comm)));
    job->comm->suspended = false;
    standin_gauge_add(SUSPENDED_COMMUNICATORS, -1);
    return ncclSuccess;
}

static ncclResult_t start(struct communicator *comm, ncclResult_t (*run)(struct job *))
{
    TRY(ensure_ready(comm));
    if (comm->shares_resources)
        return refuse(ncclInvalidUsage, "a communicator that shares resources cannot be suspended");
    return group_add_job(job_new(sizeof(struct job), run, comm, &comm->halted));
}

ncclResult_t ncclCommSuspend(ncclComm_t handle, int flags)
{
    ENTER(comm, handle);
    NCCL_CALL();
    return flags & NCCL_SUSPEND_MEM ? start(comm, run_suspend) : ncclSuccess;
}

ncclResult_t ncclCommResume(ncclComm_t handle)
{
    ENTER(comm, handle);
    NCCL_CALL();
    return start(comm, run_resume);
}

ncclResult_t ncclCommMemStats(ncclComm_t handle, ncclCommMemStat_t stat, uint64_t *value)
{
    ENTER(comm, handle);
    NCCL_CALL();
    TRY(ensure_ready(comm));
    const uint64_t answers[] = {
        [ncclStatGpuMemSuspend] = SUSPENDABLE_BYTES,
        [ncclStatGpuMemSuspended] = comm->suspended,
        [ncclStatGpuMemPersist] = PERSISTENT_BYTES,
        [ncclStatGpuMemTotal] = SUSPENDABLE_BYTES + PERSISTENT_BYTES,
    };
    if (!value || (unsigned)stat >= LENGTH(answers))
        return refuse(ncclInvalidArgument, "%s : invalid argument", __func__);
    *value = answers[stat];
    return ncclSuccess;
}
