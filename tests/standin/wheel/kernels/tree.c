/* The tree all-reduce: sums go up to the root, and the result comes back down.
 *
 * A channel has one tree. The host code gives half of the channels each tree of the double binary
 * tree, so the kernel knows nothing of that. */
#include "kernels.h"

static struct connections parent(const struct part *part, enum direction direction)
{
    const struct tree *tree = &part->block->channel->tree;
    return connections_to(part->block, direction, FOR_COLLECTIVES, &tree->parent, 1);
}

static struct connections children(const struct part *part, enum direction direction)
{
    const struct tree *tree = &part->block->channel->tree;
    return connections_to(part->block, direction, FOR_COLLECTIVES, tree->children, MAX_CHILDREN);
}

/* The root finishes each chunk and turns it round. */
static void turn_round(const struct part *part)
{
    struct primitives p = open_primitives(part, children(part, RECV), children(part, SEND), 1);
    for (size_t offset = part->start; offset < part->end; offset += part->chunk)
        recv_reduce_copy_send(&p, offset, offset, clip(offset, part->chunk, part->end));
}

/* A leaf has no children, so it just sends its own term. */
static void reduce_upward(const struct part *part)
{
    struct primitives p = open_primitives(part, children(part, RECV), parent(part, SEND), 1);
    for (size_t offset = part->start; offset < part->end; offset += part->chunk)
        recv_reduce_send(&p, offset, clip(offset, part->chunk, part->end));
}

static void broadcast_downward(const struct part *part)
{
    struct primitives p = open_primitives(part, parent(part, RECV), children(part, SEND), 1);
    for (size_t offset = part->start; offset < part->end; offset += part->chunk)
        recv_copy_send(&p, offset, clip(offset, part->chunk, part->end));
}

static void run_half(void *part, int half)
{
    if (half == 0)
        reduce_upward(part);
    else
        broadcast_downward(part);
}

/* Below the root a block splits its threads in two, so that the first chunks come down while later
 * ones still go up. */
void tree_all_reduce(const struct part *part)
{
    if (part->block->channel->tree.parent == NO_RANK)
        turn_round(part);
    else
        run_side_by_side(2, run_half, (void *)part);
}
