/* From a function's id to what it does.
 *
 * NCCL numbers every combination as a row, and has a table from rows to ids [ncclDevFuncId]. This
 * goes through the rows in the same order. Rows that share an id run the same code: an int32 sum
 * and a uint32 sum, for instance. */
#include "kernels.h"

#define MAX_IDS (1 << 11)

static const struct {
    enum kind kind;
    bool reduces; /* it has rows for each op and type */
    int algorithms;
    enum algorithm first_algorithm; /* those after RING need hardware that is not emulated */
} sections[] = {
    {ALL_GATHER, false, 4, RING},
    {BROADCAST, false, 1, RING},
#if NCCL_RELEASE >= 22900
    {GROUPED_BROADCASTS, false, 1, RING},
#endif
    {ALL_REDUCE, true, 6, TREE},
    {REDUCE, true, 1, RING},
    {REDUCE_SCATTER, true, 4, RING},
};

static struct function functions[MAX_IDS];
static bool known[MAX_IDS];

static void add_row(int id, struct function function)
{
    EXPECT(id < MAX_IDS);
    if (id >= 0 && !known[id]) {
        functions[id] = function;
        known[id] = true;
    }
}

void learn_functions(const int *ids, size_t count)
{
    const int *id = ids;
    add_row(*id++, (struct function){.kind = SEND_RECV, .algorithm = RING, .protocol = SIMPLE});
    for (size_t s = 0; s < LENGTH(sections); s++) {
        int algorithms = sections[s].algorithms;
        int rows = (sections[s].reduces ? OPS * TYPES : 1) * algorithms * PROTOCOLS;
        EXPECT(id + rows < ids + count);
        for (int row = 0; row < rows; row++) {
            int algorithm = sections[s].first_algorithm + row / PROTOCOLS % algorithms;
            add_row(*id++, (struct function){
                .kind = sections[s].kind,
                .op = row / PROTOCOLS / algorithms / TYPES,
                .type = row / PROTOCOLS / algorithms % TYPES,
                .algorithm = algorithm <= RING ? algorithm : OTHER_ALGORITHM,
                .protocol = row % PROTOCOLS,
            });
        }
    }
    EXPECT(id + 1 == ids + count && *id == -1); /* the table ends with one unused row */
}

struct function find_function(unsigned id)
{
    EXPECT(known[id]);
    return functions[id];
}
