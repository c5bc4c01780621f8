/* The order in which NCCL runs the collectives of a group, which is not the program's.
 *
 * Calls of one function, operator and type go together, from small to large. Those bins come in the
 * order of their largest calls, and among equals the one that was issued last is first. */
#include "library.h"

/* Sizes within a quarter of a power of two count as equal, and so do all below 1 KiB. */
static size_t rough_size(const struct call *call)
{
    size_t bytes = call->in_bytes > call->out_bytes ? call->in_bytes : call->out_bytes;
    size_t units = (call->kind == ALL_REDUCE ? 2 * bytes : bytes) >> 10;
    int dropped = 0;
    while (units >> dropped >= 8)
        dropped++;
    return units >> dropped << dropped;
}

/* All that run as sends and receives share the last bin, and keep their order. */
static unsigned bin_of(const struct call *call)
{
    if (call->kind > ALL_GATHER)
        return UINT_MAX;
    unsigned op = call->op < ncclNumOps ? (unsigned)call->op : ncclAvg;
    return call->kind << 16 | (reduces(call->kind) ? op << 8 | call->type : 0);
}

struct place {
    struct call call;
    size_t size, position, bin_rank;
};

static int compare(size_t first, size_t second) { return (first > second) - (first < second); }

static int largest_and_latest_first(const void *first, const void *second)
{
    const struct place *a = first, *b = second;
    return compare(b->size, a->size) ?: compare(b->position, a->position);
}

static int bin_by_bin(const void *first, const void *second)
{
    const struct place *a = first, *b = second;
    return compare(a->bin_rank, b->bin_rank) ?: -largest_and_latest_first(a, b);
}

void sort_like_nccl(struct call *calls, size_t count)
{
    struct place *places = standin_calloc(count, sizeof *places);
    unsigned *bins = standin_calloc(count, sizeof *bins);
    for (size_t i = 0; i < count; i++)
        places[i] = (struct place){calls[i], calls[i].kind > ALL_GATHER ? 0 : rough_size(&calls[i]),
                                   .position = i};
    qsort(places, count, sizeof *places, largest_and_latest_first);
    for (size_t i = 0, bin_count = 0; i < count; i++) {
        unsigned bin = bin_of(&places[i].call);
        size_t rank = 0;
        while (rank < bin_count && bins[rank] != bin)
            rank++;
        bins[rank] = bin;
        bin_count += rank == bin_count;
        places[i].bin_rank = bin == UINT_MAX ? SIZE_MAX : rank;
    }
    qsort(places, count, sizeof *places, bin_by_bin);
    for (size_t i = 0; i < count; i++)
        calls[i] = places[i].call;
    free(places);
    free(bins);
}
