/* The collectives. All of them are a loop around one primitive: fill your slot, then meet.
 *
 * The ranks move in step. Each owns three slots and uses them in turn, so that between two
 * meetings it can at once fill the next one, read what the others have just posted, and read
 * what they posted the step before. A slot is filled again three steps later, when everybody
 * is known to be done with it. Messages of any length pass through in chunks.
 *
 * Every meeting compares a hash of the call, and nothing is written to the caller's buffer before
 * the first one. So ranks that disagree find out with their data untouched.
 *
 * Long inputs in registered memory need no slots: they are read where they lie. See windows.c. */
#include <string.h>

#include "../../fold/fold.h"
#include "shared.h"

/* Up to this many bytes over all ranks, it is cheaper for each rank to fold everything than to
 * divide the work and meet a second time. */
#define FOLD_ALONE_BYTES 8192
#define FOLD_BLOCK_BYTES 32768 /* a result is copied on while it is still in a near cache */
#define WINDOWS_FROM_BYTES ((size_t)512 << 10) /* below it, the extra meetings cost what is saved */

static struct post *post_of(const struct comm *comm, int rank, uint64_t step)
{
    return slot_of(comm, rank, step % STEP_SLOTS);
}

static bool has_arrived(const struct comm *comm, int rank)
{
    return LOAD(post_of(comm, rank, comm->step)->step) == comm->step;
}

static enum failure mismatch(struct comm *comm)
{
    return fail(comm, FAILURE_MISMATCH, "the ranks made different calls");
}

static enum failure mark_absent(struct comm *comm, void *hash)
{
    bool differ = false, complete = true;
    for (int rank = 0; rank < comm->size; rank++) {
        bool arrived = has_arrived(comm, rank);
        STORE(comm->peers[rank].awaited, !arrived);
        complete &= arrived;
        differ |= arrived && post_of(comm, rank, comm->step)->hash != *(uint64_t *)hash;
    }
    if (comm->joined || complete)
        return differ ? mismatch(comm) : FAILURE_NONE;
    /* While ranks are joining, one that came and went spoils it for all. */
    if (LOAD(comm->header->refused) == 2)
        return fail(comm, FAILURE_REFUSED, "%s", comm->header->refusal);
    if (segment_check_server(comm))
        return engine_failure(comm);
    for (int rank = 0; rank < comm->size; rank++)
        if (presence_of(comm, rank) > PRESENT)
            STORE(comm->peers[rank].awaited, true);
    return FAILURE_NONE;
}

/* Publishes this rank's next slot and waits until every rank has published its own. */
enum failure meet(struct comm *comm, uint64_t hash)
{
    if (LOAD(comm->abort))
        return fail(comm, FAILURE_ABORTED, "it was aborted");
    struct post *mine = post_of(comm, comm->rank, ++comm->step);
    mine->hash = hash;
    STORE(mine->step, comm->step);
    announce_progress(comm);

    struct wait wait = {.mark_awaited = mark_absent, .context = &hash};
    bool differ = false;
    /* Counting down means few wake-ups when ranks arrive in rising order, as they tend to. */
    for (int rank = comm->rank, left = comm->size - 1; left; left--) {
        rank = (rank ? rank : comm->size) - 1;
        while (!has_arrived(comm, rank))
            if (idle(comm, &wait, rank))
                return engine_failure(comm);
        differ |= post_of(comm, rank, comm->step)->hash != hash;
    }
    stop_waiting(comm, &wait);
    return differ ? mismatch(comm) : FAILURE_NONE;
}

/* ---- Cutting messages ---- */

/* The bytes of a slot that fall to each rank: whole cache lines, unless ranks are very many. */
static size_t share_of_slot(const struct comm *comm)
{
    size_t share = comm->slot_bytes / (size_t)comm->size;
    return share & ~(size_t)(share >= 64 ? 63 : 15);
}

/* How much of [start, start + most) lies before `end`. */
static size_t clip(size_t start, size_t most, size_t end)
{
    return start < end ? smaller(most, end - start) : 0;
}

/* Even an empty message takes one round, because the calls must be compared. */
static size_t rounds_for(size_t bytes, size_t piece) { return bytes ? (bytes - 1) / piece + 1 : 1; }

/* ---- Reductions ---- */

