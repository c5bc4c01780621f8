/* A handle is a slot of one table, with a serial number in its upper half. */
#include "driver.h"

struct slot {
    uintptr_t handle; /* 0: free */
    enum handle_kind kind;
    void *object;
    size_t next_free;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct slot *slots;
static size_t slot_count, first_free = SIZE_MAX;
static uintptr_t serial;

static size_t index_of(const void *handle) { return (uint32_t)(uintptr_t)handle >> 4; }

void *standin_handle_new(enum handle_kind kind, void *object)
{
    pthread_mutex_lock(&lock);
    size_t index = first_free;
    if (index == SIZE_MAX) {
        index = slot_count++;
        slots = standin_resize(slots, slot_count, sizeof *slots);
    } else {
        first_free = slots[index].next_free;
    }
    uintptr_t handle = ++serial << 32 | index << 4;
    slots[index] = (struct slot){.handle = handle, .kind = kind, .object = object};
    pthread_mutex_unlock(&lock);
    return (void *)handle;
}

void *standin_handle_object(enum handle_kind kind, const void *handle)
{
    size_t index = index_of(handle);
    void *object = NULL;
    pthread_mutex_lock(&lock);
    if (index < slot_count && slots[index].handle == (uintptr_t)handle && slots[index].kind == kind)
        object = slots[index].object;
    pthread_mutex_unlock(&lock);
    return object;
}

void standin_handle_drop(const void *handle)
{
    size_t index = index_of(handle);
    pthread_mutex_lock(&lock);
    slots[index] = (struct slot){.next_free = first_free};
    first_free = index;
    pthread_mutex_unlock(&lock);
}
