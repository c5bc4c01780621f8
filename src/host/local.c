/* Work on a stream that involves no other rank: copy, fill, fold, read the clock, call back. */
#include <string.h>
#include <time.h>

#include "../fold/fold.h"
#include "engine.h"
#include "stream.h"

struct local_task {
    struct task task;
    char *to;
    const char *from;
    size_t bytes, width;
    char pattern[4];
    struct fold_job job;
    void (*callback)(size_t);
};

static ncclResult_t submit(struct stream *stream, void (*run)(struct task *), struct local_task work)
{
    work.task.run = run;
    return stream_submit_copy(stream, &work.task, sizeof work) ? ncclSuccess : ncclSystemError;
}

static void run_copy(struct task *task)
{
    struct local_task *work = (struct local_task *)task;
    engine_copy(work->to, work->from, work->bytes);
}

EXPORT ncclResult_t pyncclHostMemcpyAsync(void *to, const void *from, size_t bytes,
                                          struct stream *stream)
{
    return submit(stream, run_copy, (struct local_task){.to = to, .from = from, .bytes = bytes});
}

/* Writes the pattern once, then doubles what is there. */
static void run_fill(struct task *task)
{
    struct local_task *work = (struct local_task *)task;
    if (work->width == 1) {
        memset(work->to, work->pattern[0], work->bytes);
        return;
    }
    memcpy(work->to, work->pattern, work->width);
    for (size_t done = work->width; done < work->bytes; done *= 2)
        memcpy(work->to + done, work->to, done < work->bytes - done ? done : work->bytes - done);
}

#define MEMSET(name, type)                                                                       \
    EXPORT ncclResult_t name(void *to, type value, size_t count, struct stream *stream)          \
    {                                                                                            \
        struct local_task work = {.to = to, .bytes = sizeof value * count, .width = sizeof value}; \
        memcpy(work.pattern, &value, sizeof value);                                              \
        return count ? submit(stream, run_fill, work) : ncclSuccess;                             \
    }

MEMSET(pyncclHostMemsetD8Async, unsigned char)
MEMSET(pyncclHostMemsetD16Async, unsigned short)
MEMSET(pyncclHostMemsetD32Async, unsigned)

static void run_fold(struct task *task) { fold_run_job(&((struct local_task *)task)->job); }

EXPORT ncclResult_t pyncclHostFold(const struct fold_job *job, struct stream *stream)
{
    if (!fold_supports(job->type, job->op) || job->n < 1)
        return ncclInvalidArgument;
    return submit(stream, run_fold, (struct local_task){.job = *job});
}

static void run_stamp(struct task *task)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    double seconds = (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
    memcpy(((struct local_task *)task)->to, &seconds, sizeof seconds);
}

EXPORT ncclResult_t pyncclHostStamp(double *seconds, struct stream *stream)
{
    return submit(stream, run_stamp, (struct local_task){.to = (char *)seconds});
}

static void run_callback(struct task *task)
{
    struct local_task *work = (struct local_task *)task;
    work->callback(work->bytes);
}

EXPORT ncclResult_t pyncclHostCallback(void (*callback)(size_t), size_t argument,
                                       struct stream *stream)
{
    return submit(stream, run_callback, (struct local_task){.callback = callback, .bytes = argument});
}

EXPORT const char *pyncclHostVectorCode(void) { return fold_vector_code(); }
