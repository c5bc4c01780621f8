/* Reading straight from another rank's buffer, with process_vm_readv: one copy in place of two.
 *
 * It is not always faster. The kernel has to pin every page, and slots let sender and receiver work
 * at once. It tends to win when every rank both sends and receives, and their processors share no
 * cache. So the calls are timed, and take the way that has lately been faster.
 *
 * The kernel allows it only to a process that could attach a debugger, which many systems forbid.
 * Nothing here asks for more rights: after the first refusal the ranks keep to the slots. No rank
 * ever writes to another's buffer. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "shared.h"

#define CALLS_PER_TRIAL 128
#define TRIAL_CALLS 2 /* the first after a change finds the caches cold */

/* A pid names the same process to two ranks only if they are in the same pid namespace. */
void publish_pid_namespace(struct comm *comm)
{
    const char *setting = getenv("PYNCCL_SINGLE_COPY");
    struct stat file;
    if (!(setting && !strcmp(setting, "0")) && !stat("/proc/self/ns/pid", &file))
        comm->members[comm->rank].pid_namespace = file.st_ino;
}

/* Every rank comes to the same answer. */
bool can_read_directly(const struct comm *comm)
{
    for (int rank = 1; rank < comm->size; rank++)
        if (comm->members[rank].pid_namespace != comm->members[0].pid_namespace)
            return false;
    return comm->members[0].pid_namespace && comm->size > 1 && !comm->crowded;
}

/* Returns false if the system refuses, or if the communicator has failed. */
bool read_directly(struct comm *comm, int rank, void *to, const char *from, size_t bytes)
{
    struct iovec here = {to, bytes}, there = {(void *)from, bytes};
    ssize_t got = process_vm_readv(LOAD(comm->members[rank].pid), &here, 1, &there, 1, 0);
    /* A rank that gives up says so before it returns to its caller, who may then change the buffer.
     * So if it is still present now, the bytes were good. */
    fence();
    if (presence_of(comm, rank) != PRESENT) {
        fail_for_want_of(comm, rank);
        return false;
    }
    return got == (ssize_t)bytes;
}

/* ---- Choosing ---- */

size_t size_class(size_t bytes)
{
    return smaller((size_t)(63 - __builtin_clzll(bytes / DIRECT_FROM_BYTES)), DIRECT_SIZES - 1);
}

struct costs *costs_of_reading(struct comm *comm, enum kind kind, size_t bytes)
{
    if (bytes < DIRECT_FROM_BYTES || bytes >= DIRECT_FROM_BYTES << DIRECT_SIZES)
        return NULL;
    return &comm->direct_costs[kind][size_class(bytes)];
}

/* The first few calls try both ways, and after that the slower one gets a trial now and then. */
bool prefers_other(struct costs *costs)
{
    unsigned call = costs->uses++;
    if (call < 2 * TRIAL_CALLS)
        return call >= TRIAL_CALLS;
    return (costs->other < costs->usual) != is_trial(call / TRIAL_CALLS, CALLS_PER_TRIAL / TRIAL_CALLS);
}
