/* One collective on MPI.
 *
 * Every collective begins with the *agreement*, in which the ranks compare their signatures. It is
 * the same exchange whatever the call, so ranks that differ still meet, and all of them find out.
 *
 * The data of a short call rides along, and that is the whole call. For a long one the agreement
 * shows that all ranks are in the same call, so MPI's blocking collective is safe, and that is the
 * one that MPI has tuned. It runs on a thread of its own, because a network can fail in mid-call. */
#include "mpi.h"

#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Each is set at the end if any rank has set it. */
enum { DIFFERS = 1, IN_PLACE = 2, NO_THREADS = 4 };

static bool reduces(const struct operation *operation) { return operation->kind <= REDUCE; }
static bool is_root(const struct operation *operation) { return operation->peer == operation->comm->rank; }

static void copy(void *to, const void *from, size_t nbytes)
{
    if (nbytes && to != from)
        memcpy(to, from, nbytes);
}

/* ---- The agreement ---- */

/* Recursive doubling: in hop k a rank exchanges all that it knows with the rank 2^k away, so after
 * log2(n) hops all know everything. If n is no power of two, the first few even ranks leave that
 * to their odd neighbours. What a rank knows is always that of a run of consecutive ranks. */
void plan_agreement(struct mpi_comm *comm)
{
    int rank = comm->rank, active = 1 << (31 - __builtin_clz((unsigned)comm->size)), extra = comm->size - active;
    bool is_paired = rank < 2 * extra;
    struct hop *hop = comm->hops;
    if (is_paired && rank % 2 == 0) {
        *hop++ = (struct hop){.to = rank + 1, .from = rank + 1, .is_result = true};
    } else {
        if (is_paired)
            *hop++ = (struct hop){.to = -1, .from = rank - 1};
        for (int distance = 1; distance < active; distance *= 2) {
            int other = (is_paired ? rank / 2 : rank - extra) ^ distance;
            other = other < extra ? 2 * other + 1 : other + extra;
            *hop++ = (struct hop){.to = other, .from = other};
        }
        if (is_paired)
            *hop++ = (struct hop){.to = rank - 1, .from = -1};
    }
    comm->hop_count = (int)(hop - comm->hops);
}

/* The bytes of `in` on a rank that has one. */
static size_t input_bytes(const struct operation *operation)
{
    bool has_all_blocks = operation->kind == SCATTER || operation->kind == ALL_TO_ALL;
    return operation->nbytes * (has_all_blocks ? (size_t)operation->comm->size : 1);
}

static bool only_root_gives(const struct operation *operation)
{
    return operation->kind == BROADCAST || operation->kind == SCATTER;
}

/* The agreement folds the inputs of a reduction, and joins all others in rank order. */
static bool is_short(const struct operation *operation)
{
    size_t inputs = reduces(operation) || only_root_gives(operation) ? 1 : (size_t)operation->comm->size;
    return input_bytes(operation) <= SHORT_COLLECTIVE / inputs;
}

static bool is_in_place(const struct operation *operation)
{
    size_t offset = operation->kind == ALL_GATHER ? (size_t)operation->comm->rank * operation->nbytes : 0;
    return (uintptr_t)operation->in == (uintptr_t)operation->out + offset;
}

static void fill_message(const struct operation *operation, struct collective_message *mine)
{
    bool gives = is_short(operation) && (!only_root_gives(operation) || is_root(operation));
    mine->signature = operation->signature;
    mine->flags = (is_in_place(operation) ? IN_PLACE : 0) | (mpi.threaded ? 0 : NO_THREADS);
    mine->nbytes = gives ? (uint32_t)input_bytes(operation) : 0;
    copy(mine->data, operation->in, mine->nbytes);
}

static void start_hop(struct operation *operation)
{
    struct mpi_comm *comm = operation->comm;
    struct hop hop = comm->hops[operation->hop];
    int length = (int)(offsetof(struct collective_message, data) + comm->mine.nbytes);
    if (hop.to >= 0 && !started(operation, mpi.Isend(&comm->mine, length, mpi.types[FOLD_U8], hop.to,
                                                     COLLECTIVE_TAG, comm->handle, NEXT_REQUEST(operation))))
        return;
    if (hop.from >= 0) /* with room for the longest, since that rank may be in another call */
        started(operation, mpi.Irecv(&comm->theirs, sizeof comm->theirs, mpi.types[FOLD_U8], hop.from,
                                     COLLECTIVE_TAG, comm->handle, NEXT_REQUEST(operation)));
}