/* How much of a long message each rank folds: whole cache lines. */
static size_t part_of(const struct comm *comm, size_t bytes)
{
    return (bytes / (size_t)comm->size + 64) / 64 * 64;
}

static void fold_rows(struct comm *comm, const struct op *op, void *out, size_t bytes)
{
    size_t count = bytes / fold_type_size(op->type);
    if (op->fold)
        op->fold(op, out, comm->rows, comm->size, count);
    else
        fold(op->type, op->reduction, out, comm->rows, comm->size, count, 1.0);
}

static enum failure reduce_short(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    size_t offset = bytes <= INLINE_BYTES ? offsetof(struct post, tiny) : offsetof(struct post, data);
    if (bytes)
        memcpy((char *)post_of(comm, comm->rank, comm->step + 1) + offset, op->in, bytes);
    if (meet(comm, hash))
        return engine_failure(comm);
    if (bytes && (op->kind == ALL_REDUCE || comm->rank == op->peer)) {
        for (int rank = 0; rank < comm->size; rank++)
            comm->rows[rank] = (char *)post_of(comm, rank, comm->step) + offset;
        fold_rows(comm, op, op->out, bytes);
    }
    return FAILURE_NONE;
}

/* The message is cut into one part per rank, and each part passes in pieces through three
 * stages, which overlap:
 *     post      every rank puts each other rank's piece in its slot   (an all-to-all)
 *     fold      the owner folds its piece from all slots, in rank order
 *     collect   every rank copies the other owners' results           (an all-gather)
 * An owner leaves its result on top of the piece that its right neighbour posted. Those cache
 * lines have just come to its core, and with two ranks they go back to where they are needed. */
static enum failure reduce_long(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    const int n = comm->size, me = comm->rank;
    const bool scatter = op->kind == REDUCE_SCATTER;
    const bool wants_all = op->kind == ALL_REDUCE || (op->kind == REDUCE && me == op->peer);
    const size_t piece = share_of_slot(comm);
    const size_t part = scatter ? bytes : part_of(comm, bytes);
    const size_t total = scatter ? bytes * (size_t)n : bytes;
    const size_t rounds = rounds_for(part, piece), last = scatter ? rounds : rounds + 1;
    /* In place, `out` is in the cache. Otherwise the input crowds it out, so count that too. */
    const size_t written = op->in == op->out ? 0 : 2 * total;

    for (size_t round = 0;; round++) {
        char *slot = post_of(comm, me, comm->step + 1)->data;
        for (int rank = 0; rank < n && round < rounds; rank++) {
            size_t start = rank * part + round * piece;
            size_t length = clip(start, piece, smaller((rank + 1) * part, total));
            if (rank != me && length)
                copy_in(comm, op, slot + rank * piece, op->in + start, length);
        }
        if (round >= 1 && round <= rounds) {
            size_t start = me * part + (round - 1) * piece;
            size_t length = clip(start, piece, smaller((me + 1) * part, total));
            char *result = post_of(comm, (me + 1) % n, comm->step)->data + me * piece;
            for (size_t done = 0; done < length; done += FOLD_BLOCK_BYTES) {
                size_t block = smaller(FOLD_BLOCK_BYTES, length - done);
                for (int rank = 0; rank < n; rank++)
                    comm->rows[rank] = post_of(comm, rank, comm->step)->data + me * piece + done;
                comm->rows[me] = op->in + start + done;
                if (scatter)
                    fold_rows(comm, op, op->out + (round - 1) * piece + done, block);
                else if (op->kind == REDUCE && wants_all)
                    fold_rows(comm, op, op->out + start + done, block);
                else
                    fold_rows(comm, op, result + done, block);
                if (op->kind == ALL_REDUCE)
                    copy_out(op->out + start + done, result + done, block, written,
                             (uintptr_t)op->in + start + done + piece);
            }
        }
        for (int rank = 0; rank < n && round >= 2 && wants_all; rank++) {
            size_t start = rank * part + (round - 2) * piece;
            size_t length = clip(start, piece, smaller((rank + 1) * part, total));
            const char *result = post_of(comm, (rank + 1) % n, comm->step - 1)->data + rank * piece;
            if (rank != me && length)
                copy_out(op->out + start, result, length, written,
                         (uintptr_t)op->in + start + 3 * piece);
        }
        if (round == last)
            return FAILURE_NONE;
        if (meet(comm, hash))
            return engine_failure(comm);
    }
}

