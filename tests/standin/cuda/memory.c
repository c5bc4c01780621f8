/* Allocations.
 *
 * A device address points into a reserved range that the host cannot touch; the bytes live
 * elsewhere. Addresses are handed out in a circle, so a freed one stays invalid for long. */
#include <sys/mman.h>

#include "driver.h"

#define ARENA_BYTES ((size_t)128 << 30)
#define ALIGNMENT 256 /* all that cuMemAlloc promises */
#define WINDOW_ALIGNMENT 4096

struct block {
    CUdeviceptr address;
    size_t bytes;
    char *host;
    enum memory_kind kind;
    CUcontext context;
    unsigned long long id;
    bool from_nccl;
    bool borrowed;  /* by cuMemHostRegister or standin_add_mapping */
    bool uncounted; /* NCCL's own */
    int views, registrations;
};

static struct block **blocks; /* sorted by address */
static size_t block_count;
static CUdeviceptr arena, cursor;
static pthread_cond_t view_closed = PTHREAD_COND_INITIALIZER;

/* How many blocks start at or below the address. */
static size_t blocks_up_to(CUdeviceptr address)
{
    size_t low = 0, high = block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle]->address <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct block *block_overlapping(CUdeviceptr address, size_t bytes)
{
    size_t count = blocks_up_to(address + bytes - 1);
    struct block *block = count ? blocks[count - 1] : NULL;
    return block && address < block->address + block->bytes ? block : NULL;
}

static struct block *block_at(CUdeviceptr address) { return block_overlapping(address, 1); }

enum memory_kind memory_kind_of(CUdeviceptr address)
{
    if (arena && address - arena < ARENA_BYTES)
        return DEVICE_MEMORY;
    struct block *block = block_at(address);
    return block ? block->kind : PAGEABLE;
}

CUresult check_range(CUcontext context, CUdeviceptr address, size_t bytes, const char *what)
{
    struct block *block = block_at(address);
    const char *problem = NULL;
    if (!block && memory_kind_of(address) == DEVICE_MEMORY)
        problem = "is freed or unallocated device memory";
    else if (!block)
        problem = "is not memory that a device can reach";
    else if (bytes > block->address + block->bytes - address)
        problem = "runs past the end of its allocation";
    else if (block->kind == DEVICE_MEMORY && block->context != context)
        problem = "belongs to another device";
    if (!problem)
        return CUDA_SUCCESS;
    return standin_violation(CUDA_ERROR_INVALID_VALUE, "%s on device %d: %#llx (%zu bytes) %s",
                             what, context->ordinal, address, bytes, problem);
}

bool standin_check_range(int device, const void *address, size_t bytes, const char *what)
{
    LOCK_DRIVER();
    return !check_range(&machine.devices[device], (uintptr_t)address, bytes, what);
}

bool standin_open_view(struct view *view, int device, const void *address, size_t bytes,
                       const char *what)
{
    LOCK_DRIVER();
    *view = (struct view){0};
    if (check_range(&machine.devices[device], (uintptr_t)address, bytes, what)) {
        machine.devices[device].sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
        return false;
    }
    view->block = block_at((uintptr_t)address);
    view->block->views++;
    view->host = view->block->host + ((uintptr_t)address - view->block->address);
    return true;
}

void standin_close_view(struct view *view)
{
    if (!view->block)
        return;
    LOCK_DRIVER();
    if (--view->block->views == 0)
        pthread_cond_broadcast(&view_closed);
}

