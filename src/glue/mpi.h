/* The mpi backend: NCCL's calls in MPI's terms. _engines/mpi.py is its Python half.
 *
 * MPI does not compare the ranks' calls, so every message of ours begins with a signature of its
 * call, and no result is written before that has been checked.
 *
 *     mpi_library.c     MPI's functions and handles, and the fold as an MPI op
 *     mpi_collective.c  one collective
 *     mpi_transfer.c    one send or recv
 *     mpi_round.c       all those of one round, which run together
 *
 * Nothing here blocks for long inside MPI on the caller's thread, so deadlines and Ctrl-C hold. */
#ifndef PYNCCL_MPI_H
#define PYNCCL_MPI_H

#include "core.h"

#include <stdatomic.h>

/* Building needs no MPI. A handle is an int in MPICH and a pointer in Open MPI, and on the 64-bit,
 * little-endian processors that pynccl runs on, a word can be passed for either. */
typedef intptr_t MPI_Handle;

/* A collective has a blocking form, and a non-blocking one with a request as a further argument. The
 * blocking one is called with that argument too, and does not see it. */
enum { BLOCKING, NONBLOCKING, FORMS };
#define ONE_BUFFER int count, MPI_Handle type
#define TWO_BUFFERS const void *in, int count, MPI_Handle type, void *out, int again, MPI_Handle same
#define ON_COMM MPI_Handle comm, MPI_Handle *request
extern struct mpi {
    int (*Isend)(const void *in, ONE_BUFFER, int peer, int tag, ON_COMM);
    int (*Issend)(const void *in, ONE_BUFFER, int peer, int tag, ON_COMM);
    int (*Irecv)(void *out, ONE_BUFFER, int peer, int tag, ON_COMM);
    int (*Test)(MPI_Handle *request, int *is_done, void *status);
    int (*Finalized)(int *answer);
    int (*Op_create)(void (*function)(void *, void *, int *, int *), int commutes, MPI_Handle *op);
    int (*Allreduce[FORMS])(const void *in, void *out, ONE_BUFFER, MPI_Handle op, ON_COMM);
    int (*Reduce[FORMS])(const void *in, void *out, ONE_BUFFER, MPI_Handle op, int root, ON_COMM);
    int (*Bcast[FORMS])(void *data, ONE_BUFFER, int root, ON_COMM);
    int (*Allgather[FORMS])(TWO_BUFFERS, ON_COMM);
    int (*Alltoall[FORMS])(TWO_BUFFERS, ON_COMM);
    int (*Gather[FORMS])(TWO_BUFFERS, int root, ON_COMM);
    int (*Scatter[FORMS])(TWO_BUFFERS, int root, ON_COMM);
    int (*fold)(const struct fold_job *job, void *stream); /* the host library's */
    void *in_place;
    MPI_Handle types[FOLD_TYPES], ops[FOLD_TYPES][FOLD_OPS];
    size_t widths[FOLD_TYPES];
    size_t collective_piece, transfer_piece; /* the most bytes in one call of MPI's */
    bool threaded;                           /* MPI_THREAD_MULTIPLE */
} mpi;

/* The data of a short call travels in the same message as its signature. */
enum { SHORT_COLLECTIVE = 32 << 10, SHORT_TRANSFER = 8 << 10 };

/* Each tag of a transfer is followed by the one for its data, if that is long. */
enum { COLLECTIVE_TAG, USERS_TAG, PLANS_TAG = USERS_TAG + 2 };

struct collective_message {
    uint64_t signature;
    uint32_t flags, nbytes;
    char data[SHORT_COLLECTIVE];
};

struct transfer_message {
    uint64_t signature, nbytes;
    struct text texts[2]; /* the call and its site, for the message of a mismatch */
    char data[];
};

/* One rank's end of a communicator. It runs one collective at a time. */
struct mpi_comm {
    MPI_Handle handle;
    int rank, size;
    struct hop { int to, from; bool is_result; } hops[34]; /* of the agreement; -1 for nobody */
    int hop_count;
    struct collective_message mine, theirs;
    struct operation *current;
    /* Its thread for blocking collectives, which sleeps on `thread_state`. */
    bool has_thread;
    _Atomic uint32_t thread_state;
    _Atomic bool is_given_up;
};
enum { THREAD_IDLE, THREAD_BUSY, THREAD_CLOSING };

/* One of NCCL's calls. It is a state machine, which `advance_*` takes as far as it can go at once. */
enum progress_state { WAITING, AGREEING, MOVING, ON_THREAD, FINISHED, MISMATCHED };
struct operation {
    struct mpi_comm *comm;
    const char *call, *site; /* each a struct text, or NULL */
    char *in, *out;
    size_t nbytes; /* of one block */
    uint64_t signature;
    int kind, type, op, peer, tag;

    enum progress_state state;
    int error, thread_error; /* MPI's codes */
    MPI_Handle requests[2];
    int pending; /* how many of those are in flight */
    int hop;
    uint32_t flags;
    size_t started;  /* how many of its bytes MPI has been given */
    bool synchronous; /* a send that ends only once its recv has begun */
    struct operation *previous; /* the long transfer before it with that peer, direction and tag */
    struct transfer_message *message;
};

/* None of these needs the GIL. */
bool started(struct operation *operation, int code); /* notes the request, or the error */
bool requests_are_done(struct operation *operation);
void fold_two(int type, int op, void *out, const void *first, const void *second, size_t count);
void plan_agreement(struct mpi_comm *comm);
void advance_collective(struct operation *operation);
bool wait_for_thread(struct mpi_comm *comm, double seconds); /* whether it is idle by then */
void close_mpi_comm(struct mpi_comm *comm);
size_t message_bytes(const struct operation *operation); /* of a transfer's first message */
void advance_transfer(struct operation *operation);

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }
#define NEXT_REQUEST(operation) (&(operation)->requests[(operation)->pending])

#endif
