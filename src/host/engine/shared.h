/* What the ranks share, and what each keeps to itself.
 *
 * One segment of shared memory holds, in this order:
 *
 *     struct header
 *     int sleeps_on[size]             whose progress each sleeping rank waits for
 *     struct member[size]             presence, latest call, cause of failure
 *     struct request[size][size]      16 bytes per pair: "I am ready to receive"
 *     for each rank, its data slots   STEP_SLOTS for collectives, SEND_SLOTS for sends
 *
 * Data is published by a release store to a word beside it, and read after an acquire load of
 * that word. That is all the ordering there is, and it is enough on aarch64 too. */
#ifndef PYNCCL_SHARED_H
#define PYNCCL_SHARED_H

#include <stdatomic.h>

#include "../engine.h"

#define LINE 128 /* two cache lines: processors fetch them in pairs */
#define STEP_SLOTS 3
#define SEND_SLOTS 4
#define INLINE_BYTES 48
#define CPU_WORDS 16
#define DIRECT_FROM_BYTES ((size_t)128 << 10) /* reading in place begins at this size, */
#define DIRECT_SIZES 8                        /* and is timed for so many powers of two */
#define READ_BYTES ((size_t)256 << 10)        /* of a window, between two looks at its owner */

#define NOBODY 0 /* values of sleeps_on; otherwise it is the rank plus one */
#define ANYBODY (-1)

#define LOAD(word) atomic_load_explicit(&(word), memory_order_acquire)
#define STORE(word, value) atomic_store_explicit(&(word), value, memory_order_release)

struct header {
    ncclUniqueId id;
    int layout; /* changes whenever what the ranks share does */
    int size;
    _Atomic int refused; /* 1 while `refusal` is being written, then 2 */
    char refusal[256];   /* why the ranks cannot form a communicator */
    _Atomic uint64_t cpus[CPU_WORDS]; /* the processors that some rank may run on */
    _Alignas(LINE) _Atomic int sleepers;
    _Atomic unsigned departures; /* counts the ranks that left or failed */
};

/* An allocation of registrable memory. See memory.c. */
struct region {
    uintptr_t address;
    size_t bytes, offset; /* in its file */
    uint64_t inode;
    int fd;
};

/* Where a rank's buffer lies, as it tells the others. See windows.c. */
struct place {
    struct region window;
    size_t start;
    uint64_t windows_ended; /* how many the rank has deregistered */
};

/* One chunk of a send, lying in one of the sender's slots. */
struct send_slot {
    _Alignas(64) _Atomic int addressee; /* rank plus one, or 0 if the slot is free */
    uint32_t serial;                    /* counts the chunks for this addressee */
    bool refusal;                       /* holds a description of the send, not data */
    const char *loan;                   /* if set, it is empty: read the whole send from here */
    bool in_window;                     /* the loan's struct place is in the slot */
    bool declined;                      /* the addressee's answer: it was not allowed to */
};

struct member {
    _Alignas(LINE) _Atomic uint32_t bell; /* the futex that this rank sleeps on */
    _Atomic int presence;
    _Atomic int pid;
    uint64_t pid_namespace;  /* 0: it takes no part in direct reads */
    _Atomic int cpu;         /* where it last waited, plus one */
    _Atomic uint64_t stall;  /* names the wait that it is stuck in, or 0 */
    _Atomic uint64_t looks;  /* how often it has looked around while stuck */
    _Alignas(LINE) _Atomic uint64_t sequence;
    _Atomic uint64_t label[LABEL_BYTES / 8];
    _Atomic uint64_t excuse_for; /* see engine_excuse */
    _Atomic uint64_t excuse[EXCUSE_BYTES / 8];
    _Alignas(LINE) struct send_slot send_slots[SEND_SLOTS];
    struct failure_report failure; /* complete before `presence` becomes FAILED */
};

enum liking { CANNOT, CAN, PREFERS };

