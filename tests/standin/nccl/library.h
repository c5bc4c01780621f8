/* The inside of the stand-in libnccl: NCCL's calls and habits on top of the host engine. */
#ifndef STANDIN_LIBRARY_H
#define STANDIN_LIBRARY_H

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "../bridge.h"

/* nccl.h uses nothing from these two headers, which would need a further wheel. */
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#define PYNCCL_NCCL_ABI_H /* the real header has declared the same types */
#include "host/engine.h"

#define TRY(call)                                                                             \
    do {                                                                                      \
        ncclResult_t failed = (call);                                                         \
        if (failed)                                                                           \
            return failed;                                                                    \
    } while (0)

/* Counts the call and plays its planned fault, which poisons an open group like any failure. */
#define NCCL_CALL()                                                                           \
    do {                                                                                      \
        static struct call_site *_Atomic site;                                                \
        TRY(admit(&site, __func__));                                                          \
    } while (0)

/* Declares `comm`, and marks this thread as inside it until the function returns. */
#define ENTER(comm, handle)                                                                   \
    struct communicator *comm __attribute__((cleanup(leave))) = NULL;                         \
    TRY(enter(handle, __func__, &comm))

/* ---- library.c and version.c ---- */

extern const int library_version;

ncclResult_t admit(struct call_site *_Atomic *site, const char *function);

/* Both set the last error, poison an open group and return `code`. `refuse` is for what NCCL
 * rejects too. `misuse` is for what it might let pass, and also reports a violation. */
ncclResult_t refuse(ncclResult_t code, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
ncclResult_t misuse(ncclResult_t code, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* ---- communicator.c ---- */

#define MAX_USER_OPS 256

struct user_op {
    bool exists;
    ncclDataType_t type;
    const void *device_scalar; /* NULL: `scalar` holds it */
    _Alignas(8) char scalar[8];
};

struct registration {
    struct registration *next;
    void *address;
    size_t bytes;
    bool window;
};

/* From the config, and from the environment as it is when the communicator is made. */
struct settings {
    bool blocking, split_share, implicit_order;
    bool multicast, checks_pointers, checks_globally, launch_blocking;
    const char *name; /* the caller's own string, as in NCCL */
    uint64_t name_hash;
};

struct communicator {
    struct communicator *next;
    ncclComm_t handle;
    ncclUniqueId id;
    int size, rank, device;
    struct device_identity identity;
    int least_compute_capability;
    struct settings settings;
    bool *is_neighbor; /* by rank: on this machine, in another process */

    struct comm *data; /* runs on streams, under `data_lock` and in the order of `chain` */
    struct comm *side; /* runs on the host, whatever the streams are doing */
    pthread_mutex_t data_lock;
    struct mark chain;

    atomic_int references;
    atomic_int inside;     /* the program's threads that are in a call on it */
    atomic_int issuing;    /* those of them that are queueing or launching work */
    atomic_int background; /* non-blocking operations in progress */
    atomic_int launches;   /* queued or running */
    atomic_int captured;   /* launches that graphs hold */
    atomic_int fifo_bytes; /* taken by launches that are queued or running */
    atomic_bool owes_free; /* of the work list of a graph that is gone */
    atomic_int error;
    atomic_bool halted; /* by a revocation or an abort */
    atomic_bool gone;   /* destroyed or aborted */
    atomic_bool freed;  /* and that call has returned */
    bool finalized, suspended, shares_resources;

    uint64_t connected_collectives; /* a bit for each kind and size class */
    unsigned char *connected_peers; /* a bit for each direction */
    uint64_t splits, *shrinks;      /* so that every child gets an id of its own */
    size_t shrink_count;
    struct user_op user_ops[MAX_USER_OPS];
    struct registration *registrations;
};

ncclResult_t communicator_new(struct communicator **comm, ncclUniqueId id, int size, int rank,
                              int device, struct settings settings);
void communicator_retire(struct communicator *comm); /* ends its handle */
void communicator_release(struct communicator *comm);
void communicator_halt(struct communicator *comm);
ncclResult_t enter(ncclComm_t handle, const char *function, struct communicator **comm);
void leave(struct communicator **comm);
ncclResult_t ensure_ready(struct communicator *comm);
void await_zero(atomic_int *count);

/* What NCCL does about a lost or disagreeing peer: nothing, until `stop` is set. */
void keep_silent(const atomic_bool *stop);
bool reports_remote_errors(void);

/* ---- init.c and config.c ---- */

ncclUniqueId derive_id(ncclUniqueId id, uint64_t salt);
uint64_t hash_text(const char *text);
ncclResult_t parse_config(const ncclConfig_t *config, struct settings *settings);

/* ---- jobs.c: the host's part of an operation, which may wait for peers ---- */

struct job {
    ncclResult_t (*run)(struct job *job);
    void (*undo)(struct job *job); /* after a failure, or instead of `run`; may be NULL */
    struct communicator *comm;
    const atomic_bool *stop;
    atomic_int *group_error;
    bool makes_communicator;
};

extern const struct patience job_patience; /* ends when the calling thread's job is stopped */

void *job_new(size_t size, ncclResult_t (*run)(struct job *), struct communicator *comm,
              const atomic_bool *stop);
ncclResult_t run_jobs(struct job **jobs, size_t count);

/* Turns the engine's verdict on the host's side into NCCL's behaviour, which may be silence. */
ncclResult_t job_outcome(struct job *job, enum failure failure);
enum failure side_barrier(struct communicator *comm);

/* ---- operations.c, connect.c, sort.c, launch.c and numerics.c ---- */

/* A collective, send or receive, with device addresses. A buffer that is unused has 0 bytes. */
struct call {
    enum kind kind;
    const char *in;
    char *out;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int peer;
    struct communicator *comm;
    struct stream *stream;
    size_t in_bytes, out_bytes;
    struct user_op premultiplier;
};

static inline bool is_transfer(enum kind kind) { return kind == SEND || kind == RECV; }
const char *name_of(enum kind kind);
ncclResult_t check_type(ncclDataType_t type);
ncclResult_t check_together(const struct call *calls, size_t count);

/* These take the calls that belong to `comm`. The job is NULL if all are connected. */
struct job *connection_job(struct communicator *comm, const struct call *calls, size_t count);
ncclResult_t launch_calls(struct communicator *comm, const struct call *calls, size_t count);
void await_launches(struct communicator *comm); /* as far as ncclGroupEnd does */
void sort_like_nccl(struct call *calls, size_t count);

fold_function fold_like_nccl; /* finds its operator in `sequence`, which ranks do not compare */
bool is_float(int type);
void reciprocal(int type, int n, void *scalar);
void premultiply(int type, void *out, const void *in, const void *scalar, size_t count);

/* ---- schedule.c ---- */

/* A kernel's claim to its device. One that was never taken waits for nothing. */
struct turn {
    struct turn *next;
    struct communicator *comm;
    bool running;
};

void turn_take(struct turn *turn, struct communicator *comm);
void turn_await(struct turn *turn);
void turn_end(struct turn *turn);
ncclResult_t count_launching(struct communicator *const *comms, size_t count, int change);

/* ---- group.c. Outside a group, adding runs a group of one. ---- */

ncclResult_t group_add_call(struct call call);
ncclResult_t group_add_job(struct job *job);
void group_open(void);
ncclResult_t group_close(void);
void group_poison(ncclResult_t code);

/* ---- resources.c ---- */

/* The registration that holds the range, or NULL. */
const struct registration *registration_of(const struct communicator *comm, const void *address,
                                           size_t bytes);
void drop_resources(struct communicator *comm);

#endif
