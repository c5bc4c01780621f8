/* What a rank tells the others of its machine about each call, through memory that they share.
 * _watch/comm_log.py lays that memory out and reads it.
 *
 * Calls go in lanes: one for the collectives, and one for each peer and direction. The n-th call in
 * a lane belongs with the n-th at the lane's other ends, so all must have the same digest of their
 * first n calls. The first rank to get there leaves its digest in a slot, and the others compare
 * theirs with it before they send anything. So calls that differ never meet. */
#include "core.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PUBLISH(word, value) atomic_store_explicit((_Atomic uint64_t *)&(word), value, memory_order_release)

enum { COLLECTIVES };
static size_t lane_of(int64_t kind, int64_t peer) { return (size_t)(2 * peer + (kind == SEND ? 1 : 2)); }

/* A slot holds 48 bits of a digest, under the number of the lap round the ring. A rank that the
 * others have lapped compares nothing, but its later digests still cover this call. */
static bool agrees(_Atomic uint64_t *ring, size_t length, const struct lane *lane)
{
    _Atomic uint64_t *slot = &ring[lane->count & (length - 1)];
    uint16_t lap = (uint16_t)((lane->count >> __builtin_ctzl(length)) + 1);
    uint64_t mine = (uint64_t)lap << 48 | lane->digest >> 16, seen = atomic_load(slot);
    while ((int16_t)(lap - (seen >> 48)) > 0)
        if (atomic_compare_exchange_weak(slot, &seen, mine))
            return true;
    return seen >> 48 != lap || seen == mine;
}

static void compare(RankLog *rank_log, size_t index)
{
    _Atomic uint64_t *ring = (_Atomic uint64_t *)rank_log->slots;
    size_t length = ENTRIES;
    if (!rank_log->compares || rank_log->disputed_number)
        return;
    if (index != COLLECTIVES) {
        int64_t me = rank_log->local_rank, other = rank_log->local_ranks[(index - 1) / 2];
        if (other < 0 || other == me) /* on another machine, or checked already */
            return;
        length = (size_t)rank_log->pair_length;
        ring += ENTRIES + (size_t)(index % 2 ? me * rank_log->local_size + other : other * rank_log->local_size + me) * length;
    }
    if (!agrees(ring, length, &rank_log->lanes[index])) {
        rank_log->disputed_lane = (Py_ssize_t)index;
        rank_log->disputed_number = (Py_ssize_t)rank_log->lanes[index].count;
    }
}

static struct lane *advance(RankLog *rank_log, size_t index, uint64_t hash)
{
    struct lane *lane = &rank_log->lanes[index];
    /* A reader takes the pair as whole only if it sees the same count before and after. */
    uint64_t count = lane->count + 1;
    PUBLISH(lane->count, CHANGING);
    PUBLISH(lane->digest, mix(lane->digest + 1, hash));
    PUBLISH(lane->count, count);
    return lane;
}

/* Texts are copied only when they are new here. `text` has the layout of a plan's label. */
static uint64_t show(RankLog *rank_log, uint64_t name, PyObject *text)
{
    struct text *place = &rank_log->texts[name % TEXTS];
    if (place->name != name) {
        PUBLISH(place->name, 0);
        memcpy(place->words, bytes_of(text) + sizeof name, sizeof place->words);
        PUBLISH(place->name, name);
    }
    return name;
}

static uint64_t first_word(PyObject *bytes)
{
    uint64_t word;
    memcpy(&word, bytes_of(bytes), sizeof word);
    return word;
}

/* `fused` says whether the call shares an NCCL group with the one before it, and the one after. */
void publish_call(const CommState *comm, const Call *call, int fused)
{
    RankLog *rank_log = comm->rank_log;
    Py_ssize_t sequence = call->sequence;
    const Plan *plan = call->plan;
    const struct step *step = (void *)bytes_of(plan->steps->packed);
    const struct step *end = step + LENGTH(plan->steps->flat);
    while (plan->transfer && step->kind != SEND && step->kind != RECV)
        step++;
    size_t index = plan->transfer ? lane_of(step->kind, step->peer) : COLLECTIVES;
    /* NCCL sorts the collectives of a group, so there the ranks must also group alike. */
    struct lane *lane = advance(rank_log, index, first_word(plan->label) + (uint64_t)(rank_log->like_nccl ? fused : 0));
    if (fused)
        rank_log->progress->grouping = mix(rank_log->progress->grouping + lane->count, (uint64_t)fused);

    struct entry *entry = &rank_log->entries[sequence % ENTRIES];
    PUBLISH(entry->sequence, 0);
    *entry = (struct entry){0, index, lane->count, lane->digest, (uint64_t)fused,
                            show(rank_log, (uint64_t)plan->serial, plan->label),
                            is_set(call->site) ? show(rank_log, first_word(call->site), call->site) : 0};
    PUBLISH(entry->sequence, (uint64_t)sequence);
    PUBLISH(rank_log->progress->issued, (uint64_t)sequence);
    if (!comm->exchanges_checks) /* that exchange waits for all ranks, and so can show all their calls */
        compare(rank_log, index);

    /* NCCL has no tags, so a plan's own sends and recvs are in the same lanes as the user's. */
    for (; rank_log->like_nccl && !plan->transfer && step < end; step++)
        if (step->kind == SEND || step->kind == RECV) {
            index = lane_of(step->kind, step->peer);
            advance(rank_log, index, mix((uint64_t)(step->count * plan->repeats), (uint64_t)step->type));
            compare(rank_log, index);
        }
}

/* ---- What Python cannot do with a word of shared memory ---- */

/* count_up(address): adds one to the word, and returns the sum. */
static PyObject *count_up(PyObject *module, PyObject *address)
{
    (void)module;
    _Atomic int64_t *word = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : PyLong_FromLongLong(atomic_fetch_add(word, 1) + 1);
}

/* wake_all(address): the same, and it wakes the threads of any process that sleep on the word. */
static PyObject *wake_all(PyObject *module, PyObject *address)
{
    PyObject *sum = count_up(module, address);
    if (sum)
        syscall(SYS_futex, PyLong_AsVoidPtr(address), FUTEX_WAKE, INT_MAX);
    return sum;
}

/* sleep_on(address, value): blocks while the word has that value, or until a signal comes. */
static PyObject *sleep_on(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long address;
    unsigned value; /* a futex is the word's lower half */
    if (!PyArg_ParseTuple(args, "KI", &address, &value))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    syscall(SYS_futex, (uintptr_t)address, FUTEX_WAIT, value, NULL);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

PyMethodDef watch_functions[] = {
    {"count_up", count_up, METH_O, NULL},
    {"wake_all", wake_all, METH_O, NULL},
    {"sleep_on", sleep_on, METH_VARARGS, NULL},
    {0},
};
