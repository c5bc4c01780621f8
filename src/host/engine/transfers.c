/* Sends and recvs. All those of a group advance together.
 *
 * A sender has a few slots, shared by all its receivers. Data put there for a rank that is not
 * receiving yet could block the others, so a receiver asks first: it posts a request with a hash
 * of what it expects. From then on it stays in this loop and empties whatever is addressed to it.
 * Between two ranks, transfers match in the order of their calls.
 *
 * When ranks exchange long messages, a sender may instead lend its buffer, for the receiver to read
 * directly. Of two ranks, the lower one chooses for both directions. See direct.c.
 * A buffer in a window is always lent. See windows.c. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../fold/fold.h"
#include "shared.h"

enum stage { QUEUED, BEGUN, LENT, BORROWING, REFUSED, FINISHED };

struct transfer {
    const struct op *op;
    enum stage stage;
    size_t bytes, done;
    struct send_slot *loan;
};

struct batch {
    struct transfer *open;
    size_t count;
    enum liking liking; /* for direct reads */
    bool direct;        /* it has made one */
    bool windows;       /* it has read one, so its time says nothing of the other two ways */
    uintptr_t soon;     /* what a send will read next, or 0 */
};

static uint64_t hash_of(const struct op *op)
{
    return mix(mix(op->label.hash, op->count), (uint64_t)op->type) >> 2; /* to fit a request */
}

static struct request *request_of(const struct comm *comm, int receiver, int sender)
{
    return &comm->requests[(size_t)receiver * (size_t)comm->size + (size_t)sender];
}

static char *send_slot_data(const struct comm *comm, int sender, int index)
{
    return slot_of(comm, sender, STEP_SLOTS + (size_t)index)->data;
}

/* Small enough that the receiver can start soon, large enough to make the hand-over cheap. */
static size_t next_length(const struct comm *comm, const struct transfer *t)
{
    return smaller(t->bytes - t->done, smaller(comm->slot_bytes, 64 << 10));
}

#define DESCRIPTION_BYTES (LABEL_BYTES + 40)

static char *describe(char *text, const struct op *op)
{
    snprintf(text, DESCRIPTION_BYTES, "%s %s %zu bytes", op->label.text,
             op->kind == SEND ? "sends" : "expects", op->count * fold_type_size(op->type));
    return text;
}

static enum failure differ(struct comm *comm, int sender, const char *send, const struct op *recv)
{
    char text[DESCRIPTION_BYTES];
    return fail(comm, FAILURE_TRANSFER, "a send and its recv differ\n  rank %d: %s\n  rank %d: %s",
                sender, send, comm->rank, describe(text, recv));
}

/* Each function below does what it can at once, and says if that was anything. */

/* The slot of a loan is not free for another send before its lender has seen the answer. */
static bool end_loan(struct comm *comm, struct transfer *t)
{
    if (LOAD(t->loan->addressee))
        return false;
    t->stage = t->loan->declined ? BEGUN : FINISHED;
    comm->windows_refused |= t->loan->in_window && t->loan->declined;
    t->loan->loan = NULL;
    return true;
}

static bool advance_send(struct comm *comm, struct batch *batch, struct transfer *t)
{
    struct peer *peer = &comm->peers[t->op->peer];
    const struct request *request = request_of(comm, t->op->peer, comm->rank);
    bool refuse = false, lend = false, in_window = false;
    struct place place;
    if (t->stage == LENT)
        return end_loan(comm, t);
    if (t->stage == REFUSED)
        return false; /* the receiver will fail with both labels, and we with it */
    if (t->stage == QUEUED) {
        if (LOAD(request->number) != peer->sends + 1)
            return false;
        refuse = request->hash != hash_of(t->op);
        lend = !refuse && request->direct != CANNOT && batch->liking != CANNOT &&
               (comm->rank < t->op->peer ? batch->liking : request->direct) == PREFERS &&
               costs_of_reading(comm, SEND, t->bytes);
        in_window = !refuse && find_in_window(comm, t->op->in, t->bytes, &place);
        lend |= in_window;
    }
    for (int index = 0; index < SEND_SLOTS; index++) {
        struct send_slot *slot = &comm->members[comm->rank].send_slots[index];
        if (LOAD(slot->addressee) || slot->loan)
            continue;
        size_t length = lend ? 0 : next_length(comm, t);
        if (refuse)
            describe(send_slot_data(comm, comm->rank, index), t->op);
        else if (in_window)
            memcpy(send_slot_data(comm, comm->rank, index), &place, sizeof place);
        else if (length)
            copy_in(comm, t->op, send_slot_data(comm, comm->rank, index), t->op->in + t->done, length);
        slot->refusal = refuse;
        slot->loan = lend ? t->op->in : NULL;
        slot->in_window = in_window;
        slot->serial = peer->chunks_out++;
        STORE(slot->addressee, t->op->peer + 1);
        ring_if_asleep(comm, t->op->peer);
        peer->sends += t->stage == QUEUED;
        t->done += length;
        batch->soon = t->done < t->bytes && length ? (uintptr_t)t->op->in + t->done : 0;
        t->loan = slot;
        t->stage = refuse ? REFUSED : lend ? LENT : t->done == t->bytes ? FINISHED : BEGUN;
        return true;
    }
    return false;
}

