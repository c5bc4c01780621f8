/* Modules, the fold, and host functions. PTX is not executed here, but in tests/ptx. This
 * runs the kernel's C source for single elements. */
#include <ctype.h>

#include "driver.h"
#include "fold/elements.h"

#define KERNEL_NAME "pynccl_fold"
#define STRIDED_KERNEL_NAME "pynccl_strided_copy"
#define ELEMENTWISE_KERNEL_NAME "pynccl_elementwise"
#define HOLD_KERNEL_NAME "hold_stream"

struct module {
    CUcontext context;
    unsigned life;
    char *ptx;
    CUfunction function; /* NULL until asked for */
    bool strided, elementwise, holds; /* which kernel that is, if not the fold */
};

static bool names_entry(const char *ptx, const char *name)
{
    size_t length = strlen(name);
    while ((ptx = strstr(ptx, ".entry"))) {
        ptx += strlen(".entry");
        ptx += strspn(ptx, " \t\n");
        if (!strncmp(ptx, name, length) &&
            (ptx[length] == '(' || isspace((unsigned char)ptx[length])))
            return true;
    }
    return false;
}

static CUresult find_module(enum handle_kind kind, const void *handle, struct module **module)
{
    *module = standin_handle_object(kind, handle);
    if (!*module || (*module)->life != (*module)->context->life)
        return standin_violation(CUDA_ERROR_INVALID_HANDLE, "%s: %p is not loaded", current_call,
                                 handle);
    return require_current((*module)->context);
}

/* Loading and unloading code wait for everything that the device is running. */
static CUresult await_idle_device(CUcontext *context)
{
    TRY(current_context(context));
    TRY(forbid_unsafe_call());
    await_context(*context);
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *handle, const void *image)
{
    DRIVER_CALL();
    CUcontext context;
    REQUIRE(handle && image);
    TRY(await_idle_device(&context));
    const char *target = strstr(image, ".target sm_");
    if (!target || !strstr(image, ".version"))
        return CUDA_ERROR_INVALID_IMAGE;
    if (atoi(target + strlen(".target sm_")) > machine.compute_capability)
        return CUDA_ERROR_INVALID_PTX;

    struct module *module = standin_calloc(1, sizeof *module);
    module->context = context;
    module->life = context->life;
    module->ptx = strcpy(standin_calloc(strlen(image) + 1, 1), image);
    *handle = standin_handle_new(HANDLE_MODULE, module);
    standin_gauge_add(MODULES, +1);
    return CUDA_SUCCESS;
}

/* With lazy loading, CUDA's default, this is when the code reaches the device. */
CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name)
{
    DRIVER_CALL();
    CUcontext context;
    struct module *module;
    REQUIRE(function && name);
    TRY(await_idle_device(&context));
    TRY(find_module(HANDLE_MODULE, handle, &module));
    if (!names_entry(module->ptx, name))
        return CUDA_ERROR_NOT_FOUND;
    module->strided = !strcmp(name, STRIDED_KERNEL_NAME);
    module->elementwise = !strcmp(name, ELEMENTWISE_KERNEL_NAME);
    module->holds = !strcmp(name, HOLD_KERNEL_NAME);
    if (!module->strided && !module->elementwise && !module->holds && strcmp(name, KERNEL_NAME))
        return CUDA_ERROR_NOT_SUPPORTED;
    if (!module->function)
        module->function = standin_handle_new(HANDLE_FUNCTION, module);
    *function = module->function;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule handle)
{
    DRIVER_CALL();
    CUcontext context;
    struct module *module;
    TRY(await_idle_device(&context));
    TRY(find_module(HANDLE_MODULE, handle, &module));
    if (module->function)
        standin_handle_drop(module->function);
    standin_handle_drop(handle);
    free(module->ptx);
    free(module);
    standin_gauge_add(MODULES, -1);
    return CUDA_SUCCESS;
}

struct fold_launch {
    struct work work;
    int device;
    struct fold_job job;
    size_t out_bytes, rows_bytes;
};

static void run_fold(struct work *work)
{
    struct fold_launch *launch = (struct fold_launch *)work;
    struct fold_job job = launch->job;
    struct view out = {0}, rows = {0};
    if (job.count &&
        standin_open_view(&out, launch->device, job.out, launch->out_bytes, "the fold's output") &&
        standin_open_view(&rows, launch->device, job.rows, launch->rows_bytes, "the fold's rows")) {
        job.out = out.host;
        job.rows = rows.host;
        fold_elements(job, 0, 1);
    }
    standin_close_view(&out);
    standin_close_view(&rows);
}

