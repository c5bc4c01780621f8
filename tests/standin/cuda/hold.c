/* Lets a test keep a stream busy, like a long kernel. Called from controls.py. */
#include "driver.h"

struct hold {
    struct work work;
    int milliseconds; /* negative: until released */
    long long number;
    atomic_bool released;
    struct hold *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct hold *holds;

static void run_hold(struct work *work)
{
    struct hold *hold = (struct hold *)work;
    for (long waited = 0; hold->milliseconds < 0 || waited < hold->milliseconds; waited++) {
        if (hold->released)
            break;
        standin_sleep(1e-3);
    }
}

static void forget_hold(struct work *work)
{
    pthread_mutex_lock(&lock);
    struct hold **link = &holds;
    while (&(*link)->work != work)
        link = &(*link)->next;
    *link = (*link)->next;
    pthread_mutex_unlock(&lock);
}

/* What tests/harness/hold.ptx does on a GPU. */
struct spin {
    struct work work;
    struct slot { uint64_t nanoseconds; _Atomic uint64_t state; } *slot;
};

static void run_spin(struct work *work)
{
    struct slot *slot = ((struct spin *)work)->slot;
    for (uint64_t waited = 0; !slot->state; waited += 1000000)
        if (waited >= slot->nanoseconds)
            slot->state = 2;
        else
            standin_sleep(1e-3);
}

CUresult launch_spin(struct stream *stream, void *slot)
{
    REQUIRE(memory_kind_of((uintptr_t)slot) == PINNED);
    struct spin *spin = standin_work_new(sizeof *spin, run_spin);
    spin->slot = slot;
    return submit_and_release(stream, &spin->work);
}

#pragma GCC visibility push(default)

CUresult standin_hold(CUstream handle, int milliseconds, long long *number)
{
    static long long numbers;
    TRY(driver_admit("hold"));
    LOCK_DRIVER();
    struct stream *stream;
    TRY(find_stream(handle, &stream));
    struct hold *hold = standin_work_new(sizeof *hold, run_hold);
    hold->work.destroy = forget_hold;
    hold->milliseconds = milliseconds;
    *number = hold->number = ++numbers;
    pthread_mutex_lock(&lock);
    hold->next = holds;
    holds = hold;
    pthread_mutex_unlock(&lock);
    return submit_and_release(stream, &hold->work);
}

/* Number 0 releases every hold. */
void standin_release(long long number)
{
    pthread_mutex_lock(&lock);
    for (struct hold *hold = holds; hold; hold = hold->next)
        if (number == 0 || hold->number == number)
            hold->released = true;
    pthread_mutex_unlock(&lock);
}

#pragma GCC visibility pop