static bool request(struct comm *comm, const struct batch *batch, struct transfer *t)
{
    struct request *request = request_of(comm, comm->rank, t->op->peer);
    request->hash = hash_of(t->op);
    request->direct = batch->liking;
    STORE(request->number, ++comm->peers[t->op->peer].recvs);
    ring_if_asleep(comm, t->op->peer);
    t->stage = BEGUN;
    return true;
}

/* Returns false if the system refuses, or if the communicator has failed. */
static bool read_window(struct comm *comm, const struct transfer *t, const struct place *place)
{
    const char *from = map_place(comm, t->op->peer, place);
    for (size_t done = 0; from && done < t->bytes; done += READ_BYTES) {
        copy_out(t->op->out + done, from + done, smaller(READ_BYTES, t->bytes - done), t->bytes, 0);
        if (confirm_read(comm, t->op->peer))
            return false;
    }
    return from;
}

static bool advance_recv(struct comm *comm, struct batch *batch, struct transfer *t)
{
    const int sender = t->op->peer;
    struct peer *peer = &comm->peers[sender];
    if (t->stage == QUEUED)
        return request(comm, batch, t);
    for (int index = 0; index < SEND_SLOTS; index++) {
        struct send_slot *slot = &comm->members[sender].send_slots[index];
        if (LOAD(slot->addressee) != comm->rank + 1 || slot->serial != peer->chunks_in)
            continue;
        size_t length = next_length(comm, t);
        if (slot->refusal) {
            differ(comm, sender, send_slot_data(comm, sender, index), t->op);
            return true;
        }
        if (slot->loan && t->stage != BORROWING) {
            t->stage = BORROWING; /* the read takes long, so this rank's sends get a turn first */
            return true;
        }
        if (slot->in_window) {
            slot->declined = !read_window(comm, t, (void *)send_slot_data(comm, sender, index));
            batch->windows = true;
            length = slot->declined ? 0 : t->bytes;
        } else if (slot->loan) {
            slot->declined = !read_directly(comm, sender, t->op->out, slot->loan, t->bytes);
            comm->direct_transfers &= !slot->declined;
            batch->direct = true;
            length = slot->declined ? 0 : t->bytes;
        } else if (length) {
            copy_out(t->op->out + t->done, send_slot_data(comm, sender, index), length, t->bytes,
                     batch->soon);
        }
        peer->chunks_in++;
        STORE(slot->addressee, 0);
        ring_if_asleep(comm, sender);
        t->done += length;
        t->stage = t->done == t->bytes ? FINISHED : BEGUN;
        return true;
    }
    return false;
}

/* Copies straight from the send's buffer to the recv's, a piece at a time like the others. */
static bool advance_self(struct comm *comm, struct batch *batch, struct transfer *t)
{
    struct transfer *other = t + 1, *end = batch->open + batch->count;
    while (other < end && (other->op->peer != comm->rank || other->op->kind == t->op->kind))
        other++;
    if (other == end) {
        fail(comm, FAILURE_TRANSFER, "a transfer to the same rank needs its other half in the "
                                     "same group\n  rank %d: %s", comm->rank, t->op->label.text);
        return true;
    }
    const struct op *send = t->op->kind == SEND ? t->op : other->op;
    const struct op *recv = t->op->kind == SEND ? other->op : t->op;
    if (hash_of(send) != hash_of(recv)) {
        differ(comm, comm->rank, describe((char[DESCRIPTION_BYTES]){0}, send), recv);
        return true;
    }
    size_t length = next_length(comm, t);
    if (length && recv->out != send->in)
        copy_out(recv->out + t->done, send->in + t->done, length, t->bytes, 0);
    t->done += length;
    if (t->done == t->bytes)
        t->stage = other->stage = FINISHED;
    return true;
}