/* Leaves a gap after each block, so that running off its end never lands in the next. */
static CUdeviceptr reserve_addresses(size_t bytes, size_t alignment)
{
    if (!arena) {
        void *range = mmap(NULL, ARENA_BYTES, PROT_NONE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (range == MAP_FAILED)
            return 0;
        arena = cursor = (uintptr_t)range;
    }
    for (int laps = 0; laps < 2;) {
        CUdeviceptr address = (cursor + ALIGNMENT + alignment - 1) / alignment * alignment;
        struct block *taken = block_overlapping(address, bytes + ALIGNMENT);
        if (address + bytes + ALIGNMENT > arena + ARENA_BYTES) {
            cursor = arena;
            laps++;
        } else if (taken) {
            cursor = taken->address + taken->bytes;
        } else {
            cursor = address + bytes;
            return address;
        }
    }
    return 0;
}

static void account(const struct block *block, long long sign)
{
    if (block->uncounted)
        return;
    bool pinned = block->kind == PINNED;
    standin_gauge_add(pinned ? PINNED_BYTES : DEVICE_BYTES, sign * (long long)block->bytes);
    standin_gauge_add(pinned ? PINNED_ALLOCATIONS : DEVICE_ALLOCATIONS, sign);
    if (!pinned)
        block->context->used_bytes += (size_t)sign * block->bytes;
}

static void add_block(struct block description)
{
    static unsigned long long ids;
    struct block *block = standin_calloc(1, sizeof *block);
    *block = description;
    block->id = ++ids;
    size_t index = blocks_up_to(block->address);
    blocks = standin_resize(blocks, block_count + 1, sizeof *blocks);
    memmove(blocks + index + 1, blocks + index, (block_count++ - index) * sizeof *blocks);
    blocks[index] = block;
    account(block, +1);
}

static void remove_block(struct block *block)
{
    size_t index = blocks_up_to(block->address) - 1;
    memmove(blocks + index, blocks + index + 1, (--block_count - index) * sizeof *blocks);
    account(block, -1);
    while (block->views)
        pthread_cond_wait(&view_closed, &driver_lock);
    if (block->kind == DEVICE_MEMORY && !block->borrowed) {
        standin_scribble(block->host, block->bytes);
        free(block->host);
    } else if (!block->borrowed) {
        munmap(block->host, block->bytes); /* so that the host faults on it from now on */
    }
    free(block);
}

void free_all_memory(CUcontext context)
{
    for (size_t index = block_count; index-- > 0;)
        if (index < block_count && blocks[index]->context == context)
            remove_block(blocks[index]);
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, enum memory_kind kind, bool from_nccl)
{
    struct block block = {.bytes = bytes, .kind = kind, .from_nccl = from_nccl};
    TRY(current_context(&block.context));
    TRY(forbid_unsafe_call());
    REQUIRE(address && bytes > 0);
    if (bytes > (kind == PINNED ? ARENA_BYTES : machine.memory_bytes - block.context->used_bytes))
        return CUDA_ERROR_OUT_OF_MEMORY;

    void *host = NULL;
    if (kind == DEVICE_MEMORY) {
        block.address = reserve_addresses(bytes, from_nccl ? WINDOW_ALIGNMENT : ALIGNMENT);
        if (!block.address || posix_memalign(&host, ALIGNMENT, bytes))
            return CUDA_ERROR_OUT_OF_MEMORY;
    } else {
        host = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (host == MAP_FAILED)
            return CUDA_ERROR_OUT_OF_MEMORY;
        block.address = (uintptr_t)host;
    }
    block.host = host;
    standin_scribble(host, bytes);
    add_block(block);
    *address = block.address;
    return CUDA_SUCCESS;
}

/* Frees the block if it was made the way `expected` says. It waits for every device of this
 * process, as it does on hardware for those with peer access, which NCCL enables. */
static CUresult release(CUdeviceptr address, struct block expected)
{
    CUcontext context;
    TRY(current_context(&context));
    TRY(forbid_unsafe_call());
    if (!address)
        return CUDA_SUCCESS;
    for (int device = 0; device < machine.device_count; device++)
        await_context(&machine.devices[device]);

    struct block *block = block_at(address);
    if (!block || block->address != address || block->from_nccl != expected.from_nccl ||
        block->borrowed != expected.borrowed ||
        (block->kind == PINNED) != (expected.kind == PINNED))
        return standin_violation(CUDA_ERROR_INVALID_VALUE,
                                 "%s: %#llx is not a live allocation of the matching allocator",
                                 current_call, address);
    if (block->kind == DEVICE_MEMORY)
        TRY(require_current(block->context));
    if (block->registrations)
        standin_violation(0, "%s: %#llx is still registered with NCCL", current_call, address);
    remove_block(block);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes)
{
    DRIVER_CALL();
    return allocate(address, bytes, DEVICE_MEMORY, false);
}

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags)
{
    DRIVER_CALL();
    REQUIRE(flags == CU_MEM_ATTACH_GLOBAL || flags == CU_MEM_ATTACH_HOST);
    return allocate(address, bytes, MANAGED, false);
}

CUresult cuMemFree(CUdeviceptr address)
{
    DRIVER_CALL();
    return release(address, (struct block){.kind = DEVICE_MEMORY});
}

static CUresult allocate_pointer(void **pointer, size_t bytes, enum memory_kind kind,
                                 bool from_nccl)
{
    CUdeviceptr address;
    REQUIRE(pointer);
    TRY(allocate(&address, bytes, kind, from_nccl));
    *pointer = (void *)(uintptr_t)address;
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags)
{
    DRIVER_CALL();
    REQUIRE(flags < 2 * CU_MEMHOSTALLOC_WRITECOMBINED);
    return allocate_pointer(pointer, bytes, PINNED, false);
}

CUresult cuMemAllocHost(void **pointer, size_t bytes)
{
    DRIVER_CALL();
    return allocate_pointer(pointer, bytes, PINNED, false);
}

CUresult cuMemFreeHost(void *pointer)
{
    DRIVER_CALL();
    return release((uintptr_t)pointer, (struct block){.kind = PINNED});
}

