/* cuGetProcAddress, through which cuda-bindings finds every other function. */
#include "driver.h"

typedef void function(void);

/* cuda.h's macros turn most names into their current versions. Where a signature changed again,
 * the caller's CUDA version picks one, and the last row that is old enough wins. */
#define CALL(name) {#name, 0, (function *)name}
#define SINCE(version, name, implementation) {#name, version, (function *)implementation}

static const struct {
    const char *name;
    int since;
    function *address;
} calls[] = {
    CALL(cuInit), CALL(cuDriverGetVersion), CALL(cuGetErrorName), CALL(cuGetErrorString),

    CALL(cuDeviceGetCount), CALL(cuDeviceGet), CALL(cuDeviceGetName), CALL(cuDeviceGetPCIBusId),
    CALL(cuDeviceTotalMem), CALL(cuDeviceGetAttribute), CALL(cuDeviceCanAccessPeer),

    CALL(cuDevicePrimaryCtxRetain), CALL(cuDevicePrimaryCtxRelease),
    CALL(cuDevicePrimaryCtxGetState), CALL(cuCtxGetCurrent), CALL(cuCtxSetCurrent),
    CALL(cuCtxPushCurrent), CALL(cuCtxPopCurrent), CALL(cuCtxGetDevice), CALL(cuCtxSynchronize),
    CALL(cuCtxGetStreamPriorityRange),

    CALL(cuMemAlloc), CALL(cuMemAllocManaged), CALL(cuMemFree), CALL(cuMemHostAlloc),
    CALL(cuMemAllocHost), CALL(cuMemFreeHost), CALL(cuMemHostRegister), CALL(cuMemHostUnregister),
    CALL(cuMemHostGetDevicePointer), CALL(cuMemGetInfo), CALL(cuMemGetAddressRange),
    CALL(cuPointerGetAttribute), CALL(cuPointerGetAttributes),

    CALL(cuMemcpy), CALL(cuMemcpyAsync), CALL(cuMemcpyHtoD), CALL(cuMemcpyHtoDAsync),
    CALL(cuMemcpyDtoH), CALL(cuMemcpyDtoHAsync), CALL(cuMemcpyDtoD), CALL(cuMemcpyDtoDAsync),
    CALL(cuMemcpyPeerAsync), CALL(cuMemsetD8), CALL(cuMemsetD8Async), CALL(cuMemsetD16),
    CALL(cuMemsetD16Async), CALL(cuMemsetD32), CALL(cuMemsetD32Async),

    CALL(cuStreamCreate), CALL(cuStreamCreateWithPriority), CALL(cuStreamDestroy),
    CALL(cuStreamQuery), CALL(cuStreamSynchronize), CALL(cuStreamWaitEvent),
    CALL(cuStreamGetPriority), CALL(cuStreamGetFlags), CALL(cuStreamGetId), CALL(cuStreamGetCtx),
    CALL(cuStreamGetDevice),

    CALL(cuEventCreate), CALL(cuEventDestroy), CALL(cuEventRecord), CALL(cuEventQuery),
    CALL(cuEventSynchronize), CALL(cuEventElapsedTime),

    CALL(cuModuleLoadData), CALL(cuModuleGetFunction), CALL(cuModuleUnload), CALL(cuLaunchKernel),
    CALL(cuLaunchHostFunc),

    CALL(cuStreamBeginCapture), CALL(cuStreamEndCapture), CALL(cuStreamIsCapturing),
    CALL(cuThreadExchangeStreamCaptureMode), CALL(cuGraphInstantiateWithFlags),
    CALL(cuGraphLaunch), CALL(cuGraphDestroy), CALL(cuGraphExecDestroy), CALL(cuUserObjectCreate),
    CALL(cuGraphRetainUserObject),

    SINCE(0, cuDeviceGetUuid, cuDeviceGetUuid_v2),
    SINCE(11030, cuStreamGetCaptureInfo, cuStreamGetCaptureInfo_v2),
    SINCE(12000, cuGetProcAddress, cuGetProcAddress_v2),
    SINCE(12030, cuStreamGetCaptureInfo, cuStreamGetCaptureInfo_v3),
    SINCE(12050, cuStreamGetCtx, cuStreamGetCtx_v2),
    SINCE(13000, cuCtxGetDevice, cuCtxGetDevice_v2),
    SINCE(13000, cuCtxSynchronize, cuCtxSynchronize_v2),
};

static CUresult unsupported(void)
{
    RETURN_IF_FAULT_INJECTED();
    return CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuGetProcAddress(const char *name, void **address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status)
{
    REQUIRE(name && address);
    if (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
        return CUDA_ERROR_NOT_SUPPORTED; /* stream 0 is always the legacy stream here */

    /* The driver knows names only without a suffix such as _v2. */
    bool known = !strncmp(name, "cu", 2) && !strchr(name, '_');
    function *found = known ? (function *)unsupported : NULL;
    for (size_t i = 0; i < LENGTH(calls); i++)
        if (calls[i].since <= version && !strcmp(calls[i].name, name))
            found = calls[i].address;
    memcpy(address, &found, sizeof found);
    if (status)
        *status = known ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
