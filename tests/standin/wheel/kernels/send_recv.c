/* Sends and receives. NCCL also builds all-to-all, gather and scatter from them.
 *
 * All of a batch run side by side, on different warps. That is why a group of them cannot deadlock,
 * where the same calls one after another could. */
#include "kernels.h"

#define PART_ALIGNMENT 4096

struct transfers {
    struct block *block;
    const struct transfer *works;
};

/* Five bits of exponent and three of mantissa. */
static size_t decode_chunk(uint8_t code)
{
    size_t exponent = code >> 3, mantissa = code & 7;
    return exponent ? (8 + mantissa) << (exponent - 1) : mantissa;
}

/* If the buffers are registered and the GPUs have peer access, the receiver tells the sender where
 * its buffer is mapped, and the sender writes straight into it. The counters work as always. */
static void offer_buffer(struct primitives *p)
{
    struct connection *source = p->sources.to[0];
    while (*source->mailbox && keep_waiting(p->part.block))
        continue;
    *source->mailbox = p->part.output + p->part.start;
    p->is_written_directly = true;
}

static void accept_buffer(struct primitives *p)
{
    struct connection *destination = p->destinations.to[0];
    while (!*destination->mailbox && keep_waiting(p->part.block))
        continue;
    p->direct_output = atomic_exchange(destination->mailbox, NULL);
}

static void move_part(const struct part *part, enum direction direction, int peer, bool registered)
{
    struct connections one = connections_to(part->block, direction, FOR_TRANSFERS, &peer, 1);
    struct connections none = {0};
    struct primitives p = direction == SEND ? open_primitives(part, none, one, 1)
                                            : open_primitives(part, one, none, 1);
    p.slot_bytes = part->block->comm->transfer_slot_bytes;
    if (registered && direction == SEND)
        accept_buffer(&p);
    else if (registered)
        offer_buffer(&p);

    size_t offset = part->start;
    do { /* an empty message takes a step too */
        size_t count = clip(offset, part->chunk, part->end);
        if (direction == SEND)
            send_input(&p, offset, count);
        else
            recv_copy(&p, offset, count);
        offset += count;
    } while (offset < part->end);
}

static void copy_to_self(const struct part *part)
{
    size_t bytes = part->end - part->start;
    char *copy = standin_calloc(bytes, 1);
    read_device(part->block->device, copy, part->input + part->start, bytes);
    write_device(part->block->device, part->output + part->start, copy, bytes);
    free(copy);
}

static void run_direction(void *argument, int index)
{
    const struct transfers *transfers = argument;
    struct block *block = transfers->block;
    const struct transfer *work = &transfers->works[index / DIRECTIONS];
    enum direction direction = index % DIRECTIONS;

    /* A large message is cut into parts, which take neighbouring channels. */
    size_t which = (block->channel_id - work->first_channel) & (work->channel_count - 1);
    if (which >= work->parts[direction])
        return;
    size_t bytes = work->bytes[direction];
    size_t part_bytes = round_up(divide_up(bytes, work->parts[direction]), PART_ALIGNMENT);
    struct part part = {
        .block = block,
        .protocol = work->uses_ll >> direction & 1 ? LL : SIMPLE,
        .input = work->address[SEND],
        .output = work->address[RECV],
        .start = smaller(which * part_bytes, bytes),
        .end = smaller((which + 1) * part_bytes, bytes),
        .chunk = decode_chunk(work->chunk_code[direction]),
    };

    if (work->peer[direction] != block->comm->rank)
        move_part(&part, direction, work->peer[direction], work->registered >> direction & 1);
    else if (direction == SEND)
        copy_to_self(&part);
}

void send_and_recv(struct block *block, const struct transfer *works, int count)
{
    run_side_by_side(count * DIRECTIONS, run_direction, &(struct transfers){block, works});
}
