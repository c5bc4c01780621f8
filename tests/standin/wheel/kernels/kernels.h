/* NCCL's kernels, for a CPU. They follow NCCL's src/device/, without its concern for speed.
 *
 * A launch has one thread block for each channel. The block takes its part of a buffer and moves
 * it chunk by chunk. Read the layers from the top:
 *
 *   kernel.c                       which block runs which work
 *   ring.c, tree.c, send_recv.c    the algorithms: which chunk goes to whom, and when
 *   primitives.c                   what happens to a chunk on its way through a rank
 *   simple.c, ll.c                 the protocols: how a chunk gets from one rank to the next
 */
#ifndef STANDIN_KERNELS_H
#define STANDIN_KERNELS_H

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "../wheel.h"
#include "layouts.h"

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }
static inline size_t round_up(size_t a, size_t b) { return divide_up(a, b) * b; }

/* How much of a piece that starts at `offset` lies below `end`. */
static inline size_t clip(size_t offset, size_t count, size_t end)
{
    return offset < end ? smaller(count, end - offset) : 0;
}

/* ---- arithmetic.c ---- */

enum op { SUM, PRODUCT, MIN_OR_MAX, SCALE_THEN_SUM, SUM_THEN_DIVIDE, OPS }; /* [ncclDevRedOp_t] */

#define TYPES 12 /* ncclDataType_t; 0 is a byte */

struct reduction {
    enum op op;
    int type;
    uint64_t argument; /* min or max, the scale, or the divisor */
};

size_t type_bytes(int type);
void scale_input(struct reduction reduction, void *values, size_t count);
void reduce_into(struct reduction reduction, void *totals, const void *values, size_t count);
void finish_totals(struct reduction reduction, void *totals, size_t count);

/* ---- functions.c ---- */

enum kind {
    SEND_RECV, ALL_GATHER, BROADCAST, GROUPED_BROADCASTS, ALL_REDUCE, REDUCE, REDUCE_SCATTER
};
enum algorithm { TREE, RING, OTHER_ALGORITHM };

/* NCCL compiles a function for each combination of these, and a batch names one by its id. */
struct function {
    enum kind kind;
    enum algorithm algorithm;
    enum protocol protocol;
    enum op op;
    int type;
};

struct function find_function(unsigned id);

/* ---- threads.c ---- */

/* Calls function(argument, i) for each i below `count`, side by side, until all have returned. */
void run_side_by_side(int count, void (*function)(void *argument, int index), void *argument);
void let_others_run(void);

/* ---- kernel.c ---- */

struct block {
    int device;
    const struct communicator *comm;
    const struct channel *channel;
    int channel_id;
    bool aborted;
};

/* One channel's share of a collective. Offsets and counts are in elements. */
struct part {
    struct block *block;
    enum protocol protocol;
    struct reduction reduction;
    char *input, *output;
    int root;
    size_t start, end;
    size_t chunk;
    size_t whole_count; /* of all channels together */
};

/* ---- The algorithms ---- */

void ring_all_reduce(const struct part *part);
void ring_reduce_scatter(const struct part *part);
void ring_all_gather(const struct part *part);
void ring_broadcast(const struct part *part);
void ring_reduce(const struct part *part);
void ring_grouped_broadcasts(struct block *block, enum protocol protocol,
                             const struct grouped_broadcast *works, int count);
void tree_all_reduce(const struct part *part);
void send_and_recv(struct block *block, const struct transfer *works, int count);

/* ---- primitives.c ---- */

struct connections {
    struct connection *to[MAX_CHILDREN];
    int count;
};

/* A rank's place in an algorithm: its buffers, whom it receives from, and whom it sends to. */
struct primitives {
    struct part part;
    struct connections sources, destinations;
    size_t slices;          /* Simple moves a chunk in this many slices ... */
    size_t steps_per_slice; /* ... of this many slots each */
    size_t slot_bytes;
    char *direct_output; /* if set, the receiver's own buffer, in place of the slots */
    bool is_written_directly;
};

#define NOWHERE SIZE_MAX

/* What to do with a chunk: reduce what comes from the sources and from `input`, and give the result
 * to the destinations and to `output`. Any of the four may be left out. */
struct move {
    bool receives, sends;
    size_t input, output; /* offsets in the user's buffers, or NOWHERE */
    size_t count;
    bool finishes; /* the result has every rank's term */
};

/* `ranks` ends after `most` ranks or at NO_RANK. */
struct connections connections_to(struct block *block, enum direction direction,
                                  enum connection_use use, const int *ranks, int most);
struct primitives open_primitives(const struct part *part, struct connections sources,
                                  struct connections destinations, size_t slices);

/* NCCL's own names. "Copy" means: store in the user's output. */
void send_input(struct primitives *p, size_t input, size_t count);
void copy_send(struct primitives *p, size_t input, size_t output, size_t count);
void recv_copy(struct primitives *p, size_t output, size_t count);
void recv_copy_send(struct primitives *p, size_t output, size_t count);
void recv_reduce_send(struct primitives *p, size_t input, size_t count);
void recv_reduce_copy(struct primitives *p, size_t input, size_t output, size_t count);
void recv_reduce_copy_send(struct primitives *p, size_t input, size_t output, size_t count);

/* For the protocols. */
bool keep_waiting(struct block *block);
void wait_for_room(struct block *block, struct connection *destination, size_t steps, size_t bytes);
void compute(const struct primitives *p, struct move move, char *const *received, char *result);

/* Copies to or from the user's memory, which the stand-in driver checks. */
void read_device(int device, void *to, const void *address, size_t bytes);
void write_device(int device, void *address, const void *from, size_t bytes);

/* ---- The protocols ---- */

void simple_start(struct primitives *p);
void simple_move(struct primitives *p, struct move move);
void ll_move(struct primitives *p, struct move move);

#endif
