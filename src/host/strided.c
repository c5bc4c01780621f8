/* The strided copy on a CPU stream. */
#include "../strided/cpu.h"
#include "nccl_abi.h"
#include "stream.h"

struct strided_task {
    struct task task;
    unsigned boxes;
    struct strided_job job;
};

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
    struct strided_task work = {.task.run = run_task, .boxes = boxes, .job = *job};
    return stream_submit_copy(stream, &work.task, sizeof work) ? ncclSuccess : ncclSystemError;
}
