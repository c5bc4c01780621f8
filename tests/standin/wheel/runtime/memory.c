/* NCCL's own allocations, copies and fills.
 *
 * The host can touch this memory, unlike what the program allocates, so that the emulated kernels
 * can follow NCCL's pointers as they are. */
#include <sys/mman.h>

#include "runtime.h"

#define PAGE_BYTES 4096

static int allocate(void **pointer, size_t bytes, bool pinned)
{
    bytes = bytes ? bytes : 1;
    *pointer = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*pointer == MAP_FAILED)
        return cudaErrorMemoryAllocation;
    return standin_add_mapping(*pointer, bytes, standin_current_device(), pinned, false);
}

static int unmap(void *pointer)
{
    size_t bytes = standin_remove_mapping(pointer);
    return bytes && !munmap(pointer, bytes) ? cudaSuccess : cudaErrorInvalidValue;
}

/* A free waits for all work on the device, whichever communicator it belongs to. */
static int release(void *pointer)
{
    if (!pointer)
        return cudaSuccess;
    TRY(standin_forbid_in_capture("a free by NCCL"));
    standin_await_device(standin_current_device());
    return unmap(pointer);
}

static int allocate_outside_capture(void **pointer, size_t bytes, bool pinned)
{
    TRY(standin_forbid_in_capture("an allocation by NCCL"));
    return allocate(pointer, bytes, pinned);
}

FORWARD(cudaMalloc, (void **pointer, size_t bytes), allocate_outside_capture(pointer, bytes, false))
FORWARD(cudaMallocHost, (void **pointer, size_t bytes),
        allocate_outside_capture(pointer, bytes, true))
FORWARD(cudaHostAlloc, (void **pointer, size_t bytes, unsigned flags),
        allocate_outside_capture(pointer, bytes, true))
FORWARD(cudaFree, (void *pointer), release(pointer))
FORWARD(cudaFreeHost, (void *pointer), release(pointer))

FORWARD(cudaHostRegister, (void *pointer, size_t bytes, unsigned flags),
        standin_add_mapping(pointer, bytes, standin_current_device(), true, false))
FORWARD(cudaHostUnregister, (void *pointer),
        (standin_remove_mapping(pointer) ? cudaSuccess : cudaErrorHostMemoryNotRegistered))
FORWARD(cudaHostGetDevicePointer, (void **address, void *pointer, unsigned flags),
        cuMemHostGetDevicePointer((CUdeviceptr *)address, pointer, flags))

/* ---- Pools, which keep nothing ---- */

cudaError_t cudaMemPoolCreate(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties)
{
    *pool = standin_calloc(1, 1);
    return cudaSuccess;
}

cudaError_t cudaMemPoolDestroy(cudaMemPool_t pool)
{
    free(pool);
    return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, enum cudaMemPoolAttr attribute, void *value)
{
    return cudaSuccess;
}

FORWARD(cudaMallocFromPoolAsync,
        (void **pointer, size_t bytes, cudaMemPool_t pool, cudaStream_t stream),
        allocate(pointer, bytes, false))

static void unmap_later(void *pointer) { unmap(pointer); }

FORWARD(cudaFreeAsync, (void *pointer, cudaStream_t stream),
        cudaLaunchHostFunc(stream, unmap_later, pointer))

/* ---- Copies and fills ---- */

FORWARD(cudaMemcpy, (void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind),
        cuMemcpy((uintptr_t)to, (uintptr_t)from, bytes))
FORWARD(cudaMemcpyAsync,
        (void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream),
        (to == from ? CUDA_SUCCESS : cuMemcpyAsync((uintptr_t)to, (uintptr_t)from, bytes, stream)))

struct fill {
    struct work work;
    void *address;
    int value;
    size_t bytes;
};

/* NCCL zeroes megabytes for each connection. Dropping the pages does that without touching them. */
static void run_fill(struct work *work)
{
    struct fill *fill = (struct fill *)work;
    if (!standin_is_mapped(fill->address, fill->bytes, "a fill by NCCL"))
        return;
    size_t dropped = fill->value ? 0 : fill->bytes / PAGE_BYTES * PAGE_BYTES;
    if (dropped && madvise(fill->address, dropped, MADV_REMOVE))
        dropped = 0;
    memset((char *)fill->address + dropped, fill->value, fill->bytes - dropped);
}

cudaError_t cudaMemsetAsync(void *address, int value, size_t bytes, cudaStream_t stream)
{
    RUNTIME_CALL();
    struct fill *fill = standin_work_new(sizeof *fill, run_fill);
    fill->work.prompt = true;
    fill->address = address;
    fill->value = value;
    fill->bytes = bytes;
    return launch_work(stream, &fill->work);
}

cudaError_t cudaMemset(void *address, int value, size_t bytes)
{
    return cudaMemsetAsync(address, value, bytes, cudaStreamLegacy);
}

/* ---- Asking about a pointer ---- */

/* No memory here can be shared in the old way, with cudaIpcGetMemHandle. */
CUresult get_pointer_attribute(void *data, CUpointer_attribute attribute, CUdeviceptr address)
{
    ON_BEHALF_OF_NCCL();
    if (attribute != CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
        return cuPointerGetAttribute(data, attribute, address);
    *(bool *)data = false;
    return CUDA_SUCCESS;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *answer, const void *pointer)
{
    RUNTIME_CALL();
    bool managed;
    CUpointer_attribute questions[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
    };
    void *fields[] = {&answer->type, &answer->device, &answer->devicePointer, &answer->hostPointer,
                      &managed};
    TRY(cuPointerGetAttributes(LENGTH(questions), questions, fields, (uintptr_t)pointer));
    if (managed)
        answer->type = cudaMemoryTypeManaged;
    return cudaSuccess;
}

/* ---- What NCCL allocates for the program counts as the program's. ---- */

_Thread_local bool allocating_for_user;

int ncclMemAlloc(void **pointer, size_t bytes)
{
    allocating_for_user = true;
    int result = pncclMemAlloc(pointer, bytes);
    allocating_for_user = false;
    return result;
}
