/* A communicator's life: make, join, run, leave. */
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "shared.h"

/* Slots are small enough to stay in the L2 cache, and shrink as ranks are added, so that the
 * data slots of all ranks together take no more than the budget. */
#define LARGEST_SLOT ((size_t)256 << 10)
#define SLOT_BUDGET ((size_t)48 << 20)
#define LARGEST_ELEMENT 16

static size_t round_up(size_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }

ncclResult_t engine_unique_id(ncclUniqueId *id)
{
    static const char magic[] = "pynccl-host"; /* tells these ids from NCCL's */
    if (getrandom(id->internal, sizeof id->internal, 0) != sizeof id->internal)
        return ncclSystemError;
    memcpy(id->internal, magic, sizeof magic);
    return ncclSuccess;
}

struct comm *engine_create(const ncclUniqueId *id, int size, int rank)
{
    struct comm *comm = calloc(1, sizeof *comm);
    if (!comm)
        return NULL;
    comm->id = *id;
    comm->size = size;
    comm->rank = rank;
    size_t share = SLOT_BUDGET / (size_t)size / (STEP_SLOTS + SEND_SLOTS);
    size_t least = (size_t)size * LARGEST_ELEMENT; /* a slot holds a piece for every rank */
    comm->slot_bytes = round_up(share < least ? least : smaller(share, LARGEST_SLOT));
    comm->peers = calloc((size_t)size, sizeof *comm->peers);
    comm->rows = calloc((size_t)size, sizeof *comm->rows);
    if (comm->peers && comm->rows)
        return comm;
    engine_destroy(comm);
    return NULL;
}

/* Ends the join for this rank and for those that are waiting in it. */
enum failure refuse_join(struct comm *comm, const char *format, ...)
{
    struct header *header = comm->segment->header;
    char text[sizeof header->refusal];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    if (atomic_compare_exchange_strong(&header->refused, &(int){0}, 1)) {
        strcpy(header->refusal, text);
        STORE(header->refused, 2);
    }
    return fail(comm, FAILURE_REFUSED, "%s", text);
}

static enum failure attach(struct comm *comm)
{
    size_t n = (size_t)comm->size;
    size_t sleeps_on = sizeof(struct header);
    size_t members = sleeps_on + round_up(n * sizeof(int));
    size_t requests = members + n * sizeof(struct member);
    size_t slots = requests + round_up(n * n * sizeof(struct request));
    if (segment_attach(comm, slots + n * (STEP_SLOTS + SEND_SLOTS) * slot_stride(comm)))
        return engine_failure(comm);

    struct header *header = comm->segment->header;
    if (header->layout != LAYOUT || memcmp(&header->id, &comm->id, sizeof comm->id))
        return fail(comm, FAILURE_REFUSED, "the ranks run different versions of pynccl");
    if (header->size != comm->size)
        return refuse_join(comm, "rank %d was given size %d, and another rank size %d", comm->rank,
                           comm->size, header->size);
    comm->header = header;
    comm->sleeps_on = (void *)((char *)header + sleeps_on);
    comm->members = (void *)((char *)header + members);
    comm->requests = (void *)((char *)header + requests);
    comm->slots = (char *)header + slots;

    struct member *me = &comm->members[comm->rank];
    if (!segment_claim(comm->segment, comm->rank) ||
        !atomic_compare_exchange_strong(&me->presence, &(int){ABSENT}, PRESENT))
        return refuse_join(comm, "rank %d came twice: give each rank its own number, and each "
                                 "communicator a new unique id", comm->rank);
    STORE(me->pid, getpid());
    STORE(comm->attached, true);
    return FAILURE_NONE;
}

/* A launcher may bind each rank to one core, so it is the union over the ranks that counts. */
static void add_my_cpus(struct header *header)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        memset(&allowed, 0xff, sizeof allowed); /* more processors than the set can hold */
    for (int cpu = 0; cpu < CPU_WORDS * 64; cpu++)
        if (CPU_ISSET(cpu, &allowed))
            atomic_fetch_or(&header->cpus[cpu / 64], (uint64_t)1 << cpu % 64);
}

enum failure engine_join(struct comm *comm, const struct patience *patience)
{
    comm->patience = patience;
    comm->crowded = true;
    if (attach(comm))
        return engine_failure(comm);
    add_my_cpus(comm->header);
    publish_pid_namespace(comm);
    publish_call(comm, &(struct op){.label.text = "init"});
    meet(comm, 0);
    segment_stop_server(comm->segment);
    int cpus = 0;
    for (int word = 0; word < CPU_WORDS; word++)
        cpus += __builtin_popcountll(LOAD(comm->header->cpus[word]));
    comm->crowded = comm->size > cpus;
    comm->direct_moves = comm->direct_transfers = !engine_failure(comm) && can_read_directly(comm);
    comm->joined = true;
    return engine_failure(comm);
}

enum failure engine_run(struct comm *comm, const struct op *ops, size_t count,
                        const struct patience *patience)
{
    if (engine_failure(comm) || !count)
        return engine_failure(comm);
    comm->patience = patience;
    comm->sequence = ops[0].sequence; /* a group stands or falls as a whole */
    for (size_t i = 1; i < count; i++)
        comm->sequence = smaller(comm->sequence, ops[i].sequence);
    if (LOAD(comm->abort))
        return fail(comm, FAILURE_ABORTED, "it was aborted");

    bool transfers = false;
    for (size_t i = 0; i < count; i++) {
        if (ops[i].kind == SEND || ops[i].kind == RECV)
            transfers = true;
        else if (run_collective(comm, &ops[i]))
            return engine_failure(comm);
    }
    return transfers ? run_transfers(comm, ops, count) : FAILURE_NONE;
}

void engine_abort(struct comm *comm)
{
    atomic_store(&comm->abort, true);
    if (LOAD(comm->attached)) {
        depart(comm, ABORTED);
        ring(comm, comm->rank);
    }
}

void engine_destroy(struct comm *comm)
{
    if (LOAD(comm->attached)) {
        depart(comm, CLOSED);
        segment_release(comm->segment, comm->rank);
    }
    if (comm->segment)
        segment_detach(comm->segment);
    end_windows(comm);
    free(comm->peers);
    free(comm->rows);
    free(comm);
}