/* A receiver's word to one sender. */
struct request {
    _Atomic uint64_t number; /* how many recvs it has begun */
    uint64_t hash : 62;      /* what the latest one expects */
    uint64_t direct : 2;     /* what it thinks of a direct read: an enum liking */
};

/* The start of a collective's slot. A tiny message travels in the same cache line. */
struct post {
    _Atomic uint64_t step;
    uint64_t hash;
    char tiny[INLINE_BYTES];
    _Alignas(LINE) _Atomic uint64_t offer_step; /* before that step, it offers these places */
    uint64_t offer_hash;
    struct place input, result; /* only an all-reduce offers its result */
    _Alignas(LINE) char data[];
};

/* This process's view of a segment. Ranks that are threads share one. */
struct segment {
    struct segment *next;
    ncclUniqueId id;
    int users;
    bool joining; /* a thread is making the segment, or fetching its descriptor */
    int fd;
    struct header *header; /* NULL until it is mapped */
    size_t bytes;
    _Atomic bool *local; /* per rank: it lives in this process */
    struct server *server;
    _Atomic int server_error; /* the errno that keeps the server from letting anybody in */
};

/* What this rank remembers about another. */
struct peer {
    _Atomic bool awaited;
    uint64_t sends, recvs;       /* begun so far */
    uint32_t chunks_out, chunks_in;
    uint64_t stall, looks;       /* as last seen by the deadlock test */
    uint64_t send_pass, recv_pass;
    void *mappings;              /* of its windows: a search tree of regions, by file and offset */
    uint64_t windows_ended;      /* as it last said */
    const char *input, *result;  /* of the collective in progress, if that reads windows */
};

/* What each of two ways to do something has lately cost per byte. 0 is untried. */
struct costs {
    double usual, other;
    unsigned uses;
};

struct comm {
    int rank, size;
    size_t slot_bytes;
    uint64_t step;   /* how often the ranks have met */
    uint64_t stalls; /* how often this rank has been stuck */
    uint64_t pass;   /* how often it has gone over its open transfers */
    bool joined;
    bool crowded; /* there are more ranks than processors */
    double no_yield_until, no_move_until;
    const struct patience *patience;
    uint64_t sequence;

    ncclUniqueId id;
    struct segment *segment;
    struct header *header;
    _Atomic int *sleeps_on;
    struct member *members;
    struct request *requests;
    char *slots;

    struct peer *peers;
    const void **rows;
    struct costs copy_costs[RECV + 1]; /* each kind of call shares lines in its own way */
    struct costs direct_costs[SEND + 1][DIRECT_SIZES];
    struct costs window_costs[REDUCE_SCATTER + 1][2][DIRECT_SIZES]; /* [1]: in place */
    bool direct_moves, direct_transfers; /* no direct read has been refused in one of these */
    void *windows;                       /* a search tree, by address */
    uint64_t windows_ended;
    bool windows_refused; /* since the last registration, a rank has failed to map one */
    _Atomic bool attached; /* the pointers above are set */
    _Atomic bool abort;
    _Atomic int failed;
    struct failure_report failure; /* complete before `failed` is set */
};

static inline size_t slot_stride(const struct comm *comm)
{
    return sizeof(struct post) + comm->slot_bytes;
}

static inline struct post *slot_of(const struct comm *comm, int rank, size_t index)
{
    size_t position = (size_t)rank * (STEP_SLOTS + SEND_SLOTS) + index;
    return (struct post *)(comm->slots + position * slot_stride(comm));
}

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static inline void fence(void)
{
#ifdef __SANITIZE_THREAD__ /* ThreadSanitizer cannot compile a fence; this has the same effect */
    static _Thread_local _Atomic int word;
    atomic_fetch_add(&word, 1);
#else
    atomic_thread_fence(memory_order_seq_cst);
#endif
}