/* ---- Moving data: five collectives that differ in who posts and who reads ---- */

struct role {
    bool posts;
    bool personal;             /* there is a block for each reader */
    int first_source, sources; /* the ranks that this one reads from */
};

static struct role role_in(const struct comm *comm, const struct op *op)
{
    const bool is_root = comm->rank == op->peer;
    const bool personal = op->kind == SCATTER || op->kind == ALL_TO_ALL;
    if (op->kind == BROADCAST || op->kind == SCATTER)
        return (struct role){is_root, personal, op->peer, 1};
    if (op->kind == REDUCE)
        return (struct role){true, personal, 0, is_root ? comm->size : 0};
    if (op->kind == GATHER)
        return (struct role){!is_root, personal, 0, is_root ? comm->size : 0};
    return (struct role){true, personal, 0, comm->size};
}

static enum failure move_through_slots(struct comm *comm, const struct op *op, size_t bytes,
                                       uint64_t hash)
{
    const int n = comm->size, me = comm->rank;
    const struct role role = role_in(comm, op);
    const bool personal = role.personal;
    const size_t piece = personal ? share_of_slot(comm) : comm->slot_bytes / 2;
    const size_t rounds = rounds_for(bytes, piece);

    for (size_t round = 0;; round++) {
        size_t start = round * piece, length = clip(start, piece, bytes);
        char *slot = post_of(comm, me, comm->step + 1)->data;
        for (int block = 0; role.posts && length && block < (personal ? n : 1); block++)
            if (personal ? block != me : n > 1)
                copy_in(comm, op, slot + block * piece, op->in + block * bytes + start, length);

        start -= piece;
        length = round ? clip(start, piece, bytes) : 0;
        for (int i = 0; i < role.sources && length; i++) {
            int source = role.first_source + i;
            const char *from = source == me
                ? op->in + (personal ? me * bytes : 0) + start
                : post_of(comm, source, comm->step)->data + (personal ? me * piece : 0);
            char *to = op->out + i * bytes + start;
            /* This rank will next post a piece for that one, or for all. */
            uintptr_t soon = (uintptr_t)op->in + (personal ? source * bytes : 0) + start + 2 * piece;
            if (to != from)
                copy_out(to, from, length, role.sources * bytes, role.posts && source != me ? soon : 0);
        }
        if (round == rounds)
            return FAILURE_NONE;
        if (meet(comm, hash))
            return engine_failure(comm);
    }
}

/* What the ranks tell each other around a direct read. See direct.c. */
struct offer {
    const char *in;
    enum liking liking;
};

static struct offer offer_of(const struct comm *comm, int rank)
{
    struct offer offer;
    memcpy(&offer, post_of(comm, rank, comm->step)->tiny, sizeof offer);
    return offer;
}

/* Meets, and returns whether every rank can. */
static bool exchange_offers(struct comm *comm, struct offer mine, uint64_t hash)
{
    memcpy(post_of(comm, comm->rank, comm->step + 1)->tiny, &mine, sizeof mine);
    bool all_can = !meet(comm, hash);
    for (int rank = 0; rank < comm->size && all_can; rank++)
        all_can = offer_of(comm, rank).liking != CANNOT;
    return all_can;
}

/* Returns whether every rank has read its blocks. Until then all must leave their input alone. */
static bool move_directly(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    const struct role role = role_in(comm, op);
    bool allowed = true;
    for (int turn = 0; turn < role.sources && allowed; turn++) {
        int i = (comm->rank + turn) % role.sources; /* so that not all read from one rank at once */
        int source = role.first_source + i;
        const char *from = offer_of(comm, source).in + (role.personal ? comm->rank * bytes : 0);
        char *to = op->out + i * bytes;
        if (source != comm->rank)
            allowed = read_directly(comm, source, to, from, bytes);
        else if (to != from)
            copy_out(to, from, bytes, role.sources * bytes, 0);
    }
    return !engine_failure(comm) &&
           exchange_offers(comm, (struct offer){NULL, allowed ? CAN : CANNOT}, hash);
}

