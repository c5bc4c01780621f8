/* The kernel's entry. Each block finds its channel, and runs that channel's batches in order. */
#include "kernels.h"

#define PACK_BYTES 16 /* works are stored in pieces of this size */

const int emulated_release = NCCL_RELEASE;

static const size_t work_bytes[] = {
    [TRANSFER] = sizeof(struct transfer),
    [COLLECTIVE] = sizeof(struct collective),
    [REGISTERED_COLLECTIVE] = sizeof(struct collective) + 24 * sizeof(void *),
    [GROUPED_BROADCAST] = sizeof(struct grouped_broadcast),
};

static const size_t grain_bytes[] = {[LL] = 16, [SIMPLE] = 512};

/* The host code has cut the buffer into parts: one size for the first channel, one for the last,
 * and one for all between. */
static struct part find_part(struct block *block, struct function function,
                             const struct collective *work)
{
    int id = block->channel_id, first = work->first_channel, last = work->last_channel;
    EXPECT(first <= id && id <= last);
    const size_t *counts = work->part_counts;
    size_t grains[] = {work->first_grains, work->middle_grains, work->last_grains};
    int which = id == first ? FIRST_CHANNEL : id == last ? LAST_CHANNEL : MIDDLE_CHANNELS;
    size_t middle_count = last > first ? (last - first - 1) * counts[MIDDLE_CHANNELS] : 0;

    struct part part = {
        .block = block,
        .protocol = function.protocol,
        .reduction = {function.op, function.type, work->op_argument},
        .input = work->input,
        .output = work->output,
        .root = work->root,
        .chunk = grains[which] * grain_bytes[function.protocol] / type_bytes(function.type),
        .whole_count = counts[FIRST_CHANNEL] + middle_count + counts[LAST_CHANNEL],
    };
    if (id > first)
        part.start = counts[FIRST_CHANNEL] + (id - first - 1) * counts[MIDDLE_CHANNELS];
    part.end = part.start + counts[which];
    EXPECT(part.chunk > 0 || part.start == part.end);
    if (work->op_argument_is_pointer)
        read_device(block->device, &part.reduction.argument, (void *)work->op_argument,
                    type_bytes(function.type));
    return part;
}

static void run_collective(struct block *block, struct function function,
                           const struct collective *work)
{
    static void (*const on_ring[])(const struct part *) = {
        [ALL_REDUCE] = ring_all_reduce, [REDUCE_SCATTER] = ring_reduce_scatter,
        [ALL_GATHER] = ring_all_gather, [BROADCAST] = ring_broadcast, [REDUCE] = ring_reduce,
    };
    struct part part = find_part(block, function, work);
    if (function.algorithm == TREE)
        tree_all_reduce(&part);
    else
        on_ring[function.kind](&part);
}

static void run_works(struct block *block, struct batch batch, const char *works, int count)
{
    struct function function = find_function(batch.function_id);
    if (function.algorithm == OTHER_ALGORITHM || function.protocol == LL128)
        not_emulated("an algorithm other than ring and tree, or the LL128 protocol");
    EXPECT((function.kind == SEND_RECV) == (batch.work_type == TRANSFER));
    EXPECT((function.kind == GROUPED_BROADCASTS) == (batch.work_type == GROUPED_BROADCAST));

    if (function.kind == SEND_RECV)
        send_and_recv(block, (const void *)works, count);
    else if (function.kind == GROUPED_BROADCASTS)
        ring_grouped_broadcasts(block, function.protocol, (const void *)works, count);
    else
        for (int i = 0; i < count; i++)
            run_collective(block, function, (const void *)(works + i * work_bytes[batch.work_type]));
}

/* A few works fit into the kernel's arguments. More go through a queue that the host fills. */
static void load_work(char *work, const struct kernel_arguments *arguments, uint32_t offset,
                      size_t bytes)
{
    for (size_t done = 0; done < bytes; done += PACK_BYTES) {
        const char *pack = arguments->works_are_elsewhere
                               ? arguments->storage + ((offset + done) & arguments->storage_mask)
                               : (const char *)arguments + offset + done;
        memcpy(work + done, pack, PACK_BYTES);
    }
}

/* With a wrong layout these would not agree. */
static void check_layouts(const struct block *block)
{
    const struct communicator *comm = block->comm;
    const struct ring *ring = &block->channel->ring;
    EXPECT(0 <= comm->rank && comm->rank < comm->size && comm->node < comm->nodes);
    EXPECT(comm->abort_flag && comm->buffer_bytes[LL] % SLOTS == 0);
    if (ring->previous != ring->next || ring->next != 0) /* a channel for transfers has no ring */
        EXPECT(ring->ranks[0] == comm->rank && ring->ranks[1 % comm->size] == ring->next);
}

struct launch {
    int device;
    const struct kernel_arguments *arguments;
    int channel_ids[MAX_CHANNELS];
};

static void run_block(void *argument, int index)
{
    const struct launch *launch = argument;
    const struct kernel_arguments *arguments = launch->arguments;
    int id = launch->channel_ids[index];
    struct block block = {launch->device, arguments->comm, &arguments->comm->channels[id], id, false};
    check_layouts(&block);

    char *works = NULL;
    int count = 0;
    for (const struct batch *batch = &arguments->batches[index];; batch += batch->to_next) {
        size_t bytes = work_bytes[batch->work_type];
        for (int i = 0; i < 64; i++) {
            if (batch->chosen >> i & 1) {
                works = standin_resize(works, count + 1, bytes);
                load_work(works + count++ * bytes, arguments, batch->offset + i * bytes, bytes);
            }
        }
        if (!batch->continues) {
            run_works(&block, *batch, works, count);
            count = 0;
        }
        if (block.aborted || batch->to_next == 0)
            break;
    }
    free(works);
}

void run_kernel(int device, const void *arguments, unsigned blocks)
{
    struct launch launch = {.device = device, .arguments = arguments};
    unsigned count = 0;
    for (int id = 0; id < MAX_CHANNELS; id++)
        if (launch.arguments->channel_mask >> id & 1)
            launch.channel_ids[count++] = id;
    EXPECT(count == blocks);
    note_progress();
    run_side_by_side(count, run_block, &launch);
}
