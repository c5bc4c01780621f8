/* The steps that the algorithms are written in, and what both protocols have in common.
 *
 * A connection's buffer has 8 slots, which are used in a circle. The sender may be up to 8 steps
 * ahead of the receiver, and then has to wait. */
#include "kernels.h"

struct connections connections_to(struct block *block, enum direction direction,
                                  enum connection_use use, const int *ranks, int most)
{
    struct connections found = {0};
    for (int i = 0; i < most && ranks[i] != NO_RANK; i++) {
        EXPECT(0 <= ranks[i] && ranks[i] < block->comm->size);
        struct peer *peer = block->channel->peers[ranks[i]];
        found.to[found.count++] = direction == SEND ? &peer->send[use] : &peer->recv[use];
        EXPECT(found.to[i]->head);
    }
    return found;
}

/* With two slices, a chunk takes half of the slots, and the next rank can start on the first slice
 * while this one works on the second. */
struct primitives open_primitives(const struct part *part, struct connections sources,
                                  struct connections destinations, size_t slices)
{
    struct primitives p = {
        .part = *part,
        .sources = sources,
        .destinations = destinations,
        .slices = slices,
        .steps_per_slice = slices == 1 ? 1 : SLOTS / 2 / slices,
        .slot_bytes = part->block->comm->buffer_bytes[part->protocol] / SLOTS,
    };
    if (part->protocol == SIMPLE)
        simple_start(&p);
    return p;
}

/* ---- The steps ---- */

static void run(struct primitives *p, struct move move)
{
    if (p->part.protocol == LL)
        ll_move(p, move);
    else
        simple_move(p, move);
    note_progress();
}

void send_input(struct primitives *p, size_t input, size_t count)
{
    run(p, (struct move){.input = input, .output = NOWHERE, .count = count, .sends = true});
}

void copy_send(struct primitives *p, size_t input, size_t output, size_t count)
{
    run(p, (struct move){.input = input, .output = output, .count = count, .sends = true});
}

void recv_copy(struct primitives *p, size_t output, size_t count)
{
    run(p, (struct move){.receives = true, .input = NOWHERE, .output = output, .count = count});
}

void recv_copy_send(struct primitives *p, size_t output, size_t count)
{
    run(p, (struct move){.receives = true, .input = NOWHERE, .output = output, .count = count,
                         .sends = true});
}

void recv_reduce_send(struct primitives *p, size_t input, size_t count)
{
    run(p, (struct move){.receives = true, .input = input, .output = NOWHERE, .count = count,
                         .sends = true});
}

void recv_reduce_copy(struct primitives *p, size_t input, size_t output, size_t count)
{
    run(p, (struct move){.receives = true, .input = input, .output = output, .count = count,
                         .finishes = true});
}

void recv_reduce_copy_send(struct primitives *p, size_t input, size_t output, size_t count)
{
    run(p, (struct move){.receives = true, .input = input, .output = output, .count = count,
                         .finishes = true, .sends = true});
}

/* ---- Waiting ---- */

/* Every wait is a loop around this, and there is no deadline: a dead peer is just a slow one.
 *
 * An abort ends the waiting, and nothing else. The kernel goes on through its steps and posts each
 * as done, so a peer that was not aborted takes whatever is in the slots for data, with no error. */
bool keep_waiting(struct block *block)
{
    if (!block->aborted) {
        let_others_run();
        block->aborted = *block->comm->abort_flag != 0;
    }
    return !block->aborted;
}

/* Waits until the receiver has emptied the slots of the next `steps` steps. */
void wait_for_room(struct block *block, struct connection *destination, size_t steps, size_t bytes)
{
    while (destination->step + steps > *destination->head + SLOTS && keep_waiting(block))
        continue;
    if (destination->proxy_slots)
        destination->proxy_slots[destination->step % SLOTS].bytes = (ptrdiff_t)bytes;
}

/* ---- The data ---- */

void read_device(int device, void *to, const void *address, size_t bytes)
{
    struct view view;
    if (bytes && standin_open_view(&view, device, address, bytes, "a read by NCCL's kernel")) {
        memcpy(to, view.host, bytes);
        standin_close_view(&view);
    }
}

void write_device(int device, void *address, const void *from, size_t bytes)
{
    struct view view;
    if (bytes && standin_open_view(&view, device, address, bytes, "a write by NCCL's kernel")) {
        memcpy(view.host, from, bytes);
        standin_close_view(&view);
    }
}

/* Reduces this rank's input and what each source has sent into `result`, and stores that in the
 * output if the move has one. Totals are rounded to the type here, so at every hop. */
void compute(const struct primitives *p, struct move move, char *const *received, char *result)
{
    const struct part *part = &p->part;
    size_t width = type_bytes(part->reduction.type), bytes = move.count * width;
    if (move.input == NOWHERE) {
        memcpy(result, received[0], bytes);
    } else {
        read_device(part->block->device, result, part->input + move.input * width, bytes);
        scale_input(part->reduction, result, move.count);
        for (int i = 0; move.receives && i < p->sources.count; i++)
            reduce_into(part->reduction, result, received[i], move.count);
    }
    if (move.finishes)
        finish_totals(part->reduction, result, move.count);
    if (move.output != NOWHERE)
        write_device(part->block->device, part->output + move.output * width, result, bytes);
}