/* All ranks must go the same way, so rank 0 chooses. */
static enum failure move(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    struct costs *costs = comm->direct_moves ? costs_of_reading(comm, op->kind, bytes) : NULL;
    if (!costs)
        return move_through_slots(comm, op, bytes, hash);

    bool overwrites_input = op->kind == ALL_TO_ALL && op->in == op->out;
    struct offer mine = {op->in, overwrites_input ? CANNOT : prefers_other(costs) ? PREFERS : CAN};
    bool direct = exchange_offers(comm, mine, hash) && offer_of(comm, 0).liking == PREFERS;
    double began = now();
    if (direct && !move_directly(comm, op, bytes, hash))
        direct = comm->direct_moves = false;
    if (!direct && !engine_failure(comm))
        move_through_slots(comm, op, bytes, hash);
    note_cost(costs, direct, (now() - began) / (double)bytes);
    return engine_failure(comm);
}

/* ---- Reading registered memory where it lies ---- */

enum answer { SILENT, AGREES, DECLINES };

/* A rank with no window to offer takes no notice of offers. It just comes to the next meeting. */
static enum answer answer_of(const struct comm *comm, int rank, uint64_t hash)
{
    const struct post *post = post_of(comm, rank, comm->step + 1);
    bool arrived = LOAD(post->step) == comm->step + 1; /* first, since an offer comes before it */
    if (LOAD(post->offer_step) == comm->step + 1)
        return post->offer_hash == hash ? AGREES : DECLINES;
    return arrived ? DECLINES : SILENT;
}

struct tally {
    uint64_t hash;
    bool declined;
};

static enum failure mark_silent(struct comm *comm, void *context)
{
    struct tally *tally = context;
    for (int rank = 0; rank < comm->size; rank++) {
        enum answer answer = answer_of(comm, rank, tally->hash);
        STORE(comm->peers[rank].awaited, answer == SILENT);
        tally->declined |= answer == DECLINES;
    }
    return FAILURE_NONE;
}

/* Returns whether every rank offers windows for this same call. All come to the same answer. */
static bool offer_windows(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    const struct role role = role_in(comm, op);
    size_t blocks = role.personal || op->kind == REDUCE_SCATTER ? (size_t)comm->size : 1;
    struct post *mine = post_of(comm, comm->rank, comm->step + 1);
    if (bytes < WINDOWS_FROM_BYTES || (op->kind == ALL_TO_ALL && op->in == op->out) ||
        (role.posts && !find_in_window(comm, op->in, blocks * bytes, &mine->input)) ||
        (op->kind == ALL_REDUCE && !find_in_window(comm, op->out, bytes, &mine->result)))
        return false;
    mine->offer_hash = hash;
    STORE(mine->offer_step, comm->step + 1);
    announce_progress(comm);

    struct tally tally = {hash, false};
    struct wait wait = {.mark_awaited = mark_silent, .context = &tally};
    for (int rank = comm->size - 1; rank >= 0 && !tally.declined;) {
        enum answer answer = answer_of(comm, rank, hash);
        if (answer == SILENT && idle(comm, &wait, rank))
            return false;
        tally.declined |= answer == DECLINES;
        rank -= answer == AGREES;
    }
    stop_waiting(comm, &wait);
    return !tally.declined;
}

/* Sets `input` and `result` for the peers that this rank reads from, unless the system refuses. */
static bool map_offers(struct comm *comm, const struct op *op)
{
    const struct role role = role_in(comm, op);
    for (int rank = role.first_source; rank < role.first_source + role.sources; rank++) {
        const struct post *post = post_of(comm, rank, comm->step + 1);
        struct peer *peer = &comm->peers[rank];
        if (rank == comm->rank)
            peer->input = op->in;
        else if (!(peer->input = map_place(comm, rank, &post->input)) ||
                 (op->kind == ALL_REDUCE && !(peer->result = map_place(comm, rank, &post->result))))
            return false;
    }
    return true;
}

/* This must come between reading and the next meeting, after which a rank may rightly leave. */
static enum failure confirm_reads(struct comm *comm)
{
    for (int rank = 0; rank < comm->size; rank++)
        if (confirm_read(comm, rank))
            return engine_failure(comm);
    return FAILURE_NONE;
}

static void fold_inputs(struct comm *comm, const struct op *op, char *out, size_t start, size_t bytes)
{
    for (int rank = 0; rank < comm->size; rank++)
        comm->rows[rank] = comm->peers[rank].input + start;
    fold_rows(comm, op, out, bytes);
}

