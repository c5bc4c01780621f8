/* The strided copy on a CPU stream. A CPU does best with whole runs, one after another. */
#include <stdlib.h>
#include <string.h>

#include "../strided/job.h"
#include "nccl_abi.h"
#include "stream.h"

struct strided_task {
    struct task task;
    unsigned boxes;
    struct strided_job job;
};

#define COPY_RUNS(bytes)                                                          \
    for (long long i = 0; i < (long long)axis.length; i++)                        \
        memcpy(to + i * axis.to, from + i * axis.from, bytes);                    \
    break

static void copy_box(char *to, const char *from, size_t run, const struct strided_axis *axes, int rank)
{
    if (!rank) {
        memcpy(to, from, run);
        return;
    }
    const struct strided_axis axis = axes[rank - 1];
    if (rank > 1) {
        for (long long i = 0; i < (long long)axis.length; i++)
            copy_box(to + i * axis.to, from + i * axis.from, run, axes, rank - 1);
        return;
    }
    switch (run) { /* a memcpy of constant size is one load and one store */
    case 1: COPY_RUNS(1);
    case 2: COPY_RUNS(2);
    case 4: COPY_RUNS(4);
    case 8: COPY_RUNS(8);
    case 16: COPY_RUNS(16);
    default: COPY_RUNS(run);
    }
}

static void copy_boxes(const struct strided_job *job, unsigned boxes)
{
    for (const struct strided_box *box = job->boxes; box < job->boxes + boxes; box++)
        copy_box(box->to, box->from, box->run * box->width, job->axes + box->first, box->rank);
}

static void run_task(struct task *task)
{
    struct strided_task *work = (struct strided_task *)task;
    copy_boxes(&work->job, work->boxes);
}

EXPORT ncclResult_t pyncclHostStridedCopy(const struct strided_job *job, unsigned boxes,
                                          struct stream *stream)
{
    if (!stream) {
        copy_boxes(job, boxes);
        return ncclSuccess;
    }
    struct strided_task *work = malloc(sizeof *work);
    if (!work)
        return ncclSystemError;
    *work = (struct strided_task){.task.run = run_task, .boxes = boxes, .job = *job};
    if (stream_submit(stream, &work->task))
        return ncclSuccess;
    free(work);
    return ncclSystemError;
}
