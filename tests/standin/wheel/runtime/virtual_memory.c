/* CUDA's virtual memory management, through which NCCL shares its buffers between processes.
 *
 * Physical memory is a memfd. The file ends with the allocation's properties, so that a process
 * which is given the descriptor learns them too. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime.h"

#define GRANULARITY ((size_t)2 << 20)

struct allocation {
    int file;
    CUmemAllocationProp properties;
    atomic_int references;
};

/* A range of addresses that is mapped, or one that was freed. */
struct range {
    struct range *next;
    CUdeviceptr address;
    size_t bytes;
    struct allocation *allocation;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct range *mapped, *freed;

static void add_range(struct range **list, struct range description)
{
    struct range *range = standin_calloc(1, sizeof *range);
    *range = description;
    pthread_mutex_lock(&lock);
    range->next = *list;
    *list = range;
    pthread_mutex_unlock(&lock);
}

/* Removes the newest range that `matches` and returns it; its address is 0 if there is none. */
static struct range take_range(struct range **link, bool (*matches)(struct range, struct range),
                               struct range wanted)
{
    struct range taken = {0};
    pthread_mutex_lock(&lock);
    while (*link && !matches(**link, wanted))
        link = &(*link)->next;
    if (*link) {
        taken = **link;
        free(*link);
        *link = taken.next;
    }
    pthread_mutex_unlock(&lock);
    return taken;
}

static bool has_size_of(struct range a, struct range b) { return a.bytes == b.bytes; }
static bool starts_in(struct range a, struct range b) { return a.address - b.address < b.bytes; }

/* ---- Physical memory ---- */

static CUmemGenericAllocationHandle new_allocation(int file, CUmemAllocationProp properties)
{
    struct allocation *allocation = standin_calloc(1, sizeof *allocation);
    *allocation = (struct allocation){file, properties, 1};
    return (uintptr_t)allocation;
}

static struct allocation *allocation_of(CUmemGenericAllocationHandle handle)
{
    return (struct allocation *)(uintptr_t)handle;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option)
{
    *bytes = GRANULARITY;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    ON_BEHALF_OF_NCCL();
    if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC)
        return CUDA_ERROR_NOT_SUPPORTED;
    if (allocating_for_user) {
        size_t available, total;
        TRY(ensure_context());
        TRY(cuMemGetInfo(&available, &total));
        if (bytes > available)
            return CUDA_ERROR_OUT_OF_MEMORY;
    }
    int file = memfd_create("standin-gpu", MFD_CLOEXEC);
    if (file < 0)
        return CUDA_ERROR_OUT_OF_MEMORY;
    EXPECT(pwrite(file, properties, sizeof *properties, (off_t)bytes) == sizeof *properties);
    *handle = new_allocation(file, *properties);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    struct allocation *allocation = allocation_of(handle);
    if (--allocation->references == 0) {
        close(allocation->file);
        free(allocation);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle)
{
    *properties = allocation_of(handle)->properties;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *descriptor, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags)
{
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        return CUDA_ERROR_NOT_SUPPORTED;
    *(int *)descriptor = fcntl(allocation_of(handle)->file, F_DUPFD_CLOEXEC, 0);
    return *(int *)descriptor < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *descriptor,
                                        CUmemAllocationHandleType type)
{
    int file = (int)(intptr_t)descriptor;
    struct stat status;
    CUmemAllocationProp properties;
    ssize_t bytes = sizeof properties;
    if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(file, &status) ||
        pread(file, &properties, sizeof properties, status.st_size - bytes) != bytes)
        return CUDA_ERROR_INVALID_VALUE;
    if ((file = fcntl(file, F_DUPFD_CLOEXEC, 0)) < 0)
        return CUDA_ERROR_OPERATING_SYSTEM;
    *handle = new_allocation(file, properties);
    return CUDA_SUCCESS;
}

/* ---- Addresses ---- */

static void *reserve(void *address, size_t bytes, int flags)
{
    return mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
}

/* A freed range is used again at once, which shows up whoever still remembers the old address. */
CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags)
{
    alignment = alignment > GRANULARITY ? alignment : GRANULARITY;
    *address = take_range(&freed, has_size_of, (struct range){.bytes = bytes}).address;
    if (*address && *address % alignment == 0)
        return CUDA_SUCCESS;
    void *start = reserve(NULL, bytes + alignment, 0);
    *address = ((uintptr_t)start + alignment - 1) / alignment * alignment;
    return start == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes)
{
    add_range(&freed, (struct range){.address = address, .bytes = bytes});
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    struct allocation *allocation = allocation_of(handle);
    int device;
    TRY(cudaGetDevice(&device));
    void *pointer = mmap((void *)(uintptr_t)address, bytes, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_FIXED, allocation->file, (off_t)offset);
    if (pointer == MAP_FAILED)
        return CUDA_ERROR_INVALID_VALUE;
    if (allocating_for_user)
        standin_scribble(pointer, bytes);
    bool pinned = allocation->properties.location.type != CU_MEM_LOCATION_TYPE_DEVICE;
    TRY(standin_add_mapping(pointer, bytes, device, pinned, allocating_for_user));
    allocation->references++;
    add_range(&mapped, (struct range){.address = address, .bytes = bytes, .allocation = allocation});
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes)
{
    CUresult result = CUDA_ERROR_INVALID_VALUE;
    struct range whole = {.address = address, .bytes = bytes}, range;
    while ((range = take_range(&mapped, starts_in, whole)).address) {
        void *pointer = (void *)(uintptr_t)range.address;
        standin_remove_mapping(pointer);
        EXPECT(reserve(pointer, range.bytes, MAP_FIXED) == pointer);
        result = cuMemRelease((uintptr_t)range.allocation);
    }
    return result;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access,
                        size_t count)
{
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *pointer)
{
    pthread_mutex_lock(&lock);
    struct range *range = mapped;
    while (range && !starts_in((struct range){.address = (uintptr_t)pointer}, *range))
        range = range->next;
    if (range) {
        range->allocation->references++;
        *handle = (uintptr_t)range->allocation;
    }
    pthread_mutex_unlock(&lock);
    return range ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
