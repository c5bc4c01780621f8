/* The strided copy. As with the fold, its PTX is not executed: the kernel's C source is. */
#include "driver.h"
#include "strided/units.h"

/* The bytes that one side of a box lies within, counted from its first unit. */
struct reach {
    long long start;
    size_t bytes;
};

struct strided_launch {
    struct work work;
    int device;
    unsigned boxes;
    struct strided_job job;
};

static struct reach reach_of(const struct strided_job *job, unsigned number, bool target)
{
    const struct strided_box *box = &job->boxes[number];
    struct reach reach = {0, box->run * box->width};
    for (const struct strided_axis *axis = job->axes + box->first; axis < job->axes + box->first + box->rank; axis++) {
        long long span = (long long)(axis->length - 1) * (target ? axis->to : axis->from);
        reach.start += span < 0 ? span : 0;
        reach.bytes += (size_t)llabs(span);
    }
    return reach;
}

/* The boxes and the threads go backwards, so that a job which counts on an order goes wrong. */
static void run_strided(struct work *work)
{
    enum { THREADS = 3 };
    struct strided_launch *launch = (struct strided_launch *)work;
    struct strided_job job = launch->job;
    for (unsigned number = launch->boxes; number--;) {
        struct strided_box *box = &job.boxes[number];
        struct reach to = reach_of(&job, number, true), from = reach_of(&job, number, false);
        struct view target = {0}, source = {0};
        if (standin_open_view(&target, launch->device, box->to + to.start, to.bytes, "a box's target") &&
            standin_open_view(&source, launch->device, box->from + from.start, from.bytes, "a box's source")) {
            box->to = target.host - to.start;
            box->from = source.host - from.start;
            for (unsigned thread = THREADS; thread--;)
                strided_copy_units(&job, number, thread, THREADS);
        }
        standin_close_view(&target);
        standin_close_view(&source);
    }
}

static CUresult check_box(const struct strided_job *job, unsigned number, CUcontext context)
{
    const struct strided_box *box = &job->boxes[number];
    if (!box->width || 16 % box->width || box->first + box->rank > STRIDED_AXES || !strided_units(job, number))
        return standin_violation(CUDA_ERROR_INVALID_VALUE, "a box with width=%u, first=%d, rank=%d, run=%llu",
                                 box->width, box->first, box->rank, box->run);
    uintptr_t offsets = (uintptr_t)box->to | (uintptr_t)box->from;
    for (int k = box->first; k < box->first + box->rank; k++)
        offsets |= (uintptr_t)(job->axes[k].to | job->axes[k].from);
    if (offsets % box->width)
        return standin_violation(CUDA_ERROR_MISALIGNED_ADDRESS, "a box is misaligned for its units");
    struct reach to = reach_of(job, number, true), from = reach_of(job, number, false);
    TRY(check_range(context, (uintptr_t)(box->to + to.start), to.bytes, "a box's target"));
    return check_range(context, (uintptr_t)(box->from + from.start), from.bytes, "a box's source");
}

CUresult launch_strided_copy(struct stream *stream, const void *job, unsigned boxes)
{
    REQUIRE(job && boxes >= 1 && boxes <= STRIDED_BOXES);
    for (unsigned number = 0; number < boxes; number++)
        TRY(check_box(job, number, stream->context));
    struct strided_launch *launch = standin_work_new(sizeof *launch, run_strided);
    launch->device = stream->context->ordinal;
    launch->boxes = boxes;
    memcpy(&launch->job, job, sizeof launch->job);
    return submit_and_release(stream, &launch->work);
}
