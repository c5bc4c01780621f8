/* Kernel launches. The name of NCCL's kernel chooses the emulated one that the stream will run. */
#include "runtime.h"

struct launch {
    struct work work;
    int device;
    unsigned blocks;
    _Alignas(16) char arguments[];
};

static int launch_kernel(void (*run)(struct work *), unsigned blocks, const void *arguments,
                         size_t bytes, cudaStream_t stream)
{
    struct launch *launch = standin_work_new(sizeof *launch + bytes, run);
    launch->device = standin_current_device();
    launch->blocks = blocks;
    memcpy(launch->arguments, arguments, bytes);
    return launch_work(stream, &launch->work);
}

/* ---- Collectives, sends and receives. NCCL's variants of this kernel differ only in speed. ---- */

static void run_main(struct work *work)
{
    struct launch *launch = (struct launch *)work;
    run_kernel(launch->device, launch->arguments, launch->blocks);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra)
{
    RUNTIME_CALL();
    if (!strstr(kernel_name(function), "ncclDevKernel_"))
        not_emulated(kernel_name(function));
    EXPECT(extra && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER &&
           extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE);

    /* This event fires when the kernel starts. NCCL orders its communicators' launches by it. */
    for (CUlaunchAttribute *item = config->attrs; item < config->attrs + config->numAttrs; item++)
        if (item->id == CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT)
            TRY(cuEventRecord(item->value.launchCompletionEvent.event, config->hStream));
    return launch_kernel(run_main, config->gridDimX, extra[1], *(size_t *)extra[3], config->hStream);
}

/* ---- The kernel for a single rank ---- */

static void run_one_rank(struct work *work)
{
    struct launch *launch = (struct launch *)work;
    run_one_rank_kernel(launch->device, (const void *)launch->arguments, launch->blocks);
}

/* There is one for each type, which shows in its C++ name. */
static int type_of_one_rank_kernel(const char *name)
{
    static const char *const marks[] = {"SumIaE", "SumIhE", "SumIiE", "SumIjE", "SumIlE", "SumImE",
                                        "__half", "SumIfE", "SumIdE", "bfloat16", "e4m3", "e5m2"};
    for (size_t type = 0; type < LENGTH(marks); type++)
        if (strstr(name, "oneRankReduce") && strstr(name, marks[type]))
            return (int)type;
    not_emulated(name);
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **parameters,
                             size_t shared_bytes, cudaStream_t stream)
{
    RUNTIME_CALL();
    struct one_rank_arguments arguments = {.type = type_of_one_rank_kernel(kernel_name(function))};
    arguments.output = *(void **)parameters[0];
    arguments.input = *(void **)parameters[1];
    arguments.count = *(size_t *)parameters[2];
    arguments.scale = *(uint64_t *)parameters[3];
    arguments.scale_is_pointer = *(bool *)parameters[4];
    return launch_kernel(run_one_rank, grid.x, &arguments, sizeof arguments, stream);
}

/* ---- What NCCL asks about its kernels. None needs any resources here. ---- */

cudaError_t cudaGetFuncBySymbol(cudaFunction_t *function, const void *symbol)
{
    *function = (cudaFunction_t)symbol;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function)
{
    RUNTIME_CALL();
    /* The struct has grown over time, so its end may lie beyond NCCL's. */
    memset(attributes, 0, offsetof(struct cudaFuncAttributes, clusterDimMustBeSet));
    return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value)
{
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags)
{
    *blocks = 1;
    return cudaSuccess;
}
