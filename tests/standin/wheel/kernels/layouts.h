/* What NCCL's host code hands to its kernels, as it lies in memory.
 *
 * NCCL declares these in src/include/device.h, under the names given here in brackets. They are no
 * part of its public interface, so this file is compiled once for each NCCL_RELEASE. Fields that the
 * emulated kernels do not use are lumped together. kernel.c checks what it finds at every launch. */
#ifndef STANDIN_LAYOUTS_H
#define STANDIN_LAYOUTS_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#if NCCL_RELEASE != 22809 && NCCL_RELEASE != 23207
#error "the layouts of this release of NCCL are not known"
#endif

#define MAX_CHANNELS 64
#define MAX_CHILDREN 3
#define SLOTS 8 /* in a connection's buffer [NCCL_STEPS] */
#define NO_RANK (-1)

enum protocol { LL, LL128, SIMPLE, PROTOCOLS };

/* ---- Connections ---- */

/* Over a network, the kernel's partner is a CPU thread of NCCL's, the proxy, which moves slots to
 * and from a socket. This is what the two tell each other about a slot. [ncclConnFifo] */
struct proxy_slot {
    enum { IN_ITS_PLACE, AT_OFFSET } mode;
#if NCCL_RELEASE >= 23200
    ptrdiff_t offset; /* where the proxy has put the slot, in a buffer that connections share */
#else
    int offset;
#endif
    _Atomic ptrdiff_t bytes;
    void *unused;
};

/* One end of a one-way link between two ranks. Both ends point at the same buffers and counters.
 * Whether those lie in a GPU's memory or the host's, the kernel need not know. [ncclConnInfo] */
struct connection {
    char *buffers[PROTOCOLS];
    void *unused_handles[PROTOCOLS];
    _Atomic uint64_t *tail; /* the steps that the sender has filled; LL does without it */
    _Atomic uint64_t *head; /* the steps that the receiver has emptied */
    int unused_flags[2];
    int simple_slot_bytes;
    char *_Atomic *mailbox; /* where a receiver leaves the address of a registered buffer */
    void *unused_exchange;
    struct proxy_slot *proxy_slots; /* NULL without a proxy */
    uint64_t step;                  /* how far this end has come; it uses slot step % SLOTS */
    char unused_rest[40];
};

enum connection_use { FOR_COLLECTIVES, FOR_TRANSFERS, CONNECTION_USES };

struct peer { /* [ncclDevChannelPeer] */
    struct connection send[CONNECTION_USES], recv[CONNECTION_USES];
};

/* ---- The communicator ---- */

struct ring { /* [ncclRing] */
    int previous, next;
    int *ranks; /* in the ring's order, starting with this one */
#if NCCL_RELEASE >= 22900
    int *unused_positions;
#endif
    int position; /* of this rank, counted from rank 0 */
};

struct tree { /* [ncclTree] */
    int depth;
    int parent;
    int children[MAX_CHILDREN]; /* up to the first NO_RANK */
};

struct channel { /* [ncclDevChannel] */
    struct peer **peers; /* by rank */
    struct ring ring;
    struct tree tree;
    char unused_rest[NCCL_RELEASE >= 23200 ? 340 : 316];
};

struct communicator { /* [ncclKernelComm] */
    int rank, size;
    int node, nodes;
    int buffer_bytes[PROTOCOLS];
    int transfer_slot_bytes;
    char unused[16];
    _Atomic uint32_t *abort_flag; /* in host memory; ncclCommAbort and ncclCommRevoke set it */
    struct channel *channels;
};

/* ---- Work ---- */

enum { FIRST_CHANNEL, MIDDLE_CHANNELS, LAST_CHANNEL };

/* One collective. Each channel of a range takes a part of the buffer. [ncclDevWorkColl] */
struct collective {
    uint32_t first_channel : 8, last_channel : 8, unused_warps : 8;
    uint32_t op_argument_is_pointer : 1;
    int root;
    char *output, *input;
    char unused_registration[32];
    size_t part_counts[3]; /* in elements, for the first, each middle and the last channel */
    uint64_t first_grains : 21, middle_grains : 21, last_grains : 21; /* the size of a chunk */
    uint64_t op_argument;
};

enum direction { SEND, RECV, DIRECTIONS };

/* A send, a receive, or one of each. [ncclDevWorkP2p] */
struct transfer {
    char *address[DIRECTIONS];
    size_t bytes[DIRECTIONS];
    int peer[DIRECTIONS];
    uint8_t channel_count; /* that transfers have in all; a power of two */
    uint8_t first_channel;
    uint8_t parts[DIRECTIONS];      /* one to a channel; 0: nothing goes in this direction */
    uint8_t chunk_code[DIRECTIONS]; /* the size of a chunk, as a float of 8 bits */
    uint8_t uses_ll : 2, unused_network : 2, registered : 2; /* a bit for each direction */
};

/* One channel's part of a broadcast that is grouped with others. [ncclDevWorkBcast] */
struct grouped_broadcast {
    int hops_from_root;
    int chunk_bytes;
    char *input, *output;
    size_t bytes, offset;
    char unused[8];
};

enum work_type { TRANSFER, COLLECTIVE, REGISTERED_COLLECTIVE, GROUPED_BROADCAST };

/* Works of one channel that run the same function. [ncclDevWorkBatch] */
struct batch {
    uint32_t to_next : 14;    /* how many batches further on this channel's next one is, or 0 */
    uint32_t continues : 1;   /* the next one's works run together with these */
    uint32_t work_type : 2;
    uint32_t function_id : 11;
    uint32_t offset; /* of an array of works, in the storage */
    uint64_t chosen; /* a bit for each work of that array that belongs to this batch */
};

/* The one argument of NCCL's kernel. [ncclDevKernelArgs] */
struct kernel_arguments {
    struct communicator *comm;
    uint64_t channel_mask; /* the n-th block of the grid runs the channel of the n-th set bit */
    uint8_t works_are_elsewhere; /* in `storage`; if 0, they follow the batches */
    uint32_t storage_mask;       /* the storage is a circle */
    char *storage;
    struct batch batches[]; /* the n-th block starts with the n-th */
};

_Static_assert(sizeof(struct proxy_slot) == (NCCL_RELEASE >= 23200 ? 32 : 24), "ncclConnFifo");
_Static_assert(sizeof(struct connection) == 152, "ncclConnInfo");
_Static_assert(sizeof(struct channel) == (NCCL_RELEASE >= 23200 ? 400 : 368), "ncclDevChannel");
_Static_assert(offsetof(struct communicator, channels) == 56, "ncclKernelComm");
_Static_assert(sizeof(struct collective) == 96, "ncclDevWorkColl");
_Static_assert(sizeof(struct transfer) == 48, "ncclDevWorkP2p");
_Static_assert(sizeof(struct grouped_broadcast) == 48, "ncclDevWorkBcast");
_Static_assert(sizeof(struct batch) == 16, "ncclDevWorkBatch");
_Static_assert(sizeof(struct kernel_arguments) == 32, "ncclDevKernelArgs");

#endif
