/* Primary contexts, and each thread's stack of current ones. */
#include "driver.h"

static _Thread_local CUcontext stack[64];
static _Thread_local size_t depth;

static CUcontext top(void) { return depth ? stack[depth - 1] : NULL; }

static CUresult check_handle(CUcontext context)
{
    for (int ordinal = 0; ordinal < machine.device_count; ordinal++)
        if (context == &machine.devices[ordinal])
            return CUDA_SUCCESS;
    return CUDA_ERROR_INVALID_CONTEXT;
}

CUresult current_context(CUcontext *context)
{
    *context = top();
    if (!*context)
        return standin_violation(CUDA_ERROR_INVALID_CONTEXT, "%s without a current context",
                                 current_call);
    if (!(*context)->references)
        return standin_violation(CUDA_ERROR_CONTEXT_IS_DESTROYED, "%s in a released context",
                                 current_call);
    return (*context)->sticky_error;
}

CUresult require_current(CUcontext owner)
{
    CUcontext context;
    TRY(current_context(&context));
    if (context != owner)
        return standin_violation(CUDA_ERROR_INVALID_CONTEXT,
                                 "%s on an object of device %d while device %d is current",
                                 current_call, owner->ordinal, context->ordinal);
    return CUDA_SUCCESS;
}

int standin_current_device(void)
{
    LOCK_DRIVER();
    return top() && top()->references ? top()->ordinal : -1;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    DRIVER_CALL();
    TRY(find_device(device, context));
    (*context)->references++;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    if (!context->references)
        return standin_violation(CUDA_ERROR_INVALID_CONTEXT, "a context was released too often");
    if (context->references == 1)
        await_context(context);
    if (--context->references == 0) {
        context->life++;
        context->sticky_error = CUDA_SUCCESS;
        free_all_memory(context);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(find_device(device, &context));
    *flags = 0;
    *active = context->references > 0;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
    DRIVER_CALL();
    REQUIRE(context);
    *context = top();
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
    DRIVER_CALL();
    if (context)
        TRY(check_handle(context));
    if (depth)
        depth--;
    if (context)
        stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    DRIVER_CALL();
    TRY(check_handle(context));
    if (depth == LENGTH(stack))
        return standin_violation(CUDA_ERROR_OUT_OF_MEMORY, "contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    DRIVER_CALL();
    if (!depth)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (context)
        *context = top();
    depth--;
    return CUDA_SUCCESS;
}

/* Asking is how a program learns that it has no context, so that is no violation. */
CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context)
{
    DRIVER_CALL();
    context = context ? context : top();
    TRY(check_handle(context));
    *device = context->ordinal;
    return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }

CUresult cuCtxSynchronize_v2(CUcontext context)
{
    DRIVER_CALL();
    TRY(context ? check_handle(context) : current_context(&context));
    TRY(forbid_captured_context(context));
    await_context(context);
    return context->sticky_error;
}

CUresult cuCtxSynchronize(void) { return cuCtxSynchronize_v2(NULL); }

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(current_context(&context));
    if (least)
        *least = LEAST_PRIORITY;
    if (greatest)
        *greatest = GREATEST_PRIORITY;
    return CUDA_SUCCESS;
}
