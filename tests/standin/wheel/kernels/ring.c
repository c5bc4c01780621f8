/* The ring algorithms. A rank receives only from the rank before it, and sends only to the next,
 * so every link carries data all the time. All ranks run the same function. */
#include "kernels.h"

static struct primitives join_ring(const struct part *part, size_t slices)
{
    struct block *block = part->block;
    const struct ring *ring = &block->channel->ring;
    return open_primitives(part, connections_to(block, RECV, FOR_COLLECTIVES, &ring->previous, 1),
                           connections_to(block, SEND, FOR_COLLECTIVES, &ring->next, 1), slices);
}

/* The rank that is `hops` places before this one. */
static int rank_behind(const struct part *part, int hops)
{
    int n = part->block->comm->size;
    return part->block->channel->ring.ranks[(n - hops) % n];
}

struct chunk {
    size_t offset, count;
};

/* An all-reduce goes in rounds of n chunks, one for each position in the ring. This is the chunk of
 * the position that is `hops` places before this rank's. */
static struct chunk chunk_behind(const struct part *part, size_t round_start, int hops)
{
    size_t n = part->block->comm->size, count = part->chunk, left = part->end - round_start;
    if (left < n * count) /* the last round shares out what is left, in multiples of 16 bytes */
        count = round_up(divide_up(left, n), 16 / type_bytes(part->reduction.type));
    size_t offset = round_start + (part->block->channel->ring.position + n - hops) % n * count;
    return (struct chunk){offset, clip(offset, count, part->end)};
}

/* Each chunk goes round twice: once to collect every rank's term, and once to be copied. */
void ring_all_reduce(const struct part *part)
{
    struct primitives p = join_ring(part, 2);
    int n = part->block->comm->size;
    for (size_t start = part->start; start < part->end; start += n * part->chunk) {
        /* Start the chunk that has the longest way to go: that of the rank just before. */
        struct chunk chunk = chunk_behind(part, start, 1);
        send_input(&p, chunk.offset, chunk.count);

        /* Add this rank's term to each chunk that passes. */
        for (int hops = 2; hops < n; hops++) {
            chunk = chunk_behind(part, start, hops);
            recv_reduce_send(&p, chunk.offset, chunk.count);
        }

        /* This rank's own chunk arrives with all other terms. Finish it, and start its second lap. */
        chunk = chunk_behind(part, start, 0);
        recv_reduce_copy_send(&p, chunk.offset, chunk.offset, chunk.count);

        /* Keep each finished chunk that passes. */
        for (int hops = 1; hops < n - 1; hops++) {
            chunk = chunk_behind(part, start, hops);
            recv_copy_send(&p, chunk.offset, chunk.count);
        }

        /* The last one was finished by the next rank, so it goes no further. */
        chunk = chunk_behind(part, start, n - 1);
        recv_copy(&p, chunk.offset, chunk.count);
    }
}

/* The first lap of an all-reduce. The input has a row for each rank, and each row ends its journey
 * at that rank. */
void ring_reduce_scatter(const struct part *part)
{
    struct primitives p = join_ring(part, 2);
    int n = part->block->comm->size;
    size_t row = part->whole_count;
    for (size_t offset = part->start; offset < part->end; offset += part->chunk) {
        size_t count = clip(offset, part->chunk, part->end);
        send_input(&p, rank_behind(part, 1) * row + offset, count);
        for (int hops = 2; hops < n; hops++)
            recv_reduce_send(&p, rank_behind(part, hops) * row + offset, count);
        recv_reduce_copy(&p, rank_behind(part, 0) * row + offset, offset, count);
    }
}

/* The second lap of an all-reduce. The output has a row for each rank. */
void ring_all_gather(const struct part *part)
{
    struct primitives p = join_ring(part, 2);
    int n = part->block->comm->size;
    size_t row = part->whole_count;
    for (size_t offset = part->start; offset < part->end; offset += part->chunk) {
        size_t count = clip(offset, part->chunk, part->end);
        copy_send(&p, offset, rank_behind(part, 0) * row + offset, count);
        for (int hops = 1; hops < n - 1; hops++)
            recv_copy_send(&p, rank_behind(part, hops) * row + offset, count);
        recv_copy(&p, rank_behind(part, n - 1) * row + offset, count);
    }
}

static void broadcast_chunk(struct primitives *p, bool is_root, bool is_last, size_t offset,
                            size_t count)
{
    if (is_root && p->part.input == p->part.output)
        send_input(p, offset, count);
    else if (is_root)
        copy_send(p, offset, offset, count);
    else if (is_last)
        recv_copy(p, offset, count);
    else
        recv_copy_send(p, offset, count);
}

/* The ring is cut open before the root, and the chunks follow each other down that chain. The root
 * receives nothing, so it can finish before the others have started. */
void ring_broadcast(const struct part *part)
{
    struct primitives p = join_ring(part, 1);
    bool is_root = part->block->comm->rank == part->root;
    bool is_last = part->block->channel->ring.next == part->root;
    for (size_t offset = part->start; offset < part->end; offset += part->chunk)
        broadcast_chunk(&p, is_root, is_last, offset, clip(offset, part->chunk, part->end));
}

/* A chain that ends at the root. */
void ring_reduce(const struct part *part)
{
    struct primitives p = join_ring(part, 1);
    for (size_t offset = part->start; offset < part->end; offset += part->chunk) {
        size_t count = clip(offset, part->chunk, part->end);
        if (part->block->channel->ring.previous == part->root)
            send_input(&p, offset, count);
        else if (part->block->comm->rank == part->root)
            recv_reduce_copy(&p, offset, offset, count);
        else
            recv_reduce_send(&p, offset, count);
    }
}

/* Broadcasts from several roots take turns, a chunk each, so that they fill the whole ring. */
void ring_grouped_broadcasts(struct block *block, enum protocol protocol,
                             const struct grouped_broadcast *works, int count)
{
    struct primitives p = join_ring(&(struct part){.block = block, .protocol = protocol}, 1);
    for (size_t turn = 0, moved = 1; moved > 0; turn++) {
        moved = 0;
        for (const struct grouped_broadcast *work = works; work < works + count; work++) {
            size_t done = turn * work->chunk_bytes;
            size_t bytes = clip(done, work->chunk_bytes, work->bytes);
            if (bytes == 0)
                continue;
            p.part.input = work->input;
            p.part.output = work->output;
            broadcast_chunk(&p, work->hops_from_root == 0,
                            work->hops_from_root == block->comm->size - 1, work->offset + done, bytes);
            moved += bytes;
        }
    }
}