/* The lower ranks' part always comes first, so that both ends of a hop get the same bits. */
static void end_hop(const struct operation *operation)
{
    struct mpi_comm *comm = operation->comm;
    struct collective_message *mine = &comm->mine, *theirs = &comm->theirs;
    struct hop hop = comm->hops[operation->hop];
    bool theirs_first = hop.from < comm->rank;
    if (hop.from < 0)
        return;
    mine->flags |= theirs->flags | (theirs->signature == mine->signature ? 0 : DIFFERS);
    if (mine->flags & DIFFERS) {
        mine->nbytes = 0;
    } else if (hop.is_result) {
        copy(mine->data, theirs->data, mine->nbytes = theirs->nbytes);
    } else if (!reduces(operation)) {
        if (theirs_first)
            memmove(mine->data + theirs->nbytes, mine->data, mine->nbytes);
        copy(mine->data + (theirs_first ? 0 : mine->nbytes), theirs->data, theirs->nbytes);
        mine->nbytes += theirs->nbytes;
    } else if (mine->nbytes) {
        fold_two(operation->type, operation->op, mine->data, (theirs_first ? theirs : mine)->data,
                 (theirs_first ? mine : theirs)->data, mine->nbytes / mpi.widths[operation->type]);
    }
}

/* Copies this rank's part of a short call's data, all of which every rank now has. */
static void take_result(const struct operation *operation, const struct collective_message *all)
{
    size_t block = operation->nbytes, rank = (size_t)operation->comm->rank, size = (size_t)operation->comm->size;
    if (!operation->out)
        return;
    if (operation->kind == SCATTER)
        copy(operation->out, all->data + rank * block, block);
    else if (operation->kind == ALL_TO_ALL)
        for (size_t sender = 0; sender < size; sender++)
            copy(operation->out + sender * block, all->data + (sender * size + rank) * block, block);
    else
        copy(operation->out, all->data, all->nbytes);
}

/* ---- A long call ---- */

/* Gives MPI the next piece, and returns its code. MPI's temporaries are as large as a piece.
 *
 * In NCCL each rank decides by itself whether to work in place. In MPI's calls without a root all
 * must agree, so if one rank does, the others first copy their input to where it then belongs. */
static int move_piece(struct operation *operation, int form, MPI_Handle *request)
{
    bool has_blocks = operation->kind > BROADCAST; /* the planner keeps a block's count within an int */
    size_t at = operation->started, nbytes = operation->nbytes - at;
    nbytes = has_blocks ? nbytes : least(nbytes, mpi.collective_piece);
    operation->started += nbytes;

    char *in = operation->in ? operation->in + at : NULL, *out = operation->out ? operation->out + at : NULL;
    size_t own_block = (size_t)operation->comm->rank * nbytes;
    int count = (int)(nbytes / mpi.widths[operation->type]), root = operation->peer;
    MPI_Handle comm = operation->comm->handle, type = mpi.types[operation->type];
    MPI_Handle op = mpi.ops[operation->type][operation->op];
    bool in_place = operation->flags & IN_PLACE;
    switch (operation->kind) {
    case ALL_REDUCE:
        copy(out, in, in_place ? nbytes : 0);
        return mpi.Allreduce[form](in_place ? mpi.in_place : in, out, count, type, op, comm, request);
    case REDUCE:
        return mpi.Reduce[form](in == out ? mpi.in_place : in, out, count, type, op, root, comm, request);
    case BROADCAST:
        copy(out, in, is_root(operation) ? nbytes : 0);
        return mpi.Bcast[form](out, count, type, root, comm, request);
    case ALL_GATHER:
        copy(out + own_block, in, in_place ? nbytes : 0);
        return mpi.Allgather[form](in_place ? mpi.in_place : in, count, type, out, count, type, comm, request);
    case GATHER:
        in = out && in == out + own_block ? mpi.in_place : in;
        return mpi.Gather[form](in, count, type, out, count, type, root, comm, request);
    case SCATTER:
        out = in && out == in + own_block ? mpi.in_place : out;
        return mpi.Scatter[form](in, count, type, out, count, type, root, comm, request);
    default: /* the planner makes no reduce-scatter for MPI */
        return mpi.Alltoall[form](in, count, type, out, count, type, comm, request);
    }
}

