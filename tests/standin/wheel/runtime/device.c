/* Choosing a device, and what NCCL asks about it. */
#include <strings.h>

#include "runtime.h"

static _Thread_local int chosen_device;

cudaError_t cudaSetDevice(int device)
{
    static _Atomic(CUcontext) contexts[MAX_DEVICES]; /* the runtime retains them for good */
    ON_BEHALF_OF_NCCL();
    CUcontext context;
    TRY(cuInit(0));
    TRY(cuDeviceGet(&device, device));
    if (!contexts[device]) {
        TRY(cuDevicePrimaryCtxRetain(&context, device));
        contexts[device] = context;
    }
    chosen_device = device;
    return (int)cuCtxSetCurrent(contexts[device]);
}

/* A context that the program made current with the driver counts as chosen. */
cudaError_t cudaGetDevice(int *device)
{
    TRY(standin_start());
    int current = standin_current_device();
    *device = current < 0 ? chosen_device : current;
    return cudaSuccess;
}

int ensure_context(void)
{
    TRY(standin_start());
    return standin_current_device() < 0 ? cudaSetDevice(chosen_device) : cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count)
{
    ON_BEHALF_OF_NCCL();
    TRY(cuInit(0));
    return (int)cuDeviceGetCount(count);
}

cudaError_t cudaDriverGetVersion(int *version)
{
    ON_BEHALF_OF_NCCL();
    return (int)cuDriverGetVersion(version);
}

cudaError_t cudaRuntimeGetVersion(int *version)
{
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) { return cudaSuccess; }

const char *cudaGetErrorString(cudaError_t error)
{
    ON_BEHALF_OF_NCCL();
    const char *text;
    return cuGetErrorString((CUresult)error, &text) ? "unknown error" : text;
}

/* NCCL sees more than the program does, because this runtime adds virtual memory and pools. */
CUresult get_device_attribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    ON_BEHALF_OF_NCCL();
    TRY(cuInit(0));
    TRY(cuDeviceGetAttribute(value, attribute, device));
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        *value = 132;
    if (attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        *value = 227 << 10;
    if (attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED ||
        attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED ||
        attribute == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
        *value = 1;
    return CUDA_SUCCESS;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device)
{
    return (int)get_device_attribute(value, (CUdevice_attribute)attribute, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    ON_BEHALF_OF_NCCL();
    memset(properties, 0, sizeof *properties);
    TRY(cudaDeviceGetAttribute(&properties->major, cudaDevAttrComputeCapabilityMajor, device));
    TRY(cudaDeviceGetAttribute(&properties->minor, cudaDevAttrComputeCapabilityMinor, device));
    TRY(cudaDeviceGetAttribute(&properties->multiProcessorCount, cudaDevAttrMultiProcessorCount,
                               device));
    TRY(cuDeviceGetName(properties->name, sizeof properties->name, device));
    TRY(cuDeviceGetUuid_v2(&properties->uuid, device));
    return (int)cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int capacity, int device)
{
    ON_BEHALF_OF_NCCL();
    return (int)cuDeviceGetPCIBusId(text, capacity, device);
}

cudaError_t cudaDeviceGetByPCIBusId(int *device, const char *wanted)
{
    char text[32];
    for (*device = 0; !cudaDeviceGetPCIBusId(text, sizeof text, *device); ++*device)
        if (!strcasecmp(text, wanted))
            return cudaSuccess;
    return cudaErrorInvalidDevice;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer)
{
    *can = device != peer && standin_setting("STANDIN_PEER_ACCESS", 0);
    return cudaSuccess;
}

/* The emulated kernels reach every mapping of their process, and have no stack to enlarge. */
cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return cudaSuccess; }
cudaError_t cudaDeviceDisablePeerAccess(int peer) { return cudaSuccess; }
cudaError_t cudaDeviceSetLimit(enum cudaLimit limit, size_t value) { return cudaSuccess; }

FORWARD(cudaDeviceSynchronize, (void), cuCtxSynchronize())