/* A cost may fall at once, but rises slowly, so that one use that was held up changes little. */
static inline void note_cost(struct costs *costs, bool other, double took)
{
    double *cost = other ? &costs->other : &costs->usual, most = 1.25 * *cost;
    *cost = most > 0 && took > most ? most : took;
}

/* Whether to try the way that seems slower. The first timings include page faults, so trials come
 * early, at 4, 16 and 64, and from then on once in a `period`. */
static inline bool is_trial(unsigned use, unsigned period)
{
    return use == 4 || use == 16 || use == 64 || use % period == 0;
}

static inline uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15u;
    return hash ^ hash >> 29;
}

/* segment.c */
enum failure segment_attach(struct comm *comm, size_t bytes);
void segment_stop_server(struct segment *segment);
void segment_detach(struct segment *segment);
bool segment_claim(struct segment *segment, int rank);
void segment_release(struct segment *segment, int rank);
bool segment_holder_lives(struct segment *segment, int rank);
enum failure segment_check_server(struct comm *comm);
#define LAYOUT 4

/* comm.c */
enum failure refuse_join(struct comm *comm, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* failure.c */
enum failure fail(struct comm *comm, enum failure failure, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
enum failure fail_for_want_of(struct comm *comm, int rank);
enum presence presence_of(struct comm *comm, int rank);
void depart(struct comm *comm, enum presence presence);
void publish_call(struct comm *comm, const struct op *op);

/* How long a wait has lasted, less the time for which the process was suspended. */
struct stopwatch {
    double last_read, seconds;
};

/* wait.c: while (!ready) if (idle(comm, &wait, rank)) return failure;  stop_waiting(...); */
struct wait {
    /* Sets peers[r].awaited for every rank r. It may end the wait with a failure. */
    enum failure (*mark_awaited)(struct comm *comm, void *context);
    void *context;
    int likeliest; /* in a wait for anybody, the rank to expect */
    struct {
        unsigned turns;
        double began, next_look;
        struct stopwatch stopwatch;
        bool armed, stalled, all_stalled;
        uint32_t bell;
        unsigned departures;
        int suspect; /* a rank plus one that was gone at the last look */
    } state;
};
enum failure idle(struct comm *comm, struct wait *wait, int on);
void stop_waiting(struct comm *comm, struct wait *wait);
void announce_progress(struct comm *comm);
void ring(struct comm *comm, int rank);
void ring_if_asleep(struct comm *comm, int rank);
enum failure check_patience(struct comm *comm, struct stopwatch *stopwatch);
double now(void);

/* direct.c */
void publish_pid_namespace(struct comm *comm);
bool can_read_directly(const struct comm *comm);
bool read_directly(struct comm *comm, int rank, void *to, const char *from, size_t bytes);
struct costs *costs_of_reading(struct comm *comm, enum kind kind, size_t bytes); /* NULL: not worth it */
size_t size_class(size_t bytes);
bool prefers_other(struct costs *costs);

/* memory.c */
int compare_addresses(const void *first, const void *second); /* of two regions */
bool find_region(const void *address, struct region *region);
void *map_region(int fd, size_t offset, size_t bytes, int protection); /* NULL if it fails */
void use_huge_pages(const struct region *region);

/* windows.c */
bool find_in_window(const struct comm *comm, const char *memory, size_t bytes, struct place *place);
const char *map_place(struct comm *comm, int rank, const struct place *place);
enum failure confirm_read(struct comm *comm, int rank);
void end_windows(struct comm *comm);

/* collectives.c, transfers.c, copy.c */
enum failure meet(struct comm *comm, uint64_t hash);
enum failure run_collective(struct comm *comm, const struct op *op);
enum failure run_transfers(struct comm *comm, const struct op *ops, size_t count);
void copy_in(struct comm *comm, const struct op *op, void *to, const void *from, size_t bytes);
void copy_out(void *to, const void *from, size_t bytes, size_t whole, uintptr_t soon);

#endif
