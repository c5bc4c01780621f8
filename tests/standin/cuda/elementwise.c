/* Casts and operators. As with the fold, the PTX is not executed: the kernel's C source is. */
#include "driver.h"
#include "elementwise/lanes.h"

struct elementwise_launch {
    struct work work;
    int device;
    struct elementwise_job job;
};

static void run_elementwise(struct work *work)
{
    struct elementwise_launch *launch = (struct elementwise_launch *)work;
    struct elementwise_job job = launch->job;
    size_t out_bytes = job.count * element_bytes(job.out_type), in_bytes = job.count * element_bytes(job.in_type);
    struct view out = {0}, in = {0};
    if (standin_open_view(&out, launch->device, job.out, out_bytes, "an elementwise output") &&
        (!job.in || standin_open_view(&in, launch->device, job.in, in_bytes, "an elementwise input"))) {
        job.out = out.host;
        job.in = in.host;
        run_lanes(job, 0, 1);
    }
    standin_close_view(&out);
    standin_close_view(&in);
}

static bool is_real(int type) { return type >= 0 && type < FOLD_TYPES && type != FOLD_C64 && type != FOLD_C128; }

static CUresult check_side(CUcontext context, const char *address, int type, size_t count, const char *what)
{
    if ((uintptr_t)address % element_bytes(type))
        return standin_violation(CUDA_ERROR_MISALIGNED_ADDRESS, "%s is misaligned", what);
    return check_range(context, (uintptr_t)address, count * element_bytes(type), what);
}

CUresult launch_elementwise(struct stream *stream, const void *argument)
{
    struct elementwise_job job;
    memcpy(&job, argument, sizeof job);
    REQUIRE(is_real(job.out_type) && is_real(job.in_type) && job.op >= 0 && job.op < ELEMENTWISE_OPS);
    REQUIRE(job.count && job.count < 1ULL << 40 && (job.in || job.op != CAST));
    TRY(check_side(stream->context, job.out, job.out_type, job.count, "an elementwise output"));
    if (job.in) {
        TRY(check_side(stream->context, job.in, job.in_type, job.count, "an elementwise input"));
        /* GPU threads run in any order, so an element may share memory only with its own input. */
        bool meet = job.in < job.out + job.count * element_bytes(job.out_type) &&
                    job.out < job.in + job.count * element_bytes(job.in_type);
        if (meet && (job.in != job.out || job.in_type != job.out_type))
            return standin_violation(CUDA_ERROR_INVALID_VALUE, "an elementwise output partly overlaps its input");
    }
    struct elementwise_launch *launch = standin_work_new(sizeof *launch, run_elementwise);
    launch->device = stream->context->ordinal;
    launch->job = job;
    return submit_and_release(stream, &launch->work);
}
