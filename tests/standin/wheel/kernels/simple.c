/* The Simple protocol: fill a slot, wait until the writes have arrived, then raise a counter.
 *
 * Every byte on the link is data, which suits large buffers. The price is the wait between the data
 * and the counter, a memory fence. Here the atomic store to the counter is that fence. */
#include "kernels.h"

static char *current_slot(const struct connection *connection)
{
    size_t slot = connection->step % SLOTS;
    if (connection->proxy_slots && connection->proxy_slots[slot].mode == AT_OFFSET)
        return connection->buffers[SIMPLE] + connection->proxy_slots[slot].offset;
    return connection->buffers[SIMPLE] + slot * connection->simple_slot_bytes;
}

/* A slice of several slots must not wrap round the buffer's end. So both ends skip to a step at
 * which a whole chunk fits, and the receiver counts the skipped slots as emptied. */
void simple_start(struct primitives *p)
{
    size_t steps_per_chunk = p->slices * p->steps_per_slice;
    for (int i = 0; i < p->sources.count; i++) {
        struct connection *source = p->sources.to[i];
        *source->head = source->step = round_up(source->step, steps_per_chunk);
    }
    for (int i = 0; i < p->destinations.count; i++)
        p->destinations.to[i]->step = round_up(p->destinations.to[i]->step, steps_per_chunk);
}

static void write_directly(struct primitives *p, const char *data, size_t bytes)
{
    if (standin_is_mapped(p->direct_output, bytes, "a peer's registered buffer"))
        memcpy(p->direct_output, data, bytes);
    p->direct_output += bytes;
}

static void move_slice(struct primitives *p, struct move move)
{
    struct block *block = p->part.block;
    struct connections none = {0};
    struct connections sources = move.receives ? p->sources : none;
    struct connections destinations = move.sends ? p->destinations : none;
    size_t steps = p->steps_per_slice, bytes = move.count * type_bytes(p->part.reduction.type);

    /* 1. Wait for room at each destination, and for data from each source. */
    char *received[MAX_CHILDREN];
    for (int i = 0; i < destinations.count; i++)
        wait_for_room(block, destinations.to[i], steps, bytes);
    for (int i = 0; i < sources.count; i++) {
        while (*sources.to[i]->tail < sources.to[i]->step + steps && keep_waiting(block))
            continue;
        received[i] = current_slot(sources.to[i]);
    }

    /* 2. Reduce, and write the result into the destinations' slots. An abort skips only this. */
    if (bytes > 0 && !block->aborted && !p->is_written_directly) {
        char *result = standin_calloc(bytes, 1);
        compute(p, move, received, result);
        if (p->direct_output)
            write_directly(p, result, bytes);
        else
            for (int i = 0; i < destinations.count; i++)
                memcpy(current_slot(destinations.to[i]), result, bytes);
        free(result);
    }

    /* 3. Tell the destinations that their slots are full, and the sources that theirs are free. */
    for (int i = 0; i < destinations.count; i++)
        *destinations.to[i]->tail = destinations.to[i]->step += steps;
    for (int i = 0; i < sources.count; i++)
        *sources.to[i]->head = sources.to[i]->step += steps;
}

/* A chunk always takes all its slices, even if the later ones are empty. */
void simple_move(struct primitives *p, struct move chunk)
{
    size_t capacity = p->steps_per_slice * p->slot_bytes / type_bytes(p->part.reduction.type);
    size_t slice_count = round_up(divide_up(chunk.count, p->slices), 16);
    if (slice_count < capacity / 32) /* a small chunk is not worth cutting */
        slice_count = capacity / 32;

    for (size_t i = 0; i < p->slices; i++) {
        struct move slice = chunk;
        size_t offset = i * slice_count;
        slice.count = clip(offset, slice_count, chunk.count);
        if (chunk.input != NOWHERE)
            slice.input += offset;
        if (chunk.output != NOWHERE)
            slice.output += offset;
        move_slice(p, slice);
    }
}
