/* A strided step: its boxes get their addresses, and go to the device in as few jobs as hold them. */
#include "core.h"

enum { THREADS_PER_BLOCK = 256, MOST_BLOCKS = 4096 };

/* pynccl/_plans/steps.py packs these. */
struct planned_box {
    struct place target, source;
    uint64_t run, rank; /* the run is in bytes */
    struct strided_axis axes[];
};

/* The widest unit that the addresses, the run and the strides are all multiples of. */
static unsigned unit_width(const struct planned_box *box, const char *to, const char *from)
{
    uint64_t bits = (uintptr_t)to | (uintptr_t)from | box->run | 16;
    for (uint64_t k = 0; k < box->rank; k++)
        bits |= (uint64_t)(box->axes[k].to | box->axes[k].from);
    return (unsigned)(bits & -bits);
}

static int launch(const Runtime *runtime, struct strided_job *job, unsigned boxes, void *stream)
{
    if (!runtime->strided_kernel)
        return runtime->pyncclHostStridedCopy(job, boxes, stream);
    /* Each box has as many blocks as the largest needs. Those without work end at once. */
    unsigned long long blocks = 1, per_block = THREADS_PER_BLOCK * STRIDED_IN_FLIGHT;
    for (unsigned box = 0; box < boxes; box++) {
        unsigned long long needed = (strided_units(job, box) + per_block - 1) / per_block;
        blocks = needed > blocks ? needed : blocks;
    }
    return runtime->cuLaunchKernel(runtime->strided_kernel,
                                   blocks < MOST_BLOCKS ? (unsigned)blocks : MOST_BLOCKS, boxes, 1,
                                   THREADS_PER_BLOCK, 1, 1, 0, stream, (void *[]){job}, NULL);
}

static int launch_all(const Runtime *runtime, const struct planned_box *box, int64_t count,
                      char *const *bases, void *stream)
{
    struct strided_job job;
    unsigned boxes = 0, axes = 0;
    for (; count--; box = (const void *)&box->axes[box->rank]) {
        if (boxes == STRIDED_BOXES || axes + box->rank > STRIDED_AXES) {
            int code = launch(runtime, &job, boxes, stream);
            if (code)
                return code;
            boxes = axes = 0;
        }
        char *to = bases[box->target.buffer] + box->target.offset;
        const char *from = bases[box->source.buffer] + box->source.offset;
        unsigned width = unit_width(box, to, from);
        job.boxes[boxes++] = (struct strided_box){to, from, box->run / width, (unsigned short)axes,
                                                  (unsigned short)box->rank, width};
        for (uint64_t k = 0; k < box->rank; k++)
            job.axes[axes++] = box->axes[k];
    }
    return launch(runtime, &job, boxes, stream);
}

/* Issues a step of the call at `index` of a task. */
bool copy_boxes(const struct step *step, Task *task, Py_ssize_t index, void *stream)
{
    const Call *call = CALL_OF(task, index);
    Py_ssize_t leaves = call->plan->leaves;
    char *few[LEAVES], **bases = leaves ? malloc((size_t)(LEAVES + 2 * leaves) * sizeof *bases) : few;
    if (!bases)
        return PyErr_NoMemory();
    bases[X] = call->in.start;
    bases[OUT] = call->out.start;
    bases[SCRATCH] = task->scratch ? task->scratch->address : NULL;
    for (Py_ssize_t i = 0; i < leaves; i++) {
        const Call *leaf = CALL_OF(task, index + 1 + i);
        bases[LEAVES + 2 * i] = leaf->in.start;
        bases[LEAVES + 2 * i + 1] = leaf->out.start;
    }

    const void *boxes = PyBytes_AsString(call->plan->steps->packed) + step->stride;
    Runtime *runtime = task->queue->runtime;
    bool pushed;
    int code;
    Py_BEGIN_ALLOW_THREADS
    if (!(code = enter_device(runtime, &pushed)))
        code = launch_all(runtime, boxes, step->rows, bases, stream);
    leave_device(runtime, pushed);
    Py_END_ALLOW_THREADS
    if (leaves)
        free(bases);
    return check(runtime, "cuLaunchKernel", code);
}
