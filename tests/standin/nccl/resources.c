/* NCCL's memory, registrations, windows and user operators. */
#include "fold/fold.h"
#include "library.h"

ncclResult_t ncclMemAlloc(void **address, size_t bytes)
{
    NCCL_CALL();
    CUresult error = bytes ? standin_allocate_for_nccl(address, bytes) : CUDA_ERROR_INVALID_VALUE;
    return error ? refuse(ncclUnhandledCudaError, "Cuda failure %d%s", error,
                          error == CUDA_ERROR_OUT_OF_MEMORY ? " 'out of memory'" : "")
                 : ncclSuccess;
}

ncclResult_t ncclMemFree(void *address)
{
    NCCL_CALL();
    CUresult error = standin_free_for_nccl(address);
    return error ? refuse(ncclUnhandledCudaError, "Cuda failure %d", error) : ncclSuccess;
}

/* ---- Registrations change no result here, but they are checked and counted. ---- */

static ncclResult_t check_registrable(struct communicator *comm, const void *address, size_t bytes,
                                      const void *result, const char *function)
{
    TRY(ensure_ready(comm));
    if (!result || !bytes || !standin_check_range(comm->device, address, bytes, function))
        return refuse(ncclInvalidArgument, "%s : invalid buffer %p of %zu bytes", function, address,
                      bytes);
    return ncclSuccess;
}

static struct registration *add_registration(struct communicator *comm, void *address, size_t bytes,
                                             bool window)
{
    struct registration *registration = standin_calloc(1, sizeof *registration);
    *registration = (struct registration){comm->registrations, address, bytes, window};
    standin_count_registration(address, +1);
    return comm->registrations = registration;
}

const struct registration *registration_of(const struct communicator *comm, const void *address,
                                           size_t bytes)
{
    for (const struct registration *each = comm->registrations; each; each = each->next) {
        size_t offset = (uintptr_t)address - (uintptr_t)each->address;
        if (offset < each->bytes && bytes <= each->bytes - offset)
            return each;
    }
    return NULL;
}

static struct registration **find_registration(struct communicator *comm, const void *handle,
                                               bool window)
{
    for (struct registration **link = &comm->registrations; *link; link = &(*link)->next)
        if (*link == handle && (*link)->window == window)
            return link;
    return NULL;
}

static void unlink_registration(struct registration **link)
{
    struct registration *registration = *link;
    *link = registration->next;
    standin_count_registration(registration->address, -1);
    free(registration);
}

static ncclResult_t deregister(struct communicator *comm, const void *handle, bool window)
{
    if (!handle)
        return ncclSuccess;
    struct registration **link = find_registration(comm, handle, window);
    if (!link)
        return refuse(ncclInvalidUsage, "%p is not a registration", handle);
    unlink_registration(link);
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(const ncclComm_t handle, void *address, size_t bytes, void **result)
{
    ENTER(comm, handle);
    NCCL_CALL();
    TRY(check_registrable(comm, address, bytes, result, __func__));
    *result = add_registration(comm, address, bytes, false);
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t handle, void *registration)
{
    ENTER(comm, handle);
    NCCL_CALL();
    return deregister(comm, registration, false);
}

struct window_job {
    struct job job;
    void *address;
    size_t bytes;
    ncclWindow_t *window;
};

/* All ranks register a window together. */
static ncclResult_t run_window(struct job *job)
{
    struct window_job *plan = (struct window_job *)job;
    TRY(job_outcome(job, side_barrier(job->comm)));
    *plan->window = (ncclWindow_t)add_registration(job->comm, plan->address, plan->bytes, true);
    return ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void *address, size_t bytes,
                                    ncclWindow_t *window, int flags)
{
    ENTER(comm, handle);
    NCCL_CALL();
    (void)flags;
    TRY(check_registrable(comm, address, bytes, window, __func__));
    *window = NULL;
    if (!standin_allocated_for_nccl(address) || (uintptr_t)address % NCCL_WIN_REQUIRED_ALIGNMENT)
        return refuse(ncclInvalidArgument, "a window needs memory from ncclMemAlloc, aligned to %d",
                      NCCL_WIN_REQUIRED_ALIGNMENT);
    struct window_job *job = job_new(sizeof *job, run_window, comm, &comm->halted);
    job->address = address;
    job->bytes = bytes;
    job->window = window;
    return group_add_job(&job->job);
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, ncclWindow_t window)
{
    ENTER(comm, handle);
    NCCL_CALL();
    return deregister(comm, window, true);
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t handle, ncclWindow_t window, void **address)
{
    ENTER(comm, handle);
    NCCL_CALL();
    struct registration **link = find_registration(comm, window, true);
    if (!link || !address)
        return refuse(ncclInvalidArgument, "%s : invalid window", __func__);
    *address = (*link)->address;
    return ncclSuccess;
}

/* ---- User operators ---- */

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle)
{
    ENTER(comm, handle);
    NCCL_CALL();
    TRY(ensure_ready(comm));
    TRY(check_type(type));
    if (!op || !scalar)
        return misuse(ncclInvalidArgument, "%s: a NULL argument", __func__);
    struct user_op created = {.exists = true, .type = type};
    if (residence == ncclScalarHostImmediate)
        memcpy(created.scalar, scalar, fold_type_size(type));
    else if (standin_check_range(comm->device, scalar, fold_type_size(type), __func__))
        created.device_scalar = scalar;
    else
        return refuse(ncclInvalidArgument, "%s : %p is not a valid pointer", __func__, scalar);

    for (int index = 0; index < MAX_USER_OPS; index++) {
        if (!comm->user_ops[index].exists) {
            comm->user_ops[index] = created;
            *op = (ncclRedOp_t)(ncclNumOps + index);
            standin_gauge_add(REDUCTION_OPS, +1);
            return ncclSuccess;
        }
    }
    return misuse(ncclInternalError, "%d operators were created and none destroyed", MAX_USER_OPS);
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t handle)
{
    ENTER(comm, handle);
    NCCL_CALL();
    unsigned index = (unsigned)op - ncclNumOps;
    if (index >= MAX_USER_OPS || !comm->user_ops[index].exists)
        return refuse(ncclInvalidArgument, "ncclRedOpDestroy: unknown operator %d", op);
    comm->user_ops[index].exists = false;
    standin_gauge_add(REDUCTION_OPS, -1);
    return ncclSuccess;
}

void drop_resources(struct communicator *comm)
{
    while (comm->registrations)
        unlink_registration(&comm->registrations);
    for (int index = 0; index < MAX_USER_OPS; index++)
        standin_gauge_add(REDUCTION_OPS, -(long long)comm->user_ops[index].exists);
}