/* Gives a turn to the oldest open transfer of each peer and direction. */
static bool advance_all(struct comm *comm, struct batch *batch)
{
    bool progress = false;
    size_t still_open = 0;
    comm->pass++;
    for (size_t i = 0; i < batch->count && !engine_failure(comm); i++) {
        struct transfer *t = &batch->open[i];
        struct peer *peer = &comm->peers[t->op->peer];
        bool self = t->op->peer == comm->rank;
        uint64_t *pass = self || t->op->kind == SEND ? &peer->send_pass : &peer->recv_pass;
        if (t->stage != FINISHED && *pass != comm->pass) {
            *pass = comm->pass;
            progress |= self                  ? advance_self(comm, batch, t)
                        : t->op->kind == SEND ? advance_send(comm, batch, t)
                                              : advance_recv(comm, batch, t);
        }
        if (t->stage != FINISHED)
            batch->open[still_open++] = *t;
    }
    batch->count = still_open;
    return progress;
}

/* Asks every sender at once, before anything that could keep this rank busy. */
static void request_first(struct comm *comm, struct batch *batch)
{
    comm->pass++;
    for (struct transfer *t = batch->open; t < batch->open + batch->count; t++) {
        struct peer *peer = &comm->peers[t->op->peer];
        if (t->op->kind == RECV && t->op->peer != comm->rank && peer->recv_pass != comm->pass) {
            peer->recv_pass = comm->pass;
            request(comm, batch, t);
        }
    }
}

static enum failure mark_partners(struct comm *comm, void *context)
{
    const struct batch *batch = context;
    bool awaited[comm->size], sending = false;
    memset(awaited, 0, sizeof awaited);
    for (size_t i = 0; i < batch->count; i++) {
        awaited[batch->open[i].op->peer] = true;
        sending |= batch->open[i].op->kind == SEND;
    }
    /* A sender also needs its earlier receivers to free its slots. */
    for (int index = 0; sending && index < SEND_SLOTS; index++) {
        int addressee = LOAD(comm->members[comm->rank].send_slots[index].addressee);
        if (addressee)
            awaited[addressee - 1] = true;
    }
    for (int rank = 0; rank < comm->size; rank++)
        STORE(comm->peers[rank].awaited, awaited[rank]);
    publish_call(comm, batch->open[0].op);
    return FAILURE_NONE;
}

enum failure run_transfers(struct comm *comm, const struct op *ops, size_t count)
{
    struct transfer few[8];
    struct batch batch = {.open = count <= 8 ? few : malloc(count * sizeof *few)};
    if (!batch.open)
        return fail(comm, FAILURE_SYSTEM, "it ran out of memory");
    size_t sent = 0, received = 0;
    for (const struct op *op = ops; op < ops + count; op++) {
        if (op->kind != SEND && op->kind != RECV)
            continue;
        size_t bytes = op->count * fold_type_size(op->type);
        batch.open[batch.count++] = (struct transfer){.op = op, .stage = QUEUED, .bytes = bytes};
        *(op->kind == SEND ? &sent : &received) += op->peer == comm->rank ? 0 : bytes;
    }
    if (batch.count)
        publish_call(comm, batch.open[0].op);

    struct costs *costs =
        comm->direct_transfers ? costs_of_reading(comm, SEND, smaller(sent, received)) : NULL;
    batch.liking = !costs ? CANNOT : prefers_other(costs) ? PREFERS : CAN;
    double began = costs ? now() : 0;
    request_first(comm, &batch);

    struct wait wait = {.mark_awaited = mark_partners, .context = &batch};
    while (batch.count && !engine_failure(comm)) {
        if (!advance_all(comm, &batch)) {
            wait.likeliest = batch.open[0].op->peer;
            idle(comm, &wait, ANYBODY);
            continue;
        }
        stop_waiting(comm, &wait);
        if (batch.count && LOAD(comm->abort))
            fail(comm, FAILURE_ABORTED, "it was aborted");
    }
    if (costs && !batch.windows)
        note_cost(costs, batch.direct, (now() - began) / (double)(sent + received));
    if (batch.open != few)
        free(batch.open);
    return engine_failure(comm);
}
