/* A libcuda.so.1 with one device, on which every call succeeds at once. What is left of a call's
 * time is the caller's. Device memory is host memory, and streams are always done. So are
 * events, from the time in `null_gpu_busy_until` on. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_READY = 600 };

static char the_context;
static _Thread_local void *stack[64];
static _Thread_local int depth;

static int do_nothing(void) { return SUCCESS; }

double null_gpu_busy_until; /* in seconds of the monotonic clock, or 0 */

static int query_event(void)
{
    struct timespec now;
    if (!null_gpu_busy_until || clock_gettime(CLOCK_MONOTONIC, &now))
        return SUCCESS;
    return now.tv_sec + 1e-9 * now.tv_nsec < null_gpu_busy_until ? NOT_READY : SUCCESS;
}

/* ---- Calls with one answer. Later arguments are ignored, which the ABI allows. ---- */

#define ANSWER(NAME, TYPE, VALUE) static int NAME(TYPE *answer) { *answer = VALUE; return SUCCESS; }
#define ANSWER_SECOND(NAME, TYPE, VALUE)                                                      \
    static int NAME(void *subject, TYPE *answer) { (void)subject; *answer = VALUE; return SUCCESS; }

static atomic_uintptr_t handles;

ANSWER(give_zero, int, 0)
ANSWER(give_one, int, 1)
ANSWER(give_version, int, 13000)
ANSWER(give_memory_size, size_t, (size_t)16 << 30)
ANSWER(give_context, void *, &the_context)
ANSWER(give_current_context, void *, depth ? stack[depth - 1] : NULL)
ANSWER(give_handle, uintptr_t, 16 * ++handles)
ANSWER_SECOND(describe_as_zero, int, 0)
ANSWER_SECOND(describe_as_one, int, 1)
ANSWER_SECOND(describe_context, void *, &the_context)
ANSWER_SECOND(describe_error, const char *, "no error")

static int give_name(char *name, int capacity)
{
    snprintf(name, (size_t)capacity, "Null GPU");
    return SUCCESS;
}

static int give_bus_id(char *text, int capacity)
{
    snprintf(text, (size_t)capacity, "0000:01:00.0");
    return SUCCESS;
}

static int give_uuid(char *uuid)
{
    memset(uuid, 1, 16);
    return SUCCESS;
}

static int give_device_attribute(int *value, int attribute)
{
    enum { THREADS_PER_BLOCK = 1, MULTIPROCESSORS = 16, UNIFIED_ADDRESSING = 41, MAJOR = 75 };
    switch (attribute) {
    case THREADS_PER_BLOCK: *value = 1024; break;
    case MULTIPROCESSORS: *value = 8; break;
    case UNIFIED_ADDRESSING: *value = 1; break;
    case MAJOR: *value = 9; break;
    default: *value = 0;
    }
    return SUCCESS;
}

static int give_priority_range(int *least, int *greatest)
{
    *least = 0;
    *greatest = -5;
    return SUCCESS;
}

/* ---- Contexts ---- */

static int push_context(void *context)
{
    stack[depth++] = context;
    return SUCCESS;
}

static int pop_context(void **context)
{
    if (context)
        give_current_context(context);
    depth -= depth > 0;
    return SUCCESS;
}

static int set_context(void *context)
{
    pop_context(NULL);
    return context ? push_context(context) : SUCCESS;
}

/* ---- Memory ---- */

static int allocate(void **address, size_t bytes)
{
    return posix_memalign(address, 256, bytes) ? OUT_OF_MEMORY : SUCCESS;
}

static int release(void *address)
{
    free(address);
    return SUCCESS;
}

static int copy(void *to, const void *from, size_t bytes)
{
    memmove(to, from, bytes);
    return SUCCESS;
}

/* Every pointer is plain memory of device 0. */
static int give_pointer_attribute(void *answer, int attribute, void *address)
{
    enum { CONTEXT = 1, MEMORY_TYPE, DEVICE_POINTER, IS_MANAGED = 8, DEVICE_ORDINAL };
    switch (attribute) {
    case CONTEXT: *(void **)answer = &the_context; break;
    case MEMORY_TYPE: *(int *)answer = 2; break;
    case DEVICE_POINTER: *(void **)answer = address; break;
    case IS_MANAGED: *(char *)answer = 0; break;
    case DEVICE_ORDINAL: *(int *)answer = 0; break;
    }
    return SUCCESS;
}

static int give_pointer_attributes(unsigned count, const int *attributes, void **answers,
                                   void *address)
{
    for (unsigned i = 0; i < count; i++)
        give_pointer_attribute(answers[i], attributes[i], address);
    return SUCCESS;
}

/* ---- The only export. A call that is not listed does nothing. ---- */

int cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags, int *status)
{
    static const struct { const char *name; void *function; } calls[] = {
        {"cuGetProcAddress", cuGetProcAddress_v2},
        {"cuDriverGetVersion", give_version},
        {"cuGetErrorName", describe_error},
        {"cuGetErrorString", describe_error},
        {"cuDeviceGetCount", give_one},
        {"cuDeviceGet", give_zero},
        {"cuDeviceGetName", give_name},
        {"cuDeviceGetUuid", give_uuid},
        {"cuDeviceGetPCIBusId", give_bus_id},
        {"cuDeviceGetAttribute", give_device_attribute},
        {"cuDeviceTotalMem", give_memory_size},
        {"cuDevicePrimaryCtxRetain", give_context},
        {"cuCtxGetCurrent", give_current_context},
        {"cuCtxSetCurrent", set_context},
        {"cuCtxPushCurrent", push_context},
        {"cuCtxPopCurrent", pop_context},
        {"cuCtxGetDevice", give_zero},
        {"cuCtxGetStreamPriorityRange", give_priority_range},
        {"cuStreamCreate", give_handle},
        {"cuStreamCreateWithPriority", give_handle},
        {"cuStreamGetPriority", describe_as_zero},
        {"cuStreamGetFlags", describe_as_one},
        {"cuStreamGetCtx", describe_context},
        {"cuStreamGetDevice", describe_as_zero},
        {"cuStreamIsCapturing", describe_as_zero},
        {"cuStreamGetCaptureInfo", describe_as_zero},
        {"cuEventCreate", give_handle},
        {"cuEventQuery", query_event},
        {"cuEventElapsedTime", give_zero},
        {"cuModuleLoadData", give_handle},
        {"cuModuleGetFunction", give_handle},
        {"cuMemAlloc", allocate},
        {"cuMemHostAlloc", allocate},
        {"cuMemAllocHost", allocate},
        {"cuMemFree", release},
        {"cuMemFreeHost", release},
        {"cuMemcpy", copy},
        {"cuMemcpyAsync", copy},
        {"cuMemcpyHtoD", copy},
        {"cuMemcpyHtoDAsync", copy},
        {"cuMemcpyDtoH", copy},
        {"cuMemcpyDtoHAsync", copy},
        {"cuMemcpyDtoD", copy},
        {"cuMemcpyDtoDAsync", copy},
        {"cuPointerGetAttribute", give_pointer_attribute},
        {"cuPointerGetAttributes", give_pointer_attributes},
    };
    (void)version, (void)flags;
    *address = do_nothing;
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (!strcmp(calls[i].name, name))
            *address = calls[i].function;
    if (status)
        *status = SUCCESS;
    return SUCCESS;
}
