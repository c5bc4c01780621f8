/* Signatures on NCCL, for ranks that share no memory in which to compare their calls (watch.c).
 *
 * Before its collectives each rank adds a digest of them to a sum of one uint64, and every send is
 * preceded by a word with its digest. Those operations are the same whatever the calls are, so they
 * end even if the calls themselves never will. The words arrive in pinned memory, where the CPU
 * reads them, and no result is handed over before they have passed. */
#include "core.h"

#include <time.h>

Py_ssize_t signed_tasks;

static struct signature *signatures_of(const Task *task)
{
    return (struct signature *)task->signatures->address + task->first_signature;
}

/* ---- Before the launch ---- */

/* A communicator hands out the places in its pinned buffer one after another. When that is used up,
 * Python gives it a new one, and the old one lives as long as its tasks. */
bool take_signatures(Task *task)
{
    CommState *comm = task->comm;
    Py_ssize_t end = comm->signatures_used + task->signature_room;
    if (task->signatures || !task->signature_room)
        return true;
    if (!is_set(comm->signatures) || end * (Py_ssize_t)sizeof(struct signature) > comm->signatures->nbytes)
        return false;
    assign(&task->signatures, comm->signatures);
    task->first_signature = comm->signatures_used;
    comm->signatures_used = end;
    signed_tasks++;
    return true;
}

void drop_signatures(Task *task)
{
    signed_tasks -= task->signatures != NULL;
    Py_CLEAR(task->signatures);
}

/* ---- In the runner ---- */

static uint64_t digest_of(const struct item *item)
{
    uint64_t digest;
    memcpy(&digest, item->label, sizeof digest);
    return digest;
}

/* Makes `item` the operation that carries a new signature. */
static struct signature *add_signature(struct item *item, int kind)
{
    static const struct step STEPS[] = {
        [ALL_REDUCE] = {.kind = ALL_REDUCE, .stage = BEFORE, .type = FOLD_U64},
        [SEND] = {.kind = SEND, .stage = TOGETHER, .type = FOLD_U64},
        [RECV] = {.kind = RECV, .stage = TOGETHER, .type = FOLD_U64},
    };
    struct signature *signature = signatures_of(item->task) + item->task->signature_count++;
    *signature = (struct signature){.first = item->sequence, .last = item->sequence};
    item->step = &STEPS[kind], item->index = -1, item->count = 1, item->op = FOLD_SUM;
    item->source = (char *)&signature->sent, item->target = (char *)&signature->received;
    return signature;
}

/* Every digest is odd, so no sum of equal ones is 0, which stands for "not here yet". */
static void add_to_sum(struct signature *signature, const struct item *item, uint64_t salt)
{
    CommState *comm = item->task->comm;
    comm->digest = mix(comm->digest + salt, digest_of(item)); /* of all calls so far: no stale sum will do */
    signature->sent = comm->digest | 1;
    signature->expected = signature->sent * (uint64_t)comm->signers;
    signature->last = comm->last_summed = item->sequence;
}

/* `item` begins as what the call's items share. The sum goes before them, in an NCCL group of its own:
 * NCCL would put it last in theirs, behind the calls that may hang. */
struct signature *sign_collective(struct item *item)
{
    struct signature *signature = add_signature(item, ALL_REDUCE);
    item->steps = item->call->plan->steps, item->engine = item->task->comm->engine;
    add_to_sum(signature, item, 1);
    return signature;
}

/* Collectives that share an NCCL group share a sum, since ranks must also group alike. */
void sign_fused(struct signature *signature, const struct item *item) { add_to_sum(signature, item, 2); }

/* `item` begins as a copy of the send or recv that is to follow it. */
void sign_transfer(struct item *item)
{
    int kind = (int)item->step->kind;
    uint64_t digest = mix(digest_of(item) + 1, item->count) | 1;
    struct signature *signature = add_signature(item, kind);
    *(kind == SEND ? &signature->sent : &signature->expected) = digest;
    signature->sender = kind == RECV ? item->peer + 1 : 0;
    Task *task = item->task;
    task->receives_signatures |= kind == RECV;
    /* A peer sends on a collective's result at once, and leaves it to this rank to look at that sum. */
    if (kind == RECV && task->comm->last_summed < signatures_of(task)->first)
        task->summed_before = task->comm->last_summed;
}

/* ---- Reading them ---- */

static uint64_t received(const struct signature *signature)
{
    return *(const volatile uint64_t *)&signature->received; /* a GPU writes it */
}

/* Ranks that connect for different calls would be stuck inside NCCL for good, where nothing can abort
 * them. This runs on a worker, while the caller keeps the deadline and looks for a wrong sum. */
bool await_sum(const struct item *item)
{
    const struct signature *signature = (const void *)item->source;
    for (long pause = 10000; received(signature) != signature->expected; pause += pause < 1000000 ? pause / 4 : 0) {
        if (!item->task->comm->open && !succeeded(HOOK(verify, item->task)))
            return false;
        Py_BEGIN_ALLOW_THREADS
        nanosleep(&(struct timespec){.tv_nsec = pause}, NULL);
        Py_END_ALLOW_THREADS
    }
    return true;
}

/* The first that has arrived and is wrong, or else the first that is not there yet, or NULL. */
const struct signature *unverified_signature(const Task *task)
{
    const struct signature *missing = NULL;
    for (Py_ssize_t i = 0; task->signatures && i < task->signature_count; i++) {
        const struct signature *each = signatures_of(task) + i;
        uint64_t word = received(each);
        if (word != each->expected && word)
            return each;
        missing = missing || word == each->expected ? missing : each;
    }
    return missing;
}

static bool is_verified(const Task *task)
{
    if (!task->signature_room)
        return true;
    bool is_next = task->state == DONE || (task->state == QUEUED && task->comm->good >= task->summed_before);
    return is_next && !task->failure && !unverified_signature(task);
}

static Task *search_inputs(const Task *task, const CommState *comm, Py_ssize_t search)
{
    EACH(input, task->inputs) {
        if (input->named == search) /* many chains of copies may lead to one task */
            continue;
        input->named = search;
        /* All ranks see a wrong sum, and fail their later calls too. A wrong word only its receiver sees. */
        bool all_will_know = input->comm == comm && input->state == QUEUED && !input->receives_signatures;
        Task *found = all_will_know || is_verified(input) ? search_inputs(input, comm, search) : input;
        if (found)
            return found;
    }
    return NULL;
}

/* A task whose result this one would pass on, while that may still turn out to be wrong. */
Task *unverified_input(const Task *task)
{
    return signed_tasks ? search_inputs(task, task->comm, new_search()) : NULL;
}

/* ---- What Python sees ---- */

PyObject *get_unverified_signature(PyObject *self, void *unused)
{
    (void)unused;
    const struct signature *found = unverified_signature((Task *)self);
    if (!found)
        Py_RETURN_NONE;
    uint64_t word = received(found);
    return Py_BuildValue("nnnK", found->first, found->last, found->sender - 1,
                         (unsigned long long)(word == found->expected ? 0 : word));
}

PyObject *get_is_verified(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(is_verified((Task *)self));
}

PyObject *get_unverified_input(PyObject *self, void *unused)
{
    (void)unused;
    Task *found = unverified_input((Task *)self);
    return Py_NewRef(found ? (PyObject *)found : Py_None);
}