/* GPU threads run in any order, so an element may share memory only with its own inputs. */
static bool races_with_itself(const struct fold_launch *launch, size_t row_bytes)
{
    struct fold_job job = launch->job;
    uintptr_t out = (uintptr_t)job.out, rows = (uintptr_t)job.rows;
    if (job.prefixes && job.n > 1 && job.stride < row_bytes)
        return true;
    if (job.prefixes)
        return out != rows && out < rows + launch->rows_bytes && rows < out + launch->out_bytes;
    for (int k = 0; k < job.n; k++) {
        uintptr_t row = rows + (size_t)k * job.stride;
        if (out != row && out < row + row_bytes && row < out + row_bytes)
            return true;
    }
    return false;
}

/* Also works out how many bytes the job touches. */
static CUresult check_job(struct fold_launch *launch, CUcontext context)
{
#define LAYOUT(T) [FOLD_##T] = {sizeof(T##_stored), _Alignof(T##_stored)},
    static const struct { size_t size, alignment; } layouts[FOLD_TYPES] = {EACH_TYPE(LAYOUT)};
    const unsigned long long too_large = 1ULL << 40;
    struct fold_job job = launch->job;
    if (job.n < 1 || job.n > 1 << 20 || job.type < 0 || job.type >= FOLD_TYPES || job.op < 0 ||
        job.op >= FOLD_OPS || job.count >= too_large || job.stride >= too_large)
        return standin_violation(CUDA_ERROR_INVALID_VALUE,
                                 "a fold with n=%d, type=%d, op=%d, count=%llu, stride=%llu", job.n,
                                 job.type, job.op, job.count, job.stride);
    if (job.count == 0)
        return CUDA_SUCCESS;

    size_t row_bytes = job.count * layouts[job.type].size;
    launch->rows_bytes = (size_t)(job.n - 1) * job.stride + row_bytes;
    launch->out_bytes = job.prefixes ? launch->rows_bytes : row_bytes;
    uintptr_t offsets = (uintptr_t)job.out | (uintptr_t)job.rows | (job.n > 1 ? job.stride : 0);
    if (offsets % layouts[job.type].alignment)
        return standin_violation(CUDA_ERROR_MISALIGNED_ADDRESS,
                                 "the fold's buffers are misaligned");
    TRY(check_range(context, (uintptr_t)job.out, launch->out_bytes, "the fold's output"));
    TRY(check_range(context, (uintptr_t)job.rows, launch->rows_bytes, "the fold's rows"));
    if (races_with_itself(launch, row_bytes))
        return standin_violation(CUDA_ERROR_INVALID_VALUE,
                                 "the fold's output partly overlaps its rows");
    return CUDA_SUCCESS;
}

/* Arguments come as an array of pointers, or packed in a buffer that `extra` describes. */
static const void *find_argument(void **parameters, void **extra)
{
    if (parameters)
        return extra ? NULL : parameters[0];
    const void *buffer = NULL;
    size_t bytes = 0;
    for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
        if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
            buffer = extra[1];
        else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
            bytes = *(size_t *)extra[1];
    }
    return bytes == sizeof(struct fold_job) ? buffer : NULL;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream handle, void **parameters, void **extra)
{
    DRIVER_CALL();
    struct module *module;
    struct stream *stream;
    TRY(find_module(HANDLE_FUNCTION, function, &module));
    TRY(find_current_stream(handle, &stream));
    REQUIRE(grid_x >= 1 && grid_x <= INT32_MAX && block_x >= 1 && block_x <= 1024);
    REQUIRE(shared_bytes <= 48 << 10);
    if (module->holds) {
        REQUIRE(parameters && !extra);
        return launch_spin(stream, *(void **)parameters[0]);
    }
    if (module->strided) { /* it has a row of blocks for each box */
        REQUIRE(grid_z == 1 && block_y == 1 && block_z == 1 && parameters && !extra);
        return launch_strided_copy(stream, parameters[0], grid_y);
    }
    /* The kernel looks only at x, so more threads along y or z would repeat its work. */
    REQUIRE(grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1);
    if (module->elementwise) {
        REQUIRE(parameters && !extra);
        return launch_elementwise(stream, parameters[0]);
    }
    const void *argument = find_argument(parameters, extra);
    REQUIRE(argument);

    struct fold_launch *launch = standin_work_new(sizeof *launch, run_fold);
    launch->device = stream->context->ordinal;
    memcpy(&launch->job, argument, sizeof launch->job);
    CUresult result = check_job(launch, stream->context);
    if (!result)
        result = submit(stream, &launch->work, NULL);
    standin_work_release(&launch->work);
    return result;
}

struct host_call {
    struct work work;
    CUhostFn function;
    void *argument;
};

static void run_host_call(struct work *work)
{
    struct host_call *call = (struct host_call *)work;
    inside_host_function = true;
    call->function(call->argument);
    inside_host_function = false;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *argument)
{
    DRIVER_CALL();
    struct stream *stream;
    TRY(find_current_stream(handle, &stream));
    REQUIRE(function);
    struct host_call *call = standin_work_new(sizeof *call, run_host_call);
    call->function = function;
    call->argument = argument;
    return submit_and_release(stream, &call->work);
}
