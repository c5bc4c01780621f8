/* The host's part of an operation. A group's jobs run side by side, which is what lets one thread
 * drive several ranks. */
#include <math.h>

#include "library.h"

static _Thread_local struct job *current_job;

static int job_is_stopped(void) { return *current_job->stop || *current_job->group_error; }

const struct patience job_patience = {.seconds = INFINITY, .interrupted = job_is_stopped};

void *job_new(size_t size, ncclResult_t (*run)(struct job *), struct communicator *comm,
              const atomic_bool *stop)
{
    struct job *job = standin_calloc(1, size);
    *job = (struct job){.run = run, .comm = comm, .stop = stop};
    return job;
}

static void *run_job(void *argument)
{
    struct job *job = current_job = argument;
    ncclResult_t result = job->run(job);
    if (result) {
        atomic_compare_exchange_strong(job->group_error, &(int){ncclSuccess}, (int)result);
        if (job->undo)
            job->undo(job);
    }
    current_job = NULL;
    return NULL;
}

/* The first failure stops the other jobs, and is the result. */
ncclResult_t run_jobs(struct job **jobs, size_t count)
{
    if (count == 0)
        return ncclSuccess;
    atomic_int error = ncclSuccess;
    pthread_t *threads = standin_calloc(count, sizeof *threads);
    for (size_t i = 0; i < count; i++) {
        jobs[i]->group_error = &error;
        if (i > 0 && pthread_create(&threads[i], NULL, run_job, jobs[i]))
            abort();
    }
    run_job(jobs[0]);
    for (size_t i = 1; i < count; i++)
        pthread_join(threads[i], NULL);
    free(threads);
    return error;
}

ncclResult_t job_outcome(struct job *job, enum failure failure)
{
    if (!failure)
        return ncclSuccess;
    if (*job->group_error)
        return *job->group_error;
    if (failure == FAILURE_SYSTEM)
        return refuse(ncclSystemError, "the stand-in could not set up shared memory");
    if (failure == FAILURE_REFUSED)
        return refuse(ncclInternalError, "the ranks disagree on their number, or one came twice");
    if (reports_remote_errors() && !*job->stop)
        return refuse(ncclRemoteError, "a peer is gone or disagrees");
    while (!job_is_stopped())
        standin_sleep(2e-3);
    return ncclInternalError; /* what NCCL's loops give when they see the abort flag */
}

enum failure side_barrier(struct communicator *comm)
{
    char byte = 0;
    struct op op = {.kind = ALL_REDUCE, .in = &byte, .out = &byte, .count = 1, .type = ncclUint8};
    return engine_run(comm->side, &op, 1, &job_patience);
}
