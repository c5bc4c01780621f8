/* The shared-memory engine: ranks on one machine, as processes or threads.
 *
 * Everything here blocks the calling thread, and a communicator runs one thing at a time.
 * nccl_api.c puts NCCL's calls and streams on top. */
#ifndef PYNCCL_ENGINE_H
#define PYNCCL_ENGINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "nccl_abi.h"

#define LABEL_BYTES 120
#define EXCUSE_BYTES 160
#define CAUSE_BYTES 1024

struct comm;

/* Why a communicator stopped. The first cause stays, and every later call returns it. */
enum failure {
    FAILURE_NONE,
    FAILURE_MISMATCH,    /* the ranks are in different collectives; their labels say which */
    FAILURE_DEADLOCK,    /* every rank waits for another; their labels say in what */
    FAILURE_TRANSFER,    /* a send and its recv differ, or a send to self has no recv */
    FAILURE_LOST,        /* a rank that is needed has died, left or given up */
    FAILURE_TIMEOUT,
    FAILURE_INTERRUPTED,
    FAILURE_ABORTED,
    FAILURE_SYSTEM,
    FAILURE_REFUSED,     /* the ranks disagree on who they are or how many */
};

/* How long a call may go without progress, and what else may end its wait. */
struct patience {
    double seconds;           /* INFINITY: no deadline. Time spent suspended does not count. */
    int (*interrupted)(void); /* asked a few times a second while waiting; may be NULL */
};

/* What the user called, which can say more than the arguments do: bool and uint8 travel alike. */
struct label {
    uint64_t hash; /* compared between ranks */
    char text[LABEL_BYTES];
};

enum kind {
    ALL_REDUCE, REDUCE, REDUCE_SCATTER, BROADCAST, ALL_GATHER, GATHER, SCATTER, ALL_TO_ALL,
    SEND, RECV,
};

static inline bool reduces(enum kind kind) { return kind <= REDUCE_SCATTER; }

struct op;

/* out[i] = rows[0][i] op rows[1][i] op ..., with a row for each rank. `out` may be a row. */
typedef void fold_function(const struct op *op, void *out, const void *const *rows, int n,
                           size_t count);

/* One call, with NCCL's meaning for the buffers and the count. */
struct op {
    enum kind kind;
    const char *in;
    char *out;
    size_t count;
    int type;            /* enum fold_type */
    int reduction;       /* enum fold_op, or 0 */
    int peer;            /* the root of a collective, the other end of a transfer, or 0 */
    fold_function *fold; /* NULL: in rank order */
    uint64_t sequence;   /* the caller's own number for this call */
    struct label label;  /* may be all zero */
};

/* Makes an id that nobody can guess. It starts nothing. */
ncclResult_t engine_unique_id(ncclUniqueId *id);

/* Makes a communicator that has not joined yet; NULL if memory is short. */
struct comm *engine_create(const ncclUniqueId *id, int size, int rank);

/* Waits until every rank with the same id has joined. */
enum failure engine_join(struct comm *comm, const struct patience *patience);

/* Runs the collectives among `ops` in order, and then all its sends and recvs at once.
 * A send ends only after its recv has begun. */
enum failure engine_run(struct comm *comm, const struct op *ops, size_t count,
                        const struct patience *patience);

/* Ends the call in progress, and all later ones. Any thread may call it. */
void engine_abort(struct comm *comm);

/* If `rank` has died or given up, fails as a call that needed it would. Not during a call. */
void engine_note_loss(struct comm *comm, int rank);

/* Tells the other ranks why this one will not come to `occasion`, a number that they agree on.
 * It is for a rank that cannot join a new communicator, and so cannot tell them there. */
void engine_excuse(struct comm *comm, uint64_t occasion, const char *reason);

/* Leaves and frees the communicator. No other thread may be using it. */
void engine_destroy(struct comm *comm);

/* memmove, without a slow case that some processors have. */
void engine_copy(void *to, const void *from, size_t bytes);

/* ---- Registered memory ---- */

struct window;

/* Page-aligned memory that can be registered; NULL if memory is short. */
void *engine_allocate(size_t bytes);
void engine_free(void *memory);

/* Lets the other ranks read the allocation around `memory` in place, when it is a call's input.
 * They need not do the same. *window is NULL for other memory, and false means out of memory.
 * Neither may be called during a call, and the allocation must outlive its window. */
bool engine_register(struct comm *comm, const void *memory, struct window **window);
void engine_deregister(struct comm *comm, struct window *window);

/* ---- Diagnosis. Any thread may ask, at any time. ---- */

enum presence {
    ABSENT,  /* has not joined */
    PRESENT,
    CLOSED,  /* left in good order */
    ABORTED, /* left without finishing */
    FAILED,  /* is alive, but its communicator has stopped */
    DEAD,    /* its process ended */
};

struct rank_report {
    int presence;
    int awaited; /* the asking rank was waiting for this one when it last looked */
    int pid;
    int gone; /* it has freed its communicator or its process has ended, whatever it did before */
    uint64_t sequence; /* of its latest call */
    char label[LABEL_BYTES];
    uint64_t excuse_for;
    char excuse[EXCUSE_BYTES];
};

struct failure_report {
    int failure;
    int origin;        /* the rank that met the first cause */
    int lost;          /* the rank whose absence it was, or -1 */
    uint64_t sequence; /* the first call of this rank that did not finish */
    char cause[CAUSE_BYTES];
};

enum failure engine_failure(struct comm *comm);
void engine_report_failure(struct comm *comm, struct failure_report *report);
void engine_report_rank(struct comm *comm, int rank, struct rank_report *report);

#endif
