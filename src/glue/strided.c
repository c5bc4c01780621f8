/* A strided step: its boxes get their addresses, and go to the device in as few jobs as hold them. */
#include "../strided/cpu.h"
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

bool copy_boxes(const struct item *item)
{
    const Task *task = item->task;
    const Call *call = item->call;
    bool in_staging = item->steps != call->plan->steps;
    Py_ssize_t leaves = in_staging ? 0 : call->plan->leaves;
    char *few[LEAVES + 16], **bases = leaves > 8 ? malloc((size_t)(LEAVES + 2 * leaves) * sizeof *bases) : few;
    if (!bases)
        return PyErr_NoMemory();
    for (int buffer = X; buffer < LEAVES; buffer++)
        bases[buffer] = address_of(buffer, task, call, in_staging);
    for (Py_ssize_t i = 0; i < leaves; i++) {
        const Call *leaf = CALL_OF(task, call->index + 1 + i);
        bases[LEAVES + 2 * i] = address_of(X, task, leaf, false);
        bases[LEAVES + 2 * i + 1] = address_of(OUT, task, leaf, false);
    }

    const void *boxes = bytes_of(item->steps->packed) + item->step->stride;
    Runtime *runtime = task->queue->runtime;
    bool pushed;
    int code;
    Py_BEGIN_ALLOW_THREADS
    if (!(code = enter_device(runtime, &pushed)))
        code = launch_all(runtime, boxes, item->step->rows, bases, item->stream);
    leave_device(runtime, pushed);
    Py_END_ALLOW_THREADS
    if (bases != few)
        free(bases);
    return check(runtime, "cuLaunchKernel", code);
}

/* Copies a task's NumPy arrays into pinned memory (BEFORE) or out of it (AFTER), on this thread. */
void copy_pinned(Task *task, int phase)
{
    for (Py_ssize_t i = 0, count = LENGTH(task->calls); i < count; i++) {
        const Call *call = CALL_OF(task, i);
        if (!is_set(call->staging) || !is_set(call->staging->cpu_steps))
            continue;
        const char *packed = bytes_of(call->staging->cpu_steps->packed);
        const struct step *step = (const void *)packed, *end = step + LENGTH(call->staging->cpu_steps->flat);
        char *bases[] = {[X] = call->in.address, [OUT] = call->out.address,
                         [PINNED] = address_of(PINNED, task, call, true)};
        Py_BEGIN_ALLOW_THREADS
        for (; step < end; step++) {
            const struct planned_box *box = (const void *)(packed + step->stride);
            for (int64_t k = 0; step->stage == phase && k < step->rows; k++, box = (const void *)&box->axes[box->rank])
                copy_box(bases[box->target.buffer] + box->target.offset,
                         bases[box->source.buffer] + box->source.offset, box->run, box->axes, (int)box->rank);
        }
        Py_END_ALLOW_THREADS
    }
}