CUresult cuMemHostRegister(void *pointer, size_t bytes, unsigned flags)
{
    DRIVER_CALL();
    struct block block = {(uintptr_t)pointer, bytes, pointer, PINNED, .borrowed = true};
    TRY(current_context(&block.context));
    TRY(forbid_unsafe_call());
    REQUIRE(pointer && bytes > 0 && flags < 2 * CU_MEMHOSTREGISTER_READ_ONLY);
    REQUIRE(memory_kind_of(block.address) != DEVICE_MEMORY);
    if (block_overlapping(block.address, bytes))
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    add_block(block);
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *pointer)
{
    DRIVER_CALL();
    return release((uintptr_t)pointer, (struct block){.kind = PINNED, .borrowed = true});
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *pointer, unsigned flags)
{
    DRIVER_CALL();
    REQUIRE(flags == 0 && memory_kind_of((uintptr_t)pointer) == PINNED);
    *address = (uintptr_t)pointer;
    return CUDA_SUCCESS;
}

CUresult standin_allocate_for_nccl(void **address, size_t bytes)
{
    TRY(driver_admit("ncclMemAlloc"));
    LOCK_DRIVER();
    return allocate_pointer(address, bytes, DEVICE_MEMORY, true);
}

CUresult standin_free_for_nccl(void *address)
{
    TRY(driver_admit("ncclMemFree"));
    LOCK_DRIVER();
    return release((uintptr_t)address, (struct block){.kind = DEVICE_MEMORY, .from_nccl = true});
}

bool standin_allocated_for_nccl(const void *address)
{
    LOCK_DRIVER();
    struct block *block = block_at((uintptr_t)address);
    return block && block->from_nccl;
}

void standin_count_registration(const void *address, int change)
{
    LOCK_DRIVER();
    struct block *block = block_at((uintptr_t)address);
    if (block)
        block->registrations += change;
    standin_gauge_add(REGISTRATIONS, change);
}

CUresult standin_add_mapping(void *pointer, size_t bytes, int device, bool pinned, bool counted)
{
    LOCK_DRIVER();
    REQUIRE(!block_overlapping((uintptr_t)pointer, bytes));
    add_block((struct block){(uintptr_t)pointer, bytes, pointer, pinned ? PINNED : DEVICE_MEMORY,
                             &machine.devices[device], .borrowed = true, .uncounted = !counted});
    return CUDA_SUCCESS;
}

size_t standin_remove_mapping(void *pointer)
{
    LOCK_DRIVER();
    struct block *block = block_at((uintptr_t)pointer);
    if (!block || !block->borrowed || block->host != pointer)
        return 0;
    size_t bytes = block->bytes;
    remove_block(block);
    return bytes;
}

bool standin_is_mapped(const void *pointer, size_t bytes, const char *what)
{
    LOCK_DRIVER();
    struct block *block = block_at((uintptr_t)pointer);
    if (block && block->borrowed && bytes <= block->address + block->bytes - (uintptr_t)pointer)
        return true;
    return standin_violation(false, "%s: %p (%zu bytes) is not mapped", what, pointer, bytes);
}

CUresult cuMemGetInfo(size_t *available, size_t *total)
{
    DRIVER_CALL();
    CUcontext context;
    TRY(current_context(&context));
    *available = machine.memory_bytes - context->used_bytes;
    *total = machine.memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr *base, size_t *bytes, CUdeviceptr address)
{
    DRIVER_CALL();
    struct block *block = block_at(address);
    if (!block)
        return CUDA_ERROR_NOT_FOUND;
    if (base)
        *base = block->address;
    if (bytes)
        *bytes = block->bytes;
    return CUDA_SUCCESS;
}

#define ANSWER(TYPE, value) (memcpy(data, &(TYPE){value}, sizeof(TYPE)), CUDA_SUCCESS)

static CUresult describe(void *data, CUpointer_attribute attribute, CUdeviceptr address)
{
    static const struct block unknown = {.kind = PAGEABLE};
    const struct block *block = block_at(address) ? block_at(address) : &unknown;
    bool known = block != &unknown;
    unsigned type = block->kind == PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return ANSWER(CUcontext, block->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: return ANSWER(unsigned, known ? type : 0);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return ANSWER(CUdeviceptr, known ? address : 0);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
        return ANSWER(uintptr_t, block->kind == DEVICE_MEMORY ? 0 : address);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID: return ANSWER(unsigned long long, block->id);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return ANSWER(bool, block->kind == MANAGED);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
        return ANSWER(int, known ? block->context->ordinal : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return ANSWER(CUdeviceptr, block->address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return ANSWER(size_t, block->bytes);
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: return ANSWER(void *, NULL);
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr address)
{
    DRIVER_CALL();
    REQUIRE(data && block_at(address));
    return describe(data, attribute, address);
}

/* Unlike its sibling, this succeeds for memory that CUDA does not know. */
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **data,
                                CUdeviceptr address)
{
    DRIVER_CALL();
    for (unsigned i = 0; i < count; i++)
        TRY(describe(data[i], attributes[i], address));
    return CUDA_SUCCESS;
}