static void set_thread_state(struct mpi_comm *comm, uint32_t state)
{
    comm->thread_state = state;
    syscall(SYS_futex, &comm->thread_state, FUTEX_WAKE_PRIVATE, 1);
}

static void *serve(void *argument)
{
    struct mpi_comm *comm = argument;
    pthread_setname_np(pthread_self(), "pynccl-mpi");
    for (uint32_t state; (state = comm->thread_state) != THREAD_CLOSING;) {
        if (state == THREAD_IDLE) {
            syscall(SYS_futex, &comm->thread_state, FUTEX_WAIT_PRIVATE, THREAD_IDLE, NULL);
            continue;
        }
        struct operation *operation = comm->current;
        while (operation->started < operation->nbytes && !operation->thread_error && !comm->is_given_up)
            operation->thread_error = move_piece(operation, BLOCKING, NULL);
        set_thread_state(comm, THREAD_IDLE);
    }
    free(comm);
    return NULL;
}

static bool start_thread(struct mpi_comm *comm)
{
    pthread_t thread;
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    comm->has_thread = !pthread_create(&thread, NULL, serve, comm);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return comm->has_thread && !pthread_detach(thread);
}

bool wait_for_thread(struct mpi_comm *comm, double seconds)
{
    struct timespec span = {(time_t)seconds, (long)(1e9 * (seconds - (double)(time_t)seconds))};
    if (comm->thread_state == THREAD_BUSY)
        syscall(SYS_futex, &comm->thread_state, FUTEX_WAIT_PRIVATE, THREAD_BUSY, &span);
    return comm->thread_state != THREAD_BUSY;
}

/* No operation of it is in flight. */
void close_mpi_comm(struct mpi_comm *comm)
{
    if (comm->has_thread)
        set_thread_state(comm, THREAD_CLOSING);
    else
        free(comm);
}

/* ---- The whole call ---- */

/* Whether the best that MPI can do is to send each block straight to its rank. Its non-blocking forms
 * do that too, and save two switches of threads. */
static bool is_direct(const struct operation *operation)
{
    if (operation->kind == GATHER || operation->kind == SCATTER)
        return operation->nbytes > SHORT_COLLECTIVE;
    return operation->kind == BROADCAST && operation->comm->size <= 2;
}

static void after_agreement(struct operation *operation)
{
    struct mpi_comm *comm = operation->comm;
    operation->flags = comm->mine.flags;
    if (operation->flags & DIFFERS) {
        operation->state = MISMATCHED;
    } else if (is_short(operation)) {
        take_result(operation, &comm->mine);
        operation->state = FINISHED;
    } else if (operation->flags & NO_THREADS || is_direct(operation)) { /* all must take the same form */
        operation->state = MOVING;
    } else {
        operation->state = ON_THREAD;
        set_thread_state(comm, THREAD_BUSY);
    }
}

void advance_collective(struct operation *operation)
{
    struct mpi_comm *comm = operation->comm;
    if (operation->state == WAITING && !comm->current) {
        comm->current = operation;
        fill_message(operation, &comm->mine);
        bool needs_thread = mpi.threaded && !is_short(operation) && !is_direct(operation);
        if (needs_thread && !comm->has_thread && !start_thread(comm))
            comm->mine.flags |= NO_THREADS;
        operation->state = AGREEING;
        operation->hop = -1;
    }
    while (operation->state == AGREEING && requests_are_done(operation)) {
        if (operation->hop >= 0)
            end_hop(operation);
        if (++operation->hop < comm->hop_count)
            start_hop(operation);
        else
            after_agreement(operation);
    }
    while (operation->state == MOVING && requests_are_done(operation)) {
        if (operation->started < operation->nbytes)
            started(operation, move_piece(operation, NONBLOCKING, NEXT_REQUEST(operation)));
        else
            operation->state = FINISHED;
    }
    if (operation->state == ON_THREAD && comm->thread_state == THREAD_IDLE) {
        operation->error = operation->thread_error;
        operation->state = operation->error ? ON_THREAD : FINISHED;
    }
    if (operation->state == FINISHED)
        comm->current = NULL;
}
