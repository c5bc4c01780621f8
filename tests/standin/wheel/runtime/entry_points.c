/* The driver functions that NCCL asks the runtime for. */
#include "runtime.h"

/* NCCL calls these for every operation, and they must not count as the program's calls. */
static CUresult get_current_context(CUcontext *context)
{
    ON_BEHALF_OF_NCCL();
    return cuCtxGetCurrent(context);
}

static CUresult get_address_range(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    ON_BEHALF_OF_NCCL();
    return cuMemGetAddressRange(base, bytes, address);
}

/* NCCL asks for synchronous copies on memory that a network card might use. There is no card. */
static CUresult set_pointer_attribute(const void *value, CUpointer_attribute attribute,
                                      CUdeviceptr address)
{
    return CUDA_SUCCESS;
}

#define OWN(name) {#name, name}

/* What the stand-in driver lacks, or must answer differently to NCCL. */
static const struct {
    const char *name;
    void *function;
} functions[] = {
    {"cuCtxGetCurrent", get_current_context},
    {"cuDeviceGetAttribute", get_device_attribute},
    {"cuMemGetAddressRange", get_address_range},
    {"cuPointerGetAttribute", get_pointer_attribute},
    {"cuPointerSetAttribute", set_pointer_attribute},
    OWN(cuLaunchKernelEx),
    OWN(cuMemGetAllocationGranularity), OWN(cuMemCreate), OWN(cuMemRelease),
    OWN(cuMemGetAllocationPropertiesFromHandle), OWN(cuMemRetainAllocationHandle),
    OWN(cuMemExportToShareableHandle), OWN(cuMemImportFromShareableHandle),
    OWN(cuMemAddressReserve), OWN(cuMemAddressFree), OWN(cuMemMap), OWN(cuMemUnmap),
    OWN(cuMemSetAccess),
};

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status)
{
    TRY(cuGetProcAddress(name, function, 12000, flags, (CUdriverProcAddressQueryResult *)status));
    for (size_t i = 0; i < LENGTH(functions); i++)
        if (!strcmp(functions[i].name, name))
            *function = functions[i].function;
    return cudaSuccess;
}