/* As in reduce_long, each rank folds one part. It folds from the inputs into its own result, and
 * the others collect each piece from there after the next meeting. */
static void all_reduce_windows(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    const int n = comm->size, me = comm->rank;
    const size_t part = part_of(comm, bytes), rounds = rounds_for(part, READ_BYTES);
    const size_t block = FOLD_BLOCK_BYTES, written = op->in == op->out ? 0 : 2 * bytes;
    for (size_t round = 0; round <= rounds; round++) {
        for (size_t done = round * READ_BYTES; done < (round + 1) * READ_BYTES; done += block) {
            size_t start = me * part + done;
            size_t length = clip(start, block, smaller((me + 1) * part, bytes));
            if (length)
                fold_inputs(comm, op, op->out + start, start, length);
            for (int rank = 0; rank < n && round; rank++) {
                size_t from = rank * part + done - READ_BYTES;
                length = clip(from, block, smaller((rank + 1) * part, bytes));
                if (rank != me && length)
                    copy_out(op->out + from, comm->peers[rank].result + from, length, written,
                             (uintptr_t)comm->peers[rank].input + start + block);
            }
        }
        if (confirm_reads(comm) || meet(comm, hash))
            return;
    }
}

/* In every other collective, each rank reads what it needs and then meets the others once. */
static void read_windows(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    const struct role role = role_in(comm, op);
    const bool folds = op->kind == REDUCE_SCATTER || (op->kind == REDUCE && comm->rank == op->peer);
    const size_t first = role.personal || op->kind == REDUCE_SCATTER ? comm->rank * bytes : 0;
    for (size_t done = 0; done < bytes && role.sources; done += READ_BYTES) {
        size_t length = smaller(READ_BYTES, bytes - done);
        if (folds)
            fold_inputs(comm, op, op->out + done, first + done, length);
        for (int i = 0; i < role.sources && !folds; i++) {
            const char *from = comm->peers[role.first_source + i].input + first + done;
            char *to = op->out + i * bytes + done;
            if (to != from)
                copy_out(to, from, length, role.sources * bytes, 0);
        }
        if (confirm_reads(comm))
            return;
    }
    meet(comm, hash);
}

/* Returns false if the call is still to be made. Moving data always gains from windows. A reduction
 * may not, where the slots stay in a near cache, so rank 0 chooses by what each way has cost. */
static bool run_on_windows(struct comm *comm, const struct op *op, size_t bytes, uint64_t hash)
{
    if (!offer_windows(comm, op, bytes, hash))
        return engine_failure(comm);
    struct costs *costs =
        reduces(op->kind) ? &comm->window_costs[op->kind][op->in == op->out][size_class(bytes)] : NULL;
    enum liking liking = !map_offers(comm, op) ? CANNOT : costs && prefers_other(costs) ? CAN : PREFERS;
    /* No input is overwritten before it is certain that every rank can read the windows. */
    if ((comm->windows_refused = !exchange_offers(comm, (struct offer){NULL, liking}, hash)))
        return engine_failure(comm);

    bool slots = offer_of(comm, 0).liking != PREFERS;
    double began = now();
    if (slots)
        reduce_long(comm, op, bytes, hash);
    else if (op->kind == ALL_REDUCE)
        all_reduce_windows(comm, op, bytes, hash);
    else
        read_windows(comm, op, bytes, hash);
    if (costs)
        note_cost(costs, slots, (now() - began) / (double)bytes);
    return true;
}

enum failure run_collective(struct comm *comm, const struct op *op)
{
    size_t bytes = op->count * fold_type_size(op->type);
    uint64_t hash = mix(mix(op->label.hash, op->count), (uint64_t)op->peer << 24 | op->kind << 16 |
                                                            op->type << 8 | op->reduction);
    publish_call(comm, op);
    if (comm->windows && run_on_windows(comm, op, bytes, hash))
        return engine_failure(comm);
    if (!reduces(op->kind))
        return move(comm, op, bytes, hash);
    if (op->kind != REDUCE_SCATTER && bytes * (size_t)comm->size <= FOLD_ALONE_BYTES)
        return reduce_short(comm, op, bytes, hash);
    return reduce_long(comm, op, bytes, hash);
}
