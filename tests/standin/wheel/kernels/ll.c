/* The LL (low latency) protocol: every 8-byte word carries its own flag.
 *
 * A store of 8 bytes arrives whole or not at all. So a receiver that sees the flag also has the data
 * beside it, and there is no fence and no `tail`. The price is that half of the bytes are flags.
 *
 * The flag is the number of the step, so what a slot's last use left behind does not pass for new.
 * NCCL also wipes the slots before the number wraps, after 2^31 steps; that is left out here. */
#include "kernels.h"

typedef _Atomic uint64_t word; /* 4 bytes of data, and above them the flag */

static word *current_slot(const struct primitives *p, const struct connection *connection)
{
    size_t slot_bytes = p->part.block->comm->buffer_bytes[LL] / SLOTS;
    return (word *)(connection->buffers[LL] + connection->step % SLOTS * slot_bytes);
}

static uint32_t current_flag(const struct connection *connection)
{
    return (uint32_t)(connection->step + 1); /* not 0, which a new buffer is full of */
}

/* After an abort this takes whatever it finds. */
static uint32_t *read_words(const struct primitives *p, const struct connection *source,
                            size_t words)
{
    uint32_t *data = standin_calloc(words, sizeof *data);
    word *slot = current_slot(p, source);
    for (size_t i = 0; i < words; i++) {
        while (slot[i] >> 32 != current_flag(source) && keep_waiting(p->part.block))
            continue;
        data[i] = (uint32_t)slot[i];
    }
    return data;
}

static void write_words(const struct primitives *p, const struct connection *destination,
                        const uint32_t *data, size_t words)
{
    word *slot = current_slot(p, destination);
    uint64_t flag = (uint64_t)current_flag(destination) << 32;
    for (size_t i = 0; i < words; i++)
        atomic_store_explicit(&slot[i], flag | data[i], memory_order_release);
}

/* A chunk takes one slot. */
void ll_move(struct primitives *p, struct move move)
{
    int sources = move.receives ? p->sources.count : 0;
    int destinations = move.sends ? p->destinations.count : 0;
    size_t bytes = move.count * type_bytes(p->part.reduction.type);
    size_t words = 2 * divide_up(bytes, 8); /* a GPU thread moves two at a time, a "line" */

    /* 1. Wait for room at each destination. Reading from a source is also the wait for it. */
    char *received[MAX_CHILDREN];
    for (int i = 0; i < destinations; i++)
        wait_for_room(p->part.block, p->destinations.to[i], 1, words * sizeof(word));
    for (int i = 0; i < sources; i++)
        received[i] = (char *)read_words(p, p->sources.to[i], words);

    /* 2. Reduce. Writing the result to a destination is also the signal to it. */
    uint32_t *result = standin_calloc(words, sizeof *result);
    compute(p, move, received, (char *)result);
    for (int i = 0; i < destinations; i++) {
        write_words(p, p->destinations.to[i], result, words);
        p->destinations.to[i]->step++;
    }
    free(result);

    /* 3. Tell the sources that their slots are free. */
    for (int i = 0; i < sources; i++) {
        *p->sources.to[i]->head = ++p->sources.to[i]->step;
        free(received[i]);
    }
}
